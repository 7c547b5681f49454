"""End-to-end benchmarks of a real server over HTTP."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import polars as pl
import psutil

from app.core.settings import MEGABYTE
from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    generate_correlated_features,
    measure_median_seconds,
    measure_parallel_peer,
    register_benchmark,
)
from benchmarks.servers import create_temporary_server, measure_peak_rss
from benchmarks.upload import upload_with_curl
from tests.support.api import train_model, upload_dataset
from tests.support.programs import wait_until

LASSO = {"model": {"penalty": "lasso"}}
_COLUMN_COUNT = 50
_ONE_ROW_BODY = {"rows": [{f"x{j}": 0.5 for j in range(_COLUMN_COUNT)}]}


def _find_job_process(server):
    """Wait for `server`'s job subprocess to start, and return it."""
    children = psutil.Process(server.process.pid).children
    return wait_until(lambda: [child for child in children() if "app.worker.bootstrap" in child.cmdline()])[0]


@contextmanager
def _run_warm_server(**settings):
    """Yield a server that has completed one training job and is idle."""
    with create_temporary_server(**settings) as server:
        train_model(server.start().client, upload_dataset(server.client), "count", **LASSO)
        job_process = _find_job_process(server)
        wait_until(lambda: job_process.cpu_percent(1.5) < 2)  # idle means that the kernels are loaded
        yield server


@cache
def _generate_csv(row_count, is_binary=False):
    """Return CSV bytes with correlated features and a linear target `y`, which is binary if `is_binary`."""
    rng = np.random.default_rng(0)
    features = generate_correlated_features(row_count, _COLUMN_COUNT, rng)
    score = features[:, :10] @ np.linspace(-1, 1, 10)
    target = (
        (score + rng.logistic(size=row_count) > 0).astype(int)
        if is_binary
        else score + rng.normal(size=row_count)
    )
    table = pl.DataFrame({f"x{j}": column for j, column in enumerate(features.T)} | {"y": target})
    return table.write_csv(float_precision=6).encode()


def _run_end_to_end_workflow(server, path, **spec):
    """Upload the file at `path` to `server`, train with `spec`, and predict one row."""
    model_id = train_model(server.client, upload_with_curl(server, path), "y", **spec)["model_id"]
    server.client.post(f"/models/{model_id}/predict", json=_ONE_ROW_BODY).raise_for_status()


def _run_sklearn_workflow(path, make_search):
    """Read `path` with pandas, fit `make_search(splitter)` to the scaled features, and predict a row."""
    import pandas as pd
    from sklearn.model_selection import PredefinedSplit
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    features = pd.read_csv(path)
    target, splitter = features.pop("y"), PredefinedSplit(features.pop("fold"))
    return make_pipeline(StandardScaler(), make_search(splitter)).fit(features, target).predict(features[:1])


def _compare_with_sklearn(workload, csv, model, make_search):
    """Time Fitwell's upload of `csv`, training of `model` and prediction, against `_run_sklearn_workflow`.

    The two read the same five folds from an added column. `make_search` builds the peer's estimator.
    """
    with _run_warm_server() as server:
        path, validation = server.directory / "table.csv", {"kind": "predefined", "column": "fold"}
        pl.read_csv(csv).with_columns(fold=pl.int_range(pl.len()) % 5).write_csv(path, float_precision=6)
        seconds, _ = measure_median_seconds(
            lambda: _run_end_to_end_workflow(server, path, model=model, validation=validation)
        )
        peer_seconds, _ = measure_parallel_peer(
            "pandas + scikit-learn", partial(_run_sklearn_workflow, path, make_search)
        )
    return SpeedComparison(f"CSV to served model, {workload}, 200,000 × 50", seconds, peer_seconds, 4)


