"""Centres and scales of a training set, which convert between the solvers' β and the reported θ."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.errors import EngineError
from engine.data.design_matrix import FoldIds
from engine.solvers.base import Problem
from engine.solvers.moments import Moments

# Relative differences below this are rounding error.
ROUNDING_TOLERANCE = 4 * float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Standardization:
    """Per-term statistics, excluding the intercept. β multiplies [1, (φ − centres) / scales]."""

    total_weight: float
    means: Floats  # 0 without an intercept
    centres: Floats  # `means`, but 0 for coded terms, which stay sparse
    variances: Floats  # the mean square about `means`
    scales: Floats
    is_constant: Mask  # these terms are not identifiable on this training set, so their θ is 0
    prior_l2: Floats  # the prior adds `prior_l2`·θ²/2 to J. A term with infinite precision `is_constant`.

    @classmethod
    def from_moments(cls, problem: Problem, moments: Moments, fold_ids: FoldIds = ()) -> Self:
        """Compute the standardisation from the `moments` of `fold_ids` and the options of `problem`.

        Raise `value_too_large` if a column's sum of squares overflows.
        """
        _validate_finite_moments(problem, moments.sums_of_squares)
        means, variances = moments.means[1:], moments.sums_of_squares[1:] / moments.total_weight
        standard_deviations = np.sqrt(variances)
        is_constant = standard_deviations <= ROUNDING_TOLERANCE * np.abs(means)
        scales = np.where(
            problem.terms.is_scaled & ~is_constant & problem.standardize, standard_deviations, 1.0
        )
        if not problem.has_intercept:
            variances, means = variances + means * means, np.zeros_like(means)
            is_constant = variances == 0
        centres = means.copy()
        centres[moments.dense_count - 1 :] = 0
        prior_l2 = problem.get_prior_precisions(fold_ids) / moments.total_weight
        is_constant |= prior_l2 == np.inf
        variances[is_constant] = prior_l2[is_constant] = 0
        return cls(moments.total_weight, means, centres, variances, scales, is_constant, prior_l2)

    def evaluate_prior(self, theta: Floats) -> float:
        """Return the Gaussian prior's penalty Σ prior_l2·θ²/2 at `theta`, shape (1 + terms,)."""
        return float((self.prior_l2 * theta[1:]) @ theta[1:]) / 2

    def append_prior_rows(self, factor: Floats) -> Floats:
        """Return the matrix `factor` with one row appended for each term that has a prior.

        `factor` has the target in column 0, then the terms. The new rows add `prior_l2` to the diagonal of
        factorᵀ·factor.
        """
        term_indices = np.flatnonzero(self.prior_l2)
        if not len(term_indices):
            return factor
        prior_rows = np.zeros((len(term_indices), factor.shape[1]))
        prior_rows[np.arange(len(term_indices)), 1 + term_indices] = np.sqrt(self.prior_l2[term_indices])
        return np.vstack([factor, prior_rows])


def _validate_finite_moments(problem: Problem, sums_of_squares: Floats) -> None:
    """Raise `value_too_large`, naming the first column whose entry in `sums_of_squares` is not finite."""
    if np.isfinite(sums_of_squares).all():
        return
    column_index = int(np.isfinite(sums_of_squares).argmin())
    label = f"The term {problem.terms.names[column_index - 1]!r}" if column_index else "The target"
    raise EngineError(
        "value_too_large",
        f"{label} has values so large that their squares overflow float64. Rescale it with `derive`, or "
        "exclude those rows with `filter`.",
    )
