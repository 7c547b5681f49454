"""Tests that metrics, baselines and importances exclude the exposure's effect and apply row weights."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score, roc_auc_score

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

RNG = np.random.default_rng(0)
YEARS, X = RNG.uniform(0.1, 10, 1_000), RNG.normal(size=1_000)


def train_on_target(y, **spec):
    """Train a model of the target array `y` on the feature `x`, with the spec fields `spec`.

    The table also has the column `years`, which `spec` can use, for example as the exposure.
    """
    table = Table.from_arrays({"x": X, "years": YEARS, "y": y * 1.0})
    return train_model(table, TrainingSpec.model_validate({"target": "y", "features": ["x"]} | spec))


@pytest.mark.parametrize(
    "spec",
    [
        {"exposure": "years", "model": {"family": "poisson"}},
        {
            "exposure": "years",
            "model": {"family": "poisson", "penalty": "ridge", "lambda": [1, 2]},
            "metric": "r2",
        },
        {"exposure": "years", "target_transform": "log"},
        {"offset": "years"},
    ],
)
def test_r2_of_noise_with_exposure_or_offset_is_zero(spec):
    rng = np.random.default_rng(1)
    y = YEARS + rng.normal(size=1_000) if "offset" in spec else rng.gamma(20, YEARS / 20)
    record = train_on_target(y, **spec).record
    assert record.metrics.validation["r2"] == pytest.approx(0, abs=0.03)
    assert not record.search or record.search.best.mean == pytest.approx(record.metrics.validation["r2"])
    assert train_on_target(y, metric_baseline="mean", **spec).record.metrics.validation["r2"] > 0.7


def test_r2_with_exposure_matches_sklearn_on_rates():
    y = np.random.default_rng(1).poisson(YEARS * np.exp(X / 2))
    trained_model = train_on_target(y, exposure="years", model={"family": "poisson"})
    predictions = trained_model.predictor.predict(Table.from_arrays({"x": X, "years": YEARS})).values
    expected = r2_score(y / YEARS, predictions / YEARS, sample_weight=YEARS**2)
    assert trained_model.record.metrics.train["r2"] == pytest.approx(expected)


@pytest.mark.parametrize(
    "spec",
    [
        {"model": {"family": "gamma"}},
        {"model": {"family": "tweedie", "power": 1.5}},
        {"model": {"family": "negative_binomial", "alpha": 1}},
        {"model": {"family": "gaussian", "link": "log"}},
        {"target_transform": "log"},
        {"target_transform": "log1p"},
    ],
)
def test_baseline_with_exposure_equals_intercept_only_model(spec):
    # The target grows more slowly than the exposure, so the estimators of a constant rate disagree.
    y = 1 + np.random.default_rng(1).poisson(5 * np.sqrt(YEARS))
    model = spec.get("model", {}) | {"penalty": "lasso", "lambda": 1e3}
    record = train_on_target(y, exposure="years", **spec | {"model": model}).record
    metric = record.spec.metric
    assert record.metrics.baseline[metric] == pytest.approx(record.metrics.validation[metric], rel=1e-5)


def test_importances_with_weights_use_weighted_standard_deviation():
    indicator = np.arange(1_000) % 2 * 1.0
    weights, y = (
        np.where(indicator, 1.0, 50.0),
        X + 3 * indicator + np.random.default_rng(1).normal(size=1_000),
    )
    table = Table.from_arrays({"x": X, "flag": indicator, "w": weights, "y": y})
    importances = train_model(table, TrainingSpec(target="y", weights="w")).record.importances
    features = np.c_[X, indicator]
    expected = LinearRegression().fit(features, y, weights).coef_ * np.sqrt(
        np.cov(features.T, aweights=weights).diagonal()
    )
    np.testing.assert_allclose([importances["x"], importances["flag"]], expected / expected.sum(), atol=0.02)


@pytest.mark.parametrize("true_coefficient", [0, 1])
@pytest.mark.parametrize(
    ("link", "role"), [("cloglog", "exposure"), ("logit", "offset"), ("probit", "offset")]
)
def test_auc_with_exposure_or_offset_ranks_by_features_only(link, role, true_coefficient):
    years = YEARS if role == "exposure" else YEARS / 4 - 1
    y = np.random.default_rng(1).exponential(size=1_000) < YEARS * np.exp(true_coefficient * X) / 5
    table = Table.from_arrays({"x": X, "years": years, "y": y})
    spec = {"target": "y", role: "years", "model": {"link": link}, "validation": {"kind": "none"}}
    record = train_model(table, TrainingSpec.model_validate(spec)).record
    expected = roc_auc_score(y, X * record.theta[1].value)
    assert record.metrics.train["auc"] == pytest.approx(expected, abs=1e-3)
    assert roc_auc_score(record.scored.actual, record.scored.ranked_probabilities) == pytest.approx(
        expected, abs=1e-3
    )
    unadjusted_record = train_model(
        table, TrainingSpec.model_validate(spec | {"metric_baseline": "mean"})
    ).record
    assert unadjusted_record.metrics.train["auc"] > expected + 0.05
