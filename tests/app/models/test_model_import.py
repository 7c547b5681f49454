"""Tests of model import with corrupt and extremely large model files."""

import json

import pytest

from tests.support.api import assert_problem
from tests.support.model_fuzzing import fuzz_model_import
from tests.support.serving import build_linear_model_file, predict_rows


@pytest.mark.slow
def test_import_of_mutated_file_is_rejected_or_produces_usable_model():
    report = fuzz_model_import(case_count=150, seed=0, kinds=("curved", "logit", "class_tree"))
    assert report.crashes == []
    assert min(report.accepted_count, report.rejected_count) > 10
    assert report.peak_bytes < 50 << 20


def test_import_with_oversized_term_names_returns_422(client):
    name, levels = "c" * 100_000, [f"level {index}" for index in range(4_096)]
    model_file = build_linear_model_file(0)
    model_file["encoder"] = {
        "coding": "reference",
        "inputs": [{"name": name, "type": "category"}],
        "features": [name],
        "categories": [{"column": name, "levels": levels, "shares": [1 / len(levels)] * len(levels)}],
    }
    model_file["estimator"]["theta"] = [[0] * len(levels)]
    assert_problem(client.post("/models/import", json=model_file), 422, "invalid_model", "term names exceed")


def test_explanation_paths_of_deep_tree_count_toward_response_size_limit(client):
    model_file, node_indices = build_linear_model_file(0), range(10_001)
    split_mask = [node % 2 == 0 and node != node_indices[-1] for node in node_indices]
    model_file["encoder"]["coding"] = "tree"
    model_file["estimator"] = {
        "kind": "tree",
        "feature": [0 if is_split else -1 for is_split in split_mask],
        "left": [node + 1 if split_mask[node] else -1 for node in node_indices],
        "threshold": [node / 10_000 for node in node_indices],
        "missing_left": split_mask,
        "value": list(node_indices),
        "rows": list(node_indices),
    }
    model_id = client.post("/models/import", json=model_file).raise_for_status().json()["id"]
    assert len(predict_rows(client, model_id, [{"x": 5}], explain=True)["explanations"][0]["path"]) == 5_000
    response = client.post(f"/models/{model_id}/predict?explain=true", json={"columns": {"x": [5] * 2_000}})
    assert_problem(response, 413, "too_many_rows")


def test_import_with_unknown_first_key_is_rejected_before_parsing(client):
    response = client.post("/models/import", content=b' {"rows": [{"x": 1}, the rest is never parsed')
    assert_problem(response, 422, "invalid_model", "rows: unknown field")


def test_import_of_large_file_without_a_required_key_is_rejected_before_parsing(client):
    content = '{"format": "fitwell.model", "version": 1, "encoder": the rest is never parsed' + " " * (
        1 << 20
    )
    response = client.post("/models/import", content=content)
    assert_problem(response, 422, "invalid_model", "estimator: this field is required")


def test_import_of_large_file_is_validated_and_stored(client):
    model_file, padding = build_linear_model_file(2), " " * (1 << 20)
    model = client.post("/models/import", content=json.dumps(model_file) + padding).raise_for_status().json()
    assert predict_rows(client, model["id"], [{"x": 1}])["predictions"] == [3]
    model_file["encoder"]["centres"] = ["a", "b"]
    response = client.post("/models/import", content=json.dumps(model_file) + padding)
    assert_problem(response, 422, "invalid_model", "encoder.centres.0")


def test_import_of_mutated_additive_file_is_rejected_or_produces_usable_model():
    report = fuzz_model_import(case_count=60, seed=0, kinds=("class_additive",))
    assert report.crashes == []
    assert min(report.accepted_count, report.rejected_count) > 0
