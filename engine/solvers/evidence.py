"""Prior precisions of groups of terms that maximise the evidence (marginal likelihood), after MacKay (1992).

The model is z = Xθ + ε, with Var(εᵢ) = dispersion / wᵢ and θⱼ ~ N(0, dispersion / pⱼ). The terms of a group
share one precision p, which has the units of `Problem.prior_precisions`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.solvers.cholesky import compute_covariance_root

# A group's precision lies between these multiples of its terms' mean information. The lower bound keeps a
# group without a reference level identifiable, and the upper bound shrinks its θ to nearly 0.
MIN_RELATIVE_PRECISION, MAX_RELATIVE_PRECISION = 1e-6, 1e12
_MAX_ITERATIONS = 50
_LOG_EVIDENCE_TOLERANCE = 1e-3
_MIN_RESIDUAL_FRACTION = 1e-14  # of zᵀWz; a smaller sum of squares is rounding error


@dataclass(frozen=True)
class LinearSystem:
    """The sufficient statistics of a weighted least squares problem."""

    gram: Floats  # XᵀWX, or only its diagonal if the terms are orthogonal
    cross_products: Floats  # XᵀWz
    sum_of_squares: float  # zᵀWz
    degrees_of_freedom: float  # the row count minus the number of parameters that were fitted outside X
    dispersion: float | None = None  # None to estimate it

    @property
    def information(self) -> Floats:
        """The diagonal of the weighted Gram matrix `gram`, with one value per term."""
        return self.gram if self.gram.ndim == 1 else self.gram.diagonal()

    def select_terms(self, term_indices: Integers) -> LinearSystem:
        """Return the system with only `term_indices`."""
        gram = (
            self.gram[term_indices] if self.gram.ndim == 1 else self.gram[term_indices[:, None], term_indices]
        )
        return replace(self, gram=gram, cross_products=self.cross_products[term_indices])


@dataclass(frozen=True)
class EvidenceFit:
    """The posterior of a `LinearSystem` under the prior `precisions`. Arrays have one entry per term."""

    precisions: Floats
    theta: Floats
    variances: Floats  # of θ, at dispersion 1
    dispersion: float
    log_evidence: float  # up to a constant that doesn't depend on the terms or the prior


def compute_effective_degrees(variances: Floats, precisions: Floats) -> Floats:
    """Return the effective degrees of freedom, 1 − posterior `variances` × prior `precisions`."""
    degrees: Floats = (1 - variances * precisions).clip(0)
    return degrees


def compute_variance_factors(
    scaled_squares: Floats, degrees: Floats, group_starts: Sequence[int], fractions: Floats | float = 1.0
) -> tuple[Floats, Floats]:
    """Return the MacKay update of each group's prior variance as a factor, and its degrees of freedom.

    For each parameter, `scaled_squares` has θ² over its prior variance, and `degrees` its effective degrees
    of freedom. Groups are consecutive from `group_starts`. If a prior variance is a sum of components,
    `fractions`, shape (components, parameters), has their fractions of it, and each gets a row of results.
    """
    group_sums_of_squares, group_degrees = (
        np.add.reduceat(fractions * values, group_starts, axis=-1) for values in (scaled_squares, degrees)
    )
    factors = np.divide(
        group_sums_of_squares,
        group_degrees,
        out=np.zeros_like(group_sums_of_squares),
        where=group_degrees > 0,
    )
    return factors, group_degrees


def compute_posterior(system: LinearSystem, precisions: Floats) -> EvidenceFit:
    """Return the posterior and log evidence of `system` under the positive, finite `precisions`."""
    if system.gram.ndim == 1 or not len(precisions):
        pivots = system.information + precisions
        theta, variances = system.cross_products / pivots, 1 / pivots
    else:
        root = compute_covariance_root(system.gram, precisions)
        pivots, variances = root.diagonal() ** -2, np.vecdot(root, root)
        theta = root @ (system.cross_products @ root)
    penalised_sum_of_squares = max(
        system.sum_of_squares - float(theta @ system.cross_products),
        _MIN_RESIDUAL_FRACTION * system.sum_of_squares,
    )
    dispersion = system.dispersion or penalised_sum_of_squares / system.degrees_of_freedom
    deviance = (
        np.log(pivots / precisions).sum()
        + penalised_sum_of_squares / dispersion
        + system.degrees_of_freedom * np.log(dispersion)
    )
    return EvidenceFit(precisions, theta, variances, dispersion, -float(deviance) / 2)


def maximise_evidence(system: LinearSystem, group_sizes: Sequence[int]) -> EvidenceFit:
    """Return the posterior of `system` at the prior precisions that maximise its marginal likelihood.

    Each consecutive group of `group_sizes` terms shares one precision, found by MacKay's fixed-point update.
    `system.sum_of_squares`, and the information of each group, must be positive.
    """
    group_ends = np.cumsum(group_sizes, dtype=np.intp).tolist()
    groups = [
        slice(stop_index - term_count, stop_index)
        for stop_index, term_count in zip(group_ends, group_sizes, strict=True)
    ]
    mean_information = np.repeat([system.information[group].mean() for group in groups], group_sizes)
    fit = compute_posterior(system, mean_information / 10)
    for _ in range(_MAX_ITERATIONS):
        factors, _ = compute_variance_factors(
            fit.theta**2 * fit.precisions / fit.dispersion,
            compute_effective_degrees(fit.variances, fit.precisions),
            [group.start for group in groups],
        )
        with np.errstate(divide="ignore"):  # a factor of 0 is clipped to the max precision
            precisions = (fit.precisions / np.repeat(factors, group_sizes)).clip(
                MIN_RELATIVE_PRECISION * mean_information, MAX_RELATIVE_PRECISION * mean_information
            )
        previous_fit, fit = fit, compute_posterior(system, precisions)
        if abs(fit.log_evidence - previous_fit.log_evidence) < _LOG_EVIDENCE_TOLERANCE:
            break
    return fit
