"""Tests of reading workbooks, Parquet, JSON and compressed files, and of the size limits."""

import gzip
import io
import json
import zipfile
from datetime import date, datetime, time
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from app.core.errors import ServiceError
from app.ingest import limits
from app.ingest.formats import json_fast, json_reader
from tests.support.reading import read_table
from tests.support.workbooks import build_ods, build_workbook


def build_parquet(**columns):
    """Return Parquet bytes written by pyarrow, with one column per keyword."""
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def build_zip(**members):
    """Return the bytes of a zip archive with one member per keyword."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_read_xlsx_with_title_rows_preserves_precision_and_row_numbers():
    rows = [[], ["Title"], ["x", "zip", "day", "time"]]
    rows += [
        [x, "007", date(2024, 3, 1), time(18, 30)] for x in (0.1234567890123456, 1e-12, "oops", 1.234, "2.5")
    ]
    result = read_table(build_workbook(cover=[["About"], ["this file"]], data=rows))
    assert result.values["x"] == [0.1234567890123456, 1e-12, None, 1.234, 2.5]
    assert result.frame.row(0)[1:3] == ("007", datetime(2024, 3, 1, 18, 30))
    assert result.note_lines == {
        "other_sheets": None,
        "title_rows": 2,
        "stray_text": 6,
        "codes": 4,
        "time_added": 4,
    }


def test_read_xlsx_merged_and_formatted_cells_match_displayed_values():
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as workbook:
        workbook.add_worksheet("cover").write(0, 0, "About")
        sheet = workbook.add_worksheet("R&D")
        padded_format, duration_format = (
            workbook.add_format({"num_format": code}) for code in ("00000", "[h]:mm")
        )
        sheet.merge_range("C2:F2", "Title")
        sheet.write_row("C3", ["region", "ratio", "zip", "worked"])
        sheet.merge_range("C4:C5", "North")
        sheet.merge_range("C6:C7", "South")
        sheet.write_column("D4", [0.5, None, 1.5, 2.5])
        sheet.write_formula("D5", "=1/0", None, "#DIV/0!")
        sheet.write_column("E4", [501, 2134, 90210, 10001], padded_format)
        sheet.write_column("F4", [1.25, 1.5625, 2, 0.125], duration_format)
    result = read_table(file.getvalue())
    assert result.values == {
        "region": ["North", "North", "South", "South"],
        "ratio": [0.5, None, 1.5, 2.5],
        "zip": ["00501", "02134", "90210", "10001"],
        "worked": ["30:00:00", "37:30:00", "48:00:00", "03:00:00"],
    }
    assert result.note_lines == {
        "other_sheets": None,
        "title_rows": 2,
        "merged_cells": 4,
        "missing_values": 5,
        "codes": 4,
    }


@pytest.mark.parametrize("sheet", ["second", "SECOND", "2"])
def test_sheet_option_as_name_or_position_selects_sheet(sheet):
    workbook = build_workbook(first=[["a", "b"], [1, 2]], second=[["c", "d"], [3, 4]])
    assert read_table(workbook, sheet=sheet).values == {"c": [3], "d": [4]}


@pytest.mark.parametrize("file_format", ["xlsx", "parquet", "json"])
def test_decimal_option_does_not_change_native_numbers(file_format):
    table = {"native": [1.234, 2.5], "typed": ["1.234", "987"], "other": ["2,5", "3,5"]}
    content = {
        "xlsx": build_workbook(data=[list(table), *zip(*table.values(), strict=True)]),
        "parquet": build_parquet(**table),
        "json": pd.DataFrame(table).to_json(orient="records"),
    }[file_format]
    with pytest.raises(ServiceError, match="decimal=,"):
        read_table(content)
    assert read_table(content, decimal=",").values == {
        "native": [1.234, 2.5],
        "typed": [1234, 987],
        "other": [2.5, 3.5],
    }


def test_read_parquet_arrow_types_convert_to_column_types():
    result = read_table(
        build_parquet(
            small=pa.array([1, None], pa.int8()),
            long=[2**53 + 1, 2],
            ratio=[float("nan"), 1.234],
            money=[Decimal("1.250"), Decimal("2.000")],
            when=pa.array([0, 1_500], pa.timestamp("ms", "Asia/Tokyo")),
            level=pa.array(["a", "b"]).dictionary_encode(),
            flag=[True, False],
            nested=[{"a": 1}, {"a": 2}],
        )
    )
    assert result.frame.row(0) == (1, str(2**53 + 1), None, 1.25, datetime(1970, 1, 1, 9), "a", True, 1)
    assert result.values["when"][1] == datetime(1970, 1, 1, 9, 0, 1, 500_000)
    assert result.frame.columns[-1] == "nested.a"


@pytest.mark.parametrize("orient", ["records", "split", "columns", "index"])
def test_read_json_pandas_orients_return_same_values(orient):
    values = {"x": [1.234, None, 3], "tag": ["a", "é", "c"]}
    assert read_table(pd.DataFrame(values).to_json(orient=orient)).values == values


def test_read_json_lines_nested_keys_and_keys_absent_from_first_record_become_columns():
    lines = ['{"x": 1}', "", '{"x": NaN, "a": {"b": true}}', '{"id": 12345678901234567890, "tags": [1, "a"]}']
    result = read_table("\n".join(lines))
    assert result.values == {
        "x": [1, None, None],
        "a.b": [None, True, None],
        "id": [None, None, "12345678901234567890"],
        "tags": [None, None, '[1, "a"]'],
    }
    assert result.note_lines == {"missing_values": 3, "codes": 4}


def test_read_json_array_larger_than_buffer_returns_all_rows():
    rows = [{"x": row, "text": "é" * 300} for row in range(4_000)]
    assert read_table(json.dumps(rows, indent=1)).frame.to_dicts() == rows


@pytest.mark.parametrize("is_list", [True, False])
@pytest.mark.parametrize(
    ("last_record", "expected"),
    [
        ('{"x": 2.5, "é/": "a},{b"}', (2.5, "a},{b")),
        ('{"x": null, "é/": true}', (None, "true")),
        ('{"é/": "swapped", "x": 2}', (2, "swapped")),
        ('{"x": "NA", "é/": 1.50}', (None, "1.50")),
        ('{"x": 12345678901234567890, "é/": null}', ("12345678901234567890", None)),
        ('{"x": 1, "é/": "a", "new": 7}', (1, "a", 7)),
    ],
)
def test_read_json_irregular_last_record_is_parsed_exactly(monkeypatch, is_list, last_record, expected):
    monkeypatch.setattr(json_fast, "BLOCK_BYTES", 10_000)
    records = [*(json.dumps({"x": row or None, "é/": f"n{row}"}) for row in range(1_000)), last_record]
    result = read_table(f"[{', '.join(records)}]" if is_list else "\n".join(records))
    assert result.frame["é/"].to_list()[:-1] == [f"n{row}" for row in range(1_000)]
    assert result.frame.row(-1) == expected


def test_read_json_object_with_one_array_uses_fast_parser(monkeypatch):
    monkeypatch.setattr(json_fast, "BLOCK_BYTES", 10_000)
    monkeypatch.delattr(json_reader, "JsonStream")
    rows = [{"x": row, "text": f"n{row}"} for row in range(2_000)]
    assert read_table(json.dumps({"rows": rows}, indent=1)).frame.to_dicts() == rows


@pytest.mark.parametrize(("suffix", "code"), [(', "b": [{"x": 1}]}', "not_a_table"), ("", "malformed_json")])
def test_read_json_object_with_second_array_or_no_closing_brace_raises_error(suffix, code):
    with pytest.raises(ServiceError) as error_info:
        read_table('{"a": ' + json.dumps([{"x": row} for row in range(3_000)]) + suffix)
    assert error_info.value.code == code


@pytest.mark.parametrize(
    ("template", "code", "expected_detail"),
    [
        ('{"target": "y", "features": [ITEMS]}', "cell_too_long", "under 'features'"),
        ('[{"a": {"b": [ITEMS]}}]', "cell_too_long", "under 'a.b'"),
        ("[[ITEMS]]", "not_a_table", "Record 1 is not an object"),
        ('{"a": [ITEMS], "b": [1]}', "not_a_table", "differ in length"),
        ("{KEYS}", "too_many_columns", "25,000 columns"),
    ],
)
def test_read_json_large_non_tabular_value_is_rejected_without_fallback_parser(
    monkeypatch, template, code, expected_detail
):
    monkeypatch.delattr(json_reader, "JsonStream")
    keys = ",".join(f'"key_{index}": 0' for index in range(100_000))
    with pytest.raises(ServiceError) as error_info:
        read_table(template.replace("ITEMS", ",".join(["1234"] * 250_000)).replace("KEYS", keys))
    assert error_info.value.code == code and expected_detail in error_info.value.detail


def test_read_json_large_object_of_columns_returns_all_rows():
    columns = {"x": list(range(2_000)), "text": [f"{row} {'a' * 600}" for row in range(2_000)]}
    assert read_table(json.dumps(columns)).values == columns


def test_read_zip_single_file_is_extracted():
    assert read_table(build_zip(**{"d/t.csv": "x\n1\n", "__MACOSX/._t.csv": "junk"})).values == {"x": [1]}


def test_non_ascii_character_in_last_row_determines_detected_encoding():
    text = "x,t\n" + "1,plain\n" * 40_000 + "2,Zürich €\n"
    assert read_table(text.encode("cp1252")).values["t"][-1] == read_table(text).values["t"][-1] == "Zürich €"
    assert read_table("t,x\nМосква,1\n".encode("cp1251"), encoding="cp1251").values["t"] == ["Москва"]


WORKBOOK = build_workbook(only=[["a", "b"], [1, 2]])


def build_workbook_with_unknown_encoding():
    """Return an xlsx file whose styles.xml declares a nonexistent encoding."""
    source_archive = zipfile.ZipFile(io.BytesIO(WORKBOOK))
    members = {name: source_archive.read(name) for name in source_archive.namelist()}
    return build_zip(**members | {"xl/styles.xml": members["xl/styles.xml"].replace(b"UTF-8", b"UTF-e")})


REJECTED_FILES = {
    "truncated gzip": (lambda: gzip.compress(b"x\n" + b"1\n" * 999)[:-9], {}, 422, "damaged_file"),
    "truncated workbook": (lambda: WORKBOOK[:-200], {}, 422, "damaged_file"),
    "unknown xml encoding": (build_workbook_with_unknown_encoding, {}, 422, "damaged_file"),
    "truncated parquet": (lambda: build_parquet(x=[1])[:-20], {}, 422, "damaged_file"),
    "truncated json": (lambda: '[{"x": 1}, {"x": 2}', {}, 422, "malformed_json"),
    "json after a comment": (
        lambda: '// export\n{"x": 1, "y": 2}\n{"x": 3, "y": 4}',
        {},
        422,
        "malformed_json",
    ),
    "single-quoted json": (lambda: "{'x': 1, 'y': 2}\n{'x': 3, 'y': 4}", {}, 422, "malformed_json"),
    "array per line": (lambda: "[1, 2]\n[3, 4]\n", {}, 422, "not_a_table"),
    "periods": (
        lambda: pd.DataFrame({"x": [pd.Period("2024-01")]}).to_parquet(),
        {},
        422,
        "unsupported_column",
    ),
    "repeated key": (lambda: '[{"x": 1, "x": 2}]', {}, 422, "malformed_json"),
    "unpaired surrogate": (lambda: '[{"x": "\\ud800"}]', {}, 422, "malformed_json"),
    "no records": (lambda: "[[1, 2]]", {}, 422, "not_a_table"),
    "list column": (lambda: build_parquet(x=[[1]]), {}, 422, "unsupported_column"),
    "bytes column": (lambda: build_parquet(x=[b"\xff"]), {}, 422, "unsupported_column"),
    "two files": (lambda: build_zip(a="x\n1", b="x\n2"), {}, 422, "unknown_format"),
    "no such sheet": (lambda: WORKBOOK, {"sheet": "other"}, 422, "unknown_sheet"),
    "inapplicable option": (lambda: WORKBOOK, {"separator": ";"}, 422, "invalid_request"),
    "wrong encoding": (lambda: b"x\na\n\xe9\n", {"encoding": "utf-8"}, 422, "bad_encoding"),
    "deep json": (lambda: '{"a":' * 40 + "1" + "}" * 40 + '\n{"a": 1}', {}, 422, "json_too_deep"),
    "json recursion limit": (lambda: "[" * 1_000_000, {}, 422, "json_too_deep"),
    "many columns": (lambda: "x," * 200_000 + "\n1", {}, 422, "too_many_columns"),
    "long name": (lambda: "x" * 1_001 + ",y\n1,2", {}, 422, "name_too_long"),
    "long cell": (lambda: "x,y\n1," + "a" * (limits.MAX_CELL_CHARACTERS + 1), {}, 422, "cell_too_long"),
    "new key per row": (lambda: "\n".join(f'{{"k{n}": 1}}' for n in range(20_000)), {}, 422, "too_sparse"),
    "few sparse rows": (lambda: "\n".join(f'{{"k{n}": 1}}' for n in range(600)), {}, 422, "too_sparse"),
    "large decompressed size": (
        lambda: gzip.compress(b"1\n" * 10**6),
        {"max_bytes": 1 << 20},
        413,
        "body_too_large",
    ),
    "gzip in gzip": (
        lambda: gzip.compress(gzip.compress(b"1" * (1 << 20)) * 10_000),
        {},
        413,
        "body_too_large",
    ),
}


@pytest.mark.parametrize("case_name", REJECTED_FILES)
def test_read_file_corrupt_or_oversized_input_is_rejected(case_name):
    build_content, options, status, code = REJECTED_FILES[case_name]
    with pytest.raises(ServiceError) as error_info:
        read_table(build_content(), **options)
    assert (error_info.value.status, error_info.value.code) == (status, code)


def test_read_ods_merged_cell_reports_first_empty_cell():
    rows = [("town", "x"), ("Oslo", 1.25), ("Bern", 2)]
    unmerged_result, merged_result = (
        read_table(build_ods(*rows)),
        read_table(build_ods(*rows, (None, 3), ("Rome", 5))),
    )
    assert (unmerged_result.values, unmerged_result.notes) == ({"town": ["Oslo", "Bern"], "x": [1.25, 2]}, [])
    assert merged_result.note_lines == {"empty_or_merged": 4}
