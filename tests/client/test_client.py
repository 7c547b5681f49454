"""The Python client against a real server."""

import sys
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fitwell_client import Client, FitwellError, JobError, connection, predictions
from fitwell_client.arrow import convert_to_arrow_table
from fitwell_client.datasets import derive_dataset_name
from fitwell_client.tables import convert_to_records
from tests.support.api import RENTALS, make_unique_name
from tests.support.onnx_runtime import run_onnx_model

FEATURES = ["temp", "weather", "datetime"]


@pytest.fixture(scope="module")
def fitwell_client(server):
    """Yield a `Client` that is authenticated for the shared test server."""
    with Client(server.url, server.key) as fitwell_client:
        yield fitwell_client


@pytest.fixture(scope="module")
def rentals_frame():
    """Return the rentals table as a pandas frame."""
    return pd.read_csv(RENTALS, parse_dates=["datetime"])


@pytest.fixture(scope="module")
def rentals_model(fitwell_client):
    """Return a named linear model of the rentals file."""
    return fitwell_client.train(RENTALS, target="count", features=FEATURES, name=make_unique_name())


CONVERTERS = {
    "pandas": lambda frame: frame,
    "pandas with a named index": lambda frame: frame.set_index("datetime"),
    "pandas with nullable types": lambda frame: frame.convert_dtypes(),
    "pandas with float32": lambda frame: frame.astype({"temp": "float32", "weather": "category"}),
    "polars": pl.from_pandas,
    "polars with float32": lambda frame: pl.from_pandas(frame).cast({"temp": pl.Float32}),
    "polars LazyFrame": lambda frame: pl.from_pandas(frame).lazy(),
    "pyarrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "dict of dicts": lambda frame: frame.to_dict(),
    "records": lambda frame: frame.to_dict("records"),
    "arrays": lambda frame: {name: values.to_numpy() for name, values in frame.items()},
}


@pytest.mark.parametrize("table_type", CONVERTERS)
def test_upload_and_predict_with_each_table_type_match_csv_file(
    table_type, fitwell_client, rentals_model, rentals_frame, tmp_path
):
    frame = rentals_frame[FEATURES].head(40).copy()
    for row, name in enumerate(FEATURES, start=5):
        frame.loc[row, name] = None
    frame.to_csv(csv_path := tmp_path / "table.csv", index=False)
    table = CONVERTERS[table_type](frame)
    assert list(fitwell_client.upload(table).iter_rows()) == list(fitwell_client.upload(csv_path).iter_rows())
    result = rentals_model.predict(table)
    assert result == rentals_model.predict(csv_path)
    assert (len(result.predictions), result.warning_totals["imputed"]) == (40, 3)


def test_upload_of_pandas_frame_without_pyarrow_stores_same_rows(fitwell_client, rentals_frame, monkeypatch):
    frame = rentals_frame.astype({"weather": object})
    expected_rows = list(fitwell_client.upload(frame).iter_rows())
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert list(fitwell_client.upload(frame).iter_rows()) == expected_rows


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "same name"),
        ({"a": [1], "b": [1, 2]}, "one length"),
        ({"a": [1, 2], "b": "xy"}, "'b' must be a list"),
        (np.zeros((2, 2)), "not this ndarray"),
    ],
)
def test_upload_of_invalid_table_raises_before_any_request(table, expected_message, fitwell_client):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        fitwell_client.upload(table)


