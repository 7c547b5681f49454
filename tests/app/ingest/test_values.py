"""Tests of column type inference and cell parsing."""

import random
from collections import Counter
from datetime import UTC, datetime

import polars as pl
import pytest

from app.core.errors import ServiceError
from app.ingest.values.cells import read_cell, read_cells
from app.ingest.values.dictionary_encoding import DictionaryEncoding
from engine.core.errors import EngineError
from engine.data.value_format import ValueFormat
from tests.support.reading import read_table


def read_column(cells, separator=",", **options):
    """Parse a CSV whose column `x` contains the quoted `cells`, next to a text column `tag`.

    `separator` delimits the fields, and `options` are upload options. Return the result of `read_table`.
    """
    rows = [f'"{cell}"{separator}{"ab"[row % 2]}' for row, cell in enumerate(cells)]
    return read_table("\n".join([f"x{separator}tag", *rows]), **options)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "2.5", "-3e2", "+4", ".5"], [1, 2.5, -300, 4, 0.5]),
        (["1,5", "2", "-0,25"], [1.5, 2, -0.25]),
        (["\uff11\uff12", "3", "\uff0d\uff14\uff0e\uff15"], [12, 3, -4.5]),
        (["1,234.5", "12", "1,234"], [1234.5, 12, 1234]),
        (["1.234,5", "12", "1.234"], [1234.5, 12, 1234]),
        (["1.234.567", "1.000"], [1234567, 1000]),
        (["1 234,5", "1\u202f000", "2\u00a0000"], [1234.5, 1000, 2000]),
        (["1'234.5", "12,34,567.5"], [1234.5, 1234567.5]),
        (["$1,200.50", "-$3", "($4.25)", "$-5"], [1200.5, -3, -4.25, -5]),
        (["$ -", "$ 1,200.00"], [0, 1200]),
        (["\u200e1", "2\u200b", "#DIV/0!"], [1, 2, None]),
        (["3,50 €", "−4 €"], [3.5, -4]),
        (["12%", "7.5 %"], [12, 7.5]),
        (["5-", " 6 "], [-5, 6]),
        (["1", "NA", "?", "-", "n/a", "NULL", "NaN", ""], [1, *[None] * 7]),
        (["1.5e300", "1234567890123456", "1" + "0" * 22], [1.5e300, 1234567890123456, 1e22]),
    ],
)
def test_number_parsing_of_localized_formats_returns_expected_values(cells, expected):
    assert read_column(cells, ";").values["x"] == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2024-03-14", "2024/3/5"], ["2024-03-14", "2024-03-05"]),
        (["14/03/2024", "05/03/2024"], ["2024-03-14", "2024-03-05"]),
        (["3/14/24", "3/5/99"], ["2024-03-14", "1999-03-05"]),
        (["04.03.2024", "05.03.2024"], ["2024-03-04", "2024-03-05"]),
        (["Mar 4, 2024", "5th March 2024", "06-MAR-24"], ["2024-03-04", "2024-03-05", "2024-03-06"]),
        (["4. März 2024", "05MAR2024", "Monday, March 4, 2024"], ["2024-03-04", "2024-03-05", "2024-03-04"]),
        (["2024-03", "Apr 2024", "05/2024"], ["2024-03-01", "2024-04-01", "2024-05-01"]),
        (["3/14/2024 12:05 AM", "3/14/2024 12:05:09 pm"], ["2024-03-14 00:05", "2024-03-14 12:05:09"]),
        (["2024-03-14T01:00:00+02:00", "2024-03-14T01:00:00Z"], ["2024-03-14 01:00"] * 2),
        (["2024-03-14 01:00-0330", "14 Mar 2024 01:00 GMT"], ["2024-03-14 01:00"] * 2),
        (
            ["2024-03-14 01:02:03.25", "2024-03-14 01:02:03"],
            ["2024-03-14 01:02:03.25", "2024-03-14 01:02:03"],
        ),
        (
            ["Mon Mar  4 10:00:00 2024", "Mon Mar 04 10:00:00 +0100 2024"],
            ["2024-03-04 10:00"] * 2,
        ),
        (["Mon Mar 04 2024 10:00:00 GMT+0100 (Central European Standard Time)"], ["2024-03-04 10:00"]),
        (["20240314T101500Z", "10:15 14.03.2024", "14.03.2024, 10:15 Uhr"], ["2024-03-14 10:15"] * 3),
        (["18:30", "6:30 am"], ["1970-01-01 18:30", "1970-01-01 06:30"]),
    ],
)
def test_date_parsing_of_common_formats_returns_expected_timestamps(cells, expected):
    assert read_column(cells).values["x"] == list(map(datetime.fromisoformat, expected))


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["12345678901234567890", "12345678901234567891"],
        ["+4915112345678", "+4915112345679"],
        ["1.2.10", "1.3.11"],
        ["None", "NA", "Brick"],
        ["F", "F"],
        ["yes", "no", "maybe"],
        ["1-2", "3-4"],
        ["0", "1", "2", "3+", "3+"],
    ],
)
def test_type_inference_codes_and_mixed_text_are_unchanged(cells):
    assert read_column(cells).values["x"] == cells


