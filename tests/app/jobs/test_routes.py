"""The job routes, on a real server."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import (
    WAIT_HEADERS,
    assert_problem,
    make_unique_name,
    run_job,
    train_model,
    upload_dataset,
    wait_for_job,
)
from tests.support.programs import wait_until

# This would run for hours, so a test that submits it must end the job.
LONG_RUNNING_SPEC = {
    "model": {"solver": {"kind": "sgd", "max_epochs": 1_000_000, "tol": 0}},
    "validation": {"folds": 100},
}


@pytest.fixture(scope="module")
def rentals_training_request(client):
    """Upload the bike rentals table, and return a minimal training request body for it."""
    return {"dataset": upload_dataset(client)["id"], "target": "count"}


@pytest.fixture
def long_running_job(per_database_client):
    """Yield a submitted job with `LONG_RUNNING_SPEC`, and cancel it afterwards."""
    body = {
        "dataset": upload_dataset(per_database_client)["id"],
        "target": "count",
        "name": make_unique_name(),
        **LONG_RUNNING_SPEC,
    }
    job = per_database_client.post("/jobs/train", json=body).raise_for_status().json()
    yield job
    per_database_client.post(f"/jobs/{job['id']}/cancel")


def parse_events(response):
    """Yield the name and parsed data of each server-sent event in `response`."""
    for line in response.iter_lines():
        field, _, value = line.partition(": ")
        if field == "event":
            name = value
        elif field == "data":
            yield name, json.loads(value)


@pytest.mark.slow
def test_bike_rentals_model_after_restart_returns_same_predictions(start_server, database_url, public_data):
    server = start_server(database_url=database_url)
    file = public_data / "bike" / "kaggle_train.csv"
    upload_dataset(server.client, file, name="bike")
    spec = {"name": "demand", "exclude": ["casual", "registered"], "model": {"penalty": "lasso"}}
    result = train_model(server.client, "bike", "count", **spec)
    assert len(server.client.get("/models/demand/search").json()["candidates"]) > 10
    rows = list(csv.DictReader(file.read_text().splitlines()))

    def predict_training_rows():
        """Return the live model's predictions for the training rows."""
        response = server.client.post("/models/demand/predict", json={"rows": rows})
        return response.raise_for_status().json()["predictions"]

    initial_predictions = predict_training_rows()
    y_true = np.array([float(row["count"]) for row in rows])
    assert np.mean((initial_predictions - y_true) ** 2) == pytest.approx(
        result["metrics"]["train"]["mse"], rel=1e-9
    )
    assert result["metrics"]["validation"]["mse"] < 0.8 * y_true.var()
    server.restart()
    assert predict_training_rows() == initial_predictions


def test_submit_returns_202_without_wait_and_200_with_wait(per_database_client):
    body = {
        "dataset": upload_dataset(per_database_client)["id"],
        "target": "count",
        "name": make_unique_name(),
    }
    accepted_response = per_database_client.post("/jobs/train", json=body)
    assert (accepted_response.status_code, accepted_response.json()["status"]) == (202, "queued")
    assert accepted_response.headers["Location"] == f"/api/v1/jobs/{accepted_response.json()['id']}"
    job = wait_for_job(per_database_client, accepted_response.json())
    assert (job["status"], job["attempt"], job["error"]) == ("succeeded", 1, None)
    assert job["created_at"] <= job["started_at"] <= job["ended_at"]
    assert set(job["result"]) == {
        *("model_id", "version", "metrics", "diagnostics", "promotion"),
        *("dataset_id", "dataset_name", "rows", "excluded_rows"),
    }
    model = per_database_client.get(f"/models/{body['name']}").json()
    assert (model["id"], model["version"]) == (job["result"]["model_id"], 1)
    assert per_database_client.post("/jobs/train", json=body, headers=WAIT_HEADERS).status_code == 200


