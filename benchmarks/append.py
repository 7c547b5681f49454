"""The time to append 1,000 rows to a dataset of 10 million, against that of uploading the same 1,000."""

import json

import numpy as np
import polars as pl

from benchmarks.datasets import upload_as_parquet
from benchmarks.harness import Measurement, measure_interleaved_seconds, register_benchmark
from benchmarks.servers import create_http_caller, create_temporary_server
from tests.support.retraining import generate_customers

_PARENT_ROW_COUNT, _APPENDED_ROW_COUNT = 10_000_000, 1_000


@register_benchmark("append")
def benchmark_append():
    """Time an append of 1,000 rows to 10 million over HTTP, relative to an upload of the 1,000 rows.

    The runs are interleaved, and each append extends the dataset that the previous one created.
    """
    rng = np.random.default_rng(0)
    csv = pl.DataFrame(generate_customers(rng, _APPENDED_ROW_COUNT)).write_csv().encode()
    parent_rows = pl.concat([pl.DataFrame(generate_customers(rng, _PARENT_ROW_COUNT // 100))] * 100)
    with create_temporary_server(workers=0) as server:
        dataset_ids = [upload_as_parquet(server.start(), parent_rows)[0]]
        send_request = create_http_caller(server.port, server.auth_headers)
        append_seconds, upload_seconds = measure_interleaved_seconds(
            (
                lambda: send_request(f"/api/v1/datasets/{dataset_ids[-1]}/append", csv, "text/csv"),
                lambda response: dataset_ids.append(json.loads(response)["id"]),
            ),
            (lambda: send_request("/api/v1/datasets", csv, "text/csv"), json.loads),
            run_count=25,
        )
    note = f"{1_000 * append_seconds:.0f} ms against {1_000 * upload_seconds:.0f} ms"
    workload = f"append {_APPENDED_ROW_COUNT:,} rows to {_PARENT_ROW_COUNT:,}"
    return Measurement(
        workload, append_seconds / upload_seconds, "× an upload's time", max_value=1.5, note=note
    )
