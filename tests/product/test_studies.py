"""Tests that the examples in docs/studies.md run and produce the documented results."""

import csv

import pytest

from tests.support.manual import parse_json_documents, run_examples
from tests.support.rate_tables import predict_from_workbook


@pytest.mark.slow
def test_case_study_examples_on_new_server_match_documented_results(start_server, tmp_path):
    server = start_server(data_dir=tmp_path / "fitwell-data")
    outputs = map(parse_json_documents, run_examples("docs/studies.md", server.port, tmp_path))
    _, (_, term_views), (tariff_job,), (quote,), (_, churn_model), (evaluation,) = outputs

    region_term = next(term for term in term_views["terms"] if term["name"] == "region")
    with (tmp_path / "policies.csv").open() as file:
        policies = list(csv.DictReader(file))
    assert region_term["axes"][0]["levels"] == ["city", "rural", "town"]
    for level_index, (region, relativity) in enumerate({"city": 1.5, "rural": 0.7, "town": 1}.items()):
        assert region_term["exp_ci_low"][level_index] <= relativity <= region_term["exp_ci_high"][level_index]
        policy_years = sum(float(policy["years"]) for policy in policies if policy["region"] == region)
        assert region_term["exposures"][level_index] == pytest.approx(policy_years)
    assert tariff_job["result"]["metrics"]["validation"]["gini"] == pytest.approx(0.25, abs=0.03)
    quoted_row = {"region": "city", "age": 23, "power": 120, "years": 0.5}
    workbook_quote = predict_from_workbook((tmp_path / "tariff.xlsx").read_bytes(), [quoted_row])
    assert [workbook_quote] == pytest.approx(quote["predictions"], rel=1e-12)

    search, metrics = churn_model["threshold_search"], evaluation["metrics"]
    assert churn_model["threshold"] == pytest.approx(1 / 6, abs=0.05)
    assert search["value"] < 0.8 * search["default_value"]
    (_, false_positives), (false_negatives, true_positives) = metrics["confusion"]
    assert (false_negatives + true_positives) / evaluation["rows"] == pytest.approx(1 / 8, abs=0.02)
    new_cost = (20 * false_positives + 100 * false_negatives) / evaluation["rows"]
    assert new_cost == pytest.approx(search["value"], rel=0.1)
