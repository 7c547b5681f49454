"""Tests of quantile regression in every model kind, against statsmodels, scikit-learn and known quantiles."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from pydantic import ValidationError
from scipy import stats
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss

from engine.core.errors import EngineError
from engine.data.design_matrix import DesignMatrix, EncodedBlock
from engine.data.quantiles import compute_target_quantiles
from engine.data.shards import MemoryShards
from engine.data.table import Table
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec
from engine.prediction.predictor import Predictor
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.training import TrainingSpec
from tests.support.feature_tables import fit_table
from tests.support.linear import NO_VALIDATION, fit_record, get_theta, make_numbered_columns
from tests.support.shards import train_on_remote_shards

UPPER_DECILE = {"family": "quantile", "quantile": 0.9}


def generate_linear_data(row_count=400, seed=0):
    """Return three features, and a linear target with a negative mean and heavy-tailed, unequal noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3))
    return x, x @ [2, -1, 0] - 5 + np.exp(x[:, 0] / 3) * rng.standard_t(3, row_count)


def generate_nonlinear_data(row_count, seed):
    """Return columns whose noise varies with `b`, and each row's true 0.9 quantile."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-2, 2, row_count), rng.uniform(0, 1, row_count)
    centres, stds = 50 * np.sin(2 * a), 3 + 20 * b
    return {"a": a, "b": b, "y": rng.normal(centres, stds)}, stats.norm.ppf(0.9, centres, stds)


@pytest.mark.parametrize("quantile", [0.05, 0.5, 0.9])
def test_linear_quantile_fit_matches_statsmodels(quantile):
    x, y = generate_linear_data()
    record = fit_record(make_numbered_columns(x, y=y), model={"family": "quantile", "quantile": quantile})
    expected = sm.QuantReg(y, sm.add_constant(x)).fit(quantile, max_iter=5_000)
    expected_loss = mean_pinball_loss(y, expected.fittedvalues, alpha=quantile)
    assert record.converged
    assert record.spec.metric == "pinball"
    assert record.metrics.train["pinball"] == pytest.approx(expected_loss, rel=1e-6)
    assert get_theta(record) == pytest.approx(expected.params, abs=1e-3)
    assert 1 - record.statistics.deviance / record.statistics.null_deviance == pytest.approx(
        expected.prsquared, rel=1e-4
    )


@pytest.mark.parametrize(
    "scenario", ["weights", "lasso", "ties", "outlier", "tiny scale", "no intercept", "collinear"]
)
def test_linear_quantile_fit_in_edge_cases_reaches_linear_program_optimum(scenario):
    x, y = generate_linear_data(200)
    weights = np.random.default_rng(1).uniform(0.1, 3, 200) if scenario == "weights" else np.ones(200)
    y = np.maximum(np.round(y + 2), 0) if scenario == "ties" else y
    x = np.column_stack([x, x[:, 0], x[:, 1] + 1e-5 * x[:, 2] ** 2]) if scenario == "collinear" else x
    strength, has_intercept, scale = (
        0.02 * (scenario == "lasso"),
        scenario != "no intercept",
        1e-9 if scenario == "tiny scale" else 1,
    )
    reference = QuantileRegressor(quantile=0.9, alpha=strength, fit_intercept=has_intercept).fit(
        x, y, weights
    )
    # Moving a row further above the fit leaves the optimum unchanged.
    outlier_shifts = 1e9 * (scenario == "outlier") * (np.arange(200) == np.argmax(y - reference.predict(x)))
    penalty = {"penalty": "lasso", "lambda": strength, "standardize": False} if strength else {}
    columns = make_numbered_columns(x, y=scale * y + outlier_shifts, w=weights)
    trained_model = fit_table(
        columns,
        validation={"folds": 3},
        weights="w",
        model=UPPER_DECILE | penalty | {"intercept": has_intercept},
    )
    theta = trained_model.predictor.estimator.theta[:, 0] / scale
    actual_cost, expected_cost = (
        mean_pinball_loss(y, intercept + x @ coefficients, sample_weight=weights, alpha=0.9)
        + strength * abs(coefficients).sum()
        for intercept, coefficients in ((theta[0], theta[1:]), (reference.intercept_, reference.coef_))
    )
    assert actual_cost == pytest.approx(expected_cost, rel=1e-5)
    assert not any("converged" in diagnostic.code for diagnostic in trained_model.record.diagnostics)


def test_linear_quantile_fit_on_noiseless_target_is_exact():
    x, _ = generate_linear_data(50)
    record = fit_record(make_numbered_columns(x, y=x @ [2, -1, 0] + 1_000), model=UPPER_DECILE)
    assert record.converged
    assert get_theta(record) == pytest.approx([1_000, 2, -1, 0], abs=1e-7)


def test_quantile_standard_errors_with_gaussian_noise_match_asymptotic_formula():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    record = fit_record({"x": x, "y": x + 2 * rng.normal(size=len(x))}, model=UPPER_DECILE, **NO_VALIDATION)
    expected = 2 * np.sqrt(0.9 * 0.1 / len(x)) / stats.norm.pdf(stats.norm.ppf(0.9))
    assert [coefficient.std_error for coefficient in record.theta] == pytest.approx([expected] * 2, rel=0.15)


@pytest.mark.parametrize("penalty", ["ridge", "lasso"])
def test_quantile_penalty_search_scores_match_exact_fold_fits_within_2_percent(penalty):
    x, y = generate_linear_data()
    columns = make_numbered_columns(x, y=1e4 * y)
    record = fit_record(columns, model=UPPER_DECILE | {"penalty": penalty})
    assert record.search.best.mean == pytest.approx(record.metrics.validation["pinball"], rel=0.02)
    assert (
        record.metrics.validation["pinball"]
        < 1.02 * fit_record(columns, model=UPPER_DECILE).metrics.validation["pinball"]
    )


@pytest.mark.parametrize("kind", ["additive", "boosting"])
def test_nonlinear_quantile_fit_approaches_true_quantile(kind):
    trained_model = fit_table(
        generate_nonlinear_data(3_000, 0)[0], model=UPPER_DECILE | {"kind": kind}, validation={"folds": 5}
    )
    columns, true_quantiles = generate_nonlinear_data(10_000, 1)
    predictions = Predictor.from_json(trained_model.predictor.to_json()).predict(
        Table.from_arrays(columns), interval=0.8
    )
    y, (lower_bounds, upper_bounds) = columns["y"], predictions.intervals.T
    assert mean_pinball_loss(y, predictions.values, alpha=0.9) < 1.08 * mean_pinball_loss(
        y, true_quantiles, alpha=0.9
    )
    assert np.mean(y <= predictions.values) == pytest.approx(0.9, abs=0.025)
    assert np.mean((lower_bounds <= y) & (y <= upper_bounds)) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("kind", ["additive", "boosting"])
def test_nonlinear_quantile_fit_on_nearly_noiseless_target_has_nominal_coverage_on_new_rows(kind):
    rng = np.random.default_rng(0)
    a, b, c = rng.uniform(-2, 2, (3, 5_600))
    y = 3 * np.sin(2 * a) + a * b + c**2 + rng.normal(0, 0.02, 5_600)
    table = Table.from_arrays({"a": a, "b": b, "c": c, "y": y})
    trained_model = fit_table(
        table.take_rows(slice(600)), model=UPPER_DECILE | {"kind": kind}, validation={"folds": 5}
    )
    predictions = trained_model.predictor.predict(table).values
    assert np.mean((y <= predictions)[600:]) == pytest.approx(0.9, abs=0.03)
    held_out_predictions = trained_model.record.scored
    assert np.mean(
        np.less_equal(held_out_predictions.actual, held_out_predictions.predicted)
    ) == pytest.approx(0.9, abs=0.03)
    expected_loss = mean_pinball_loss(y[:600], predictions[:600], alpha=0.9)
    assert trained_model.record.metrics.train["pinball"] == pytest.approx(expected_loss, rel=1e-6)


@pytest.mark.parametrize("kind", ["linear", "additive"])
def test_quantile_fit_on_remote_shards_matches_in_memory_fit(kind):
    columns, spec = (
        generate_nonlinear_data(300, 0)[0],
        {"model": UPPER_DECILE | {"kind": kind}, "validation": {"folds": 2}},
    )
    actual, expected = (
        train_on_remote_shards(columns, **spec).record.metrics,
        fit_record(columns, **spec).metrics,
    )
    assert actual.validation["pinball"] == pytest.approx(expected.validation["pinball"], rel=1e-3)
    assert actual.baseline == pytest.approx(expected.baseline)


def test_quantile_fit_on_log_target_applies_no_smearing_correction():
    x, y = generate_linear_data()
    columns = make_numbered_columns(x, y=np.exp(y / 4))
    trained_model = fit_table(columns, model=UPPER_DECILE, target_transform="log", metric="mse")
    assert np.mean(
        columns["y"] <= trained_model.predictor.predict(Table.from_arrays(columns)).values
    ) == pytest.approx(0.9, abs=0.01)


def test_target_quantiles_of_weighted_shards_match_numpy():
    rng = np.random.default_rng(0)
    target, weights, offset = (
        rng.standard_cauchy(500).round(1),
        rng.uniform(size=500),
        rng.integers(3, size=500) * 1.0,
    )
    block = EncodedBlock(
        DesignMatrix(500, []), target, weights, offset, rng.integers(3, size=500).astype(np.int8)
    )
    shards, training_sets = (
        MemoryShards([block.take_rows(row_slice) for row_slice in (slice(0), slice(99), slice(99, None))]),
        [(0,), (1, 2)],
    )
    for probability in (0.001, 0.3, 0.99):
        expected = [
            np.quantile((target - offset)[mask], probability, weights=weights[mask], method="inverted_cdf")
            for mask in map(block.get_fold_mask, training_sets)
        ]
        assert compute_target_quantiles(shards, training_sets, probability).tolist() == expected


def test_quantile_comparison_ranks_by_pinball_and_rejects_mixed_quantiles():
    table, spec = (
        Table.from_arrays(generate_nonlinear_data(400, 0)[0]),
        {"target": "y", "model": UPPER_DECILE},
    )
    result = compare_candidates(table, CompareSpec.model_validate(spec | {"validation": {"folds": 2}})).result
    assert (result.metric, result.best_interpretable_label) == ("pinball", "additive")
    assert not any(
        leaderboard_entry.error or leaderboard_entry.label == "tree"
        for leaderboard_entry in result.leaderboard
    )
    candidates = [{"label": "upper"}, {"label": "median", "model": {"quantile": 0.5}}]
    with pytest.raises(EngineError, match="pinball losses are incomparable"):
        compare_candidates(table, CompareSpec.model_validate(spec | {"candidates": candidates}))


def test_model_file_with_inconsistent_quantile_is_rejected():
    document = json.loads(
        fit_table(generate_nonlinear_data(50, 0)[0], model=UPPER_DECILE).predictor.to_json()
    )
    document["estimator"]["quantile"] = 0.2
    with pytest.raises(EngineError, match=r"`quantile` is 0\.2"):
        Predictor.from_json(json.dumps(document))


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ({"model": UPPER_DECILE | {"quantile": 1}}, "less than or equal to"),
        ({"model": {"quantile": 0.9}}, "`quantile` needs `family: quantile`"),
        ({"model": UPPER_DECILE | {"solver": {"kind": "sgd"}}}, "differentiable loss"),
        ({"model": UPPER_DECILE | {"dispersion": "pearson"}}, "no `dispersion`"),
        ({"model": UPPER_DECILE | {"link": "log"}}, "no `link`"),
        ({"metric": "pinball"}, "needs `model.family: quantile`"),
    ],
)
def test_invalid_quantile_option_is_rejected_at_submission(spec, expected_message):
    schema = Table.from_arrays(generate_nonlinear_data(50, 0)[0]).get_schema()
    with pytest.raises((EngineError, ValidationError), match=expected_message):
        validate_spec(TrainingSpec.model_validate({"target": "y"} | spec), schema)


def test_quantile_standard_errors_with_tied_residuals_are_null():
    rng = np.random.default_rng(0)
    level = rng.choice(["a", "b"], 500)
    record = fit_record(
        {"level": level, "y": rng.poisson(2 + 3 * (level == "b"))}, model={"family": "quantile"}
    )
    assert get_theta(record) == pytest.approx([2, 3], abs=1e-4)
    assert [coefficient.std_error for coefficient in record.theta] == [None, None]


@pytest.mark.parametrize("kind", ["linear", "additive", "boosting"])
def test_quantile_fit_satisfies_monotone_constraints(kind):
    model = UPPER_DECILE | {"kind": kind, "monotone": {"a": "increasing", "b": "decreasing"}}
    predictor = fit_table(generate_nonlinear_data(300, 0)[0], model=model).predictor
    a, b = np.meshgrid(np.linspace(-3, 3, 30), np.linspace(-1, 2, 30))
    predictions = predictor.predict(Table.from_arrays({"a": a.ravel(), "b": b.ravel()})).values.reshape(
        a.shape
    )
    assert np.diff(predictions, axis=1).min() > -1e-9
    assert np.diff(predictions, axis=0).max() < 1e-9
    assert np.ptp(predictions) > 5
