"""Tests that in-memory, streamed and Dask training agree, and of outages, with a real S3 server."""

import io
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from app.worker.dask_cluster import connect_cluster
from engine.core.errors import DataUnavailableError
from tests.support.api import assert_problem, run_job, train_model, upload_dataset, wait_for_job
from tests.support.cluster import Cluster
from tests.support.programs import wait_until
from tests.support.retraining import corrupt_columns, generate_customers
from tests.support.server import Server

pytestmark = pytest.mark.slow

ROW_COUNT, NUMERIC_COLUMN_COUNT = 320_000, 40
# The table takes over 100 MB, so a job with this limit must stream it.
SMALL_MEMORY_MB = 200
TARGETS = ["amount", "label", "visits", "kind"]
FEATURE_SUBSET = [f"x{j}" for j in range(4)]


def build_spec(target, **fields):
    """Return a training spec for `target` that excludes the other target columns."""
    return {"target": target, "exclude": [name for name in TARGETS if name != target], **fields}


SPECS = {
    "lasso": build_spec("amount", model={"penalty": "lasso"}),
    "curves": build_spec(
        "amount",
        derive={"size": "abs(x1) + 1"},
        filter="x2 > -2",
        weights="size",
        basis=[{"kind": "spline", "columns": ["x0"]}],
        interactions=[["shop", "x3"]],
        metric="mae",
        model={"penalty": "ridge", "lambda": [0.001, 0.1]},
        validation={"kind": "time", "column": "x4", "folds": 2},
    ),
    "logistic": build_spec("label", metric="auc", validation={"folds": 2}),
    "poisson": build_spec("visits", model={"family": "poisson", "penalty": "lasso", "lambda": 0.01}),
    "multinomial": build_spec("kind", model={"penalty": "ridge", "lambda": 0.01}),
    "descent": build_spec("amount", model={"solver": {"kind": "batch_gd"}}),
}
# Dask's workers download their columns on every pass, and have no memory limit to exceed.
NARROW_SPECS = {
    name: wide_spec | {"exclude": wide_spec["exclude"] + [f"x{j}" for j in range(6, NUMERIC_COLUMN_COUNT)]}
    for name, wide_spec in SPECS.items()
}


def generate_parquet_table():
    """Return Parquet bytes with `ROW_COUNT` rows of features and the four `TARGETS`."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(NUMERIC_COLUMN_COUNT, ROW_COUNT))
    shop = np.sort(rng.integers(0, 6, ROW_COUNT))  # sorted, so that shards have different levels
    score = x[0] - 0.5 * x[1] + 0.1 * shop
    columns = {f"x{j}": values for j, values in enumerate(x)} | {
        "x5": np.where(x[5] > 2, np.nan, x[5]),
        "shop": np.array(list("abcdef"))[shop],
        "amount": score + rng.normal(size=ROW_COUNT),
        "label": np.where(score > rng.logistic(size=ROW_COUNT), "yes", "no"),
        "visits": rng.poisson(np.exp(score / 3)),
        "kind": np.array(list("pqr"))[np.digitize(score + rng.logistic(size=ROW_COUNT), [-1, 1])],
    }
    pl.DataFrame(columns, nan_to_null=True).write_parquet(file := io.BytesIO(), compression="uncompressed")
    return file.getvalue()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bucket):
    """Yield a Dask cluster that has the bucket's credentials."""
    with closing(Cluster(tmp_path_factory.mktemp("cluster"), **bucket.variables)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def api_server(tmp_path_factory, bucket):
    """Yield a server with the dataset `tall` and no worker, so that each test configures a worker."""
    directory = tmp_path_factory.mktemp("api")
    with closing(Server(directory, workers=0, storage_url=bucket.url, **bucket.variables)) as server:
        upload_dataset(server.start().client, generate_parquet_table(), name="tall")
        yield server


class UnimportableTask:
    """A task that fails to unpickle, as it would on a worker with a different release."""

    def __reduce__(self):
        """Return a pickle recipe that imports a nonexistent module when it is loaded."""
        return __import__, ("app.no_such_module",)


def fetch_fit_summary(server, result):
    """Return the terms, coefficients and validation scores of the model in the job `result`."""
    model = server.client.get(f"/models/{result['model_id']}").json()
    search_candidates = server.client.get(f"/models/{model['id']}/search").json().get("candidates", [])
    scores = [score for candidate in search_candidates for score in candidate["folds"]]
    scores += [value for value in model["metrics"]["validation"].values() if isinstance(value, float)]
    return (
        [coefficient["term"] for coefficient in model["theta"]],
        [coefficient["value"] for coefficient in model["theta"]],
        scores,
    )


def fit_all_specs(server, specs):
    """Train each of `specs` on the dataset `tall`, and return (terms, coefficients, scores) by spec name."""
    return {
        name: fetch_fit_summary(server, train_model(server.client, "tall", **spec))
        for name, spec in specs.items()
    }


def assert_same_fit(actual, expected):
    """Assert that the (terms, coefficients, scores) tuples `actual` and `expected` match.

    The terms must be equal, and the numbers equal to a relative tolerance of 1e-8.
    """
    assert actual[0] == expected[0]
    for actual_values, expected_values in zip(actual[1:], expected[1:], strict=True):
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-8, atol=1e-12)


