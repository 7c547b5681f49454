"""End-to-end comparison of a training job with the closest peer implementation.

Both run imputation, encoding, scaling, cross-validation and the final fit on all rows.
If they fit the same model, Fitwell's objective must be no worse than the peer's.
"""

import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import glmnet, objectives
from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    measure_median_seconds,
    measure_parallel_peer,
    register_benchmark,
)
from engine.core.progress import ignore_progress
from engine.data.shards import DataSource
from engine.experiments.curves import compute_curve
from engine.experiments.spec import CurveSpec
from engine.preprocessing.context import prepare_training
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

_RUN_COUNT = 3


@dataclass(frozen=True)
class FitwellRun:
    """The outcome of Fitwell's job, from which a peer takes the grid and the folds.

    A peer is a function from a `FitwellRun` to its median seconds by label, and the `FitSummary` of its fit
    of Fitwell's final model (None if the objectives are not comparable).
    """

    result: object  # a trained model or a curve
    splits: list  # each fold's training row indices and test row indices


def list_splits(table, spec):
    """Return the (training row indices, test row indices) of each fold of `spec` on `table`."""
    assignment = prepare_training(DataSource.from_table(table), spec, ignore_progress).fold_assignment
    return [
        tuple(np.flatnonzero(np.isin(assignment.fold_id, fold_ids)) for fold_ids in (split.train, split.test))
        for split in assignment.splits
    ]


def register_job_benchmark(name):
    """Return a decorator that registers a job factory as the slow benchmark `varied <name>`.

    The factory takes a random generator and returns (workload description, Fitwell call, peer or None).
    """

    def run_comparison(make_job):
        """Yield Fitwell's speedup over the peer on the job that `make_job` builds.

        If the peer returns a fit, also yield Fitwell's objective divided by the peer's, minus 1.
        """
        workload, run_fitwell, measure_peer = make_job(np.random.default_rng(1))
        seconds, fitwell_result = measure_median_seconds(run_fitwell, _RUN_COUNT)
        if not measure_peer:
            yield Measurement(workload, seconds, "s", note="(glmnet is not installed)")
            return
        table, spec = run_fitwell.args
        splits = list_splits(table, spec)
        with warnings.catch_warnings(action="ignore"):
            peer_seconds, peer_summary = measure_peer(FitwellRun(fitwell_result, splits))
        yield SpeedComparison(workload, seconds, peer_seconds, 2, f"{len(splits)} split(s)")
        if peer_summary:
            record = fitwell_result.record
            objective = objectives.Objective(
                record.spec.model.family, table["y"].values, record.lambda_ or 0, record.l1_ratio or 0
            )
            summary = objectives.summarize_trained_model(table, fitwell_result)
            yield objectives.build_excess_measurement(
                name, [objective.compute_relative_excess(summary, peer_summary)]
            )

    def register_factory(make_job):
        """Register a slow benchmark that compares Fitwell with a peer on the job that `make_job` builds."""
        register_benchmark(f"varied {name}", is_slow=True)(partial(run_comparison, make_job))

    return register_factory


def make_training_call(table, **spec):
    """Return a function without arguments that trains on `table` with the fields `spec`."""
    return partial(train_model, table, TrainingSpec.model_validate({"target": "y"} | spec))


def make_curve_call(table, **spec):
    """Return a function without arguments that computes a curve on `table` with the fields `spec`."""
    return partial(compute_curve, table, CurveSpec.model_validate({"target": "y"} | spec))


def make_sklearn_peer(run_peer, summarize_fit=None):
    """Return a function that times the scikit-learn call `run_peer(fitwell_run)`.

    That function takes a `FitwellRun`, and returns the median seconds by parallel configuration and
    `summarize_fit(fitwell_run)`, the fit whose objective is compared (None without `summarize_fit`).
    """

    def measure_peer(fitwell_run):
        """Return the peer's seconds by configuration and its fit, for the job of `fitwell_run`."""
        peer_seconds, _ = measure_parallel_peer("scikit-learn", partial(run_peer, fitwell_run), _RUN_COUNT)
        return peer_seconds, summarize_fit and summarize_fit(fitwell_run)

    return measure_peer


