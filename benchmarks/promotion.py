"""Promotion's false rejection rate on valid data and its detection rate on corrupted data, over seeds."""

from collections import Counter

import numpy as np

from benchmarks.harness import Measurement, register_benchmark
from engine.promotion.results import MAX_STANDARD_ERRORS
from engine.promotion.scores import compare_validation_scores
from engine.spec.training import TrainingSpec
from tests.support.retraining import assess_retraining, corrupt_columns, generate_customers

_SEED_COUNT = 100
_TIME_VALIDATION = {"validation": {"kind": "time", "column": "week"}, "exclude": ["week"]}
# By label: the old and the new row counts, the arguments of `generate_customers`, and the spec's fields.
_SCENARIOS = {
    "churn, 1,000 + 200": (1_000, 200, {}, {}),
    "churn, 5,000 + 500": (5_000, 500, {}, {}),
    "churn, 2,000 + 50": (2_000, 50, {}, {}),
    "churn by AUC, 3,000 + 300": (3_000, 300, {}, {"metric": "auc"}),
    "churn with 30 noise columns, 3,000 + 300": (3_000, 300, {"noise_column_count": 30}, {}),
    "churn by a tree, 3,000 + 300": (3_000, 300, {}, {"model": {"kind": "tree"}}),
    "regression, 5,000 + 500": (5_000, 500, {"is_binary": False}, {}),
    "drifting regression in time order, 5,000 + 250": (5_000, 250, {"is_binary": False}, _TIME_VALIDATION),
}


def simulate_retraining(label, seed, corruption=None):
    """Simulate one retraining of `_SCENARIOS[label]` from `seed`, with `corruption` applied to the new rows.

    Return, by name, whether a data check failed, whether promotion is rejected, and whether the candidate is
    worse by over two standard errors.
    """
    old_row_count, new_row_count, table_options, spec_fields = _SCENARIOS[label]
    rng = np.random.default_rng(seed)
    columns = generate_customers(rng, old_row_count + new_row_count, **table_options)
    if spec_fields is _TIME_VALIDATION:
        columns["week"] = np.arange(old_row_count + new_row_count) // new_row_count
        columns["y"] += 0.1 * columns["week"]
    old_columns = {name: values[:old_row_count] for name, values in columns.items()}
    new_columns = corrupt_columns(
        rng, {name: values[old_row_count:] for name, values in columns.items()}, corruption
    )
    assessment, candidate_model, live_model = assess_retraining(
        old_columns, [new_columns], TrainingSpec(target="y", **spec_fields)
    )
    comparison = assessment.comparison or compare_validation_scores(
        candidate_model.record,
        candidate_model.predictor.target_encoding,
        live_model.record,
        live_model.predictor.target_encoding,
    )
    return {
        "marked": bool(assessment.data_failures),
        "refused": bool(
            assessment.data_failures or comparison.is_candidate_worse or assessment.correlation < 0
        ),
        "over two standard errors": comparison.deficit > MAX_STANDARD_ERRORS * comparison.std_error,
    }


def count_outcomes(label, seed_count, corruption=None):
    """Run `simulate_retraining(label, seed, corruption)` for `seed_count` seeds, and count its outcomes.

    Return, for each key of its result, the number of runs in which the value is true.
    """
    outcomes = (simulate_retraining(label, seed, corruption) for seed in range(seed_count))
    return Counter(name for outcome in outcomes for name, is_met in outcome.items() if is_met)


@register_benchmark("promotion, false refusals", is_slow=True)
def benchmark_false_rejections():
    """Measure the rejection rate of retrains whose new and old rows have the same distribution."""
    for label in _SCENARIOS:
        outcome_counts = count_outcomes(label, _SEED_COUNT)
        note = f"of {_SEED_COUNT} seeds: {dict(outcome_counts)}"
        yield Measurement(
            f"false refusals, {label}",
            100 * outcome_counts["refused"] / _SEED_COUNT,
            "%",
            max_value=3,
            note=note,
        )


@register_benchmark("promotion, corrupted weeks")
def benchmark_corruption_detection():
    """Measure the data checks' detection rate for appended rows that are shuffled, inverted or rescaled."""
    seed_count = _SEED_COUNT // 2
    for label in ("churn, 1,000 + 200", "churn, 5,000 + 500", "regression, 5,000 + 500"):
        for corruption in ("shuffled", "inverted", "cents"):
            percentage = 100 * count_outcomes(label, seed_count, corruption)["marked"] / seed_count
            yield Measurement(f"{corruption} week marked, {label}", percentage, "%", min_value=90)
