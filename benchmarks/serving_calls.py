"""Sequential HTTP latency of each prediction type, compared with the closest equivalent peer."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import polars as pl

from app.predictions.schemas import ARROW_MEDIA_TYPE
from benchmarks.call_peers import FEATURES, TREE_DEPTH
from benchmarks.harness import Measurement, SpeedComparison, measure_median_seconds, register_benchmark
from benchmarks.servers import create_http_caller, run_peer_server
from benchmarks.serving import build_request_body, generate_labelled_rows, run_authenticated_server
from benchmarks.serving_peers import NUMBERS
from tests.support.api import train_model, upload_dataset

_SPECS = {
    "linear": {},
    "poisson": {"target": "visits", "model": {"family": "poisson"}},
    "tree": {"model": {"kind": "tree", "prune": 0, "max_depth": TREE_DEPTH}},
    "derived": {
        "features": [*FEATURES, "when", "late", "ratio"],
        "derive": {"late": "hour(when) >= 12", "ratio": "x0 / (1 + abs(x1))"},
        "basis": [{"kind": "polynomial", "columns": ["x2"], "degree": 3}],
    },
}
# By the peer's route name: Fitwell's path, the body format, and the peer's libraries.
_CALLS = {
    "logistic": ("/api/v1/models/logistic/predict", "rows", "scikit-learn"),
    "logistic-explained": ("/api/v1/models/logistic/predict?explain=true", "rows", "shap"),
    "tree": ("/api/v1/models/tree/predict", "rows", "scikit-learn"),
    "tree-explained": ("/api/v1/models/tree/predict?explain=true", "rows", "shap"),
    "linear-interval": ("/api/v1/models/linear/predict?interval=0.9", "rows", "statsmodels"),
    "poisson-interval": ("/api/v1/models/poisson/predict?interval=0.9", "rows", "SciPy"),
    "csv": ("/api/v1/models/logistic/predict", "csv", "pandas + scikit-learn"),
    "columns": ("/api/v1/models/logistic/predict", "columns", "scikit-learn"),
    "tensors": ("/v2/models/logistic/infer", "tensors", "scikit-learn"),
}


# From this row count, these calls are also timed with Arrow in both directions, against their peer on JSON.
_ARROW_ROW_COUNT, _ARROW_CALLS, _ARROW_TARGET_SPEEDUP = 50_000, ("logistic", "logistic-explained", "tree"), 10


def generate_sales_table(row_count, seed):
    """Return the table of `generate_labelled_rows(row_count, seed)` with four additional columns.

    They are the datetime `when`, the regression target `amount`, the count target `visits` and `id`.
    """
    table, rng = generate_labelled_rows(row_count, seed), np.random.default_rng(seed)
    timestamps = np.datetime64("2024-01-01", "ms") + 1_000 * rng.integers(0, 30_000_000, row_count)
    return table.with_columns(
        when=pl.Series(timestamps).dt.to_string("%Y-%m-%d %H:%M:%S"),
        amount=2 * table["x0"] + table["x1"] + rng.normal(size=row_count),
        visits=pl.Series(rng.poisson(np.exp(1 + 0.3 * table["x0"].to_numpy()))),
        id=pl.int_range(row_count),
    )


@contextmanager
def run_server_with_models():
    """Yield an authenticated server with a model for each of `_SPECS`, and a function to send requests."""
    with run_authenticated_server() as server:
        dataset = upload_dataset(server.client, generate_sales_table(20_000, 0).write_csv())
        for name, spec in _SPECS.items():
            train_model(
                server.client, dataset, name=name, **{"target": "amount", "features": FEATURES} | spec
            )
        yield server, _create_authenticated_caller(server)


def _create_authenticated_caller(server):
    """Return a function that sends an HTTP request to `server` with its API key and returns the body."""
    return create_http_caller(server.port, {"Authorization": server.client.headers["Authorization"]})


def _build_request_bodies(table):
    """Encode `table` as predict request bodies. Return (body,) or (body, media type), by format name."""
    tensors = [
        {
            "name": name,
            "datatype": "FP64" if name in NUMBERS else "BYTES",
            "shape": [len(cells)],
            "data": cells,
        }
        for name, cells in table.to_dict(as_series=False).items()
    ]
    return {
        "rows": (json.dumps({"rows": table.to_dicts()}).encode(),),
        "columns": (json.dumps({"columns": table.to_dict(as_series=False)}).encode(),),
        "arrow": (
            table.write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue(),
            ARROW_MEDIA_TYPE,
        ),
        "csv": (table.write_csv().encode(), "text/csv"),
        "tensors": (json.dumps({"inputs": tensors}).encode(),),
    }


def _time_request(send_request, path, body, *request_arguments):
    """Return the median seconds of `send_request(path, body, *request_arguments)`.

    The run count depends only on the size of `body`, so it is the same for Fitwell and its peer.
    """
    run_count = min(max(5_000_000 // len(body), 5), 201)
    return measure_median_seconds(partial(send_request, path, body, *request_arguments), run_count)[0]


@register_benchmark("serving: each kind of prediction", is_slow=True)
def benchmark_prediction_kinds():
    """Time each type of prediction request in `_CALLS` against its peer, at 1, 1,000 and 50,000 rows.

    Also time a model with derived columns and, at 50,000 rows, `_ARROW_CALLS` with Arrow bodies.
    """
    with run_server_with_models() as (server, call_fitwell):
        generate_sales_table(20_000, 0).write_parquet(file := server.directory / "training.parquet")
        with run_peer_server("benchmarks.call_peers", file) as (_, port):
            call_peer = create_http_caller(port)
            for row_count in (1, 1_000, 50_000):
                table = generate_sales_table(row_count, 1)
                bodies = _build_request_bodies(table.select(FEATURES))
                for name, (path, body_format, peer) in _CALLS.items():
                    peer_seconds = {peer: _time_request(call_peer, f"/{name}", *bodies[body_format])}
                    yield SpeedComparison(
                        f"{row_count:,} row(s), {name}",
                        _time_request(call_fitwell, path, *bodies[body_format]),
                        peer_seconds,
                        2,
                    )
                    if row_count >= _ARROW_ROW_COUNT and name in _ARROW_CALLS:
                        yield SpeedComparison(
                            f"{row_count:,} row(s), {name}, Arrow",
                            _time_request(
                                partial(call_fitwell, Accept=ARROW_MEDIA_TYPE), path, *bodies["arrow"]
                            ),
                            {f"{peer}, on JSON": peer_seconds[peer]},
                            _ARROW_TARGET_SPEEDUP,
                        )
                body = _build_request_bodies(table.select(*FEATURES, "when"))["rows"]
                seconds = _time_request(call_fitwell, "/api/v1/models/derived/predict", *body)
                yield Measurement(
                    f"{row_count:,} row(s), derived columns, a date and a polynomial", 1_000 * seconds, "ms"
                )


@register_benchmark("serving: small requests beside large ones", is_slow=True)
def benchmark_small_requests_during_large_requests():
    """Measure the p99 latency of one-row requests while another client sends 50,000-row requests."""
    path, small_body, large_body = (
        "/api/v1/models/logistic/predict",
        build_request_body(1),
        build_request_body(50_000),
    )
    with run_authenticated_server() as server, ThreadPoolExecutor(1) as pool:
        send_small_request, send_large_request, latencies_ms = (
            _create_authenticated_caller(server),
            _create_authenticated_caller(server),
            [],
        )
        send_large_request(path, large_body)
        future = pool.submit(lambda: [send_large_request(path, large_body) for _ in range(15)])
        while not future.done():
            start_time = time.perf_counter()
            send_small_request(path, small_body)
            latencies_ms.append(1_000 * (time.perf_counter() - start_time))
            time.sleep(0.001)
        future.result()
    note = f"median {np.median(latencies_ms):.2f} ms, longest {max(latencies_ms):.0f} ms"
    return Measurement(
        "one row's p99 beside requests of 50,000 rows", np.quantile(latencies_ms, 0.99), "ms", note=note
    )