def test_predict_frame_with_extended_dtypes_matches_batch_job(fitwell_client, tmp_path):
    indices = np.arange(60) % 3
    timestamps = pd.Series(pd.date_range("2024-03-30", periods=60, freq="61min", tz="Europe/Berlin"))
    frame = pd.DataFrame(
        {
            "zoned": timestamps,
            "nanoseconds": timestamps.dt.tz_convert("+05:30").dt.as_unit("ns") + pd.Timedelta(1, "ns"),
            "date": timestamps.dt.date,
            "time": timestamps.dt.time,
            "duration": pd.to_timedelta(indices, "h"),
            "quarter": pd.period_range("2024Q1", periods=3, freq="Q")[indices],
            "band": pd.cut(indices, 3),
            "store": pd.Categorical(indices * 10 + 7),
            "flag": pd.array([True, False, None], "boolean")[indices],
            "narrow": pd.array([0.1, 0.7, None], "float[pyarrow]")[indices],
            "mixed": np.array([1, "a", 2.5], object)[indices],
            "bytes": np.array([b"x", b"y", None], object)[indices],
            "uuid": [UUID(int=int(index)) for index in indices],
            "decimal": [Decimal(int(index)) / 2 for index in indices],
            "y": np.arange(60) ** 0.5 + indices,
        }
    )
    for table in (frame, frame.drop(columns="mixed")):  # uploaded as JSON Lines, and as Parquet
        dataset, features = fitwell_client.upload(table), list(table.columns.drop("y"))
        assert {column["name"]: column["type"] for column in dataset.columns}["store"] == "category"
        trained_model = fitwell_client.train(
            dataset, target="y", features=features, model={"penalty": "ridge", "lambda": 0.1}
        )
        result = trained_model.predict(table)
        trained_model.predict_file(dataset, tmp_path / "output.csv")
        assert "unseen_category" not in result.warning_totals
        expected = pl.read_csv(tmp_path / "output.csv")["prediction"].to_list()
        assert result.predictions == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("table_type", [name for name in CONVERTERS if name.startswith(("pandas", "polars"))])
def test_predict_frame_sends_arrow_with_same_result_as_json(
    table_type, rentals_model, rentals_frame, monkeypatch
):
    frame, options = rentals_frame[FEATURES].copy(), {"interval": 0.9, "explain": True, "on_error": "null"}
    frame["datetime"] = frame["datetime"].dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")
    frame.loc[1, "temp"], frame.loc[2, "weather"] = np.inf, "hail"
    frame.loc[3, FEATURES] = None
    table, stream_row_counts, encode_stream = (
        CONVERTERS[table_type](frame),
        [],
        predictions.encode_arrow_stream,
    )

    def record_row_count_and_encode_stream(arrow_table):
        """Record the row count of `arrow_table`, and return its Arrow stream."""
        stream_row_counts.append(len(arrow_table))
        return encode_stream(arrow_table)

    monkeypatch.setattr(predictions, "encode_arrow_stream", record_row_count_and_encode_stream)
    actual = rentals_model.predict(table, **options)
    monkeypatch.setattr(predictions, "convert_to_arrow_table", lambda _: None)
    assert actual == rentals_model.predict(table, **options)
    assert (stream_row_counts, actual.error_totals) == ([len(frame)], {"invalid_value": 1})


def test_convert_to_arrow_table_with_unsupported_frame_returns_none(rentals_frame, monkeypatch):
    assert convert_to_arrow_table(rentals_frame).num_rows == len(rentals_frame)
    for cells in ([1, "a"], [1.5, True], [UUID(int=1)], [2**70], [pd.Period("2024Q1")]):
        assert convert_to_arrow_table(pd.DataFrame({"x": cells * 100})) is None
    assert convert_to_arrow_table(pl.DataFrame({"x": [[1]] * 100})) is None
    assert convert_to_arrow_table(rentals_frame[["temp", "temp"]]) is None
    assert convert_to_arrow_table(rentals_frame.head(1)) is None
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert convert_to_arrow_table(rentals_frame) is None


def test_reparse_with_empty_types_dict_discards_column_type_overrides(fitwell_client):
    dataset = fitwell_client.upload({"x": [1, 2, 3]}, types={"x": "category"})
    assert dataset.reparse().columns[0]["type"] == "category"
    assert dataset.reparse(types={}).columns[0]["type"] == "number"


def test_mark_segment_and_accept_marked_rows_change_listed_status(fitwell_client):
    dataset = fitwell_client.upload({"x": [1, 2]}, name=make_unique_name()).append({"x": [3]})
    dataset = dataset.append({"x": [4, 5, 6]})
    newer_segment, older_segment = dataset.iter_segments()
    assert (newer_segment["rows"], older_segment["rows"]) == (3, 1)
    for segment in (newer_segment, older_segment):
        dataset.mark_segment(segment["id"])
    dataset.accept_marked_rows(older_segment["id"])
    assert [segment["status"] for segment in dataset.iter_segments()] == ["marked", "accepted"]
    dataset.accept_marked_rows()
    assert [segment["status"] for segment in dataset.iter_segments()] == ["accepted", "accepted"]


