"""Tests of count prediction intervals against SciPy's quantiles."""

import numpy as np
import pytest
from scipy import stats

from engine.prediction.intervals import compute_count_intervals


@pytest.mark.parametrize("level", [0.5, 0.9, 0.999])
def test_count_intervals_of_poisson_and_negative_binomial_match_scipy_quantiles(level):
    mean = np.geomspace(1e-3, 1e6, 40)
    tail_probabilities = np.array([[1 - level], [1 + level]]) / 2
    expected = np.c_[
        stats.poisson.ppf(tail_probabilities, mean), stats.nbinom.ppf(tail_probabilities, 2, 2 / (2 + mean))
    ].T
    np.testing.assert_array_equal(
        compute_count_intervals(np.r_[mean, mean], np.r_[mean, mean + mean**2 / 2], level), expected
    )
