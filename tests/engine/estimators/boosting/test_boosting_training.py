"""Tests of training boosted trees: accuracy, families, early stopping, validation and limits."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.estimators.boosting import booster, trainer
from engine.experiments.curves import compute_curve
from engine.experiments.spec import CurveSpec
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.boosting import (
    fit_boosting,
    generate_interaction_data,
    generate_regression_data,
    predict_expected_values,
)

NO_SAMPLING = {"row_fraction": 1, "feature_fraction": 1}


def list_diagnostic_codes(trained_model):
    """Return the codes of the diagnostics of `trained_model`."""
    return [diagnostic.code for diagnostic in trained_model.record.diagnostics]


def test_first_tree_without_sampling_matches_exhaustive_search():
    rng = np.random.default_rng(0)
    x, weights = rng.integers(9, size=(6, 500)) * 1.0, rng.uniform(0.2, 3, 500)
    y = x[0] * (x[1] > 3) + 3 * np.sin(x[4]) + x[5] + rng.normal(size=500)
    weights /= weights.mean()
    gradients, leaf_indices = weights * (y - np.average(y, weights=weights)), np.zeros(500, int)
    newton_steps = np.zeros(500)

    def compute_newton_steps(indices):
        """Return the gradient sum and Newton step (L2 penalty 3) by leaf, for the rows' leaf `indices`."""
        gradient_sums = np.bincount(indices, gradients)
        return gradient_sums, gradient_sums / (np.bincount(indices, weights) + 3)

    for _ in range(5):
        candidate_partitions = [
            2 * leaf_indices + (column > threshold) for column in x for threshold in range(8)
        ]
        leaf_indices = max(candidate_partitions, key=lambda indices: np.dot(*compute_newton_steps(indices)))
        gradient_sums, curvatures = np.bincount(leaf_indices, gradients), np.bincount(leaf_indices, weights)
        newton_steps = (gradient_sums[leaf_indices] + 3 * newton_steps) / (curvatures[leaf_indices] + 3)
    columns = {f"x{index}": column + 0.5 for index, column in enumerate(x)} | {"y": y, "w": weights}
    trained_model = fit_boosting(columns, {"weights": "w"}, rounds=1, depth=5, learning_rate=1, **NO_SAMPLING)
    expected = np.average(y, weights=weights) + newton_steps
    np.testing.assert_allclose(predict_expected_values(trained_model, columns), expected, atol=1e-5)


def test_default_boosting_on_interaction_data_has_lower_mse_than_scikit_learn():
    training_columns, test_columns = generate_regression_data(2_000), generate_regression_data(4_000, seed=1)
    x_train, x_test = (
        np.c_[split_columns["a"], split_columns["b"], split_columns["c"], split_columns["side"] == "left"]
        for split_columns in (training_columns, test_columns)
    )
    reference_errors = (
        HistGradientBoostingRegressor().fit(x_train, training_columns["y"]).predict(x_test)
        - test_columns["y"]
    )
    errors = predict_expected_values(fit_boosting(training_columns), test_columns) - test_columns["y"]
    assert np.mean(errors**2) < np.mean(reference_errors**2)


@pytest.mark.parametrize(
    "model",
    [
        {"family": "poisson"},
        {"family": "gamma"},
        {"family": "tweedie", "power": 1.5},
        {"family": "negative_binomial", "alpha": 0.5},
        {"family": "gaussian", "link": "log"},
    ],
    ids=lambda model: model["family"],
)
def test_log_link_family_with_exposure_recovers_true_rate(model):
    columns, score = generate_interaction_data(1_500)
    rng = np.random.default_rng(1)
    days = rng.uniform(1, 20, 1_500)
    columns |= {"days": days, "y": rng.gamma(20, days * np.exp(score) / 20)}
    trained_model = fit_boosting(columns, {"exposure": "days", "validation": {"folds": 2}}, **model)
    assert np.std(np.log(predict_expected_values(trained_model, columns) / days) - score) < 0.35 * score.std()
    assert trained_model.record.metrics.baseline_margin > 5


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_binomial_link_with_offset_outperforms_baseline(link):
    columns, score = generate_interaction_data(1_000)
    shift, noise = np.random.default_rng(1).normal(size=(2, 1_000))
    columns |= {"shift": shift, "y": 2 * score + shift + noise > 0}
    spec = {"offset": "shift", "validation": {"folds": 2}}
    metrics = fit_boosting(columns, spec, family="binomial", link=link).record.metrics
    assert metrics.validation["log_loss"] < 0.8 * metrics.baseline["log_loss"]