@pytest.mark.parametrize(
    ("overrides", "status", "expected_text"),
    [
        ({"target": "cuont"}, 422, "cuont"),
        ({"features": ["temp", "altitude"]}, 422, "altitude"),
        ({"target": "weather", "model": {"family": "gaussian"}}, 422, "weather"),
        ({"validation": {"folds": 9}}, 422, "folds"),
        ({"model": {"lamda": 1}}, 422, "lamda"),
        ({"name": None, "promote": True}, 422, "promote"),
        ({"dataset": "no-such-table"}, 404, "no-such-table"),
    ],
)
def test_submit_with_invalid_request_names_the_cause_and_stores_nothing(
    client, overrides, status, expected_text
):
    table = "temp,weather,count\n" + "".join(f"{n},{'abc'[n % 3]},{n * n}\n" for n in range(6))
    body = {"dataset": upload_dataset(client, table)["id"], "target": "count", "name": make_unique_name()}
    assert_problem(client.post("/jobs/train", json=body | overrides), status, expected_detail=expected_text)
    assert client.get("/jobs", params={"dataset": body["dataset"]}).json()["items"] == []
    assert client.get(f"/models/{body['name']}").status_code == 404


def test_upload_with_empty_file_returns_422_and_stores_nothing(client):
    name = make_unique_name()
    assert_problem(client.post("/datasets", params={"name": name}, content=b""), 422, expected_detail="empty")
    assert client.get(f"/datasets/{name}").status_code == 404


def test_job_with_filter_matching_no_rows_fails_without_retry(client, rentals_training_request):
    name = make_unique_name()
    job = run_job(client, "train", **rentals_training_request, name=name, filter="count < 0")
    assert (job["status"], job["attempt"], job["result"]) == ("failed", 1, None)
    assert job["error"]["status"] == 422
    assert "filter" in job["error"]["detail"]
    assert client.get(f"/models/{name}").status_code == 404