def test_boolean_parsing_of_mixed_case_records_most_frequent_true_and_false_tokens():
    result = read_column(["Yes", "no", "YES", "N", "Yes", "No", "NA"])
    assert result.values["x"] == [True, False, True, False, True, False, None]
    assert result.columns["x"]["spelling"]["words"] == ("No", "Yes")


@pytest.mark.parametrize(
    ("cells", "code", "hint", "option", "first_value"),
    [
        (["1,234", "5,678"], "ambiguous_number", "decimal=,", {"decimal": ","}, 1.234),
        (["1.234", "567"], "ambiguous_number", "decimal=,", {"decimal": ","}, 1234),
        (["1.5", "2,5"], "ambiguous_number", "`decimal`", {"decimal": "."}, 1.5),
        (
            ["24/03/15", "24/03/16"],
            "ambiguous_date",
            "date_order=ymd",
            {"date_order": "ymd"},
            datetime(2024, 3, 15),
        ),
        (["$1", "€2"], "mixed_units", "types=x:number", {"types": ["x:number"]}, 1),
        (["5%", "0.05"], "mixed_units", "types=x:number", {"types": ["x:number"]}, 5),
        (
            ["01/02/2024", "03/04/2024"],
            "ambiguous_date",
            "date_order=dmy",
            {"date_order": "dmy"},
            datetime(2024, 2, 1),
        ),
        (
            ["13/02/2024", "02/13/2024"],
            "ambiguous_date",
            "`date_order`",
            {"date_order": "dmy"},
            datetime(2024, 2, 13),
        ),
    ],
)
def test_type_inference_of_ambiguous_column_requires_option(cells, code, hint, option, first_value):
    with pytest.raises(ServiceError) as error_info:
        read_column(cells, ";")
    assert error_info.value.code == code
    assert hint in error_info.value.detail
    assert f"{cells[0]!r} on line 2" in error_info.value.detail
    assert read_column(cells, ";", **option).values["x"][0] == first_value


@pytest.mark.parametrize("symbols", ["$€£¥₹₩₽₺", "₺₽₩₹¥£€$"])
def test_type_inference_with_mixed_units_cites_first_two_in_file_order(symbols):
    with pytest.raises(ServiceError) as error_info:
        read_column([f"{symbol}5" for symbol in symbols])
    assert f"'{symbols[0]}5' on line 2 and '{symbols[1]}5' on line 3" in error_info.value.detail


def test_type_inference_of_ambiguous_column_uses_format_of_other_columns():
    values_by_column = read_table(
        "a;b;c;d\n1,234;2,5;01/02/2024;13/02/2024\n5,678;3;03/04/2024;14/02/2024\n"
    ).values
    assert values_by_column["a"] == [1.234, 5.678]
    assert values_by_column["c"] == [datetime(2024, 2, 1), datetime(2024, 4, 3)]


