"""Held-out error and training time on the accuracy suite, against LightGBM and EBM.

Each result is a geometric mean over the tables. After a warm-up, each method fits each one on all cores.
"""

import os
import time
from functools import cache, partial
from statistics import geometric_mean

import numpy as np

from benchmarks import accuracy_peers
from benchmarks.accuracy_suite import DATA_DIRECTORY, SUITE, load_split
from benchmarks.harness import Measurement, register_benchmark
from engine.data.booleans import BOOLEAN_VALUES
from engine.data.levels import format_level
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec
from engine.training.pipeline import train_model

_WARMUP_TABLE_NAMES = ("auto-mpg", "titanic", "nmes1988")  # a number, two classes and three classes
_FIVE_FOLDS, _NO_VALIDATION = {"kind": "kfold"}, {"kind": "none"}
# By peer: the maximum ratio of errors, and the minimum speedup, for each of Fitwell's methods.
_ERROR_TARGETS = {
    "default LightGBM": {"additive": 0.95, "compare": 0.92},
    "tuned LightGBM": {"additive": 1.01, "compare": 0.98},
    "default EBM": {"additive": 1.00},
}
_SPEEDUP_TARGETS = {
    "tuned LightGBM": {"boosting with five folds": 4, "compare": 1},
    "default EBM": {"additive": 80, "additive with five folds": 10},
}
_PEERS = {
    "default LightGBM": accuracy_peers.fit_default_lightgbm,
    "tuned LightGBM": accuracy_peers.fit_tuned_lightgbm,
    "default EBM": accuracy_peers.fit_default_ebm,
}


def train_model_kind(kind, validation, suite_table, split):
    """Return the predictor of the model `kind`, trained on `split` of `suite_table` with `validation`."""
    spec = suite_table.build_spec(model={"kind": kind}, validation=validation)
    return train_model(split.train, spec).predictor


def train_best_candidate(suite_table, split):
    """Return the best predictor of the automatic comparison on `split` of `suite_table`."""
    spec = CompareSpec(target=suite_table.target, exclude=list(suite_table.exclude))
    comparison = compare_candidates(split.train, spec)
    return comparison.models[comparison.result.best_label].predictor


_METHODS = {
    "additive": partial(train_model_kind, "additive", _NO_VALIDATION),
    "additive with five folds": partial(train_model_kind, "additive", _FIVE_FOLDS),
    "boosting with five folds": partial(train_model_kind, "boosting", _FIVE_FOLDS),
    "compare": train_best_candidate,
}


def _normalize_label(label):
    """Return 0.0 or 1.0 if the class `label` is a boolean or a word such as `Yes`, else `label` as text."""
    name = format_level(label)
    return BOOLEAN_VALUES.get(name.lower(), name)


def compute_test_error(predictor, split, peer_data):
    """Return the RMSE or log loss of `predictor` on `split.test`, whose targets are in `peer_data`."""
    predictions = predictor.predict(split.test)
    if not peer_data.classes:
        return accuracy_peers.compute_error(predictions.values, peer_data.test_target)
    labels = [_normalize_label(label) for label in predictor.target_encoding.classes]
    class_order = [labels.index(_normalize_label(label)) for label in peer_data.classes]
    return accuracy_peers.compute_error(predictions.probabilities[:, class_order], peer_data.test_target)


def measure_method_on_table(method, suite_table):
    """Train `method`, a key of `_PEERS` or `_METHODS`, on `suite_table`. Return (test error, seconds)."""
    split = load_split(suite_table)
    peer_data = accuracy_peers.build_peer_data(suite_table, split)
    start_time = time.perf_counter()
    if method in _PEERS:
        predict_frame = _PEERS[method](peer_data, os.process_cpu_count())
        seconds = time.perf_counter() - start_time
        return accuracy_peers.compute_error(
            predict_frame(peer_data.test_features), peer_data.test_target
        ), seconds
    predictor = _METHODS[method](suite_table, split)
    seconds = time.perf_counter() - start_time
    return compute_test_error(predictor, split, peer_data), seconds


@cache
def measure_method_on_suite(method):
    """Return the test errors and the training seconds of `method` on each table, after a warm-up."""
    for suite_table in SUITE:
        if suite_table.name in _WARMUP_TABLE_NAMES:
            measure_method_on_table(method, suite_table)
    results = []
    for suite_table in SUITE:
        results.append(measure_method_on_table(method, suite_table))
        print(
            f"       {method} on {suite_table.name}: error {results[-1][0]:.5g}, {results[-1][1]:.3g} s",
            flush=True,
        )
    return np.array(results).T


def benchmark_against_peers(peers):
    """Yield Fitwell's test error and training speed relative to each of the competing methods `peers`.

    Yield nothing if the suite's `DATA_DIRECTORY` doesn't exist.
    """
    if not DATA_DIRECTORY.exists():
        print(f"skipped: the accuracy suite needs {DATA_DIRECTORY}")
        return
    for peer in peers:
        peer_errors, peer_seconds = measure_method_on_suite(peer)
        for method, max_ratio in _ERROR_TARGETS[peer].items():
            ratio = geometric_mean(measure_method_on_suite(method)[0] / peer_errors)
            yield Measurement(f"{method}, error over {peer}", ratio, "", max_value=max_ratio)
        for method, min_speedup in _SPEEDUP_TARGETS.get(peer, {}).items():
            errors, seconds = measure_method_on_suite(method)
            note = f"at {geometric_mean(errors / peer_errors):.3f} of its error"
            speedup = geometric_mean(peer_seconds / seconds)
            yield Measurement(
                f"{method}, speedup over {peer}", speedup, "×", min_value=min_speedup, note=note
            )


register_benchmark("accuracy: LightGBM")(
    partial(benchmark_against_peers, ["default LightGBM", "tuned LightGBM"])
)
# EBM needs hours of CPU time for the suite.
register_benchmark("accuracy: EBM", is_slow=True)(partial(benchmark_against_peers, ["default EBM"]))