def make_cross_validation_peer(model, features, target, is_same_model=True):
    """Return a function that times cross-validation and a final fit of `model` on `features` and `target`.

    With `is_same_model`, its objective is compared with Fitwell's.
    """
    return make_sklearn_peer(
        lambda fitwell_run: (
            cross_validate(model, features, target, cv=fitwell_run.splits),
            model.fit(features, target),
        ),
        (lambda _: objectives.summarize_pipeline(model, features)) if is_same_model else None,
    )


def make_search_peer(make_search, make_model, features, target, encoder=None):
    """Return a function that times the fit of `make_search(lambdas, splits)` to `features` and `target`.

    That search may select a different penalty strength λ than Fitwell, so the objective comes from an untimed
    `make_model(λ)` at Fitwell's λ. `encoder` transforms the features (default: standardisation).
    """

    def fit_pipeline(model):
        """Fit `model` in a pipeline after `encoder` (default: standardisation)."""
        return make_pipeline(encoder or StandardScaler(), model).fit(features, target)

    return make_sklearn_peer(
        lambda fitwell_run: fit_pipeline(
            make_search(np.array(fitwell_run.result.record.path.lambdas), fitwell_run.splits)
        ),
        lambda fitwell_run: objectives.summarize_pipeline(
            fit_pipeline(make_model(fitwell_run.result.record.lambda_)), features
        ),
    )


def make_logistic_search_peer(features, target, solver, encoder=None):
    """Return a function that times `LogisticRegressionCV` with `solver` on `features` and `target`.

    It searches Fitwell's ridge penalty strengths. `encoder` is as in `make_search_peer`.
    """

    def make_search(lambdas, splits):
        """Return a `LogisticRegressionCV` over the penalty strengths `lambdas`, on the folds `splits`.

        Each is converted to scikit-learn's inverse strength C, using the first training set's row count.
        """
        inverse_strengths = 1 / (len(splits[0][0]) * lambdas)
        return LogisticRegressionCV(Cs=inverse_strengths, cv=splits, solver=solver, scoring="neg_log_loss")

    def make_model(lambda_):
        """Return an unfitted logistic regression with a tight tolerance and the L2 penalty `lambda_`."""
        return LogisticRegression(C=1 / (len(target) * lambda_), solver="newton-cg", tol=1e-8)

    return make_search_peer(make_search, make_model, features, target, encoder)


def make_glmnet_peer(features, target, family="gaussian", l1_ratio=1.0):
    """Return a function that times `cv.glmnet` on `features` and `target`, for `family` and `l1_ratio`.

    Return None if glmnet is not installed.
    """

    def measure_peer(fitwell_run):
        """Return glmnet's seconds by configuration, and its fit at the λ that `fitwell_run` selected."""
        record, fold_ids = fitwell_run.result.record, np.zeros(len(target))
        for fold_id, (_, test_indices) in enumerate(fitwell_run.splits):
            fold_ids[test_indices] = fold_id
        lambdas = record.path.lambdas
        options = {"family": family, "l1_ratio": l1_ratio, "fold_ids": fold_ids, "run_count": _RUN_COUNT}
        peer_seconds, path = glmnet.measure_lambda_path(features, target, lambdas, **options)
        # glmnet's least squares elastic net also scales the target, so its objective is not comparable.
        if l1_ratio != 1:
            return peer_seconds, None
        thetas = path.reshape(-1, len(lambdas), path.shape[1])[:, lambdas.index(record.lambda_)]
        return peer_seconds, objectives.summarize_thetas(family, features, thetas, features.std(axis=0))

    return measure_peer if glmnet.is_installed() else None
