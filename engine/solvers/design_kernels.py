"""Numba kernels for `design_operator.DesignOperator`.

Columns are passed as addresses, because a list of arrays would be recompiled at every process start.
Products with several vectors copy a centred tile of rows that fits the per-core cache, and multiply that.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats
from engine.core.jit import (
    call_address,
    compile_kernel,
    compile_no_refcount_kernel,
    compile_ordered_kernel,
    view_codes,
    view_floats,
)

TILE_ROWS = 384
_TILE_STRIDE = TILE_ROWS + 8  # an odd number of cache lines, to avoid conflict misses between terms
_CHUNK_ROWS = 2048  # for one vector: long sequential column reads, while the vector stays in the L1 cache
_FUSED_CHUNK_ROWS = 512  # every term of a chunk stays in the per-core cache between two products
_LONG_CHUNK_ROWS = 8192  # for kernels that are limited by memory bandwidth

Indices = NDArray[np.intp]


class DesignLayout(NamedTuple):
    """The memory addresses and centres of a design matrix, in a form that Numba accepts."""

    row_count: int
    dense_addresses: Indices
    centres: Floats
    coded_groups: Indices  # one row per group: codes address, values address or 0, first column index


class RowLoss(NamedTuple):
    """A weighted sum of per-row losses, in a form that Numba accepts."""

    gradient_address: int  # of a callback from `row_gradient.compile_gradient`
    parameter: float  # the family's
    target: Floats
    weights: Floats


@compile_kernel
def _allocate_tile(term_count: int) -> Floats:
    """Allocate a tile: a zeroed buffer for `term_count` terms of a chunk of rows.

    It is padded so that matrix products can run in full 4 × 3 blocks.
    """
    return np.zeros((term_count + 6, _TILE_STRIDE))


@compile_ordered_kernel
def fill_dense_tile(layout: DesignLayout, row_indices: Indices, tile: Floats) -> None:
    """Copy the centred dense columns of `layout` at the ascending `row_indices` into the buffer `tile`.

    `tile` has shape (1 + dense terms, rows) or larger. Its row 0 is filled with ones, for the intercept.
    """
    row_count = len(row_indices)
    first_row = row_indices[0]
    is_contiguous = row_indices[row_count - 1] - first_row == row_count - 1
    for i in range(row_count):
        tile[0, i] = 1.0
    for j in range(len(layout.dense_addresses)):
        centre, destination = layout.centres[j], tile[1 + j]
        if is_contiguous:
            chunk = view_floats(layout.dense_addresses[j] + 8 * first_row, row_count)
            for i in range(row_count):
                destination[i] = chunk[i] - centre
        else:
            term = view_floats(layout.dense_addresses[j], layout.row_count)
            for i in range(row_count):
                destination[i] = term[np.uintp(row_indices[i])] - centre


@compile_no_refcount_kernel
def _get_coded_entry(
    codes: NDArray[np.int32], values: Floats, has_values: bool, row_index: int
) -> tuple[np.uint32, float]:
    """Return the offset of the nonzero column of `row_index` within a coded group, and the value there.

    The value is from `values` if `has_values`, and otherwise 1. It is 0 if the row's entry in `codes` is
    negative.
    """
    code = codes[np.uintp(row_index)]
    entry = values[np.uintp(row_index)] if has_values else 1.0
    return np.uint32(max(code, 0)), entry if code >= 0 else 0.0


@compile_kernel
def fill_coded_tile(
    layout: DesignLayout, row_indices: Indices, column_indices: NDArray[np.uint32], entries: Floats
) -> None:
    """Store the index of each coded group's nonzero column in `column_indices`, and its value in `entries`.

    A coded group is a one-hot encoded category of `layout`. Both outputs have shape (groups, rows), for the
    rows `row_indices`. The entry is 0 for a row that has no term in the group.
    """
    for g in range(len(layout.coded_groups)):
        codes = view_codes(layout.coded_groups[g, 0], layout.row_count)
        values = view_floats(layout.coded_groups[g, 1], layout.row_count)
        has_values, first_column = layout.coded_groups[g, 1] != 0, layout.coded_groups[g, 2]
        for i in range(len(row_indices)):
            column_offset, entries[g, i] = _get_coded_entry(codes, values, has_values, row_indices[i])
            column_indices[g, i] = first_column + column_offset


@compile_kernel
def add_products(
    left_matrix: Floats,
    left_count: int,
    right_matrix: Floats,
    right_count: int,
    row_length: int,
    lower_only: np.bool_,
    out: Floats,
) -> None:
    """Add `left_matrix`·`right_matrix`ᵀ to `out`; with `lower_only`, only its lower triangle's blocks.

    Each 4 × 3 block uses twelve accumulators, which fill the SIMD registers.
    Only the first `left_count` rows of `left_matrix` and `right_count` rows of `right_matrix` are needed,
    each with `row_length` values. The arrays must be padded to full blocks.
    """
    for i in range(0, left_count, 4):
        a0, a1, a2, a3 = left_matrix[i], left_matrix[i + 1], left_matrix[i + 2], left_matrix[i + 3]
        for j in range(0, min(i + 4, right_count) if lower_only else right_count, 3):
            b0, b1, b2 = right_matrix[j], right_matrix[j + 1], right_matrix[j + 2]
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = s30 = s31 = s32 = 0.0
            for k in range(row_length):
                x, y, z = b0[k], b1[k], b2[k]
                s00, s01, s02 = s00 + a0[k] * x, s01 + a0[k] * y, s02 + a0[k] * z
                s10, s11, s12 = s10 + a1[k] * x, s11 + a1[k] * y, s12 + a1[k] * z
                s20, s21, s22 = s20 + a2[k] * x, s21 + a2[k] * y, s22 + a2[k] * z
                s30, s31, s32 = s30 + a3[k] * x, s31 + a3[k] * y, s32 + a3[k] * z
            sums = (s00, s01, s02, s10, s11, s12, s20, s21, s22, s30, s31, s32)
            for a in range(4):
                for b in range(3):
                    out[i + a, j + b] += sums[3 * a + b]


@compile_kernel
def _scale_tile(tile: Floats, term_count: int, factors: Floats) -> None:
    """Multiply the first `term_count` terms of `tile` by the per-row `factors`, in place."""
    for j in range(term_count):
        for i in range(len(factors)):
            tile[j, i] *= factors[i]


@compile_kernel
def add_gram(layout: DesignLayout, row_indices: Indices, sqrt_weights: Floats, out: Floats) -> None:
    """Add the lower triangle of XᵀWX to `out`, for the rows `row_indices` of the design X in `layout`.

    `sqrt_weights` has the square root of each selected row's weight, or is empty for unit weights.
    """
    dense_count, group_count = 1 + len(layout.dense_addresses), len(layout.coded_groups)
    tile, dense_gram = _allocate_tile(dense_count), np.zeros((dense_count + 6, dense_count + 6))
    column_indices, entries = (
        np.empty((group_count, _TILE_STRIDE), np.uint32),
        np.empty((group_count, _TILE_STRIDE)),
    )
    for start_index in range(0, len(row_indices), TILE_ROWS):
        chunk_indices = row_indices[start_index : start_index + TILE_ROWS]
        fill_dense_tile(layout, chunk_indices, tile)
        fill_coded_tile(layout, chunk_indices, column_indices, entries)
        if len(sqrt_weights):
            _scale_tile(tile, dense_count, sqrt_weights[start_index : start_index + TILE_ROWS])
            _scale_tile(entries, group_count, sqrt_weights[start_index : start_index + TILE_ROWS])
        add_products(tile, dense_count, tile, dense_count, len(chunk_indices), np.bool_(True), dense_gram)
        for g in range(group_count):
            for i in range(len(chunk_indices)):
                entry, destination = entries[g, i], out[column_indices[g, i]]
                for j in range(dense_count):
                    destination[j] += entry * tile[j, i]
                for h in range(g + 1):
                    destination[column_indices[h, i]] += entry * entries[h, i]
    for i in range(dense_count):
        for j in range(i + 1):
            out[i, j] += dense_gram[i, j]


@compile_kernel
def mirror_lower_triangle(matrix: Floats) -> None:
    """Copy the lower triangle of `matrix` to its upper triangle, in cache-sized bands."""
    for band_start in range(0, len(matrix), 16):
        for j in range(min(band_start + 16, len(matrix))):
            for i in range(max(band_start, j + 1), min(band_start + 16, len(matrix))):
                matrix[j, i] = matrix[i, j]


@compile_ordered_kernel
def _subtract_centre(value: float, centre: float) -> float:
    """Return `value` − `centre`. It is a separate kernel so that fast-math callers can't reassociate it."""
    return value - centre


