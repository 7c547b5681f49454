"""Numba kernels for the `SparseTerms` of a design matrix, in compressed sparse row form.

A product with several vectors interleaves them, one in each SIMD lane, so that a nonzero entry costs one
memory access and one instruction for all of them.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from engine.core.arrays import Floats
from engine.core.jit import compile_kernel, compile_no_refcount_kernel

_CACHE_LINE_BYTES = 64
_MAX_SCALE_EXPONENT = 1_000  # so that a scale and its reciprocal are finite

Indices = NDArray[np.intp]
TermIndices = NDArray[np.uint16]
LaneArray = NDArray[np.floating[Any]]
# One float32 or float64 zero per lane. A tuple's length is part of its Numba type, so it is a constant.
ZeroLanes = tuple[np.floating[Any], ...]


def _lower_add_lanes(
    _context: Any,
    zero_lanes: Any,
    destination: Any,
    destination_row: Any,
    source: Any,
    source_rows: Any,
    factors: Any,
) -> Any:
    """Define the intrinsic that adds Σ `factors`[k]·`source`[`source_rows`[k]] to a row of `destination`.

    A row of either array has the type and length of `zero_lanes`. Numba doesn't vectorise so short a loop.
    """

    def generate_code(target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        """Emit LLVM IR with `builder` that adds a weighted sum of source rows to one destination row."""
        lane_count, int32_type = zero_lanes.count, ir.IntType(32)
        vector_type = ir.VectorType(target.get_value_type(zero_lanes.dtype), lane_count)
        broadcast_mask = ir.Constant(ir.VectorType(int32_type, lane_count), [0] * lane_count)

        def get_row_pointer(array: Any, row_index: Any, index_type: Any) -> Any:
            """Return a vector pointer to the row of `array` at `row_index`, of Numba type `index_type`."""
            base_pointer = builder.bitcast(
                target.make_array(source)(target, builder, array).data, vector_type.as_pointer()
            )
            return builder.gep(
                base_pointer,
                [target.cast(builder, row_index, index_type, types.intp)],
                source_etype=vector_type,
            )

        lane_sums = ir.Constant(vector_type, [0.0] * lane_count)
        for row_index, factor in zip(
            *(cgutils.unpack_tuple(builder, argument) for argument in arguments[4:]), strict=True
        ):
            first_lane = builder.insert_element(ir.Constant(vector_type, None), factor, int32_type(0))
            product = builder.fmul(
                builder.load(
                    get_row_pointer(arguments[3], row_index, source_rows.dtype), align=4, typ=vector_type
                ),
                builder.shuffle_vector(first_lane, first_lane, broadcast_mask),
                flags=["fast"],
            )
            lane_sums = builder.fadd(lane_sums, product, flags=["fast"])
        pointer = get_row_pointer(arguments[1], arguments[2], destination_row)
        lane_sums = builder.fadd(lane_sums, builder.load(pointer, align=4, typ=vector_type), flags=["fast"])
        builder.store(lane_sums, pointer, align=4)
        return target.get_dummy_value()

    return types.void(zero_lanes, destination, destination_row, source, source_rows, factors), generate_code


_add_lanes = cast(Callable[..., None], intrinsic(_lower_add_lanes))


def allocate_lanes(row_count: int, zero_lanes: ZeroLanes) -> LaneArray:
    """Return a zeroed array of shape (`row_count`, SIMD lanes), aligned to a cache line.

    The tuple `zero_lanes` determines the dtype and the number of lanes.
    """
    value_count, dtype = row_count * len(zero_lanes), zero_lanes[0].dtype
    buffer = np.zeros(value_count + _CACHE_LINE_BYTES, dtype)
    start_index = -buffer.ctypes.data % _CACHE_LINE_BYTES // dtype.itemsize
    return buffer[start_index : start_index + value_count].reshape(row_count, len(zero_lanes))


@compile_kernel
def pack_lanes(vectors: Floats, first_column: int, lanes: LaneArray) -> Floats:
    """Copy each row of `vectors`, from `first_column`, to a column of `lanes`, and return the scales.

    Each vector is divided by its scale, a power of two near its L1 norm. That adds no rounding error, and
    prevents any sum from overflowing float32.
    """
    scales, reciprocals = np.empty(len(vectors)), np.empty(len(vectors))
    for m in range(len(vectors)):
        norm = 0.0
        for j in range(len(lanes)):
            norm += abs(vectors[m, np.uintp(first_column + j)])
        exponent = min(max(math.frexp(norm)[1], -_MAX_SCALE_EXPONENT), _MAX_SCALE_EXPONENT)
        scales[m], reciprocals[m] = math.ldexp(1.0, exponent), math.ldexp(1.0, -exponent)
    for j in range(len(lanes)):
        for m in range(len(vectors)):
            lanes[j, m] = vectors[m, np.uintp(first_column + j)] * reciprocals[m]
    return scales


@compile_kernel
def add_unpacked_lanes(vectors: Floats, first_column: int, lanes: LaneArray, scales: Floats) -> None:
    """Add each column of `lanes`, times its entry in `scales`, to a row of `vectors` from `first_column`."""
    for j in range(len(lanes)):
        for m in range(len(vectors)):
            vectors[m, np.uintp(first_column + j)] += lanes[j, m] * scales[m]


@compile_no_refcount_kernel
def add_lane_product(
    row_starts: Indices,
    term_indices: TermIndices,
    values: LaneArray,
    row_indices: Indices,
    zero_lanes: ZeroLanes,
    term_lanes: LaneArray,
    row_lanes: LaneArray,
    should_update_rows: bool,
) -> None:
    """Add X·`term_lanes` to `row_lanes` if `should_update_rows`, or else Xᵀ·`row_lanes` to `term_lanes`.

    Their shapes are (terms, lanes) and (len(`row_indices`), lanes), with the type of `values`.
    X is the CSR matrix (`row_starts`, `term_indices`, `values`) at `row_indices`.
    """
    for i in range(len(row_indices)):
        start_index, stop_index = row_starts[row_indices[i]], row_starts[row_indices[i] + 1]
        terms, entries = term_indices[start_index:stop_index], values[start_index:stop_index]
        if should_update_rows:
            unrolled_count = len(terms) // 4 * 4
            for block_index in range(len(terms) // 4):
                k = 4 * block_index
                factors = (entries[k], entries[k + 1], entries[k + 2], entries[k + 3])
                _add_lanes(
                    zero_lanes,
                    row_lanes,
                    i,
                    term_lanes,
                    (terms[k], terms[k + 1], terms[k + 2], terms[k + 3]),
                    factors,
                )
            for k in range(unrolled_count, len(terms)):
                _add_lanes(zero_lanes, row_lanes, i, term_lanes, (terms[k],), (entries[k],))
        else:
            for k in range(len(terms)):
                _add_lanes(zero_lanes, term_lanes, terms[k], row_lanes, (i,), (entries[k],))


@compile_kernel
def add_weighted_sums(
    row_starts: Indices,
    term_indices: TermIndices,
    values: Floats,
    row_indices: Indices,
    weights: Floats,
    sums: Floats,
    sums_of_squares: Floats,
) -> None:
    """Add each term's Σw·x to `sums` and its Σw·x² to `sums_of_squares`, over `row_indices`.

    `row_starts`, `term_indices` and `values` are the CSR matrix. `weights` has one value per selected row.
    """
    for i in range(len(row_indices)):
        start_index, stop_index = row_starts[row_indices[i]], row_starts[row_indices[i] + 1]
        terms, entries, weight = (
            term_indices[start_index:stop_index],
            values[start_index:stop_index],
            weights[i],
        )
        for k in range(len(terms)):
            term_index, weighted_entry = terms[k], weight * entries[k]
            sums[term_index] += weighted_entry
            sums_of_squares[term_index] += weighted_entry * entries[k]
