"""Tests of separator, header and footer detection, and of block-wise CSV parsing."""

import csv
import io
import json
import random
import tracemalloc

import pytest

from app.core.errors import ServiceError
from app.ingest.formats import csv_fast, csv_reader
from app.ingest.formats.csv_body import read_csv_body
from app.ingest.formats.csv_reader import read_head
from app.ingest.options import ReadOptions
from app.ingest.reader import read_file
from tests.support.reading import read_table

EXPECTED_VALUES = {"city": ["Oslo", "Bern", "Oslo"], "x": [1.5, 2.5, 4.0], "y": [10, 20, 35]}
HEADER, BODY = "city,x,y\n", "Oslo,1.5,10\nBern,2.5,20\nOslo,4,35\n"


@pytest.mark.parametrize(
    ("text", "expected_note_lines"),
    [
        ("Sales\n\n" + HEADER + BODY, {"title_rows": 1}),
        ("Sales,,\nYear,2024,\n,,\n" + HEADER + BODY, {"title_rows": 1}),
        ("# made by hand, in May, twice\n" + HEADER + BODY, {"title_rows": 1}),
        ("Sales, by city, in euros\n\n" + HEADER + BODY, {"title_rows": 1}),
        ("sep=;\n" + (HEADER + BODY).replace(",", ";"), {}),
        (HEADER + ",(m),kg\n" + BODY, {"units_row": 2}),
        (HEADER + "----,---,---\n" + BODY, {"units_row": 2}),
        (HEADER + BODY + "Total,8,65\n", {"totals_row": 5}),
        (HEADER + BODY + ",8,65\n", {"totals_row": 5}),
        (HEADER + BODY + "Mean,2.67,21.7\n\nSource: the census,,\n", {"totals_row": 5, "remark_rows": 7}),
        ("```csv\n" + HEADER + BODY + "```\n", {"title_rows": 1, "remark_rows": 6}),
        (HEADER + BODY.replace("Bern", "Oslo Total,1.5,10\nBern"), {"totals_row": 3}),
        ((HEADER + BODY).replace(",", "^"), {}),
        (("#," + HEADER + BODY).replace(",", " "), {}),
        (HEADER + BODY + "(3 rows)\n", {"remark_rows": 5}),
        (HEADER + BODY.replace("Bern", HEADER + "Bern"), {"repeated_header": 3}),
        ("\n" + HEADER + BODY.replace("Bern", "\n,,\nBern"), {"empty_rows": 5}),
        ("".join(f",{line},,\n" for line in (HEADER + BODY).splitlines()), {"empty_columns": None}),
        (HEADER + BODY.replace("\n", ",\n"), {}),
        ((HEADER + BODY).replace("\n", "\r"), {}),
        ((HEADER + BODY).replace("\n", "\r\r\n") + "\x1a", {}),
        ((HEADER + BODY).replace(",", "   "), {}),
        ((HEADER + BODY).replace(",", " , ").replace("Oslo", ' "Oslo"'), {}),
    ],
)
def test_read_csv_non_data_rows_are_dropped_and_reported(text, expected_note_lines):
    result = read_table(text)
    assert (result.values, result.note_lines) == (EXPECTED_VALUES, expected_note_lines)


@pytest.mark.parametrize("decimal_mark", ".,")
@pytest.mark.parametrize(
    "row_count", [1_200, 1_230], ids=["footer in separate block", "footer after data rows"]
)
@pytest.mark.parametrize(
    ("footer", "code"),
    [
        ("Total;{x};{y}", "totals_row"),
        (";{x};{y}", "totals_row"),
        ("All;{x};{y}", "totals_row"),
        ("Mean;{mean};", "totals_row"),
        ("Total;1.5;3", "possible_totals_row"),
        (";1.5;3", None),
    ],
)
def test_totals_detection_over_multiple_blocks_sums_all_rows(
    monkeypatch, footer, code, row_count, decimal_mark
):
    """A `footer` is dropped as a totals row only if it matches the sums or mean over all parsed blocks."""
    monkeypatch.setattr(csv_reader, "BLOCK_CELLS", 900)
    x, y = [row + 0.5 for row in range(row_count)], list(range(row_count))
    body = [f"firm {row};{x[row]};{y[row]}" for row in range(row_count)]
    lines = ["firm;x;y", *body, footer.format(x=sum(x), y=sum(y), mean=sum(x) / row_count)]
    result = read_table("\r".join(lines).replace(".", decimal_mark))
    assert result.values["x"] == (x if code == "totals_row" else [*x, 1.5])
    assert result.note_lines == ({code: row_count + 2} if code else {})