def test_running_job_streams_progress_and_blocks_deletion_until_cancelled(
    per_database_client, long_running_job
):
    job_path = f"/jobs/{long_running_job['id']}"
    with per_database_client.stream("GET", f"{job_path}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        stream = parse_events(response)
        job = next(job for _, job in stream if len((job["trace"] or {}).get("epoch", ())) > 2)
        assert job["status"] == "running"
        assert (job["progress"]["epoch"], job["progress"]["cost"]) == (
            job["trace"]["epoch"][-1],
            job["trace"]["cost"][-1],
        )
        assert (
            per_database_client.get(job_path, headers={"Prefer": "respond-async, wait=0.05"}).json()[
                "ended_at"
            ]
            is None
        )
        assert_problem(per_database_client.delete(f"/datasets/{long_running_job['dataset_id']}"), 409)
        assert_problem(per_database_client.delete(job_path), 409, "job_pending")
        assert per_database_client.post(f"{job_path}/cancel").json()["status"] == "cancelled"
        event_name, last_event = list(stream)[-1]
    assert (event_name, last_event["status"]) == ("end", "cancelled")
    assert last_event["revision"] > job["revision"]
    assert per_database_client.post(f"{job_path}/cancel").status_code == 200
    # The only worker is available again, and the cancelled run stored no model.
    assert (
        train_model(
            per_database_client, long_running_job["dataset_id"], "count", name=long_running_job["name"]
        )["version"]
        == 1
    )


def test_ended_job_streams_one_event_rejects_cancel_and_allows_delete(client, rentals_training_request):
    job = run_job(client, "train", **rentals_training_request)
    job_path = f"/jobs/{job['id']}"
    with client.stream("GET", f"{job_path}/events") as response:
        assert [(name, event["result"]) for name, event in parse_events(response)] == [("end", job["result"])]
    assert_problem(client.post(f"{job_path}/cancel"), 409, "job_ended")
    assert_problem(client.get(f"{job_path}/output"), 404, "output_not_found")
    assert client.delete(job_path).status_code == 204
    for path in (job_path, f"{job_path}/events", f"{job_path}/output"):
        assert_problem(client.get(path), 404, "job_not_found")
    assert client.get(f"/models/{job['result']['model_id']}").status_code == 200


def test_submit_with_repeated_idempotency_key_creates_one_job(per_database_client):
    name, idempotency_headers = make_unique_name(), {"Idempotency-Key": make_unique_name()}
    body = {"dataset": upload_dataset(per_database_client, name=name)["name"], "target": "count"}

    def submit_job(body):
        """Submit `body` with the shared idempotency key, wait for the job, and return the response."""
        return per_database_client.post("/jobs/train", json=body, headers=idempotency_headers | WAIT_HEADERS)

    with ThreadPoolExecutor(6) as executor:
        (job_id,) = {response.json()["id"] for response in executor.map(submit_job, [body] * 6)}
    assert [
        job["id"] for job in per_database_client.get("/jobs", params={"dataset": name}).json()["items"]
    ] == [job_id]
    assert_problem(submit_job(body | {"seed": 1}), 422, "idempotency_key_reused")
    wait_until(lambda: per_database_client.delete(f"/datasets/{name}").status_code == 204)
    assert submit_job(body).json()["id"] == job_id
    per_database_client.delete(f"/jobs/{job_id}").raise_for_status()
    assert_problem(submit_job(body), 410, "idempotency_key_spent", job_id)


def test_list_jobs_with_filters_and_cursor_returns_matches_newest_first(client, rentals_training_request):
    name = make_unique_name()
    job_ids = [
        run_job(client, "train", **rentals_training_request, name=name, filter=f"count > {threshold}")["id"]
        for threshold in (0, 9999, 1)
    ]

    def get_job_page(**query):
        """Return the job ids and the next cursor of the page selected by `query`."""
        body = client.get("/jobs", params={"name": name, **query}).raise_for_status().json()
        return [job["id"] for job in body["items"]], body["next_cursor"]

    first_page_ids, cursor = get_job_page(limit=2)
    assert first_page_ids == [job_ids[2], job_ids[1]]
    assert get_job_page(limit=2, cursor=cursor) == ([job_ids[0]], None)
    assert get_job_page(status="failed") == ([job_ids[1]], None)
    assert get_job_page(kind="curve") == ([], None)


def test_compare_curve_and_predict_jobs_on_success_return_results(client, rentals_training_request):
    name = make_unique_name()
    candidates = [{"label": "wind", "features": ["wind"]}, {"label": "all"}]
    comparison = run_job(client, "compare", **rentals_training_request, name=name, candidates=candidates)[
        "result"
    ]
    assert [leaderboard_entry["label"] for leaderboard_entry in comparison["leaderboard"]] == [
        "all",
        "wind",
        "baseline",
    ]
    assert client.get(f"/models/{name}").json()["id"] == comparison["best_model_id"]
    job = run_job(
        client,
        "curve",
        **rentals_training_request,
        name="polynomial",
        features=["temp"],
        vary="degree",
        values=[1, 2],
    )
    curve = job["result"]
    assert job["name"] == "polynomial"
    assert curve["train"][1] <= curve["train"][0]
    batch_job = run_job(client, "predict", model=name, dataset=rentals_training_request["dataset"])
    output = client.get(f"/jobs/{batch_job['id']}/output").raise_for_status()
    assert len(list(csv.DictReader(output.text.splitlines()))) == 360


def test_prometheus_succeeded_job_count_after_training_increases_by_one(server, rentals_training_request):
    def get_succeeded_count():
        """Return the number of succeeded `train` jobs reported by /metrics."""
        families = text_string_to_metric_families(server.root.get("/metrics").text)
        samples = {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }
        assert ("fitwell_queue_depth",) in samples
        return samples.get(("fitwell_job_duration_seconds_count", "succeeded", "train"), 0)

    train_model(server.client, **rentals_training_request)
    initial_count = get_succeeded_count()
    train_model(server.client, **rentals_training_request)
    assert get_succeeded_count() == initial_count + 1


def test_event_stream_reconnecting_after_end_returns_204(client, rentals_training_request):
    job = client.post("/jobs/train", json=rentals_training_request | LONG_RUNNING_SPEC).json()
    client.post(f"/jobs/{job['id']}/cancel").raise_for_status()
    path = f"/jobs/{job['id']}/events"
    replay_response = client.get(path, headers={"Last-Event-ID": "0"})
    assert "event: end" in replay_response.text
    (end_id,) = [
        line.removeprefix("id: ") for line in replay_response.text.splitlines() if line.startswith("id: ")
    ]
    response = client.get(path, headers={"Last-Event-ID": end_id})
    assert (response.status_code, response.content) == (204, b"")
