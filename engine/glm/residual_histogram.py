"""The distribution of absolute residuals, from which the bandwidth of a smoothed loss is chosen."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats, Integers

# A positive float's leading bits are monotonic in its value. These keep 3 mantissa bits: 8 bins an octave.
_DROPPED_BITS = 49
_BIN_COUNT = 1 << (63 - _DROPPED_BITS)


@dataclass(frozen=True)
class ResidualHistogram:
    """Row counts by logarithmic bin of the absolute residual. `+` merges the histograms of shards."""

    counts: Integers

    @classmethod
    def from_residuals(cls, residuals: Floats) -> ResidualHistogram:
        """Return the histogram of the absolute values of the nonzero `residuals`."""
        bin_indices = np.abs(residuals[residuals != 0]).view(np.int64) >> _DROPPED_BITS
        return cls(np.bincount(bin_indices, minlength=_BIN_COUNT))

    def __add__(self, other: ResidualHistogram) -> ResidualHistogram:
        """Return a new histogram with the bin-wise sum of these counts and those of `other`."""
        return ResidualHistogram(self.counts + other.counts)

    @property
    def row_count(self) -> int:
        """The number of nonzero residuals."""
        return int(self.counts.sum())

    def compute_radius(self, fraction: float, interpolated_count: int = 0) -> float:
        """Return the quantile of the absolute residuals at the probability `fraction`; 1 without rows.

        The `interpolated_count` smallest residuals are omitted, because an exact quantile regression has one
        zero residual per coefficient, regardless of the error variance.
        """
        if not (row_count := self.row_count):
            return 1.0
        omitted_count = min(interpolated_count, row_count - 1)
        rank = omitted_count + fraction * (row_count - omitted_count)
        cumulative_counts = self.counts.cumsum()
        bin_index = int(cumulative_counts.searchsorted(rank))
        lower_edge, upper_edge = (np.array([bin_index, bin_index + 1], np.int64) << _DROPPED_BITS).view(
            np.float64
        )
        return float(
            upper_edge
            - (upper_edge - lower_edge) * (cumulative_counts[bin_index] - rank) / self.counts[bin_index]
        )