@pytest.fixture(scope="module")
def in_memory_fits(api_server):
    """Return the summaries of in-memory fits: `.wide` for `SPECS`, and `.narrow` for `NARROW_SPECS`."""
    with api_server.run_worker():
        return SimpleNamespace(
            wide=fit_all_specs(api_server, SPECS), narrow=fit_all_specs(api_server, NARROW_SPECS)
        )


def test_training_over_memory_limit_streams_or_reports_required_memory(api_server, in_memory_fits):
    with api_server.run_worker(job_memory_mb=SMALL_MEMORY_MB):
        for name, actual in fit_all_specs(api_server, SPECS).items():
            assert_same_fit(actual, in_memory_fits.wide[name])
        for model in ({"kind": "tree"}, {"solver": {"kind": "sgd"}}, {"solver": {"kind": "minibatch"}}):
            error = run_job(api_server.client, "train", dataset="tall", **build_spec("amount", model=model))[
                "error"
            ]
            assert error["code"] == "memory_limit"
            assert f"MB of memory, and the job's limit is {SMALL_MEMORY_MB} MB" in error["detail"]
        model = train_model(api_server.client, "tall", **SPECS["lasso"])["model_id"]
        batch_job = run_job(api_server.client, "predict", model=model, dataset="tall", format="parquet")
    assert (
        pl.read_parquet(api_server.client.get(f"/jobs/{batch_job['id']}/output").content).height == ROW_COUNT
    )
    assert api_server.client.get("/datasets/tall/profile").json()["rows"] == ROW_COUNT


def test_dask_training_with_killed_worker_matches_in_memory_fits(api_server, cluster, in_memory_fits):
    def submit_job(spec):
        """Submit a training job for `spec`, and return it once the Dask scheduler has over 20 new tasks."""
        initial_task_count = cluster.count_tasks()[1]
        job = api_server.client.post("/jobs/train", json={"dataset": "tall", **spec}).json()
        wait_until(lambda: cluster.count_tasks()[1] > initial_task_count + 20)
        return job

    with api_server.run_worker(dask_address=cluster.address):
        job = submit_job(NARROW_SPECS["logistic"])
        cluster.workers[0].kill()
        assert api_server.client.get(f"/jobs/{job['id']}").json()["status"] == "running"
        cluster.workers.append(cluster.add_worker())
        job = wait_for_job(api_server.client, job)
        assert (job["error"], job["attempt"]) == (None, 1)
        assert_same_fit(fetch_fit_summary(api_server, job["result"]), in_memory_fits.narrow["logistic"])
        for name in SPECS.keys() - {"logistic"}:
            assert_same_fit(
                fetch_fit_summary(api_server, train_model(api_server.client, "tall", **NARROW_SPECS[name])),
                in_memory_fits.narrow[name],
            )

        # Tree training can't be distributed over shards, so it runs in the job process.
        train_model(
            api_server.client,
            "tall",
            "amount",
            features=FEATURE_SUBSET,
            model={"kind": "tree", "max_depth": 2, "prune": 0},
        )

        nonterminating_model = {"solver": {"kind": "batch_gd", "tol": 0, "max_epochs": 1_000_000}}
        job = submit_job(build_spec("label", features=FEATURE_SUBSET, model=nonterminating_model))
        wait_until(
            lambda: (api_server.client.get(f"/jobs/{job['id']}").json()["progress"] or {}).get("epoch")
        )
        assert api_server.client.post(f"/jobs/{job['id']}/cancel").json()["status"] == "cancelled"
        wait_until(lambda: cluster.count_tasks()[0] == 0)


def test_dask_retraining_on_appended_files_in_bucket_excludes_rejected_segment(api_server, cluster):
    client, rng = api_server.client, np.random.default_rng(0)
    upload_dataset(client, pl.DataFrame(generate_customers(rng, 2_000)).write_csv(), name="weekly")
    with api_server.run_worker(dask_address=cluster.address):
        train_model(client, "weekly", "y", name="weekly", filter="tenure > 1", validation={"folds": 2})
        for corruption in ("inverted", None):
            content = pl.DataFrame(corrupt_columns(rng, generate_customers(rng, 300), corruption)).write_csv()
            client.post("/datasets/weekly/append", content=content).raise_for_status()
            job = wait_for_job(client, client.post("/models/weekly/retrain", json={"promote": True}).json())
            assert job["result"]["promotion"]["promoted"] == (corruption is None), job
    assert job["result"]["excluded_rows"] == 300


