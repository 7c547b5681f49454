"""Weighted means and second moments of each fold, computed in one pass and merged per training set.

Column 0 is the target minus any offset, and the terms follow. Each subset of rows is shifted by one of its
own rows, so neither a large mean nor an outlier in another fold causes catastrophic cancellation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from engine.core.arrays import Floats, Integers
from engine.core.parallel import map_in_threads
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.solvers.base import Problem
from engine.solvers.design_operator import DesignOperator

# A column is constant if centring reduces its sum of squares below this fraction, which is rounding error.
_CANCELLATION_TOLERANCE = 1e-12
MAX_SCATTER_VALUES = 1 << 24  # total entries in the scatter matrices of all folds
# Above both thresholds, most pairs of terms never co-occur in a shard.
_MIN_TERMS_FOR_SPARSE, _MIN_TERMS_PER_NONZERO = 500, 30
_QR_CHUNK_VALUES = 1 << 18  # rows are factorised in chunks of about this many values, which fit in cache
_QR_BLOCK_SIZE = 32
_MIN_PRODUCTS_FOR_THREADS = 2e7


@dataclass(frozen=True)
class Moments:
    """Weighted moments of some rows. `second_moments` is Σw(x − mean)² per column; subclasses store more."""

    total_weight: float
    origin: Floats
    mean_offset: Floats  # mean − origin, stored separately so that means can be subtracted at full precision
    second_moments: Floats
    dense_count: int  # the number of columns before the coded terms

    @property
    def means(self) -> Floats:
        """The weighted mean of each column."""
        return self.origin + self.mean_offset

    @property
    def sums_of_squares(self) -> Floats:
        """Each column's weighted sum of squared deviations from its mean."""
        return self.second_moments

    @classmethod
    def merge_moments(cls, subsets: Sequence[Self]) -> Self:
        """Combine the moments of disjoint `subsets` of rows into the moments of their union."""
        if len(subsets) == 1:
            return subsets[0]
        weights, origin = np.array([subset.total_weight for subset in subsets]), subsets[0].origin
        mean_offsets = np.array([subset.origin - origin + subset.mean_offset for subset in subsets])
        mean_offset = weights @ mean_offsets / weights.sum()
        weighted_deviations = np.sqrt(weights)[:, None] * (mean_offsets - mean_offset)
        second_moments = cls._merge_second_moments(
            [subset.second_moments for subset in subsets], weighted_deviations
        )
        return cls(float(weights.sum()), origin, mean_offset, second_moments, subsets[0].dense_count)

    @classmethod
    def from_rows(cls, operator: DesignOperator, weights: Floats | None, row_indices: Integers) -> Self:
        """Return the moments of the rows `row_indices` of `operator`, with one of `weights` per row.

        The row with the largest weight is the origin, which is subtracted to avoid cancellation.
        """
        origin = operator.get_dense_row(row_indices[0 if weights is None else weights.argmax()])
        sums, second_moments = cls._compute_sums(operator.replace_centres(origin), weights, row_indices)
        return cls(float(sums[0]), origin, sums[1:] / sums[0], second_moments, len(operator.design.dense))

    @staticmethod
    def _compute_sums(
        operator: DesignOperator, weights: Floats | None, row_indices: Integers
    ) -> tuple[Floats, Floats]:
        """Return each column's weighted sum, and each term's weighted sum of squared deviations.

        The sums are over the rows `row_indices` of `operator`, with one of `weights` per row. The first
        column is the intercept, so its sum is the total weight.
        """
        sums, sums_of_squares = operator.compute_weighted_sums(weights, row_indices)
        second_moments = sums_of_squares[1:] - sums[1:] ** 2 / sums[0]
        is_constant = second_moments < _CANCELLATION_TOLERANCE * sums_of_squares[1:]
        return sums, np.where(is_constant, 0, second_moments)

    @staticmethod
    def _merge_second_moments(subset_moments: Sequence[Floats], weighted_deviations: Floats) -> Floats:
        """Add the within-subset moments to the between-subset moments.

        Each row of `weighted_deviations` is √(subset weight)·(subset mean − overall mean).
        """
        return sum(subset_moments, (weighted_deviations * weighted_deviations).sum(axis=0))