@register_benchmark("service: CSV to served least squares")
def benchmark_least_squares():
    """Compare the time from CSV to a cross-validated lasso with scikit-learn's `LassoCV`."""
    from sklearn.linear_model import LassoCV

    lambdas = np.geomspace(0.5, 0.0005, 100)  # scikit-learn's default grid for this table, rounded
    return _compare_with_sklearn(
        "lasso, 100 λ × 5 folds",
        _generate_csv(200_000),
        {"penalty": "lasso", "lambda": lambdas.tolist()},
        lambda splitter: LassoCV(alphas=lambdas, cv=splitter),
    )


@register_benchmark("service: CSV to served logistic")
def benchmark_logistic_regression():
    """Compare the time from CSV to a cross-validated logistic ridge with `LogisticRegressionCV`."""
    from sklearn.linear_model import LogisticRegressionCV

    # Ridge and ten λ are scikit-learn's defaults, and its fastest case. A fold trains on 160,000 rows.
    strengths = np.logspace(4, -4, 10)
    options = {"l1_ratios": (0,), "scoring": "neg_log_loss"}
    return _compare_with_sklearn(
        "logistic ridge, 10 λ × 5 folds",
        _generate_csv(200_000, is_binary=True),
        {"penalty": "ridge", "lambda": (strengths / 160_000).tolist()},
        lambda splitter: LogisticRegressionCV(alphas=strengths, cv=splitter, **options),
    )


@register_benchmark("service: small job")
def benchmark_small_job():
    """Measure the latency from submission to result of a 100-row training job."""
    with _run_warm_server() as server:
        dataset = upload_dataset(server.client, _generate_csv(100))
        for name, spec in (("10 columns", {"features": [f"x{j}" for j in range(10)]}), ("50 columns", {})):
            seconds, _ = measure_median_seconds(
                lambda spec=spec: train_model(server.client, dataset, "y", **spec), run_count=30
            )
            yield Measurement(f"submit to result, 100 rows, {name}", 1000 * seconds, "ms", max_value=100)


def _measure_p99_during_workload(client, workload):
    """Return the p99 latency in ms of sequential one-row predictions while another thread runs `workload`."""
    latencies_seconds = []
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(workload)
        while not future.done():
            start_time = time.perf_counter()
            client.post("/models/served/predict", json=_ONE_ROW_BODY).raise_for_status()
            latencies_seconds.append(time.perf_counter() - start_time)
            time.sleep(0.001)
        future.result()
    return 1000 * statistics.quantiles(latencies_seconds, n=100)[-1]


@register_benchmark("service: predictions under load")
def benchmark_predictions_under_load():
    """Measure prediction p99 during uploads, training and chart rendering, relative to an idle server."""
    csv = _generate_csv(200_000)
    with _run_warm_server() as server:
        client = server.client
        dataset = upload_dataset(client, csv)
        model_ids = [
            train_model(client, dataset, "y", name="served", seed=seed, **LASSO)["model_id"]
            for seed in range(4)
        ]
        chunks = [csv[offset : offset + (1 << 18)] for offset in range(0, len(csv), 1 << 18)]
        workloads = {
            "an upload": lambda: [upload_dataset(client, iter(chunks)) for _ in range(3)],
            "a training job": lambda: [train_model(client, dataset, "y", **LASSO) for _ in range(5)],
            "a chart": lambda: [
                client.get(f"/models/{model_id}/plots/residuals?format=png").raise_for_status()
                for model_id in model_ids
            ],
        }
        idle_p99 = _measure_p99_during_workload(client, lambda: time.sleep(3))
        for name, workload in workloads.items():
            loaded_p99 = _measure_p99_during_workload(client, workload)
            note = f"({loaded_p99:.2f} ms against {idle_p99:.2f} ms)"
            yield Measurement(
                f"prediction p99 during {name}", loaded_p99 / idle_p99, "× idle", max_value=5, note=note
            )


