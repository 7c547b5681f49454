"""Replacement of nearly collinear terms, such as powers of a year, by orthogonal terms with the same span.

The Hessian's condition number is the square of the design's, so it could not resolve the original terms.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import solve_triangular

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import EncodedBlock
from engine.solvers.base import Problem, SolverResult
from engine.solvers.moments import compute_qr_factor
from engine.solvers.rank import IndependentBasis
from engine.solvers.standardization import Standardization

# Whiten if a smaller fraction of some term's norm is orthogonal to the preceding terms.
_MIN_ORTHOGONAL_FRACTION = 1e-3


@dataclass(frozen=True)
class WhitenedProblem:
    """A problem with orthogonalised dense terms, and the map back to the original terms."""

    problem: Problem
    transform: Floats  # original θ = transform @ whitened θ

    def restore_fit(self, fit: SolverResult, covariance: Floats) -> SolverResult:
        """Map the θ, variances and separation mask of the whitened `fit` back to the original terms.

        `covariance` is that of the whitened `θ.ravel()`.
        """
        assert fit.separated is not None
        transform = np.kron(self.transform, np.eye(self.problem.output_count))
        is_undefined = np.isnan(covariance.diagonal())
        variances = np.vecdot(transform @ np.nan_to_num(covariance), transform)
        is_undefined |= (
            transform[:, np.append(False, fit.separated).repeat(self.problem.output_count)] != 0
        ).any(axis=1)
        variances = np.where(is_undefined, np.nan, variances).reshape(fit.theta.shape)
        separated_mask = (self.transform[1:, 1:][:, fit.separated] != 0).any(axis=1)
        return replace(fit, theta=self.transform @ fit.theta, separated=separated_mask, variances=variances)


def whiten_problem(
    problem: Problem, basis: IndependentBasis, scaling: Standardization, dense_count: int
) -> WhitenedProblem | None:
    """Return `problem` with orthogonal dense terms, or None if they are already well conditioned.

    Coded (categorical) terms are far from collinear, so they are unchanged and stay sparse. Terms with a
    prior are also unchanged, because the prior is defined on the original coefficients. `basis` has the
    independent terms' triangular factor, and the first `dense_count` terms are dense.
    """
    is_whitened = (basis.independent_terms < dense_count) & (scaling.prior_l2[basis.independent_terms] == 0)
    term_indices, factor = basis.independent_terms[is_whitened], basis.factor[:, is_whitened]
    if len(term_indices) < len(basis.independent_terms):
        factor = compute_qr_factor(factor)
    if not (
        np.abs(factor.diagonal()) < _MIN_ORTHOGONAL_FRACTION * np.sqrt(scaling.variances[term_indices])
    ).any():
        return None
    means, inverse = scaling.means[term_indices], solve_triangular(factor, np.eye(len(term_indices)))
    transform = np.eye(1 + len(problem.terms))
    transform[np.ix_(1 + term_indices, 1 + term_indices)] = inverse
    transform[0, 1 + term_indices] = -means @ inverse
    blocks = problem.blocks.copy_with_added_bytes(8 * problem.row_count * len(term_indices)).derive_shards(
        partial(_whiten_block, term_indices, means, factor)
    )
    centres = problem.terms.centres.copy()
    centres[term_indices] = 0
    return WhitenedProblem(
        replace(problem, blocks=blocks, terms=replace(problem.terms, centres=centres)), transform
    )


def _whiten_block(term_indices: Integers, means: Floats, factor: Floats, block: EncodedBlock) -> EncodedBlock:
    """Return a copy of `block` with its dense terms X at `term_indices` orthogonalised.

    The new terms are (X − `means`)·`factor`⁻¹, where `factor` is upper triangular.
    """
    dense_terms = list(block.design.dense)
    centred_terms = np.array(
        [dense_terms[term] - mean for term, mean in zip(term_indices, means, strict=True)]
    )
    for term, whitened_term in zip(
        term_indices, solve_triangular(factor, centred_terms, trans="T", check_finite=False), strict=True
    ):
        dense_terms[term] = np.ascontiguousarray(whitened_term)
    return replace(block, design=replace(block.design, dense=dense_terms))
