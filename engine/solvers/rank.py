"""Detection of aliased (linearly dependent) terms, and a triangular factor of the independent terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.linalg import lapack, solve_triangular

from engine.core.arrays import Floats, Integers, Mask
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.data.shards import sum_shards
from engine.solvers.base import Problem
from engine.solvers.design_kernels import mirror_lower_triangle
from engine.solvers.design_operator import DesignOperator
from engine.solvers.moments import (
    QRMoments,
    ScatterMoments,
    compute_fold_moments,
    compute_fold_scatters,
    compute_qr_factor,
    merge_fold_moments,
)
from engine.solvers.standardization import ROUNDING_TOLERANCE, Standardization

# A term is aliased if its component orthogonal to the preceding terms is below this fraction of its norm.
ALIASING_TOLERANCE = 1e-11
# At or above this reciprocal condition number, a Cholesky solve has at least seven significant digits.
MIN_RECIPROCAL_CONDITION = 1e-9


@dataclass(frozen=True)
class IndependentBasis:
    """The triangular factor of the independent terms Z, which are centred if there is an intercept.

    With R = `factor`: RᵀR = ZᵀWZ/Σw + diag(`prior_l2`) and Rᵀ·`projected_target` = ZᵀWy/Σw.
    """

    aliased: Mask
    independent_terms: Integers  # in display order
    factor: Floats
    projected_target: Floats


def try_cholesky(matrix: Floats, min_reciprocal_condition: float = MIN_RECIPROCAL_CONDITION) -> Floats | None:
    """Return the upper triangular R with RᵀR = `matrix`, or None if it is indefinite or ill-conditioned.

    `min_reciprocal_condition` applies to `matrix` scaled to a unit diagonal.
    """
    if not len(matrix):
        return matrix
    if not (matrix.diagonal() > 0).all():
        return None
    column_norms = np.sqrt(matrix.diagonal())
    equilibrated_matrix = matrix / column_norms
    equilibrated_matrix /= column_norms[:, None]
    norm = lapack.dlange("1", equilibrated_matrix.T)
    factor, lapack_status = lapack.dpotrf(equilibrated_matrix.T, overwrite_a=True)
    if lapack_status or not lapack.dpocon(factor, norm)[0] >= min_reciprocal_condition:
        return None
    scaled_factor: Floats = np.multiply(factor, column_norms, out=factor)
    return scaled_factor


def invert_from_cholesky(factor: Floats) -> Floats:
    """Return (RᵀR)⁻¹ for the upper triangular R = `factor`."""
    if not len(factor):
        return factor
    inverse: Floats = lapack.dpotri(factor)[0].T
    mirror_lower_triangle(inverse)
    return inverse


class RankAnalyzer:
    """Finds the independent terms of each training set, from per-fold moments that it computes lazily."""

    def __init__(self, problem: Problem) -> None:
        """Store `problem`, without a pass over its rows."""
        self._problem = problem

    @cached_property
    def scatters(self) -> Mapping[int, ScatterMoments]:
        """The scatter moments of each fold, by fold ID."""
        return compute_fold_scatters(self._problem)

    @cached_property
    def qr_moments(self) -> dict[int, QRMoments]:
        """The QR moments of each fold, by fold ID."""
        return compute_fold_moments(self._problem, QRMoments)

    def compute_basis(self, fold_ids: FoldIds) -> IndependentBasis:
        """Return the independent terms on `fold_ids`: by Cholesky if accurate, otherwise by QR."""
        is_tall = self._problem.row_count > len(self._problem.terms)
        return (self._try_cholesky_basis(fold_ids) if is_tall else None) or self._compute_qr_basis(fold_ids)

    def _try_cholesky_basis(self, fold_ids: FoldIds) -> IndependentBasis | None:
        """Return the linearly independent terms on `fold_ids` and their Cholesky factor.

        Return None if the scatter matrix is too ill-conditioned. Verifying an aliased term takes a data pass.
        """
        scatter = merge_fold_moments(self.scatters, fold_ids)
        scaling, products = (
            Standardization.from_moments(self._problem, scatter, fold_ids),
            scatter.compute_mean_products(self._problem.has_intercept),
        )
        gram, independent_terms = products[1:, 1:], self._get_varying_terms(scaling)
        gram[np.diag_indices_from(gram)] += scaling.prior_l2
        factor, alias_candidates = (
            try_cholesky(gram[np.ix_(independent_terms, independent_terms)]),
            independent_terms[:0],
        )
        if factor is None:
            is_stable = _find_stable_pivots(gram[np.ix_(independent_terms, independent_terms)])
            independent_terms, alias_candidates = independent_terms[is_stable], independent_terms[~is_stable]
            factor = try_cholesky(gram[np.ix_(independent_terms, independent_terms)])
        if factor is None:
            return None
        if len(alias_candidates):
            # Exact dependencies (nested categories) are common. Residuals verify them faster than QR.
            directions = np.zeros((len(alias_candidates), len(gram)))
            solutions = lapack.dpotrs(factor, gram[np.ix_(independent_terms, alias_candidates)])[0]
            directions[:, independent_terms] = -solutions.T
            directions[np.arange(len(alias_candidates)), alias_candidates] = 1
            if (
                self._compute_residual_norms(fold_ids, scaling, directions)
                > _compute_aliasing_thresholds(scaling)[alias_candidates]
            ).any():
                return None
        projected_target = solve_triangular(
            factor, products[0, 1 + independent_terms], trans="T", check_finite=False
        )
        return self._build_basis(independent_terms, factor, projected_target)

    def _compute_qr_basis(self, fold_ids: FoldIds) -> IndependentBasis:
        """Return the independent terms on `fold_ids` and their QR factor, at any rank or conditioning."""
        moments = merge_fold_moments(self.qr_moments, fold_ids)
        scaling = Standardization.from_moments(self._problem, moments, fold_ids)
        columns = scaling.append_prior_rows(moments.compute_mean_products_factor(self._problem.has_intercept))
        independent_terms = self._get_varying_terms(scaling)
        thresholds = _compute_aliasing_thresholds(scaling)[independent_terms]
        factor = compute_qr_factor(columns[:, [*(1 + independent_terms), 0]])
        # Up to the first aliased term, the diagonal has each term's residual norm.
        if (
            len(factor) < len(thresholds)
            or (np.abs(factor.diagonal()[: len(thresholds)]) <= thresholds).any()
        ):
            independent_terms = independent_terms[
                _find_independent_vectors(columns[:, 1 + independent_terms].T.copy(), thresholds)
            ]
            factor = compute_qr_factor(columns[:, [*(1 + independent_terms), 0]])
        factor = factor[: len(independent_terms)]
        return self._build_basis(independent_terms, factor[:, :-1], factor[:, -1])

    def _get_varying_terms(self, scaling: Standardization) -> Integers:
        """Return the indices of the non-constant terms, in display order."""
        order = self._problem.terms.display_order
        return order[~scaling.is_constant[order]]

    def _build_basis(
        self, independent_terms: Integers, factor: Floats, projected_target: Floats
    ) -> IndependentBasis:
        """Return an `IndependentBasis` that marks every term outside `independent_terms` as aliased."""
        aliased_mask = np.ones(len(self._problem.terms), np.bool_)
        aliased_mask[independent_terms] = False
        return IndependentBasis(aliased_mask, independent_terms, factor, projected_target)

    def _compute_residual_norms(
        self, fold_ids: FoldIds, scaling: Standardization, directions: Floats
    ) -> Floats:
        """Return the weighted root mean square on `fold_ids` of linear combinations of the centred terms.

        Each row of `directions` has one combination's coefficients, and `scaling` has the term means. This
        takes one data pass.
        """
        coefficients = np.column_stack([directions @ (scaling.centres - scaling.means), directions])
        sums_of_squares = sum_shards(
            self._problem.blocks, partial(_sum_squared_scores, fold_ids, scaling.centres, coefficients)
        )
        return np.sqrt(sums_of_squares / scaling.total_weight)


def _compute_aliasing_thresholds(scaling: Standardization) -> Floats:
    """Return the residual root mean square at or below which each term is aliased."""
    return ALIASING_TOLERANCE * np.sqrt(scaling.variances) + ROUNDING_TOLERANCE * np.abs(scaling.means)


def _find_stable_pivots(gram: Floats) -> Mask:
    """Return a mask of the columns of `gram` whose Cholesky pivot, taken in order, exceeds rounding error."""
    lower_factor, is_stable = np.zeros_like(gram), np.zeros(len(gram), np.bool_)
    for j in range(len(gram)):
        column = gram[j:, j] - lower_factor[j:, :j] @ lower_factor[j, :j]
        if column[0] > MIN_RECIPROCAL_CONDITION * gram[j, j]:
            lower_factor[j:, j], is_stable[j] = column / np.sqrt(column[0]), True
    return is_stable


def _find_independent_vectors(vectors: Floats, min_norms: Floats) -> list[int]:
    """Return the indices of the `vectors` whose Gram-Schmidt residual norm, in order, exceeds `min_norms`.

    `vectors` is overwritten.
    """
    orthonormal_basis = np.empty((min(vectors.shape), vectors.shape[1]))
    independent_indices: list[int] = []
    for index, vector in enumerate(vectors):
        current_basis = orthonormal_basis[: len(independent_indices)]
        for _ in range(2):  # reorthogonalise to remove the rounding error of the first projection
            vector -= current_basis @ vector @ current_basis
        norm = np.linalg.norm(vector)
        if norm > min_norms[index] and len(independent_indices) < len(orthonormal_basis):
            orthonormal_basis[len(independent_indices)] = vector / norm
            independent_indices.append(index)
    return independent_indices


def _sum_squared_scores(
    fold_ids: FoldIds, centres: Floats, coefficients: Floats, block: EncodedBlock
) -> Floats:
    """Return Σw·score² over the rows of `block` in `fold_ids`, for each row of `coefficients`.

    The coefficients apply to the intercept and the terms minus `centres`.
    """
    operator, sums_of_squares = DesignOperator(block.design, centres), np.zeros(len(coefficients))
    weights = block.mask_weights(block.get_fold_mask(fold_ids))
    for row_slice in operator.iter_row_chunks(len(coefficients)):
        sums_of_squares += operator.compute_scores(coefficients, row_slice) ** 2 @ weights[row_slice]
    return sums_of_squares