@register_benchmark("service: start")
def benchmark_startup():
    """Measure the time from launch to the first response, and the API process's initial RSS."""
    durations_seconds = []
    for _ in range(3):
        with create_temporary_server() as server:
            start_time = time.perf_counter()
            server.start().client.get("/jobs").raise_for_status()
            durations_seconds.append(time.perf_counter() - start_time)
            rss_bytes = psutil.Process(server.process.pid).memory_info().rss
    yield Measurement(
        "startup to first response, with a new database",
        statistics.median(durations_seconds),
        "s",
        max_value=2,
    )
    yield Measurement("the API process at the start", rss_bytes / MEGABYTE, "MB", max_value=200)


@register_benchmark("service: first job", is_slow=True)
def benchmark_first_job():
    """Measure the time from launch to the first trained model, with an empty Numba cache."""
    specs = {
        "lasso": {"target": "count", **LASSO},
        "logistic lasso": {"target": "workday", **LASSO},
        "tree": {"target": "count", "model": {"kind": "tree"}},
    }
    for name, spec in specs.items():
        with (
            tempfile.TemporaryDirectory() as cache_directory,
            create_temporary_server(NUMBA_CACHE_DIR=cache_directory) as server,
        ):
            start_time = time.perf_counter()
            train_model(server.start().client, upload_dataset(server.client), **spec)
            yield Measurement(
                f"start to first {name}, nothing compiled",
                time.perf_counter() - start_time,
                "s",
                max_value=20,
            )


def measure_tall_fit(fit_name, spec):
    """Yield the worker memory of training `spec` on 1,000,000 rows, and its time relative to 100,000 rows.

    The memory is the peak RSS increase divided by the table's size. `fit_name` labels the measurements.
    """
    row_count = 1_000_000
    with _run_warm_server() as server:
        client = server.client
        small_dataset, large_dataset = (
            upload_dataset(client, _generate_csv(dataset_row_count))
            for dataset_row_count in (row_count // 10, row_count)
        )
        job_process = _find_job_process(server)
        initial_rss_bytes = job_process.memory_info().rss
        peak_rss_bytes, _ = measure_peak_rss(
            lambda: [job_process], lambda: train_model(client, large_dataset, "y", **spec)
        )
        ratio = (peak_rss_bytes - initial_rss_bytes) / (8 * row_count * (_COLUMN_COUNT + 1))
        yield Measurement(
            f"worker memory for {fit_name}, 1,000,000 × 50", ratio, "× the table", max_value=1.5
        )
        small_seconds, large_seconds = (
            measure_median_seconds(
                lambda dataset=dataset: train_model(client, dataset, "y", **spec), run_count=3
            )[0]
            for dataset in (small_dataset, large_dataset)
        )
        yield Measurement(
            f"ten times the rows, {fit_name}",
            large_seconds / small_seconds,
            "× the time",
            max_value=12,
            note=f"({large_seconds:.2f} s)",
        )


@register_benchmark("service: tall table")
def benchmark_tall_table():
    """Measure a lasso's worker memory at 1,000,000 rows, and its time relative to 100,000 rows."""
    return measure_tall_fit("a lasso", LASSO)


@register_benchmark("service: memory over 1,000 jobs", is_slow=True)
def benchmark_memory_over_many_jobs():
    """Measure the RSS growth of the API and job processes over 1,000 jobs, after 200 warm-up jobs."""
    with _run_warm_server() as server:
        dataset = upload_dataset(server.client)
        processes = {"API": psutil.Process(server.process.pid), "child": _find_job_process(server)}

        def measure_rss_after_jobs(job_count):
            """Run `job_count` training jobs, then return each process's RSS in MB."""
            for seed in range(job_count):
                train_model(server.client, dataset, "count", name="many", seed=seed, **LASSO)
            return {name: process.memory_info().rss / MEGABYTE for name, process in processes.items()}

        baseline_mb, final_mb = measure_rss_after_jobs(200), measure_rss_after_jobs(1000)
    for name, rss_mb in final_mb.items():
        yield Measurement(
            f"{name}'s growth over 1,000 jobs",
            rss_mb - baseline_mb[name],
            "MB",
            max_value=10,
            note=f"(to {rss_mb:.0f})",
        )
