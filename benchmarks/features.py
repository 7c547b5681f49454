"""Benchmarks of encoder fitting on tall and wide tables, and of prediction latency by batch size."""

from functools import partial

import numpy as np

from benchmarks.harness import Measurement, make_table, measure_median_seconds, register_benchmark
from engine.data.design_matrix import TrainingRows
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.features.inputs import InputBatch
from engine.prediction.predictor import Predictor
from engine.preprocessing.column_binding import bind_spec
from engine.preprocessing.encoder_fit import build_encoder, fit_feature_statistics
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


def _build_terms(table, shards):
    """Fit a default spec's encoder to the rows in `shards`, and return its design matrix terms' metadata.

    `table` provides the schema.
    """
    binding = bind_spec(TrainingSpec(target="y"), table.get_schema())
    return build_encoder(fit_feature_statistics(shards, binding), "full").terms


@register_benchmark("features")
def benchmark_encoder_fit():
    """Measure the milliseconds to fit an encoder on a tall, a small and a wide table."""
    rng = np.random.default_rng(0)
    for row_count, column_count in ((500_000, 100), (1_000, 20), (500, 5_000)):
        table = make_table(rng.random((column_count, row_count)).T, y=rng.random(row_count))
        shards = DataSource.from_table(table).shards.derive_shards(
            lambda shard: TrainingRows(shard, shard["y"].values, None, None, None)
        )
        seconds, _ = measure_median_seconds(partial(_build_terms, table, shards), run_count=9)
        yield Measurement(f"fit the encoder on {row_count:,} × {column_count:,}", seconds * 1e3, "ms")


def _repeat_predictions(predictor, batch, repeat_count):
    """Predict `batch` `repeat_count` times, so that the duration is long enough to measure."""
    for _ in range(repeat_count):
        predictor.predict(batch)


@register_benchmark("predictor")
def benchmark_predictor():
    """Measure the microseconds per prediction call for three models at 1, 10 and 1,000 rows."""
    rng, row_count = np.random.default_rng(0), 2_000
    columns = {f"x{index}": rng.normal(size=row_count) for index in range(12)}
    columns |= {f"c{index}": rng.choice(list("abcdefgh"), row_count) for index in range(3)}
    columns["day"] = np.datetime64("2024-01-01T00") + rng.integers(0, 20_000, row_count)
    table = Table.from_arrays(columns | {"y": columns["x0"] + rng.logistic(size=row_count) > 0})
    columns["day"] = table["day"].values
    models = {
        "logistic, 12 numbers and 3 categories": {"exclude": ["day"]},
        "tree, the same inputs": {"exclude": ["day"], "model": {"kind": "tree", "max_depth": 8, "prune": 0}},
        "logistic, with a date and a formula too": {"derive": {"size": "log1p(abs(x1))"}},
    }
    for label, spec in models.items():
        trained_model = train_model(table, TrainingSpec.model_validate({"target": "y"} | spec))
        predictor = Predictor.from_json(trained_model.predictor.to_json())
        for batch_size in (1, 10, 1_000):
            batch = InputBatch(
                batch_size,
                [columns[model_input.name][:batch_size].tolist() for model_input in predictor.inputs],
            )
            seconds, _ = measure_median_seconds(partial(_repeat_predictions, predictor, batch, 100))
            yield Measurement(f"predict {batch_size:,} row(s): {label}", seconds / 100 * 1e6, "µs")