def test_multinomial_class_frequencies_by_level_are_recovered():
    level = np.repeat(["p", "q", "r"], 100)
    counts = np.array([[70, 20, 10], [10, 60, 30], [25, 25, 50]])
    columns = {"level": level, "y": np.concatenate([np.repeat([*"abc"], row) for row in counts])}
    trained_model = fit_boosting(columns, rounds=100, learning_rate=0.3, depth=2)
    np.testing.assert_allclose(
        predict_expected_values(trained_model, {"level": [*"pqr"]}), counts / 100, atol=1e-3
    )


@pytest.mark.parametrize("missing_mean", [-3, 0, 5])
def test_predict_with_missing_number_returns_mean_of_missing_rows(missing_mean):
    x = np.random.default_rng(0).normal(size=300)
    x[::5] = np.nan
    columns = {"x": x, "y": np.where(np.isnan(x), missing_mean, np.sign(x))}
    trained_model = fit_boosting(columns, rounds=60, learning_rate=0.3, depth=2)
    predictions = predict_expected_values(trained_model, {"x": [-1, 1, np.nan]})
    np.testing.assert_allclose(predictions, [-1, 1, missing_mean], atol=0.05)


def test_boosting_with_high_cardinality_categories_fits_signal_but_not_noise():
    rng = np.random.default_rng(0)
    shop, noise_codes = rng.integers(400, size=(2, 4_000))
    y = rng.normal(size=400)[shop] + rng.normal(size=4_000)
    columns = {
        "shop": np.char.add("s", shop.astype(str)),
        "noise_category": np.char.add("d", noise_codes.astype(str)),
        "y": y,
    }
    record = fit_boosting(columns, {"validation": {"folds": 5}}).record
    # The noise variance is 1, and 8 training rows estimate a level's mean with variance 1/9.
    assert record.metrics.validation["mse"] < 1.25
    assert record.importances["noise_category"] < 0.15