@pytest.mark.parametrize(
    ("cells", "note_code", "line_number", "column_type"),
    [
        (["1", "2", "oops", "4"], "stray_text", 4, "number"),
        (["1", "2", "3", "inf"], "stray_text", 5, "number"),
        (["1", "2", "3", "1e999"], "stray_text", 5, "number"),
        (["2024-01-01", "2024-02-30", "2024-03-01", "2024-04-01"], "stray_text", 3, "datetime"),
        (["1", "2", "3", "low", "high"], "mixed_column", 5, "category"),
        (["red", "red", "Red", "blue"], "case_variants", 4, "category"),
        (["New York", "New York", "New\u00a0York"], "case_variants", 4, "category"),
        (["1", "?", "3"], "missing_values", 3, "number"),
        (["1", "02", "3"], "codes", 3, "category"),
    ],
)
def test_column_notes_report_irregular_cell_with_line_number(cells, note_code, line_number, column_type):
    result = read_column(cells)
    assert (result.note_lines, result.types["x"]) == ({note_code: line_number}, column_type)


def test_time_column_adjacent_to_date_is_added_to_date():
    result = read_table("Date;Time;y\n13/03/2004;18.00.00;1\n14/03/2004;10.03.04;2\n14/03/2004;;2\n")
    assert result.values["Date"] == [
        datetime(2004, 3, 13, 18),
        datetime(2004, 3, 14, 10, 3, 4),
        datetime(2004, 3, 14),
    ]
    assert result.columns["Date"]["spelling"]["time_column"] == "Time"


@pytest.mark.parametrize(
    ("name", "hour"), [("OrderTime", 1), ("Time (UTC)", 1), ("Lap time", 0), ("Pace", 0)]
)
def test_time_column_is_added_to_date_only_if_names_match(name, hour):
    assert read_table(f"Order date,{name}\n2024-01-01,1:30\n").values["Order date"][0].hour == hour


def test_normalization_maps_equivalent_unicode_texts_to_one_level():
    assert read_column(["Zürich", "Zu\u0308rich", "Zürich\u200b"]).values["x"] == ["Zürich"] * 3


def test_missing_option_applies_to_all_columns_and_number_formats():
    result = read_table("a;b\n-200,0;NA\n1,5;x\n-200;y\n", missing=["-200,NA"])
    assert result.values == {"a": [None, 1.5, None], "b": [None, "x", "y"]}
    assert result.columns["a"]["minimum"] == 1.5


def test_types_option_overrides_inferred_types():
    result = read_table(
        "a,b,c,d\n1.50,007,20240305,1\n2,8,20240306,0\n",
        types=["A:category,b:number", "c:datetime,d:boolean"],
    )
    assert result.frame.row(0) == ("1.50", 7, datetime(2024, 3, 5), True)
    with pytest.raises(EngineError, match="`types` names 'z'"):
        read_table("a\n1\n", types=["z:number"])


COMMA_FORMAT = ValueFormat(decimal_mark=",", grouped=True, unit="€", missing=("-1",))
NOON = datetime(2024, 2, 1, 12, tzinfo=UTC).timestamp()
UNREADABLE = object()


