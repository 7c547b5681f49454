"""Tests of Arrow request and response bodies, with pyarrow as the client."""

import io
import json
import random
import struct
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.core.errors import ServiceError
from app.predictions.arrow_format import FIELD_TYPE_ID, SCHEMA_FIELDS, iter_messages
from app.predictions.arrow_stream import MAX_BATCHES, inspect_stream
from app.predictions.schemas import ARROW_MEDIA_TYPE
from tests.support.api import assert_problem, make_unique_name, upload_dataset, wait_for_job
from tests.support.prediction_models import generate_typed_sales, load_sales_model, predict_body
from tests.support.serving import FEATURES, ROW, SHOP, SIZE, get_sales_model, import_linear_model

ARROW_HEADERS = {"Content-Type": ARROW_MEDIA_TYPE, "Accept": ARROW_MEDIA_TYPE}
TIME = datetime(2024, 2, 3, 10, 30)
BERLIN_TIMES = [TIME.replace(month=month, tzinfo=ZoneInfo("Europe/Berlin")) for month in (2, 7)]
# By name: the input, its Arrow array, and the equivalent JSON cells.
COLUMNS = {
    "float32": ("temp", pa.array([0.7, None], pa.float32()), [0.7, None]),
    "float16": ("temp", pa.array(np.array([0.7, np.nan], np.float16)), [0.7, None]),
    "NaN and marker": ("temp", pa.array([np.nan, -200.0]), [None, -200]),
    "infinity": ("temp", pa.array([1.5, -np.inf]), [1.5, "-inf"]),
    "unsigned": ("temp", pa.array([7, 2**63], pa.uint64()), [7, 2**63]),
    "decimal": ("temp", pa.array([Decimal("1.50"), None]), [1.5, None]),
    "duration": ("temp", pa.array([timedelta(seconds=1.5), None]), [1.5, None]),
    "number as text": ("temp", pa.array(["1,5", "warm"]), ["1,5", "warm"]),
    "number dictionary": ("temp", pa.array([1.5, 2.5]).dictionary_encode(), [1.5, 2.5]),
    "boolean as number": ("temp", pa.array([True, None]), [True, None]),
    "nulls": ("temp", pa.nulls(2), [None, None]),
    "dictionary": (SHOP, pa.array(["plain", None]).dictionary_encode(), ["plain", None]),
    "pandas categorical": (SHOP, pa.array(pd.Categorical([None, "plain"])), [None, "plain"]),
    "empty dictionary": (SHOP, pa.array([None, None], pa.string()).dictionary_encode(), [None, None]),
    "string view": (SHOP, pa.array([" Ann's ", "new"], pa.string_view()), [" Ann's ", "new"]),
    "binary": (SHOP, pa.array([b"Ann's", b""]), ["Ann's", ""]),
    "null levels": (SHOP, pa.nulls(2), [None, None]),
    "number as level": (SHOP, pa.array([3.0, 0.7], pa.float32()), [3, 0.7]),
    "integer as boolean": ("open", pa.array([1, 2], pa.int8()), [1, 2]),
    "text as boolean": ("open", pa.array(["no", "maybe"]), ["no", "maybe"]),
    "date": ("day", pa.array([date(2024, 2, 3), None]), ["2024-02-03", None]),
    "nanoseconds": ("day", pa.array([TIME, None], pa.timestamp("ns")), [str(TIME), None]),
    "seconds": ("day", pa.array([TIME, None], pa.timestamp("s")), [str(TIME), None]),
    "named zone": ("day", pa.array(BERLIN_TIMES), list(map(str, BERLIN_TIMES))),
    "UTC": ("day", pa.array([TIME.replace(tzinfo=UTC), None]), [f"{TIME}Z", None]),
    "offset": (
        "day",
        pa.array([TIME.replace(tzinfo=timezone(timedelta(hours=5.5))), None]),
        [f"{TIME}+05:30", None],
    ),
    "date as text": ("day", pa.array(["13/02/2024", "03/02/2024"]), ["13/02/2024", "03/02/2024"]),
    "time of day": ("time", pa.array([time(9, 15), None]), ["09:15:00", None]),
}
VALUE_FORMATS = {
    "temp": {"missing": ["-200"], "decimal": ","},
    "day": {"time_column": "time", "utc_offset_minutes": None},
}


def serialize_arrow_stream(table, max_batch_rows=None, **options):
    """Return `table` as Arrow stream bytes, in batches of at most `max_batch_rows`, with IPC `options`."""
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_batch_rows)
    return sink.getvalue()


def build_table(row_count, **columns):
    """Return `row_count` copies of `ROW` as a pyarrow table, with `columns` added or replaced."""
    return pa.table({name: pa.repeat(cell, row_count) for name, cell in ROW.items()} | columns)


