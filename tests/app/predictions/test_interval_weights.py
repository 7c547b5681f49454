"""Tests of the spec's `weights` column as an optional input of prediction intervals, in every interface."""

import io

import numpy as np
import polars as pl
import pytest

from tests.support.api import assert_problem, make_unique_name, run_job, train_model, upload_dataset

ROWS = pl.DataFrame({"x": [0.5] * 3, "n": [1, 4, None]})


@pytest.fixture(scope="module")
def model_name(client):
    """Return the name of a model trained with the weight column `n`, whose median is 4.

    Each target is the mean of `n` observations, so its variance is 1 / `n`.
    """
    rng, name = np.random.default_rng(0), make_unique_name()
    x, counts = rng.normal(size=600), rng.choice([1, 4, 16], 600)
    table = pl.DataFrame({"x": x, "n": counts, "y": x + rng.normal(size=600) / np.sqrt(counts)})
    train_model(client, upload_dataset(client, table.write_csv()), "y", weights="n", name=name)
    return name


def request_json_intervals(client, model_name, table):
    """Return the 90% prediction intervals of `model_name` for `table`, sent as JSON rows."""
    return client.post(f"/models/{model_name}/predict?interval=0.9", json={"rows": table.to_dicts()}).json()[
        "intervals"
    ]


def request_csv_intervals(client, model_name, table):
    """Return the 90% prediction intervals of `model_name` for `table`, sent as a CSV body."""
    path, headers = f"/models/{model_name}/predict?interval=0.9&strict=true", {"Content-Type": "text/csv"}
    return client.post(path, content=table.write_csv(), headers=headers).json()["intervals"]


def request_tensor_intervals(client, model_name, table):
    """Return the 90% prediction intervals of `model_name` for `table`, sent as KServe V2 tensors."""
    inputs = [
        {
            "name": column.name,
            "datatype": "FP64",
            "shape": [len(column)],
            "data": column.fill_null(0).to_list(),
        }
        for column in table
    ]
    body = {"inputs": inputs, "parameters": {"interval": 0.9}, "outputs": [{"name": "intervals"}]}
    response = client.post(client.base_url.join(f"/v2/models/{model_name}/infer"), json=body)
    return np.reshape(response.json()["outputs"][0]["data"], (-1, 2))


def request_batch_intervals(client, model_name, table):
    """Return the 90% prediction intervals of `model_name` for `table`, computed by a batch job."""
    dataset = upload_dataset(client, table.write_csv())["id"]
    job = run_job(client, "predict", model=model_name, dataset=dataset, interval=0.9)
    output = pl.read_csv(io.BytesIO(client.get(f"/jobs/{job['id']}/output").content))
    return output.select("interval_low", "interval_high").to_numpy()


@pytest.mark.parametrize(
    "predict_intervals",
    [request_json_intervals, request_csv_intervals, request_tensor_intervals, request_batch_intervals],
)
def test_interval_weight_in_each_interface_scales_width_and_defaults_to_median(
    client, model_name, predict_intervals
):
    interval_widths = np.diff(predict_intervals(client, model_name, ROWS)).ravel()
    np.testing.assert_allclose(interval_widths / interval_widths[1], [2, 1, 1])
    np.testing.assert_allclose(
        np.diff(predict_intervals(client, model_name, ROWS.drop("n"))), interval_widths[1]
    )
    assert np.diff(predict_intervals(client, model_name, ROWS[:1])).item() == pytest.approx(
        interval_widths[0]
    )


@pytest.mark.parametrize(("weight", "code"), [(-1, "invalid_weights"), ("many", "invalid_value")])
def test_predict_invalid_weight_returns_422_only_with_interval_option(client, model_name, weight, code):
    path, body = f"/models/{model_name}/predict", {"rows": [{"x": 1, "n": weight}]}
    assert_problem(client.post(path, json=body, params={"interval": 0.9}), 422, code, "'n'")
    assert client.post(path, json=body).status_code == 200
