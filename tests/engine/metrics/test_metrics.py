"""Tests of the evaluation metrics against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from engine.data.target import TargetEncoding
from engine.glm.families import make_family
from engine.metrics.registry import (
    METRICS,
    accumulate_metrics,
    compute_all_metrics,
    compute_metric,
    list_applicable_metrics,
)
from engine.metrics.score_distribution import MAX_EXACT_ROWS
from engine.metrics.scored_rows import ScoredRows


def compute_sharded_metrics(target_encoding, target, predictions, weights=None, family=None, shard_count=3):
    """Accumulate the rows in `shard_count` shards, and return all metrics of the summed accumulators."""
    accumulators = [
        accumulate_metrics(
            ScoredRows(
                target_encoding,
                family,
                target[indices],
                predictions[indices],
                None if weights is None else weights[indices],
            ),
            list_applicable_metrics(target_encoding),
        )
        for indices in np.array_split(np.arange(len(target)), shard_count)
    ]
    return compute_all_metrics(sum(accumulators[1:], accumulators[0]), target_encoding)


@pytest.fixture(params=["unweighted", "weighted"])
def weights(request):
    """Return None, or 500 random row weights."""
    return np.random.default_rng(9).uniform(0.1, 3, 500) if request.param == "weighted" else None


def test_regression_metrics_match_sklearn(weights):
    rng = np.random.default_rng(0)
    target = rng.poisson(4, 500).astype(float)
    predictions = np.abs(target + rng.normal(size=500)) + 0.01
    metric_values = compute_sharded_metrics(
        TargetEncoding(target="y", centre=4), target, predictions, weights, make_family("poisson")
    )
    reference_functions = {
        "mae": sklearn_metrics.mean_absolute_error,
        "mse": sklearn_metrics.mean_squared_error,
        "rmse": sklearn_metrics.root_mean_squared_error,
        "r2": sklearn_metrics.r2_score,
        "rmsle": sklearn_metrics.root_mean_squared_log_error,
        "deviance": sklearn_metrics.mean_poisson_deviance,
    }
    for name, reference_function in reference_functions.items():
        assert metric_values[name] == pytest.approx(
            reference_function(target, predictions, sample_weight=weights), rel=1e-12
        )


@pytest.mark.parametrize("positive_index", [0, 1])
def test_binary_metrics_match_sklearn(weights, positive_index):
    rng = np.random.default_rng(1)
    probability = rng.uniform(0.01, 0.99, 500).round(2)
    target = (rng.uniform(size=500) < probability) * 1.0
    target_encoding = TargetEncoding(target="y", classes=["a", "b"], positive=positive_index, threshold=0.4)
    metric_values = compute_sharded_metrics(target_encoding, target, probability, weights)
    for name in ("accuracy", "precision", "recall", "f1"):
        expected = getattr(sklearn_metrics, f"{name}_score")(
            target, probability >= 0.4, sample_weight=weights
        )
        assert metric_values[name] == pytest.approx(expected, rel=1e-12)
    assert metric_values["auc"] == pytest.approx(
        sklearn_metrics.roc_auc_score(target, probability, sample_weight=weights)
    )
    assert metric_values["log_loss"] == pytest.approx(
        sklearn_metrics.log_loss(target, probability, sample_weight=weights)
    )
    assert metric_values["gini"] == pytest.approx(2 * metric_values["auc"] - 1)
    for name, reference_function in {
        "pr_auc": sklearn_metrics.average_precision_score,
        "brier": sklearn_metrics.brier_score_loss,
    }.items():
        assert metric_values[name] == pytest.approx(
            reference_function(target, probability, sample_weight=weights), rel=1e-12
        )
    confusion = sklearn_metrics.confusion_matrix(target, probability >= 0.4, sample_weight=weights)
    np.testing.assert_allclose(
        metric_values["confusion"], confusion if positive_index else confusion[::-1, ::-1]
    )


def test_multiclass_metrics_match_sklearn_macro_averages(weights):
    rng = np.random.default_rng(2)
    probabilities = rng.dirichlet([1, 1, 2, 0.5], 500)
    target = np.array([rng.choice(4, p=row) for row in probabilities], dtype=float)
    metric_values = compute_sharded_metrics(
        TargetEncoding(target="y", classes=list("abcd")), target, probabilities, weights
    )
    for name in ("precision", "recall", "f1"):
        reference_function = getattr(sklearn_metrics, f"{name}_score")
        assert metric_values[name] == pytest.approx(
            reference_function(target, probabilities.argmax(1), average="macro", sample_weight=weights)
        )
    assert metric_values["auc"] == pytest.approx(
        sklearn_metrics.roc_auc_score(target, probabilities, multi_class="ovr", sample_weight=weights)
    )
    assert metric_values["log_loss"] == pytest.approx(
        sklearn_metrics.log_loss(target, probabilities, sample_weight=weights)
    )
    for name, reference_function in {
        "pr_auc": sklearn_metrics.average_precision_score,
        "brier": sklearn_metrics.brier_score_loss,
    }.items():
        assert metric_values[name] == pytest.approx(
            reference_function(target, probabilities, sample_weight=weights)
        )


@pytest.mark.parametrize("row_count", [500, 2 * MAX_EXACT_ROWS])
@pytest.mark.parametrize("has_exposure", [False, True])
def test_regression_gini_equals_one_minus_twice_area_under_lorenz_curve(row_count, has_exposure):
    rng = np.random.default_rng(6)
    rates, row_weights = np.exp(rng.normal(size=row_count).round(1)) / 400, rng.uniform(1, 2, row_count)
    exposures = rng.uniform(10, 365, row_count) if has_exposure else np.full(row_count, 200.0)
    target = rng.poisson(rates * exposures) * 1.0
    target_encoding = TargetEncoding(target="y", centre=target.mean())
    offset = np.log(exposures) if has_exposure else None
    scored_rows = ScoredRows(
        target_encoding, make_family("poisson"), target, rates * exposures, row_weights, offset
    )
    _, ranks = np.unique(rates, return_inverse=True)
    x, y = (np.append(0, np.bincount(ranks, row_weights * values).cumsum()) for values in (exposures, target))
    gini = compute_metric("gini", accumulate_metrics(scored_rows, ["gini"]), target_encoding)
    assert gini == pytest.approx(1 - 2 * sklearn_metrics.auc(x / x[-1], y / y[-1]), abs=1e-9)


def test_gini_binary_with_exposure_matches_exposure_weighted_auc():
    rng = np.random.default_rng(7)
    hazards, exposures = rng.uniform(0.1, 1, 500), rng.uniform(0.1, 2, 500)
    probabilities = -np.expm1(-hazards * exposures)
    target = rng.binomial(1, probabilities) * 1.0
    target_encoding = TargetEncoding(target="y", classes=[0, 1], positive=1, metric_baseline="offset")
    family = make_family("binomial", "cloglog")
    scored_rows = ScoredRows(target_encoding, family, target, probabilities, offset=np.log(exposures))
    gini = compute_metric("gini", accumulate_metrics(scored_rows, ["gini"]), target_encoding)
    auc = sklearn_metrics.roc_auc_score(target, hazards, sample_weight=np.where(target, 1, exposures))
    assert gini == pytest.approx(2 * auc - 1)


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_auc_histogram_approximation_matches_sklearn_for_any_sharding(scale):
    rng = np.random.default_rng(3)
    score = rng.normal(size=7 * MAX_EXACT_ROWS)
    target = (score + rng.normal(size=len(score)) > 1) * 1.0
    probability = 1 / (1 + 4 * np.exp(-scale * score))
    target_encoding = TargetEncoding(target="y", classes=[0, 1], positive=1, centre=0.2)
    single_shard_auc, multi_shard_auc = (
        compute_sharded_metrics(target_encoding, target, probability, shard_count=shard_count)["auc"]
        for shard_count in (1, 20)
    )
    assert single_shard_auc == pytest.approx(sklearn_metrics.roc_auc_score(target, score), abs=1e-6)
    assert multi_shard_auc == pytest.approx(single_shard_auc, abs=1e-14)


def test_metrics_undefined_for_constant_or_single_class_target_are_none():
    constant_target_metrics = compute_sharded_metrics(
        TargetEncoding(target="y"), np.full(9, -0.1), np.arange(9.0)
    )
    assert (
        constant_target_metrics["r2"],
        constant_target_metrics["rmsle"],
        constant_target_metrics["gini"],
    ) == (None, None, None)
    single_class_metrics = compute_sharded_metrics(
        TargetEncoding(target="y", classes=[0, 1], positive=1), np.zeros(9), np.full(9, 0.1)
    )
    assert [single_class_metrics[name] for name in ("auc", "precision", "recall", "accuracy")] == [
        None,
        None,
        None,
        1,
    ]


def test_rmsle_negative_prediction_is_clipped_to_zero():
    assert compute_sharded_metrics(TargetEncoding(target="y"), np.full(3, np.e - 1), np.full(3, -5.0))[
        "rmsle"
    ] == pytest.approx(1)


def test_r2_large_target_mean_matches_sklearn():
    rng = np.random.default_rng(4)
    target = 1e9 + rng.normal(size=300)
    predictions = target + rng.normal(size=300) / 2
    metric_values = compute_sharded_metrics(TargetEncoding(target="y", centre=1e9), target, predictions)
    assert metric_values["r2"] == pytest.approx(sklearn_metrics.r2_score(target, predictions), rel=1e-9)


@pytest.mark.parametrize("name", METRICS)
def test_metrics_batched_models_match_individual_models(name):
    rng = np.random.default_rng(5)
    is_classification = METRICS[name].is_classification
    target_encoding = (
        TargetEncoding(target="y", classes=[0, 1], positive=1)
        if is_classification
        else TargetEncoding(target="y")
    )
    target, predictions_by_model = rng.integers(2, size=50) * 1.0, rng.uniform(size=(3, 50))

    def compute_model_metric(predictions):
        """Return the metric `name` of `predictions`, with shape (rows,) or (models, rows)."""
        return compute_metric(
            name,
            accumulate_metrics(ScoredRows(target_encoding, None, target, predictions), [name]),
            target_encoding,
        )

    np.testing.assert_allclose(
        compute_model_metric(predictions_by_model),
        [compute_model_metric(model_predictions) for model_predictions in predictions_by_model],
    )
