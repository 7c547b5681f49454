"""Tests that rescaling a feature or the target, within the documented limits, doesn't change the fit."""

import numpy as np
import pytest

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

SPECS = {
    "least squares": {},
    "lasso": {"model": {"penalty": "lasso"}},
    "descent": {"model": {"solver": {"kind": "batch_gd"}}},
    "tiny weights": {"weights": "tiny"},
    "spline": {"basis": [{"kind": "spline", "columns": ["a"]}]},
    "gamma inverse": {"model": {"family": "gamma", "link": "inverse"}},
    "gamma identity": {"model": {"family": "gamma", "link": "identity"}},
    "gaussian log": {"model": {"family": "gaussian", "link": "log"}},
}


def compute_scale_invariant_statistics(spec, feature_scale, target_scale):
    """Train `spec` on scaled data, and return the held-out R² and the feature's importance and p-value."""
    a, b, noise = np.random.default_rng(0).normal(size=(3, 200))
    columns = {"a": (a + 3) * feature_scale, "b": b, "y": np.exp((a + b + noise) / 4) * target_scale}
    table = Table.from_arrays(columns | {"tiny": np.full(200, 1e-49)})
    record = train_model(table, TrainingSpec(target="y", features=["a", "b"], **spec)).record
    return [record.metrics.validation["r2"], record.importances["a"], record.theta[1].p_value or 1]


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_training_at_extreme_scales_preserves_statistics(spec):
    expected = compute_scale_invariant_statistics(spec, 1, 1)
    for scales in ((1e-119, 1), (1e149, 1), (1e-99, 1e38), (1e99, 1e-38)):
        assert compute_scale_invariant_statistics(spec, *scales) == pytest.approx(expected, rel=1e-5, abs=0)


def test_training_with_overflowing_variance_preserves_statistics():
    assert compute_scale_invariant_statistics({}, 1e-119, 1e119) == pytest.approx(
        compute_scale_invariant_statistics({}, 1, 1), rel=1e-9, abs=0
    )
