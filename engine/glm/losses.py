"""Per-row losses (half the unit deviance) and their first two derivatives with respect to the score η.

Each function takes (y, score, family parameter) and works on arrays or, compiled by Numba, on one row.
They are written in terms of η because the mean μ rounds to 0 or 1 in the tails.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine.glm.links import (
    MAX_EXPONENT,
    MIN_POSITIVE,
    ArrayOrScalar,
    clip_magnitude,
    compute_clipped_exp,
    compute_scaled_normal_tail,
    compute_sigmoid,
    compute_softmax,
)

RowFunction = Callable[[ArrayOrScalar, ArrayOrScalar, float], ArrayOrScalar]

_SQRT_TWO_PI = float(np.sqrt(2 * np.pi))
_MAX_PROBIT_SCORE = 1e6


@dataclass(frozen=True)
class LossFunctions:
    """The loss and its derivatives for one combination of family and link."""

    gradient: RowFunction
    curvature: RowFunction  # linear in y, so at y = μ it is the Fisher information
    value: RowFunction | None = None  # set only if the deviance of the rounded mean is too inaccurate
    # Fast path for arrays only: the value and the gradient share one exponential.
    value_and_gradient: (
        Callable[[ArrayOrScalar, ArrayOrScalar, float], tuple[ArrayOrScalar, ArrayOrScalar]] | None
    ) = None
    is_convex: bool = True
    requires_positive_scores: bool = False  # the loss is defined only for scores above 0


def _compute_squared_error_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return `score` − `y`, the derivative of (`y` − `score`)² / 2 with respect to `score`."""
    return score - y


