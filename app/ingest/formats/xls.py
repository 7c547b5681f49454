"""Scanner of an xls file ([MS-XLS] in [MS-CFB]), for each sheet's extent, percentages and date system."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from app.ingest.formats.sheet_metadata import BUILT_IN_FORMATS, PERCENT_FORMAT, SheetMetadata

_EOF, _DATE_1904, _FILE_PASS, _BOUND_SHEET, _XF, _FORMAT = 0x0A, 0x22, 0x2F, 0x85, 0xE0, 0x41E
_DIMENSIONS, _MUL_RK = 0x200, 0xBD
# These records begin with a row, a column and a style index: Number, RK, Formula, then text and booleans.
_NUMBER_RECORDS = {0x203, 0x27E, 0x06, _MUL_RK}
_CELL_RECORDS = {*_NUMBER_RECORDS, 0xFD, 0x204, 0xD6, 0x205}
_MAX_SECTOR_ID, _MINI_STREAM_CUTOFF, _MINI_SECTOR_BYTES = 0xFFFFFFFA, 4096, 64


def scan_xls_sheets(content: bytes) -> list[SheetMetadata]:
    """Return the metadata of each sheet in the xls file `content`.

    The list is empty if the file is encrypted or predates Excel 97.
    """
    sectors = _find_workbook_sectors(content)
    stream = bytearray().join(content[sector] for sector in sectors)
    formats, styles, sheet_offsets, is_1904 = dict(BUILT_IN_FORMATS), [], [], False
    for record_type, start_offset, end_offset in _iter_records(stream, 0):
        if record_type == _FILE_PASS:
            return []
        if record_type == _FORMAT:
            encoding = "utf-16-le" if stream[start_offset + 4] & 1 else "latin-1"
            formats[str(_read_uint(stream, start_offset))] = stream[start_offset + 5 : end_offset].decode(
                encoding, "replace"
            )
        elif record_type == _XF:
            styles.append(str(_read_uint(stream, start_offset + 2)))
        elif record_type == _BOUND_SHEET:
            sheet_offsets.append(_read_uint(stream, start_offset, 4))
        elif record_type == _DATE_1904:
            is_1904 = bool(stream[start_offset])
    percent_styles = {
        index for index, format_id in enumerate(styles) if PERCENT_FORMAT.match(formats.get(format_id, ""))
    }
    sheets = [_compact_sheet(stream, offset, percent_styles) for offset in sheet_offsets]
    workbook, stream_offset = bytearray(content), 0
    for sector in sectors:
        sector_bytes = len(content[sector])
        workbook[sector], stream_offset = (
            stream[stream_offset : stream_offset + sector_bytes],
            stream_offset + sector_bytes,
        )
    compacted_workbook = bytes(workbook)
    return [replace(sheet, compacted_workbook=compacted_workbook, is_1904=is_1904) for sheet in sheets]


def _compact_sheet(stream: bytearray, offset: int, percent_styles: set[int]) -> SheetMetadata:
    """Return the metadata of the sheet at byte `offset` of the workbook `stream`.

    If the sheet is sparse, its cells are renumbered in `stream` to remove empty rows and columns.
    `percent_styles` has the indices of the styles with a percent format.
    """
    row_offsets, column_offsets = list[int](), list[int]()
    column_indices, percent_counts, cell_count = set[int](), Counter[int](), 0
    for record_type, start_offset, end_offset in _iter_records(stream, offset):
        if record_type == _DIMENSIONS:  # fastexcel would reserve memory for the declared size
            stream[start_offset:end_offset] = bytes(end_offset - start_offset)
        elif record_type in _CELL_RECORDS:
            # A MulRk record has several cells, and ends with its last column.
            column_count = (end_offset - start_offset) // 6 - 1 if record_type == _MUL_RK else 1
            row_offsets.append(start_offset)
            column_offsets += (
                (start_offset + 2, end_offset - 2) if record_type == _MUL_RK else (start_offset + 2,)
            )
            first_column_index = _read_uint(stream, start_offset + 2)
            column_indices.update(range(first_column_index, first_column_index + column_count))
            cell_count += column_count
            for index in range(column_count if percent_styles and record_type in _NUMBER_RECORDS else 0):
                style = _read_uint(stream, start_offset + 4 + 6 * index)
                percent_counts[first_column_index + index] += style in percent_styles
    row_indices = {_read_uint(stream, field_offset) for field_offset in row_offsets}
    sheet = SheetMetadata(percent_counts=percent_counts).select_loaded_indices(
        row_indices, column_indices, cell_count
    )
    if sheet.is_compacted:
        for field_offsets, indices in ((row_offsets, sheet.rows), (column_offsets, sheet.columns)):
            for field_offset in field_offsets:
                new_index = bisect_left(indices, _read_uint(stream, field_offset))
                stream[field_offset : field_offset + 2] = new_index.to_bytes(2, "little")
    return sheet


def _iter_records(stream: bytearray, offset: int) -> Iterator[tuple[int, int, int]]:
    """Yield `(type, start offset, end offset)` for the payload of each record in the xls `stream`.

    Iteration begins at the byte `offset`, and stops at the next EOF record.
    """
    while offset + 4 <= len(stream) and (record_type := _read_uint(stream, offset)) != _EOF:
        start_offset, offset = offset + 4, offset + 4 + _read_uint(stream, offset + 2)
        yield record_type, start_offset, min(offset, len(stream))


def _find_workbook_sectors(content: bytes) -> list[slice]:
    """Return the byte ranges of the stream `Workbook` in the compound file `content`, if it has one."""
    sector_bytes = 4096 if _read_uint(content, 30) == 12 else 512

    def read_sectors(sector_ids: Sequence[int]) -> bytes:
        """Return the concatenated bytes of the xls file's sectors `sector_ids`."""
        return b"".join(
            content[sector_offset : sector_offset + sector_bytes]
            for sector_offset in list_offsets(sector_ids, sector_bytes)
        )

    def list_offsets(sector_ids: Sequence[int], step_bytes: int) -> list[int]:
        """Return the byte offsets in the xls file, `step_bytes` apart, that the sectors `sector_ids` span.

        Sector 0 follows the file's header, which is one sector long.
        """
        return [
            (i + 1) * sector_bytes + offset
            for i in sector_ids
            for offset in range(0, sector_bytes, step_bytes)
        ]

    # The header lists the first 109 sectors of the allocation table, and a chain of sectors lists the rest.
    max_sectors = len(content) // sector_bytes
    table_ids, next_id = _unpack_sector_ids(content[76:512]), _read_uint(content, 68, 4)
    while next_id < max_sectors and len(table_ids) < max_sectors:
        *additional_ids, next_id = _unpack_sector_ids(read_sectors([next_id]))
        table_ids += additional_ids
    allocation_table = _unpack_sector_ids(read_sectors(table_ids[:max_sectors]))[:max_sectors]
    directory = read_sectors(_list_sector_chain(allocation_table, _read_uint(content, 48, 4)))
    for entry_offset in range(0, len(directory), 128):
        if directory[entry_offset : entry_offset + 18].lower() != "workbook\0".encode("utf-16-le"):
            continue
        size_bytes, offsets = sector_bytes, list_offsets(range(len(allocation_table)), sector_bytes)
        if _read_uint(directory, entry_offset + 120, 4) < _MINI_STREAM_CUTOFF:
            # A short stream is stored in mini sectors, within the root entry's stream.
            size_bytes = _MINI_SECTOR_BYTES
            offsets = list_offsets(
                _list_sector_chain(allocation_table, _read_uint(directory, 116, 4)), size_bytes
            )
            allocation_table = _unpack_sector_ids(
                read_sectors(_list_sector_chain(allocation_table, _read_uint(content, 60, 4)))
            )
        sector_ids = _list_sector_chain(allocation_table, _read_uint(directory, entry_offset + 116, 4))
        return [slice(offsets[i], offsets[i] + size_bytes) for i in sector_ids]
    return []


def _list_sector_chain(table: Sequence[int], sector_id: int) -> list[int]:
    """Return the chain of sector ids from `sector_id` in the allocation `table`, stopping at a cycle."""
    sector_ids: dict[int, None] = {}
    while sector_id <= _MAX_SECTOR_ID and sector_id not in sector_ids:
        sector_ids[sector_id] = None
        sector_id = table[sector_id]
    return list(sector_ids)


def _unpack_sector_ids(buffer: bytes) -> list[int]:
    """Return `buffer` as little-endian 32-bit sector ids."""
    ids: list[int] = np.frombuffer(buffer, "<u4", len(buffer) // 4).tolist()
    return ids


def _read_uint(buffer: bytes | bytearray, offset: int, size_bytes: int = 2) -> int:
    """Return the unsigned little-endian integer of `size_bytes` bytes at `offset` in `buffer`."""
    return int.from_bytes(buffer[offset : offset + size_bytes], "little")
