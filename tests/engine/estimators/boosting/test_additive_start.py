"""Tests of boosting from an additive model: blending it with a constant, and shuffled dates."""

import numpy as np
import pytest

from engine.estimators.boosting import blending, booster
from tests.support.boosting import fit_boosting, generate_regression_data, predict_expected_values
from tests.support.feature_tables import fit_table


@pytest.mark.parametrize(("triple_effect", "min_fraction", "max_fraction"), [(0, 0.99, 1), (1, 0.35, 0.65)])
def test_boosting_initialized_from_additive_model_reports_expected_additive_fraction(
    triple_effect, min_fraction, max_fraction
):
    """`triple_effect` scales a three-way interaction, which the additive model cannot represent."""
    rng = np.random.default_rng(0)
    a, b, c, d = rng.choice([-1.0, 1.0], (4, 800))
    columns = {"a": a, "b": b, "c": c, "d": d, "y": d + triple_effect * a * b * c + rng.normal(0, 0.3, 800)}
    record = fit_boosting(columns, {"validation": {"folds": 3}}, start="additive").record
    assert min_fraction <= record.statistics.additive_fraction <= max_fraction
    assert record.metrics.validation["rmse"] < 0.35


@pytest.mark.parametrize(("is_linear", "min_weight", "max_weight"), [(True, 0.8, 1), (False, 0.05, 0.3)])
def test_auto_blend_of_additive_and_constant_initialization_favors_lower_rmse(
    is_linear, min_weight, max_weight
):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 1_000))
    score = x.sum(axis=0) if is_linear else 4 * (x[:4] > -0.5).all(axis=0)
    columns = {f"x{j}": x[j] for j in range(8)} | {"y": score + rng.normal(0, 0.5, 1_000)}
    blended_fit, *single_start_fits = (
        fit_boosting(columns, {"validation": {"folds": 3}}, depth=4, **model_options)
        for model_options in (
            {"start": "additive"},
            {"start": "additive", "start_weight": 1},
            {"start": "constant"},
        )
    )
    assert min_weight <= blended_fit.predictor.estimator.start_weight <= max_weight
    min_rmse, max_rmse = sorted(fit.record.metrics.validation["rmse"] for fit in single_start_fits)
    assert blended_fit.record.metrics.validation["rmse"] < min_rmse + 0.2 * (max_rmse - min_rmse)


@pytest.mark.parametrize(("outlier_error", "min_weight", "max_weight"), [(0, 0.75, 0.85), (1_000, 0.25, 0.5)])
def test_estimate_blend_weight_with_or_without_outlier_is_within_expected_range(
    outlier_error, min_weight, max_weight
):
    """The weight of `first_scores` is near its true value of 0.8, but lower if they contain an outlier."""
    first_scores, second_scores, noise = np.random.default_rng(0).normal(size=(3, 2_000))
    target = 0.8 * first_scores + 0.2 * second_scores + noise
    first_scores[0] += outlier_error
    weight = blending.estimate_blend_weight(
        first_scores, second_scores, lambda scores: (scores - target) ** 2
    )
    assert min_weight <= weight <= max_weight


def test_compute_monitored_scores_at_any_round_count_matches_recorded_loss(monkeypatch):
    """The monitored rows are those whose loss is recorded after each round, for early stopping."""
    compute_scores, fold_boosters = booster.Booster.compute_monitored_scores, []

    def record_booster_and_compute_scores(fold_booster, round_count):
        """Append `fold_booster` to `fold_boosters`, and return its scores after `round_count` trees."""
        fold_boosters.append(fold_booster)
        return compute_scores(fold_booster, round_count)

    monkeypatch.setattr(booster.Booster, "compute_monitored_scores", record_booster_and_compute_scores)
    columns = generate_regression_data(300)
    fit_boosting(columns, {"validation": {"folds": 2}}, start="additive", depth=3)
    fold_booster = fold_boosters[0]
    target = columns["y"][fold_booster.monitored_indices]
    actual_losses = [
        np.sum((compute_scores(fold_booster, round_count) - target) ** 2) / 2
        for round_count in range(len(fold_booster.monitored_losses))
    ]
    np.testing.assert_allclose(actual_losses, fold_booster.monitored_losses)


@pytest.mark.parametrize(("group", "is_shrunk"), [(None, True), ("unit", False)])
def test_trees_on_additive_base_with_dated_rows_are_shrunk_only_if_folds_are_shuffled(
    monkeypatch, group, is_shrunk
):
    a, b, c, noise = np.random.default_rng(0).uniform(-1, 1, (4, 600))
    columns = {"a": a, "b": b, "c": c, "y": a + 3 * a * b * c + noise / 2, "unit": np.arange(600) % 6}
    columns["when"] = np.datetime64("2024-01-01") + np.arange(600).astype("m8[D]")
    spec = {"exclude": ["unit"], "validation": {"folds": 2, "group": group}}
    default_fit = fit_boosting(columns, spec, start="additive")
    monkeypatch.setattr(blending, "choose_boosted_weight", lambda *_: 1.0)
    unshrunk_fit = fit_boosting(columns, spec, start="additive")
    additive_fit = fit_table(columns, **spec, model={"kind": "additive"})
    actual_effects, unshrunk_effects = (
        predict_expected_values(trained_model, columns) - predict_expected_values(additive_fit, columns)
        for trained_model in (default_fit, unshrunk_fit)
    )
    weight = actual_effects @ unshrunk_effects / (unshrunk_effects @ unshrunk_effects)
    np.testing.assert_allclose(actual_effects, weight * unshrunk_effects, atol=1e-4)
    assert 0.499 < weight < 0.95 if is_shrunk else weight == 1


@pytest.mark.parametrize("validation", [{"folds": 2}, {"kind": "time", "column": "when", "folds": 2}])
def test_boosting_with_additive_base_weight_below_one_extrapolates_full_date_trend(validation):
    first_date, days = np.datetime64("2024-01-01"), np.arange(300)
    columns = {
        "when": first_date + days.astype("m8[D]"),
        "y": days / 10 + np.random.default_rng(0).normal(size=300),
    }
    trained_model = fit_boosting(columns, {"validation": validation}, start="additive", start_weight=0.4)
    for first_day in (-250, 350):
        dates = first_date + np.array([first_day, first_day + 196], "m8[D]")
        assert np.diff(predict_expected_values(trained_model, {"when": dates})) == pytest.approx(
            19.6, rel=0.15
        )
    # The noise has a variance of 1. With 0.4 of the slope, each time window's MSE would be about 13.
    assert trained_model.record.metrics.validation["mse"] < 4