@pytest.mark.parametrize(
    ("text", "column_type", "value_format", "expected"),
    [
        (" 2.5 ", "number", ValueFormat(), 2.5),
        ("NA", "number", ValueFormat(), None),
        ("1,234.5", "number", ValueFormat(), 1234.5),
        ("1,234", "number", ValueFormat(), UNREADABLE),
        ("1,234", "number", ValueFormat(grouped=True), 1234),
        ("2,5", "number", ValueFormat(), UNREADABLE),
        ("1e999", "number", ValueFormat(), UNREADABLE),
        ("5%", "number", ValueFormat(), UNREADABLE),
        ("\uff15\uff05", "number", ValueFormat(), UNREADABLE),
        ("\uff15\uff05", "number", ValueFormat(unit="%"), 5),
        ("2024/\uff10\uff12/\uff10\uff11 12\uff1a00", "datetime", ValueFormat(), NOON),
        ("1.234,5 €", "number", COMMA_FORMAT, 1234.5),
        ("1.234", "number", COMMA_FORMAT, 1234),
        ("1.234", "number", ValueFormat(decimal_mark=","), UNREADABLE),
        ("2.5", "number", COMMA_FORMAT, UNREADABLE),
        ("$5", "number", ValueFormat(), 5),
        ("2024-02-01T19:00Z", "datetime", ValueFormat(utc_offset_minutes=-420), NOON),
        ("2024-02-01T12:00-00:30", "datetime", ValueFormat(utc_offset_minutes=None), NOON),
        ("$5", "number", COMMA_FORMAT, UNREADABLE),
        ("-1,0", "number", COMMA_FORMAT, None),
        ("2024-02-01T13:00:00+01:00", "datetime", ValueFormat(date_order="mdy"), NOON),
        ("01/02/2024 12:00", "datetime", ValueFormat(date_order="dmy"), NOON),
        ("01/02/2024 12:00", "datetime", ValueFormat(), UNREADABLE),
        ("2024-02-30", "datetime", ValueFormat(), UNREADABLE),
        ("1:30 pm", "datetime", ValueFormat(clock_only=True), 13.5 * 3600),
        ("YES", "boolean", ValueFormat(), 1),
        ("perhaps", "boolean", ValueFormat(), UNREADABLE),
        ("Zu\u0308rich", "category", ValueFormat(), "Zürich"),
        (" NA ", "category", ValueFormat(), "NA"),
        ("NA", "category", ValueFormat(missing=("NA",)), None),
    ],
)
def test_read_cells_text_in_explicit_format_returns_expected_value(text, column_type, value_format, expected):
    assert read_text_column([text, None], column_type, value_format) == [expected, None]


def read_text_column(texts, column_type, value_format):
    """Return `texts` parsed by `read_cells`, with datetimes in seconds and `UNREADABLE` if invalid."""
    values, is_invalid = read_cells(pl.Series(texts, dtype=pl.String), column_type, value_format)
    if column_type == "datetime":
        values = [None if value is None else value / 1e6 for value in values.to_physical()]
    return [
        UNREADABLE if is_cell_invalid else value
        for value, is_cell_invalid in zip(values, is_invalid, strict=True)
    ]


NUMBER_FRAGMENTS = (
    ["", "", "", "-", "+", "(", "−", "$", "€ ", "-$", "US$", " "],
    ["", "0", "1", "12", "007", "1,234", "1.234", "1 234", "1'234", "12,34,567", "1.234.567", "NA", "inf"],
    ["", "", ".", ",", ".5", ",5", ".125", ",125", "\uff17", "\uff0e\uff15"],
    ["", "", "", "", "e3", "e999", "%", " €", ")", "-", " kr"],
)
DATE_FRAGMENTS = (
    ["2024-02-29", "2023-02-29", "0001-01-01", "1969-12-31", "9999-12-31"],
    ["", "T08:30", " 23:59:59", "T08:30:15.25", "T08:30:15.123456789", "T24:00"],
    ["", "", "Z", "+05:30", "-00:30"],
)


@pytest.mark.parametrize("seed", range(8))
def test_scalar_parser_on_random_texts_matches_column_parser(seed):
    rng = random.Random(seed)
    value_format = ValueFormat(
        decimal_mark=".,"[seed % 2],
        grouped=seed % 4 > 1,
        unit=rng.choice([None, "%", "€"]),
        missing=rng.choice([(), ("-1", "12,5")]),
        utc_offset_minutes=rng.choice([None, 0, -420]),
    )
    for column_type, fragment_choices in (
        ("number", NUMBER_FRAGMENTS),
        ("datetime", DATE_FRAGMENTS),
        ("boolean", [["Ja", "0", "x", "?"]]),
    ):
        texts = ["".join(map(rng.choice, fragment_choices)) for _ in range(600)]
        parsed_count = 0
        for text, expected in zip(texts, read_text_column(texts, column_type, value_format), strict=True):
            try:
                value = read_cell(text, column_type, value_format)
            except ValueError:
                # The scalar parser delegates dates that aren't ISO 8601 to the column parser.
                assert expected is UNREADABLE or column_type == "datetime", text
            else:
                assert value == expected, text
                parsed_count += 1
        assert parsed_count > 50


