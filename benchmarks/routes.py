"""HTTP latency of every OpenAPI operation, on a small and a large table of mixed column types.

The benchmark fails if an operation is not timed. Comparisons with peers are in the other benchmarks.
"""

import itertools
import json
from functools import partial

from benchmarks.datasets import generate_mixed_table, upload_as_parquet
from benchmarks.harness import Measurement, measure_median_seconds, register_benchmark
from benchmarks.servers import create_http_caller, create_temporary_server
from tests.support.api import WAIT_HEADERS, run_job, train_model

_RUN_COUNT = 5
_LONG_RUNNING_SPEC = {"model": {"solver": {"kind": "sgd", "max_epochs": 1_000_000, "tol": 0}}}


def _create_models_and_jobs(client, dataset_id):
    """Train models named `lasso` and `tree` on `dataset_id`, and run one job of each kind.

    Return the request bodies and the job ids, each keyed by job kind.
    """
    spec = {"dataset": dataset_id, "target": "amount", "exclude": ["label"]}
    lasso_options, tree_options = {"penalty": "lasso"}, {"kind": "tree", "max_depth": 10, "prune": 0}
    for name, model in (("lasso", lasso_options), ("lasso", lasso_options), ("tree", tree_options)):
        train_model(client, **spec, name=name, model=model)
    candidates = [{"label": "default"}, {"label": "lasso", "model": lasso_options}]
    bodies = {
        "train": spec | {"model": lasso_options},
        "compare": spec | {"candidates": candidates},
        "curve": spec | {"vary": "lambda", "values": [0.001, 0.01, 0.1]},
        "predict": {"model": "lasso", "dataset": dataset_id},
    }
    return bodies, {kind: run_job(client, kind, **body)["id"] for kind, body in bodies.items()}


def _convert_to_input_tensors(table):
    """Convert each column of `table` to an Open Inference Protocol input tensor."""
    types = {name: "FP64" if dtype.is_numeric() else "BYTES" for name, dtype in table.schema.items()}
    cells = table.to_dict(as_series=False)
    return [
        {"name": name, "datatype": types[name], "shape": [table.height], "data": cells[name]}
        for name in cells
    ]


