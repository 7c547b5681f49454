"""Benchmarks of training over HTTP on tables larger than a job's memory. They need 17 GB of free disk."""

import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from app.core.settings import MEGABYTE
from app.ingest.formats.parquet import write_parquet
from benchmarks.harness import Measurement, generate_correlated_features, register_benchmark
from benchmarks.servers import measure_peak_rss
from tests.support.api import train_model, upload_dataset
from tests.support.bucket import Bucket
from tests.support.cluster import Cluster
from tests.support.programs import wait_until
from tests.support.server import Server

_COLUMN_COUNT, _CHUNK_ROW_COUNT = 50, 100_000
# Low enough that the smaller table is streamed too.
_JOB_MEMORY_MB = 700
_SPECS = {
    "lasso, 100 λ × 5 folds": {"target": "amount", "exclude": ["label"], "model": {"penalty": "lasso"}},
    "logistic, 20% holdout": {"target": "label", "exclude": ["amount"]},
}


def _generate_frames(row_count):
    """Yield `row_count` rows of correlated features and two targets, as (frame, is_last=False) chunks."""
    rng = np.random.default_rng(0)
    for _ in range(row_count // _CHUNK_ROW_COUNT):
        features = generate_correlated_features(_CHUNK_ROW_COUNT, _COLUMN_COUNT, rng)
        score = features[:, :10] @ np.linspace(-1, 1, 10)
        targets = {"amount": rng.normal(score), "label": rng.logistic(score) > 0}
        yield pl.DataFrame({f"x{j}": column for j, column in enumerate(features.T)} | targets), False


def _upload_frames(server, directory, frames):
    """Write the chunks `frames` to a Parquet file in `directory`, upload it, and return the dataset."""
    file = directory / "table.parquet"
    write_parquet(frames, file)
    server.client.timeout = 3600
    with file.open("rb") as content:
        dataset = upload_dataset(server.client, content)
    file.unlink()
    return dataset


def _measure_fits(server, dataset, specs=_SPECS, **settings):
    """Train each of `specs` on `dataset`, in a new worker of `server` with `settings`.

    Return the seconds and the job process's peak RSS in MB, by spec name.
    """
    measurements = {}
    with server.run_worker(job_memory_mb=_JOB_MEMORY_MB, **settings) as worker:
        job_process = wait_until(psutil.Process(worker.pid).children)[0]
        wait_until(lambda: job_process.cpu_percent(1.5) < 2)  # idle once its kernels are loaded
        # An untimed warm-up, so that the file is in the page cache, up to its capacity, at every size.
        train_model(server.client, dataset, **next(iter(specs.values())))
        for name, spec in specs.items():
            peak_rss_bytes, seconds = measure_peak_rss(
                lambda: [job_process], partial(train_model, server.client, dataset, **spec)
            )
            measurements[name] = seconds, peak_rss_bytes / MEGABYTE
    return measurements


@register_benchmark("scale: streaming 20 million rows", is_slow=True)
def benchmark_streaming():
    """Measure streamed training's peak memory at 20 million rows, and its time relative to 2 million."""
    with (
        tempfile.TemporaryDirectory() as directory_name,
        closing(Server(directory := Path(directory_name), workers=0)) as server,
    ):
        server.start()
        small_table_results, large_table_results = (
            _measure_fits(server, _upload_frames(server, directory, _generate_frames(row_count)))
            for row_count in (2_000_000, 20_000_000)
        )
    for fit_name, (seconds, megabytes) in large_table_results.items():
        yield Measurement(f"the worker during {fit_name}, 20,000,000 × 50", megabytes, "MB", max_value=1000)
        note = f"({seconds:.1f} s against {small_table_results[fit_name][0]:.1f} s)"
        yield Measurement(
            f"ten times the rows, {fit_name}",
            seconds / small_table_results[fit_name][0],
            "× the time",
            max_value=12,
            note=note,
        )


@register_benchmark("scale: folds grouped by text", is_slow=True)
def benchmark_grouped_folds():
    """Time a streamed lasso on 2 million rows with random folds, and with folds grouped by 200,000 texts."""
    rng = np.random.default_rng(1)
    frames = (
        (
            frame.with_columns(customer="C-" + pl.Series(rng.integers(200_000, size=frame.height)).cast(str)),
            is_last,
        )
        for frame, is_last in _generate_frames(2_000_000)
    )
    spec = {"target": "amount", "model": {"penalty": "lasso"}}
    specs = {
        "random folds": spec | {"exclude": ["label", "customer"], "validation": {"folds": 5}},
        "folds grouped by text": spec
        | {"exclude": ["label"], "validation": {"folds": 5, "group": "customer"}},
    }
    with (
        tempfile.TemporaryDirectory() as directory_name,
        closing(Server(directory := Path(directory_name), workers=0)) as server,
    ):
        dataset = _upload_frames(server.start(), directory, frames)
        for fit_name, (seconds, megabytes) in _measure_fits(server, dataset, specs).items():
            yield Measurement(
                f"lasso, {fit_name}, 2,000,000 × 50", seconds, "s", note=f"({megabytes:.0f} MB)"
            )


@register_benchmark("scale: bucket and Dask", is_slow=True)
def benchmark_bucket_and_dask():
    """Time training on 2 million rows from local and S3 storage, both streamed and on a Dask cluster."""
    for storage in ("directory", "bucket"):
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            bucket = Bucket(directory / "bucket") if storage == "bucket" else None
            environment_variables = bucket.variables if bucket else {}
            try:
                server = Server(
                    directory, workers=0, storage_url=bucket and bucket.url, **environment_variables
                )
                with (
                    closing(server),
                    closing(Cluster(directory / "cluster", **environment_variables)) as cluster,
                ):
                    dataset = _upload_frames(server.start(), directory, _generate_frames(2_000_000))
                    # An untimed warm-up, so that the Dask workers load the kernels.
                    _measure_fits(server, dataset, dask_address=cluster.address)
                    for mode, address in (("streamed", None), ("on two Dask workers", cluster.address)):
                        for fit_name, (seconds, _) in _measure_fits(
                            server, dataset, dask_address=address
                        ).items():
                            yield Measurement(
                                f"{fit_name}, 2,000,000 × 50, {mode} from a {storage}", seconds, "s"
                            )
            finally:
                if bucket:
                    bucket.stop()
