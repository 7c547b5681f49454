"""Tests of validation and learning curves against scikit-learn and least-squares theory."""

import numpy as np
import pytest
from sklearn.linear_model import Lasso, LinearRegression, PoissonRegressor
from sklearn.model_selection import PredefinedSplit, cross_validate, validation_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from engine.core.errors import EngineError
from engine.core.progress import ignore_progress
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.experiments.curves import compute_curve
from engine.experiments.spec import CurveSpec
from engine.preprocessing.context import prepare_training
from engine.preprocessing.resampling import build_subsampler
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


def compute_curve_on_columns(columns, **spec):
    """Compute a curve on `columns`, with the target `y` and the fields `spec`."""
    return compute_curve(Table.from_arrays(columns), CurveSpec.model_validate({"target": "y", **spec}))


def make_quadratic_columns(row_count=60, seed=0):
    """Generate y = x²/2 + x + 2 plus standard normal noise, with `x` exactly representable in float32."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, row_count).astype(np.float32).astype(np.float64)
    return {"x": x, "y": 0.5 * x**2 + x + 2 + rng.normal(size=row_count)}


def make_linear_columns(row_count, feature_count, noise_std):
    """Generate standard normal features, and `y` as their sum plus noise with SD `noise_std`."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(feature_count, row_count))
    return {f"x{j}": x[j] for j in range(feature_count)} | {
        "y": x.sum(axis=0) + noise_std * rng.normal(size=row_count)
    }


def test_degree_curve_of_quadratic_is_u_shaped_and_one_std_error_rule_selects_degree_2():
    results = [
        compute_curve_on_columns(make_quadratic_columns(seed=seed), vary="degree", select="one_se")
        for seed in range(10)
    ]
    assert sum(result.best == 2 for result in results) >= 9
    for result in results:
        assert result.values == list(range(1, 11))
        assert result.validation[0] > min(result.validation) < result.validation[-1]
        assert result.train == sorted(result.train, reverse=True)
    assert "1 underfits" in results[0].explanation


@pytest.mark.parametrize(
    ("spec", "reference_model", "parameter"),
    [
        (
            {"vary": "degree", "values": [1, 2, 5]},
            make_pipeline(PolynomialFeatures(), LinearRegression()),
            "polynomialfeatures__degree",
        ),
        (
            {"vary": "lambda", "values": [0.01, 0.5, 9], "model": {"penalty": "lasso"}},
            make_pipeline(StandardScaler(), Lasso(tol=1e-12)),
            "lasso__alpha",
        ),
        ({"vary": "max_depth", "values": [1, 2, 3]}, DecisionTreeRegressor(), "max_depth"),
        (
            {"vary": "lambda", "values": [0.05, 0.5], "model": {"kind": "tree"}},
            DecisionTreeRegressor(),
            "ccp_alpha",
        ),
    ],
)
def test_validation_curve_predefined_folds_matches_sklearn(spec, reference_model, parameter):
    columns, fold_ids = make_quadratic_columns(150), np.arange(150) % 3
    result = compute_curve_on_columns(
        columns | {"fold": fold_ids}, validation={"kind": "predefined", "column": "fold"}, **spec
    )
    train_scores, held_out_scores = validation_curve(
        reference_model,
        columns["x"][:, None],
        columns["y"],
        param_name=parameter,
        param_range=spec["values"],
        cv=PredefinedSplit(fold_ids),
        scoring="neg_mean_squared_error",
    )
    assert result.train == pytest.approx(-train_scores.mean(axis=1))
    assert result.validation == pytest.approx(-held_out_scores.mean(axis=1))
    assert result.std_error == pytest.approx(held_out_scores.std(axis=1, ddof=1) / np.sqrt(3))


def test_depth_curve_truncated_trees_match_separately_trained_trees():
    columns, rng = make_linear_columns(400, 2, noise_std=1), np.random.default_rng(1)
    columns |= {"kind": rng.choice([*"abcd"], 400), "y": np.digitize(columns["y"], [-1, 1]).astype(str)}
    columns["x0"][::7] = np.nan
    result = compute_curve_on_columns(columns, vary="max_depth", values=[1, 4, 30], model={"kind": "tree"})
    for depth, score in zip([1, 4, 30], result.validation, strict=True):
        spec = TrainingSpec(target="y", model={"kind": "tree", "max_depth": depth, "prune": 0})
        assert score == pytest.approx(
            train_model(Table.from_arrays(columns), spec).record.metrics.validation[result.metric]
        )