class ScatterMoments(Moments):
    """Moments whose `second_moments` is the scatter matrix S = Σw(x − mean)(x − mean)ᵀ."""

    @property
    def sums_of_squares(self) -> Floats:
        """The diagonal of the scatter matrix."""
        return self.second_moments.diagonal()

    def to_matrix(self) -> Floats:
        """Return the scatter matrix as a dense array."""
        return self.second_moments

    def compute_quadratic_forms(self, directions: Floats) -> Floats:
        """Return dᵀSd for the scatter matrix S and each row d of `directions`.

        It is the sum of squared deviations of the linear combination d of the columns.
        """
        sums_of_squares: Floats = np.vecdot(directions @ self.second_moments, directions)
        return sums_of_squares

    def compute_mean_products(self, is_centred: bool) -> Floats:
        """Return the weighted covariance matrix if `is_centred`, otherwise the raw moments Σw·xxᵀ / Σw."""
        products = self.to_matrix() / self.total_weight
        return products if is_centred else products + np.outer(self.means, self.means)

    @staticmethod
    def _compute_sums(
        operator: DesignOperator, weights: Floats | None, row_indices: Integers
    ) -> tuple[Floats, Floats]:
        """Return the weighted column sums and the scatter matrix of the rows `row_indices` of `operator`."""
        gram = operator.compute_gram(weights, row_indices)
        scaled_means = gram[0, 1:] / np.sqrt(gram[0, 0])
        second_moments = gram[1:, 1:] - scaled_means[:, None] * scaled_means
        is_constant = second_moments.diagonal() < _CANCELLATION_TOLERANCE * gram.diagonal()[1:]
        if is_constant.any():
            second_moments[is_constant] = second_moments[:, is_constant] = 0
        return gram[0], second_moments

    @staticmethod
    def _merge_second_moments(subset_moments: Sequence[Floats], weighted_deviations: Floats) -> Floats:
        """Add the scatter matrices `subset_moments` to the between-subset scatter matrix."""
        merged_scatter = weighted_deviations.T @ weighted_deviations
        for second_moments in subset_moments:
            merged_scatter += second_moments
        return merged_scatter


class _SparseScatterBlocks(NamedTuple):
    """The blocks from which `SparseScatterMoments` reconstructs a scatter matrix."""

    diagonal: Floats  # Σw(x − mean)² per column
    dense_rows: Floats  # the scatter matrix's rows for the dense columns
    coded_gram: sparse.csr_array  # uncentred Σw·xxᵀ of the coded columns


