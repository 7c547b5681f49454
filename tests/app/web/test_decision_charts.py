"""Tests of the precision-recall, gain and cost-by-threshold charts, and of their section of the report."""

from datetime import UTC, datetime

import numpy as np
import pytest
from sklearn.metrics import precision_recall_curve

from app.web.charts.registry import ChartNotApplicableError, Options, build_figure
from app.web.charts.sources.model import ModelChartSource
from app.web.reports.model import build_model_report
from tests.support.feature_tables import fit_table


def build_trained_model_source(target, **spec):
    """Train a model on generated data with the options `spec`, and return its `ModelChartSource`.

    `target` selects the target: "churn" (binary), "claims" (counts) or "profit" (signed numbers).
    """
    rng = np.random.default_rng(0)
    x, years = rng.normal(size=400), rng.uniform(0.1, 2, 400)
    targets = {
        "churn": x + rng.logistic(size=400) > 1,
        "claims": rng.poisson(years * np.exp(x)),
        "profit": x**3,
    }
    trained_model = fit_table({"x": x, "years": years, "y": targets[target]}, features=["x"], **spec)
    record_json = trained_model.record.model_dump_json().encode()
    return ModelChartSource("id", "title", datetime.now(UTC), trained_model.predictor.to_json(), record_json)


def get_line_points(source, kind):
    """Return the x and y arrays of the first layer of the chart `kind` of `source`."""
    spec = build_figure(source, kind, Options()).to_vega_lite(520)
    chart_points = spec["datasets"][spec["layer"][0]["data"]["name"]]
    return np.array([[chart_point["x"], chart_point["y"]] for chart_point in chart_points]).T


def test_decision_charts_of_binary_model_match_reference_curves():
    threshold_spec = {"cost": {"false_positive": 1, "false_negative": 4}}
    source = build_trained_model_source(
        "churn", model={"threshold": threshold_spec}, validation={"kind": "kfold"}
    )
    y_true, probabilities = (
        np.array(source.record.scored.actual),
        np.array(source.record.scored.probabilities)[:, 1],
    )
    precisions, recalls, _ = precision_recall_curve(y_true, probabilities)
    expected_points = [recalls[-2::-1], precisions[-2::-1]]
    np.testing.assert_allclose(get_line_points(source, "precision_recall")[:, 1:], expected_points, atol=1e-5)
    top_half_gain = y_true[np.argsort(-probabilities)[:200]].sum() / y_true.sum()
    assert np.interp(0.5, *get_line_points(source, "gain")) == pytest.approx(top_half_gain, abs=1e-5)
    thresholds, costs = get_line_points(source, "cost_by_threshold")
    assert costs[[0, -1]] == pytest.approx([1 - y_true.mean(), 4 * y_true.mean()])
    assert np.interp(source.target_encoding.threshold, thresholds, costs) == pytest.approx(
        costs.min(), abs=1e-4
    )
    (section,) = (section for section in build_model_report(source).sections if section.id == "decisions")
    assert len(section.charts) == 3 and "best cost per row" in section.summary


def test_cost_by_threshold_chart_without_misclassification_costs_shows_error_rate():
    source = build_trained_model_source("churn", validation={"kind": "none"})
    error_rate = np.interp(0.5, *get_line_points(source, "cost_by_threshold"))
    assert error_rate == pytest.approx(1 - source.record.metrics.train["accuracy"])


def test_gain_chart_area_with_exposure_matches_gini_metric():
    source = build_trained_model_source(
        "claims", model={"family": "poisson"}, exposure="years", validation={"kind": "none"}
    )
    x, y = get_line_points(source, "gain")
    assert 2 * np.trapezoid(y, x) - 1 == pytest.approx(source.record.metrics.train["gini"], abs=1e-5)


@pytest.mark.parametrize("kind", ["gain", "precision_recall", "cost_by_threshold"])
def test_decision_chart_with_negative_regression_targets_is_not_applicable(kind):
    with pytest.raises(ChartNotApplicableError):
        build_figure(build_trained_model_source("profit"), kind, Options())