def test_read_csv_decimal_mark_only_in_totals_row_matches_single_block_and_reports_notes(monkeypatch):
    text = "tag,x\r" + 'a,"1,125"\r' * 1_230 + 'Total,"1383,75"\r'
    single_block_result = read_table(text)
    monkeypatch.setattr(csv_reader, "BLOCK_CELLS", 900)
    assert read_table(text).values == single_block_result.values
    assert read_table(text).note_lines == {"totals_row": 1_232, "thousands": 2}


def test_totals_detection_with_mismatched_sum_reports_one_possible_totals_row_note():
    assert [note["code"] for note in read_table("firm,x\nShell,1\nBP,2\nTotal,7\n").notes] == [
        "possible_totals_row"
    ]


@pytest.mark.parametrize(
    ("text", "expected_values"),
    [
        ("firm,x\nShell,1\nBP,2\nTotal,7\n", {"firm": ["Shell", "BP", "Total"], "x": [1, 2, 7]}),
        ("name,x\nAl,10\nBo,30\nMax,20\n", {"name": ["Al", "Bo", "Max"], "x": [10, 30, 20]}),
        ("land,x\nUK,tbd\nDE,1\nFR,3\nIT,5\n", {"land": ["UK", "DE", "FR", "IT"], "x": [None, 1, 3, 5]}),
        ("tag,x\na,low\nb,1\na,3\nb,5\n", {"tag": ["a", "b", "a", "b"], "x": [None, 1, 3, 5]}),
        ("name sex age\nAl m 3\nBo f 4\n", {"name": ["Al", "Bo"], "sex": ["m", "f"], "age": [3, 4]}),
        (
            "Price,Low\nTicker,AAPL\nYear,\n2021,1\n2022,5\n2023,2\n",
            {"Year": [2021, 2022, 2023], "Low": [1, 5, 2]},
        ),
        ('a,b\n1.234,"2,5"\n987,"3,5"\n', {"a": [1234, 987], "b": [2.5, 3.5]}),
        ("x,y\n1,2\n2,4\n3,6\n", {"x": [1, 2, 3], "y": [2, 4, 6]}),
        ("x\n1,5\n2\n2,25\n", {"x": [1.5, 2, 2.25]}),
        ("name\nAda King\nKing, Ada\n", {"name": ["Ada King", "King, Ada"]}),
        ("land,2019,2020\nA,5,3\nB,1,8\n", {"land": ["A", "B"], "2019": [5, 1], "2020": [3, 8]}),
        (",a,a,a_2\n0,5,6,7\n", {"column_1": [0], "a": [5], "a_2_": [6], "a_2": [7]}),
        (
            '"a" "b"\n"1" 5 6\n"2" 7 8\n"3" 9 1\n'.replace(" ", "\t"),
            {"column_1": [1, 2, 3], "a": [5, 7, 9], "b": [6, 8, 1]},
        ),
        ('a,b\n5" pipe,1\n6" pipe,2\n', {"a": ['5" pipe', '6" pipe'], "b": [1, 2]}),
        ('a,b\n"say \\"hi\\", ok",1\n"Al" B,2\n', {"a": ['say "hi", ok', '"Al" B'], "b": [1, 2]}),
        ('a,b\n="007",1\n', {"a": ["007"], "b": [1]}),
        ("*,^a.*$,ab\n1,2,3\n", {"*": [1], "^a.*$": [2], "ab": [3]}),
        ("1.5,a\n2.5,b\n3.5,a\n", {"column_1": [1.5, 2.5, 3.5], "column_2": ["a", "b", "a"]}),
    ],
)
def test_read_csv_unusual_layout_preserves_all_data_rows(text, expected_values):
    assert read_table(text).values == expected_values


