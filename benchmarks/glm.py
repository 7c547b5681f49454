"""Benchmarks of Newton's method against scikit-learn, glum and glmnet, from columns to an evaluated model."""

from functools import partial

import numpy as np

from benchmarks import glmnet
from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    generate_correlated_features,
    make_table,
    measure_median_seconds,
    register_benchmark,
)
from benchmarks.objectives import (
    MAX_RELATIVE_EXCESS,
    Objective,
    build_excess_measurement,
    get_peer_theta,
    get_theta,
)
from engine.data.table import Column, Table
from engine.glm.families import make_family
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

RIDGE_LAMBDA = 1e-4
# Each peer runs at the loosest tolerance whose objective is within MAX_RELATIVE_EXCESS of Fitwell's.
TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


def generate_glm_data(family, row_count, column_count, rng, effects=0.0):
    """Return features, shape (`row_count`, `column_count`), and a binomial or Poisson (`family`) target.

    `effects`, a scalar or one value per row, is added to the standardised linear predictor. The features are
    standardised, so that the peers solve the same problem without a scaling step.
    """
    features = generate_correlated_features(row_count, column_count, rng)
    features -= features.mean(axis=0)
    features /= features.std(axis=0)
    coefficients = rng.standard_normal(column_count) * (rng.random(column_count) < 0.5)
    signal = features @ coefficients
    signal = signal / signal.std() + effects
    if family == "binomial":
        return features, (1.5 * signal + rng.logistic(size=row_count) > 0) * 1.0
    return features, rng.poisson(np.exp(0.5 * signal)) * 1.0


def make_spec(family, validation=None, refit=True, **model):
    """Return a training spec for `family` with the `model` options, by default without validation."""
    validation = validation or {"kind": "none"}
    return TrainingSpec(target="y", model={"family": family, **model}, validation=validation, refit=refit)


def compare_with_peers(workload, target_speedup, run_fitwell, objective, features, peers):
    """Yield the speed comparison of `run_fitwell` with `peers`, and the check of Fitwell's `objective`.

    `peers` maps each name to a function that fits `features` at a given tolerance. A peer that doesn't reach
    Fitwell's objective is timed at the tightest tolerance, and labelled as not converged. `target_speedup` is
    the required time ratio, and `workload` labels the results.
    """
    seconds, trained_model = measure_median_seconds(run_fitwell)
    theta, peer_seconds, relative_excesses = get_theta(trained_model), {}, []
    for name, fit_peer in peers.items():
        for tolerance in TOLERANCES:
            peer_theta = get_peer_theta(fit_peer(tolerance))
            peer_excess = objective.compute_relative_excess_of_theta(features, peer_theta, theta)
            if peer_excess <= MAX_RELATIVE_EXCESS:
                label = f"{name} (tolerance {tolerance:g})"
                break
        else:
            label = f"{name} (not converged: objective {peer_excess:.1e} above Fitwell's)"
        peer_seconds[label], _ = measure_median_seconds(partial(fit_peer, tolerance))
        relative_excesses.append(objective.compute_relative_excess_of_theta(features, theta, peer_theta))
    yield SpeedComparison(workload, seconds, peer_seconds, target_speedup)
    yield build_excess_measurement(workload, relative_excesses)


def make_glum_fitter(family, features, target, **options):
    """Return a function from a gradient tolerance to glum's ridge GLM of `family`, fitted to `target`."""
    from glum import GeneralizedLinearRegressor

    return lambda tolerance: GeneralizedLinearRegressor(
        family=family, alpha=RIDGE_LAMBDA, l1_ratio=0, gradient_tol=tolerance, **options
    ).fit(features, target)


def compare_ridge_glm(name, family, estimator):
    """Compare a ridge GLM of `family` with glum and two solvers of the scikit-learn class `estimator`.

    The table has 500,000 rows and 100 columns. `name` labels the results.
    """
    features, target = generate_glm_data(family, 500_000, 100, np.random.default_rng(0))
    table, spec = make_table(features, y=target), make_spec(family, penalty="ridge", lambda_=RIDGE_LAMBDA)
    # scikit-learn would otherwise copy the features to this layout.
    row_major_features = np.ascontiguousarray(features)

    def make_sklearn_fitter(solver):
        """Return a function that fits `estimator` with `solver` at a tolerance."""
        return lambda tolerance: estimator(solver=solver, tol=tolerance).fit(row_major_features, target)

    peers = {f"scikit-learn {solver}": make_sklearn_fitter(solver) for solver in ("lbfgs", "newton-cholesky")}
    return compare_with_peers(
        f"{name} with L2, 500,000 × 100",
        4,
        lambda: train_model(table, spec),
        Objective(family, target, RIDGE_LAMBDA, 0),
        features,
        peers | {"glum": make_glum_fitter(family, features, target)},
    )


@register_benchmark("glm-logistic-ridge")
def benchmark_logistic_ridge():
    """Compare ridge logistic regression with scikit-learn and glum."""
    from sklearn.linear_model import LogisticRegression

    return compare_ridge_glm(
        "logistic",
        "binomial",
        lambda **options: LogisticRegression(alpha=500_000 * RIDGE_LAMBDA, **options),
    )


