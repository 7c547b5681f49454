"""Reading of an Arrow stream's columns, with its dictionary-encoded columns decoded.

polars rejects a dictionary column that has an out-of-range index in a null slot, as every pandas categorical
with a missing value does, and it rejects delta dictionaries. So the metadata is rewritten: polars reads the
indices as integers, and each dictionary as a separate stream.
"""

import struct
from collections.abc import Sequence

import numpy as np
import polars as pl

from app.predictions import arrow_format
from app.predictions.arrow_format import FlatTable, Message

Buffer = bytes | bytearray | memoryview


def read_stream_columns(body: bytes, column_indices: list[int]) -> pl.DataFrame:
    """Decode the columns at the ascending `column_indices` of the Arrow stream `body`.

    `body` must have been validated by `inspect_stream`.
    """
    schema, *batches = arrow_format.iter_messages(memoryview(body))
    encoded_fields = {
        column_index: field
        for column_index, field in enumerate(schema.header.iter_tables(arrow_format.SCHEMA_FIELDS))
        if field.find_field(arrow_format.FIELD_DICTIONARY) is not None
    }
    if not encoded_fields:
        return pl.read_ipc_stream(body, columns=column_indices)
    metadata = bytearray(schema.root.buffer)
    for field in encoded_fields.values():
        index_type = field.read_table(arrow_format.FIELD_DICTIONARY).read_table(
            arrow_format.ENCODING_INDEX_TYPE
        )
        metadata[field.require_field(arrow_format.FIELD_TYPE_ID)] = arrow_format.INT_TYPE
        _redirect_offset(metadata, field.require_field(arrow_format.FIELD_TYPE), index_type)
        _remove_dictionary_encoding(metadata, field)
    dictionary_ids = set(map(_read_dictionary_id, encoded_fields.values()))
    messages = [
        (batch.root.buffer, batch.body) for batch in batches if batch.dictionary_id not in dictionary_ids
    ]
    frame = pl.read_ipc_stream(_join_messages([(metadata, b""), *messages]), columns=column_indices)
    for frame_index, column_index in enumerate(column_indices):
        if column_index in encoded_fields:
            values = _decode_dictionary_column(
                frame.to_series(frame_index), encoded_fields[column_index], schema, batches
            )
            frame.replace_column(frame_index, values)
    return frame


def _decode_dictionary_column(
    indices: pl.Series, field: FlatTable, schema: Message, batches: Sequence[Message]
) -> pl.Series:
    """Return the dictionary values at `indices` for `field`, given the stream's `schema` and `batches`.

    Raise a 400 if an index is outside its dictionary.
    """
    metadata = bytearray(schema.root.buffer)
    _remove_dictionary_encoding(metadata, field)
    fields_offset, _ = schema.header.find_vector(arrow_format.SCHEMA_FIELDS)
    struct.pack_into("<I", metadata, fields_offset - 4, 1)  # the length of the vector
    _redirect_offset(metadata, fields_offset, field)
    messages: list[tuple[Buffer, Buffer]] = [(metadata, b"")]
    # All versions of the dictionary are concatenated. Each record batch uses the range of the current one.
    dictionary_id, start_index, end_index, batch_ranges = _read_dictionary_id(field), 0, 0, []
    for batch in batches:
        if batch.dictionary_id is None:
            batch_ranges.append(
                (start_index, end_index, batch.header.read_integer(arrow_format.BATCH_LENGTH, "<q"))
            )
        elif batch.dictionary_id == dictionary_id:
            value_batch = batch.header.read_table(arrow_format.DICTIONARY_DATA)
            if not batch.header.read_integer(arrow_format.DICTIONARY_IS_DELTA, "<B"):
                start_index = end_index
            end_index += value_batch.read_integer(arrow_format.BATCH_LENGTH, "<q")
            metadata = bytearray(batch.root.buffer)
            metadata[batch.root.require_field(arrow_format.MESSAGE_HEADER_TYPE)] = (
                arrow_format.RECORD_BATCH_TYPE
            )
            _redirect_offset(metadata, batch.root.require_field(arrow_format.MESSAGE_HEADER), value_batch)
            messages.append((metadata, batch.body))
    start_indices, end_indices, row_counts = np.array(batch_ranges, np.int64).reshape(-1, 3).T
    value_indices = indices.cast(pl.UInt32).cast(pl.Int64) + pl.Series(start_indices.repeat(row_counts))
    if (value_indices >= pl.Series(end_indices.repeat(row_counts))).any():
        raise arrow_format.build_malformed_error(
            f"{indices.name[:100]!r} has an index outside its dictionary"
        )
    return pl.read_ipc_stream(_join_messages(messages)).to_series().gather(value_indices)


def _read_dictionary_id(field: FlatTable) -> int:
    """Return the id of the dictionary of the dictionary-encoded `field`."""
    return field.read_table(arrow_format.FIELD_DICTIONARY).read_integer(arrow_format.ENCODING_ID, "<q")


def _redirect_offset(metadata: bytearray, offset: int, target: FlatTable) -> None:
    """Make the relative offset that is stored at `offset` in `metadata` refer to the table `target`."""
    struct.pack_into("<I", metadata, offset, target.offset - offset)


def _remove_dictionary_encoding(metadata: bytearray, field: FlatTable) -> None:
    """Remove the dictionary encoding of `field` in `metadata`, by appending a vtable that lacks it.

    The original vtable may be shared with other fields.
    """
    vtable = bytearray(field.read_vtable())
    struct.pack_into("<H", vtable, 4 + 2 * arrow_format.FIELD_DICTIONARY, 0)
    struct.pack_into("<i", metadata, field.offset, field.offset - len(metadata))
    metadata += vtable + bytes(-len(vtable) % 8)


def _join_messages(messages: Sequence[tuple[Buffer, Buffer]]) -> bytes:
    """Serialize `messages`, which are (metadata, body) pairs, as an Arrow IPC stream with an end marker."""
    chunks: list[Buffer] = []
    for metadata, message_body in [*messages, (b"", b"")]:  # an empty message is the end marker
        chunks += [
            arrow_format.CONTINUATION_MARKER,
            len(metadata).to_bytes(4, "little"),
            metadata,
            message_body,
        ]
    return b"".join(chunks)