def _compute_squared_error_curvature(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return 1 for each row, the second derivative of (`y` − `score`)² / 2 with respect to `score`."""
    return np.ones_like(score)


def _compute_poisson_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the Poisson loss's derivative with respect to `score`: exp(`score`) − `y`."""
    return compute_clipped_exp(score) - y


def _compute_poisson_curvature(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the Poisson loss's second derivative with respect to `score`: exp(`score`)."""
    return compute_clipped_exp(score)


def _compute_poisson_loss_and_gradient(
    y: ArrayOrScalar, score: ArrayOrScalar, _: float
) -> tuple[ArrayOrScalar, ArrayOrScalar]:
    """Return the Poisson loss y·log(y/μ) + μ − y and its gradient μ − y, with μ = exp(`score`)."""
    score = score.clip(-MAX_EXPONENT, MAX_EXPONENT)
    gradient = np.exp(score) - y
    return y * (np.log(np.maximum(y, MIN_POSITIVE)) - score) + gradient, gradient


def _compute_power_gradient(y: ArrayOrScalar, score: ArrayOrScalar, power: float) -> ArrayOrScalar:
    """Return the Tweedie loss's derivative with respect to `score`, under the log link.

    It is μ^(2−p) − `y`·μ^(1−p), with μ = exp(`score`) and the variance power p = `power`.
    """
    return compute_clipped_exp((2 - power) * score) - y * compute_clipped_exp((1 - power) * score)


def _compute_power_loss_and_gradient(
    y: ArrayOrScalar, score: ArrayOrScalar, power: float
) -> tuple[ArrayOrScalar, ArrayOrScalar]:
    """Return the Tweedie loss of `y` and its derivative with respect to `score`, under the log link.

    The mean is μ = exp(`score`), and the variance function is μ^`power`.
    """
    if power == 1:
        return _compute_poisson_loss_and_gradient(y, score, power)
    score = score.clip(-MAX_EXPONENT, MAX_EXPONENT)
    if power == 2:
        gradient = 1 - y * np.exp(-score)
        return score - np.log(y) - gradient, gradient
    two_minus_power, one_minus_power = 2 - power, 1 - power
    mean_term, target_term = np.exp(two_minus_power * score), y * np.exp(one_minus_power * score)
    constant_term = y**two_minus_power / (two_minus_power * one_minus_power)
    loss = constant_term + mean_term / two_minus_power - target_term / one_minus_power
    return loss, mean_term - target_term


def _compute_power_curvature(y: ArrayOrScalar, score: ArrayOrScalar, power: float) -> ArrayOrScalar:
    """Return the Tweedie loss's second derivative with respect to `score`, under the log link.

    It is (2 − p)·μ^(2−p) + (p − 1)·`y`·μ^(1−p), with μ = exp(`score`) and the variance power p = `power`.
    """
    return (2 - power) * compute_clipped_exp((2 - power) * score) + (power - 1) * y * compute_clipped_exp(
        (1 - power) * score
    )


def _compute_gamma_inverse_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the gamma loss's derivative under the inverse link: `y` − μ, with μ = 1 / `score`."""
    return y - 1 / np.maximum(score, MIN_POSITIVE)


def _compute_gamma_inverse_curvature(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the gamma loss's second derivative under the inverse link: μ², with μ = 1 / `score`."""
    return (1 / np.maximum(score, MIN_POSITIVE)) ** 2


def _compute_gamma_identity_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the gamma loss's derivative under the identity link: (μ − `y`) / μ², with μ = `score`."""
    mean = np.maximum(score, MIN_POSITIVE)
    return (1 - y / mean) / mean


def _compute_gamma_identity_curvature(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the gamma loss's second derivative under the identity link: (2y − μ) / μ³, at μ = `score`."""
    mean = np.maximum(score, MIN_POSITIVE)
    return (2 * y / mean - 1) / mean / mean


def _compute_negative_binomial_gradient(
    y: ArrayOrScalar, score: ArrayOrScalar, alpha: float
) -> ArrayOrScalar:
    """Return the negative binomial loss's derivative with respect to `score`.

    It is (μ − `y`) / (1 + αμ), with the mean μ = exp(`score`) and the overdispersion α = `alpha`.
    """
    mean = compute_clipped_exp(score)
    return (mean - y) / (1 + alpha * mean)


def _compute_negative_binomial_curvature(
    y: ArrayOrScalar, score: ArrayOrScalar, alpha: float
) -> ArrayOrScalar:
    """Return the negative binomial loss's second derivative with respect to `score`.

    It is μ(1 + α·`y`) / (1 + αμ)², with the mean μ = exp(`score`) and the overdispersion α = `alpha`.
    """
    mean = compute_clipped_exp(score)
    return mean * (1 + alpha * y) / (1 + alpha * mean) ** 2


def _compute_logit_loss(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the logistic loss log(1 + exp((1 − 2y)·`score`)) of the 0/1 target `y`, without overflow."""
    negative_margin = (1 - 2 * y) * score
    return np.maximum(negative_margin, 0.0) + np.log1p(np.exp(-np.abs(negative_margin)))


def _compute_logit_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the logistic loss's derivative, sigmoid(`score`) − `y`, without cancellation."""
    sign = 1 - 2 * y
    return sign * compute_sigmoid(sign * score)


def _compute_logit_curvature(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the logistic loss's second derivative p·(1 − p), with p = sigmoid(`score`)."""
    odds = np.exp(-np.abs(score))
    return odds / (1 + odds) ** 2


def _compute_logit_loss_and_gradient(
    y: ArrayOrScalar, score: ArrayOrScalar, _: float
) -> tuple[ArrayOrScalar, ArrayOrScalar]:
    """Return the logistic loss of each 0/1 target `y`, and its derivative with respect to `score`.

    Both are computed from one exponential, reusing the intermediate arrays.
    """
    sign = 1 - 2 * y
    negative_margin = sign * score
    clipped_margin = negative_margin.clip(-MAX_EXPONENT, MAX_EXPONENT)
    odds = np.exp(clipped_margin)
    denominator = 1 + odds
    odds *= sign
    odds /= denominator
    loss = np.log(denominator, out=denominator)
    if not negative_margin.max(initial=0) <= MAX_EXPONENT:
        loss += np.maximum(negative_margin - clipped_margin, 0.0)
    return loss, odds


def _compute_normal_hazard(score: ArrayOrScalar) -> ArrayOrScalar:
    """Return the standard normal hazard function at `score`: the density over the upper tail area."""
    magnitude = np.minimum(np.abs(score), _MAX_PROBIT_SCORE)
    scaled_tail, gaussian_kernel = compute_scaled_normal_tail(magnitude), np.exp(-magnitude * magnitude / 2)
    return (
        (score >= 0) / scaled_tail + (score < 0) * gaussian_kernel / (1 - scaled_tail * gaussian_kernel)
    ) / _SQRT_TWO_PI


def _compute_probit_loss(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the probit loss −log Φ((2y − 1)·`score`) of the 0/1 target `y`; Φ is the normal CDF."""
    negative_margin = clip_magnitude((1 - 2 * y) * score, _MAX_PROBIT_SCORE)
    scaled_tail, exponent = (
        compute_scaled_normal_tail(np.abs(negative_margin)),
        negative_margin * negative_margin / 2,
    )
    return np.where(
        negative_margin >= 0, exponent - np.log(scaled_tail), -np.log1p(-scaled_tail * np.exp(-exponent))
    )


def _compute_probit_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the probit loss's derivative with respect to `score`, for the 0/1 target `y`.

    It is s·h(s·`score`), where s = 1 − 2y and h is the standard normal hazard function.
    """
    sign = 1 - 2 * y
    return sign * _compute_normal_hazard(sign * score)


def _compute_probit_curvature(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the probit loss's second derivative with respect to `score`.

    For a 0/1 target `y` it is h(z)·(h(z) − z), where z = (1 − 2y)·`score` and h is the standard normal hazard
    function. It is linear in `y` between 0 and 1.
    """
    score = clip_magnitude(score, _MAX_PROBIT_SCORE)
    hazard, reversed_hazard = _compute_normal_hazard(score), _compute_normal_hazard(-score)
    return (1 - y) * hazard * (hazard - score) + y * reversed_hazard * (reversed_hazard + score)


def _compute_cloglog_loss(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the complementary log-log loss (1 − y)·r − y·log(1 − exp(−r)), with r = exp(`score`)."""
    rate = compute_clipped_exp(score)
    return (1 - y) * rate - y * np.log(-np.expm1(-rate))


def _compute_cloglog_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the complementary log-log loss's derivative with respect to `score`.

    It is (1 − `y`)·r − `y`·r / (exp(r) − 1), with r = exp(`score`).
    """
    rate = compute_clipped_exp(score)
    return (1 - y) * rate - y * rate / np.expm1(np.minimum(rate, 3 * MAX_EXPONENT))


def _compute_cloglog_curvature(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the complementary log-log loss's second derivative with respect to `score`.

    It is (1 − `y`)·r + `y`·q·(q + r − 1), with r = exp(`score`) and q = r / (exp(r) − 1).
    """
    rate = compute_clipped_exp(score)
    reversed_hazard = -_compute_cloglog_gradient(1.0, score, 0.0)
    return (1 - y) * rate + y * reversed_hazard * np.maximum(reversed_hazard + rate - 1, 0.0)


def _compute_logit_proportion_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the logistic loss's derivative, sigmoid(`score`) − `y`, for a proportion `y` in [0, 1]."""
    return (1 - y) * compute_sigmoid(score) - y * compute_sigmoid(-score)


def _compute_probit_proportion_gradient(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the probit loss's derivative with respect to `score`, for a proportion `y` in [0, 1].

    It is (1 − `y`)·h(`score`) − `y`·h(−`score`), where h is the standard normal hazard function.
    """
    return (1 - y) * _compute_normal_hazard(score) - y * _compute_normal_hazard(-score)


def _compute_proportion_loss(
    binary_loss: RowFunction, y: ArrayOrScalar, score: ArrayOrScalar, _: float
) -> ArrayOrScalar:
    """Return half the binomial deviance of the success proportion `y` at `score`.

    `binary_loss` is the link's loss for a 0/1 target. The result is its mean over the trials, minus the
    entropy of `y`, so it is 0 for a perfect prediction.
    """
    success_loss = binary_loss(1.0, score, 0.0) + np.log(np.maximum(y, MIN_POSITIVE))
    failure_loss = binary_loss(0.0, score, 0.0) + np.log(np.maximum(1 - y, MIN_POSITIVE))
    return y * success_loss + (1 - y) * failure_loss


def compute_pinball_loss(y: ArrayOrScalar, score: ArrayOrScalar, quantile: float) -> ArrayOrScalar:
    """Return the pinball loss of the target `y` at the prediction `score`, with τ = `quantile`.

    It is τ·r for a positive residual r = `y` − `score`, and (τ − 1)·r otherwise.
    """
    residual = y - score
    return np.maximum(quantile * residual, (quantile - 1) * residual)


def _compute_pinball_gradient(y: ArrayOrScalar, score: ArrayOrScalar, quantile: float) -> ArrayOrScalar:
    """Return a pinball subgradient: −`quantile` where `y` exceeds `score`, else 1 − `quantile`."""
    return (y <= score) - quantile


def _compute_pinball_curvature(y: ArrayOrScalar, score: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return 0 for each row, the second derivative of the pinball loss wherever it has one."""
    return np.zeros_like(score)


def encode_one_hot(y: ArrayOrScalar, class_count: int) -> ArrayOrScalar:
    """Return the boolean indicators of the class indices `y`: shape (rows, `class_count`), column-major."""
    return (np.arange(class_count)[:, None] == y).T


def _compute_softmax_loss(y: ArrayOrScalar, scores: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return each row's cross-entropy for the class index `y` and `scores`, shape (..., rows, classes)."""
    shifted_scores = scores - scores.max(axis=-1, keepdims=True)
    return (
        np.log(np.exp(shifted_scores).sum(axis=-1))
        - shifted_scores[..., np.arange(len(y)), y.astype(np.intp)]
    )


def _compute_softmax_gradient(y: ArrayOrScalar, scores: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the cross-entropy's gradient: softmax(`scores`) minus the one-hot class indices `y`."""
    gradient = compute_softmax(scores)
    gradient -= encode_one_hot(y, scores.shape[-1])
    return gradient


def _compute_softmax_loss_and_gradient(
    y: ArrayOrScalar, scores: ArrayOrScalar, _: float
) -> tuple[ArrayOrScalar, ArrayOrScalar]:
    """Return each row's cross-entropy for the class index `y`, and its gradient in `scores`.

    `scores` has shape (..., rows, classes). Both results are computed from one exponential.
    """
    one_hot = encode_one_hot(y, scores.shape[-1])
    shifted_scores = scores - scores.max(axis=-1, keepdims=True)
    gradient = np.exp(shifted_scores)
    exp_sum = gradient.sum(axis=-1)
    gradient /= exp_sum[..., None]
    gradient -= one_hot
    shifted_scores *= one_hot
    return np.log(exp_sum) - shifted_scores.sum(axis=-1), gradient


def _compute_softmax_curvature(y: ArrayOrScalar, scores: ArrayOrScalar, _: float) -> ArrayOrScalar:
    """Return the diagonal of the cross-entropy's Hessian: p·(1 − p), with p = softmax(`scores`)."""
    probabilities = compute_softmax(scores)
    return probabilities * (1 - probabilities)


SQUARED_ERROR = LossFunctions(_compute_squared_error_gradient, _compute_squared_error_curvature)
POISSON = LossFunctions(
    _compute_poisson_gradient,
    _compute_poisson_curvature,
    value_and_gradient=_compute_poisson_loss_and_gradient,
)
POWER = LossFunctions(
    _compute_power_gradient, _compute_power_curvature, value_and_gradient=_compute_power_loss_and_gradient
)
NONCONVEX_POWER = LossFunctions(_compute_power_gradient, _compute_power_curvature, is_convex=False)
GAMMA_INVERSE = LossFunctions(
    _compute_gamma_inverse_gradient, _compute_gamma_inverse_curvature, requires_positive_scores=True
)
GAMMA_IDENTITY = LossFunctions(
    _compute_gamma_identity_gradient,
    _compute_gamma_identity_curvature,
    is_convex=False,
    requires_positive_scores=True,
)
NEGATIVE_BINOMIAL = LossFunctions(_compute_negative_binomial_gradient, _compute_negative_binomial_curvature)
LOGIT = LossFunctions(
    _compute_logit_gradient, _compute_logit_curvature, _compute_logit_loss, _compute_logit_loss_and_gradient
)
PROBIT = LossFunctions(_compute_probit_gradient, _compute_probit_curvature, _compute_probit_loss)
CLOGLOG = LossFunctions(_compute_cloglog_gradient, _compute_cloglog_curvature, _compute_cloglog_loss)
LOGIT_PROPORTION = LossFunctions(
    _compute_logit_proportion_gradient,
    _compute_logit_curvature,
    partial(_compute_proportion_loss, _compute_logit_loss),
)
PROBIT_PROPORTION = LossFunctions(
    _compute_probit_proportion_gradient,
    _compute_probit_curvature,
    partial(_compute_proportion_loss, _compute_probit_loss),
)
CLOGLOG_PROPORTION = LossFunctions(
    _compute_cloglog_gradient,
    _compute_cloglog_curvature,
    partial(_compute_proportion_loss, _compute_cloglog_loss),
)
PINBALL = LossFunctions(_compute_pinball_gradient, _compute_pinball_curvature, compute_pinball_loss)
SOFTMAX = LossFunctions(
    _compute_softmax_gradient,
    _compute_softmax_curvature,
    _compute_softmax_loss,
    _compute_softmax_loss_and_gradient,
)
