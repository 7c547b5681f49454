"""Prometheus metrics and log output, on a real server."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import make_unique_name, train_model, upload_dataset
from tests.support.programs import wait_until
from tests.support.server import Server


def sum_metric_samples(server, name, **labels):
    """Return the sum of the /metrics samples named `name` that have all of `labels`."""
    families = text_string_to_metric_families(server.root.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(
        sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
    )


def test_prediction_increments_prometheus_request_row_and_warning_counters(server):
    model_id = train_model(
        server.client, upload_dataset(server.client), "count", features=["temp", "weather"]
    )["model_id"]
    counters = [
        ("fitwell_requests_total", {"route": "/api/v1/models/{ref}/predict", "status": "200"}),
        ("fitwell_predictions_total", {}),
        ("fitwell_prediction_warnings_total", {"code": "unseen_category"}),
    ]
    initial_counts = [sum_metric_samples(server, name, **labels) for name, labels in counters]
    rows = [{"temp": 20, "weather": weather} for weather in ("clear", "fog", "hail")]
    server.client.post(f"/models/{model_id}/predict", json={"rows": rows}).raise_for_status()
    final_counts = [sum_metric_samples(server, name, **labels) for name, labels in counters]
    assert [
        final_count - initial_count
        for final_count, initial_count in zip(final_counts, initial_counts, strict=True)
    ] == [1, 3, 2]


def test_log_after_training_and_prediction_is_json_with_ids_and_without_row_values(server):
    request_id, secret = make_unique_name("request"), make_unique_name("secret")
    table = "x,note,y\n" + "".join(f"{row},{secret}{row % 2},{row**2}\n" for row in range(20))
    dataset = upload_dataset(server.client, table)
    model_id = train_model(server.client, dataset, "y")["model_id"]
    job_id = server.client.get("/jobs", params={"dataset": dataset["id"]}).json()["items"][0]["id"]
    body, headers = {"rows": [{"x": secret, "note": secret}]}, {"X-Request-Id": request_id}
    response = server.client.post(f"/models/{model_id}/predict", json=body, headers=headers)
    assert (response.status_code, response.headers["X-Request-Id"]) == (422, request_id)

    wait_until(lambda: request_id in server.read_log())
    lines = [json.loads(line) for line in server.read_log().splitlines()]
    assert any(line.get("request_id") == request_id and line["status"] == 422 for line in lines)
    assert any(line.get("job_id") == job_id for line in lines)
    assert secret not in server.read_log()


def test_migrate_with_missing_database_omits_password_and_traceback(tmp_path, postgres):
    url = postgres.create_database().replace("fitwell@", "fitwell:opensesame@") + "_absent"
    result = Server(tmp_path, database_url=url, database_wait_seconds=0).run_cli("migrate", check=False)
    assert result.returncode == 1
    assert "does not exist" in result.stderr
    assert "opensesame" not in result.stderr
    assert "Traceback" not in result.stderr
