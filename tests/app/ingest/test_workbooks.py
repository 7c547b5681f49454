"""Tests of sheet selection, number formats, date systems and isolated cells in workbooks."""

import io
import re
import zipfile
from datetime import datetime, time

import fastexcel
import pytest
import xlsxwriter

from app.core.errors import ServiceError
from tests.support.reading import read_table
from tests.support.workbooks import build_ods, build_workbook, build_xls

TABLE = [["town", "x"], ["Oslo", 1.5], ["Bern", 2]]
TEXT_TABLE = [["sky", "wind", "play"], ["sun", "weak", "go"], ["rain", "strong", "stay"]]


def build_formatted_workbook(columns, **options):
    """Return xlsx bytes for `columns`, which maps a name to a list of `(value, number format)`."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, options) as workbook:
        sheet = workbook.add_worksheet()
        for column_index, (name, cells) in enumerate(columns.items()):
            sheet.write(0, column_index, name)
            for row_index, (value, format_code) in enumerate(cells, 1):
                sheet.write(row_index, column_index, value, workbook.add_format({"num_format": format_code}))
    return file.getvalue()


def edit_zip_member(content, member_name, transform_text):
    """Return the zip archive `content` with `transform_text` applied to the text of `member_name`."""
    file, source_archive = io.BytesIO(), zipfile.ZipFile(io.BytesIO(content))
    with zipfile.ZipFile(file, "w") as archive:
        for name in source_archive.namelist():
            archive.writestr(
                name,
                transform_text(source_archive.read(name).decode())
                if name == member_name
                else source_archive.read(name),
            )
    return file.getvalue()


@pytest.mark.parametrize(
    "sheets",
    [
        {"first": [["Topic:", "Pay"], ["Year:", 2024], ["Version:", 2], ["Pages:", 3]], "data": TABLE},
        {"first": [["Topic", "Pay"], ["Unit", "Euros"], ["By", "Office"], ["Year", 2024]], "data": TABLE},
        {"Contents": [["Table", "Title"], [1, "Pay"], [2, "Jobs"], [3, "Rent"]], "data": TABLE},
        {"empty": [], "legend": TEXT_TABLE, "data": TABLE + TABLE[1:] * 3},
        {"data": TABLE, "larger": TABLE + TABLE[1:] * 3},
        {"data": TEXT_TABLE, "smaller": TABLE},
        {"About": [["Topic", "Pay"], ["Unit", "Euros"]], "data": [["x"], [1], [2]]},
    ],
)
def test_read_xlsx_without_sheet_option_selects_data_sheet(sheets):
    result = read_table(build_workbook(**sheets))
    assert [list(result.values), *map(list, result.frame.rows())] == sheets["data"]


@pytest.mark.parametrize("decimal_mark", [None, ","])
def test_read_xlsx_percent_format_equals_csv_percent_text(decimal_mark):
    columns = {
        "built_in": [(0.3, "0%"), (0.07, "0%"), (-0.12345, "0.00%")],
        "partial": [(0.3, "[Red]0.0 %"), (1, "0.0%"), (0.5, "General")],
        "literal": [(30, '0"%"'), (7, "0\\%"), (5, "0_%")],
        "accidental": [(1, "General"), (2, "General"), (3, "0%")],
    }
    result = read_table(build_formatted_workbook(columns), decimal=decimal_mark)
    expected = read_table(",".join(columns) + "\n30%,30%,30,1\n7%,100%,7,2\n-12.345%,50%,5,3\n")
    assert result.values == expected.values
    assert [column["spelling"]["unit"] for column in result.columns.values()] == ["%", "%", None, None]


@pytest.mark.parametrize("value", [0.1234567891, 1.5e-11, -7.0000000001, 0.7303, 1e-5, 123456.7890123456])
@pytest.mark.parametrize("row_count", [1, 400])
def test_read_xlsx_single_long_decimal_is_not_rounded(value, row_count):
    rows = [[1.5, 2]] * row_count + [[value, 2]]
    assert read_table(build_workbook(data=[["x", "y"], *rows])).frame["x"][-1] == value


def test_read_ods_percentage_equals_csv_percent_text():
    content = edit_zip_member(
        build_ods(("rate", "x"), (0.3, 1), (0.07, 2)),
        "content.xml",
        lambda xml: xml.replace('"float" office:value="0.', '"percentage" office:value="0.'),
    )
    assert read_table(content).values == {"rate": [30, 7], "x": [1, 2]}


@pytest.mark.parametrize("is_1904", [False, True])
def test_read_xlsx_in_either_date_system_returns_same_times(is_1904):
    serial_date = 45_352.75 - 1_462 * is_1904
    columns = {
        "date": [(datetime(2024, 3, 1), "yyyy-mm-dd")] * 2,
        "time": [(time(18), "hh:mm"), (time(0), "hh:mm")],
        "serial": [(serial_date, "General"), (20_240_302, "General")],
        "lap": [(0.75, "General"), (0, "General")],
    }
    content = build_formatted_workbook(columns, date_1904=is_1904)
    result = read_table(content, types=["Serial:datetime", "lap:datetime"])
    assert result.values["date"] == [datetime(2024, 3, 1, 18), datetime(2024, 3, 1)]
    assert result.values["serial"] == [datetime(2024, 3, 1, 18), datetime(2024, 3, 2)]
    assert result.values["lap"] == result.values["time"]


def test_serial_dates_in_1900_system_skip_nonexistent_leap_day():
    result = read_table(build_workbook(data=[["day"], [1], [59], [60], [61], [-1]]), types=["day:datetime"])
    assert result.values["day"] == [
        datetime(1900, 1, 1),
        datetime(1900, 2, 28),
        None,
        datetime(1900, 3, 1),
        None,
    ]


@pytest.fixture
def loaded_cell_counts(monkeypatch):
    """Return a list that records the cell count (width × height) of each sheet that fastexcel loads."""
    counts, load_sheet = [], fastexcel.ExcelReader.load_sheet

    def load_sheet_and_count_cells(*arguments, **options):
        """Load a sheet with fastexcel, append its cell count to `counts`, and return the sheet."""
        sheet = load_sheet(*arguments, **options)
        counts.append(sheet.width * sheet.height)
        return sheet

    monkeypatch.setattr(fastexcel.ExcelReader, "load_sheet", load_sheet_and_count_cells)
    return counts


@pytest.mark.parametrize("should_omit_addresses", [False, True])
@pytest.mark.parametrize(("row_index", "column_index"), [(2, 16_383), (1_048_575, 2), (1_048_575, 16_383)])
def test_read_xlsx_isolated_cell_loads_no_empty_range(
    loaded_cell_counts, row_index, column_index, should_omit_addresses
):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["town", "rate"])
        sheet.merge_range("A2:A3", "Oslo")
        sheet.write_column("B2", [0.3, 0.45], workbook.add_format({"num_format": "0%"}))
        sheet.write_blank("Z900", None, workbook.add_format({"bold": True}))
        sheet.write(row_index, column_index, "stray")
    pattern = ' r="[AB][12]"' if should_omit_addresses else "^$"
    content = edit_zip_member(
        file.getvalue(), "xl/worksheets/sheet1.xml", lambda xml: re.sub(pattern, "", xml)
    )
    result = read_table(content)
    assert result.frame[:2, :2].rows() == [("Oslo", 30), ("Oslo", 45)]
    assert result.values[f"column_{column_index + 1}"][-1] == "stray"
    assert result.note_lines.get("empty_rows") == (4 if row_index > 2 else None)
    assert max(loaded_cell_counts) <= 12


@pytest.mark.parametrize("address", ["XFD500", "D1000000"])
def test_read_xlsx_isolated_cell_between_dense_rows_loads_no_empty_range(loaded_cell_counts, address):
    workbook = build_workbook(data=[["x", "y"], *([row, row + 0.5] for row in range(999))])
    isolated_cell_xml = f'<c r="{address}"><v>9</v></c><c r="A501"'
    content = edit_zip_member(
        workbook, "xl/worksheets/sheet1.xml", lambda xml: xml.replace('<c r="A501"', isolated_cell_xml)
    )
    assert read_table(content).frame[:, -1].drop_nulls().to_list() == [9]
    assert max(loaded_cell_counts) <= 4 * 1001


def test_read_ods_isolated_cell_loads_no_empty_range(loaded_cell_counts):
    isolated_row_xml = (
        '<table:table-row table:number-rows-repeated="1048000">'
        '<table:table-cell table:number-columns-repeated="16384"/></table:table-row>'
        '<table:table-row><table:table-cell table:number-columns-repeated="16383"/>'
        '<table:table-cell office:value-type="float" office:value="9"/></table:table-row></table:table>'
    )
    content = edit_zip_member(
        build_ods(*TABLE), "content.xml", lambda xml: xml.replace("</table:table>", isolated_row_xml)
    )
    result = read_table(content)
    assert result.values == {
        "town": ["Oslo", "Bern", None],
        "x": [1.5, 2, None],
        "column_16384": [None, None, 9],
    }
    assert max(loaded_cell_counts) == 12


@pytest.mark.parametrize("is_1904", [False, True])
def test_read_xls_isolated_cell_loads_no_empty_range(loaded_cell_counts, is_1904):
    cells = {
        (0, 0): (0.3, 9),
        (0, 1): (0.75, 20),
        (1, 0): (0.45, 9),
        (1, 1): (0.5, 20),
        (65_535, 255): (7, 0),
    }
    result = read_table(build_xls(cells, is_1904), header="false")
    assert result.values == read_table("column_1,column_2,column_256\n30%,18:00,\n45%,12:00,\n,,7\n").values
    assert max(loaded_cell_counts) == 9


def test_read_xlsx_diagonal_cells_are_rejected_before_loading(loaded_cell_counts):
    with pytest.raises(ServiceError, match="700 of the table's 490,000 cells"):
        read_table(build_workbook(data=[[None] * row + [1] for row in range(700)]))
    assert not loaded_cell_counts


def test_read_ods_repeated_value_over_cell_limit_is_rejected():
    def repeat_rows_and_cells(xml):
        """Return `xml` with each row repeated 1,000,000 times and each cell 16,000 times."""
        xml = xml.replace("<table:table-row>", '<table:table-row table:number-rows-repeated="1000000">')
        return xml.replace("<table:table-cell ", '<table:table-cell table:number-columns-repeated="16000" ')

    with pytest.raises(ServiceError, match="declares 16,000,000,000 cells"):
        read_table(edit_zip_member(build_ods([1]), "content.xml", repeat_rows_and_cells))
