"""Benchmarks of boosted trees: a large table against LightGBM, and a comparison on unseen dates."""

import lightgbm
import numpy as np
import polars as pl

from app.datasets.loader import convert_to_table
from benchmarks.accuracy_suite import DATA_DIRECTORY, read_upload
from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    generate_correlated_features,
    make_table,
    measure_median_seconds,
    register_benchmark,
)
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

TRAINING_ROW_COUNT, HELD_OUT_ROW_COUNT, COLUMN_COUNT = 500_000, 100_000, 30
ROUND_COUNT_STEP, MAX_ROUNDS = 10, 300
KAGGLE_TRAINING_DAYS = 19  # of each month


def generate_nonlinear_data(row_count):
    """Return `row_count` rows of features, and a target with curves, steps, interactions and unit noise."""
    rng = np.random.default_rng(0)
    features = generate_correlated_features(row_count, COLUMN_COUNT, rng, correlation=0.2)
    x = features.T
    main_effects = np.sin(2 * x[0]) + np.abs(x[1]) + (x[2] > 0.5) + rng.normal(0, 0.2, 10) @ x[10:20]
    interactions = x[3] * x[4] / 2 + np.tanh(x[5]) * (x[6] > 0) + (x[7] > 0) * (x[8] > 0) * x[9]
    return features, main_effects + interactions + rng.normal(size=row_count)


@register_benchmark("boosting, large table")
def benchmark_large_table():
    """Time default LightGBM, and default boosting with the fewest rounds that reach its held-out MSE."""
    features, y = generate_nonlinear_data(TRAINING_ROW_COUNT + HELD_OUT_ROW_COUNT)
    training_features, held_out_features = (
        features[:TRAINING_ROW_COUNT].copy("F"),
        features[TRAINING_ROW_COUNT:],
    )
    training_y, held_out_y = y[:TRAINING_ROW_COUNT], y[TRAINING_ROW_COUNT:]
    table, held_out_table = make_table(training_features, y=training_y), make_table(held_out_features)
    peer_seconds, peer_booster = measure_median_seconds(
        lambda: lightgbm.train({"verbose": -1}, lightgbm.Dataset(training_features, training_y))
    )
    peer_mse = np.mean((peer_booster.predict(held_out_features) - held_out_y) ** 2)

    def train_boosting(round_count):
        """Return the predictor of `round_count` trees, trained on `table` without validation."""
        model = {"kind": "boosting", "rounds": round_count}
        spec = TrainingSpec.model_validate({"target": "y", "model": model, "validation": {"kind": "none"}})
        return train_model(table, spec).predictor

    for round_count in range(ROUND_COUNT_STEP, MAX_ROUNDS + 1, ROUND_COUNT_STEP):
        mse = np.mean((train_boosting(round_count).predict(held_out_table).values - held_out_y) ** 2)
        if mse <= peer_mse:
            break
    seconds, _ = measure_median_seconds(lambda: train_boosting(round_count))
    workload = f"boosting, {TRAINING_ROW_COUNT:,} × {COLUMN_COUNT}"
    yield SpeedComparison(workload, seconds, {"LightGBM": peer_seconds}, 2, f"{round_count} rounds")
    yield Measurement(f"{workload}, held-out MSE", mse / peer_mse, "× LightGBM's", max_value=1)


@register_benchmark("compare, Kaggle's bike test days")
def benchmark_bike_test_days():
    """Measure the RMSLE of an automatic comparison's best model on Kaggle's bike sharing test set."""
    directory = DATA_DIRECTORY / "bike"
    train_table, test_table = (
        convert_to_table(*read_upload(directory / f"kaggle_{name}.csv")) for name in ("train", "test")
    )
    all_hours = pl.read_csv(directory / "hour.csv", try_parse_dates=True)
    actual_counts = all_hours.filter(pl.col("dteday").dt.day() > KAGGLE_TRAINING_DAYS)["cnt"].to_numpy()
    spec = CompareSpec.model_validate(
        {"target": "count", "exclude": ["casual", "registered"], "metric": "rmsle"}
    )
    comparison = compare_candidates(train_table, spec)
    label = comparison.result.best_label
    predictions = comparison.models[label].predictor.predict(test_table).values.clip(0)
    rmsle = np.sqrt(np.mean((np.log1p(predictions) - np.log1p(actual_counts)) ** 2))
    return Measurement("compare, Kaggle's bike test days", rmsle, "RMSLE", max_value=0.39, note=label)
