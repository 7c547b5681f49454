"""Prediction throughput under wrk, on a generated table of 12 numbers and 3 categories and on public ones."""

import json
import statistics
import tempfile
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import polars as pl
import psutil

from app.core.settings import MEGABYTE
from benchmarks import wrk
from benchmarks.accuracy_suite import DATA_DIRECTORY, SUITE, load_split
from benchmarks.harness import Measurement, SpeedComparison, generate_correlated_features, register_benchmark
from benchmarks.servers import create_temporary_server, run_peer_server
from benchmarks.serving_peers import CATEGORIES, LOGISTIC_PEERS, NUMBERS, PEER_BY_KIND, RIDGE_LAMBDA
from tests.support.api import train_model, upload_dataset

JSON = {"Content-Type": "application/json"}
_ROUND_COUNT, _ROUND_SECONDS = 3, 2
_SPEEDUP_TARGET_BY_ROW_COUNT = {1: 2, 1_000: 3}
# The peers do not pool rare levels.
_LOGISTIC_SPEC = {"model": {"penalty": "ridge", "lambda": RIDGE_LAMBDA}, "min_level_rows": 1}
_PUBLIC_TABLE_NAMES = ("adult", "telco", "bank")


def generate_labelled_rows(row_count, seed=0):
    """Return `row_count` rows of numeric and categorical features with a yes/no target `y`."""
    rng = np.random.default_rng(seed)
    features = generate_correlated_features(row_count, len(NUMBERS), rng).round(4)
    codes = rng.integers(0, [4, 8, 12], (row_count, len(CATEGORIES)))
    score = features @ np.linspace(-1, 1, len(NUMBERS)) + np.cos(codes).sum(axis=1)
    columns = dict(zip(NUMBERS, features.T, strict=True))
    columns |= dict(zip(CATEGORIES, np.char.add("level_", codes.T.astype(str)), strict=True))
    return pl.DataFrame(columns | {"y": np.where(score + rng.logistic(size=row_count) > 0, "yes", "no")})


def build_request_body(row_count):
    """Return a JSON predict body with `row_count` rows."""
    return json.dumps({"rows": generate_labelled_rows(row_count, seed=1).drop("y").to_dicts()}).encode()


@contextmanager
def run_authenticated_server(**settings):
    """Yield a server with the dataset `training` and the model `logistic`. Its `client` has a write key."""
    with create_temporary_server(no_auth=False, **settings) as server:
        key = server.run_cli("keys", "create", "--scope", "write").stdout.strip()
        server.client.headers["Authorization"] = f"Bearer {key}"
        upload_dataset(server.start().client, generate_labelled_rows(20_000).write_csv(), name="training")
        train_model(
            server.client,
            "training",
            "y",
            name="logistic",
            model={"penalty": "ridge", "lambda": RIDGE_LAMBDA},
        )
        yield server


@contextmanager
def _run_fitwell_with_model(table, **spec):
    """Yield the process, predict URL and headers of a server with no workers and a predict-only key.

    The URL is that of a model of the column `y` of the Polars frame `table`, trained with `spec`.
    """
    with run_authenticated_server() as server:
        train_model(
            server.client, upload_dataset(server.client, table.write_csv()), "y", name="timed", **spec
        )
        key = server.run_cli("keys", "create", "--scope", "predict").stdout.strip()
        server.settings["workers"] = 0
        server.restart()
        url = f"{server.url}/api/v1/models/timed/predict"
        yield server.process, url, JSON | {"Authorization": f"Bearer {key}"}


@contextmanager
def _run_fitted_peer(name, table):
    """Yield the process, predict URL and headers of the peer `name`, fitted on the Polars frame `table`."""
    with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
        table.write_parquet(file.name)
        with run_peer_server("benchmarks.serving_peers", name, file.name) as (process, port):
            yield process, f"http://127.0.0.1:{port}/predict", JSON


def _fetch_probabilities(url, body, headers):
    """POST `body` to `url` and return the predicted probabilities."""
    return httpx.post(url, content=body, headers=headers, trust_env=False).json()["probabilities"]


def _measure_request_seconds(servers, body):
    """Return the median seconds per request of `body` under load, for each of `servers` by name.

    Each server is pinned to one core, and its first round is a warm-up.
    """
    request_rates = {name: [] for name in servers}
    for process, _, _ in servers.values():
        wrk.pin_to_one_core(process.pid)
    for _ in range(1 + _ROUND_COUNT):
        for name, (_, url, headers) in servers.items():
            request_rates[name].append(
                wrk.run_load_test(url, body, headers, _ROUND_SECONDS).requests_per_second
            )
            _fetch_probabilities(url, body, headers)  # drains the requests that wrk left in flight
    return {name: 1 / statistics.median(samples[1:]) for name, samples in request_rates.items()}


