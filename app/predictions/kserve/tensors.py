"""Tensor decoding and encoding. Allocations depend on the bytes received, never on a declared shape."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from pydantic_core import from_json

from app.core.errors import ServiceError
from app.core.problem_details import create_validation_error
from app.predictions.kserve.schemas import Datatype, InferenceRequest, InputTensor

HEADER_LENGTH = "Inference-Header-Content-Length"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("u1"),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_MAX_UNCHECKED_JSON_BYTES = 1 << 19
_REQUIRED_KEYS = {
    b"inputs": "inputs",
    b"name": "inputs[0].name",
    b"datatype": "inputs[0].datatype",
    b"shape": "inputs[0].shape",
}
_LENGTH_PREFIX = struct.Struct("<I")


def parse_request(body: bytes, json_length: int | None) -> tuple[InferenceRequest, list[memoryview | None]]:
    """Split `body` at `json_length` into the parsed request and each input's binary data (None if JSON).

    Raise 422 for invalid JSON or fields, and 400 if the tensors' declared sizes don't match `body`.
    """
    byte_offset = len(body) if json_length is None else json_length
    if byte_offset > len(body):
        raise build_malformed_error(
            f"{HEADER_LENGTH} is {byte_offset:,}, but the body has {len(body):,} bytes."
        )
    # Parsing takes most of a second for 10 MB, and a body meant for another route lacks a required key.
    if byte_offset > _MAX_UNCHECKED_JSON_BYTES:
        for key, path in _REQUIRED_KEYS.items():
            if body.find(b'"%b"' % key, 0, byte_offset) < 0:
                raise ServiceError(422, "invalid_request", f"{path}: this field is required.")
    try:
        # Unlike orjson, pydantic's parser accepts the NaN literal that clients send for a missing number.
        # `model_validate_json` would copy the document into each error, which takes a second for 10 MB.
        request = InferenceRequest.model_validate(from_json(body[:byte_offset]))
    except ValidationError as error:
        raise create_validation_error(error.errors(include_input=False)) from None
    except ValueError as error:
        raise ServiceError(422, "invalid_request", f"body: Invalid JSON: {error}.") from None
    buffers: list[memoryview | None] = []
    for tensor in request.inputs:
        size_bytes = tensor.parameters.binary_data_size if tensor.parameters else None
        if (size_bytes is None) == (tensor.data is None):
            raise _build_tensor_error(tensor, "needs either `data` or `binary_data_size`")
        buffers.append(
            None if size_bytes is None else memoryview(body)[byte_offset : byte_offset + size_bytes]
        )
        byte_offset += size_bytes or 0
    if byte_offset != len(body):
        raise build_malformed_error(
            f"The JSON and the tensors add up to {byte_offset:,} bytes, but the body has {len(body):,}."
        )
    return request, buffers


def count_rows(tensors: Sequence[InputTensor]) -> int:
    """Return the row count N of `tensors`. Raise 400 unless names are unique and shapes are [N] or [N, 1]."""
    row_count, names = tensors[0].shape[0], set()
    for tensor in tensors:
        if tensor.shape not in ([row_count], [row_count, 1]):
            raise _build_tensor_error(
                tensor,
                f"has the shape {tensor.shape}, not [{row_count}] or [{row_count}, 1]. "
                "Send one input per column",
            )
        if tensor.name in names:
            raise _build_tensor_error(tensor, "is given twice")
        names.add(tensor.name)
    return row_count


def decode_tensor(tensor: InputTensor, buffer: memoryview | None) -> list[Any]:
    """Return `tensor`'s cells as Python values, from the binary `buffer` or, if it is None, from `data`.

    Raise 400 if the data doesn't match the tensor's shape and datatype.
    """
    row_count = tensor.shape[0]
    if buffer is None:
        return _flatten_tensor_data(tensor)
    if tensor.datatype == "BYTES":
        return _decode_strings(tensor, buffer)
    dtype = DTYPES[tensor.datatype]
    if len(buffer) != row_count * dtype.itemsize:
        raise _build_tensor_error(
            tensor, f"has {len(buffer):,} bytes, but its shape and type need {row_count * dtype.itemsize:,}"
        )
    values = np.frombuffer(buffer, dtype)
    cells: list[Any] = (values != 0 if tensor.datatype == "BOOL" else values).tolist()
    return cells


def widen_to_shortest_decimals(cells: list[Any], datatype: Datatype) -> list[Any]:
    """Return `cells` with each float as its shortest round-trip decimal, if `datatype` is FP16 or FP32.

    Without this, the category level 1.1, sent as FP32, would be decoded as 1.100000023841858 and match no
    level.
    """
    if datatype not in ("FP16", "FP32"):
        return cells
    narrow_type = DTYPES[datatype].type
    with np.errstate(over="ignore"):
        non_integers = {cell for cell in cells if type(cell) is float and cell % 1 > 0}
        decimals = {
            cell: float(str(narrow_type(cell))) for cell in non_integers if float(narrow_type(cell)) == cell
        }
    return [decimals.get(cell, cell) if type(cell) is float else cell for cell in cells]


def encode_tensor(values: NDArray[Any], datatype: Datatype) -> bytes:
    """Encode `values` in the binary format of `datatype`: little-endian, or length-prefixed UTF-8."""
    if datatype != "BYTES":
        return values.astype(DTYPES[datatype]).tobytes()
    texts = values.ravel().tolist()
    bytes_by_text = {text: _LENGTH_PREFIX.pack(len(text.encode())) + text.encode() for text in set(texts)}
    return b"".join(map(bytes_by_text.__getitem__, texts))


def _flatten_tensor_data(tensor: InputTensor) -> list[Any]:
    """Return `tensor.data` as a flat list. Raise 400 if its length doesn't match the shape."""
    cells = tensor.data or []
    if len(cells) != tensor.shape[0]:
        raise _build_tensor_error(tensor, f"has {len(cells):,} values, but the shape {tensor.shape}")
    if len(tensor.shape) == 2 and cells and type(cells[0]) is list:
        return [cell[0] if type(cell) is list and len(cell) == 1 else cell for cell in cells]
    return cells


def _decode_strings(tensor: InputTensor, buffer: memoryview) -> list[str]:
    """Decode the BYTES `buffer` of `tensor`, in which each element is a length and UTF-8 text.

    A length is 4 bytes, little-endian. Raise a 400 for truncated data, invalid UTF-8 or trailing bytes.
    """
    texts, end_offset = [], 0
    for row_index in range(tensor.shape[0]):
        start_offset = end_offset + _LENGTH_PREFIX.size
        if start_offset > len(buffer) or (
            end_offset := start_offset + _LENGTH_PREFIX.unpack_from(buffer, end_offset)[0]
        ) > len(buffer):
            raise _build_tensor_error(tensor, f"is truncated in row {row_index:,}")
        try:
            texts.append(str(buffer[start_offset:end_offset], "utf-8"))
        except UnicodeDecodeError:
            raise _build_tensor_error(tensor, f"is not UTF-8 in row {row_index:,}") from None
    if end_offset != len(buffer):
        raise _build_tensor_error(tensor, f"has trailing bytes after its {len(texts):,} rows")
    return texts


def build_malformed_error(detail: str) -> ServiceError:
    """Return a 400 `malformed_tensor` error with `detail`."""
    return ServiceError(400, "malformed_tensor", detail)


def _build_tensor_error(tensor: InputTensor, problem: str) -> ServiceError:
    """Return a 400 error that names `tensor` and states its `problem`."""
    return build_malformed_error(f"The input {tensor.name[:100]!r} {problem}.")
