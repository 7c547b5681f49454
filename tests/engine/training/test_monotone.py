"""Tests that monotone constraints hold for any input, and that the fits are optimal or accurate."""

import numpy as np
import pytest
from glum import GeneralizedLinearRegressor
from scipy.optimize import linprog
from sklearn.isotonic import IsotonicRegression

from engine.core.errors import EngineError
from engine.core.progress import ignore_progress
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.experiments.auto_candidates import build_auto_candidates
from engine.experiments.candidate_training import CandidateTrainer
from engine.prediction.predictor import Predictor
from engine.spec.training import TrainingSpec
from tests.support.feature_tables import fit_table

MONOTONE = {"age": "increasing", "price": "decreasing"}
SPLINES = [{"kind": "spline", "columns": ["age", "noise"]}, {"kind": "sigmoid", "columns": ["price"]}]
PAIRS = [["age", "price"], ["age", "region"], ["noise", "age"], ["price", "noise"]]
CONSTRAINED_SPECS = {
    "linear": {"model": {}, "interactions": [["region", "age"], ["price", "region"]]},
    "linear bases": {"model": {}, "basis": SPLINES},
    "lasso search": {"model": {"penalty": "lasso", "lambda": [0.1, 0.01]}, "basis": SPLINES},
    "additive": {"model": {"kind": "additive", "pairs": PAIRS}},
    "boosting": {"model": {"kind": "boosting", "rounds": 40, "learning_rate": 0.3}},
    "additive start": {"model": {"kind": "boosting", "rounds": 10, "start": "additive"}},
}


def generate_columns(rng, family, row_count=500):
    """Return random columns whose target `y`, from `family`, is monotone in neither `age` nor `price`."""
    age, price, noise = rng.normal(size=(3, row_count))
    region = rng.choice(["north", "south", "west"], row_count).astype(object)
    score = np.sin(3 * age) + 0.5 * age * (noise + np.where(region == "west", -2, 1)) + np.cos(2 * price)
    score += 0.4 * age * price - 0.3 * price
    targets = {
        "gaussian": score + rng.normal(0, 0.3, row_count),
        "binomial": 2 * score + rng.logistic(size=row_count) > 0,
        "poisson": rng.poisson(np.exp(score.clip(max=4))),
    }
    for values in (age, noise):
        values[rng.random(row_count) < 0.05] = np.nan
    return {"age": age, "price": price, "noise": noise, "region": region, "y": targets[family]}


def compute_max_violation(predictor, rng):
    """Return the largest relative violation of the `MONOTONE` constraints by `predictor`.

    Each constrained feature is varied over a sorted grid, with the remaining features fixed at values drawn
    from `rng`.
    """
    row_count, grid = 60, np.sort([*rng.normal(0, 1.5, 150), -1e6, -50, 50, 1e6])
    base_columns = {
        name: rng.normal(size=row_count) * rng.choice([1, 1, 30], row_count)
        for name in ("age", "price", "noise")
    }
    for values in base_columns.values():
        values[rng.random(row_count) < 0.15] = np.nan
    base_columns["region"] = rng.choice(np.array(["north", "south", "west", "unseen", None]), row_count)
    violations = []
    for name, sign in (("age", 1), ("price", -1)):
        columns = {key: values.repeat(len(grid)) for key, values in base_columns.items()} | {
            name: np.tile(grid, row_count)
        }
        expected = predictor.predict(Table.from_arrays(columns)).expected.reshape(row_count, -1)
        violations.append(np.max(-sign * np.diff(expected) / np.maximum(np.abs(expected[:, 1:]), 1)))
    return max(violations)


@pytest.mark.parametrize(("seed", "family"), [(0, "gaussian"), (1, "binomial"), (2, "poisson")])
@pytest.mark.parametrize("name", CONSTRAINED_SPECS)
def test_monotone_model_on_random_inputs_has_no_violation(name, seed, family):
    rng, spec = np.random.default_rng(seed), CONSTRAINED_SPECS[name]
    columns, model = generate_columns(rng, family), spec["model"] | {"family": family}
    trained_model = fit_table(
        columns, **spec | {"model": model | {"monotone": MONOTONE}, "validation": {"folds": 2}}
    )
    assert trained_model.record.converged
    assert compute_max_violation(Predictor.from_json(trained_model.predictor.to_json()), rng) < 1e-12


@pytest.mark.parametrize("name", ["linear", "linear bases", "additive", "boosting"])
def test_fit_without_constraints_violates_monotonicity(name):
    rng = np.random.default_rng(0)
    trained_model = fit_table(generate_columns(rng, "gaussian"), **CONSTRAINED_SPECS[name])
    assert compute_max_violation(trained_model.predictor, rng) > 0.01


@pytest.mark.parametrize("kind", ["linear", "additive", "boosting"])
def test_monotone_quantile_model_has_no_violation(kind):
    rng = np.random.default_rng(3)
    model = {"kind": kind, "family": "quantile", "quantile": 0.8, "monotone": MONOTONE}
    trained_model = fit_table(
        generate_columns(rng, "gaussian", 200), model=model, basis=SPLINES * (kind == "linear")
    )
    assert trained_model.record.converged and compute_max_violation(trained_model.predictor, rng) < 1e-12


