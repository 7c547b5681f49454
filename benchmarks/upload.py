"""Upload benchmarks over HTTP: speed against pandas, peak memory, and fuzzing with corrupt files."""

import gzip
import json
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec

import numpy as np
import polars as pl
import psutil
import xlsxwriter

from app.core.settings import MEGABYTE
from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    measure_interleaved_seconds,
    measure_median_seconds,
    register_benchmark,
)
from benchmarks.servers import create_http_caller, create_temporary_server, measure_peak_rss
from tests.support.api import upload_dataset
from tests.support.fuzzing import generate_corrupt_file


@contextmanager
def _start_server(**settings):
    """Start a temporary server without workers, and yield it with its directory."""
    with create_temporary_server(workers=0, **settings) as server:
        yield server.start(), server.directory


def _generate_numeric_frame(row_count, rng):
    """Return a frame of 50 standard normal columns."""
    return pl.DataFrame({f"x{j}": rng.standard_normal(row_count) for j in range(50)})


def _generate_mixed_frame(row_count, rng):
    """Return a frame of 19 integer, date, boolean, text and float columns, with some missing values."""
    level_names = pl.Series([f"level {n}" for n in range(200)])
    timestamps = pl.Series(rng.integers(1.6e9, 1.7e9, row_count) * 1000).cast(pl.Datetime("ms"))
    return pl.DataFrame(
        {
            "id": np.arange(row_count),
            "when": timestamps.dt.to_string("%F %T"),
            "member": rng.random(row_count) < 0.5,
        }
        | {f"text{j}": level_names.gather(rng.integers(0, 5 * 3**j, row_count)) for j in range(4)}
        | {f"count{j}": rng.poisson(10**j, row_count) for j in range(4)}
        | {
            f"x{j}": pl.Series(rng.standard_normal(row_count)).scatter(range(j, row_count, 50), None)
            for j in range(8)
        }
    )


def write_csv(path, generate_frame, megabytes):
    """Write chunks from `generate_frame` to `path` until it reaches `megabytes`, and return `path`."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            generate_frame(10_000, rng).write_csv(file, include_header=not file.tell(), float_precision=6)
    return path


def upload_with_curl(server, path):
    """Upload `path` with curl, as the README does, and return the dataset's JSON."""
    command = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", "-X", "POST", "-T", path]
    command.append(f"{server.url}/api/v1/datasets?name=sent")
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def delete_dataset(server, dataset):
    """Delete `dataset` through the API."""
    server.client.delete(f"/datasets/{dataset['id']}").raise_for_status()


def _compare_with_pandas(server, workload, path, read_frame, target_speedup):
    """Time an upload of `path` against pandas' `read_frame` plus `to_parquet`.

    Return a `SpeedComparison` with `target_speedup`. Each output is deleted before the next run, so that the
    two reuse the same page cache.
    """
    output_path = path.with_name("out.parquet")
    fitwell_seconds, pandas_seconds = measure_interleaved_seconds(
        (lambda: upload_with_curl(server, path), partial(delete_dataset, server)),
        (lambda: read_frame(path).to_parquet(output_path), lambda _: output_path.unlink()),
    )
    size_mb = path.stat().st_size / 1e6
    return SpeedComparison(
        f"{size_mb:.0f} MB stored, {workload}",
        fitwell_seconds,
        {"pandas + to_parquet": pandas_seconds},
        target_speedup,
    )


@register_benchmark("upload: 100 MB against pandas")
def benchmark_csv_upload():
    """Compare uploads of a numeric and a mixed 100 MB CSV file with pandas."""
    import pandas as pd

    with _start_server() as (server, directory):
        for name, generate_frame, target_speedup in (
            ("CSV of 50 numbers", _generate_numeric_frame, 1.8),
            ("CSV of 19 mixed columns", _generate_mixed_frame, 1),
        ):
            yield _compare_with_pandas(
                server,
                name,
                write_csv(directory / "table.csv", generate_frame, 100),
                pd.read_csv,
                target_speedup,
            )


@register_benchmark("upload: 1,000 rows")
def benchmark_small_upload():
    """Measure the latency of uploading a numeric and a mixed CSV file of 1,000 rows."""
    with _start_server() as (server, _):
        send_request = create_http_caller(server.port)
        for name, generate_frame in (
            ("50 numbers", _generate_numeric_frame),
            ("19 mixed columns", _generate_mixed_frame),
        ):
            csv = generate_frame(1_000, np.random.default_rng(0)).write_csv(float_precision=6).encode()
            seconds, _ = measure_median_seconds(
                partial(send_request, "/api/v1/datasets", csv, "text/csv"), 25
            )
            yield Measurement(f"upload of 1,000 rows, {name}", 1000 * seconds, "ms", max_value=30)


