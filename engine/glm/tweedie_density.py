"""The Tweedie density for a variance power between 1 and 2, which has no closed form.

The target is the sum of a Poisson number j of gamma variables, so its density is a series over j.
"""

import numpy as np

from engine.core.arrays import Floats

_TERM_COUNT = 48
_NODES_PER_UNIT = 128  # of the log of the Poisson rate
# Above this, the saddlepoint approximation is more accurate than the rounding error of the series.
_MAX_LOG_RATE = 14.0


def compute_saturated_log_density(y: Floats, dispersions: Floats, power: float) -> Floats:
    """Return the Tweedie log density of each positive `y` at a mean of `y`.

    `dispersions` has one value per row, and the variance `power` is in (1, 2). The density is a series that
    depends on a row only through its Poisson rate, so it is summed on a grid of rates and interpolated.
    """
    from scipy.interpolate import CubicSpline

    if not len(y):
        return y
    log_y = np.log(y)
    log_rates = (2 - power) * log_y - np.log(dispersions * (2 - power))
    capped_log_rates = np.minimum(log_rates, _MAX_LOG_RATE)
    first_node, last_node = np.floor(
        _NODES_PER_UNIT * np.array([capped_log_rates.min(), capped_log_rates.max()])
    )
    nodes = np.arange(first_node - 4, last_node + 6) / _NODES_PER_UNIT
    log_series = CubicSpline(nodes, _compute_log_series(nodes, power))(capped_log_rates)
    log_densities: Floats = log_series + (log_rates - capped_log_rates) / 2 - log_y
    return log_densities


def _compute_log_series(log_rates: Floats, power: float) -> Floats:
    """Return log(y × Tweedie density) at a target y equal to its mean, for the variance `power`.

    `log_rates` has the log Poisson rates at which the compound Poisson–gamma series is summed.
    """
    from scipy.special import gammaln, logsumexp

    shape, log_rates = (2 - power) / (power - 1), log_rates[:, None]
    rates = np.exp(log_rates)
    # The terms are nearly Gaussian in j, about the rate. A stride below one SD changes their sum very little.
    strides = np.maximum(np.ceil(np.sqrt(rates * (power - 1)) / 3), 1)
    counts = np.maximum(np.round(rates) - strides * _TERM_COUNT / 2, 1) + strides * np.arange(_TERM_COUNT)
    log_terms = (
        counts * (log_rates + shape * (log_rates + np.log(shape)))
        - rates * (1 + shape)
        - gammaln(counts + 1)
        - gammaln(counts * shape)
    )
    log_series: Floats = logsumexp(log_terms + np.log(strides), axis=1)
    return log_series
