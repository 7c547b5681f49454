"""The exponential families, and the registry of all families. SciPy is imported lazily, for fast startup."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from engine.core.arrays import Floats
from engine.core.errors import EngineError
from engine.glm import losses
from engine.glm.family import Family, LikelihoodTotals
from engine.glm.links import LINKS, MIN_POSITIVE, ArrayOrScalar, Link
from engine.glm.losses import LossFunctions
from engine.glm.quantile_families import Quantile
from engine.glm.tweedie_density import compute_saturated_log_density


class Gaussian(Family):
    """Normal distribution: V(μ) = 1."""

    name = "gaussian"
    losses_by_link = {"identity": losses.SQUARED_ERROR, "log": losses.NONCONVEX_POWER}
    has_estimated_dispersion = True

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the squared error (`y` − `mean`)²."""
        return (y - mean) ** 2

    def compute_variance(self, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return 1 for each `mean`: the variance is constant."""
        return np.ones_like(mean)

    def compute_separation_signs(self, y: Floats) -> Floats:
        """Return the direction in which each row's score can diverge while its loss decreases.

        It is 0 (none) for every row under the identity link. Under the log link it is −1 where `y` ≤ 0.
        """
        return np.zeros_like(y) if self.is_least_squares else super().compute_separation_signs(y)

    def compute_saturated_log_likelihood(self, y: Floats, weights: Floats) -> Floats:
        """Return each row's constant term of the normal log-likelihood: log(`weights`) / 2."""
        return np.log(weights) / 2

    def compute_log_likelihood(self, totals: LikelihoodTotals) -> float | None:
        """Return the log-likelihood at the maximum-likelihood variance, or None for an exact fit."""
        if totals.deviance <= 0:
            return None
        return totals.saturated_log_likelihood - totals.row_count / 2 * (
            math.log(math.tau * totals.deviance / totals.row_count) + 1
        )

    def validate_target_range(self, minimum: float, maximum: float, column: str) -> None:
        """Raise `target_out_of_range` under the log link if the `maximum` of the target `column` is ≤ 0."""
        if maximum <= 0 and not self.is_least_squares:
            self._raise_target_out_of_range(column, "is never positive", "some values above 0")


class Binomial(Family):
    """Bernoulli distribution for two classes: V(μ) = μ(1 − μ)."""

    name = "binomial"
    losses_by_link = {"logit": losses.LOGIT, "probit": losses.PROBIT, "cloglog": losses.CLOGLOG}
    mean_range = (0.0, 1.0)
    is_classification = True

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return −2·log P(`y`) for a 0/1 `y` with the success probability `mean`."""
        return -2 * _compute_clamped_log(np.abs(1 - y - mean))

    def compute_variance(self, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the Bernoulli variance μ·(1 − μ) at the probability μ = `mean`."""
        return mean * (1 - mean)

    def compute_separation_signs(self, y: Floats) -> Floats:
        """Return the direction in which each row's score can diverge while its loss decreases.

        It is 1 where the binary target `y` is 1, and −1 where it is 0.
        """
        return 2 * y - 1

    def validate_target_range(self, minimum: float, maximum: float, column: str) -> None:
        """Accept any `minimum` and `maximum` of the target `column`, which is encoded as class indices."""


class BinomialProportion(Binomial):
    """The fraction of successes in a number of trials, which is the row's weight."""

    losses_by_link = {
        "logit": losses.LOGIT_PROPORTION,
        "probit": losses.PROBIT_PROPORTION,
        "cloglog": losses.CLOGLOG_PROPORTION,
    }
    is_classification = False
    is_proportion = True

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return twice the Kullback–Leibler divergence of Bernoulli(`y`) from Bernoulli(`mean`)."""
        return 2 * (
            y * (_compute_clamped_log(y) - _compute_clamped_log(mean))
            + (1 - y) * (_compute_clamped_log(1 - y) - _compute_clamped_log(1 - mean))
        )

    def compute_separation_signs(self, y: Floats) -> Floats:
        """Return the direction in which each row's score can diverge while its loss decreases.

        It is 1 where the proportion `y` is 1, −1 where it is 0, and 0 (none) between them.
        """
        return (y >= 1).astype(np.float64) - (y <= 0)

    def compute_saturated_log_likelihood(self, y: Floats, weights: Floats) -> Floats:
        """Return the log probability of `weights`·`y` successes in `weights` trials, at a mean of `y`."""
        from scipy.special import betaln, xlogy

        successes, failures = weights * y, weights * (1 - y)
        log_binomial_coefficient = -betaln(successes + 1, failures + 1) - np.log1p(weights)
        log_likelihood: Floats = log_binomial_coefficient + xlogy(successes, y) + xlogy(failures, 1 - y)
        return log_likelihood

    def validate_target_range(self, minimum: float, maximum: float, column: str) -> None:
        """Raise `target_out_of_range` unless the `minimum` and `maximum` of `column` are in [0, 1]."""
        if minimum < 0 or maximum > 1:
            violation = f"contains {minimum if minimum < 0 else maximum:g}"
            self._raise_target_out_of_range(column, violation, "proportions from 0 to 1")


class Multinomial(Binomial):
    """Categorical distribution with the softmax link and one score per class."""

    name = "multinomial"
    losses_by_link = {"softmax": losses.SOFTMAX}
    has_score_per_class = True

    def make_hessian_product(self, y: Floats, scores: Floats, weights: Floats) -> Callable[[Floats], Floats]:
        """Return a function that multiplies directions (rows, classes) by each row's weighted Hessian.

        The Hessian is that of the softmax loss at `scores`, times the row `weights`. It is independent of
        `y`.
        """
        probabilities = self.compute_mean(scores)

        def multiply_by_hessian(score_directions: Floats) -> Floats:
            """Return the product of each row's weighted Hessian with its row of `score_directions`.

            The Hessian is diag(p) − ppᵀ, where p has the row's class probabilities.
            """
            product: Floats = (
                score_directions - np.einsum("ik,ik->i", probabilities, score_directions)[:, None]
            )
            product *= probabilities
            product *= weights[:, None]
            return product

        return multiply_by_hessian

    def compute_squared_pearson_residuals(self, y: Floats, mean: Floats) -> Floats:
        """Return (1 − p) / p, where p is the probability in `mean` of the observed class `y`."""
        squared_residuals: Floats = np.expm1(self.compute_deviance(y, mean) / 2)
        return squared_residuals

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return −2·log of the probability in `mean`, shape (..., rows, classes), of the class index `y`."""
        return -2 * _compute_clamped_log(mean[..., np.arange(len(y)), y.astype(np.intp)])


class Poisson(Family):
    """Poisson distribution for counts: V(μ) = μ."""

    name = "poisson"
    losses_by_link = {"log": losses.POISSON}
    is_count = True

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return each row's Poisson unit deviance, 2·(`y`·log(`y` / `mean`) − `y` + `mean`)."""
        return _compute_power_deviance(y, mean, 1.0)

    def compute_variance(self, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the Poisson variance function V(μ) = μ at μ = `mean`."""
        return mean

    def compute_saturated_log_likelihood(self, y: Floats, weights: Floats) -> Floats:
        """Return `weights` times the Poisson log probability of `y` at a mean of `y`."""
        from scipy.special import gammaln

        log_likelihood: Floats = weights * (y * _compute_clamped_log(y) - y - gammaln(y + 1))
        return log_likelihood


class Gamma(Family):
    """Gamma distribution for positive targets: V(μ) = μ²."""

    name = "gamma"
    losses_by_link = {"log": losses.POWER, "inverse": losses.GAMMA_INVERSE, "identity": losses.GAMMA_IDENTITY}
    has_estimated_dispersion = True

    def __init__(self, link: Link) -> None:
        """Initialise the gamma family with the link function `link` and a variance power of 2."""
        super().__init__(link, 2.0)  # the variance power

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return each row's gamma unit deviance, 2·(`y` / `mean` − 1 − log(`y` / `mean`))."""
        return _compute_power_deviance(y, mean, 2.0)

    def compute_variance(self, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the gamma variance function V(μ) = μ² at μ = `mean`."""
        return mean * mean

    def compute_saturated_log_likelihood(self, y: Floats, weights: Floats) -> Floats:
        """Return each row's constant term of the gamma log-likelihood: −`weights`·log(`y`)."""
        return -weights * np.log(y)

    def compute_log_likelihood(self, totals: LikelihoodTotals) -> float | None:
        """Return the log-likelihood of a fit from its `totals`; None for an exact fit.

        The dispersion is estimated as the deviance divided by the total weight, as in R.
        """
        if totals.deviance <= 0:
            return None
        shape = totals.total_weight / totals.deviance
        return totals.saturated_log_likelihood + totals.total_weight * (
            shape * (math.log(shape) - 1) - math.lgamma(shape) - 0.5
        )

    def validate_target_range(self, minimum: float, maximum: float, column: str) -> None:
        """Raise `target_out_of_range` unless the `minimum` of the target `column` is positive."""
        if minimum <= 0:
            self._raise_target_out_of_range(column, f"contains {minimum:g}", "values above 0")


class Tweedie(Family):
    """Tweedie distribution: V(μ) = μ^power, for `power` in [1, 3]."""

    name = "tweedie"
    losses_by_link = {"log": losses.POWER}
    parameter_name = "power"
    estimation_range = (1.05, 1.99)  # the density needs a power below 2, and is multimodal near 1
    has_estimated_dispersion = True

    def __init__(self, link: Link, power: float) -> None:
        """Initialise the family with `link` and the variance `power`.

        Raise `invalid_family` unless `power` is in [1, 3].
        """
        if not 1 <= power <= 3:
            raise EngineError(
                "invalid_family",
                f"`power` is {power:.15g}, but must be from 1 (Poisson) to 3 (inverse Gaussian). "
                "Use a value between 1 and 2 for a non-negative target with exact zeros.",
            )
        super().__init__(link, power)

    @property
    def loss_functions(self) -> LossFunctions:
        """The Tweedie loss and its derivatives, marked as non-convex if the variance power exceeds 2."""
        return losses.NONCONVEX_POWER if self.parameter > 2 else losses.POWER

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the unit deviance of `y` from `mean` at the variance power `self.parameter`."""
        return _compute_power_deviance(y, mean, self.parameter)

    def compute_variance(self, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the Tweedie variance function V(μ) = μ^p at μ = `mean`, with p = `self.parameter`."""
        return mean**self.parameter

    def compute_saturated_log_density(self, y: Floats, precisions: Floats) -> Floats:
        """Return the Tweedie log density of each positive `y` at a mean of `y`, and 0 where `y` is 0.

        `precisions` has each row's weight divided by the dispersion.
        """
        log_densities, is_positive = np.zeros_like(y), y > 0
        log_densities[is_positive] = compute_saturated_log_density(
            y[is_positive], 1 / precisions[is_positive], self.parameter
        )
        return log_densities

    def compute_log_likelihood(self, totals: LikelihoodTotals) -> None:
        """Return None, because the Tweedie density has no closed form."""

    def validate_target_range(self, minimum: float, maximum: float, column: str) -> None:
        """Raise `target_out_of_range` if the `minimum` or `maximum` of the target `column` is invalid.

        The target must be non-negative and not all zeros. At a variance power of 2 or more it must be
        positive.
        """
        if self.parameter >= 2 and minimum <= 0:
            self._raise_target_out_of_range(
                column, f"contains {minimum:g}", "values above 0 when `power` is 2 or more"
            )
        super().validate_target_range(minimum, maximum, column)


class NegativeBinomial(Family):
    """Negative binomial (NB2) distribution for overdispersed counts: V(μ) = μ + αμ²."""

    name = "negative_binomial"
    losses_by_link = {"log": losses.NEGATIVE_BINOMIAL}
    parameter_name = "alpha"
    estimation_range = (1e-8, 1e4)
    is_count = True

    def compute_deviance(self, y: ArrayOrScalar, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the unit deviance of `y` from `mean` at the overdispersion `self.parameter`."""
        alpha = self.parameter
        log_ratio = np.log1p(alpha * y) - np.log1p(alpha * np.maximum(mean, 0.0))
        return 2 * (y * (_compute_clamped_log(y) - _compute_clamped_log(mean)) - (y + 1 / alpha) * log_ratio)

    def compute_variance(self, mean: ArrayOrScalar) -> ArrayOrScalar:
        """Return the variance function V(μ) = μ + αμ² at μ = `mean`, with α = `self.parameter`."""
        return mean * (1 + self.parameter * mean)

    def compute_saturated_log_likelihood(self, y: Floats, weights: Floats) -> Floats:
        """Return `weights` times the negative binomial log probability of `y` at a mean of `y`."""
        from scipy.special import betaln

        inverse_alpha = 1 / self.parameter
        log_binomial_coefficient = -betaln(inverse_alpha, y + 1) - np.log(inverse_alpha + y)
        log_likelihood: Floats = weights * (
            log_binomial_coefficient
            + y * _compute_clamped_log(y / inverse_alpha)
            - (y + inverse_alpha) * np.log1p(y / inverse_alpha)
        )
        return log_likelihood


FAMILIES: Mapping[str, type[Family]] = {
    family.name: family
    for family in (Gaussian, Binomial, Multinomial, Poisson, Gamma, Tweedie, NegativeBinomial, Quantile)
}


def make_family(
    name: str,
    link: str | None = None,
    power: float | None = None,
    alpha: float | None = None,
    quantile: float | None = None,
    proportions: bool = False,
) -> Family:
    """Construct the family `name` with `link` (default: its first) and its `power`, `alpha` or `quantile`.

    With `proportions`, the binomial's target is a fraction instead of a class.
    Raise `invalid_family` or `invalid_link` for an unsupported combination.
    """
    if name not in FAMILIES:
        raise EngineError(
            "invalid_family", f"There is no family {name!r}. Choose from {', '.join(FAMILIES)}."
        )
    if proportions and name != BinomialProportion.name:
        raise EngineError(
            "invalid_family", f"`proportions` needs the binomial family, but `family` is {name}."
        )
    family_type = BinomialProportion if proportions else FAMILIES[name]
    link = link or next(iter(family_type.losses_by_link))
    if link not in family_type.losses_by_link:
        raise EngineError(
            "invalid_link",
            f"The {name} family has no `link` {link!r}. Choose from {', '.join(family_type.losses_by_link)}.",
        )
    provided_options = {
        option: value
        for option, value in (("power", power), ("alpha", alpha), ("quantile", quantile))
        if value is not None
    }
    if unsupported_options := sorted(provided_options.keys() - {family_type.parameter_name}):
        raise EngineError(
            "invalid_family",
            f"The {name} family does not accept `{unsupported_options[0]}`. Remove that option.",
        )
    if quantile is not None and not 0 < quantile < 1:
        raise EngineError(
            "invalid_family", f"`quantile` is {quantile:.15g}, but must be above 0 and below 1."
        )
    if family_type.parameter_name is None:
        return family_type(LINKS[link])
    if not provided_options.get(family_type.parameter_name, 0) > 0:
        raise EngineError(
            "invalid_family", f"The {name} family requires a positive `{family_type.parameter_name}`."
        )
    return family_type(LINKS[link], float(provided_options[family_type.parameter_name]))


def _compute_clamped_log(values: ArrayOrScalar) -> ArrayOrScalar:
    """Return log(max(`values`, MIN_POSITIVE)), which is finite at 0."""
    return np.log(np.maximum(values, MIN_POSITIVE))


def _compute_power_deviance(y: ArrayOrScalar, mean: ArrayOrScalar, power: float) -> ArrayOrScalar:
    """Return the unit deviance of the Tweedie family with variance function μ^`power`."""
    mean = np.maximum(mean, MIN_POSITIVE)
    if power == 1:
        return 2 * (y * _compute_clamped_log(y / mean) + (mean - y))
    if power == 2:
        ratio = y / mean
        return 2 * (ratio - 1 - np.log(ratio))
    two_minus_power, one_minus_power = 2 - power, 1 - power
    return 2 * (
        y**two_minus_power / (two_minus_power * one_minus_power)
        + mean**one_minus_power * (mean / two_minus_power - y / one_minus_power)
    )
