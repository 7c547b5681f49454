"""The unpenalised normal equations Gθ = c, solved for the coefficients and their variances.

G = ZᵀWZ/Σw + diag(`prior_l2`) and c = ZᵀWy/Σw, where the terms Z and the target y are centred if there is an
intercept.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import numpy as np
from scipy.linalg import cho_solve, lapack, solve_triangular

from engine.core.arrays import Floats, Integers, Mask
from engine.core.parallel import limit_blas_threads
from engine.data.design_matrix import FoldIds
from engine.solvers.base import Problem
from engine.solvers.moments import SparseScatterMoments, merge_fold_moments
from engine.solvers.rank import MIN_RECIPROCAL_CONDITION, IndependentBasis, RankAnalyzer, try_cholesky
from engine.solvers.standardization import Standardization

# If the reference level has a smaller fraction of the weight, `RankAnalyzer` must check for aliasing.
_MIN_REFERENCE_FRACTION = 1e-7


class NormalEquations(Protocol):
    """A factorisation of G. Vectors have one entry per term, and results are 0 for aliased terms."""

    @property
    def aliased(self) -> Mask:
        """The mask of the terms that are linear combinations of others, whose coefficients are 0."""

    def solve_coefficients(self) -> Floats:
        """Return the least squares coefficients, shape (terms,), excluding the intercept."""

    def solve_system(self, rhs: Floats) -> Floats:
        """Return the solution x of G·x = `rhs`, shape (terms,), where G is the terms' Gram matrix."""

    def compute_variances(self, means: Floats) -> Floats:
        """Return the variances of `means`·coefficients and of each coefficient, at unit error variance.

        For the Gram matrix G and the terms' `means`, they are `means`ᵀ·G⁻¹·`means`, then the diagonal of G⁻¹.
        """


def factorise_normal_equations(
    problem: Problem, rank_analyzer: RankAnalyzer, fold_ids: FoldIds
) -> NormalEquations:
    """Return a factorisation of the Gram matrix of `problem` on the rows in `fold_ids`.

    It uses block elimination for a category with many levels, and otherwise the triangular factor of the
    independent terms that `rank_analyzer` computes.
    """
    return _try_schur_elimination(problem, rank_analyzer, fold_ids) or _TriangularEquations(
        rank_analyzer.compute_basis(fold_ids)
    )


@dataclass(frozen=True)
class _TriangularEquations:
    """Normal equations solved with the triangular factor of the independent terms."""

    basis: IndependentBasis

    @property
    def aliased(self) -> Mask:
        """The mask of the terms that are linearly dependent on preceding terms."""
        return self.basis.aliased

    def solve_coefficients(self) -> Floats:
        """Return the least squares coefficients, without the intercept, by back substitution."""
        return self._expand_to_all_terms(
            solve_triangular(self.basis.factor, self.basis.projected_target, check_finite=False)
        )

    def solve_system(self, rhs: Floats) -> Floats:
        """Solve G·x = `rhs` for the Gram matrix G by two triangular solves; x is 0 for aliased terms."""
        return self._expand_to_all_terms(
            cho_solve((self.basis.factor, False), rhs[self.basis.independent_terms], check_finite=False)
        )

    def compute_variances(self, means: Floats) -> Floats:
        """Return `means`ᵀ·G⁻¹·`means`, then the diagonal of G⁻¹, for the Gram matrix G and term `means`."""
        # Solve with the factor, because a product with the inverse would suffer cancellation.
        whitened_means = solve_triangular(
            self.basis.factor, means[self.basis.independent_terms], trans="T", check_finite=False
        )
        inverse = _invert_triangular_matrix(self.basis.factor)
        return np.append(
            whitened_means @ whitened_means, self._expand_to_all_terms(np.vecdot(inverse, inverse))
        )

    def _expand_to_all_terms(self, independent_values: Floats) -> Floats:
        """Scatter `independent_values` into a vector with one entry per term, with 0 for aliased terms."""
        term_values = np.zeros(len(self.aliased))
        term_values[self.basis.independent_terms] = independent_values
        return term_values


