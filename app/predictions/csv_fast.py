"""Fast paths for standard CSV request bodies. The general reader takes milliseconds even for one row.

Each parser returns None for any body that the general reader might interpret differently or reject.
"""

import csv
import re
from collections.abc import Collection, Sequence

import polars as pl

from app.ingest.formats.csv_fast import parse_block
from app.ingest.layout.footer import format_row, is_possible_footer
from app.ingest.layout.header import has_possible_units_row

# Up to this body size, the `csv` module is faster than polars.
MAX_SMALL_CSV_BYTES = 32 * 1024

_CELL_PATTERN = r'(?:"[^"\\\x00-\x1f\ufeff]*+"|[^",\x00-\x1f\ufeff]*+)'
_LINES_PATTERN = re.compile(rf"{_CELL_PATTERN}(?:(?:,|\r?\n){_CELL_PATTERN})*+")


def parse_small_csv(body: bytes, input_names: Collection[str]) -> dict[str, Sequence[str]] | None:
    """Parse the CSV `body` with the `csv` module into text columns by name.

    Return None if the header lacks one of `input_names`, or if `body` needs the general reader because of
    irregular quoting, blank or ragged rows, or a possible units row or footer.
    """
    header, *rows = _parse_rows(body) or [[]]
    if not (_is_valid_header(header, input_names) and rows and header not in rows):
        return None
    if len(rows) > 1 and (has_possible_units_row(rows) or not _is_data_row(rows[-1])):
        return None
    if not all(len(row) == len(header) and "".join(row).strip() for row in rows):
        return None
    return dict(zip(header, zip(*rows, strict=True), strict=True))


def parse_large_csv(
    body: bytes, input_names: Collection[str], numeric_names: Collection[str]
) -> pl.DataFrame | None:
    """Parse the CSV `body` with polars. Columns are text, but `numeric_names` are floats if they parse.

    Return None if the header lacks one of `input_names`, or if `body` needs the general reader.
    """
    first_line, _, data_lines = body.partition(b"\n")
    header, *_ = _parse_rows(first_line) or [[]]
    if len(header) < 2 or not _is_valid_header(header, input_names) or b"\0" in data_lines:
        return None
    if b"\n" + first_line in data_lines:  # a repeated header
        return None
    parse_result = parse_block(
        data_lines, ",", len(header), {index for index, name in enumerate(header) if name in numeric_names}
    )
    if parse_result is None:
        return None
    block = parse_result[0]
    first_rows = [format_row(block, index) for index in range(min(block.cells.height, 2))]
    if has_possible_units_row(first_rows) or not _is_data_row(format_row(block, -1)):
        return None
    return block.cells.rename(dict(zip(block.cells.columns, header, strict=True)))


def _parse_rows(lines: bytes) -> list[list[str]] | None:
    """Split the UTF-8 CSV `lines` into rows of cells.

    Return None for invalid UTF-8, control characters, escaped quotes, or text above the field size limit.
    """
    try:
        text = lines.decode().rstrip("\r\n")
    except UnicodeDecodeError:
        return None
    is_supported = len(text) < csv.field_size_limit() and _LINES_PATTERN.fullmatch(text)
    return list(csv.reader(text.split("\n"))) if is_supported else None


def _is_valid_header(cells: Sequence[str], input_names: Collection[str]) -> bool:
    """Return whether `cells` includes all `input_names` and has no duplicates, ignoring case and padding."""
    return set(input_names) <= set(cells) and len({name.strip().casefold() for name in cells}) == len(cells)


def _is_data_row(cells: Sequence[str]) -> bool:
    """Return whether the CSV row `cells` is neither blank nor a possible footer row."""
    return bool("".join(cells).strip()) and not is_possible_footer(cells)
