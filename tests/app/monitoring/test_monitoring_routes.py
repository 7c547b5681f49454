"""Tests of monitoring on real servers: every serving interface, Prometheus, the page and a killed process."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

from app.core.database import Database
from app.core.resources import SQLITE_FILE
from app.monitoring.buckets import load_buckets
from tests.support.api import assert_problem, make_unique_name, run_job, train_model, upload_dataset
from tests.support.programs import wait_until
from tests.support.serving import (
    FEATURES,
    SHOP,
    SPECS,
    generate_sales,
    get_sales_dataset,
    import_linear_model,
    predict_rows,
)

SHIFTED_TABLE = generate_sales(200, 21).with_columns(
    pl.col("temp") + 10,
    pl.when(pl.int_range(200) < 2).then(pl.lit("secret shop")).otherwise(SHOP).alias(SHOP),
)


def train_sales_model(client, **options):
    """Train a new logistic model of the sales table with `options`, and return its id."""
    spec = SPECS["logistic"] | options
    return train_model(client, get_sales_dataset(client), features=FEATURES, **spec)["model_id"]


def get_monitoring_report(client, model_ref, **query):
    """Return the drift statistics of `model_ref` (id or name), selected by the parameters `query`."""
    return client.get(f"/models/{model_ref}/monitoring", params=query).raise_for_status().json()


def send_prediction_rows(server, model_id, interface, table):
    """Request predictions for the rows of `table` from the model `model_id` on `server`.

    `interface` selects the request type: single rows, JSON, CSV, KServe or a batch job.
    """
    client, path = server.client, f"/models/{model_id}/predict"
    match interface:
        case "single rows":
            for row in table.to_dicts():
                predict_rows(client, model_id, [row])
        case "json with a failed row":
            predict_rows(client, model_id, [*table.to_dicts(), {"temp": "warm"}], on_error="null")
        case "csv in the process pool":
            body = table.with_columns(padding=pl.lit("x" * 400)).write_csv()
            client.post(path, content=body, headers={"Content-Type": "text/csv"}).raise_for_status()
        case "kserve":
            for chunk in table.select(FEATURES).iter_slices(50):
                columns = chunk.with_columns(pl.exclude("open").cast(pl.String).fill_null(""))
                tensors = [
                    {
                        "name": name,
                        "shape": [50],
                        "datatype": "BOOL" if name == "open" else "BYTES",
                        "data": cells,
                    }
                    for name, cells in columns.to_dict(as_series=False).items()
                ]
                server.root.post(f"/v2/models/{model_id}/infer", json={"inputs": tensors}).raise_for_status()
        case "batch":
            dataset_id = upload_dataset(client, table.write_csv())["id"]
            assert run_job(client, "predict", model=model_id, dataset=dataset_id)["status"] == "succeeded"
        case _:
            raise ValueError(f"unknown `interface` {interface!r}")


@pytest.mark.parametrize(
    "interface", ["single rows", "json with a failed row", "csv in the process pool", "kserve", "batch"]
)
def test_monitoring_drift_for_each_interface_equals_evaluation_drift(server, interface):
    client, model_id = server.client, train_sales_model(server.client)
    send_prediction_rows(server, model_id, interface, SHIFTED_TABLE)
    dataset_id = upload_dataset(client, SHIFTED_TABLE.write_csv())["id"]
    drift = client.post(f"/models/{model_id}/evaluate", json={"dataset": dataset_id}).json()["drift"]
    monitoring = get_monitoring_report(client, model_id)
    assert monitoring | {"series": []} == drift
    assert sum(period["rows"] for period in monitoring["series"]) == monitoring["rows"] == 200
    inputs = {input_drift["name"]: input_drift for input_drift in monitoring["inputs"]}
    assert [name for name in inputs if inputs[name]["status"] == "drifted"] == ["temp"]
    assert inputs["temp"]["missing_rate"] == SHIFTED_TABLE["temp"].null_count() / 200
    assert (inputs[SHOP]["unseen_rate"], monitoring["prediction"]["status"]) == (0.01, "drifted")


def test_drift_in_prometheus_metrics_and_model_page_omits_request_values(server):
    name = make_unique_name("monitored")
    model_id = train_sales_model(server.client, name=name)
    predict_rows(server.client, name, SHIFTED_TABLE.to_dicts())
    monitoring, metrics_text = get_monitoring_report(server.client, name), server.root.get("/metrics").text
    sample_values = {
        (sample.name.removeprefix("fitwell_monitoring_"), sample.labels.get("input")): sample.value
        for family in text_string_to_metric_families(metrics_text)
        for sample in family.samples
        if sample.labels.get("model") == name
    }
    assert (sample_values["rows", None], sample_values["drifted", None]) == (200, 1)
    assert sample_values["prediction_psi", None] == monitoring["prediction"]["psi"]
    for input_drift in monitoring["inputs"]:
        for field in ("psi", "missing_rate", "unseen_rate"):
            assert sample_values[f"input_{field}", input_drift["name"]] == input_drift[field]
        assert sample_values["input_drifted", input_drift["name"]] == (input_drift["status"] == "drifted")
    page_text = server.root.get(f"/models/{model_id}").text
    assert "temp and the prediction drifted" in page_text
    assert "/plots/drift" in page_text
    assert "secret shop" not in f"{monitoring} {metrics_text} {page_text}"
    assert "Has the data changed" not in server.client.get(f"/models/{model_id}/report").text


def test_monitoring_of_imported_model_reports_insufficient_data_and_filters_by_time_window(client):
    model_id, now = import_linear_model(client, make_unique_name(), 0)["id"], datetime.now(UTC)
    predict_rows(client, model_id, [{"x": 1}, {"x": None}] * 100)
    monitoring = get_monitoring_report(client, model_id)
    assert (monitoring["status"], monitoring["inputs"][0]["missing_rate"]) == ("insufficient_data", 0.5)
    earlier_time, later_time = ((now + timedelta(hours=hours)).isoformat() for hours in (-2, 2))
    windows = [{"since": earlier_time, "until": later_time}, {"since": later_time}, {"until": earlier_time}]
    windows += [{"since": "0001-01-01T00:00:00+23:00", "until": "9999-12-31"}]
    assert [get_monitoring_report(client, model_id, **window)["rows"] for window in windows] == [
        200,
        0,
        0,
        200,
    ]
    response = client.get(
        f"/models/{model_id}/monitoring", params={"since": later_time, "until": earlier_time}
    )
    assert_problem(response, 422, "invalid_request", "`since`")


def test_traffic_counts_after_server_kill_include_all_flushed_rows(start_server):
    server = start_server(workers=0, monitoring_flush_seconds=0.5)
    model_id = import_linear_model(server.client, "served", 0)["id"]

    def count_stored_rows():
        """Return the number of predicted rows that the server has flushed to the database for `model_id`."""
        database = Database(f"sqlite:///{server.data_dir / SQLITE_FILE}")
        with closing(database), database.begin_read() as session:
            return sum(count_vector[0] for count_vector in load_buckets(session, model_id, 0).values())

    for expected_row_count in (3, 6):
        predict_rows(server.client, "served", [{"x": 1}] * 3)
        wait_until(lambda row_count=expected_row_count: count_stored_rows() == row_count)
    predict_rows(server.client, "served", [{"x": 1}] * 10)
    assert get_monitoring_report(server.client, "served")["rows"] == 16
    server.kill()
    assert count_stored_rows() in (6, 16)