def test_missing_option_with_unquoted_comma_in_decimal_comma_file_is_rejected():
    table = "depth;shop\n-999,0;a\n0;b\n2,5;c\n"
    with pytest.raises(ServiceError, match='missing="-999,0"'):
        read_table(table, missing=["-999,0"])
    assert read_table(table, missing=['NA,"-999,0"']).values["depth"] == [None, 0, 2.5]
    assert read_table(table, missing=["-999", "0"]).values["depth"] == [None, None, 2.5]
    assert read_table(table.replace(",", "."), missing=["-999,0"]).values["depth"] == [None, None, 2.5]


@pytest.mark.parametrize(
    ("cells", "expected_minutes"),
    [
        (["2024-03-14T01:00:00+02:00", "2024-03-15T01:00:00+02:00"], 120),
        (["2024-03-14 01:00-0330", "2024-03-14 02:00"], -210),
        (["Mon Mar 04 2024 10:00:00 GMT+0100 (Central European Standard Time)", "4 Mar 2024 11:00 CET"], 60),
        (["2024-03-14T01:00:00Z"], 0),
        (["2024-03-14T01:00:00+01:00", "2024-04-14T01:00:00+02:00"], None),
        (["2024-03-14T01:00:00"], None),
    ],
)
def test_value_format_of_times_with_time_zones_has_utc_offset_only_if_uniform(cells, expected_minutes):
    assert read_column(cells).columns["x"]["spelling"]["utc_offset_minutes"] == expected_minutes


@pytest.mark.parametrize(
    ("name", "value", "has_note"),
    [
        ("order_date", 45_383.25, True),
        ("OrderDate", 45_383, True),
        ("candidates", 45_383, False),
        ("date", 20_240_401, False),
        ("day", 17, False),
    ],
)
def test_number_column_with_date_name_and_serial_range_has_serial_dates_note(name, value, has_note):
    """A numeric column has the note only if named like a date and in the range of Excel serial dates."""
    result = read_table(f"{name},x\n{value},1\n{value + 1},2\n")
    assert result.types[name] == "number"
    assert ("serial_dates" in result.note_lines) == has_note


@pytest.mark.parametrize("null_weight", [0, 50])
def test_dictionary_encoding_of_chunked_series_lists_texts_in_order_of_first_occurrence(null_weight):
    levels = [None, *(f"level {index}" for index in range(700))]
    cells = random.Random(0).choices(levels, [null_weight, *[1] * 700], k=40_000)
    chunks = [pl.Series(cells[offset : offset + 500]) for offset in range(0, len(cells), 500)]
    dictionary = DictionaryEncoding.from_series(pl.concat(chunks, rechunk=False))
    expected_counts = Counter(filter(None, cells))
    assert dictionary.texts.to_list() == list(expected_counts)
    assert dictionary.first_rows.tolist() == list(map(cells.index, expected_counts))
    assert dictionary.count_occurrences().tolist() == list(expected_counts.values())
    assert dictionary.expand_to_rows(dictionary.texts).to_list() == cells


@pytest.mark.parametrize(
    ("cells", "expected_count"),
    [(["0.0", "-0.0", "", "1.5", "1.5"], 2), (["a", "", "b", "a"], 2), (["2024-01-02", "", "2024-01-02"], 1)],
)
def test_distinct_count_of_column_with_empty_cells_excludes_them(cells, expected_count):
    assert read_column(cells).columns["x"]["distinct"] == expected_count


@pytest.mark.parametrize("separator", [",", ":"])
def test_read_csv_leading_zeros_among_times_of_day_are_preserved(separator):
    lines = [f'{code}{separator}"07:30"' for code in ["12"] * 400 + ["07", "12"]]
    table = read_table("\n".join([f"code{separator}start", *lines]), separator=separator)
    assert table.values["code"][-2:] == ["07", "12"]