def test_dask_task_error_propagates_unlogged_and_cluster_loss_raises_unavailable(cluster, monkeypatch):
    """Check that a task's error is re-raised but not logged, and an outage raises `DataUnavailableError`."""
    with connect_cluster(cluster.address) as run_tasks:

        def assert_task_raises_data_unavailable(pattern, task=int):
            """Assert that running the task `task` raises a `DataUnavailableError` matching `pattern`."""
            with pytest.raises(DataUnavailableError, match=pattern):
                list(run_tasks([task]))

        with pytest.raises(ValueError, match="a user's value"):
            list(run_tasks([partial(float, "a user's value")]))
        assert "a user's value" not in cluster.read_log()
        assert_task_raises_data_unavailable("Install this release", UnimportableTask())
        monkeypatch.setattr("app.worker.dask_cluster._TIMEOUT_SECONDS", 0.3)
        for worker in cluster.workers:
            worker.kill()
        wait_until(lambda: not cluster.client.nthreads())
        cluster.client.close()
        assert_task_raises_data_unavailable("no workers")
        cluster.scheduler.send_signal(signal.SIGSTOP)
        assert_task_raises_data_unavailable("was lost")
        cluster.scheduler.kill()
        assert_task_raises_data_unavailable("was lost")


def test_deployment_sharing_only_postgres_and_bucket_tolerates_process_loss(start_server, postgres, bucket):
    shared_settings = {
        "database_url": postgres.create_database(),
        "storage_url": f"{bucket.url}/two",
        "lease_seconds": 2,
    }
    first_server, second_server = (
        start_server(workers=0, **shared_settings, **bucket.variables) for _ in range(2)
    )
    workers = [
        first_server.spawn("worker", data_dir=first_server.data_dir.with_name(f"worker-{index}"))
        for index in range(2)
    ]
    dataset_id = upload_dataset(first_server.client)["id"]
    slow_model = {"solver": {"kind": "sgd", "tol": 0, "max_epochs": 2_000}}
    body = {
        "dataset": dataset_id,
        "target": "count",
        "name": "demand",
        "features": ["temp"],
        "model": slow_model,
    }
    jobs = [
        server.client.post("/jobs/train", json=body).json() for server in (first_server, second_server) * 3
    ]
    wait_until(lambda: len(second_server.client.get("/jobs?status=running").json()["items"]) == 2)
    first_server.kill()
    workers[0].kill()

    assert [wait_for_job(second_server.client, job)["status"] for job in jobs] == ["succeeded"] * len(jobs)
    assert len(second_server.client.get("/models?name=demand").json()["items"]) == len(jobs)
    batch_job = run_job(second_server.client, "predict", model="demand", dataset=dataset_id)
    first_server.start()
    second_server.stop()
    assert first_server.client.get(f"/jobs/{batch_job['id']}/output").text.count("\n") == 361
    assert (
        first_server.client.post("/models/demand/predict", json={"rows": [{"temp": 20}]}).status_code == 200
    )
    assert first_server.client.get(f"/datasets/{dataset_id}/plots/histogram").status_code == 200
    assert not list(first_server.data_dir.parents[1].rglob("*.parquet"))
    key_prefixes = ("two/datasets/", "two/outputs/")
    assert sum(key.startswith(key_prefixes) for key in bucket.list_keys()) == 3  # table, source, output
    first_server.client.delete(f"/jobs/{batch_job['id']}").raise_for_status()
    first_server.client.delete(f"/datasets/{dataset_id}").raise_for_status()
    assert not any(key.startswith(key_prefixes) for key in bucket.list_keys())


def test_bucket_outage_returns_503_for_datasets_and_200_for_predictions(api_server, bucket, in_memory_fits):
    model = api_server.client.get("/models").json()["items"][0]
    inputs = api_server.client.get(f"/models/{model['id']}").json()["inputs"]
    dataset_id = upload_dataset(api_server.client, "x,y\n1,2\n3,4\n")["id"]
    bucket.stop()
    with ThreadPoolExecutor() as pool:  # concurrent, because each request retries for several seconds
        read_future = pool.submit(api_server.client.get, "/datasets/tall/rows")
        write_future = pool.submit(api_server.client.post, "/datasets", content="x,y\n1,2\n3,4\n")
        assert api_server.client.delete(f"/datasets/{dataset_id}").status_code == 204
    for future in (read_future, write_future):
        assert_problem(future.result(), 503, "storage_unavailable")
    row = {model_input["name"]: None for model_input in inputs}
    assert api_server.client.post(f"/models/{model['id']}/predict", json={"rows": [row]}).status_code == 200
