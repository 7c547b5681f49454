"""Benchmarks of the list endpoints with 100,000 jobs and models, on SQLite and Postgres."""

import json
import tempfile
from contextlib import closing
from functools import partial

import numpy as np
from sqlalchemy import insert, select

from app.core.database import Database, generate_id
from app.jobs.tables import Job
from app.models.tables import Model, ModelScore
from benchmarks.datasets import compare_with_peer
from benchmarks.harness import Measurement, measure_median_seconds, register_benchmark
from benchmarks.servers import (
    create_http_caller,
    create_temporary_server,
    run_peer_server,
    run_temporary_postgres,
)
from tests.support.api import train_model, upload_dataset

_RECORD_COUNT = 100_000
_JOB_FILTERS = ["status=failed", "kind=curve", "name=m7", "name=none", "dataset=rentals"]
_JOB_FILTERS += ["name=m7&status=failed", "kind=train&status=queued"]
_MODEL_FILTERS = ["", "name=m7", "dataset=rentals", "name=m7&dataset=rentals", "name=real&dataset=rentals"]


def _duplicate_job_and_model(url):
    """Insert `_RECORD_COUNT` copies of the only job and model into the database at `url`.

    Return the id of the middle copy under the keys "jobs" and "models", for use as a cursor.
    """
    with closing(Database(url)) as database, database.begin_write() as session:
        job, model = (
            dict(session.execute(select(table.__table__)).mappings().one()) for table in (Job, Model)
        )
        jobs = [job | {"id": generate_id("job"), "name": f"m{index % 100}"} for index in range(_RECORD_COUNT)]
        models = [
            model | {"id": generate_id("mdl"), "name": job["name"], "version": index, "job_id": job["id"]}
            for index, job in enumerate(jobs)
        ]
        scores = [
            {
                "model_id": model_row["id"],
                "name": model_row["name"],
                "dataset_id": model_row["dataset_id"],
                "loss": loss,
            }
            for model_row, loss in zip(
                models, np.random.default_rng(0).random(_RECORD_COUNT).tolist(), strict=True
            )
        ]
        session.execute(insert(Job.__table__), jobs)
        session.execute(insert(Model.__table__), models)
        session.execute(insert(ModelScore.__table__).values(metric="mse"), scores)
    return {"jobs": jobs[_RECORD_COUNT // 2]["id"], "models": models[_RECORD_COUNT // 2]["id"]}


def _time_slowest_second_page(send_request):
    """Time page 2 of each filtered list, and `/metrics`. Return the slowest's seconds and path."""
    paths = [f"/api/v1/jobs?{query}" for query in _JOB_FILTERS]
    paths += [
        f"/api/v1/models?{query}{sort_parameter}"
        for query in _MODEL_FILTERS
        for sort_parameter in ("", "&sort=mse")
    ]
    cursors = [json.loads(send_request(path))["next_cursor"] for path in paths]
    paths = [
        f"{path}&cursor={cursor}" if cursor else path for path, cursor in zip(paths, cursors, strict=True)
    ]
    return max(
        (measure_median_seconds(partial(send_request, path))[0], path) for path in [*paths, "/metrics"]
    )


def _benchmark_lists(database_name, database_url):
    """Yield the latency of the job and model lists relative to a FastAPI + SQLAlchemy server's.

    Also yield the slowest filtered page's latency. The servers share `database_url`, and `database_name`
    labels the results.
    """
    with create_temporary_server(database_url=database_url) as server:
        train_model(
            server.start().client, upload_dataset(server.client, name="rentals"), "count", name="real"
        )
        middle_ids, request_fitwell = _duplicate_job_and_model(database_url), create_http_caller(server.port)
        with run_peer_server("benchmarks.list_peer", database_url) as (_, port):
            request_peer = create_http_caller(port)
            for resource, cursor in middle_ids.items():
                for page_size in (50, 1_000):
                    path = f"/api/v1/{resource}?limit={page_size}&cursor={cursor}"
                    workload = f"{page_size:,} of {_RECORD_COUNT:,} {resource}, {database_name}"
                    yield compare_with_peer(
                        workload,
                        partial(request_fitwell, path),
                        "FastAPI + SQLAlchemy (hand-written)",
                        partial(request_peer, path),
                        run_count=51,
                    )
        seconds, path = _time_slowest_second_page(request_fitwell)
        yield Measurement(
            f"the slowest filtered page, {database_name}", 1_000 * seconds, "ms", max_value=50, note=path
        )


@register_benchmark("lists on SQLite", is_slow=True)
def benchmark_sqlite_lists():
    """Measure the latency of the job and model list endpoints on a temporary SQLite database."""
    with tempfile.TemporaryDirectory() as directory:
        yield from _benchmark_lists("SQLite", f"sqlite:///{directory}/lists.db")


@register_benchmark("lists on Postgres", is_slow=True)
def benchmark_postgres_lists():
    """Measure the latency of the job and model list endpoints on a temporary Postgres server."""
    with run_temporary_postgres() as postgres:
        yield from _benchmark_lists("Postgres", postgres.create_database())
