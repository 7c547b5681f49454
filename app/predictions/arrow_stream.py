"""Verification of the sizes that an Arrow IPC stream declares, before polars allocates memory for them."""

import struct
from dataclasses import dataclass

from app.core.errors import ServiceError
from app.core.settings import MEGABYTE
from app.ingest import limits
from app.predictions import arrow_format
from app.predictions.arrow_format import FlatTable, build_malformed_error

MAX_BATCHES = 10_000

_MAX_NAME_BYTES = 4 * limits.MAX_NAME_CHARACTERS


@dataclass(frozen=True)
class StreamSummary:
    """The top-level column names and the row count that a stream declares."""

    names: list[str]
    row_count: int


def inspect_stream(body: bytes, max_decoded_bytes: int) -> StreamSummary:
    """Return the column names and row count of the Arrow stream `body`, without decoding its values.

    Raise a 400 if it is truncated or inconsistent, and a 413 if it has over `MAX_BATCHES` batches or
    decompresses to over `max_decoded_bytes`.
    """
    if body.startswith(b"ARROW1"):
        raise build_malformed_error("it is in the IPC file format (Feather)")
    try:
        messages = arrow_format.iter_messages(memoryview(body))
        if (schema := next(messages, None)) is None or schema.header_type != arrow_format.SCHEMA_TYPE:
            raise build_malformed_error("it doesn't begin with a schema")
        names, row_count, decoded_bytes = _read_field_names(schema.header), 0, 0
        for batch_index, batch in enumerate(messages):
            header_type, header = batch.header_type, batch.header
            if batch_index == MAX_BATCHES:
                detail = f"The Arrow stream has over {MAX_BATCHES:,} batches. Combine them into larger ones."
                raise ServiceError(413, "body_too_large", detail)
            if header_type == arrow_format.RECORD_BATCH_TYPE:
                row_count += header.read_integer(arrow_format.BATCH_LENGTH, "<Q")
            elif header_type == arrow_format.DICTIONARY_BATCH_TYPE:
                header = header.read_table(arrow_format.DICTIONARY_DATA)
            else:
                raise build_malformed_error("a message after the schema is not a batch")
            decoded_bytes += _compute_decoded_bytes(
                header, batch.body, header_type == arrow_format.RECORD_BATCH_TYPE
            )
            check_decoded_size(decoded_bytes, max_decoded_bytes)
    except struct.error, ValueError:
        raise build_malformed_error("its metadata is invalid") from None
    return StreamSummary(names, row_count)


def check_decoded_size(decoded_bytes: int, max_decoded_bytes: int) -> None:
    """Raise a 413 if a stream's `decoded_bytes` exceed `max_decoded_bytes`, the limit of a request body."""
    if decoded_bytes > max_decoded_bytes:
        detail = (
            f"Decoded, the body exceeds {max_decoded_bytes // MEGABYTE:,} MB (FITWELL_MAX_REQUEST_MB). "
            "Split it, or use a batch job."
        )
        raise ServiceError(413, "body_too_large", detail)


def _read_field_names(schema: FlatTable) -> list[str]:
    """Return the top-level field names of the Arrow `schema`.

    Raise an error if the field count, a name's length or the nesting depth exceeds its limit.
    """
    names, field_count = [], 0
    iterator_stack = [schema.iter_tables(arrow_format.SCHEMA_FIELDS)]
    while iterator_stack:
        if (field := next(iterator_stack[-1], None)) is None:
            iterator_stack.pop()
            continue
        limits.check_column_count(field_count := field_count + 1)
        if len(name := field.read_string(arrow_format.FIELD_NAME)) > _MAX_NAME_BYTES:
            raise build_malformed_error(f"a column's name has over {_MAX_NAME_BYTES:,} bytes")
        if len(iterator_stack) > limits.MAX_JSON_DEPTH:
            raise build_malformed_error(f"a column is nested over {limits.MAX_JSON_DEPTH} levels deep")
        if len(iterator_stack) == 1:
            names.append(str(name, "utf-8"))
        iterator_stack.append(field.iter_tables(arrow_format.FIELD_CHILDREN))
    return names


def _compute_decoded_bytes(batch: FlatTable, batch_body: memoryview, is_record_batch: bool) -> int:
    """Return the decompressed size in bytes of the buffers of `batch`, which are in `batch_body`.

    Raise a 400 if a buffer is out of bounds, or an array is longer than the buffers allow. An array of nulls
    has no buffer, so if `is_record_batch`, it may be as long as the batch, whose row count has its own limit.
    """
    buffers, decoded_bytes = batch.read_int64_pairs(arrow_format.BATCH_BUFFERS), 0
    if len(buffers) > 4 * limits.MAX_COLUMNS:
        raise build_malformed_error(f"a batch has {len(buffers):,} buffers")
    is_compressed = batch.find_field(arrow_format.BATCH_COMPRESSION) is not None
    for offset, byte_count in buffers.tolist():
        if not 0 <= offset <= offset + byte_count <= len(batch_body):
            raise build_malformed_error(f"a buffer at offset {offset:,} is outside its batch")
        # A compressed buffer begins with its decompressed size, or with -1 if it is stored unchanged.
        declared_bytes = (
            struct.unpack_from("<q", batch_body, offset)[0] if is_compressed and byte_count else 0
        )
        decoded_bytes += max(byte_count, declared_bytes)
    max_length = max(
        8 * decoded_bytes, batch.read_integer(arrow_format.BATCH_LENGTH, "<Q") if is_record_batch else 1
    )
    if int(batch.read_int64_pairs(arrow_format.BATCH_NODES).view("<u8").max(initial=0)) > max_length:
        raise build_malformed_error(f"an array is longer than its buffers, which allow {max_length:,} values")
    return decoded_bytes
