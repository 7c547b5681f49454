"""The jackknife estimate of a statistic's sampling variance."""

import numpy as np

from engine.core.arrays import Floats


@np.errstate(all="ignore")
def compute_jackknife_variance(replicates: Floats) -> float:
    """Return the variance of a statistic from its `replicates`, each computed without one row or group."""
    return float((len(replicates) - 1) * replicates.var())
