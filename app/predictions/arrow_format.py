"""The messages of an Arrow IPC stream, and bounds-checked access to their FlatBuffers metadata."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from app.core.errors import ServiceError
from engine.core.arrays import Integers

CONTINUATION_MARKER = b"\xff\xff\xff\xff"
# The union tags and field indices of Message.fbs and Schema.fbs in the Arrow specification.
SCHEMA_TYPE, DICTIONARY_BATCH_TYPE, RECORD_BATCH_TYPE, INT_TYPE = 1, 2, 3, 2
MESSAGE_HEADER_TYPE, MESSAGE_HEADER, MESSAGE_BODY_LENGTH = 1, 2, 3
SCHEMA_FIELDS = 1
FIELD_NAME, FIELD_TYPE_ID, FIELD_TYPE, FIELD_DICTIONARY, FIELD_CHILDREN = 0, 2, 3, 4, 5
ENCODING_ID, ENCODING_INDEX_TYPE = 0, 1
DICTIONARY_ID, DICTIONARY_DATA, DICTIONARY_IS_DELTA = 0, 1, 2
BATCH_LENGTH, BATCH_NODES, BATCH_BUFFERS, BATCH_COMPRESSION = 0, 1, 2, 3


@dataclass(frozen=True)
class FlatTable:
    """The FlatBuffers table at `offset` in `buffer`. A bad offset raises `struct.error` or `ValueError`."""

    buffer: memoryview
    offset: int

    def find_field(self, field_index: int) -> int | None:
        """Return the offset in `buffer` of field `field_index`, or None if it is absent."""
        field_offset = int.from_bytes(self.read_vtable()[4 + 2 * field_index : 6 + 2 * field_index], "little")
        return self.offset + field_offset if field_offset else None

    def require_field(self, field_index: int) -> int:
        """Return the offset in `buffer` of field `field_index`. Raise `ValueError` if it is absent."""
        if (offset := self.find_field(field_index)) is None:
            raise ValueError(f"the required field {field_index} is absent")
        return offset

    def read_vtable(self) -> memoryview:
        """Return the bytes of the vtable: its size, the table's size and each field's offset, as uint16."""
        vtable_offset = self.offset - self._unpack_integer("<i", self.offset)
        return self.buffer[vtable_offset : vtable_offset + self._unpack_integer("<H", vtable_offset)]

    def read_integer(self, field_index: int, struct_format: str) -> int:
        """Return field `field_index`, an integer in `struct_format`. It is 0 if absent."""
        offset = self.find_field(field_index)
        return 0 if offset is None else self._unpack_integer(struct_format, offset)

    def read_table(self, field_index: int) -> FlatTable:
        """Return field `field_index`, a required table."""
        return FlatTable(self.buffer, self._follow_offset(self.require_field(field_index)))

    def iter_tables(self, field_index: int) -> Iterator[FlatTable]:
        """Yield the elements of field `field_index`, a vector of tables."""
        start_offset, element_count = self.find_vector(field_index)
        for offset in range(start_offset, start_offset + 4 * element_count, 4):
            yield FlatTable(self.buffer, self._follow_offset(offset))

    def read_string(self, field_index: int) -> memoryview:
        """Return the bytes of field `field_index`, a string."""
        start_offset, byte_count = self.find_vector(field_index)
        return self.buffer[start_offset : start_offset + byte_count]

    def read_int64_pairs(self, field_index: int) -> Integers:
        """Return field `field_index`, a vector of structs of two int64 values, with shape (n, 2)."""
        start_offset, element_count = self.find_vector(field_index)
        return np.frombuffer(self.buffer, "<i8", 2 * element_count, start_offset).reshape(-1, 2)

    def find_vector(self, field_index: int) -> tuple[int, int]:
        """Return the offset of the elements of vector field `field_index`, and its length (0 if absent)."""
        if (offset := self.find_field(field_index)) is None:
            return 0, 0
        vector_offset = self._follow_offset(offset)
        return vector_offset + 4, self._unpack_integer("<I", vector_offset)

    def _follow_offset(self, offset: int) -> int:
        """Return the target of the relative offset that is stored at `offset`."""
        return offset + self._unpack_integer("<I", offset)

    def _unpack_integer(self, struct_format: str, offset: int) -> int:
        """Return the integer in `struct_format` at `offset`."""
        if offset < 0:
            raise ValueError("an offset is negative")
        return int(struct.unpack_from(struct_format, self.buffer, offset)[0])


@dataclass(frozen=True)
class Message:
    """One message of a stream: the `root` table of its metadata, and its `body` of buffers."""

    root: FlatTable
    body: memoryview

    @property
    def header_type(self) -> int:
        """The union tag of `header`."""
        return self.root.read_integer(MESSAGE_HEADER_TYPE, "<B")

    @property
    def header(self) -> FlatTable:
        """The schema, dictionary batch or record batch."""
        return self.root.read_table(MESSAGE_HEADER)

    @property
    def dictionary_id(self) -> int | None:
        """The id of a dictionary batch. None for any other message."""
        is_dictionary = self.header_type == DICTIONARY_BATCH_TYPE
        return self.header.read_integer(DICTIONARY_ID, "<q") if is_dictionary else None


def build_malformed_error(cause: str) -> ServiceError:
    """Return the 400 error for a body that is not a readable Arrow stream because of `cause`."""
    detail = (
        f"The body can't be read as an Arrow IPC stream: {cause}. "
        "Write it with pyarrow's `ipc.new_stream` or polars' `write_ipc_stream`."
    )
    return ServiceError(400, "malformed_arrow", detail)


def iter_messages(stream: memoryview) -> Iterator[Message]:
    """Yield each message in the Arrow IPC `stream`, whose end marker is optional.

    Raise a 400 if a message is truncated or lacks its continuation marker, or if bytes follow the end marker.
    """
    while stream:
        prefix, stream = _split_bytes(stream, 8)
        if prefix[:4] != CONTINUATION_MARKER:
            raise build_malformed_error("a message doesn't begin with the marker 0xFFFFFFFF")
        metadata, stream = _split_bytes(stream, int.from_bytes(prefix[4:], "little"))
        if not metadata:
            if stream:
                raise build_malformed_error(f"{len(stream):,} bytes follow its end marker")
            return
        root = FlatTable(metadata, int.from_bytes(metadata[:4], "little"))
        message_body, stream = _split_bytes(stream, root.read_integer(MESSAGE_BODY_LENGTH, "<Q"))
        yield Message(root, message_body)


def _split_bytes(stream: memoryview, byte_count: int) -> tuple[memoryview, memoryview]:
    """Split `stream` after `byte_count` bytes. Raise a 400 if it is shorter."""
    if byte_count > len(stream):
        raise build_malformed_error(f"it is truncated by at least {byte_count - len(stream):,} bytes")
    return stream[:byte_count], stream[byte_count:]