class SparseScatterMoments(ScatterMoments):
    """Scatter moments for high-cardinality categories, with a sparse block for the coded terms.

    Few pairs of levels co-occur in a subset of rows, so the matrix is made dense only after merging.
    """

    second_moments: Any  # `_SparseScatterBlocks`

    @property
    def sums_of_squares(self) -> Floats:
        """The scatter matrix's diagonal, which is stored as a separate block."""
        return cast(_SparseScatterBlocks, self.second_moments).diagonal

    def to_matrix(self) -> Floats:
        """Expand the sparse blocks into the dense scatter matrix."""
        return self.compute_matrix_rows(np.arange(len(self.origin)))

    def compute_matrix_rows(self, indices: Integers) -> Floats:
        """Return the rows of the scatter matrix at the ascending `indices`, as a dense array."""
        (sums_of_squares, dense_rows, coded_gram), dense_count = self.second_moments, self.dense_count
        scaled_means, dense_row_count = (
            self.means * np.sqrt(self.total_weight),
            np.searchsorted(indices, dense_count),
        )
        matrix_rows, nonzero_entries = (
            np.outer(scaled_means[indices], -scaled_means),
            coded_gram[indices[dense_row_count:] - dense_count].tocoo(),
        )
        matrix_rows[dense_row_count + nonzero_entries.row, dense_count + nonzero_entries.col] += (
            nonzero_entries.data
        )
        matrix_rows[:dense_row_count], matrix_rows[dense_row_count:, :dense_count] = (
            dense_rows[indices[:dense_row_count]],
            dense_rows[:, indices[dense_row_count:]].T,
        )
        matrix_rows[sums_of_squares[indices] == 0] = matrix_rows[:, sums_of_squares == 0] = 0
        matrix_rows[np.arange(len(indices)), indices] = sums_of_squares[indices]
        return matrix_rows

    def compute_quadratic_forms(self, directions: Floats) -> Floats:
        """Return dᵀSd for each row d of `directions`, without forming the dense scatter matrix S."""
        dense_directions, coded_directions = np.split(directions, [self.dense_count], axis=1)
        dense_products = dense_directions @ self.second_moments.dense_rows
        means = coded_directions @ self.means[self.dense_count :]
        dense_contribution = np.vecdot(dense_products, directions) + np.vecdot(
            dense_products[:, self.dense_count :], coded_directions
        )
        sums_of_squares: Floats = (
            dense_contribution
            + np.vecdot(coded_directions @ self.second_moments.coded_gram, coded_directions)
            - self.total_weight * means**2
        )
        return sums_of_squares

    def has_disjoint_columns(self, column_indices: Integers) -> bool:
        """Return whether no row is nonzero in more than one of the coded `column_indices`."""
        submatrix = self.second_moments.coded_gram[column_indices - self.dense_count][
            :, column_indices - self.dense_count
        ]
        return bool(submatrix.count_nonzero() == np.count_nonzero(submatrix.diagonal()))

    @staticmethod
    def _compute_sums(
        operator: DesignOperator, weights: Floats | None, row_indices: Integers
    ) -> tuple[Floats, Any]:
        """Return the weighted column sums and `_SparseScatterBlocks` of `operator` at `row_indices`."""
        sums, sums_of_squares = Moments._compute_sums(operator, weights, row_indices)
        dense_columns, column_indices, entries = operator.extract_compact_rows(row_indices)
        if weights is not None:
            dense_columns, entries = dense_columns * weights, entries * np.sqrt(weights)
        dense_rows = operator.multiply_by_transpose(dense_columns[1:], row_indices)[:, 1:] - np.outer(
            sums[1 : len(dense_columns)] / sums[0], sums[1:]
        )
        row_pointers = len(column_indices) * np.arange(len(row_indices) + 1)
        shape = (len(row_indices), operator.column_count - len(dense_columns))
        coded_matrix = sparse.csr_array(
            (entries.T.ravel(), column_indices.T.ravel() - len(dense_columns), row_pointers), shape
        )
        return sums, _SparseScatterBlocks(
            sums_of_squares, dense_rows, (coded_matrix.T @ coded_matrix).tocsr()
        )

    @staticmethod
    def _merge_second_moments(subset_moments: Sequence[Any], weighted_deviations: Floats) -> Any:
        """Sum the `_SparseScatterBlocks` in `subset_moments`, adding the between-subset terms."""
        diagonals, dense_blocks, coded_grams = zip(*subset_moments, strict=True)
        between_subsets = weighted_deviations[:, : len(dense_blocks[0])].T @ weighted_deviations
        return _SparseScatterBlocks(
            Moments._merge_second_moments(diagonals, weighted_deviations),
            sum(dense_blocks, between_subsets),
            sum(coded_grams[1:], coded_grams[0]),
        )