@pytest.mark.parametrize(
    ("text", "code", "expected_text"),
    [
        ("", "empty_file", "empty"),
        ("\n \n", "empty_file", "empty"),
        ("a,b\n", "empty_file", "no rows"),
        ("a,b\n1,2\n1,2,3\n4,5\n", "malformed_csv", "Line 3 has 3 cells"),
        ("a,b\n1,5,2\n2,5,3\n7,1,4\n", "malformed_csv", "Line 2 has 3 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n4,"w"\n', "malformed_csv", "Line 3 has a quote"),
        (HEADER + BODY * 2 + "\nland,low,high\nDE,100,200\n", "several_tables", "Line 9"),
        (HEADER + BODY * 2 + "city,y,x\nOslo,10,1.5\n", "several_tables", "Line 8"),
        ("a b c\n" + "1 2 3\n" * 300 + "1   3\n", "malformed_csv", "Line 302 has 2 cells"),
        ("a\tb\n1.234\t5\n987\t7\n", "ambiguous_number", "'1.234' on line 2"),
        ("Ada,1\nBob,2\nCy,3\n", "no_header", "header=false"),
        ("e,x\np,y\ne,y\np,x\n", "no_header", "header=1"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", "unknown_format", "not text"),
        ("<!DOCTYPE html><p>Sign in", "unknown_format", "web page"),
    ],
)
def test_read_csv_malformed_file_raises_error_with_cause(text, code, expected_text):
    with pytest.raises(ServiceError) as error_info:
        read_table(text)
    assert error_info.value.code == code
    assert expected_text in error_info.value.detail


def test_header_option_overrides_header_detection():
    assert read_table("Ada,1\nBob,2\n", header="false").values == {
        "column_1": ["Ada", "Bob"],
        "column_2": [1, 2],
    }
    assert read_table("p,q\n1,2\n3,4\n", header="2").values == {"1": [3], "2": [4]}


def test_read_table_on_csv_spectrum_corpus_matches_expected_json(public_data):
    files = sorted((public_data / "csv-spectrum" / "csvs").iterdir())
    assert len(files) == 11
    for path in files:
        expected = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_text())
        expected = expected if isinstance(expected, list) else [expected]
        actual_rows = read_table(path.read_bytes()).frame.to_dicts()
        text_rows = [
            {name: f"{value:g}" if isinstance(value, float) else value or "" for name, value in row.items()}
            for row in actual_rows
        ]
        assert text_rows == expected, path.name


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduce the CSV block size so that small files span several blocks."""
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 3_000)
    monkeypatch.setattr(csv_reader, "_MIN_LAST_BLOCK_BYTES", 500)


@pytest.mark.parametrize(
    ("late_cell", "first_value", "last_value", "note_lines"),
    [
        ("2.6", 1, 2.6, {}),
        ('"2,6"', 1, 2.6, {}),
        ("007", "1", "007", {"codes": 2002}),
        ("12345678901234567890", "1", "12345678901234567890", {"codes": 2002}),
        ("nan", 1, None, {"missing_values": 2002}),
        ("oops", 1, None, {"stray_text": 2002}),
        ("3 ", 1, 3, {}),
    ],
)
@pytest.mark.usefixtures("small_blocks")
def test_type_inferred_from_cell_in_last_block_applies_to_all_rows(
    late_cell, first_value, last_value, note_lines
):
    result = read_table("x,y,z\n" + "1,2.5,\n" * 2_000 + f"{late_cell},3,Ünique\n")
    assert (result.frame.row(0), result.frame.row(-1)) == (
        (first_value, 2.5, None),
        (last_value, 3, "Ünique"),
    )
    assert result.note_lines == note_lines


@pytest.mark.usefixtures("small_blocks")
def test_text_column_with_numeric_only_block_preserves_trailing_zeros():
    result = read_table("x,y\n" + "1.50,1\n" * 30 + "low,2\n" * 400 + "1.50,3\n" * 3_000)
    assert set(result.values["x"]) == {"1.50", "low"}


@pytest.mark.usefixtures("small_blocks")
def test_read_csv_leading_zeros_in_last_block_are_preserved():
    assert read_table("zip,x\n" + "01234,1\n" * 2_000 + "01234,007").frame.row(-1) == ("01234", "007")


@pytest.mark.usefixtures("small_blocks")
def test_date_order_from_unambiguous_date_in_last_block_applies_to_all_rows():
    assert read_table("d,y\n" + "01/02/2024,1\n" * 1_000 + "01/13/2024,2\n").values["d"][0].month == 1


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("small_blocks")
def test_read_csv_multiple_blocks_match_csv_module_cells_and_lines(seed):
    rng = random.Random(seed)
    rows = [["a" + "".join(rng.choices('xé,;\n "', k=rng.randrange(6))) + "z", row] for row in range(1_500)]
    rows[1_200][1] = "oops"
    file = io.StringIO()
    writer = csv.writer(file, delimiter=",;\t"[seed % 3], lineterminator=["\n", "\r\n"][seed % 2])
    writer.writerows([["text", "n"], *rows[:1_200]])
    expected_line_number = file.getvalue().count("\n") + 1
    writer.writerows(rows[1_200:])
    result = read_table(file.getvalue())
    assert result.frame.rows() == [(text, None if number == "oops" else number) for text, number in rows]
    assert result.note_lines["stray_text"] == expected_line_number


@pytest.mark.usefixtures("small_blocks")
def test_read_csv_short_row_in_later_block_is_reported():
    assert read_table("x,y\n" + "1,2\n" * 1_500 + "3\n" + "1,\n" * 1_500).note_lines == {"short_rows": 1502}


def test_parse_block_with_many_quotes_uses_bounded_memory():
    block = b'"' * 8_000_000 + b'x"\n'
    tracemalloc.start()
    try:
        assert csv_fast.parse_block(block, ",", 1, ()) is None
        assert tracemalloc.get_traced_memory()[1] < 2 * len(block)
    finally:
        tracemalloc.stop()


def test_read_csv_body_preserves_row_indices_and_rejects_malformed_input():
    body = "Export\n\nTemp; wind \n1,5;a\n;\n2;b\n;\n".encode("utf-16")
    assert read_csv_body(body, ["temp"]).cells.to_dict(as_series=False) == {
        "Temp": ["1,5", None, "2"],
        "wind": ["a", None, "b"],
    }
    assert read_csv_body(b"x\n1\n\n2\n", ["x"]).cells["x"].to_list() == ["1", None, "2"]
    body_with_totals = read_csv_body(b"tag,x\na,1\ntag,x\nb,2\n,\nTotal,3\n", ["x"])
    assert (body_with_totals.cells["x"].to_list(), body_with_totals.dropped_indices) == (
        ["1", None, "2"],
        [4],
    )
    for body, expected_message in (
        (b"x,x\n1,2\n", "twice"),
        (b"x,y\n1,2,3\n", "Line 2"),
        (b"", "empty"),
    ):
        with pytest.raises(ServiceError, match=expected_message):
            read_csv_body(body, ["x"])


@pytest.mark.parametrize(
    "text", ['"x","y"\n"1",1.5,7\n"2",2.5,8\n"3",4,9\n', "x y\nMazda 1.5 7\nFiat 2.5 8\nVolvo 4 9\n"]
)
def test_read_csv_body_header_without_row_name_column_matches_upload(text):
    cells = read_csv_body(text.encode(), ["x", "y"]).cells
    assert cells.columns == list(read_table(text).values) == ["column_1", "x", "y"]
    assert cells["x"].to_list() == ["1.5", "2.5", "4"]


@pytest.mark.parametrize("row_count", [3, 900])
@pytest.mark.parametrize("last_id", ["7", "7.0", "+7", "7e0", "07", "-0"])
def test_read_file_column_with_formatted_integer_is_omitted_from_integer_columns(
    tmp_path, monkeypatch, row_count, last_id
):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 3_000)
    monkeypatch.setattr(csv_reader, "_MIN_LAST_BLOCK_BYTES", 2_500)
    csv_rows = "".join(f"{row},{row}.5\n" for row in range(row_count))
    (tmp_path / "upload").write_text(f"id,x\n{csv_rows}{last_id},0.5\n")
    write_result = read_file(tmp_path / "upload", ReadOptions(), tmp_path / "table", 1 << 20)
    assert write_result.source["integer_columns"] == (["id"] if last_id == "7" else [])


@pytest.mark.parametrize("block_bytes", [1 << 20, 2_500])
def test_nested_subtotals_at_any_block_boundary_are_dropped(monkeypatch, block_bytes):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(csv_reader, "_MIN_LAST_BLOCK_BYTES", 700)
    lines = ["region,town,x"]
    for region in range(300):
        for town in "AB":
            lines += [f"R{region},{town}{region},1", f",{town}{region} Total,1"]
        lines.append(f"R{region} Total,,2")
    result = read_table("\n".join(lines))
    assert result.values["town"] == [f"{town}{region}" for region in range(300) for town in "AB"]
    assert result.note_lines == {"totals_row": 3}


TOWNS = "Place,Supply,y\n" + "".join(f"Town {row},{row + 10},{row / 2}\n" for row in range(20))


@pytest.mark.parametrize(
    ("leading_text", "trailing_text"),
    [
        ("Look-up,,\nTown,Supply,y\n,Tonnes,%\nTown 3,13,1.5\n,,\nAll towns,,\n", ""),
        ("code,rate\nA,0.5\nB,0.7\n\n", ""),
        ("a,b,c,d\n1,2,3,4\n\nlow,high\n0,9\n\n", ""),
        ("", ",,\n1,Leaves out the harbour.,\n2,Estimated.,\n"),
        ("", "\n[a],Estimated.\n\nSource: the census\n"),
        ("", "\nLegend\ncode,meaning\nA,Apples\nB,Pears\n"),
    ],
)
def test_read_csv_leading_lookup_table_or_footnotes_are_dropped(leading_text, trailing_text):
    result = read_table(leading_text + TOWNS + trailing_text)
    assert result.values == read_table(TOWNS).values
    assert ("title_rows" if leading_text else "remark_rows") in result.note_lines


@pytest.mark.parametrize(
    ("trailing_text", "expected_line"),
    [
        ("\ncode,rate\nA,0.5\nB,0.7\n\nSource: the census\n", 23),
        ("\nBy region\nin 2024\nRegion,Demand,z\n,Tonnes,%\nNorth,1,2\n", 25),
        ("\n" + TOWNS.replace("Supply,y", "Demand,z"), 23),
    ],
)
def test_read_csv_second_table_raises_error_with_line_number(trailing_text, expected_line):
    with pytest.raises(
        ServiceError, match=f"Line {expected_line} .*second table.*line 2[14].*header={expected_line}"
    ):
        read_table(TOWNS + trailing_text)
    assert read_table(TOWNS + trailing_text, header=str(expected_line)).frame.columns[1] in ("rate", "Demand")


@pytest.mark.parametrize(
    ("text", "row_count"),
    [
        ("Place,Supply,y\nFirst,1,2\n\n" + TOWNS, 21),
        (TOWNS.replace("Town 2,12,1.0", "\nTown 2,closed,closed"), 20),
        (TOWNS.replace("Town 2,12,1.0", "\nTown 2,n/a,tbd"), 20),
        (TOWNS + "\nNew 1,,\nNew 2,5,\n", 22),
        (TOWNS + "\nNew 1,closed,\nNew 2,closed,\n", 22),
    ],
)
def test_read_csv_data_rows_after_empty_line_are_retained(text, row_count):
    assert read_table(text).frame.height == row_count


@pytest.mark.parametrize("line_end", ["\n", "\r"], ids=["polars", "fallback"])
def test_read_csv_thousands_of_blank_columns_are_not_converted(monkeypatch, line_end):
    monkeypatch.setattr(csv_reader, "read_head", lambda file, _, separator: read_head(file, 5, separator))
    lines = [line + "," * 3_000 for line in TOWNS.splitlines()]
    text = line_end.join([*lines[:-1], lines[-1] + "late"])
    names = csv_reader.open_delimited_file(io.BytesIO(text.encode()), ReadOptions()).names
    assert names == ["Place", "Supply", "y", "column_3003"]
    result = read_table(text)
    assert result.values == read_table(TOWNS).values | {"column_3003": [None] * 19 + ["late"]}
    assert set(result.note_lines) == {"blank_name", "empty_columns"}


def test_read_csv_headerless_long_row_adds_only_non_empty_columns():
    result = read_table("1,2\n3,4" + "," * 20_000 + "5\n" + "6,7\n" * 100, header="false")
    assert (result.frame.shape, result.values["column_20002"][1]) == ((102, 3), 5)