@pytest.mark.parametrize("case_name", COLUMNS)
def test_predict_arrow_column_of_each_type_matches_json_request(case_name):
    name, array, cells = COLUMNS[case_name]
    columns = {name: [cell] * 2 for name, cell in (ROW | {"day": "2024-02-03", "time": "08:00"}).items()}
    for value_formats in (None, VALUE_FORMATS):
        model = load_sales_model("linear", value_formats)
        json_body = json.dumps({"columns": columns | {name: cells}}).encode()
        arrow_body = serialize_arrow_stream(pa.table(columns | {name: array}))
        expected = predict_body(model, json_body, on_error="null", explain=True)
        assert predict_body(model, arrow_body, "arrow", on_error="null", explain=True) == expected


@pytest.mark.parametrize(
    "kind, options, compression",
    [
        ("linear", {"interval": 0.9}, None),
        ("linear", {"strict": True}, None),
        ("logistic", {"threshold": 0.2, "strict": True, "on_error": "null"}, "lz4"),
        ("text", {"explain": True}, "zstd"),
    ],
)
def test_predict_arrow_body_with_options_and_ignored_columns_matches_json_request(kind, options, compression):
    model, frame = load_sales_model(kind), generate_typed_sales(200, 1)
    table = frame.rename({"temp": "Temp "}).to_arrow()
    table = table.add_column(0, "list", pa.array([[1]] * 200))
    table = table.add_column(0, "dictionary", table["grade"].combine_chunks().dictionary_encode())
    expected = predict_body(model, json.dumps({"rows": frame.to_dicts()}, default=str).encode(), **options)
    assert (
        predict_body(model, serialize_arrow_stream(table, 64, compression=compression), "arrow", **options)
        == expected
    )


@pytest.mark.parametrize("options", [{}, {"emit_dictionary_deltas": True, "compression": "lz4"}])
def test_predict_arrow_body_with_different_dictionary_per_batch_matches_json_request(options):
    model, chunks = load_sales_model("linear"), [["plain"], ["plain", None, "Ann's"], ["=cmd|x", "plain"]]
    levels = pa.chunked_array([pa.array(chunk).dictionary_encode() for chunk in chunks])
    boolean_tokens = pa.array(["yes", "no"] * 3).dictionary_encode()
    table = build_table(6, open=boolean_tokens, ignored=levels, **{SHOP: levels})
    for row_count in (6, 0):
        expected = predict_body(model, json.dumps({"columns": table[:row_count].to_pydict()}).encode())
        assert predict_body(model, serialize_arrow_stream(table[:row_count], **options), "arrow") == expected


def test_predict_arrow_body_without_rows_or_inputs_matches_json_request():
    model = load_sales_model("logistic")
    for table in (build_table(0), build_table(2).drop_columns("temp"), pa.table({"unknown": [1, 2]})):
        expected = predict_body(model, json.dumps({"columns": table.to_pydict()}).encode())
        assert predict_body(model, serialize_arrow_stream(table), "arrow") == expected


def generate_invalid_bodies():
    """Yield (body, error code, substring of the detail) for each kind of invalid stream."""
    table, zeros = build_table(2), pa.repeat(0.0, 1_000_001)
    body = serialize_arrow_stream(table)
    pa.ipc.new_file(feather_file := io.BytesIO(), table.schema).close()
    yield b"", "malformed_arrow", "schema"
    yield b'{"rows": []}', "malformed_arrow", "marker"
    yield feather_file.getvalue(), "malformed_arrow", "Feather"
    yield body[:-20], "malformed_arrow", "truncated"
    yield body + body, "malformed_arrow", "follow its end"
    yield (
        serialize_arrow_stream(table.append_column("temp", table["temp"])),
        "malformed_arrow",
        "2 columns named 'temp'",
    )
    yield serialize_arrow_stream(build_table(2, temp=[[1], [2]])), "unsupported_column", "'temp'"
    yield serialize_arrow_stream(build_table(2, temp=[b"\xff", b""])), "unsupported_column", "UTF-8"
    yield serialize_arrow_stream(pa.table({"temp": pa.nulls(10**8)})), "too_many_rows", "100,000,000 rows"
    yield (
        serialize_arrow_stream(pa.table({"temp": zeros}), compression="zstd"),
        "too_many_rows",
        "1,000,001 rows",
    )
    yield (
        serialize_arrow_stream(pa.table([zeros] * 9, list("abcdefghi")), compression="zstd"),
        "body_too_large",
        "64 MB",
    )
    yield serialize_arrow_stream(pa.table({"temp": zeros[: MAX_BATCHES + 1]}), 1), "body_too_large", "batches"
    repeated_text = pa.DictionaryArray.from_arrays(pa.repeat(0, 5_000), ["a" * 1_000_000])
    yield serialize_arrow_stream(pa.table({SHOP: repeated_text})), "body_too_large", "64 MB"
    for index in (-1, 1):
        levels = pa.DictionaryArray.from_arrays([0, index], ["plain"], safe=False)
        yield serialize_arrow_stream(pa.table({SHOP: levels})), "malformed_arrow", SHOP
    dictionary_body = serialize_arrow_stream(pa.table({SHOP: pa.array(["plain"]).dictionary_encode()}))
    schema = next(iter_messages(memoryview(dictionary_body))).header
    vtable = bytes(next(schema.iter_tables(SCHEMA_FIELDS)).read_vtable())
    invalid_vtable = bytearray(vtable)
    struct.pack_into("<H", invalid_vtable, 4 + 2 * FIELD_TYPE_ID, 60_000)
    yield dictionary_body.replace(vtable, invalid_vtable), "malformed_arrow", "out of range"
    long_body = serialize_arrow_stream(pa.table({"temp": zeros[:777]}))
    node = struct.pack("<qq", 777, 0)
    yield long_body.replace(node, struct.pack("<qq", 2**40, 0)), "malformed_arrow", "longer than its buffers"


