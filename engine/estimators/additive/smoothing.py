"""The prior variances that maximise the Laplace marginal likelihood, and the resulting posterior."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats
from engine.estimators.additive.objective import Hessian, Objective, Point
from engine.estimators.additive.passes import compute_rank_fraction
from engine.estimators.additive.priors import COMPONENT_COUNT
from engine.solvers.cholesky import compute_covariance_root
from engine.solvers.evidence import compute_effective_degrees, compute_variance_factors

# Each variance is shrunk toward the median of its kind, as if that had this many degrees of freedom.
_MEDIAN_DEGREES = 2.5
_MAX_VARIANCE_FACTOR = 1e3  # the maximum factor by which one update changes a variance
_MIN_DISPERSION_RATIO = 0.25  # the lower bound on the loss ratio that an inexact quadratic model predicts


@dataclass(frozen=True)
class Posterior:
    """A Gaussian approximation of the posterior, for the cost loss / `dispersion` + ½·Σ `precisions`·θ²."""

    dispersion: float
    precisions: Floats  # (parameters,); the intercept's is 0
    roots: list[Floats]  # for each output, R such that R·Rᵀ is the covariance of the joint parameters
    variances: Floats  # (outputs, parameters)

    @classmethod
    def from_hessian(cls, hessian: Hessian, precisions: Floats, dispersion: float) -> Posterior:
        """Return the posterior whose precision matrix is `hessian` / `dispersion` + diag(`precisions`)."""
        joint_count = hessian.joint.shape[1]
        roots = [
            _compute_posterior_root(gram, dispersion, precisions[:joint_count]) for gram in hessian.joint
        ]
        joint_variances = [np.einsum("ij,ij->i", root, root) for root in roots]
        level_variances = 1 / (hessian.diagonal / dispersion + precisions[joint_count:])
        return cls(dispersion, precisions, roots, np.hstack([joint_variances, level_variances]))

    @property
    def degrees_of_freedom(self) -> Floats:
        """The effective degrees of freedom of each parameter, summed over the outputs."""
        degrees_by_output = compute_effective_degrees(self.variances, self.precisions)
        degrees: Floats = degrees_by_output.sum(axis=0) * compute_rank_fraction(len(degrees_by_output))
        return degrees

    def compute_cost(self, point: Point) -> float:
        """Return the negative log posterior at `point`, in nats.

        It is the loss over the dispersion, plus half the precision-weighted sum of squared coefficients.
        """
        return point.loss / self.dispersion + float((self.precisions * point.theta * point.theta).sum()) / 2

    def compute_cost_gradient(self, point: Point) -> Floats:
        """Return the gradient of the negative log posterior at `point`: shape (outputs, parameters)."""
        return point.gradient / self.dispersion + self.precisions * point.theta

    def multiply_covariance(self, vectors: Floats) -> Floats:
        """Return the posterior covariance times `vectors`, shape (outputs, parameters).

        With several outputs, the mean over the outputs is subtracted from the result.
        """
        products = self.variances * vectors
        for root, vector, product in zip(self.roots, vectors, products, strict=True):
            product[: len(root)] = root @ (vector[: len(root)] @ root)
        return products - products.mean(axis=0) if len(products) > 1 else products


def update_smoothing(
    objective: Objective,
    point: Point,
    hessian: Hessian,
    variances: Floats,
    degrees_of_freedom: float,
    min_dispersion: float,
    update_count: int,
) -> tuple[Floats, Posterior]:
    """Re-estimate the prior `variances`, shape (terms, components), by `update_count` MacKay updates.

    The updates use the quadratic approximation of the loss of `objective` at `point`, with `hessian`. The
    dispersion is corrected for the fit's `degrees_of_freedom`, and is at least `min_dispersion`. Return the
    new variances and the posterior under them.
    """
    terms, family = objective.terms, objective.training_set.family
    spectra = np.hstack([np.zeros((COMPONENT_COUNT, 0)), *(term.spectra[:, term.active] for term in terms)])
    term_indices = np.repeat(np.arange(len(terms)), [len(term.active) for term in terms])
    # Multiplying a direction's precision shrinks it as much as multiplying its noise variance would.
    noise_ratios = np.concatenate([[1.0], *(term.active_noise_ratios for term in terms)])
    is_exact = family.is_least_squares and not hessian.diagonal.size
    loss_ratio = 1.0
    for remaining_updates in range(update_count, -1, -1):
        dispersion = point.dispersion
        if not family.is_classification:
            row_count = objective.training_set.row_count
            dispersion *= loss_ratio * row_count / max(row_count - degrees_of_freedom, 1)
        component_variances = variances.T[:, term_indices] * spectra
        prior_variances = component_variances.sum(axis=0)
        precisions = np.append(0, noise_ratios[1:] / prior_variances)
        posterior = Posterior.from_hessian(hessian, precisions, max(dispersion, min_dispersion))
        if not (remaining_updates and terms):
            break
        step = -posterior.multiply_covariance(posterior.compute_cost_gradient(point))
        parameter_degrees = posterior.degrees_of_freedom
        scaled_squares = ((point.theta + step) ** 2).sum(axis=0) * precisions / noise_ratios
        variances = _update_variances(
            objective, variances, component_variances / prior_variances, parameter_degrees, scaled_squares
        )
        # At the step, Hessian·step is −gradient − dispersion·precisions·(θ + step).
        penalty_gradient = posterior.dispersion * precisions * (point.theta + step)
        loss_change = float((step * (point.gradient - penalty_gradient)).sum()) / 2
        loss_ratio = 1 + loss_change / point.loss if point.loss > 0 else 1.0
        loss_ratio, degrees_of_freedom = (
            max(loss_ratio, 0 if is_exact else _MIN_DISPERSION_RATIO),
            parameter_degrees.sum(),
        )
    return variances, posterior


def _update_variances(
    objective: Objective,
    variances: Floats,
    component_fractions: Floats,
    parameter_degrees: Floats,
    scaled_squares: Floats,
) -> Floats:
    """Return the prior `variances` of the terms of `objective` after one MacKay (Fellner–Schall) update.

    A component's estimate is its squared norm over its degrees of freedom, shrunk toward the median for terms
    of its kind. `component_fractions`, shape (components, parameters − 1), has the components' fractions of
    each prior variance. For each parameter, `parameter_degrees` has its degrees of freedom, and
    `scaled_squares` has θ² over its prior variance.
    """
    term_starts = [coefficient_slice.start - 1 for coefficient_slice in objective.slices]
    factors, component_degrees = (
        values.T
        for values in compute_variance_factors(
            scaled_squares[1:], parameter_degrees[1:], term_starts, component_fractions
        )
    )
    estimates = variances * factors.clip(1 / _MAX_VARIANCE_FACTOR, _MAX_VARIANCE_FACTOR)
    is_used = component_degrees > 0
    medians, kinds = variances.copy(), np.array([term.kind for term in objective.terms])
    for kind in set(kinds.tolist()):
        is_member = (kinds == kind)[:, None] & is_used
        # Non-members sort last, so each component's median is in the middle of its members.
        sorted_estimates, member_counts = (
            np.sort(np.where(is_member, estimates, np.inf), axis=0),
            is_member.sum(axis=0),
        )
        middle_estimates = sorted_estimates[
            [(member_counts - 1) // 2, member_counts // 2], range(COMPONENT_COUNT)
        ]
        np.copyto(medians, middle_estimates.sum(axis=0) / 2, where=is_member)
    updated_variances: Floats = (estimates * component_degrees + medians * _MEDIAN_DEGREES) / (
        component_degrees + _MEDIAN_DEGREES
    )
    return updated_variances


def _compute_posterior_root(gram: Floats, dispersion: float, precisions: Floats) -> Floats:
    """Return the upper triangular R for which R·Rᵀ inverts `gram` / `dispersion` + diag(`precisions`).

    The matrix is scaled to a unit diagonal and factorised in single precision, the accuracy of `gram`.
    """
    scales = 1 / np.sqrt(gram.diagonal() / dispersion + precisions)
    gram_scales = scales / np.sqrt(dispersion)
    scaled_gram = np.multiply(gram * gram_scales[:, None], gram_scales, out=np.empty(gram.shape, np.float32))
    root: Floats = compute_covariance_root(scaled_gram, precisions * scales**2) * scales[:, None]
    return root
