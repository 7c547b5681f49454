"""Comparison of counted rows with a model's reference histograms.

A histogram has drifted if its difference is both large, by the population stability index (PSI), and
significant, by a G test that allows for the sizes of both samples and for the number of histograms.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from engine.core.arrays import Integers
from engine.core.base_schema import Document
from engine.monitoring.histograms import MISSING_INDEX, UNSEEN_INDEX, Histogram, Reference

DriftStatus = Literal["stable", "drifted", "insufficient_data"]

MIN_DRIFT_PSI = 0.1
MIN_ROW_COUNT = 100
# The probability that any of a model's histograms is significant by chance.
_FAMILY_WISE_ERROR_RATE = 0.005
# A counter has advanced if this fraction of its values is in the last bin.
_MIN_ADVANCED_FRACTION = 0.9


class PredictionDrift(Document):
    """The drift of a model's predictions."""

    psi: float | None
    """The population stability index. Null under 100 rows, or if the model has no reference."""
    status: DriftStatus


class InputDrift(Document):
    """The drift of one of a model's inputs."""

    name: str
    psi: float | None
    """The population stability index. Null under 100 rows, or if the model has no reference."""
    missing_rate: float | None
    """The fraction of the rows without a value. Null if there are no rows."""
    unseen_rate: float | None
    """The fraction of the rows with a level that training didn't have, or a text without a known word."""
    status: DriftStatus
    is_time_index: bool
    """Whether it is a date, a year or a counter that has advanced as expected, which is not drift."""


class Drift(Document):
    """The drift of some rows from a model's training rows."""

    rows: int
    status: DriftStatus
    """`drifted` if any input or the prediction has."""
    prediction: PredictionDrift
    inputs: list[InputDrift]

    @property
    def drifted_inputs(self) -> list[str]:
        """The names of the inputs whose status is `drifted`."""
        return [input_drift.name for input_drift in self.inputs if input_drift.status == "drifted"]


class _Difference(NamedTuple):
    """The difference of two histograms, and the row count of the smaller one."""

    psi: float
    p_value: float
    min_row_count: int

    def get_status(self, significance_level: float) -> DriftStatus:
        """Return `drifted`, `stable` or, if there is no drift but too few rows, `insufficient_data`.

        Drift requires a population stability index of at least `MIN_DRIFT_PSI`, and a p-value below
        `significance_level`.
        """
        if self.psi >= MIN_DRIFT_PSI and self.p_value < significance_level:
            return "drifted"
        return "stable" if self.min_row_count >= MIN_ROW_COUNT else "insufficient_data"


def compute_drift(reference: Reference, count_vector: Integers) -> Drift:
    """Return the drift status and population stability index (PSI) of each input and of the prediction.

    `count_vector`, from `Reference.count_rows`, has the histogram counts of the rows to compare with the
    training histograms in `reference`.
    """
    row_count = int(count_vector[0])
    *input_counts, prediction_counts = reference.split_count_vector(count_vector)
    significance_level = _FAMILY_WISE_ERROR_RATE / len(reference.histograms)
    inputs = [
        _compute_input_drift(histogram, counts, row_count, significance_level)
        for histogram, counts in zip(reference.inputs, input_counts, strict=True)
    ]
    has_drifted_input = any(input_drift.status == "drifted" for input_drift in inputs)
    prediction = PredictionDrift(psi=None, status="insufficient_data")
    if reference.prediction.counts and row_count >= MIN_ROW_COUNT:
        difference = _compare_predictions(reference, prediction_counts)
        # A time index shifts the prediction through the model's trend and cycles, even with stable inputs.
        if not has_drifted_input and any(input_drift.is_time_index for input_drift in inputs):
            difference = difference._replace(p_value=1.0)
        prediction = PredictionDrift(psi=difference.psi, status=difference.get_status(significance_level))
    status = "drifted" if has_drifted_input else prediction.status
    return Drift(rows=row_count, status=status, prediction=prediction, inputs=inputs)


