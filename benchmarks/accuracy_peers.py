"""The accuracy suite's peers: default LightGBM, tuned LightGBM and interpret's default EBM.

Each `fit_*` function takes a `PeerData` and a thread count, and returns a function that predicts a frame:
numbers, or class probabilities of shape (rows, classes).
"""

from dataclasses import dataclass

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
from interpret.glassbox import ExplainableBoostingClassifier, ExplainableBoostingRegressor

_LEAF_COUNTS = (4, 12, 40)
_TUNED_PARAMETERS = {
    "learning_rate": 0.04,
    "feature_fraction": 0.6,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "seed": 0,
    "verbose": -1,
}
_MAX_ROUNDS, _EARLY_STOPPING_ROUNDS = 5000, 50
# A text column with a higher fraction of distinct values is an identifier, which Fitwell also excludes.
_MAX_DISTINCT_FRACTION = 0.9


@dataclass(frozen=True)
class PeerData:
    """A split as pandas features and NumPy targets. Class targets are indices into `classes`."""

    train_features: pd.DataFrame
    test_features: pd.DataFrame
    train_target: np.ndarray
    test_target: np.ndarray
    classes: list  # empty for regression


def build_peer_data(suite_table, split):
    """Convert `split` of `suite_table` to pandas features and NumPy targets, as a `PeerData`.

    A date column becomes its hour, weekday, month and epoch seconds. Identifier columns are dropped.
    """
    frame = pl.concat([split.train_frame, split.test_frame])
    columns = {}
    for column in frame.drop(suite_table.target, *suite_table.exclude):
        name = f"x{len(columns)}"  # LightGBM rejects some characters in names
        if column.dtype.is_temporal():
            datetime_accessor = column.cast(pl.Datetime("us")).dt
            date_parts = (
                datetime_accessor.hour(),
                datetime_accessor.weekday(),
                datetime_accessor.month(),
                datetime_accessor.epoch("s"),
            )
            columns |= {
                f"{name}_{index}": date_part.cast(float).to_numpy()
                for index, date_part in enumerate(date_parts)
            }
        elif column.dtype.is_numeric() or column.dtype == pl.Boolean:
            columns[name] = column.cast(float).to_numpy()
        elif column.n_unique() <= _MAX_DISTINCT_FRACTION * frame.height:
            columns[name] = pd.Categorical(column.cast(pl.String).to_list())
    features, target, classes = pd.DataFrame(columns), frame[suite_table.target].to_numpy(), []
    if not suite_table.is_regression:
        labels, target = np.unique(target, return_inverse=True)
        classes = labels.tolist()
    train_row_count = split.train_frame.height
    return PeerData(
        features[:train_row_count],
        features[train_row_count:],
        target[:train_row_count],
        target[train_row_count:],
        classes,
    )


def _get_lightgbm_objective(peer_data):
    """Return LightGBM's objective parameters for the target of `peer_data`."""
    if len(peer_data.classes) > 2:
        return {"objective": "multiclass", "num_class": len(peer_data.classes)}
    return {"objective": "binary" if peer_data.classes else "regression"}


def _build_booster_predictor(booster, peer_data):
    """Return a function that predicts a frame with the LightGBM `booster`.

    If `peer_data` has two classes, the function returns both probabilities, shape (rows, 2).
    """

    def predict_frame(features):
        """Return the booster's predictions for `features`."""
        predictions = booster.predict(features)
        return np.column_stack([1 - predictions, predictions]) if len(peer_data.classes) == 2 else predictions

    return predict_frame


def fit_default_lightgbm(peer_data, thread_count):
    """Fit LightGBM on `peer_data` with its defaults: 100 rounds of 31 leaves at rate 0.1.

    Return a function that predicts values or class probabilities for a frame of features.
    """
    parameters = _get_lightgbm_objective(peer_data) | {"num_threads": thread_count, "verbose": -1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(peer_data.train_features, peer_data.train_target))
    return _build_booster_predictor(booster, peer_data)


def fit_tuned_lightgbm(peer_data, thread_count):
    """Choose LightGBM's leaf count and rounds by five-fold early stopping, and refit on `peer_data`.

    Return a function that predicts values or class probabilities for a frame of features.
    """
    dataset = lightgbm.Dataset(peer_data.train_features, peer_data.train_target, free_raw_data=False)
    trials = []
    for leaf_count in _LEAF_COUNTS:
        parameters = _get_lightgbm_objective(peer_data) | _TUNED_PARAMETERS
        parameters |= {"num_leaves": leaf_count, "num_threads": thread_count}
        history = lightgbm.cv(
            parameters,
            dataset,
            _MAX_ROUNDS,
            nfold=5,
            stratified=bool(peer_data.classes),
            callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)],
        )
        losses = next(values for name, values in history.items() if name.endswith("-mean"))
        trials.append((losses[-1], len(losses), parameters))
    _, round_count, parameters = min(trials, key=lambda trial: trial[0])
    return _build_booster_predictor(lightgbm.train(parameters, dataset, round_count), peer_data)


def fit_default_ebm(peer_data, thread_count):
    """Fit interpret's explainable boosting machine on `peer_data`, with `thread_count` jobs.

    Return a function that predicts values or class probabilities for a frame of features.
    """
    model_class = ExplainableBoostingClassifier if peer_data.classes else ExplainableBoostingRegressor
    model = model_class(n_jobs=thread_count).fit(peer_data.train_features, peer_data.train_target)
    return model.predict_proba if peer_data.classes else model.predict


def compute_error(predictions, target):
    """Return the RMSE of numeric `predictions`, or the log loss of class probabilities, against `target`."""
    if predictions.ndim == 1:
        return float(np.sqrt(np.mean((predictions - target) ** 2)))
    return float(-np.log(np.maximum(predictions[np.arange(len(target)), target], 1e-15)).mean())
