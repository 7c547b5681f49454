"""Tests of the default positive class, the per-class metrics and `class_not_predicted`."""

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


def train_classifier(labels, cut_points, noise_scale=1.0, **spec):
    """Train a classifier with the fields `spec` on 600 rows, and return its record and the columns.

    A row's class is `labels[i]`, where i is the number of `cut_points` below x + `noise_scale` × noise.
    """
    x, noise = np.random.default_rng(0).normal(size=(2, 600))
    columns = {"x": x, "y": np.array(labels)[np.searchsorted(cut_points, x + noise_scale * noise)]}
    columns["weight"] = 1.0 + np.arange(600) % 3
    spec = TrainingSpec.model_validate({"target": "y", "features": ["x"]} | spec)
    return train_model(Table.from_arrays(columns), spec).record, columns


@pytest.mark.parametrize(
    "labels",
    [("nein", "ja"), ("no", "Yes"), ("NEE", "JA"), ("false", "TRUE"), ("n", "Y"), ("non", "Oui"), ("a", "b")],
)
@pytest.mark.parametrize("kind", ["linear", "tree"])
def test_positive_class_default_is_truthy_label_or_second_class(labels, kind):
    record, _ = train_classifier(labels, [0], model={"kind": kind})
    assert record.spec.model.positive_class == labels[1]


def test_explicit_positive_class_overrides_truthy_label():
    default_record, _ = train_classifier(("nein", "ja"), [0])
    explicit_record, _ = train_classifier(("nein", "ja"), [0], model={"positive_class": "nein"})
    assert default_record.theta[1].value > 0
    assert explicit_record.theta[1].value == pytest.approx(-default_record.theta[1].value)


@pytest.mark.parametrize(("labels", "cut_points"), [(("nein", "ja"), [1]), (("c", "a", "b"), [-1, 0.5])])
def test_per_class_metrics_on_weighted_held_out_rows_match_scikit_learn(labels, cut_points):
    record, columns = train_classifier(labels, cut_points, weights="weight")
    expected = precision_recall_fscore_support(
        record.scored.actual, record.scored.predicted, average=None, sample_weight=columns["weight"]
    )
    class_metrics = record.metrics.validation["per_class"]
    assert [class_scores["label"] for class_scores in class_metrics] == sorted(labels)
    for name, expected_values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        np.testing.assert_allclose([class_scores[name] for class_scores in class_metrics], expected_values)
    assert "class_not_predicted" not in [diagnostic.code for diagnostic in record.diagnostics]


@pytest.mark.parametrize(
    ("labels", "expected_hint"),
    [(("valid", "fraud"), "raise `threshold`"), (("no", "yes"), "lower `threshold`")],
)
def test_class_not_predicted_diagnostic_names_rare_class_and_suggests_threshold_change(labels, expected_hint):
    record, _ = train_classifier(labels, [7], noise_scale=4)
    (class_scores,) = (
        class_scores
        for class_scores in record.metrics.validation["per_class"]
        if class_scores["label"] == labels[1]
    )
    assert (class_scores["precision"], class_scores["recall"], class_scores["f1"]) == (None, 0, 0)
    (message,) = (
        diagnostic.message for diagnostic in record.diagnostics if diagnostic.code == "class_not_predicted"
    )
    assert repr(labels[1]) in message and expected_hint in message
