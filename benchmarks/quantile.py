"""Benchmarks of quantile regression against statsmodels."""

import numpy as np
from statsmodels.regression.quantile_regression import QuantReg

from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    generate_correlated_features,
    make_table,
    measure_median_seconds,
    register_benchmark,
)
from benchmarks.objectives import MAX_RELATIVE_EXCESS
from engine.glm.losses import compute_pinball_loss
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


def compare_quantile_regression(quantile, row_count=100_000, column_count=20):
    """Yield the speed comparison and the relative excess loss against statsmodels, at `quantile`.

    Each fit computes standard errors. The noise is heavy-tailed, and its scale depends on a feature.
    """
    rng = np.random.default_rng(0)
    features = generate_correlated_features(row_count, column_count, rng)
    y = features @ rng.normal(size=column_count) + np.exp(features[:, 0] / 4) * rng.standard_t(5, row_count)
    table, matrix = make_table(features, y=y), np.column_stack([np.ones(row_count), features])
    spec = TrainingSpec.model_validate(
        {"target": "y", "model": {"family": "quantile", "quantile": quantile}, "validation": {"kind": "none"}}
    )
    seconds, trained_model = measure_median_seconds(lambda: train_model(table, spec))
    peer_seconds, peer_fit = measure_median_seconds(lambda: QuantReg(y, matrix).fit(quantile))
    loss, peer_loss = (
        compute_pinball_loss(y, matrix @ theta, quantile).mean()
        for theta in (trained_model.predictor.estimator.theta[:, 0], peer_fit.params)
    )
    workload = f"quantile regression at {quantile}, {row_count:,} × {column_count}"
    yield SpeedComparison(workload, seconds, {"statsmodels": peer_seconds}, 3)
    yield Measurement(
        f"{workload}, excess loss", loss / peer_loss - 1, "of statsmodels'", max_value=MAX_RELATIVE_EXCESS
    )


@register_benchmark("quantile")
def benchmark_quantile_regression():
    """Compare quantile regression with statsmodels at the quantiles 0.5 and 0.9, on 100,000 rows."""
    for quantile in (0.5, 0.9):
        yield from compare_quantile_regression(quantile)