@compile_kernel
def _get_four_term_slices(layout: DesignLayout, first_term: int, first_row: int, row_count: int) -> Any:
    """Return views of four consecutive dense terms of `layout`, and the centres of those terms.

    The terms start at index `first_term` and are clamped to the last term. Each view has `row_count` rows,
    starting at `first_row`.
    """
    last_index = len(layout.dense_addresses) - 1
    a, b, c, d = (
        min(first_term, last_index),
        min(first_term + 1, last_index),
        min(first_term + 2, last_index),
        min(first_term + 3, last_index),
    )
    addresses, centres, byte_offset = layout.dense_addresses, layout.centres, 8 * first_row
    slices = (
        view_floats(addresses[a] + byte_offset, row_count),
        view_floats(addresses[b] + byte_offset, row_count),
        view_floats(addresses[c] + byte_offset, row_count),
        view_floats(addresses[d] + byte_offset, row_count),
    )
    return slices, (centres[a], centres[b], centres[c], centres[d])


@compile_kernel
def _add_contiguous_sums(
    layout: DesignLayout, first_row: int, weights: Floats, sums: Floats, sums_of_squares: Floats
) -> None:
    """Add each centred dense term's weighted sum to `sums`, and sum of squares to `sums_of_squares`.

    The rows are consecutive from `first_row`, with one of `weights` each. Four terms are read together,
    because several memory streams have a higher bandwidth than one.
    """
    for j in range(0, len(layout.dense_addresses), 4):
        (a, b, c, d), (ca, cb, cc, cd) = _get_four_term_slices(layout, j, first_row, len(weights))
        sa = sb = sc = sd = qa = qb = qc = qd = 0.0
        for i in range(len(weights)):
            w, x, y, z = (
                _subtract_centre(a[i], ca),
                _subtract_centre(b[i], cb),
                _subtract_centre(c[i], cc),
                _subtract_centre(d[i], cd),
            )
            pw, px, py, pz = weights[i] * w, weights[i] * x, weights[i] * y, weights[i] * z
            sa, sb, sc, sd = sa + pw, sb + px, sc + py, sd + pz
            qa, qb, qc, qd = qa + pw * w, qb + px * x, qc + py * y, qd + pz * z
        for k in range(min(4, len(layout.dense_addresses) - j)):
            sums[1 + j + k] += (sa, sb, sc, sd)[k]
            sums_of_squares[1 + j + k] += (qa, qb, qc, qd)[k]