def test_boosting_with_datetime_feature_fits_hour_by_weekday_interaction():
    hours = np.arange(24 * 7 * 8)
    timestamps = np.datetime64("2024-01-01T00") + hours.astype("timedelta64[h]")
    y = ((hours % 24 > 12) != (hours // 24 % 7 > 4)) + np.random.default_rng(0).normal(0, 0.1, len(hours))
    spec = {"features": ["when"], "validation": {"kind": "time", "column": "when", "folds": 2}}
    assert fit_boosting({"when": timestamps, "y": y}, spec).record.metrics.validation["rmse"] < 0.14


@pytest.mark.parametrize(("is_classification", "start_kind"), [(False, "additive"), (True, "constant")])
def test_boosting_on_pure_noise_matches_baseline_and_reports_diagnostic(is_classification, start_kind):
    baseline_ratios = []
    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=(6, 300))
        columns = {f"x{j}": x[j] for j in range(5)} | {"y": x[5] > 0 if is_classification else x[5]}
        trained_model = fit_boosting(columns, {"validation": {"folds": 5}}, start=start_kind)
        metrics, metric = trained_model.record.metrics, trained_model.record.spec.metric
        baseline_ratios.append(metrics.validation[metric] / metrics.baseline[metric])
        assert "no_better_than_baseline" in list_diagnostic_codes(trained_model)
    assert 0.998 < np.mean(baseline_ratios) < 1.02


def test_boosting_without_features_has_zero_baseline_margin():
    for positive_count in range(20, 50, 5):
        columns = {"y": np.arange(100) < positive_count}
        record = fit_boosting(columns, {"features": [], "validation": {"folds": 5}}).record
        assert record.metrics.baseline_margin == 0


@pytest.mark.parametrize("start_kind", ["constant", "additive"])
def test_early_stopping_predictions_are_independent_of_holdout_targets(start_kind):
    columns = generate_regression_data(600) | {"fold": np.arange(600) % 2}
    spec = {"validation": {"kind": "predefined", "column": "fold", "holdout": 0}}
    negated_columns = columns | {"y": np.where(columns["fold"] == 0, -columns["y"], columns["y"])}
    original_predictions, modified_predictions = (
        fit_boosting(table, spec, start=start_kind).record.scored.predicted
        for table in (columns, negated_columns)
    )
    assert original_predictions == modified_predictions


def test_early_stopping_held_out_fold_does_not_determine_round_count():
    columns = generate_regression_data(1_000) | {"fold": np.arange(1_000) % 10}
    columns["y"] *= np.where(columns["fold"] == 0, -1, 1)
    record = fit_boosting(columns, {"validation": {"kind": "predefined", "column": "fold"}}, depth=4).record
    # Early stopping on the held-out rows would select 0 rounds, for an MSE equal to the target's variance.
    assert record.fold_scores[0] > 1.5 * columns["y"].var()


@pytest.mark.parametrize(
    "spec",
    [
        {"validation": {"kind": "none"}},
        {"validation": {"kind": "holdout"}},
        {"validation": {"kind": "holdout", "group": "unit"}, "refit": False},
        {"validation": {"folds": 3, "group": "unit"}},
        {"validation": {"kind": "time", "column": "unit", "folds": 1}},
        {"validation": {"kind": "predefined", "column": "unit", "holdout": 3}},
    ],
    ids=str,
)
def test_early_stopping_with_any_validation_kind_selects_minimum_loss_round(spec):
    columns = generate_regression_data(500) | {"unit": np.arange(500) % 10}
    trained_model = fit_boosting(columns, spec | {"features": ["a", "b", "c", "side"]}, depth=4)
    history, test_columns = trained_model.record.history, generate_regression_data(1_000, seed=1)
    assert history.epoch == list(range(len(history.cost)))
    assert 0 < history.best_epoch == np.argmin(history.validation) <= history.epoch[-1] < 1_000
    assert (np.diff(history.cost) < 0).all()
    assert np.mean((predict_expected_values(trained_model, test_columns) - test_columns["y"]) ** 2) < 0.6


@pytest.mark.parametrize(
    ("validation", "rounds_option"),
    [({"folds": 3}, "auto"), ({"kind": "holdout"}, 100), ({"kind": "none"}, 100)],
)
def test_smearing_bias_correction_of_log_target_uses_held_out_residuals(validation, rounds_option):
    training_columns, test_columns = (
        generate_regression_data(row_count, row_count) for row_count in (500, 4_000)
    )
    spec = {"target_transform": "log", "validation": validation, "cross_validate_baseline": False}
    trained_model = fit_boosting(
        training_columns | {"y": np.exp(training_columns["y"])}, spec, rounds=rounds_option, learning_rate=0.2
    )
    training_smearing, test_smearing = (
        np.log(np.mean(np.exp(columns["y"] - predict_expected_values(trained_model, columns))))
        for columns in (training_columns, test_columns)
    )
    assert training_smearing < test_smearing - 0.07
    assert trained_model.predictor.target_encoding.log_smearing == pytest.approx(test_smearing, abs=0.07)


def test_boosting_with_merged_histogram_bins_recovers_exact_step_threshold():
    x = np.tile(np.arange(40.0), 10)  # 40 bins, which each tree merges by 4
    trained_model = fit_boosting({"x": x, "y": (x > 16) * 1.0}, rounds=60, depth=1, learning_rate=0.5)
    np.testing.assert_allclose(
        predict_expected_values(trained_model, {"x": [15, 16, 17, 18]}), [0, 0, 1, 1], atol=0.1
    )


def test_history_cost_of_last_round_equals_half_training_mse():
    record = fit_boosting(generate_regression_data(300), rounds=23, start="additive").record
    assert (record.history.epoch[-1], record.history.best_epoch) == (23, None)
    assert record.history.cost[-1] == pytest.approx(record.metrics.train["mse"] / 2, rel=1e-5)


def test_boosting_with_same_seed_is_independent_of_thread_count(monkeypatch):
    columns = generate_regression_data(400) | {
        f"z{j}": np.random.default_rng(j).normal(size=400) for j in range(6)
    }
    single_thread_json, other_seed_json = (
        fit_boosting(columns, {"seed": seed}, rounds=15).predictor.to_json() for seed in (0, 1)
    )
    monkeypatch.setattr(booster, "_MIN_VALUES_FOR_THREADS", 0)
    monkeypatch.setattr(booster, "get_thread_count", lambda: 3)
    assert fit_boosting(columns, rounds=15).predictor.to_json() == single_thread_json != other_seed_json


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_boosting_with_scaled_target_scales_predictions_equally(scale):
    columns = generate_regression_data(300)
    original_predictions, scaled_predictions = (
        predict_expected_values(fit_boosting(columns | {"y": columns["y"] * factor}, rounds=10), columns)
        for factor in (1, scale)
    )
    np.testing.assert_allclose(scaled_predictions / scale, original_predictions, atol=1e-5)


def test_boosting_without_features_predicts_target_mean():
    columns = generate_regression_data(50)
    trained_model = fit_boosting(columns, {"features": [], "validation": {"folds": 2}}, start="additive")
    predictor = type(trained_model.predictor).from_json(trained_model.predictor.to_json())
    assert predictor.predict(Table.from_arrays(columns), explain=True).values == pytest.approx(
        columns["y"].mean()
    )


def test_boosting_progress_callback_exception_cancels_fit():
    reported_rounds = []

    def cancel_after_20_rounds(progress):
        """Append the round of a `progress` update with a cost; raise `InterruptedError` from round 20 on."""
        reported_rounds.extend([progress["epoch"]] if "cost" in progress else [])
        if progress.get("epoch", 0) >= 20:
            raise InterruptedError

    spec = TrainingSpec.model_validate({"target": "y", "model": {"kind": "boosting", "rounds": 5_000}})
    with pytest.raises(InterruptedError):
        train_model(Table.from_arrays(generate_regression_data(200)), spec, cancel_after_20_rounds)
    assert reported_rounds == [0, 10, 20]


def test_auto_rounds_at_maximum_reports_round_limit(monkeypatch):
    monkeypatch.setattr(trainer, "MAX_AUTO_ROUNDS", 20)
    assert "round_limit" in list_diagnostic_codes(fit_boosting(generate_regression_data(300)))


def test_fit_over_memory_limit_raises_error_with_estimate():
    source = DataSource.from_table(Table.from_arrays(generate_regression_data(300)))
    source = replace(source, shards=replace(source.shards, memory_limit_bytes=2**20))
    with pytest.raises(EngineError, match=r"Boosting can't stream: it needs about \d+ MB"):
        fit_boosting(source)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"depth": 9}, "less than or equal to 8"),
        ({"rounds": 0}, "greater than or equal to 1"),
        ({"learning_rate": 2}, "less than or equal to 1"),
        ({"start": "constant", "start_weight": 0.5}, "`start_weight` needs `start: additive`"),
        ({"select": "one_se"}, "needs a penalty search"),
        ({"family": "gamma", "link": "inverse"}, "Use `link: log`"),
        ({"family": "tweedie"}, "requires a positive `power`"),
    ],
)
def test_boosting_with_invalid_option_is_rejected_at_submission(model, message):
    schema = Table.from_arrays(generate_regression_data(20)).get_schema()
    with pytest.raises((ValueError, EngineError), match=message):
        validate_spec(
            TrainingSpec.model_validate({"target": "y", "model": {"kind": "boosting"} | model}), schema
        )


@pytest.mark.parametrize(("varied_parameter", "values"), [("max_depth", None), ("training_size", [0.2, 1])])
def test_curve_over_increasing_depth_or_training_size_has_decreasing_validation_loss(
    varied_parameter, values
):
    model = {"kind": "boosting", "rounds": 30, "learning_rate": 0.2}
    fields = {
        "target": "y",
        "model": model,
        "vary": varied_parameter,
        "values": values,
        "validation": {"folds": 2},
    }
    result = compute_curve(Table.from_arrays(generate_regression_data(800)), CurveSpec.model_validate(fields))
    assert result.validation[-1] < 0.8 * result.validation[0]
    with pytest.raises(ValueError, match=r"maximum depth of `model\.kind: boosting` is 8"):
        CurveSpec.model_validate(fields | {"vary": "max_depth", "values": [9]})