class QRMoments(Moments):
    """Moments whose `second_moments` is a QR factor R, with RᵀR equal to the scatter matrix.

    It is slower to compute than `ScatterMoments`, but does not square the condition number.
    """

    @property
    def sums_of_squares(self) -> Floats:
        """The squared column norms of the triangular factor."""
        sums_of_squares: Floats = (self.second_moments * self.second_moments).sum(axis=0)
        return sums_of_squares

    def compute_mean_products_factor(self, is_centred: bool) -> Floats:
        """Return F such that FᵀF is the covariance matrix if `is_centred`, else the raw second moments."""
        factor: Floats = self.second_moments / np.sqrt(self.total_weight)
        return factor if is_centred else np.vstack([self.means, factor])

    @staticmethod
    def _compute_sums(
        operator: DesignOperator, weights: Floats | None, row_indices: Integers
    ) -> tuple[Floats, Floats]:
        """Return the weighted column sums and the QR factor of `operator`'s centred rows `row_indices`."""
        factor = np.empty((0, operator.column_count))
        chunk_row_count = max(_QR_CHUNK_VALUES // operator.column_count, 8 * operator.column_count)
        for start_index in range(0, len(row_indices), chunk_row_count):
            tile = operator.materialize_rows(row_indices[start_index : start_index + chunk_row_count])
            if weights is not None:
                tile *= np.sqrt(weights[start_index : start_index + chunk_row_count])
            factor = compute_qr_factor(np.hstack([factor.T, tile]).T)
        # Column 0 is all ones, so row 0 of R determines the sums and the trailing block is centred.
        return factor[0] * factor[0, 0], factor[1:, 1:]

    @staticmethod
    def _merge_second_moments(subset_moments: Sequence[Floats], weighted_deviations: Floats) -> Floats:
        """Return the QR factor of the factors `subset_moments` stacked on `weighted_deviations`."""
        return compute_qr_factor(np.vstack([*subset_moments, weighted_deviations]))


def compute_qr_factor(matrix: Floats) -> Floats:
    """Return the upper triangular R of the QR decomposition of `matrix`, which is overwritten."""
    rank_bound = min(matrix.shape)
    # The recursive `geqrt` takes half the time of the `geqrf` in `linalg.qr` on a tall matrix.
    if rank_bound:
        matrix = lapack.dgeqrt(min(_QR_BLOCK_SIZE, rank_bound), matrix, overwrite_a=True)[0]
    return np.triu(matrix[:rank_bound])


def compute_fold_moments[MomentsT: Moments](
    problem: Problem, moments_type: type[MomentsT]
) -> dict[int, MomentsT]:
    """Return the moments of `moments_type` for each non-empty fold of `problem`, by fold ID."""
    all_fold_ids = tuple(range(problem.fold_count))
    # Results of several shards are in memory at once, so large matrices get one pass per fold.
    is_large = (
        moments_type in (ScatterMoments, QRMoments)
        and problem.fold_count * len(problem.terms) ** 2 > MAX_SCATTER_VALUES
    )
    moments: dict[int, MomentsT] = {}
    with np.errstate(over="ignore", invalid="ignore"):  # `Standardization` reports the overflowing term
        for fold_ids in [(fold_id,) for fold_id in all_fold_ids] if is_large else [all_fold_ids]:
            for shard_moments in problem.blocks.map_shards(
                partial(compute_block_moments, moments_type, fold_ids)
            ):
                merge_shard_moments(moments, shard_moments)
    return moments


def merge_shard_moments[MomentsT: Moments](
    moments: dict[int, MomentsT], shard_moments: Mapping[int, MomentsT]
) -> None:
    """Merge the per-fold `shard_moments` into the accumulator `moments`, in place."""
    for fold_id, fold_moments in shard_moments.items():
        moments[fold_id] = (
            fold_moments.merge_moments([moments[fold_id], fold_moments])
            if fold_id in moments
            else fold_moments
        )


def compute_fold_scatters(problem: Problem) -> Mapping[int, ScatterMoments]:
    """Return each fold's scatter moments, in sparse form if the design has many terms and few nonzeros."""
    term_count = len(problem.terms)
    if (
        term_count > _MIN_TERMS_FOR_SPARSE
        and not problem.terms.sparse_count
        and term_count > _MIN_TERMS_PER_NONZERO * problem.terms.values_per_row
    ):
        return compute_fold_moments(problem, SparseScatterMoments)
    return compute_fold_moments(problem, ScatterMoments)


def merge_fold_moments[MomentsT: Moments](moments: Mapping[int, MomentsT], fold_ids: FoldIds) -> MomentsT:
    """Return the combined moments of the folds `fold_ids`."""
    subsets = [moments[fold_id] for fold_id in fold_ids if fold_id in moments]
    return subsets[0].merge_moments(subsets)


def make_operator_with_target(block: EncodedBlock) -> DesignOperator:
    """Return an operator on the design of `block`, with target − offset inserted as the first term."""
    target = block.target if block.offset is None else block.target - block.offset
    design = block.design
    return DesignOperator(replace(design, dense=[np.require(target, np.float64, "C"), *design.dense]))


def compute_block_moments[MomentsT: Moments](
    moments_type: type[MomentsT], fold_ids: FoldIds, block: EncodedBlock
) -> dict[int, MomentsT]:
    """Return the moments of each fold in `fold_ids` that has rows in `block`, by fold ID."""
    operator = make_operator_with_target(block)
    row_indices_by_fold = {
        fold_id: row_indices
        for fold_id in fold_ids
        if len(row_indices := np.flatnonzero(block.fold_id == fold_id))
    }

    def compute_subset_moments(row_indices: Integers) -> MomentsT:
        """Return the weighted means and second moments of the rows of `block` at `row_indices`."""
        return moments_type.from_rows(
            operator, None if block.weights is None else block.weights[row_indices], row_indices
        )

    # Run the folds in parallel, or a single-shard table would use only one core.
    is_large = (
        moments_type is ScatterMoments
        and block.design.row_count * len(block.design.dense) ** 2 > _MIN_PRODUCTS_FOR_THREADS
    )
    return dict(
        zip(
            row_indices_by_fold,
            (map_in_threads if is_large else map)(compute_subset_moments, [*row_indices_by_fold.values()]),
            strict=True,
        )
    )
