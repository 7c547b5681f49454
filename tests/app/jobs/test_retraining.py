"""Tests of `retrain` and of promotion by quality, through HTTP."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.api import (
    WAIT_HEADERS,
    assert_problem,
    make_unique_name,
    run_job,
    train_model,
    upload_dataset,
    wait_for_job,
)
from tests.support.retraining import corrupt_columns, generate_customers
from tests.support.serving import build_linear_model_file

WEEK_ROW_COUNT, INITIAL_ROW_COUNT = 400, 2_000


def generate_weekly_rows(seed, row_count=WEEK_ROW_COUNT, corruption=None):
    """Return a data frame of `row_count` random customers. `seed` is also the value of the `week` column.

    `corruption` is None, or the name of a data error for `corrupt_columns` to inject.
    """
    rng = np.random.default_rng(seed)
    return pd.DataFrame(corrupt_columns(rng, generate_customers(rng, row_count), corruption)).assign(
        week=seed
    )


def train_first_version(client, **spec):
    """Upload a generated dataset and train `spec` on it. Return the unique name of both dataset and model."""
    name = make_unique_name()
    upload_dataset(client, generate_weekly_rows(0, INITIAL_ROW_COUNT).to_csv(index=False), name=name)
    train_model(client, name, "y", name=name, **spec)
    return name


def append_weekly_rows(client, name, *arguments, **options):
    """Append `generate_weekly_rows(*arguments, **options)` to the dataset `name`; return the new dataset."""
    content = generate_weekly_rows(*arguments, **options).to_csv(index=False)
    return client.post(f"/datasets/{name}/append", content=content).raise_for_status().json()


def retrain_model(client, model_ref, **body):
    """Retrain `model_ref` with the request fields `body`, assert success and return the job's result."""
    response = client.post(f"/models/{model_ref}/retrain", json=body, headers=WAIT_HEADERS)
    assert response.status_code in (200, 202), response.text
    job = wait_for_job(client, response.json())
    assert job["status"] == "succeeded", job["error"]
    return job["result"]


@contextmanager
def send_predictions_continuously(client, name):
    """Send prediction requests to the model `name` from a thread until the block exits.

    Yield the list to which the (status code, model version) of each response is appended.
    """
    body = {"rows": [{"tenure": 5, "charge": 60, "balance": 0, "plan": "pro"}]}
    responses, stop_event = [], threading.Event()

    def send_requests():
        """Request predictions until `stop_event` is set, appending (status code, version) to `responses`."""
        while not stop_event.wait(0.05):
            response = client.post(f"/models/{name}/predict", json=body)
            responses.append((response.status_code, response.json().get("version")))

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_requests)
        try:
            yield responses
        finally:
            stop_event.set()
    future.result()


@pytest.mark.slow
def test_retrain_over_ten_weeks_promotes_valid_data_and_rejects_corrupted_data(per_database_client):
    client, corruptions = per_database_client, {3: "shuffled", 6: "inverted", 8: "cents"}
    name, live_versions, marked_row_count = train_first_version(client), [1], 0
    with send_predictions_continuously(client, name) as responses:
        for week in range(1, 11):
            dataset = append_weekly_rows(client, name, week, corruption=corruptions.get(week))
            result = retrain_model(client, name, promote=True)
            promotion = result["promotion"]
            assert (result["dataset_id"], result["dataset_name"]) == (dataset["id"], name)
            assert (result["rows"], result["excluded_rows"]) == (
                dataset["rows"] - marked_row_count,
                marked_row_count,
            )
            assert ("marked_rows" in [diagnostic["code"] for diagnostic in result["diagnostics"]]) == bool(
                marked_row_count
            )
            assert promotion["promoted"] == (week not in corruptions), promotion
            if promotion["promoted"]:
                assert (promotion["comparison"]["metric"], promotion["comparison"]["rows"]) == (
                    "log_loss",
                    WEEK_ROW_COUNT,
                )
                live_versions.append(result["version"])
            else:
                assert "The data or the world has changed" in promotion["reason"]
                assert promotion["marked_rows"] == WEEK_ROW_COUNT
                marked_row_count += WEEK_ROW_COUNT
            assert client.get(f"/models/{name}").json()["version"] == live_versions[-1]
    assert {status for status, _ in responses} == {200}
    assert len(response_versions := {version for _, version in responses}) > 1 and response_versions <= {
        *live_versions
    }
    history = client.get(f"/models/{name}/aliases/live/history").json()["items"]
    assert [(change["candidate_version"], change["reason"]) for change in history[-2::-1]] == [
        (week + 1, "refused" if week in corruptions else "promoted") for week in range(1, 11)
    ]
    assert history[0]["promotion"] == promotion
    assert client.post(f"/models/{name}/aliases/live/rollback").json()["version"] == live_versions[-2]


