"""Tests of decision thresholds that are chosen on held-out predictions, against scikit-learn's metrics."""

import numpy as np
import pytest
from pydantic import ValidationError
from sklearn import metrics as oracle

from engine.core.base_schema import format_field_path
from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.prediction.predictor import Predictor
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

COST_RULE = {"cost": {"false_positive": 1, "false_negative": 5}}


def generate_table(row_count=600):
    """Return a table of `row_count` rows whose binary target `y` is "yes" in about one row in seven."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    y = np.where(1.5 * x + rng.logistic(size=row_count) > 2.4, "yes", "no")
    grade = rng.choice(["a", "b", "c"], row_count)
    return Table.from_arrays({"x": x, "y": y, "grade": grade, "weight": rng.uniform(0.5, 2, row_count)})


def build_spec(**fields):
    """Return a `TrainingSpec` with the target `y` and the feature `x`, overridden by `fields`."""
    return TrainingSpec.model_validate({"target": "y", "features": ["x"]} | fields)


@pytest.mark.parametrize("kind", ["linear", "tree", "additive", "boosting"])
def test_threshold_search_by_cost_minimises_held_out_cost(kind):
    table = generate_table()
    trained_model = train_model(
        table, build_spec(model={"kind": kind, "threshold": COST_RULE}, weights="weight")
    )
    held_out_predictions, search = trained_model.record.scored, trained_model.record.threshold_search
    is_positive, probabilities = (
        np.array(held_out_predictions.actual) == 1,
        np.array(held_out_predictions.probabilities)[:, 1],
    )

    def compute_cost(threshold):
        """Return the mean cost of the held-out rows at `threshold`."""
        is_error = (probabilities >= threshold) != is_positive
        return np.average(is_error * np.where(is_positive, 5, 1), weights=held_out_predictions.weights)

    assert search.value == pytest.approx(min(map(compute_cost, [*probabilities, 1])))
    assert search.default_value == pytest.approx(compute_cost(0.5))
    confusion = np.array(trained_model.record.metrics.validation["confusion"])
    assert (confusion[0, 1] + 5 * confusion[1, 0]) / confusion.sum() == pytest.approx(search.value)
    predictor = Predictor.from_json(trained_model.predictor.to_json())
    predictions, threshold = predictor.predict(table), predictor.target_encoding.threshold
    assert 0.05 < threshold < 0.35
    np.testing.assert_array_equal(predictions.values, predictions.probabilities[:, 1] >= threshold)
    assert trained_model.record.spec.model.threshold.cost.false_negative == 5


@pytest.mark.parametrize(
    ("metric", "compute_score"),
    [
        ("f1", oracle.f1_score),
        ("accuracy", oracle.accuracy_score),
        ("balanced_accuracy", oracle.balanced_accuracy_score),
        ("mcc", oracle.matthews_corrcoef),
    ],
)
def test_threshold_search_by_metric_maximises_held_out_metric(metric, compute_score):
    source = DataSource.from_table(generate_table(120), rows_per_shard=50)
    spec = build_spec(model={"threshold": {"metric": metric}, "positive_class": "no"})
    record = train_model(source, spec).record
    is_positive, probabilities = (
        np.array(record.scored.actual) == 0,
        np.array(record.scored.probabilities)[:, 0],
    )
    best_score = max(compute_score(is_positive, probabilities >= threshold) for threshold in probabilities)
    assert record.threshold_search.value == pytest.approx(best_score)
    assert compute_score(is_positive, np.array(record.scored.predicted) == 0) == pytest.approx(best_score)


def test_penalty_search_with_threshold_search_uses_per_candidate_thresholds():
    model = {"penalty": "ridge", "lambda": [1, 10], "threshold": {"metric": "f1"}}
    record = train_model(generate_table(), build_spec(model=model, metric="f1")).record
    # Both penalties keep every probability below 0.5, where F1 is 0.
    assert record.threshold_search.default_value == 0
    assert record.search.best.mean == pytest.approx(record.metrics.validation["f1"])
    assert record.search.best.mean > 0.4


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"validation": {"kind": "none"}}, "needs held-out rows"),
        ({"target": "grade"}, "two classes"),
        ({"target": "weight"}, "two classes"),
    ],
)
def test_threshold_search_without_validation_or_binary_target_is_rejected(fields, expected_message):
    with pytest.raises(EngineError, match=expected_message):
        train_model(generate_table(), build_spec(model={"threshold": COST_RULE}, **fields))


@pytest.mark.parametrize(
    ("threshold", "expected_path"),
    [
        (2, "model.threshold"),
        ({}, "model.threshold"),
        ({"metric": "f1"} | COST_RULE, "model.threshold"),
        ({"metric": "recall"}, "model.threshold.metric"),
        ({"cost": {"false_positive": 0, "false_negative": 1}}, "model.threshold.cost.false_positive"),
    ],
)
def test_invalid_threshold_option_raises_one_error_with_field_path(threshold, expected_path):
    with pytest.raises(ValidationError) as error_info:
        build_spec(model={"threshold": threshold})
    assert [format_field_path(error["loc"]) for error in error_info.value.errors()] == [expected_path]


@pytest.mark.parametrize(("target", "class_count"), [("y", 2), ("weight", 0)])
def test_penalty_search_with_gini_metric_preserves_task_type(target, class_count):
    trained_model = train_model(
        generate_table(), build_spec(target=target, metric="gini", model={"penalty": "ridge"})
    )
    assert len(trained_model.predictor.target_encoding.classes) == class_count
    assert trained_model.record.search.best.mean == pytest.approx(
        trained_model.record.metrics.validation["gini"]
    )