def _iterate_write_operations(send_http_request, table, dataset_id, bodies):
    """Yield (operation, function that calls it once[, run count]) for every operation other than GET.

    `send_http_request` is from `create_http_caller`. `table` has the rows of the uploaded `dataset_id`, and
    `bodies` the request body of each job kind.
    """
    api, prediction_rows = "/api/v1", table.head(table.height // 20).drop("label", "amount")
    csv, model_file = table.write_csv().encode(), send_http_request(f"{api}/models/tree/export")
    rows_body, tensors_body = (
        json.dumps({"rows": prediction_rows.to_dicts()}),
        json.dumps({"inputs": _convert_to_input_tensors(prediction_rows)}),
    )

    def send_request(path, body, **headers):
        """Send `body` to the API `path`, and return the parsed JSON response."""
        return json.loads(send_http_request(f"{api}/{path}", body, **headers))

    def run_job_to_completion(kind):
        """Submit a job of `kind`, wait for it to succeed, and return its id."""
        job = send_request(f"jobs/{kind}", json.dumps(bodies[kind]), **WAIT_HEADERS)
        assert job["status"] == "succeeded", job
        return job["id"]

    def make_consuming_call(paths, method, suffix=""):
        """Return a function that sends `method` to the next of `paths`, plus `suffix`, on each call.

        It serves operations, such as DELETE, that can't be repeated on one resource.
        """
        remaining_paths = iter(paths)
        return lambda: send_http_request(f"{api}/{next(remaining_paths)}{suffix}", method=method)

    def set_alias(name, version):
        """Point the lasso model's alias `name` at `version`, and return the alias's path."""
        send_request(f"models/lasso/aliases/{name}", json.dumps({"version": version}), method="PUT")
        return f"models/lasso/aliases/{name}"

    versions, run_indices = itertools.cycle([1, 2]), range(1 + _RUN_COUNT)
    dataset_paths, model_paths, batch_job_paths = [], [], []
    yield (
        "POST /api/v1/datasets",
        lambda: dataset_paths.append(f"datasets/{send_request('datasets', csv)['id']}"),
    )
    yield (
        "POST /api/v1/datasets/{ref}/reparse",
        lambda: send_request(f"{dataset_paths[0]}/reparse", b"", method="POST"),
    )
    append_target_path = f"datasets/{send_request('datasets?name=growing', csv)['name']}"
    yield "POST /api/v1/datasets/{ref}/append", lambda: send_request(f"{append_target_path}/append", csv)
    segment_id = send_request(f"{append_target_path}/segments", None)["items"][0]["id"]
    yield (
        "POST /api/v1/datasets/{ref}/mark",
        partial(send_request, f"{append_target_path}/mark?segment={segment_id}", b""),
    )
    yield "POST /api/v1/datasets/{ref}/accept", lambda: send_request(f"{append_target_path}/accept", b"")
    yield (
        "DELETE /api/v1/datasets/{ref}",
        make_consuming_call(dataset_paths, "DELETE"),
        len(dataset_paths) - 1,
    )
    yield (
        "POST /api/v1/models/import",
        lambda: model_paths.append(f"models/{send_request('models/import', model_file)['id']}"),
    )
    yield "DELETE /api/v1/models/{ref}", make_consuming_call(model_paths, "DELETE"), len(model_paths) - 1
    for kind in ("train", "compare", "curve"):
        yield f"POST /api/v1/jobs/{kind}", partial(run_job_to_completion, kind)
    yield (
        "POST /api/v1/jobs/predict",
        lambda: batch_job_paths.append(f"jobs/{run_job_to_completion('predict')}"),
    )
    yield (
        "DELETE /api/v1/jobs/{job_id}",
        make_consuming_call(batch_job_paths, "DELETE"),
        len(batch_job_paths) - 1,
    )
    retrain_body = json.dumps({"dataset": dataset_id})
    yield (
        "POST /api/v1/models/{ref}/retrain",
        partial(send_request, "models/lasso/retrain", retrain_body, **WAIT_HEADERS),
    )
    yield (
        "POST /api/v1/models/{ref}/predict",
        partial(send_http_request, f"{api}/models/lasso/predict", rows_body),
    )
    yield "POST /v2/models/{ref}/infer", partial(send_http_request, "/v2/models/lasso/infer", tensors_body)
    yield (
        "POST /v2/models/{ref}/versions/{version}/infer",
        partial(send_http_request, "/v2/models/tree/versions/1/infer", tensors_body),
    )
    evaluation_request = f"{api}/models/lasso/evaluate?by=many", json.dumps({"dataset": dataset_id})
    yield "POST /api/v1/models/{ref}/evaluate", partial(send_http_request, *evaluation_request)
    alias_route = "/api/v1/models/{name}/aliases/{alias}"
    yield f"PUT {alias_route}", lambda: set_alias("canary", next(versions))
    rollback_paths = [set_alias("moved", next(versions)) for _ in range(2 + _RUN_COUNT)]
    yield f"POST {alias_route}/rollback", make_consuming_call(rollback_paths, "POST", "/rollback")
    yield (
        f"DELETE {alias_route}",
        make_consuming_call([set_alias(f"spare{n}", 1) for n in run_indices], "DELETE"),
    )
    for method in ("POST", "DELETE"):
        yield f"{method} /api/v1/session", partial(send_http_request, f"{api}/session", method=method)
    long_running_jobs = [
        f"jobs/{send_request('jobs/train', json.dumps(bodies['train'] | _LONG_RUNNING_SPEC))['id']}"
        for _ in run_indices
    ]
    yield "POST /api/v1/jobs/{job_id}/cancel", make_consuming_call(long_running_jobs[::-1], "POST", "/cancel")


def _cycle_get_urls(path, dataset_id, job_ids):
    """Return an infinite iterator of URLs for the GET operation with the OpenAPI template `path`.

    Path parameters come from `dataset_id` and `job_ids` (by job kind). Profile URLs cycle through targets, so
    that no response comes from the cache.
    """
    resource_kind = path.split("/")[3] if path.startswith("/api/") else "models"
    ref = (
        dataset_id
        if resource_kind == "datasets"
        else "tree"
        if path.endswith(("/tree", "/export"))
        else "lasso"
    )
    url = path.format(
        ref=ref,
        name="lasso",
        alias="live",
        version=1,
        job_id=job_ids["predict" if path.endswith("/output") else "compare"],
        kind={"datasets": "scatter", "models": "residuals", "jobs": "leaderboard"}.get(resource_kind),
    )
    queries = {
        "profile": [f"?target=x{j}" for j in range(10)],
        "rows": ["?limit=10000"],
        "export": ["?format=sql"],
    }
    return itertools.cycle(url + query for query in queries.get(path.rpartition("/")[2], [""]))


def _measure_all_routes(table):
    """Yield the median latency of every operation on `table`, and assert that none was skipped."""
    with create_temporary_server() as server:
        send_http_request, (dataset_id, _) = (
            create_http_caller(server.start().port),
            upload_as_parquet(server, table),
        )
        bodies, job_ids = _create_models_and_jobs(server.client, dataset_id)
        paths = json.loads(send_http_request("/openapi.json"))["paths"]
        untimed_operations = {
            f"{method.upper()} {path}" for path, methods in paths.items() for method in methods
        }
        read_operations = [
            (
                f"GET {path}",
                lambda urls=_cycle_get_urls(path, dataset_id, job_ids): send_http_request(next(urls)),  # noqa: B008
            )
            for path, methods in paths.items()
            if "get" in methods
        ]
        for operation, function, *run_count_override in itertools.chain(
            read_operations, _iterate_write_operations(send_http_request, table, dataset_id, bodies)
        ):
            untimed_operations.remove(operation)
            seconds, _ = measure_median_seconds(function, *run_count_override or [_RUN_COUNT])
            yield Measurement(f"{table.height:,} × {table.width}, {operation}", 1_000 * seconds, "ms")
        assert not untimed_operations, untimed_operations


@register_benchmark("routes, small", is_slow=True)
def benchmark_small_table():
    """Measure the HTTP latency of every API operation on a table of 400 rows."""
    return _measure_all_routes(generate_mixed_table(400, 10))


@register_benchmark("routes, large", is_slow=True)
def benchmark_large_table():
    """Measure the HTTP latency of every API operation on a table of 200,000 rows."""
    return _measure_all_routes(generate_mixed_table(200_000, 40))