def _compute_input_drift(
    histogram: Histogram, counts: Integers, row_count: int, significance_level: float
) -> InputDrift:
    """Return one input's drift: its population stability index, status, and missing and unseen rates.

    The bin `counts` of `row_count` rows are compared with the training `histogram` at `significance_level`.
    """
    bin_counts = counts[:MISSING_INDEX]
    is_advanced_counter = histogram.time_index == "counter" and bool(
        bin_counts[-1] > _MIN_ADVANCED_FRACTION * bin_counts.sum()
    )
    psi: float | None = None
    status: DriftStatus = "insufficient_data"
    if histogram.counts and row_count >= MIN_ROW_COUNT:
        differences = _list_input_differences(np.array(histogram.counts), counts, is_advanced_counter)
        statuses = [difference.get_status(significance_level) for difference in differences]
        psi = max(difference.psi for difference in differences)
        status = "drifted" if "drifted" in statuses else statuses[0]
    return InputDrift(
        name=histogram.name,
        psi=psi,
        missing_rate=counts[MISSING_INDEX] / row_count if row_count else None,
        unseen_rate=counts[UNSEEN_INDEX] / row_count if row_count else None,
        status=status,
        is_time_index=is_advanced_counter or histogram.time_index == "date",
    )


def _list_input_differences(
    reference_counts: Integers, counts: Integers, should_merge_bins: bool
) -> list[_Difference]:
    """Return the drift statistics of one input's histogram `counts` against `reference_counts`.

    The first result compares the bins or, with `should_merge_bins`, only the missing fraction. A second
    compares the fraction of unseen values, if that has increased.
    """
    count_matrix = np.array([reference_counts, counts])
    bin_counts, row_counts = count_matrix[:, :UNSEEN_INDEX], count_matrix[:, :UNSEEN_INDEX].sum(axis=1)

    def compare_fractions(index: int) -> _Difference:
        """Return the drift statistics of the reference and the new fraction of rows in the bin `index`."""
        return _compare_counts(np.column_stack([count_matrix[:, index], row_counts - count_matrix[:, index]]))

    differences = [compare_fractions(MISSING_INDEX) if should_merge_bins else _compare_counts(bin_counts)]
    reference_unseen_rate, unseen_rate = count_matrix[:, UNSEEN_INDEX] / row_counts
    if unseen_rate > reference_unseen_rate:
        differences.append(compare_fractions(UNSEEN_INDEX))
    return differences


def _compare_predictions(reference: Reference, counts: Integers) -> _Difference:
    """Return the drift statistics of the prediction histogram `counts` against `reference`.

    Of the training and the held-out predictions, the one with the lower population stability index is used.
    Both are needed: a flexible model has more extreme predictions on its training rows than on new rows, and
    the tree of a validation split has different leaf values from the tree that is saved.
    """
    candidates: Sequence[list[int]] = (reference.prediction.counts, reference.held_out_prediction_counts)
    differences = [
        _compare_counts(np.array([reference_counts, counts])[:, :UNSEEN_INDEX])
        for reference_counts in candidates
        if reference_counts
    ]
    return min(differences)._replace(min_row_count=differences[0].min_row_count)


def _compare_counts(count_matrix: Integers) -> _Difference:
    """Return the population stability index (PSI) and G test of `count_matrix`, shape (2 samples, bins).

    PSI is Σ (q − p) ln(q / p) over the bins' proportions p and q, each floored at 0.5 / the smaller sample's
    row count.
    """
    counts = count_matrix[:, count_matrix.any(axis=0)].astype(np.float64)
    row_counts = counts.sum(axis=1, keepdims=True)
    min_row_count = int(row_counts.min())
    reference_proportions, proportions = np.maximum(counts / row_counts, 0.5 / min_row_count)
    psi = (proportions - reference_proportions) @ np.log(proportions / reference_proportions)
    expected_counts = row_counts * counts.sum(axis=0) / row_counts.sum()
    g_statistic = 2 * np.sum(counts * np.log(np.maximum(counts, 1) / expected_counts))
    p_value = compute_chi_square_tail(float(g_statistic), counts.shape[1] - 1)
    return _Difference(float(psi), p_value, min_row_count)


def compute_chi_square_tail(statistic: float, degrees_of_freedom: int) -> float:
    """Return P(χ² > `statistic`) at `degrees_of_freedom`, by the Wilson–Hilferty approximation.

    The approximation avoids importing SciPy.
    """
    if statistic <= 0 or not degrees_of_freedom:
        return 1.0
    variance = 2 / (9 * degrees_of_freedom)
    z_score = (math.cbrt(statistic / degrees_of_freedom) - 1 + variance) / math.sqrt(variance)
    return math.erfc(z_score / math.sqrt(2)) / 2
