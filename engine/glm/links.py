"""Link functions η = g(μ) and their inverses. Every inverse is finite for any score η.

The elementwise inverses use only arithmetic, ufuncs and each other, so Numba compiles them unchanged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import exp
from statistics import NormalDist
from typing import Any

import numpy as np

from engine.core.arrays import Floats

ArrayOrScalar = Any  # an array or, inside a Numba kernel, one float

# Small enough that a mean can be squared, weighted and summed without overflow.
MAX_EXPONENT = 200.0
MIN_POSITIVE = 1e-80
# Implementations of exp differ in the last digit, so a cap is detected from slightly below it.
_CAP_MARGIN = 1 - 1e-12

# Φ(−x)·exp(x²/2) for x ≥ 0 as a ratio of polynomials, highest power first, fitted to a relative error
# of 5e-16. Neither NumPy nor most SQL dialects have an error function.
_TAIL_NUMERATOR = (
    1.9311931840282618e-06,
    4.9167061273393455e-05,
    0.0006187061522341028,
    0.00495970166023407,
    0.02765137751996801,
    0.11068260389267481,
    0.3178333328188269,
    0.6333620617540202,
    0.8015612405897634,
    0.5,
)
_TAIL_DENOMINATOR = (
    4.840783438859912e-06,
    0.0001232435459683978,
    0.0015557071183191044,
    0.012555371960916046,
    0.07085290951895035,
    0.28962578442269193,
    0.8629484621123531,
    1.841410561957537,
    2.682450572686286,
    2.4010070419823486,
    1.0,
)


@dataclass(frozen=True)
class Link:
    """A link function, its inverse, and the inverse as a formula for model export."""

    name: str
    forward: Callable[[Floats], Floats]  # η = g(μ), for initial values
    inverse: Callable[[ArrayOrScalar], ArrayOrScalar]
    inverse_formula: str | None  # `inverse` as an expression in `score`; None if it is not elementwise
    max_mean: float = np.inf  # a mean this large is the cap in `inverse`, and not the score's true mean


def apply_identity(values: ArrayOrScalar) -> ArrayOrScalar:
    """Return `values` unchanged."""
    return values


def clip_magnitude(values: ArrayOrScalar, max_magnitude: float) -> ArrayOrScalar:
    """Clip `values` to [−`max_magnitude`, `max_magnitude`]."""
    return np.minimum(np.maximum(values, -max_magnitude), max_magnitude)


def compute_clipped_exp(score: ArrayOrScalar) -> ArrayOrScalar:
    """Return exp(`score`), with `score` clipped to ±MAX_EXPONENT."""
    return np.exp(clip_magnitude(score, MAX_EXPONENT))


def compute_reciprocal(values: ArrayOrScalar) -> ArrayOrScalar:
    """Return 1 / `values`, with magnitudes below MIN_POSITIVE clamped to it."""
    return 1 / np.copysign(np.maximum(np.abs(values), MIN_POSITIVE), values)


def compute_sigmoid(score: ArrayOrScalar) -> ArrayOrScalar:
    """Return 1 / (1 + exp(−`score`)), the inverse of the logit link."""
    return 1 / (1 + compute_clipped_exp(-score))


def compute_scaled_normal_tail(magnitude: ArrayOrScalar) -> ArrayOrScalar:
    """Return the standard normal upper tail area at x = `magnitude`, times exp(x²/2).

    `magnitude` must be in [0, 1e20]. The result decays as 1/x, so it never underflows.
    """
    numerator, denominator = 0.0 * magnitude, 0.0 * magnitude
    for coefficient in _TAIL_NUMERATOR:
        numerator = numerator * magnitude + coefficient
    for coefficient in _TAIL_DENOMINATOR:
        denominator = denominator * magnitude + coefficient
    return numerator / denominator


def compute_normal_cdf(score: ArrayOrScalar) -> ArrayOrScalar:
    """Return Φ(`score`), the inverse of the probit link."""
    magnitude = np.minimum(np.abs(score), 37.0)
    tail_probability = compute_scaled_normal_tail(magnitude) * np.exp(-magnitude * magnitude / 2)
    return (score < 0) * tail_probability + (score >= 0) * (1 - tail_probability)


def compute_gumbel_cdf(score: ArrayOrScalar) -> ArrayOrScalar:
    """Return 1 − exp(−exp(`score`)), the inverse of the complementary log-log link."""
    return -np.expm1(-compute_clipped_exp(score))


def compute_softmax(scores: ArrayOrScalar) -> ArrayOrScalar:
    """Return the softmax of `scores` over the last axis."""
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def _compute_logit(mean: ArrayOrScalar) -> ArrayOrScalar:
    """Return the logit link of the probability μ = `mean`: log(μ / (1 − μ))."""
    return np.log(mean) - np.log1p(-mean)


def _compute_probit(mean: ArrayOrScalar) -> ArrayOrScalar:
    """Return the probit link of the probability `mean`: its standard normal quantile."""
    return np.vectorize(NormalDist().inv_cdf)(mean)


def _compute_cloglog(mean: ArrayOrScalar) -> ArrayOrScalar:
    """Return the complementary log-log link of the probability μ = `mean`: log(−log(1 − μ))."""
    return np.log(-np.log1p(-mean))


def _build_normal_cdf_formula() -> str:
    """Return `compute_normal_cdf` as a formula in the variable `score`."""
    magnitude = "min(abs(score), 37.0)"

    def format_horner_polynomial(coefficients: Sequence[float]) -> str:
        """Format `coefficients` (highest power first) as a polynomial in `magnitude`, in Horner form."""
        return reduce(
            lambda higher_terms, coefficient: f"({higher_terms} * {magnitude} + {coefficient})",
            map(repr, coefficients),
        )

    numerator, denominator = map(format_horner_polynomial, (_TAIL_NUMERATOR, _TAIL_DENOMINATOR))
    tail_formula = f"{numerator} / {denominator} * exp(-0.5 * {magnitude} * {magnitude})"
    return f"{tail_formula} if score < 0 else 1 - {tail_formula}"


_CLIPPED_SCORE_FORMULA = f"min(max(score, {-MAX_EXPONENT}), {MAX_EXPONENT})"

LINKS = {
    link.name: link
    for link in (
        Link("identity", apply_identity, apply_identity, "score"),
        Link(
            "log",
            np.log,
            compute_clipped_exp,
            f"exp({_CLIPPED_SCORE_FORMULA})",
            _CAP_MARGIN * exp(MAX_EXPONENT),
        ),
        Link(
            "inverse",
            compute_reciprocal,
            compute_reciprocal,
            f"1 / (min(score, -{MIN_POSITIVE}) if score < 0 else max(score, {MIN_POSITIVE}))",
            _CAP_MARGIN / MIN_POSITIVE,
        ),
        Link("logit", _compute_logit, compute_sigmoid, f"1 / (1 + exp(-{_CLIPPED_SCORE_FORMULA}))"),
        Link("probit", _compute_probit, compute_normal_cdf, _build_normal_cdf_formula()),
        # The cap keeps the outer exp from underflowing, which is an error in PostgreSQL.
        Link(
            "cloglog",
            _compute_cloglog,
            compute_gumbel_cdf,
            f"1 - exp(-exp(min(max(score, {-MAX_EXPONENT}), 5.0)))",
        ),
        Link("softmax", np.log, compute_softmax, None),
    )
}
