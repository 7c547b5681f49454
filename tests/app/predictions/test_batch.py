"""Tests of batch prediction jobs and their output files."""

import csv
import io

import polars as pl
import pyarrow.parquet as pq
import pytest

from app.predictions.batch_output import WRITERS
from tests.support.api import assert_problem, make_unique_name, run_job, train_model, upload_dataset
from tests.support.serving import (
    SHOP,
    SPECS,
    generate_sales,
    get_sales_dataset,
    get_sales_model,
    import_linear_model,
    predict_rows,
)


def run_batch_job(client, **body):
    """Run a batch job with the request fields `body`, and assert that it succeeds.

    Return the job's result, and the rows of its output file as dicts.
    """
    job = run_job(client, "predict", **body)
    assert job["status"] == "succeeded", job["error"]
    content = client.get(f"/jobs/{job['id']}/output").content
    if body.get("format") == "parquet":
        return job["result"], pq.read_table(io.BytesIO(content)).to_pylist()
    return job["result"], list(csv.DictReader(io.StringIO(content.decode(), newline="")))


@pytest.mark.parametrize("kind", SPECS)
def test_batch_output_matches_predict_endpoint_in_row_order(client, kind):
    table, model = generate_sales(200, 8), get_sales_model(client, kind)
    options = {"interval": 0.8} if SPECS[kind]["target"] in ("amount", "visits") else {}
    dataset = get_sales_dataset(client, 200, 8)
    result, rows = run_batch_job(
        client, model=model, dataset=dataset, keep=["ID", SHOP], format="parquet", **options
    )
    expected = predict_rows(client, model, table.to_dicts(), **options)
    assert [(row["id"], row[SHOP]) for row in rows] == table.select("id", SHOP).rows()
    assert [row["prediction"] for row in rows] == expected["predictions"]
    numeric_columns = (
        ["interval_low", "interval_high"]
        if options
        else [f"probability_{label}" for label in expected["classes"]]
    )
    assert [[row[name] for name in numeric_columns] for row in rows] == expected[
        "intervals" if options else "probabilities"
    ]
    assert [index for index, row in enumerate(rows) if row["warnings"]] == sorted(
        {warning["row"] for warning in expected["warnings"]}
    )
    assert (result["rows"], result["warning_totals"]) == (200, expected["warning_totals"])
    assert result["columns"] == list(rows[0])


def test_batch_invalid_row_in_last_chunk_reports_row_index_or_writes_null(client):
    row_count, invalid_row_index = 300_000, 299_990
    lines = [f"{row},{'oops' if row == invalid_row_index else row % 9}" for row in range(row_count)]
    dataset = upload_dataset(client, "\n".join(["n,x", *lines]), types="x:category")["id"]
    model = import_linear_model(client, make_unique_name(), 0.5)["id"]
    failed_job = run_job(client, "predict", model=model, dataset=dataset)
    assert f"Row {invalid_row_index}, column 'x': 'oops' is not a number" in failed_job["error"]["detail"]

    job = run_job(client, "predict", model=model, dataset=dataset, on_error="null", keep=["n"])
    assert job["result"]["error_totals"] == {"invalid_value": 1}
    output = pl.read_csv(client.get(f"/jobs/{job['id']}/output").content, infer_schema=False)
    assert output["n"].to_list() == list(map(str, range(row_count)))
    assert output["prediction"].to_list() == [
        None if row == invalid_row_index else str(row % 9 + 0.5) for row in range(row_count)
    ]
    assert (
        output["errors"].drop_nulls().to_list()
        == [output["errors"][invalid_row_index]]
        == ["invalid_value: x"]
    )


def test_batch_output_escapes_spreadsheet_formulas_in_csv_only(client):
    texts = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "＝1", "-5", "a=b", 'say "hi", twice']
    table = pl.DataFrame({"=note": texts * 4, "x": [-1.5, 2.5] * 16, "y": ["=a", "@b"] * 16})
    dataset = upload_dataset(client, table.write_csv())["id"]
    model = train_model(client, dataset, "y", features=["x"], model={"kind": "tree"})["model_id"]
    _, rows = run_batch_job(client, model=model, dataset=dataset, keep=["=note", "x"])
    assert [row["'=note"] for row in rows[:8]] == [*(f"'{text}" for text in texts[:5]), *texts[5:]]
    assert [(row["x"], row["prediction"]) for row in rows[:2]] == [("-1.5", "'=a"), ("2.5", "'@b")]
    _, rows = run_batch_job(client, model=model, dataset=dataset, keep=["=note"], format="parquet")
    assert [row["=note"] for row in rows[:8]] == texts


def test_batch_with_different_column_types_casts_to_model_input_types(client):
    level_rows = [("7", "yes", 10), ("A1", "maybe", 20), ("8", "no", 40)]
    training_csv = "code,said,y\n" + "".join(
        f"{code},{label},{y + row % 2}\n" for row in range(9) for code, label, y in level_rows
    )
    model = train_model(
        client, upload_dataset(client, training_csv), "y", model={"penalty": "ridge", "lambda": 0.1}
    )["model_id"]
    prediction_dataset = upload_dataset(client, "code,said\n7,yes\n8,no\n")
    assert [column["type"] for column in prediction_dataset["columns"]] == ["number", "boolean"]
    _, rows = run_batch_job(
        client, model=model, dataset=prediction_dataset["id"], format="parquet", strict=True
    )
    expected = predict_rows(client, model, [{"code": "7", "said": "yes"}, {"code": "8", "said": "no"}])
    assert [row["prediction"] for row in rows] == expected["predictions"]


