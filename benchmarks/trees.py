"""Benchmarks of exact decision trees against scikit-learn."""

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    generate_correlated_features,
    make_table,
    measure_median_seconds,
    register_benchmark,
)
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

HELD_OUT_ROW_COUNT = 50_000


def compare_tree_with_sklearn(criterion, row_count, column_count=20, max_depth=10, target_speedup=20):
    """Yield the speed comparison and the held-out error ratio of an unpruned tree against scikit-learn's.

    The trees use the split `criterion` and `max_depth`, on `row_count` × `column_count` features.
    `target_speedup` is the required time ratio.
    """
    rng = np.random.default_rng(0)
    features = generate_correlated_features(row_count + HELD_OUT_ROW_COUNT, column_count, rng)
    y = features @ rng.normal(size=column_count) + rng.normal(size=len(features))
    is_classification = criterion != "squared_error"
    y = (y > 0) * 1.0 if is_classification else y
    table = make_table(features[:row_count], y=y[:row_count])
    model = {"kind": "tree", "criterion": criterion, "max_depth": max_depth, "prune": 0}
    spec = TrainingSpec.model_validate({"target": "y", "model": model, "validation": {"kind": "none"}})
    peer = (DecisionTreeClassifier if is_classification else DecisionTreeRegressor)(
        criterion=criterion, max_depth=max_depth, random_state=0
    )
    # Use scikit-learn's internal layout and precision, so that it copies nothing.
    peer_features = np.asfortranarray(features[:row_count], dtype=np.float32)

    seconds, trained_model = measure_median_seconds(lambda: train_model(table, spec))
    peer_seconds, _ = measure_median_seconds(lambda: peer.fit(peer_features, y[:row_count]))
    predictor = trained_model.predictor
    held_out_design = predictor.encoder.encode_table(make_table(features[row_count:]))
    predictions = predictor.estimator.predict_expected_values(held_out_design)
    fitwell_error = np.mean(((predictions >= 0.5 if is_classification else predictions) - y[row_count:]) ** 2)
    peer_error = np.mean((peer.predict(features[row_count:]) - y[row_count:]) ** 2)
    workload = f"tree, {criterion}, depth {max_depth}, {row_count:,} × {column_count}"
    yield SpeedComparison(workload, seconds, {"scikit-learn (one thread)": peer_seconds}, target_speedup)
    yield Measurement(
        f"{workload}, held-out error", fitwell_error / peer_error, "× scikit-learn's", max_value=1.01
    )


@register_benchmark("tree regression")
def benchmark_regression_tree():
    """Compare a depth-10 regression tree's fit time and error with scikit-learn's, on 200,000 rows."""
    yield from compare_tree_with_sklearn("squared_error", 200_000)


@register_benchmark("tree gini")
def benchmark_gini_tree():
    """Compare a depth-10 Gini tree's fit time and error with scikit-learn's, on 200,000 rows."""
    yield from compare_tree_with_sklearn("gini", 200_000)


@register_benchmark("tree entropy", is_slow=True)
def benchmark_entropy_tree():
    """Compare a depth-10 entropy tree's fit time and error with scikit-learn's, on 200,000 rows."""
    yield from compare_tree_with_sklearn("entropy", 200_000)


@register_benchmark("tree sizes", is_slow=True)
def benchmark_tree_sizes():
    """Compare regression trees' fit time and error with scikit-learn's, on 2,000 rows and at full depth."""
    yield from compare_tree_with_sklearn("squared_error", 2_000, target_speedup=1)
    yield from compare_tree_with_sklearn("squared_error", 50_000, max_depth=None, target_speedup=2)
