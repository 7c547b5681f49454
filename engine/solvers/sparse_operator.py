"""Products with one `SparseTerms` block of a design matrix, for `design_operator.DesignOperator`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import SparseTerms
from engine.solvers import sparse_kernels
from engine.solvers.sparse_kernels import Indices, LaneArray, TermIndices

LANE_COUNT = 8  # up to this many vectors cost little more than one
_LANE_COUNTS = (1, LANE_COUNT, 2 * LANE_COUNT)  # the kernel is compiled for each


@dataclass(frozen=True)
class SparseOperator:
    """The columns of X from `first_column` that contain `terms`. Arrays by column cover all columns of X."""

    terms: SparseTerms
    first_column: int

    @property
    def columns(self) -> slice:
        """The slice of the design matrix's columns that these sparse terms occupy."""
        return slice(self.first_column, self.first_column + self.terms.width)

    def add_product(
        self,
        row_indices: Indices,
        term_values: Floats,
        row_values: Floats,
        should_update_rows: bool,
        is_exact: bool,
    ) -> None:
        """Add `term_values`·Xᵀ to `row_values`, where X has these sparse terms at `row_indices`.

        Without `should_update_rows`, add `row_values`·X to `term_values` instead.
        The shapes are (vectors, columns) and (vectors, len(`row_indices`)), both C-contiguous. Unless
        `is_exact`, the product is computed in float32, which halves the memory traffic that limits its speed.
        """
        row_starts, term_indices, exact_values = self._get_kernel_arrays()
        values = exact_values if is_exact else self._float32_values
        for start_index in range(0, len(term_values), _LANE_COUNTS[-1]):
            term_vectors, row_vectors = (
                vectors[start_index : start_index + _LANE_COUNTS[-1]] for vectors in (term_values, row_values)
            )
            lane_count = next(
                candidate_count for candidate_count in _LANE_COUNTS if candidate_count >= len(term_vectors)
            )
            zero_lanes = (values.dtype.type(0),) * lane_count
            term_lanes = sparse_kernels.allocate_lanes(self.terms.width, zero_lanes)
            row_lanes = sparse_kernels.allocate_lanes(len(row_indices), zero_lanes)
            operands = (term_vectors, self.first_column, term_lanes), (row_vectors, 0, row_lanes)
            source, destination = operands if should_update_rows else operands[::-1]
            scales = sparse_kernels.pack_lanes(*source)
            sparse_kernels.add_lane_product(
                row_starts,
                term_indices,
                values,
                row_indices,
                zero_lanes,
                term_lanes,
                row_lanes,
                should_update_rows,
            )
            sparse_kernels.add_unpacked_lanes(*destination, scales)

    def add_weighted_sums(
        self, row_indices: Indices, weights: Floats, sums: Floats, sums_of_squares: Floats
    ) -> None:
        """Add each column's Σw·x to `sums` and its Σw·x² to `sums_of_squares`, over `row_indices`."""
        sparse_kernels.add_weighted_sums(
            *self._get_kernel_arrays(),
            row_indices,
            weights,
            sums[self.columns],
            sums_of_squares[self.columns],
        )

    def select_terms(self, term_indices: Integers) -> SparseTerms:
        """Return the terms of this block that are among `term_indices`, ascending indices into the design."""
        local_indices = term_indices - (self.first_column - 1)
        local_indices = local_indices[(local_indices >= 0) & (local_indices < self.terms.width)]
        if len(local_indices) == self.terms.width:
            return self.terms
        if not len(local_indices):
            row_starts = np.zeros_like(self.terms.row_starts)
            return SparseTerms(row_starts, self.terms.term_indices[:0], self.terms.values[:0], 0)
        matrix = self.build_matrix()[:, local_indices]
        return SparseTerms(
            matrix.indptr.astype(np.intp), matrix.indices.astype(np.uint16), matrix.data, len(local_indices)
        )

    def build_matrix(self) -> sparse.csr_array:
        """Return the terms as a SciPy matrix of shape (rows, terms)."""
        terms = self.terms
        return sparse.csr_array(
            (terms.values, terms.term_indices, terms.row_starts), (terms.row_count, terms.width)
        )

    @cached_property
    def _float32_values(self) -> LaneArray:
        """The values of the entries in single precision."""
        return self.terms.values.astype(np.float32)

    def _get_kernel_arrays(self) -> tuple[Indices, TermIndices, Floats]:
        """Return the CSR row starts, term indices and values as writable, C-contiguous arrays."""
        terms = self.terms
        return (
            np.require(terms.row_starts, np.intp, ["C", "W"]),
            np.require(terms.term_indices, np.uint16, ["C", "W"]),
            np.require(terms.values, np.float64, ["C", "W"]),
        )