@compile_kernel
def add_weighted_sums(
    layout: DesignLayout, row_indices: Indices, weights: Floats, sums: Floats, sums_of_squares: Floats
) -> None:
    """Add each column's weighted sum to `sums`, and its weighted sum of squares to `sums_of_squares`.

    The sums are over the rows `row_indices` of `layout`, with one of `weights` per row.
    """
    group_count = len(layout.coded_groups)
    column_indices, entries = (
        np.empty((group_count, _CHUNK_ROWS), np.uint32),
        np.empty((group_count, _CHUNK_ROWS)),
    )
    for start_index in range(0, len(row_indices), _CHUNK_ROWS):
        chunk_indices, chunk_weights = (
            row_indices[start_index : start_index + _CHUNK_ROWS],
            weights[start_index : start_index + _CHUNK_ROWS],
        )
        row_count, weight_sum = len(chunk_indices), 0.0
        for i in range(row_count):
            weight_sum += chunk_weights[i]
        sums[0], sums_of_squares[0] = sums[0] + weight_sum, sums_of_squares[0] + weight_sum
        if chunk_indices[row_count - 1] - chunk_indices[0] == row_count - 1:
            _add_contiguous_sums(layout, chunk_indices[0], chunk_weights, sums, sums_of_squares)
        else:
            for j in range(len(layout.dense_addresses)):
                term, centre, term_sum, square_sum = (
                    view_floats(layout.dense_addresses[j], layout.row_count),
                    layout.centres[j],
                    0.0,
                    0.0,
                )
                for i in range(row_count):
                    value = _subtract_centre(term[np.uintp(chunk_indices[i])], centre)
                    term_sum, square_sum = (
                        term_sum + chunk_weights[i] * value,
                        square_sum + chunk_weights[i] * value * value,
                    )
                sums[1 + j], sums_of_squares[1 + j] = (
                    sums[1 + j] + term_sum,
                    sums_of_squares[1 + j] + square_sum,
                )
        fill_coded_tile(layout, chunk_indices, column_indices, entries)
        for g in range(group_count):
            for i in range(row_count):
                sums[column_indices[g, i]] += chunk_weights[i] * entries[g, i]
                sums_of_squares[column_indices[g, i]] += chunk_weights[i] * entries[g, i] * entries[g, i]


