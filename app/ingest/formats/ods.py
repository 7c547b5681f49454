"""Scanner of an ods file's XML (OpenDocument 1.3), for each sheet's extent and percentages."""

import re
import zipfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from app.ingest import limits
from app.ingest.formats.sheet_metadata import SheetMetadata, replace_member

_TABLE = re.compile(r"<table:table(?:\s[^<>]*?)?(?:/>|>.*?</table:table>)", re.DOTALL)
_ROW = re.compile(r"<(table:table-row)((?:\s[^<>]*?)?)(/>|>.*?</\1>)", re.DOTALL)
_CELL = re.compile(r"<(table:(?:covered-)?table-cell)((?:\s[^<>]*?)?)(/>|>.*?</\1>)", re.DOTALL)
_REPEAT = re.compile(r"""table:number-(rows|columns)-repeated=["']([0-9]{1,9})["']""")
_LONG_REPEAT = re.compile(r"""table:number-(rows|columns)-repeated=["'][0-9]{3}""")
_VALUE_TYPE_ATTRIBUTE = "office:value-type"
_PERCENTAGE = re.compile(r"""office:value-type=["']percentage""")


def scan_ods_sheets(archive: zipfile.ZipFile, file_bytes: int) -> list[SheetMetadata]:
    """Return the metadata of each sheet in the ods `archive`, whose file size is `file_bytes`.

    The list is empty if no sheet has a percentage or a long run of repeated rows or cells. fastexcel loads
    all sheets at once, so they share one copy of the workbook with the empty rows and columns removed.
    """
    xml = archive.read("content.xml").decode(errors="replace")
    if not (_PERCENTAGE.search(xml) or _has_long_repetition(xml)):
        return []
    sheets: list[SheetMetadata] = []

    def compact_table(table: re.Match[str]) -> str:
        """Append the metadata of `table` to `sheets`; return its XML, without empty ranges if sparse."""
        sheets.append(sheet := _scan_table(table[0], file_bytes))
        return (
            _compact_elements(table[0], _ROW, sheet.rows, sheet.columns) if sheet.is_compacted else table[0]
        )

    workbook = replace_member(archive, "content.xml", _TABLE.sub(compact_table, xml))
    return [replace(sheet, compacted_workbook=workbook) for sheet in sheets]


def _has_long_repetition(xml: str) -> bool:
    """Return whether a row or cell in `xml` that repeats 100 times or more has a value or precedes one."""
    search_offset = 0
    while match := _LONG_REPEAT.search(xml, search_offset):
        start_offset = xml.rfind("<", 0, match.start())
        end_offset = xml.find("</table:table>" if match[1] == "rows" else "</table:table-row>", start_offset)
        is_column_definition = xml.startswith("<table:table-column", start_offset)
        if not is_column_definition and xml.find(_VALUE_TYPE_ATTRIBUTE, start_offset, end_offset) >= 0:
            return True
        search_offset = match.end() if is_column_definition else max(end_offset, match.end())
    return False


def _iter_elements(xml: str, pattern: re.Pattern[str]) -> Iterator[tuple[range, re.Match[str]]]:
    """Yield `(indices, match)` for each row or cell element of `xml` that matches `pattern`.

    `indices` is the range of rows or columns over which the element is repeated.
    """
    start_index = 0
    for element in pattern.finditer(xml):
        repeat_match = _REPEAT.search(element[2])
        indices = range(start_index, start_index + (int(repeat_match[2]) if repeat_match else 1))
        yield indices, element
        start_index = indices.stop


def _scan_table(xml: str, file_bytes: int) -> SheetMetadata:
    """Return the metadata of the sheet `xml`, enforcing the cell limits for a file of `file_bytes`."""
    non_empty_row_indices, non_empty_column_indices, percent_counts, cell_count = (
        list[int](),
        set[int](),
        Counter[int](),
        0,
    )
    for row_indices, row in _iter_elements(xml, _ROW):
        if _VALUE_TYPE_ATTRIBUTE not in row[3]:
            continue
        for column_indices, cell in _iter_elements(row[3], _CELL):
            if _VALUE_TYPE_ATTRIBUTE in cell[2]:
                cell_count += len(row_indices) * len(column_indices)
                limits.check_column_count(len(column_indices))
                non_empty_column_indices.update(column_indices)
                if _PERCENTAGE.search(cell[2]):
                    percent_counts.update(dict.fromkeys(column_indices, len(row_indices)))
        limits.check_cell_count(max(cell_count, len(row_indices)), file_bytes)
        non_empty_row_indices += row_indices
    return SheetMetadata(percent_counts=percent_counts).select_loaded_indices(
        non_empty_row_indices, non_empty_column_indices, cell_count
    )


def _compact_elements(
    xml: str, pattern: re.Pattern[str], retained_indices: Sequence[int], column_indices: Sequence[int] = ()
) -> str:
    """Return `xml` with only the rows or cells (matches of `pattern`) at the sorted `retained_indices`.

    If `column_indices` is set, each row is also reduced to the cells at those indices.
    """
    fragments, offset = [], 0
    for indices, element in _iter_elements(xml, pattern):
        fragments.append(xml[offset : element.start()])
        offset = element.end()
        repeat_count = bisect_left(retained_indices, indices.stop) - bisect_left(
            retained_indices, indices.start
        )
        if repeat_count:
            attributes = _REPEAT.sub(rf'table:number-\1-repeated="{repeat_count}"', element[2])
            content = _compact_elements(element[3], _CELL, column_indices) if column_indices else element[3]
            fragments.append(f"<{element[1]}{attributes}{content}")
    return "".join([*fragments, xml[offset:]])