@dataclass(frozen=True)
class _SchurEquations:
    """Normal equations solved by block elimination of the category with the most levels.

    G = [[A, B], [Bᵀ, C]], where A is that category's block. Its levels are mutually exclusive, so A is
    diagonal minus rank one, and A⁻¹ is diagonal plus rank one (Sherman-Morrison). Only the Schur complement
    C − BᵀA⁻¹B is factorised.
    """

    aliased: Mask
    cross_products: Floats
    level_terms: Integers
    other_terms: Integers
    inverse_diagonal: Floats  # A⁻¹ = diag(inverse_diagonal) + uuᵀ, with u = `rank_one_vector`
    rank_one_vector: Floats
    elimination_matrix: Floats  # A⁻¹B
    schur_factor: Floats  # the Cholesky factor of C − BᵀA⁻¹B

    def solve_coefficients(self) -> Floats:
        """Return the least squares coefficients, without the intercept, by block elimination."""
        return self.solve_system(self.cross_products)

    def solve_system(self, rhs: Floats) -> Floats:
        """Solve G·x = `rhs` for the Gram matrix G: the Schur complement first, then the category's levels."""
        level_rhs, solution = rhs[self.level_terms], np.zeros(len(rhs))
        other_solution = cho_solve(
            (self.schur_factor, False),
            rhs[self.other_terms] - level_rhs @ self.elimination_matrix,
            check_finite=False,
        )
        solution[self.level_terms] = (
            self.inverse_diagonal * level_rhs
            + self.rank_one_vector * (self.rank_one_vector @ level_rhs)
            - self.elimination_matrix @ other_solution
        )
        solution[self.other_terms] = other_solution
        return solution

    @limit_blas_threads()
    def compute_variances(self, means: Floats) -> Floats:
        """Return `means`ᵀ·G⁻¹·`means`, then the diagonal of G⁻¹, by block inversion of the Gram matrix G."""
        level_means, inverse, variances = (
            means[self.level_terms],
            _invert_triangular_matrix(self.schur_factor),
            np.zeros(len(means)),
        )
        level_loadings, whitened_means = (
            self.elimination_matrix @ inverse,
            (means[self.other_terms] - level_means @ self.elimination_matrix) @ inverse,
        )
        variances[self.level_terms] = (
            self.inverse_diagonal + self.rank_one_vector**2 + np.vecdot(level_loadings, level_loadings)
        )
        variances[self.other_terms] = np.vecdot(inverse, inverse)
        return np.append(
            self.inverse_diagonal @ level_means**2
            + (self.rank_one_vector @ level_means) ** 2
            + whitened_means @ whitened_means,
            variances,
        )


@limit_blas_threads()
def _try_schur_elimination(
    problem: Problem, rank_analyzer: RankAnalyzer, fold_ids: FoldIds
) -> _SchurEquations | None:
    """Factorise the Gram matrix of `problem` on `fold_ids` by eliminating its largest category.

    `rank_analyzer` supplies the scatter matrices. Return None unless the design has an intercept, a category
    with many levels and no nearly aliased term.
    """
    if not problem.has_intercept or problem.row_count <= len(problem.terms):
        return None
    scatter = merge_fold_moments(rank_analyzer.scatters, fold_ids)
    if not isinstance(scatter, SparseScatterMoments):
        return None
    scaling, columns = Standardization.from_moments(problem, scatter, fold_ids), problem.terms.columns
    varying_terms = np.flatnonzero(~scaling.is_constant)
    term_groups = (
        list(group)
        for _, group in groupby(varying_terms[varying_terms >= scatter.dense_count - 1], columns.__getitem__)
    )
    level_terms = np.array(max(term_groups, key=len, default=[]), np.intp)
    if not len(level_terms) or not scatter.has_disjoint_columns(1 + level_terms):
        return None
    other_terms, means = np.setdiff1d(varying_terms, level_terms), scaling.means[level_terms]
    inverse_diagonal = 1 / (scaling.variances[level_terms] + means * means + scaling.prior_l2[level_terms])
    if not (reference_fraction := 1 - inverse_diagonal @ means**2) > _MIN_REFERENCE_FRACTION:
        return None
    products = scatter.compute_matrix_rows(np.append(0, 1 + other_terms))[:, 1:] / scatter.total_weight
    cross_block, other_block = products[1:, level_terms].T, products[1:, other_terms]
    other_block[np.diag_indices_from(other_block)] += scaling.prior_l2[other_terms]
    rank_one_vector = inverse_diagonal * means / np.sqrt(reference_fraction)
    elimination_matrix = inverse_diagonal[:, None] * cross_block + np.outer(
        rank_one_vector, rank_one_vector @ cross_block
    )
    schur_complement = other_block - cross_block.T @ elimination_matrix
    # Tighten the condition threshold by the precision that the subtraction lost.
    retained_fraction = (schur_complement.diagonal() / other_block.diagonal()).min(initial=1)
    factor = (
        try_cholesky(schur_complement, MIN_RECIPROCAL_CONDITION / retained_fraction)
        if retained_fraction > 0
        else None
    )
    if factor is None:
        return None
    return _SchurEquations(
        scaling.is_constant,
        products[0],
        level_terms,
        other_terms,
        inverse_diagonal,
        rank_one_vector,
        elimination_matrix,
        factor,
    )


def _invert_triangular_matrix(factor: Floats) -> Floats:
    """Return the inverse of the upper triangular `factor`, which may be empty."""
    inverse: Floats = lapack.dtrtri(factor)[0] if len(factor) else factor
    return inverse