def test_iter_jobs_and_iter_models_with_name_yield_only_matching_items(fitwell_client, rentals_model):
    name = make_unique_name()
    model = fitwell_client.train(RENTALS, target="count", features=["temp"], name=name)
    assert [job.id for job in fitwell_client.iter_jobs(name=name)] == [model.job.id]
    assert [summary["id"] for summary in fitwell_client.iter_models(name=name)] == [model.id]
    assert rentals_model.id in {
        summary["id"] for summary in fitwell_client.iter_models(name=rentals_model.name)
    }


def test_upload_numeric_categorical_column_has_category_type_unless_overridden(fitwell_client):
    frame = pl.DataFrame({"a": ["1", "2", "1"], "b": ["1", "2", "2"]}).cast(pl.Categorical)
    columns = fitwell_client.upload(frame, types={"b": "number"}).columns
    assert [column["type"] for column in columns] == ["category", "number"]


def test_upload_with_unnamed_pandas_index_includes_dates_and_excludes_row_numbers(fitwell_client):
    frame = pd.DataFrame({"x": [1, 2]}, pd.date_range("2024-01-01", periods=2))
    assert [column["type"] for column in fitwell_client.upload(frame).columns] == ["datetime", "number"]
    assert [column["name"] for column in fitwell_client.upload(frame.set_axis([7, 3])).columns] == ["x"]


def test_predict_of_empty_frame_returns_no_predictions(rentals_model, rentals_frame):
    assert rentals_model.predict(rentals_frame.head(0)).predictions == []


def test_predict_of_one_record_with_numpy_scalars_equals_builtin_scalars(fitwell_client, rentals_model):
    record = {"temp": 20.1, "weather": "clear", "datetime": datetime(2024, 5, 1, 9)}
    numpy_record = record | {"temp": np.float32(20.1), "datetime": np.datetime64("2024-05-01T09", "ns")}
    assert fitwell_client.predict(rentals_model.name, numpy_record) == rentals_model.predict([record])


def test_predict_split_into_requests_equals_one_request(rentals_model, rentals_frame, monkeypatch):
    frame, options = rentals_frame[FEATURES].copy(), {"interval": 0.9, "explain": True, "on_error": "null"}
    frame.loc[100, "temp"], frame.loc[201, "weather"] = np.inf, "hail"
    expected = rentals_model.predict(frame, **options)
    assert [(error["row"], error["code"]) for error in expected.errors] == [(100, "invalid_value")]
    monkeypatch.setattr(predictions, "_MAX_REQUEST_CELLS", 160)
    assert rentals_model.predict(frame, **options) == expected
    with pytest.raises(FitwellError, match=r"^Row 100, column 'temp'"):
        rentals_model.predict(frame)


def test_predict_over_server_body_limit_retries_with_smaller_requests(
    start_server, rentals_model, rentals_frame, tmp_path
):
    size_limited_server = start_server(max_request_mb=1, workers=0)
    frame = pd.concat([rentals_frame[FEATURES]] * 200)
    with Client(size_limited_server.url, size_limited_server.key) as fitwell_client:
        imported_model = fitwell_client.import_model(rentals_model.export(tmp_path / "model.json"))
        actual = imported_model.predict(frame).predictions
    assert actual == rentals_model.predict(rentals_frame).predictions * 200
    assert (
        '"status":413' in size_limited_server.read_log().replace(" ", "")
        or " 413 " in size_limited_server.read_log()
    )


def test_iter_datasets_with_multiple_pages_yields_all_datasets_newest_first(fitwell_client, monkeypatch):
    name = make_unique_name()
    dataset_ids = [fitwell_client.upload([{"x": index}, {"x": 9}], name).id for index in range(5)]
    monkeypatch.setattr(connection, "_PAGE_SIZE", 2)
    assert [dataset.id for dataset in fitwell_client.iter_datasets(name=name)] == dataset_ids[::-1]


def test_train_with_invalid_spec_raises_error_with_server_code_and_detail(fitwell_client, rentals_model):
    with pytest.raises(FitwellError, match="Did you mean 'count'") as error_info:
        fitwell_client.train(rentals_model.dataset_id, target="cuont")
    assert (error_info.value.status, error_info.value.code) == (422, "unknown_column")
    with pytest.raises(JobError) as error_info:
        fitwell_client.train(rentals_model.dataset_id, target="count", filter="count < 0")
    problem = fitwell_client.get_job(error_info.value.job_id).error
    assert (error_info.value.code, error_info.value.detail) == (problem["code"], problem["detail"])


