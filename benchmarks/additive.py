"""Benchmarks of additive models on simulated tables: speed and memory when tall, and the bands' coverage."""

import lightgbm
import numpy as np

from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    generate_correlated_features,
    make_table,
    measure_interleaved_seconds,
    register_benchmark,
)
from benchmarks.service import measure_tall_fit
from engine.core.parallel import get_thread_count
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

_SHAPES = (
    lambda x: 0.5 * np.sin(2 * x),
    lambda x: 0.15 * x * x,
    lambda x: 0.25 * x,
    lambda x: 0.5 * np.abs(x),
    np.zeros_like,
)
_FAMILIES = ("gaussian", "binomial")
_TEST_ROW_COUNT = 100_000


def _generate_additive_data(row_count, column_count, family, seed):
    """Return correlated features (`row_count`, `column_count`) and a gaussian or binomial target.

    The target's score is the sum over the columns of the nonlinear functions `_SHAPES`, assigned cyclically.
    """
    rng = np.random.default_rng(seed)
    features = generate_correlated_features(row_count, column_count, rng)
    score = sum(_SHAPES[index % len(_SHAPES)](column) for index, column in enumerate(features.T))
    score -= score.mean()
    if family == "binomial":
        return features, (score + rng.logistic(size=row_count) > 0).astype(int)
    return features, score + rng.normal(size=row_count)


def _build_spec(family, pairs):
    """Return a spec for an additive model of `y` with the options `family` and `pairs`, and no validation."""
    model = {"kind": "additive", "family": family, "pairs": pairs}
    return TrainingSpec(target="y", model=model, validation={"kind": "none"})


def _compare_with_lightgbm(family):
    """Yield an additive model's training time and held-out RMSE relative to default LightGBM's.

    `family` is the target's distribution: `gaussian` or `binomial`.
    """
    features, target = _generate_additive_data(1_000_000, 20, family, seed=0)
    table, spec, models = make_table(features, y=target), _build_spec(family, 0), {}
    objective = "binary" if family == "binomial" else "regression"
    parameters = {"objective": objective, "num_threads": get_thread_count(), "verbose": -1}
    seconds, peer_seconds = measure_interleaved_seconds(
        (
            lambda: train_model(table, spec),
            lambda trained_model: models.update(additive=trained_model.predictor),
        ),
        (
            lambda: lightgbm.train(parameters, lightgbm.Dataset(features, target)),
            lambda booster: models.update(lightgbm=booster),
        ),
        run_count=3,
    )
    workload = f"additive without pairs, {family}, 1,000,000 × 20"
    yield SpeedComparison(workload, seconds, {"default LightGBM": peer_seconds}, 2)
    test_features, test_target = _generate_additive_data(_TEST_ROW_COUNT, 20, family, seed=1)
    rmse, peer_rmse = (
        np.sqrt(np.mean((predictions - test_target) ** 2))
        for predictions in (
            models["additive"].predict(make_table(test_features)).expected,
            models["lightgbm"].predict(test_features),
        )
    )
    yield Measurement(f"{workload}, held-out RMSE", rmse / peer_rmse, "× LightGBM's", max_value=1)


@register_benchmark("additive: a million rows")
def benchmark_million_rows():
    """Time an additive model without pair terms against default LightGBM, on 1,000,000 rows."""
    for family in _FAMILIES:
        yield from _compare_with_lightgbm(family)


@register_benchmark("additive: tall table in the worker")
def benchmark_tall_table():
    """Measure an additive model's worker memory at 1,000,000 rows, and its time relative to 100,000."""
    return measure_tall_fit("an additive model", {"model": {"kind": "additive"}})


def _measure_band_coverage(family, row_count, seed):
    """Return the fraction of knots at which the 95% confidence band contains the true shape function.

    The model is fitted to one table of `row_count` rows and a `family` target, simulated from `seed`.
    """
    features, target = _generate_additive_data(row_count, len(_SHAPES), family, seed)
    predictor = train_model(make_table(features, y=target), _build_spec(family, "auto")).predictor
    terms = {term.name: term for term in predictor.bound_estimator.build_term_views().terms}
    is_covered = []
    for index, (shape, column) in enumerate(zip(_SHAPES, features.T, strict=True)):
        term = terms[f"x{index}"]
        errors = term.values[:-1] - (shape(np.array(term.axes[0].knots)) - shape(column).mean())
        is_covered += list(np.abs(errors) < 1.96 * np.array(term.std_errors[:-1]))
    return np.mean(is_covered)


@register_benchmark("additive: coverage of the bands")
def benchmark_band_coverage():
    """Measure the mean coverage of the shape functions' 95% confidence bands, at 500 to 100,000 rows."""
    for family in _FAMILIES:
        for row_count, seed_count in ((500, 40), (5_000, 20), (100_000, 8)):
            coverage = np.mean(
                [_measure_band_coverage(family, row_count, seed) for seed in range(seed_count)]
            )
            workload = f"coverage of 95% bands, {family}, {row_count:,} rows"
            yield Measurement(workload, 100 * coverage, "%", min_value=92, max_value=98)
