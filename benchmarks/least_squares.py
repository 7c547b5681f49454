"""Benchmarks of lasso cross-validation and a ridge fit, from in-memory columns to a trained model.

The Python peers receive standardised columns, so their times exclude standardisation.
"""

import warnings
from functools import partial

import numpy as np
from glum import GeneralizedLinearRegressor, GeneralizedLinearRegressorCV
from sklearn.linear_model import LassoCV, Ridge
from sklearn.model_selection import PredefinedSplit

from benchmarks import glmnet
from benchmarks.harness import (
    SpeedComparison,
    generate_correlated_features,
    make_table,
    measure_median_seconds,
    measure_parallel_peer,
    register_benchmark,
)
from benchmarks.objectives import Objective, build_excess_measurement, get_peer_theta, get_theta
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

FOLD_COUNT = 5
LASSO_SEARCH_SPEC = TrainingSpec.model_validate(
    {"target": "y", "model": {"penalty": "lasso"}, "validation": {"kind": "predefined", "column": "fold"}}
)
RIDGE_SPEC = TrainingSpec.model_validate(
    {"target": "y", "model": {"penalty": "ridge", "lambda": 0.01}, "validation": {"kind": "none"}}
)


def generate_regression_data(row_count, column_count, seed=0):
    """Return standardised features and a noisy target, as in Friedman, Hastie and Tibshirani (2010).

    The true coefficients alternate in sign and decay exponentially.
    """
    rng = np.random.default_rng(seed)
    features = generate_correlated_features(row_count, column_count, rng)
    features -= features.mean(axis=0)
    features /= features.std(axis=0)
    signal = features @ ((-1.0) ** np.arange(column_count) * np.exp(-np.arange(column_count) / 10))
    return features, signal + signal.std() / 3 * rng.standard_normal(row_count)


def _compare_lasso_search(row_count, column_count, target_speedup, peers, run_count=5):
    """Yield the speed of a lasso search against `peers` on the same folds and λ grid, and its objective.

    The table is `row_count` × `column_count`, and Fitwell and each peer run `run_count` times.
    `target_speedup` is the required time ratio. The objectives are compared at the λ that each peer selects.
    """
    features, target = generate_regression_data(row_count, column_count)
    fold_ids = np.random.default_rng(1).permutation(row_count) % FOLD_COUNT
    table = make_table(features, y=target, fold=fold_ids)
    seconds, trained_model = measure_median_seconds(lambda: train_model(table, LASSO_SEARCH_SPEC), run_count)
    lambdas, split = trained_model.record.path.lambdas, PredefinedSplit(fold_ids)
    models = {
        "scikit-learn": LassoCV(alphas=lambdas, cv=split),
        "glum": GeneralizedLinearRegressorCV(l1_ratio=1, alphas=lambdas, cv=split),
    }
    if not glmnet.is_installed():
        peers = [name for name in peers if name != "glmnet"] or ["scikit-learn"]
    peer_seconds, relative_excesses = {}, []
    for name in peers:
        if name == "glmnet":
            seconds_by_label, path = glmnet.measure_lambda_path(
                features, target, lambdas, fold_ids=fold_ids, run_count=run_count
            )
            lambda_ = trained_model.record.lambda_
            peer_theta = path[lambdas.index(lambda_)]
        else:
            with warnings.catch_warnings(action="ignore"):
                seconds_by_label, model = measure_parallel_peer(
                    name, partial(models[name].fit, features, target), run_count
                )
            lambda_, peer_theta = float(model.alpha_), get_peer_theta(model)
        peer_seconds |= seconds_by_label
        fixed_lambda_spec = TrainingSpec(
            target="y",
            exclude=["fold"],
            model={"penalty": "lasso", "lambda": lambda_},
            validation={"kind": "none"},
        )
        theta = get_theta(train_model(table, fixed_lambda_spec))
        relative_excesses.append(
            Objective("gaussian", target, lambda_, 1).compute_relative_excess_of_theta(
                features, theta, peer_theta
            )
        )
    workload = f"lasso, 100 λ × {FOLD_COUNT} folds, {row_count:,} × {column_count:,}"
    yield SpeedComparison(workload, seconds, peer_seconds, target_speedup)
    yield build_excess_measurement(workload, relative_excesses)


@register_benchmark("lasso tall")
def benchmark_lasso_tall(peers=("scikit-learn", "glmnet")):
    """Time a cross-validated lasso path against the libraries `peers`, on 100,000 rows × 100 columns."""
    return _compare_lasso_search(100_000, 100, 30, peers)


@register_benchmark("lasso small")
def benchmark_lasso_small(peers=("scikit-learn", "glmnet")):
    """Time a cross-validated lasso path against the libraries `peers`, on 1,000 rows × 20 columns."""
    return _compare_lasso_search(1_000, 20, 5, peers, run_count=25)


@register_benchmark("lasso wide")
def benchmark_lasso_wide(peers=("glmnet",)):
    """Time a cross-validated lasso path against the libraries `peers`, on 500 rows × 5,000 columns."""
    return _compare_lasso_search(500, 5_000, 2, peers)


@register_benchmark("slower searches", is_slow=True)
def benchmark_slow_peers():
    """Time the cross-validated lasso against the libraries that take minutes: glum and scikit-learn."""
    yield from benchmark_lasso_small(["glum"])
    yield from benchmark_lasso_tall(["glum"])
    yield from benchmark_lasso_wide(["scikit-learn", "glum"])


@register_benchmark("ridge tall")
def benchmark_ridge():
    """Compare a ridge fit at one λ on 500,000 × 100 with scikit-learn, glum and glmnet."""
    features, target = generate_regression_data(500_000, 100)
    table, lambda_ = make_table(features, y=target), RIDGE_SPEC.model.lambda_
    seconds, trained_model = measure_median_seconds(lambda: train_model(table, RIDGE_SPEC))
    models = {
        "scikit-learn": Ridge(len(target) * lambda_, solver="cholesky"),
        "glum": GeneralizedLinearRegressor(alpha=lambda_, l1_ratio=0),
    }
    peer_seconds = {
        name: measure_median_seconds(partial(model.fit, features, target))[0]
        for name, model in models.items()
    }
    peer_thetas = list(map(get_peer_theta, models.values()))
    if glmnet.is_installed():
        # glmnet divides a ridge penalty by the standard deviation of the target.
        seconds_by_label, path = glmnet.measure_lambda_path(
            features, target, [lambda_ * target.std()], l1_ratio=0
        )
        peer_seconds |= seconds_by_label
        peer_thetas.append(path[0])
    workload, objective = "ridge, one λ, 500,000 × 100", Objective("gaussian", target, lambda_, 0)
    yield SpeedComparison(workload, seconds, peer_seconds, 2)
    yield build_excess_measurement(
        workload,
        [
            objective.compute_relative_excess_of_theta(features, get_theta(trained_model), theta)
            for theta in peer_thetas
        ],
    )