def write_format_samples(directory):
    """Write one file per format to `directory`, and yield its name, path and pandas reader."""
    import pandas as pd

    rng = np.random.default_rng(0)
    mixed_frame = _generate_mixed_frame(200_000, rng).with_columns(pl.col(pl.Float64).round(6))
    postal_codes = pl.Series("zip", rng.integers(0, 99_999, mixed_frame.height)).cast(pl.String).str.zfill(5)
    date_texts = pl.col("when").str.to_datetime().dt.to_string("%d.%m.%Y")
    wide_frame = pl.DataFrame(rng.standard_normal((500, 5_000)).round(6))
    words = np.array(
        ["the", "room", "was", "clean,", 'a "suite"', "café", "near", "2", "stations.\n", "never"]
    )
    reviews = [" ".join(row) for row in rng.choice(words, (100_000, 50)).tolist()]
    text_frame = pl.DataFrame({"stars": rng.integers(1, 6, len(reviews)), "review": reviews})
    r_style_options = {"null_value": "NA", "quote_style": "non_numeric"}
    formats = {
        "CSV with NA and quotes": (partial(mixed_frame.write_csv, **r_style_options), pd.read_csv),
        "CSV with postal codes": (mixed_frame.with_columns(postal_codes).write_csv, pd.read_csv),
        "CSV with decimal commas": (
            partial(mixed_frame.with_columns(date_texts).write_csv, separator=";", decimal_comma=True),
            partial(pd.read_csv, sep=";", decimal=","),
        ),
        "CSV of 5,000 columns": (wide_frame.write_csv, pd.read_csv),
        "CSV of long texts": (text_frame.write_csv, pd.read_csv),
        "gzip": (
            lambda path: path.write_bytes(gzip.compress(mixed_frame.write_csv().encode(), 1)),
            partial(pd.read_csv, compression="gzip"),
        ),
        "Parquet": (mixed_frame.write_parquet, pd.read_parquet),
        "JSON": (mixed_frame.head(50_000).write_json, pd.read_json),
        "JSON Lines": (mixed_frame.head(50_000).write_ndjson, partial(pd.read_json, lines=True)),
        "xlsx": (lambda path: _write_xlsx(mixed_frame.head(10_000), path), pd.read_excel),
    }
    for index, (name, (write_file, read_frame)) in enumerate(formats.items()):
        write_file(path := directory / f"form-{index}")
        yield name, path, read_frame


def _write_xlsx(table, path):
    """Write the Polars frame `table` to `path` as a workbook with one sheet."""
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([table.columns, *table.rows()]):
            sheet.write_row(index, 0, row)


@register_benchmark("upload: other formats", is_slow=True)
def benchmark_other_formats():
    """Compare uploads of CSV dialects, gzip, Parquet, JSON and xlsx with pandas, without a target speedup.

    xlsx is skipped unless openpyxl, which pandas needs for it, is installed.
    """
    with _start_server() as (server, directory):
        for name, path, read_frame in write_format_samples(directory):
            if name != "xlsx" or find_spec("openpyxl"):
                yield _compare_with_pandas(server, name, path, read_frame, 0)


@register_benchmark("upload: the first after a start")
def benchmark_first_upload():
    """Measure the latency of the first upload after the server starts."""
    with _start_server() as (server, _):
        time.sleep(2)  # about the time that a user takes to type the request
        start_time = time.perf_counter()
        upload_dataset(server.client)
        yield Measurement(
            "first upload, 2 s after the start",
            1000 * (time.perf_counter() - start_time),
            "ms",
            max_value=200,
        )


@register_benchmark("upload: memory for 1 GB", is_slow=True)
def benchmark_upload_memory():
    """Measure the peak memory of uploading and of profiling a 1 GB CSV file."""
    with _start_server() as (server, directory):
        path = write_csv(directory / "table.csv", _generate_mixed_frame, 1000)
        operations = {
            "upload": lambda: upload_with_curl(server, path),
            "profile": lambda: server.client.get("/datasets/sent/profile?target=x0").raise_for_status(),
        }
        api_process = psutil.Process(server.process.pid)
        for name, operation in operations.items():
            peak_rss_bytes, seconds = measure_peak_rss(
                lambda: [api_process, *api_process.children()], operation
            )
            peak_megabytes, note = peak_rss_bytes / MEGABYTE, f"(in {seconds:.1f} s)"
            yield Measurement(
                f"{name} of a 1 GB CSV, peak memory", peak_megabytes, "MB", max_value=1000, note=note
            )


@register_benchmark("upload: corrupt files", is_slow=True)
def fuzz_uploads(seeds=range(5_000)):
    """Upload one corrupt file for each of `seeds`, with limits of 1 GB and 10 s.

    Each must be rejected with a 4xx, or be stored such that its rows and profile can be fetched. Yield the
    count of violations, the count of parser crashes or exceeded limits, and the maximum response time.
    """
    failed_seeds, crashed_seeds, max_seconds = [], [], 0.0
    with _start_server(job_memory_mb=1024, job_seconds=10) as (server, _):
        upload_dataset(server.client)
        for seed in seeds:
            content, options = generate_corrupt_file(seed)
            start_time = time.perf_counter()
            response = server.client.post("/datasets", content=content, params=options)
            max_seconds = max(max_seconds, time.perf_counter() - start_time)
            responses = [response]
            if response.status_code == 201:
                dataset_url, target = (
                    f"/datasets/{response.json()['id']}",
                    response.json()["columns"][-1]["name"],
                )
                responses += [server.client.get(f"{dataset_url}/rows")]
                responses += [server.client.get(f"{dataset_url}/profile", params={"target": target})]
            if response.status_code >= 500 or any(follow_up.is_error for follow_up in responses[1:]):
                failed_seeds.append(seed)
            elif response.is_error and (
                "crashed" in response.text or response.json()["code"].endswith("_limit")
            ):
                crashed_seeds.append(seed)
    yield Measurement(
        f"errors on {len(seeds):,} corrupt files",
        len(failed_seeds),
        "",
        max_value=0,
        note=str(failed_seeds[:20] or ""),
    )
    yield Measurement(
        "rejected by a pool process crash or a resource limit",
        len(crashed_seeds),
        "",
        note=str(crashed_seeds[:20] or ""),
    )
    yield Measurement("slowest response", max_seconds, "s", max_value=10)