@compile_kernel
def add_contiguous_scores(layout: DesignLayout, first_row: int, theta: Floats, out: Floats) -> None:
    """Add the dense terms' contribution to Xθ to `out`, for contiguous rows from `first_row`.

    The columns are read without a copy. `theta` must be padded with zeros. X is the design matrix in
    `layout`.
    """
    for start_index in range(0, len(out), _LONG_CHUNK_ROWS):
        destination = out[start_index : start_index + _LONG_CHUNK_ROWS]
        for j in range(0, len(layout.dense_addresses), 8):
            (a, b, c, d), (ca, cb, cc, cd) = _get_four_term_slices(
                layout, j, first_row + start_index, len(destination)
            )
            (e, f, g, h), (ce, cf, cg, ch) = _get_four_term_slices(
                layout, j + 4, first_row + start_index, len(destination)
            )
            ta, tb, tc, td = theta[j + 1], theta[j + 2], theta[j + 3], theta[j + 4]
            te, tf, tg, th = theta[j + 5], theta[j + 6], theta[j + 7], theta[j + 8]
            for i in range(len(destination)):
                score = destination[i] + ta * _subtract_centre(a[i], ca) + tb * _subtract_centre(b[i], cb)
                score += (
                    tc * _subtract_centre(c[i], cc)
                    + td * _subtract_centre(d[i], cd)
                    + te * _subtract_centre(e[i], ce)
                )
                destination[i] = (
                    score
                    + tf * _subtract_centre(f[i], cf)
                    + tg * _subtract_centre(g[i], cg)
                    + th * _subtract_centre(h[i], ch)
                )