@register_benchmark("glm-poisson-ridge")
def benchmark_poisson_ridge():
    """Compare ridge Poisson regression with scikit-learn and glum."""
    from sklearn.linear_model import PoissonRegressor

    return compare_ridge_glm(
        "Poisson", "poisson", lambda **options: PoissonRegressor(alpha=RIDGE_LAMBDA, **options)
    )


@register_benchmark("glm-logistic-path")
def benchmark_logistic_path():
    """Compare a logistic lasso path of 100 λ on 100,000 rows with glmnet.

    Fitwell's search also scores each λ on 1,000 additional held-out rows. glmnet only fits the path.
    """
    row_count, workload = 100_000, "logistic lasso path, 100 λ, 100,000 × 100"
    features, target = generate_glm_data("binomial", row_count + 1_000, 100, np.random.default_rng(0))
    table = make_table(features, y=target, held_out=(np.arange(len(target)) >= row_count) * 1.0)
    holdout = {"kind": "predefined", "column": "held_out", "holdout": 1}
    spec = make_spec("binomial", holdout, refit=False, penalty="lasso")
    seconds, trained_model = measure_median_seconds(lambda: train_model(table, spec))
    if not glmnet.is_installed():
        yield Measurement(workload, seconds, "s", note="(glmnet is not installed)")
        return
    features, target, lambdas = (
        features[:row_count],
        target[:row_count],
        np.array(trained_model.record.path.lambdas),
    )
    peer_seconds, peer_path = glmnet.measure_lambda_path(features, target, lambdas, family="binomial")
    yield SpeedComparison(workload, seconds, peer_seconds, 8)

    scales = features.std(axis=0)
    relative_excesses = [
        Objective("binomial", target, lambda_, 1).compute_relative_excess_of_theta(
            features, theta, peer_theta, scales
        )
        for theta, peer_theta, lambda_ in zip(
            _fit_full_path(table, spec, lambdas), peer_path, lambdas, strict=True
        )
    ]
    yield build_excess_measurement(f"{workload}, at the worst λ", relative_excesses)


def _fit_full_path(table, spec, lambdas):
    """Fit the logistic lasso of `spec` on `table`, and return its coefficients at each of `lambdas`.

    The shape is (lambdas, 1 + terms). The solver is called directly, because a training record stores only
    the largest terms' paths.
    """
    from engine.core.progress import ignore_progress
    from engine.data.shards import DataSource
    from engine.preprocessing.context import prepare_training
    from engine.preprocessing.encoder_fit import build_encoder
    from engine.solvers.base import Problem
    from engine.solvers.newton.solver import NewtonSolver

    context = prepare_training(DataSource.from_table(table), spec, ignore_progress)
    encoder, fold_count = (
        build_encoder(context.feature_statistics, "full"),
        len(context.fold_assignment.fold_ids),
    )
    problem = Problem(
        context.encode_shards(encoder),
        encoder.terms,
        make_family("binomial"),
        context.row_summary.shard_sizes,
        fold_count,
    )
    return NewtonSolver(problem).fit_paths([context.final_fit_fold_ids], lambdas, 1.0).thetas[0, :, :, 0]


@register_benchmark("glm-many-levels")
def benchmark_many_levels():
    """Compare ridge Poisson regression on 1,000,000 rows with 500 category levels against glum."""
    import pandas as pd
    from scipy import sparse

    row_count, level_counts, rng = 1_000_000, (5, 10, 15, 20, 50, 100, 100, 200), np.random.default_rng(0)
    codes = [rng.integers(level_count, size=row_count, dtype=np.int32) for level_count in level_counts]
    effects = sum(
        rng.normal(0, 0.3, level_count)[column]
        for level_count, column in zip(level_counts, codes, strict=True)
    )
    features, target = generate_glm_data("poisson", row_count, 10, rng, effects)
    numeric_columns = {f"x{j}": column for j, column in enumerate(features.T)}
    categories = {
        f"c{j}": Column("category", column, tuple(f"level {level:03}" for level in range(level_count)))
        for j, (level_count, column) in enumerate(zip(level_counts, codes, strict=True))
    }
    table = Table(Table.from_arrays(numeric_columns | {"y": target}).columns | categories, row_count)
    frame = pd.DataFrame(
        numeric_columns
        | {
            name: pd.Categorical.from_codes(column.values, column.levels)
            for name, column in categories.items()
        }
    )
    indicators = [
        sparse.csr_array((np.ones(row_count), column, np.arange(row_count + 1))) for column in codes
    ]
    matrix = sparse.hstack([sparse.csr_array(features), *indicators], format="csr")
    spec = make_spec("poisson", penalty="ridge", lambda_=RIDGE_LAMBDA)
    return compare_with_peers(
        "Poisson, 1,000,000 rows, 10 numbers and 500 levels",
        3,
        lambda: train_model(table, spec),
        Objective("poisson", target, RIDGE_LAMBDA, 0),
        matrix,
        {"glum": make_glum_fitter("poisson", frame, target)},
    )