def test_invalid_or_oversized_arrow_body_is_rejected_with_code_and_detail():
    model = load_sales_model("linear")
    for body, expected_code, expected_text in generate_invalid_bodies():
        _, code, detail = predict_body(model, body, "arrow")
        assert (code, expected_text in detail) == (expected_code, True), detail


def test_inspect_stream_on_corrupted_bytes_raises_only_service_errors():
    rng, error_count = random.Random(0), 0
    body = serialize_arrow_stream(
        build_table(3, level=pa.array(["a"] * 3).dictionary_encode()), compression="lz4"
    )
    for _ in range(1_000):
        offset = rng.randrange(len(body))
        try:
            inspect_stream(body[:offset] + rng.randbytes(1) + body[offset + 1 :], 1 << 20)
        except ServiceError as error:
            error_count += 1
            assert error.status in (400, 413, 422)
    assert error_count > 100


@pytest.mark.parametrize("kind, options", [("linear", {"interval": 0.9}), ("multinomial", {"strict": True})])
def test_arrow_response_for_each_body_format_equals_batch_job_on_parquet(client, kind, options):
    name, options = get_sales_model(client, kind), options | {"explain": True, "on_error": "null"}
    frame = generate_typed_sales(60, 1).select(FEATURES)
    table = frame.to_arrow().drop_columns(["temp", SIZE])
    table = table.append_column("temp", frame["temp"].to_arrow().cast(pa.float32()))
    table = table.append_column(SIZE, frame[SIZE].to_arrow().cast(pa.int8()))
    pq.write_table(table, parquet_file := io.BytesIO())
    batch_request = {"model": name, "dataset": upload_dataset(client, parquet_file.getvalue())["id"]}
    job = client.post("/jobs/predict", json=batch_request | options | {"format": "parquet"}).json()
    result = wait_for_job(client, job)["result"]
    expected = pq.read_table(io.BytesIO(client.get(f"/jobs/{job['id']}/output").content))
    for media_type, body in {
        ARROW_MEDIA_TYPE: serialize_arrow_stream(table),
        "application/json": json.dumps({"rows": frame.to_dicts()}, default=str),
        "text/csv": frame.write_csv(),
    }.items():
        headers = ARROW_HEADERS | {"Content-Type": media_type}
        response = client.post(f"/models/{name}/predict", content=body, params=options, headers=headers)
        assert response.headers["Content-Type"] == ARROW_MEDIA_TYPE, response.text
        actual = pa.ipc.open_stream(response.content).read_all()
        assert (actual.column_names, actual.to_pydict()) == (result["columns"], expected.to_pydict())
        assert response.headers["Fitwell-Model-Id"] == result["model_id"]
        assert response.headers["Fitwell-Model-Version"] == "1"
        assert json.loads(response.headers["Fitwell-Warning-Totals"]) == result["warning_totals"]
        assert json.loads(response.headers["Fitwell-Error-Totals"]) == result["error_totals"]
    assert result["warning_totals"] | result["error_totals"]


def test_arrow_request_selects_response_type_by_accept_and_is_monitored(client):
    name = make_unique_name()
    import_linear_model(client, name, 1, "point.x")
    body, path = (
        serialize_arrow_stream(pa.table({"point": [{"x": 2.0}, {"x": 3.0}]})),
        f"/models/{name}/predict",
    )
    for accept_header in ("*/*", f"{ARROW_MEDIA_TYPE};q=0", f"{ARROW_MEDIA_TYPE}; q=0.5, application/json"):
        response = client.post(path, content=body, headers=ARROW_HEADERS | {"Accept": accept_header})
        assert response.json()["predictions"] == [3, 4]
    accept_header = f"application/json;q=0.9, {ARROW_MEDIA_TYPE.upper()}"
    response = client.post(path, content=body, headers=ARROW_HEADERS | {"Accept": accept_header})
    assert pa.ipc.open_stream(response.content).read_all()["prediction"].to_pylist() == [3, 4]
    assert_problem(client.post(path, content=body[:-20], headers=ARROW_HEADERS), 400, "malformed_arrow")
    assert client.get(f"/models/{name}/monitoring").json()["rows"] == 8