def test_job_wait_after_timeout_or_cancellation_raises_error(fitwell_client, rentals_model):
    solver = {"kind": "sgd", "max_epochs": 1_000_000, "tol": 0}
    job = fitwell_client.submit_job(
        "train", rentals_model.dataset_id, target="count", model={"solver": solver}
    )
    with pytest.raises(TimeoutError):
        job.wait(0.05)
    job.cancel()
    with pytest.raises(JobError, match="cancelled"):
        job.wait()


def test_set_alias_and_roll_back_alias_change_live_version(fitwell_client, rentals_model):
    name = rentals_model.name
    second_model = fitwell_client.train(
        rentals_model.dataset_id, target="count", features=["temp"], name=name
    )
    assert not second_model.promotion["promoted"]
    second_model.set_alias()
    assert fitwell_client.get_model(name).version == 2
    assert fitwell_client.roll_back_alias(name).id == rentals_model.id


def test_get_model_with_url_metacharacters_in_ref_raises_error(fitwell_client, rentals_model):
    with pytest.raises(FitwellError) as error_info:
        fitwell_client.get_model(f"{rentals_model.id}?x")
    assert error_info.value.status in (404, 422)
    with pytest.raises(ValueError, match="only dots"):
        fitwell_client.get_model("..")


def test_notebook_summary_has_metrics_and_escapes_names(fitwell_client, rentals_frame):
    frame = rentals_frame[["temp", "count"]].set_axis(["<b>x", "<i>y"], axis=1)
    trained_model = fitwell_client.train(frame, target="<i>y")
    html = trained_model._repr_html_()
    assert f"<td>{trained_model.metrics['validation']['rmse']:.4g}</td>" in html
    assert "&lt;b&gt;x" in html and "&lt;i&gt;y" in html and "<i>" not in html


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("sales.2024.01.csv", "sales.2024.01"),
        ("sales v1.2.csv.gz", "sales v1.2"),
        ("sales.2024", "sales.2024"),
        ("ds_sales.XLSX", "ds-sales"),
        (".csv", "table"),
    ],
)
def test_derive_dataset_name_removes_only_extensions(file_name, expected):
    assert derive_dataset_name(file_name) == expected


def test_export_onnx_file_matches_service_predictions(rentals_model, rentals_frame, tmp_path):
    outputs = run_onnx_model(rentals_model.export(tmp_path / "model.onnx").read_bytes(), rentals_frame)
    expected = rentals_model.predict(rentals_frame).predictions
    np.testing.assert_allclose(outputs["prediction"], expected, rtol=1e-9)


def test_export_onnx_with_date_sentinels_and_time_zone_matches_service_predictions(fitwell_client, tmp_path):
    timestamps = pd.Series(pd.date_range("2024-01-01", periods=40, freq="31h"))
    frame = pd.DataFrame(
        {
            "zoned": timestamps.dt.strftime("%Y-%m-%dT%H:%M:%S+02:00"),
            "date": timestamps[::-1].dt.strftime("%d/%m/%Y").to_numpy(),
            "y": np.arange(40) ** 0.5,
        }
    )
    frame.loc[[3, 9], "date"] = "01/01/1900"
    dataset = fitwell_client.upload(frame, missing="01/01/1900,-1,n/k")
    trained_model = fitwell_client.train(dataset, target="y", features=["zoned", "date"])
    model_bytes = trained_model.export(tmp_path / "model.onnx").read_bytes()
    assert "in UTC+02:00" in onnx.load_from_string(model_bytes).graph.input[0].doc_string
    outputs = run_onnx_model(
        model_bytes, {"zoned": timestamps, "date": pd.to_datetime(frame["date"], dayfirst=True)}
    )
    np.testing.assert_allclose(outputs["prediction"], trained_model.predict(frame).predictions, rtol=1e-9)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"a": 0.5, "b": "x", "c": None, "d": True}, {"a": 0.5, "b": "x", "c": None, "d": True}),
        ({"a": 1e308, "b": 1e308}, {"a": 1e308, "b": 1e308}),
        ({"a": float("nan")}, {"a": None}),
        ({"a": float("inf"), "b": float("-inf")}, {"a": "inf", "b": "-inf"}),
        ({"a": (1, 2)}, {"a": "(1, 2)"}),
        ({None: 1}, {"None": 1}),
    ],
)
def test_convert_to_records_with_builtin_cells_converts_only_non_json_values(record, expected):
    assert convert_to_records([{"a": 1}, record]) == [{"a": 1}, expected]