@compile_kernel
def add_contiguous_transposed_product(
    layout: DesignLayout, first_row: int, residuals: Floats, out: Floats
) -> None:
    """Add the dense columns' entries of Xᵀ·`residuals` to `out`, for contiguous rows from `first_row`.

    X is the design matrix in `layout`, whose columns are read without a copy. `out` must be padded.
    """
    for start_index in range(0, len(residuals), _CHUNK_ROWS):
        chunk = residuals[start_index : start_index + _CHUNK_ROWS]
        residual_sum = 0.0
        for i in range(len(chunk)):
            residual_sum += chunk[i]
        out[0] += residual_sum
        for j in range(0, len(layout.dense_addresses), 4):
            (a, b, c, d), (ca, cb, cc, cd) = _get_four_term_slices(
                layout, j, first_row + start_index, len(chunk)
            )
            sa = sb = sc = sd = 0.0
            for i in range(len(chunk)):
                sa, sb = (
                    sa + chunk[i] * _subtract_centre(a[i], ca),
                    sb + chunk[i] * _subtract_centre(b[i], cb),
                )
                sc, sd = (
                    sc + chunk[i] * _subtract_centre(c[i], cc),
                    sd + chunk[i] * _subtract_centre(d[i], cd),
                )
            for k, product in enumerate((sa, sb, sc, sd)):
                out[1 + j + k] += product


@compile_kernel
def add_scores_and_gradient(
    layout: DesignLayout,
    theta: Floats,
    row_loss: RowLoss,
    scores: Floats,
    residuals: Floats,
    gradient: Floats,
) -> None:
    """Add Xθ to `scores`, write the derivatives of `row_loss` to `residuals`, and add Xᵀ·those to `gradient`.

    X is all rows of the dense columns of `layout`, which separate products would read from memory twice.
    `theta` and `gradient` must be padded with zeros.
    """
    for first_row in range(0, len(scores), _FUSED_CHUNK_ROWS):
        end_row = min(first_row + _FUSED_CHUNK_ROWS, len(scores))
        add_contiguous_scores(layout, first_row, theta, scores[first_row:end_row])
        for i in range(first_row, end_row):
            residuals[i] = row_loss.weights[i] * call_address(
                row_loss.gradient_address, row_loss.target[i], scores[i], row_loss.parameter
            )
        add_contiguous_transposed_product(layout, first_row, residuals[first_row:end_row], gradient)


@compile_kernel
def add_tiled_scores(layout: DesignLayout, row_indices: Indices, thetas: Floats, out: Floats) -> None:
    """Add `thetas`·Xᵀ to `out`, shape (vectors, rows), for the dense columns X of `layout`.

    Only the rows `row_indices` are scored. The loop processes 3 vectors × 4 terms at a time, so `thetas` must
    be padded with zeros on both axes.
    """
    dense_count = 1 + len(layout.dense_addresses)
    tile, sums = _allocate_tile(dense_count), _allocate_tile(3)
    x, y, z = sums[0], sums[1], sums[2]
    for start_index in range(0, len(row_indices), TILE_ROWS):
        chunk_indices = row_indices[start_index : start_index + TILE_ROWS]
        fill_dense_tile(layout, chunk_indices, tile)
        for m in range(0, len(out), 3):
            for i in range(len(chunk_indices)):
                x[i] = y[i] = z[i] = 0.0
            p, q, r = thetas[m], thetas[m + 1], thetas[m + 2]
            for j in range(0, dense_count, 4):
                a, b, c, d = tile[j], tile[j + 1], tile[j + 2], tile[j + 3]
                p0, p1, p2, p3 = p[j], p[j + 1], p[j + 2], p[j + 3]
                q0, q1, q2, q3 = q[j], q[j + 1], q[j + 2], q[j + 3]
                r0, r1, r2, r3 = r[j], r[j + 1], r[j + 2], r[j + 3]
                for i in range(len(chunk_indices)):
                    ai, bi, ci, di = a[i], b[i], c[i], d[i]
                    x[i] = x[i] + p0 * ai + p1 * bi + p2 * ci + p3 * di
                    y[i] = y[i] + q0 * ai + q1 * bi + q2 * ci + q3 * di
                    z[i] = z[i] + r0 * ai + r1 * bi + r2 * ci + r3 * di
            for k in range(min(3, len(out) - m)):
                destination = out[m + k, start_index:]
                for i in range(len(chunk_indices)):
                    destination[i] += sums[k, i]