def test_retrain_after_accepting_excluded_segment_includes_its_rows_and_promotes(client):
    """A segment is the rows of one append. A rejected promotion excludes it from training until accepted."""
    name = train_first_version(client)
    append_weekly_rows(client, name, 1)
    append_weekly_rows(client, name, 2, corruption="cents")
    assert "'charge'" in retrain_model(client, name, promote=True)["promotion"]["reason"]
    segments = client.get(f"/datasets/{name}/segments").json()["items"]
    assert [segment["status"] for segment in segments] == ["marked", "included"]
    assert retrain_model(client, name, promote=True)["promotion"]["promoted"]
    assert client.post(f"/datasets/{name}/accept").json() == {
        "segment_ids": [segments[0]["id"]],
        "rows": WEEK_ROW_COUNT,
    }
    result = retrain_model(client, name, promote=True)
    assert (result["rows"], result["promotion"]["marked_rows"]) == (INITIAL_ROW_COUNT + 2 * WEEK_ROW_COUNT, 0)
    assert result["promotion"]["promoted"] and result["promotion"]["comparison"]["rows"] == WEEK_ROW_COUNT


def test_retrain_with_invalid_appended_rows_returns_422_until_they_are_excluded(client):
    name = train_first_version(client, weights="tenure")
    invalid_frame = generate_weekly_rows(1)
    invalid_frame.loc[0, "tenure"] = None
    client.post(f"/datasets/{name}/append", content=invalid_frame.to_csv(index=False)).raise_for_status()
    append_weekly_rows(client, name, 2)
    assert_problem(client.post(f"/models/{name}/retrain"), 422, "missing_value", "'tenure'")
    segment_id = client.get(f"/datasets/{name}/segments").json()["items"][-1]["id"]
    assert client.post(f"/datasets/{name}/mark?segment={segment_id}").json()["status"] == "marked"
    result = retrain_model(client, name, promote=True)
    assert result["promotion"]["promoted"] and result["rows"] == INITIAL_ROW_COUNT + WEEK_ROW_COUNT
    assert_problem(client.post(f"/datasets/{name}/mark?segment=seg_{'0' * 24}"), 404, "segment_not_found")


def test_promotion_after_new_upload_finds_new_rows_by_hash(client):
    name = train_first_version(client)

    def upload_and_train_with_promotion(frame, **spec):
        """Upload `frame` in a random row order, train `spec` on it, and return the promotion decision."""
        dataset = upload_dataset(client, frame.sample(frac=1, random_state=0).to_csv(index=False))
        return train_model(client, dataset, "y", name=name, promote=True, exclude=["week"], **spec)[
            "promotion"
        ]

    initial_frame = generate_weekly_rows(0, INITIAL_ROW_COUNT)
    extended_frame = pd.concat([initial_frame, generate_weekly_rows(1)])
    promotion = upload_and_train_with_promotion(extended_frame, features=["plan"])
    assert "It is worse on the 400 new rows" in promotion["reason"] and not promotion["promoted"]
    promotion = upload_and_train_with_promotion(extended_frame[["plan", "y", "week"]])
    assert "lacks an input" in promotion["reason"] and not promotion["promoted"]
    promotion = upload_and_train_with_promotion(generate_weekly_rows(0, INITIAL_ROW_COUNT, "inverted"))
    assert "probably inverted" in promotion["reason"] and not promotion["promoted"]
    promotion = upload_and_train_with_promotion(
        pd.concat([initial_frame, generate_weekly_rows(1, corruption="shuffled")])
    )
    assert "world has changed" in promotion["reason"] and promotion["marked_rows"] == 0
    assert upload_and_train_with_promotion(extended_frame)["promoted"]


