"""Size limits on columns, cells, records and decompression. `max_upload_mb` limits the total size."""

from app.core.errors import ServiceError
from app.core.settings import MEGABYTE

MAX_COLUMNS = 25_000
MAX_NAME_CHARACTERS = 1_000
MAX_CELL_CHARACTERS = 1_000_000
# Applies to one delimited-text record or one JSON value.
MAX_RECORD_BYTES = 64 * MEGABYTE
MAX_JSON_DEPTH = 32
# A worksheet is loaded entirely into memory.
MAX_WORKBOOK_BYTES = 1024 * MEGABYTE
# A column costs about a millisecond even if it is empty. Readers omit the blank ones if there are more.
MAX_BLANK_COLUMNS = 32

# Tables typically compress 5 to 50 times. Each ratio limit applies only above its allowance.
_MAX_EXPANSION, _EXPANSION_ALLOWANCE = 200, 128 * MEGABYTE
_MAX_CELLS_PER_BYTE, _CELL_ALLOWANCE = 100, 50_000_000
_MAX_PADDING_RATIO, _PADDING_ALLOWANCE = 100, 250_000


def build_too_large_error(max_bytes: int, description: str = "The file") -> ServiceError:
    """Build the 413 error for input that exceeds `max_bytes`. `description` begins the message."""
    detail = (
        f"{description} is over {max_bytes // MEGABYTE:,} MB (FITWELL_MAX_UPLOAD_MB). "
        "Send fewer rows or columns."
    )
    return ServiceError(413, "body_too_large", detail)


def check_decompressed_size(compressed_bytes: int, decompressed_bytes: int, max_bytes: int) -> None:
    """Raise a 413 if `decompressed_bytes` exceeds `max_bytes` or the maximum compression ratio."""
    if decompressed_bytes > max_bytes:
        raise build_too_large_error(max_bytes, "Decompressed, the file")
    if decompressed_bytes > max(_EXPANSION_ALLOWANCE, _MAX_EXPANSION * compressed_bytes):
        detail = f"The file expands to over {_MAX_EXPANSION} times its size. Send it as an uncompressed CSV."
        raise ServiceError(413, "body_too_large", detail)


def check_cell_count(cell_count: int, file_bytes: int) -> None:
    """Raise a 413 if the declared `cell_count` is implausibly large for a file of `file_bytes`."""
    if cell_count > max(_CELL_ALLOWANCE, _MAX_CELLS_PER_BYTE * file_bytes):
        detail = (
            f"The file declares {cell_count:,} cells in {file_bytes:,} bytes. Send it as an uncompressed CSV."
        )
        raise ServiceError(413, "body_too_large", detail)


def check_sparsity(cell_count: int, explicit_cell_count: int) -> None:
    """Raise a 422 if padding expands `explicit_cell_count` cells to a disproportionate `cell_count`.

    Short rows are padded, so a small file could otherwise produce a very large table.
    """
    if cell_count > _PADDING_ALLOWANCE + _MAX_PADDING_RATIO * explicit_cell_count:
        detail = (
            f"The file has {explicit_cell_count:,} of the table's {cell_count:,} cells, which is under 1%. "
            "Check that it is one table, or send it as a CSV with every cell."
        )
        raise ServiceError(422, "too_sparse", detail)


def check_column_count(column_count: int) -> None:
    """Raise a 422 if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        detail = f"The table has more than {MAX_COLUMNS:,} columns. Check its line endings, or send fewer."
        raise ServiceError(422, "too_many_columns", detail)


def build_cell_too_long_error(location: str) -> ServiceError:
    """Build the 422 error for a cell longer than `MAX_CELL_CHARACTERS` at `location`."""
    detail = f"{location} has a cell of over {MAX_CELL_CHARACTERS:,} characters. Look for an unclosed quote."
    return ServiceError(422, "cell_too_long", detail)


def build_record_too_long_error(location: str) -> ServiceError:
    """Build the 413 error for a record longer than `MAX_RECORD_BYTES` at `location`."""
    detail = (
        f"{location} begins a record of over {MAX_RECORD_BYTES // MEGABYTE} MB. Look for an unclosed quote; "
        "send large JSON as a list of records, or as one record per line."
    )
    return ServiceError(413, "record_too_long", detail)
