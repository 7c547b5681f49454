"""Matrix products with a design matrix, without copying it or expanding its coded and sparse terms."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from engine.core.arrays import ALL_ROWS, Floats, Integers
from engine.core.jit import get_codes_address, get_floats_address
from engine.data.design_matrix import NO_TERM, CodedTerms, DesignMatrix
from engine.solvers import design_kernels
from engine.solvers.design_kernels import Indices
from engine.solvers.sparse_operator import SparseOperator

_CHUNK_BYTES = 4 << 20  # stays in the shared cache between consecutive products
_MAX_PANEL_TERMS = 191
# If at least 1 in this many rows is selected, they share cache lines, so scoring the full span is faster.
_MAX_SPAN_PER_ROW = 6
_PADDING = 7  # the kernels process full blocks


class DesignOperator:
    """The linear operator X = [1, φ − centres]. Column 0 is the intercept; only dense terms are centred.

    It stores memory addresses, so construct it in the process that uses it. Every `row_selector` is a
    slice or strictly ascending indices, and `weights` and `residuals` have one value per selected row.
    With `is_exact` False, a product uses single precision for the sparse terms.
    """

    def __init__(
        self, design: DesignMatrix, centres: Floats | None = None, dense_addresses: Indices | None = None
    ) -> None:
        """Wrap `design`. Pass `dense_addresses` to reuse the addresses that another operator has computed."""
        self.design = design
        self.column_count = 1 + design.width
        self._dense_count = 1 + len(design.dense)
        row_count, first_column = design.row_count, self._dense_count
        coded_groups = []
        for group in design.coded:
            values_address = 0 if group.values is None else get_floats_address(group.values, row_count)
            if group.width:
                coded_groups.append((get_codes_address(group.codes, row_count), values_address, first_column))
            first_column += group.width
        self._sparse_operators: list[SparseOperator] = []
        for terms in design.sparse:
            self._sparse_operators.append(SparseOperator(terms, first_column))
            first_column += terms.width
        if dense_addresses is None:
            dense_addresses = np.array(
                [get_floats_address(term, row_count) for term in design.dense], dtype=np.intp
            )
        centres = (
            np.zeros(len(dense_addresses))
            if centres is None
            else np.array(centres[: len(dense_addresses)], dtype=float)
        )
        self.layout = design_kernels.DesignLayout(
            row_count, dense_addresses, centres, np.array(coded_groups, dtype=np.intp).reshape(-1, 3)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the design and the centres, since addresses are invalid in another process."""
        return DesignOperator, (self.design, self.centres)

    @property
    def centres(self) -> Floats:
        """The value subtracted from each dense term, shape (dense terms,)."""
        return self.layout.centres

    def replace_centres(self, centres: Floats) -> DesignOperator:
        """Return an operator on the same design with different `centres`."""
        return DesignOperator(self.design, centres, self.layout.dense_addresses)

    def select_terms(self, term_indices: Integers) -> DesignOperator:
        """Return an operator restricted to the ascending term indices `term_indices`."""
        first_term = self._dense_count - 1
        dense_indices, coded_groups = term_indices[term_indices < first_term], []
        for group in self.design.coded:
            selected_codes = (
                term_indices[(term_indices >= first_term) & (term_indices < first_term + group.width)]
                - first_term
            )
            first_term += group.width
            if len(selected_codes) == group.width:
                coded_groups.append(group)
            elif len(selected_codes):
                code_map = np.full(group.width + 1, NO_TERM, dtype=np.int32)  # NO_TERM indexes the last entry
                code_map[selected_codes] = np.arange(len(selected_codes))
                coded_groups.append(CodedTerms(code_map[group.codes], len(selected_codes), group.values))
        sparse_blocks = [operator.select_terms(term_indices) for operator in self._sparse_operators]
        design = DesignMatrix(
            self.design.row_count,
            [self.design.dense[term] for term in dense_indices.tolist()],
            coded_groups,
            [terms for terms in sparse_blocks if terms.width],
        )
        return DesignOperator(
            design, self.layout.centres[dense_indices], self.layout.dense_addresses[dense_indices]
        )

    def get_dense_row(self, row_index: int) -> Floats:
        """Return the row at `row_index`, shape (terms,): centred dense terms, and 0 for all other terms."""
        return self.extract_compact_rows(np.array([row_index]), self.column_count)[0][1:, 0]

    def iter_row_chunks(self, vector_count: int = 0) -> Iterator[slice]:
        """Iterate over row slices whose data fits in cache together with `vector_count` per-row vectors."""
        values_per_row = self._dense_count + len(self.design.coded) + vector_count
        chunk_row_count = max(_CHUNK_BYTES // (8 * values_per_row), 4 * design_kernels.TILE_ROWS)
        return (
            slice(start_index, start_index + chunk_row_count)
            for start_index in range(0, self.design.row_count, chunk_row_count)
        )

    def compute_scores(
        self, coefficients: Floats, row_selector: slice | Integers = ALL_ROWS, is_exact: bool = True
    ) -> Floats:
        """Return `coefficients`·Xᵀ: input shape (m, columns), result shape (m, rows).

        X is the design at `row_selector`. With `is_exact` False, sparse terms are multiplied in single
        precision.
        """
        row_indices, vector_count = self._resolve_row_indices(row_selector), len(coefficients)
        coefficients = _convert_to_kernel_array(coefficients, (vector_count, self.column_count))
        row_count = len(row_indices)
        span = row_indices[-1] + 1 - row_indices[0] if row_count else 0
        if vector_count == 1 and row_count < span <= _MAX_SPAN_PER_ROW * row_count:
            span_scores = self.compute_scores(
                coefficients, slice(row_indices[0], row_indices[-1] + 1), is_exact
            )
            return np.asarray(span_scores.take(row_indices - row_indices[0], axis=1))
        scores = np.repeat(coefficients[:, :1], len(row_indices), axis=1)
        # Skip terms whose coefficients are all 0, which under an L1 penalty is most of them.
        for terms, layout in self._split_into_panels(
            np.flatnonzero(coefficients[:, 1 : self._dense_count].any(axis=0))
        ):
            padded_coefficients = np.zeros((vector_count + _PADDING, 1 + len(terms) + _PADDING))
            padded_coefficients[:vector_count, 1 : 1 + len(terms)] = coefficients[:, 1 + terms]
            if vector_count == 1 and _is_contiguous(row_indices):
                design_kernels.add_contiguous_scores(
                    layout, row_indices[0], padded_coefficients[0], scores[0]
                )
            else:
                design_kernels.add_tiled_scores(layout, row_indices, padded_coefficients, scores)
        self._add_coded_and_sparse_products(row_indices, coefficients, scores, True, is_exact)
        return scores

    def multiply_by_transpose(
        self, residuals: Floats, row_selector: slice | Integers = ALL_ROWS, is_exact: bool = True
    ) -> Floats:
        """Return `residuals`·X: input shape (m, rows), result shape (m, columns).

        X is the design at `row_selector`. With `is_exact` False, sparse terms are multiplied in single
        precision.
        """
        row_indices, vector_count = self._resolve_row_indices(row_selector), len(residuals)
        residuals = _convert_to_kernel_array(residuals, (vector_count, len(row_indices)))
        products = np.zeros((vector_count, self.column_count))
        for terms, layout in self._all_panels:
            sums = np.zeros((1 + len(terms) + _PADDING, vector_count + _PADDING))
            if vector_count == 1 and _is_contiguous(row_indices):
                vector_sums = np.zeros(len(sums))
                design_kernels.add_contiguous_transposed_product(
                    layout, row_indices[0], residuals[0], vector_sums
                )
                sums[:, 0] = vector_sums
            else:
                design_kernels.add_tiled_transposed_product(layout, row_indices, residuals, sums)
            products[:, 0], products[:, 1 + terms] = (
                sums[0, :vector_count],
                sums[1 : 1 + len(terms), :vector_count].T,
            )
        self._add_coded_and_sparse_products(row_indices, products, residuals, False, is_exact)
        return products

    def compute_scores_and_gradient(
        self, coefficients: Floats, offset: Floats | None, row_loss: design_kernels.RowLoss
    ) -> tuple[Floats, Floats]:
        """Return the scores X·`coefficients` + `offset`, and the gradient of `row_loss` in `coefficients`.

        The results have shapes (rows,) and (columns,). Each dense term is read from memory once.
        """
        row_indices = self._resolve_row_indices(ALL_ROWS)
        row_loss = row_loss._replace(
            target=_convert_to_kernel_array(row_loss.target, row_indices.shape),
            weights=_convert_to_kernel_array(row_loss.weights, row_indices.shape),
        )
        theta, gradient = np.zeros((2, 1, self.column_count + _PADDING))
        theta[0, : self.column_count] = coefficients
        scores, residuals = np.empty((2, 1, len(row_indices)))
        scores[0] = coefficients[0] + (0 if offset is None else offset)
        self._add_coded_and_sparse_products(row_indices, theta, scores, True)
        theta[0, self._dense_count :] = 0
        design_kernels.add_scores_and_gradient(
            self.layout, theta[0], row_loss, scores[0], residuals[0], gradient[0]
        )
        gradient[0, self._dense_count :] = 0  # the kernel also writes to the padding after the dense terms
        self._add_coded_and_sparse_products(row_indices, gradient, residuals, False)
        return scores[0], gradient[0, : self.column_count]

    def compute_gram(
        self, weights: Floats | None = None, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Return the weighted Gram matrix XᵀWX of the design X at `row_selector`, shape (columns, columns).

        W is the diagonal matrix of the non-negative `weights` (default: ones).
        """
        row_indices = self._resolve_row_indices(row_selector)
        sqrt_weights = (
            np.empty(0) if weights is None else _convert_to_kernel_array(np.sqrt(weights), row_indices.shape)
        )
        gram = np.zeros((self.column_count, self.column_count))
        design_kernels.add_gram(self.layout, row_indices, sqrt_weights, gram)
        if self._sparse_operators:
            self._fill_sparse_gram_rows(row_indices, weights, gram)
        design_kernels.mirror_lower_triangle(gram)
        return gram

    def compute_weighted_sums(
        self, weights: Floats | None = None, row_selector: slice | Integers = ALL_ROWS
    ) -> tuple[Floats, Floats]:
        """Return each column's sum and sum of squares over `row_selector`, weighted by `weights`."""
        row_indices = self._resolve_row_indices(row_selector)
        weights = (
            np.ones(len(row_indices))
            if weights is None
            else _convert_to_kernel_array(weights, row_indices.shape)
        )
        sums, sums_of_squares = np.zeros(self.column_count), np.zeros(self.column_count)
        design_kernels.add_weighted_sums(self.layout, row_indices, weights, sums, sums_of_squares)
        for operator in self._sparse_operators:
            operator.add_weighted_sums(row_indices, weights, sums, sums_of_squares)
        return sums, sums_of_squares

    def materialize_rows(self, row_selector: slice | Integers = ALL_ROWS) -> Floats:
        """Return the transposed design at `row_selector` as a dense array of shape (columns, rows)."""
        dense_columns, column_indices, entries = self.extract_compact_rows(row_selector, self.column_count)
        dense_columns[column_indices, np.arange(dense_columns.shape[1])] = entries
        for operator in self._sparse_operators:
            dense_columns[operator.columns] = (
                operator.build_matrix()[self._resolve_row_indices(row_selector)].toarray().T
            )
        return dense_columns

    def extract_compact_rows(
        self, row_selector: slice | Integers = ALL_ROWS, output_column_count: int | None = None
    ) -> tuple[Floats, NDArray[np.uint32], Floats]:
        """Return the dense columns of X, transposed, then each coded group's column indices and entries.

        The first array is zero-padded to `output_column_count` columns of X; the others are (groups, rows).
        Sparse terms are omitted.
        """
        row_indices = self._resolve_row_indices(row_selector)
        dense_columns = np.empty((output_column_count or self._dense_count, len(row_indices)))
        dense_columns[self._dense_count :] = 0
        shape = (len(self.layout.coded_groups), len(row_indices))
        column_indices, entries = np.empty(shape, np.uint32), np.empty(shape)
        if len(row_indices):
            design_kernels.fill_dense_tile(self.layout, row_indices, dense_columns)
            design_kernels.fill_coded_tile(self.layout, row_indices, column_indices, entries)
        return dense_columns, column_indices, entries

    def _add_coded_and_sparse_products(
        self,
        row_indices: Indices,
        term_values: Floats,
        row_values: Floats,
        should_update_rows: bool,
        is_exact: bool = True,
    ) -> None:
        """Accumulate a product with the coded and sparse columns of X at `row_indices`.

        With `should_update_rows`, add `term_values`·Xᵀ to `row_values`; otherwise add `row_values`·X to
        `term_values`. With `is_exact` False, sparse terms are multiplied in single precision.
        """
        if self.design.coded:
            design_kernels.add_coded_product(
                self.layout, row_indices, term_values, row_values, should_update_rows
            )
        for operator in self._sparse_operators:
            operator.add_product(
                row_indices, term_values, row_values, should_update_rows=should_update_rows, is_exact=is_exact
            )

    def _fill_sparse_gram_rows(self, row_indices: Indices, weights: Floats | None, gram: Floats) -> None:
        """Write the sparse terms' rows of the Gram matrix to `gram`, for `row_indices` with `weights`."""
        first_column, row_count = self._sparse_operators[0].first_column, len(row_indices)
        sparse_matrix = sparse.hstack(
            [operator.build_matrix()[row_indices] for operator in self._sparse_operators]
        )
        weighted_terms = (sparse_matrix if weights is None else sparse_matrix * weights[:, None]).T.tocsr()
        dense_columns, column_indices, entries = self.extract_compact_rows(row_indices)
        coded_matrix = sparse.csr_array(
            (entries.T.ravel(), column_indices.T.ravel(), len(column_indices) * np.arange(row_count + 1)),
            (row_count, first_column),
        )
        gram[first_column:] = (weighted_terms @ sparse.hstack([coded_matrix, sparse_matrix])).toarray()
        gram[first_column:, : len(dense_columns)] = weighted_terms @ dense_columns.T

    def _split_into_panels(
        self, term_indices: Integers
    ) -> list[tuple[Integers, design_kernels.DesignLayout]]:
        """Split the dense `term_indices` into groups (panels) that fit in the per-core cache.

        Return each group's term indices with a layout restricted to those terms. There is at least one group.
        """
        row_count, dense_addresses, centres, coded_groups = self.layout
        panels = [
            term_indices[start_index : start_index + _MAX_PANEL_TERMS]
            for start_index in range(0, max(len(term_indices), 1), _MAX_PANEL_TERMS)
        ]
        return [
            (
                panel,
                design_kernels.DesignLayout(row_count, dense_addresses[panel], centres[panel], coded_groups),
            )
            for panel in panels
        ]

    @cached_property
    def _all_panels(self) -> list[tuple[Integers, design_kernels.DesignLayout]]:
        """The cache-sized groups of all dense terms, each as its term indices and its layout."""
        return self._split_into_panels(np.arange(self._dense_count - 1))

    def _resolve_row_indices(self, row_selector: slice | Integers) -> Indices:
        """Convert `row_selector` to indices. Raise ValueError unless strictly ascending and in range."""
        if isinstance(row_selector, slice):
            return np.arange(*row_selector.indices(self.design.row_count))
        if len(row_selector) and (
            row_selector[0] < 0
            or row_selector[-1] >= self.design.row_count
            or (row_selector[1:] <= row_selector[:-1]).any()
        ):
            raise ValueError(
                f"`row_selector` must be strictly ascending indices in [0, {self.design.row_count})"
            )
        return np.require(row_selector, np.intp, ["C", "W"])


def compute_inner_products(left_matrix: Floats, right_matrix: Floats) -> Floats:
    """Return `left_matrix`·`right_matrix`ᵀ, for a `right_matrix` with few rows.

    BLAS would first copy `left_matrix`, which takes longer than the product itself.
    """
    left_matrix, unrolled_count = (
        _convert_to_kernel_array(left_matrix, (len(left_matrix), right_matrix.shape[1])),
        len(left_matrix) // 4 * 4,
    )
    padded_right = np.zeros((len(right_matrix) + 2, right_matrix.shape[1]))
    padded_right[: len(right_matrix)] = right_matrix
    products = np.zeros((len(left_matrix), len(padded_right)))
    design_kernels.add_products(
        left_matrix,
        unrolled_count,
        padded_right,
        len(right_matrix),
        right_matrix.shape[1],
        np.bool_(False),
        products,
    )
    products[unrolled_count:] = left_matrix[unrolled_count:] @ padded_right.T
    return products[:, : len(right_matrix)]


def compute_weighted_gram(terms: Floats, weights: Floats) -> Floats:
    """Return `terms`·diag(`weights`)·`terms`ᵀ, for `terms` of shape (terms, rows)."""
    terms = _convert_to_kernel_array(terms, (len(terms), len(weights)))
    addresses = terms.ctypes.data + terms.strides[0] * np.arange(len(terms))
    return (
        DesignOperator(DesignMatrix(len(weights), list(terms)), dense_addresses=addresses)
        .compute_gram(weights)[1:, 1:]
        .copy()
    )


def _is_contiguous(row_indices: Indices) -> bool:
    """Return whether the strictly ascending `row_indices` are non-empty and consecutive."""
    return len(row_indices) > 0 and bool(row_indices[-1] - row_indices[0] == len(row_indices) - 1)


def _convert_to_kernel_array(array: Floats, shape: tuple[int, ...]) -> Floats:
    """Return `array` as writable C-contiguous float64, the only layout that the kernels are compiled for.

    Raise ValueError unless it has `shape`, because the kernels do not check bounds.
    """
    if array.shape != shape:
        raise ValueError(f"expected shape {shape}, not {array.shape}")
    if array.dtype == np.float64 and array.flags.carray:
        return array
    return np.array(array, dtype=np.float64, order="C")
