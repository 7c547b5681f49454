"""An additive model through the API: its terms, charts, report, curves and errors."""

import numpy as np
import pytest

from tests.support.api import assert_problem, run_job, train_model, upload_dataset

FEATURES = ["temp", "weather", "datetime"]
MODEL_SECTION = {"kind": "additive", "family": "poisson"}


@pytest.fixture(scope="module")
def base_spec(client):
    """Return the request fields that select the rentals table, its target and its features."""
    return {"dataset": upload_dataset(client)["id"], "target": "count", "features": FEATURES}


@pytest.fixture(scope="module")
def model_path(client, base_spec):
    """Train an additive model with an explicit interaction pair, and return its URL path."""
    result = train_model(client, **base_spec, model=MODEL_SECTION | {"pairs": [["temp", "weather"]]})
    return f"/models/{result['model_id']}"


def get_terms(client, model_path):
    """Return the JSON response of the `/terms` route of the model at the URL path `model_path`."""
    return client.get(f"{model_path}/terms").raise_for_status().json()


def test_terms_of_imported_additive_model_are_unchanged(client, model_path):
    imported_model = client.post("/models/import", content=client.get(f"{model_path}/export").content).json()
    term_views = get_terms(client, model_path)
    assert get_terms(client, f"/models/{imported_model['id']}") == term_views
    terms = {term["name"]: term for term in term_views["terms"]}
    assert {"temp", "weather", "hour(datetime)", "temp × weather"} <= terms.keys()
    for term in terms.values():
        assert np.array(term["exp_values"]) == pytest.approx(np.exp(term["values"]))
        assert np.sum(term["weights"]) == pytest.approx(1, abs=1e-5)


def test_terms_of_linear_model_match_coefficient_standard_errors(client, base_spec):
    path = f"/models/{train_model(client, **base_spec | {'features': ['weather']})['model_id']}"
    (term,) = get_terms(client, path)["terms"]
    _, *theta = client.get(path).json()["theta"]
    assert term["std_errors"] == [0, *(coefficient["std_error"] for coefficient in theta), None]


def test_terms_route_for_tree_model_returns_404(client, base_spec):
    model_id = train_model(client, **base_spec, model={"kind": "tree", "max_depth": 2})["model_id"]
    assert_problem(client.get(f"/models/{model_id}/terms"), 404, "no_terms", "`tree`")


def test_shapes_chart_band_matches_terms(client, model_path):
    term = next(term for term in get_terms(client, model_path)["terms"] if term["name"] == "temp")
    spec = client.get(f"{model_path}/plots/shapes", params={"format": "json", "column": "temp"}).json()
    chart_points = spec["datasets"][spec["layer"][0]["data"]["name"]]
    assert [chart_point["x"] for chart_point in chart_points] == term["axes"][0]["knots"]
    upper_bounds = np.array(term["values"]) + 1.96 * np.array(term["std_errors"])
    assert [chart_point["high"] for chart_point in chart_points] == pytest.approx(upper_bounds[:-1])


def test_report_of_additive_model_includes_shape_and_interaction_charts(client, model_path):
    report = client.get(f"{model_path}/report").raise_for_status().text
    assert "Shape of temp" in report
    assert "The largest is temp with weather" in report


def test_learning_curve_of_additive_model_succeeds(client, base_spec):
    spec = base_spec | {"features": ["temp"], "model": MODEL_SECTION, "validation": {"kind": "holdout"}}
    job = run_job(client, "curve", **spec, vary="training_size")
    assert (job["status"], job["error"]) == ("succeeded", None)


def test_interaction_pair_with_non_feature_column_is_rejected_at_submission(client, base_spec):
    body = base_spec | {"model": MODEL_SECTION | {"pairs": [["temp", "workday"]]}}
    assert_problem(client.post("/jobs/train", json=body), 422, "invalid_spec", "'workday'")


def test_workbook_export_of_tree_model_is_rejected(client, base_spec):
    model_id = train_model(client, **base_spec, model={"kind": "tree", "max_depth": 2})["model_id"]
    assert_problem(client.get(f"/models/{model_id}/export?format=xlsx"), 422, "not_exportable", "`tree`")
