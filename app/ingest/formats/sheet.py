"""Loading of a workbook's sheets (xlsx, xls, xlsb, ods) as text, without losing precision."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import fastexcel
import numpy as np
import polars as pl
from numpy.typing import NDArray

from app.core.series import map_columns
from app.ingest import limits
from app.ingest.formats.ods import scan_ods_sheets
from app.ingest.formats.sheet_metadata import SheetMetadata
from app.ingest.formats.xls import scan_xls_sheets
from app.ingest.formats.xlsx import scan_xlsx_sheet
from app.ingest.layout.row_filter import find_empty_rows
from app.ingest.raw_table import Record, take_head_records
from app.ingest.values import numbers
from engine.data.value_format import DecimalMark


@dataclass(frozen=True)
class Sheet:
    """The non-empty rows of a worksheet."""

    name: str
    is_visible: bool
    cells: pl.DataFrame
    """Text, in columns named by index."""
    lines: NDArray[np.int64]
    """The worksheet row number, from 1, of each row of `cells`."""
    columns: Sequence[int]
    """The worksheet column index of each column of `cells`."""
    metadata: SheetMetadata

    def get_head_records(self, max_records: int) -> list[Record]:
        """Return up to `max_records` of the sheet's first rows, as `(row number, stripped cell texts)`."""
        rows = self.cells.head(max_records).iter_rows(buffer_size=20)
        stripped_rows = ([(cell or "").strip() for cell in row] for row in rows)
        return take_head_records(zip(self.lines[:max_records].tolist(), stripped_rows, strict=True))


class Workbook:
    """The workbook at `path`, whose numbers are formatted with the mark `decimal_mark`."""

    def __init__(self, path: Path, decimal_mark: DecimalMark | None) -> None:
        """Open the workbook at `path` and read its sheet names."""
        self._path, self._decimal = path, decimal_mark
        # fastexcel loads all sheets of an xls or ods file on opening, so they are scanned first.
        self._sheet_metadata: list[SheetMetadata] = []
        self._is_zip = zipfile.is_zipfile(path)
        if not self._is_zip:
            self._sheet_metadata = scan_xls_sheets(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                if "content.xml" in archive.namelist():
                    self._sheet_metadata = scan_ods_sheets(archive, path.stat().st_size)
        compacted_workbook = self._sheet_metadata[0].compacted_workbook if self._sheet_metadata else None
        self._reader = fastexcel.read_excel(compacted_workbook or path)
        self.sheet_names = self._reader.sheet_names

    def load_sheet(self, name: str) -> Sheet:
        """Return the worksheet `name` with its cells as text, and merged ranges filled with their value.

        Empty rows are dropped. Numbers retain full precision, and percentages remain fractions.
        """
        reader, metadata = self._open_sheet(name)
        sheet = reader.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        limits.check_column_count(sheet.width)
        if not sheet.width or not sheet.height:
            return Sheet(name, False, pl.DataFrame(), np.zeros(0, np.int64), (), metadata)
        is_visible, indices = sheet.visible == "visible", [c.absolute_index for c in sheet.selected_columns]
        # A time of day is stored as a time on day 0 of the workbook's date system.
        time_prefix = "1904-01-01 " if metadata.is_1904 else "1899-12-31 "
        texts = sheet.to_polars().select(pl.all().str.strip_prefix(time_prefix))
        del sheet  # frees its cells before the next load

        def load_typed_cells(dtype: fastexcel.DType) -> pl.DataFrame:
            """Return the sheet's cells converted to `dtype`."""
            return reader.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_polars()

        # Reading as text limits numbers to nine decimals, so the sheet is also read as floats.
        values = (
            load_typed_cells("float") if metadata.may_have_long_decimals or self._decimal == "," else None
        )
        # Only a boolean read distinguishes native numbers from numeric text, for which it returns null.
        booleans = load_typed_cells("boolean") if self._decimal == "," else None
        row_indices = np.fromiter(metadata.rows, np.int64, texts.height)
        merged_spans: dict[int, list[tuple[int, int]]] = {}
        for top_row_index, bottom_row_index, column_index in metadata.merges or ():
            merged_spans.setdefault(column_index, []).append((top_row_index, bottom_row_index))
        parsed_columns = [] if values is None else map_columns(numbers.parse_literals, texts.get_columns())
        columns: dict[int, pl.Series] = {}
        for index, column_texts in enumerate(texts):
            column_index, exact_texts = metadata.columns[indices[index]], column_texts
            if values is not None:
                parsed_values, column_values = parsed_columns[index], values[:, index]
                reformat_mask = (parsed_values != column_values).fill_null(False)
                if booleans is not None:
                    reformat_mask |= booleans[:, index].is_not_null() & parsed_values.is_not_null()
                if reformat_mask.any():
                    exact_texts = numbers.format_numbers(column_values, self._decimal).zip_with(
                        reformat_mask, column_texts
                    )
            columns[column_index] = _apply_overrides_and_merges(
                exact_texts, row_indices, metadata.overrides.get(column_index), merged_spans.get(column_index)
            )
        if sum(not series.count() for series in columns.values()) > limits.MAX_BLANK_COLUMNS:
            columns = {column_index: series for column_index, series in columns.items() if series.count()}
        cells = pl.DataFrame({str(index): series for index, series in enumerate(columns.values())})
        is_non_empty = ~find_empty_rows(cells)
        cells = cells.filter(is_non_empty)
        limits.check_sparsity(cells.height * cells.width, sum(series.count() for series in cells))
        return Sheet(name, is_visible, cells, row_indices[is_non_empty] + 1, list(columns), metadata)

    def _open_sheet(self, name: str) -> tuple[fastexcel.ExcelReader, SheetMetadata]:
        """Return the reader from which to load the sheet `name`, and the sheet's metadata."""
        if self._sheet_metadata:
            return self._reader, self._sheet_metadata[self.sheet_names.index(name)]
        if not self._is_zip:
            return self._reader, SheetMetadata()
        with zipfile.ZipFile(self._path) as archive:
            metadata = scan_xlsx_sheet(archive, name)
        compacted_workbook = metadata.compacted_workbook
        return fastexcel.read_excel(compacted_workbook) if compacted_workbook else self._reader, metadata


def _apply_overrides_and_merges(
    series: pl.Series,
    row_indices: NDArray[np.int64],
    overrides: Mapping[int, str] | None,
    merged_spans: Sequence[tuple[int, int]] | None,
) -> pl.Series:
    """Return `series` with `overrides` applied, and with each merged range filled with its top value.

    `row_indices` has the ascending worksheet row index of each cell. `overrides` maps such indices to
    replacement text, and `merged_spans` has inclusive `(top, bottom)` indices.
    """
    if overrides:
        series = pl.Series(row_indices).replace_strict(overrides, default=series, return_dtype=pl.String)
    if not merged_spans:
        return series
    source_indices = np.arange(len(series))
    for top_row_index, bottom_row_index in merged_spans:
        start_index, end_index = row_indices.searchsorted([top_row_index, bottom_row_index + 1])
        if start_index < end_index and row_indices[start_index] == top_row_index:
            source_indices[start_index:end_index] = start_index
    return series.gather(source_indices)
