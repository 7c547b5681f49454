"""The coverage of 90% prediction intervals on the held-out rows of the accuracy suite's regression tables."""

import numpy as np

from benchmarks.accuracy_suite import SUITE, load_split
from benchmarks.harness import Measurement, register_benchmark
from engine.training.pipeline import train_model

INTERVAL_LEVEL = 0.9
# With fewer held-out rows, one split's coverage per quintile has a standard error above 2 points. Such a
# table is also measured on the pooled held-out rows of several splits.
_MIN_PRECISE_ROWS = 1_000
_POOLED_SPLIT_COUNT = 20


def count_covered_rows(suite_table, seed=0, **spec_fields):
    """Train on the `seed` split of `suite_table`, and count the test targets in their 90% intervals.

    Return shape (2, 5): the covered and the total row counts in each quintile of the prediction.
    """
    split = load_split(suite_table, seed)
    predictor = train_model(split.train, suite_table.build_spec(**spec_fields)).predictor
    predictions = predictor.predict(split.test, interval=INTERVAL_LEVEL)
    actual, (lower_bounds, upper_bounds) = split.test[suite_table.target].values, predictions.intervals.T
    is_covered = (lower_bounds <= actual) & (actual <= upper_bounds)
    quintiles = np.array_split(is_covered[np.argsort(predictions.values, kind="stable")], 5)
    return np.array([[quintile.sum() for quintile in quintiles], [len(quintile) for quintile in quintiles]])


def report_coverage(workload, counts):
    """Yield the intervals' coverage in percent: overall, and its minimum and maximum over the quintiles.

    `counts` is the result of `count_covered_rows`, and `workload` labels the measurements.
    """
    covered_counts, row_counts = counts
    quintile_percentages = 100 * covered_counts / row_counts
    overall_percentage, note = (
        100 * covered_counts.sum() / row_counts.sum(),
        f"{row_counts.sum():,} rows; by fifth {quintile_percentages.round(1)}",
    )
    yield Measurement(f"{workload}, overall", overall_percentage, "%", min_value=85, max_value=95, note=note)
    yield Measurement(f"{workload}, lowest fifth", quintile_percentages.min(), "%", min_value=80)
    yield Measurement(f"{workload}, highest fifth", quintile_percentages.max(), "%", max_value=98)


@register_benchmark("interval coverage")
def benchmark_interval_coverage():
    """Measure the default model's coverage, overall and in each quintile of the prediction."""
    for suite_table in (suite_table for suite_table in SUITE if suite_table.is_regression):
        counts = count_covered_rows(suite_table)
        yield from report_coverage(suite_table.name, counts)
        if counts[1].sum() < _MIN_PRECISE_ROWS:
            counts += sum(count_covered_rows(suite_table, seed) for seed in range(1, _POOLED_SPLIT_COUNT))
            yield from report_coverage(f"{suite_table.name}, {_POOLED_SPLIT_COUNT} splits", counts)