def test_promotion_with_few_new_rows_or_deleted_dataset_compares_validation_scores(client):
    name = train_first_version(client)
    dataset = append_weekly_rows(client, name, 1, 99)
    promotion = train_model(client, name, "y", name=name, promote=True, features=["plan"])["promotion"]
    assert "Only 99 new rows" in promotion["reason"] and not promotion["promoted"]
    live_result = retrain_model(client, name, promote=True)
    assert live_result["promotion"]["promoted"]
    append_weekly_rows(client, name, 2)
    client.delete(f"/datasets/{dataset['id']}").raise_for_status()
    promotion = retrain_model(client, name, promote=True)["promotion"]
    assert "dataset is deleted, so the validation scores" in promotion["reason"] and promotion["promoted"]
    assert promotion["comparison"]["live"] == live_result["metrics"]["validation"]["log_loss"]


def test_retrain_of_trained_or_compared_model_resolves_automatic_options_again(client):
    name, ridge_model_spec = train_first_version(client, model={"penalty": "lasso"}), {"penalty": "ridge"}
    compare_fields = {"candidates": [{"label": "ridge", "model": ridge_model_spec}], "name": f"{name}-winner"}
    run_job(client, "compare", dataset=name, target="y", **compare_fields)
    append_weekly_rows(client, name, 1)
    for model_name, penalty in ((name, "lasso"), (f"{name}-winner", "ridge")):
        original_model, retrained_model = (
            client.get(f"/models/{model_ref}").json()
            for model_ref in (model_name, retrain_model(client, model_name)["model_id"])
        )
        assert (
            retrained_model["name"],
            retrained_model["version"],
            retrained_model["spec"]["model"]["penalty"],
        ) == (
            model_name,
            2,
            penalty,
        )
        assert retrained_model["lambda"] != original_model["lambda"]
        assert retrained_model["spec"]["features"] == [*original_model["spec"]["features"], "week"]
    job = run_job(
        client, "compare", dataset=name, target="y", exclude=["week"], promote=True, **compare_fields
    )
    assert job["result"]["promotion"]["comparison"]["rows"] == WEEK_ROW_COUNT


def test_retrain_without_spec_or_dataset_is_rejected(client):
    imported_id = client.post("/models/import", json=build_linear_model_file(0)).json()["id"]
    assert_problem(client.post(f"/models/{imported_id}/retrain"), 422, "not_retrainable", "imported")
    name = train_first_version(client)
    client.delete(f"/datasets/{name}").raise_for_status()
    assert_problem(client.post(f"/models/{name}/retrain"), 422, "not_retrainable", "Set `dataset`")
    dataset = upload_dataset(client, generate_weekly_rows(1).to_csv(index=False))
    model_id = retrain_model(client, name, dataset=dataset["id"])["model_id"]
    assert_problem(client.post(f"/models/{model_id}/retrain"), 422, "not_retrainable", "has no name")
    appended_id = append_weekly_rows(client, dataset["id"], 2)["id"]
    assert retrain_model(client, model_id)["dataset_id"] == appended_id


def test_retrain_of_release_0_1_0_models_uses_resolved_spec_and_appended_rows(start_server, tmp_path):
    data_dir = shutil.copytree(Path(__file__).parents[2] / "releases/0.1.0/sqlite", tmp_path / "restored")
    recording, client = (
        json.loads((data_dir / "answers.json").read_text()),
        start_server(data_dir=data_dir).client,
    )
    client.headers["Authorization"] = f"Bearer {recording['key']}"
    for name in recording["exports"]:
        original_model = client.get(f"/models/{name}").json()
        dataset_path = f"/datasets/{original_model['dataset_name']}"
        rows = client.get(f"{dataset_path}/rows", params={"limit": 120}).json()["items"]
        dataset = client.post(f"{dataset_path}/append", json=rows).raise_for_status().json()
        result = retrain_model(client, name, promote=True)
        assert result["dataset_id"] == dataset["id"] and result["rows"] > original_model["rows"]
        assert result["promotion"]["comparison"], result["promotion"]
        model_spec = client.get(f"/models/{result['model_id']}").json()["spec"]["model"]
        # 0.1.0 had no `covariance`, and its standard errors were the classical ones.
        if model_spec.get("covariance") == {"kind": "classical", "column": None}:
            model_spec["covariance"] = None
        assert model_spec == original_model["spec"]["model"]