def generate_correlated_columns(rng):
    """Return eight correlated features as a matrix, a Poisson target, and both as columns by name."""
    x = rng.normal(size=(300, 8)) + rng.normal(size=(300, 3)) @ rng.normal(size=(3, 8))
    y = rng.poisson(np.exp(x @ rng.normal(0, 0.15, 8)))
    return x, y, {f"x{index}": x[:, index] for index in range(8)} | {"y": y}


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(("penalty", "l1_ratio"), [("none", 0), ("ridge", 0), ("lasso", 1)])
def test_linear_sign_constraints_match_bounded_glum(family, penalty, l1_ratio):
    x, y, columns = generate_correlated_columns(np.random.default_rng(4))
    model = {"family": family, "penalty": penalty, "standardize": False}
    model |= {"monotone": {f"x{index}": "increasing" for index in range(7)}}
    model |= {} if penalty == "none" else {"lambda": [0.3, 0.02]}
    record = fit_table(columns, model=model, validation={"kind": "kfold"}).record
    reference = GeneralizedLinearRegressor(
        family=family,
        alpha=record.lambda_ or 0,
        l1_ratio=l1_ratio,
        lower_bounds=np.append(np.zeros(7), -np.inf),
        solver="irls-cd",
        gradient_tol=1e-10,
    ).fit(x, y)
    coefficients = [coefficient.value for coefficient in record.theta]
    np.testing.assert_allclose(coefficients, [reference.intercept_, *reference.coef_], atol=1e-5)
    diagnostic_codes = [diagnostic.code for diagnostic in record.diagnostics]
    assert "monotone_active" in diagnostic_codes and "collinear" not in diagnostic_codes
    if penalty == "none":
        assert [term.std_error is None for term in record.theta] == [value == 0 for value in coefficients]
        assert record.statistics.df_residual == 300 - np.count_nonzero(coefficients)


def test_linear_quantile_sign_constraints_match_linear_program():
    x, y, columns = generate_correlated_columns(np.random.default_rng(4))
    model = {"family": "quantile", "monotone": {f"x{index}": "increasing" for index in range(8)}}
    record = fit_table(columns, model=model).record
    equalities = np.hstack([np.ones((300, 1)), x, np.eye(300), -np.eye(300)])
    costs, bounds = np.append(np.zeros(9), np.full(600, 0.5 / 300)), [(None, None)] + [(0, None)] * 608
    optimum = linprog(costs, A_eq=equalities, b_eq=y, bounds=bounds).fun
    assert record.metrics.train["pinball"] == pytest.approx(optimum, rel=1e-4)


@pytest.mark.parametrize("kind", ["linear", "additive", "boosting"])
def test_monotone_fit_of_non_monotone_target_approaches_isotonic_regression(kind):
    rng = np.random.default_rng(5)
    age, noise = rng.uniform(-3, 3, (2, 1500))
    y = age + 1.5 * np.sin(2 * age) + rng.normal(0, 0.5, 1500)
    basis = [{"kind": "spline", "columns": ["age"], "knots": 15}] * (kind == "linear")
    model, columns = {"kind": kind, "monotone": {"age": "increasing"}}, {"age": age, "noise": noise}
    predictor = fit_table(
        columns | {"y": y + noise**2 * (kind != "linear")}, model=model, basis=basis
    ).predictor
    curve = predictor.predict(Table.from_arrays({"age": age, "noise": np.zeros(1500)})).values
    assert np.std(curve - IsotonicRegression().fit_transform(age, y)) < 0.15


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"model": {"monotone": {"region": "increasing"}}}, "a category column"),
        ({"model": {"monotone": {"height": "increasing"}}}, "height"),
        ({"categorical": ["age"]}, "a category column"),
        ({"features": ["price"]}, "not a feature"),
        ({"derive": {"age_squared": "age * age"}}, "through 'age_squared'"),
        ({"basis": [{"kind": "polynomial", "columns": ["age"]}]}, "`polynomial` basis"),
        ({"interactions": [["noise", "age"]]}, "the number 'noise'"),
        ({"target": "region"}, "multinomial"),
        ({"model": {"kind": "tree", "monotone": MONOTONE}}, "linear, additive"),
        ({"model": {"solver": {"kind": "sgd"}, "monotone": MONOTONE}}, "exact solver"),
    ],
)
def test_monotone_constraint_with_conflicting_option_is_rejected(fields, expected_message):
    with pytest.raises((EngineError, ValueError), match=expected_message):
        fit_table(
            generate_columns(np.random.default_rng(0), "gaussian"),
            **{"model": {"monotone": MONOTONE}} | fields,
        )


def test_comparison_candidates_all_apply_monotone_constraints_and_threshold_search():
    rng = np.random.default_rng(6)
    source = DataSource.from_table(Table.from_arrays(generate_columns(rng, "binomial", 200)))
    model = {"monotone": MONOTONE, "threshold": {"metric": "f1"}}
    spec = TrainingSpec.model_validate(
        {"target": "y", "model": model, "metric": "f1", "validation": {"folds": 2}}
    )
    trainer = CandidateTrainer(source)
    for label, candidate in build_auto_candidates(source, spec, interpretable_only=False).items():
        trainer.train_candidate(label, candidate, ignore_progress)
    assert trainer.models.keys() == {"plain", "ridge", "lasso", "additive", "boosting"}
    for label, trained_model in trainer.models.items():
        assert compute_max_violation(trained_model.predictor, rng) < 1e-12
        pooled_f1 = -trainer.batch_scores[label].compute_jackknife_losses([0, 1])[0]
        assert pooled_f1 == pytest.approx(trained_model.record.threshold_search.value)