def _compare_logistic_throughput(table_name, training_rows, request_rows):
    """Yield Fitwell's throughput against `LOGISTIC_PEERS`, after checking that their probabilities match.

    `training_rows` and `request_rows` are Polars frames with a target `y`. `table_name` labels the results.
    """
    with ExitStack() as stack:
        servers = {"Fitwell": stack.enter_context(_run_fitwell_with_model(training_rows, **_LOGISTIC_SPEC))}
        servers |= {
            name: stack.enter_context(_run_fitted_peer(name, training_rows)) for name in LOGISTIC_PEERS
        }
        for row_count, target_speedup in _SPEEDUP_TARGET_BY_ROW_COUNT.items():
            body = json.dumps({"rows": request_rows.drop("y")[range(row_count)].to_dicts()}).encode()
            fitwell_probabilities, *peer_probabilities = (
                _fetch_probabilities(url, body, headers) for _, url, headers in servers.values()
            )
            for probabilities in peer_probabilities:
                np.testing.assert_allclose(probabilities, fitwell_probabilities, atol=1e-4)
            seconds_by_server = _measure_request_seconds(servers, body)
            note = "rows a second: " + ", ".join(
                f"{row_count / request_seconds:,.0f}" for request_seconds in seconds_by_server.values()
            )
            workload = f"{table_name}, a request of {row_count:,} row(s)"
            yield SpeedComparison(
                workload, seconds_by_server.pop("Fitwell"), seconds_by_server, target_speedup, note
            )


@register_benchmark("serving: generated table")
def benchmark_generated_table():
    """Compare a logistic model's single-core throughput with the peers', on generated rows."""
    return _compare_logistic_throughput(
        "generated", generate_labelled_rows(20_000), generate_labelled_rows(1_000, seed=1)
    )


def _prepare_public_rows(suite_table, frame):
    """Return the complete rows of `frame`, a subset of `suite_table`, with its target renamed to `y`.

    The peers don't impute. Booleans become text, since the peers read only numbers and text.
    """
    return (
        frame.drop(suite_table.exclude)
        .drop_nulls()
        .rename({suite_table.target: "y"})
        .with_columns(pl.col(pl.Boolean).replace_strict({False: "absent", True: "present"}))
    )


@register_benchmark("serving: public tables")
def benchmark_public_tables():
    """Compare a logistic model's single-core throughput with the peers', on public tables' held-out rows."""
    if not DATA_DIRECTORY.exists():
        print(f"skipped: the public tables need {DATA_DIRECTORY}")
        return
    for suite_table in SUITE:
        if suite_table.name in _PUBLIC_TABLE_NAMES:
            split = load_split(suite_table)
            yield from _compare_logistic_throughput(
                suite_table.name,
                _prepare_public_rows(suite_table, split.train_frame),
                _prepare_public_rows(suite_table, split.test_frame),
            )


@register_benchmark("serving: additive and boosting")
def benchmark_nonlinear_models():
    """Compare each model kind in `PEER_BY_KIND` with its peer, by single-core one-row throughput."""
    table = generate_labelled_rows(20_000)
    for kind, peer in PEER_BY_KIND.items():
        with (
            _run_fitwell_with_model(table, model={"kind": kind}) as fitwell_server,
            _run_fitted_peer(peer, table) as peer_server,
        ):
            servers = {"Fitwell": fitwell_server, peer: peer_server}
            seconds_by_server = _measure_request_seconds(servers, build_request_body(1))
        yield SpeedComparison(f"one row, {kind}", seconds_by_server.pop("Fitwell"), seconds_by_server, 5)


@register_benchmark("serving: memory over a million predictions", is_slow=True)
def benchmark_memory_over_many_predictions():
    """Measure the API process's RSS growth over a million one-row requests."""
    body, request_count = build_request_body(1), 0
    with _run_fitwell_with_model(generate_labelled_rows(20_000), **_LOGISTIC_SPEC) as (process, url, headers):
        wrk.run_load_test(url, body, headers, seconds=2)
        get_memory_info = psutil.Process(process.pid).memory_info
        initial_rss_mb = get_memory_info().rss / MEGABYTE
        while request_count < 1_000_000:
            request_count += wrk.run_load_test(url, body, headers, seconds=5).request_count
        rss_growth_mb = get_memory_info().rss / MEGABYTE - initial_rss_mb
    return Measurement(
        f"the API's growth over {request_count:,} requests",
        rss_growth_mb,
        "MB",
        max_value=2,
        note=f"from {initial_rss_mb:.0f} MB",
    )
