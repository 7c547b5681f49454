"""Tests of reading the Parquet types that pyarrow and pandas write."""

import io
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.ingest.formats.parquet import open_parquet
from app.ingest.raw_table import RowNotes
from tests.support.reading import read_table


def serialize_parquet(columns, **options):
    """Return the Parquet bytes that pyarrow writes for `columns` with `options`."""
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_read_parquet_float16_and_float32_equal_shortest_decimal(dtype):
    content = serialize_parquet({"x": pa.array(np.array([0.7, -1.1, 250, np.nan], dtype)), "y": range(4)})
    assert read_table(content).values["x"] == [0.7, -1.1, 250, None]
    assert read_table(content, types=["x:category"]).values["x"] == ["0.7", "-1.1", "250", None]


def test_read_parquet_random_float32_equals_numpy_shortest_form():
    rng = np.random.default_rng(0)
    random_values = rng.normal(size=20_000) * 10.0 ** rng.integers(-20, 12, 20_000)
    values = np.concatenate(
        [random_values, 2.0 ** np.arange(-60, 60), 10.0 ** np.arange(-20, 20), [0]]
    ).astype("f4")
    assert (
        read_table(serialize_parquet({"x": values})).values["x"] == values.astype(str).astype(float).tolist()
    )


@pytest.mark.parametrize("store_schema", [True, False])
def test_read_parquet_int96_outside_nanosecond_range_is_exact(store_schema):
    timestamps = [datetime(9999, 12, 31, 1, 2, 3, 4), datetime(1500, 1, 1), None, datetime(2024, 2, 29)]
    columns = {"t": timestamps, "s": [{"t": timestamp, "x": 1} for timestamp in timestamps]}
    content = serialize_parquet(columns, use_deprecated_int96_timestamps=True, store_schema=store_schema)
    assert read_table(content).values == {"t": timestamps, "s.t": timestamps, "s.x": [1] * 4}


@pytest.mark.parametrize("time_unit", ["ms", "ns"])
def test_open_parquet_fixed_offset_zones_return_local_times(tmp_path, time_unit):
    timestamps = pd.to_datetime(["2024-03-01 22:00:00.250"], utc=True)
    zones = ["+05:30", "-03:30", "-00:30", "+05:45", "-07:00", "Asia/Kolkata"]
    columns = {zone: pa.array(timestamps, pa.timestamp(time_unit, zone)) for zone in zones}
    struct_array = pa.StructArray.from_arrays([columns["+05:30"]], ["t"])
    path = tmp_path / "upload"
    path.write_bytes(
        content := serialize_parquet(columns | {"s": struct_array, "wait": [timedelta(seconds=90)]})
    )
    *texts, duration_text = next(open_parquet(path, None).iter_blocks((), RowNotes("row"))).cells.row(0)
    expected = [columns[zone][0].as_py().isoformat() for zone in [*zones, "+05:30"]]
    assert [datetime.fromisoformat(text).isoformat() for text in texts] == expected
    assert duration_text == "90"
    assert path.read_bytes() == content
    assert list(read_table(content).types.values()) == ["datetime"] * 7 + ["number"]


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.parametrize(("precision", "scale"), [(38, 3), (39, 3), (76, 38)])
def test_read_parquet_decimal256_returns_numbers(precision, scale, store_schema):
    amounts = pa.array([Decimal("1.125"), Decimal(-300), None, Decimal(0)], pa.decimal256(precision, scale))
    columns = {
        "x": amounts,
        "narrow": amounts.cast(pa.decimal128(9, 3)),
        "id": pa.array([Decimal(10**37 + row) for row in range(1, 5)], pa.decimal256(precision, 0)),
        "s": pa.StructArray.from_arrays([amounts], ["x"]),
    }
    content, expected = serialize_parquet(columns, store_schema=store_schema), [1.125, -300, None, 0]
    ids = [str(10**37 + row) for row in range(1, 5)]
    for options in ({}, {"decimal": ","}):
        assert read_table(content, **options).values == {
            "x": expected,
            "narrow": expected,
            "id": ids,
            "s.x": expected,
        }


def test_read_parquet_decimal256_with_arrow_only_types_preserves_all_values():
    amounts, durations = pa.array([Decimal("1.5")], pa.decimal256(50, 1)), pa.array([90], pa.duration("s"))
    timestamps = pa.array([0], pa.timestamp("s", "+05:30"))
    struct_array = pa.StructArray.from_arrays([amounts, durations], ["x", "wait"])
    values = read_table(
        serialize_parquet({"wait": durations, "x": amounts, "t": timestamps, "s": struct_array})
    ).values
    assert values == {
        "wait": [90],
        "x": [1.5],
        "t": [datetime(1970, 1, 1, 5, 30)],
        "s.x": [1.5],
        "s.wait": [90],
    }
    assert read_table(serialize_parquet({"x": amounts})).values == {"x": [1.5]}


def test_read_parquet_pandas_index_is_dropped_only_if_unnamed_integers():
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5]}, index=[7, 1, 2])
    result = read_table(frame.to_parquet())
    assert (list(result.values), result.note_lines) == (["x"], {"index_column": None})
    assert read_table(frame.rename_axis("id").to_parquet()).values["id"] == [7, 1, 2]
    frame_with_date_index = frame.set_index(pd.date_range("2024-01-01", periods=3), append=True)
    assert read_table(frame_with_date_index.to_parquet()).types == {
        "x": "number",
        "__index_level_1__": "datetime",
    }


@pytest.mark.parametrize(
    "serialize_table", [pd.DataFrame.to_parquet, lambda frame: frame.to_csv(index=False)]
)
def test_read_file_column_with_many_infinities_is_numeric_with_missing_values(serialize_table):
    result = read_table(
        serialize_table(pd.DataFrame({"ratio": [0.5, np.inf, -np.inf, 4.5] * 5, "y": range(20)}))
    )
    assert result.values["ratio"] == [0.5, None, None, 4.5] * 5
    assert list(result.note_lines) == ["stray_text"]