@compile_kernel
def add_tiled_transposed_product(
    layout: DesignLayout, row_indices: Indices, residuals: Floats, out: Floats
) -> None:
    """Add Xᵀ·`residuals`ᵀ to `out`, for the dense columns X of `layout` at `row_indices`.

    `residuals` has shape (vectors, rows). `out` has shape (columns, vectors), padded on both axes.
    """
    dense_count = 1 + len(layout.dense_addresses)
    tile, vectors = _allocate_tile(dense_count), _allocate_tile(len(residuals))
    for start_index in range(0, len(row_indices), TILE_ROWS):
        chunk_indices = row_indices[start_index : start_index + TILE_ROWS]
        fill_dense_tile(layout, chunk_indices, tile)
        for m in range(len(residuals)):
            chunk = residuals[m, start_index:]
            for i in range(len(chunk_indices)):
                vectors[m, i] = chunk[i]
        add_products(tile, dense_count, vectors, len(residuals), len(chunk_indices), np.bool_(False), out)


@compile_kernel
def add_coded_product(
    layout: DesignLayout,
    row_indices: Indices,
    term_values: Floats,
    row_values: Floats,
    should_update_rows: bool,
) -> None:
    """Accumulate the coded terms' contribution to a product with X.

    With `should_update_rows`, add `term_values`·Xᵀ to `row_values`; otherwise add `row_values`·X to
    `term_values`. X is the design in `layout` at `row_indices`. The shapes are (vectors, columns) and
    (vectors, rows).
    """
    group_count = len(layout.coded_groups)
    unrolled_count = len(term_values) // 4 * 4  # each code is loaded once per four vectors
    column_indices, entries = (
        np.empty((group_count, _TILE_STRIDE), np.uint32),
        np.empty((group_count, _TILE_STRIDE)),
    )
    for start_index in range(0, len(row_indices) if unrolled_count else 0, TILE_ROWS):
        chunk_indices = row_indices[start_index : start_index + TILE_ROWS]
        fill_coded_tile(layout, chunk_indices, column_indices, entries)
        for m in range(0, unrolled_count, 4):
            p, q, r, s = term_values[m], term_values[m + 1], term_values[m + 2], term_values[m + 3]
            a, b, c, d = (
                row_values[m, start_index:],
                row_values[m + 1, start_index:],
                row_values[m + 2, start_index:],
                row_values[m + 3, start_index:],
            )
            for i in range(len(chunk_indices)):
                w, x, y, z = a[i], b[i], c[i], d[i]
                if should_update_rows:
                    for g in range(group_count):
                        j, entry = column_indices[g, i], entries[g, i]
                        w, x, y, z = w + p[j] * entry, x + q[j] * entry, y + r[j] * entry, z + s[j] * entry
                    a[i], b[i], c[i], d[i] = w, x, y, z
                else:
                    for g in range(group_count):
                        j, entry = column_indices[g, i], entries[g, i]
                        p[j], q[j] = p[j] + w * entry, q[j] + x * entry
                        r[j], s[j] = r[j] + y * entry, s[j] + z * entry
    for m in range(unrolled_count, len(term_values)):
        term_vector, row_vector = term_values[m], row_values[m]
        for g in range(group_count):
            codes = view_codes(layout.coded_groups[g, 0], layout.row_count)
            values = view_floats(layout.coded_groups[g, 1], layout.row_count)
            has_values, group_vector = (
                layout.coded_groups[g, 1] != 0,
                term_vector[layout.coded_groups[g, 2] :],
            )
            for i in range(len(row_indices)):
                column_offset, entry = _get_coded_entry(codes, values, has_values, row_indices[i])
                if should_update_rows:
                    row_vector[i] += group_vector[column_offset] * entry
                else:
                    group_vector[column_offset] += row_vector[i] * entry
