"""Tests that `no_better_than_baseline` doesn't depend on the seed of a single holdout."""

import numpy as np
import pytest

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

EARLY_STOPPING = {"solver": {"kind": "batch_gd", "early_stopping": {"patience": 3}}}


def train_on_holdout(true_coefficient, **spec):
    """Return the record of a holdout fit to 1,000 rows of y = `true_coefficient` × x + noise."""
    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    table = Table.from_arrays({"x": x, "y": true_coefficient * x + noise, "site": np.arange(1000) % 4})
    fields = {"target": "y", "features": ["x"], "validation": {"kind": "holdout"}} | spec
    return train_model(table, TrainingSpec.model_validate(fields)).record


def collect_baseline_flags(true_coefficient, **spec):
    """Return the set of booleans, over 12 seeds, of whether a fit reports `no_better_than_baseline`.

    `true_coefficient` and `spec` are passed to `train_on_holdout`.
    """
    return {
        "no_better_than_baseline"
        in [
            diagnostic.code
            for diagnostic in train_on_holdout(true_coefficient, seed=seed, **spec).diagnostics
        ]
        for seed in range(12)
    }


@pytest.mark.parametrize("spec", [{}, {"refit": False}, {"model": EARLY_STOPPING}])
def test_no_better_than_baseline_diagnostic_on_weak_signal_is_absent_for_all_seeds(spec):
    assert collect_baseline_flags(0.2, cross_validate_baseline=False, **spec) == {False, True}
    assert collect_baseline_flags(0.2, **spec) == {False}


def test_no_better_than_baseline_diagnostic_on_zero_signal_is_reported_for_all_seeds():
    assert collect_baseline_flags(0) == {True}


def test_baseline_margin_of_inconclusive_holdout_equals_k_fold_margin_and_fit_is_unchanged():
    """An inconclusive holdout comparison with the baseline is redone by k-fold, without changing the fit."""
    record = train_on_holdout(0.2, seed=5)
    legacy_spec = record.spec.model_dump(exclude={"cross_validate_baseline"})
    legacy_record = train_on_holdout(0.2, **legacy_spec)
    k_fold_record = train_on_holdout(0.2, validation={"kind": "kfold"})
    assert record.metrics.baseline_margin == k_fold_record.metrics.baseline_margin
    assert record.metrics.holdout_margin == legacy_record.metrics.baseline_margin
    assert (record.theta, record.metrics.validation) == (
        legacy_record.theta,
        legacy_record.metrics.validation,
    )


@pytest.mark.parametrize(("true_coefficient", "group"), [(2, None), (0, "site")])
def test_baseline_margin_with_conclusive_holdout_or_too_few_groups_is_not_cross_validated(
    true_coefficient, group
):
    metrics = train_on_holdout(true_coefficient, validation={"kind": "holdout", "group": group}).metrics
    assert metrics.baseline_margin is not None and metrics.holdout_margin is None