def test_batch_with_invalid_request_is_rejected_at_submission(client):
    model = import_linear_model(client, make_unique_name(), 1)["id"]
    valid_body = {"model": model, "dataset": upload_dataset(client, "x,prediction\n1,2\n3,4\n")["id"]}
    for override, status, expected_detail in [
        ({"model": "nobody"}, 404, "nobody"),
        ({"dataset": get_sales_dataset(client)}, 422, "needs 'x'"),
        ({"keep": ["z"]}, 422, "'z'"),
        ({"keep": ["prediction"]}, 422, "conflicts with an output column"),
        ({"threshold": 0.5}, 422, "threshold"),
    ]:
        assert_problem(
            client.post("/jobs/predict", json=valid_body | override), status, expected_detail=expected_detail
        )


def test_batch_with_output_prefix_preserves_passthrough_columns_named_like_outputs(client):
    model = import_linear_model(client, make_unique_name(), 1)["id"]
    dataset = upload_dataset(client, "x,prediction,warnings\n1,old,a\n3,older,b\n")["id"]
    _, rows = run_batch_job(
        client, model=model, dataset=dataset, keep=["prediction", "warnings"], prefix="new_"
    )
    assert list(rows[0]) == ["prediction", "warnings", "new_prediction", "new_warnings"]
    assert [row["prediction"] for row in rows] == ["old", "older"]


@pytest.mark.parametrize("file_format", WRITERS)
def test_batch_writers_with_wildcard_column_names_preserve_chunk_order(tmp_path, file_format):
    frames = [
        pl.DataFrame(
            {"*": [f"r{row}"], "^a.*$": [row + 0.5], "": [None if row else "t"]},
            schema_overrides={"": pl.String},
        )
        for row in range(12)
    ]
    WRITERS[file_format](frames, path := tmp_path / "output")
    output = pl.read_csv(path) if file_format == "csv" else pl.read_parquet(path)
    assert output.rows() == pl.concat(frames).rows()


@pytest.mark.parametrize("third_level", ["NA", "Fa"])
def test_batch_with_all_na_category_column_inferred_as_number_matches_online_predictions(client, third_level):
    lines = [
        f"{[third_level, 'Gd', 'Ex'][row_index % 3]},{row_index % 5},{row_index % 3 * 4 + row_index % 7}"
        for row_index in range(60)
    ]
    model = train_model(client, upload_dataset(client, "\n".join(["pool,x,y", *lines])), "y")["model_id"]
    prediction_dataset = upload_dataset(client, "pool,x\nNA,1\nNA,2\n")
    assert prediction_dataset["columns"][0]["type"] == "number"
    _, rows = run_batch_job(client, model=model, dataset=prediction_dataset["id"], format="parquet")
    expected = predict_rows(client, model, [{"pool": "NA", "x": x} for x in (1, 2)])
    assert [row["prediction"] for row in rows] == expected["predictions"]


def test_batch_with_all_na_category_matches_online_and_rejects_missing_time_column(client):
    lines = [
        f"2024-03-{1 + row % 28:02},{row % 2 + 9}:30,{['NA', 'Gd', 'Ex', '', 'Gd'][row % 5]},{row % 7}"
        for row in range(60)
    ]
    training_dataset = upload_dataset(client, "\n".join(["date,time,pool,y", *lines]))
    model = train_model(
        client, training_dataset, "y", model={"penalty": "none"}, validation={"kind": "none"}
    )["model_id"]
    prediction_csv = "date,time,pool,paid,y\n2024-03-05,10:30,NA,Yes,1\n"
    body = {"dataset": upload_dataset(client, "date,pool,y\n2024-03-05,Gd,1\n")["id"]}
    assert_problem(client.post("/jobs/predict", json=body | {"model": model}), 422, "missing_input", "'time'")
    assert_problem(client.post(f"/models/{model}/evaluate", json=body), 422, "missing_input", "'time'")

    dataset = upload_dataset(client, prediction_csv)["id"]
    _, (row,) = run_batch_job(client, model=model, dataset=dataset, keep=["time", "paid"])
    online_response = client.post(
        f"/models/{model}/predict", content=prediction_csv, headers={"Content-Type": "text/csv"}
    )
    assert [float(row["prediction"])] == online_response.json()["predictions"]
    assert (row["time"], row["paid"]) == ("10:30:00", "Yes")


def test_batch_with_level_that_model_reads_as_missing_matches_online_predictions(client):
    lines = [f"{['void', 'Gd', 'Ex'][index % 3]},{index % 3 * 4 + index % 7}" for index in range(60)]
    training_dataset = upload_dataset(client, "\n".join(["pool,y", *lines]), missing="void")
    model = train_model(client, training_dataset, "y")["model_id"]
    prediction_dataset = upload_dataset(client, "pool,id\nvoid,1\nGd,2\n")
    result, rows = run_batch_job(client, model=model, dataset=prediction_dataset["id"], format="parquet")
    expected = predict_rows(client, model, [{"pool": None}, {"pool": "Gd"}])
    assert [row["prediction"] for row in rows] == expected["predictions"]
    assert result["warning_totals"] == expected.get("warning_totals", {})