@pytest.mark.parametrize("fraction", [0.2, 0.9])
@pytest.mark.parametrize(
    "reference_model", [LinearRegression(), PoissonRegressor(alpha=0, tol=1e-10)], ids=["gaussian", "poisson"]
)
def test_learning_curve_subsampled_folds_matches_sklearn(reference_model, fraction):
    columns = make_linear_columns(500, 2, noise_std=1)
    x, y = np.column_stack([columns["x0"], columns["x1"]]), np.exp(columns["y"] / 2).round()
    family = "poisson" if isinstance(reference_model, PoissonRegressor) else "gaussian"
    spec = {"model": {"family": family, "penalty": "none"}, "metric": "mse"}
    context = prepare_training(
        DataSource.from_table(Table.from_arrays(columns | {"y": y})),
        TrainingSpec(target="y", **spec),
        ignore_progress,
    )
    fold_assignment = build_subsampler(context)(fraction).fold_assignment
    folds = [
        [np.flatnonzero(np.isin(fold_assignment.fold_id, fold_ids)) for fold_ids in (split.train, split.test)]
        for split in fold_assignment.splits
    ]
    expected = cross_validate(
        reference_model, x, y, cv=folds, scoring="neg_mean_squared_error", return_train_score=True
    )
    result = compute_curve_on_columns(columns | {"y": y}, vary="training_size", values=[fraction, 1], **spec)
    assert result.values[0] == pytest.approx(400 * fraction, abs=4)
    assert result.train[0] == pytest.approx(-expected["train_score"].mean())
    assert result.validation[0] == pytest.approx(-expected["test_score"].mean())


def test_learning_curve_least_squares_matches_theoretical_errors():
    """Check the training MSE against σ²(1 − p/n), and the validation MSE against σ²(1 + p/(n − p − 1)).

    σ² is the noise variance, p the number of coefficients and n the number of training rows.
    """
    result = compute_curve_on_columns(
        make_linear_columns(4_000, 49, noise_std=1), vary="training_size", values=[200, 400, 1.0]
    )
    row_counts = np.array(result.values)
    assert row_counts == pytest.approx([200, 400, 3_200], abs=4)
    assert result.train == pytest.approx(1 - 50 / row_counts, rel=0.15)
    assert result.validation == pytest.approx(1 + 50 / (row_counts - 51), rel=0.1)


@pytest.mark.parametrize(
    ("columns", "spec", "verdict"),
    [
        (make_linear_columns(150, 40, noise_std=2), {"vary": "training_size"}, "more_data_would_help"),
        (make_linear_columns(3_000, 2, noise_std=0.3), {"vary": "training_size"}, "good_fit"),
        (make_linear_columns(2_000, 2, noise_std=3), {"vary": "training_size"}, "good_fit"),
        ({"x": (x := make_quadratic_columns(2_000)["x"]), "y": x**2}, {"vary": "training_size"}, "underfit"),
        ({"x": x, "y": x**2 + 3 * x}, {"vary": "training_size"}, "underfit"),
        ({"x": x, "y": x**2 + 3 * x}, {"vary": "training_size", "metric": "r2"}, "underfit"),
        (
            {"x": x, "unused": x, "y": x**2 + 3 * x},
            {
                "vary": "training_size",
                "derive": {"z": "2 * x"},
                "exclude": ["x", "unused"],
                "filter": "x > -2.9",
            },
            "underfit",
        ),
        (
            make_linear_columns(1_000, 2, noise_std=2),
            {"vary": "training_size", "model": {"kind": "tree", "prune": 0}},
            "overfit",
        ),
        (
            make_linear_columns(1_000, 3, noise_std=0.1),
            {"vary": "max_depth", "values": [1, 2, 3]},
            "underfit",
        ),
        (make_linear_columns(500, 2, noise_std=2), {"vary": "max_depth", "values": [12, 20]}, "overfit"),
        (make_linear_columns(500, 5, noise_std=1), {"vary": "lambda"}, "good_fit"),
    ],
)
def test_curve_of_underfit_overfit_or_well_fit_model_reports_expected_verdict(columns, spec, verdict):
    assert compute_curve_on_columns(columns, **spec).verdict == verdict


@pytest.mark.parametrize("validation", [{"kind": "holdout"}, {"kind": "time", "column": "x1"}, {"folds": 3}])
@pytest.mark.parametrize("model", [{"penalty": "ridge", "lambda": [0.1, 0.01]}, {"kind": "tree"}])
def test_learning_curve_rare_class_scores_every_size(validation, model):
    columns = make_linear_columns(400, 2, noise_std=1)
    columns["y"] = np.where(np.arange(400) % 20 == 0, "rare", np.where(columns["y"] > 0, "up", "down"))
    result = compute_curve_on_columns(
        columns, vary="training_size", values=[0.05, 1], validation=validation, model=model
    )
    assert result.values[0] < result.values[1] / 8
    assert result.train[1] < result.baseline
    assert None not in result.validation


def test_degree_curve_higher_is_better_metric_selects_true_degree():
    assert (
        compute_curve_on_columns(make_quadratic_columns(200), vary="degree", values=[1, 2], metric="r2").best
        == 2
    )


def test_curve_failed_value_reports_null_score_and_diagnostic():
    result = compute_curve_on_columns(make_quadratic_columns(), vary="degree", values=[1, 2, 60])
    assert result.validation[2] is None
    assert result.best == 2
    assert "At degree 60" in result.diagnostics[-1].message


def test_learning_curve_size_above_training_rows_raises_error():
    with pytest.raises(EngineError, match="train on 48"):
        compute_curve_on_columns(make_quadratic_columns(), vary="training_size", values=[10, 60])
