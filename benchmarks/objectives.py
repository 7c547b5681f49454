"""The penalised objective of a linear model, by which Fitwell's fits are compared with its peers'."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, mean_gamma_deviance, mean_poisson_deviance, mean_squared_error

from benchmarks.harness import Measurement

MAX_RELATIVE_EXCESS = 1e-6
_LOSSES = {
    "gaussian": lambda target, mean: mean_squared_error(target, mean) / 2,
    "gamma": lambda target, mean: mean_gamma_deviance(target, mean) / 2,
    "poisson": lambda target, mean: mean_poisson_deviance(target, mean) / 2,
    "binomial": log_loss,
    "multinomial": log_loss,
}
_INVERSE_LINKS = {
    "gaussian": lambda scores: scores[:, 0],
    "poisson": lambda scores: np.exp(scores[:, 0]),
    "binomial": lambda scores: expit(scores[:, 0]),
    "multinomial": lambda scores: softmax(scores, axis=1),
}


@dataclass(frozen=True)
class FitSummary:
    """The outputs of a fit that determine its penalised objective."""

    predictions: np.ndarray  # each training row's predicted mean or class probabilities
    betas: np.ndarray  # standardised coefficients, to which the penalty applies


def get_theta(trained_model):
    """Return the intercept and coefficients of Fitwell's `trained_model` as an array."""
    return np.array([coefficient.value for coefficient in trained_model.record.theta])


def get_peer_theta(estimator):
    """Return the intercept and coefficients of a fitted scikit-learn or glum `estimator` as an array."""
    return np.append(estimator.intercept_, estimator.coef_)


def summarize_pipeline(pipeline, features):
    """Return the predictions on `features` and the coefficients of a fitted scikit-learn `pipeline`.

    The pipeline must standardise its numeric features.
    """
    predict_function = getattr(pipeline, "predict_proba", pipeline.predict)
    return FitSummary(predict_function(features), pipeline[-1].coef_)


def summarize_thetas(family, features, thetas, scales=1.0):
    """Return the `family` predictions of `thetas` on `features`, and the coefficients times `scales`.

    `thetas` has shape (outputs, 1 + features), or (1 + features,) for one output.
    """
    thetas = np.atleast_2d(thetas)
    scores = thetas[:, 0] + features @ thetas[:, 1:].T
    return FitSummary(_INVERSE_LINKS[family](scores), thetas[:, 1:] * scales)


def summarize_trained_model(table, trained_model):
    """Return the predictions on `table` and the standardised coefficients of Fitwell's `trained_model`."""
    predictions = trained_model.predictor.predict(table)
    scales = {name: np.nanstd(column.values) for name, column in table.columns.items() if not column.is_coded}
    betas = [
        coefficient.value * scales.get(coefficient.term, 1)
        for coefficient in trained_model.record.theta
        if coefficient.term != "(intercept)"
    ]
    return FitSummary(
        predictions.values if predictions.probabilities is None else predictions.probabilities,
        np.array(betas),
    )


@dataclass(frozen=True)
class Objective:
    """The mean `family` loss on `target`, plus `strength` times the elastic net penalty at `l1_ratio`."""

    family: str
    target: np.ndarray
    strength: float
    l1_ratio: float

    def compute_objective(self, summary):
        """Return the mean loss of `summary.predictions` plus the elastic net penalty on its coefficients."""
        l1_norm, squared_norm = np.abs(summary.betas).sum(), np.square(summary.betas).sum()
        penalty = self.l1_ratio * l1_norm + (1 - self.l1_ratio) / 2 * squared_norm
        return _LOSSES[self.family](self.target, summary.predictions) + self.strength * penalty

    def compute_relative_excess(self, summary, reference_summary):
        """Return the objective of `summary` divided by that of `reference_summary`, minus 1."""
        return self.compute_objective(summary) / self.compute_objective(reference_summary) - 1

    def compute_relative_excess_of_theta(self, features, theta, reference_theta, scales=1.0):
        """Return the objective of `theta` divided by that of `reference_theta`, minus 1.

        Both are an intercept and coefficients of `features`. The penalty applies to the coefficients times
        `scales`.
        """
        return self.compute_relative_excess(
            summarize_thetas(self.family, features, theta, scales),
            summarize_thetas(self.family, features, reference_theta, scales),
        )


def build_excess_measurement(workload, relative_excesses):
    """Return a `Measurement` of the largest of `relative_excesses`, labelled with `workload`.

    Each is Fitwell's objective divided by a peer's, minus 1. The target is at most `MAX_RELATIVE_EXCESS`.
    """
    return Measurement(
        f"{workload}, objective over the best peer's",
        max(relative_excesses),
        "relative",
        max_value=MAX_RELATIVE_EXCESS,
    )
