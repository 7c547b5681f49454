"""Latency of each method of the Python client and each command that calls a server, beside plain HTTP.

The plain HTTP side sends a body that is already encoded and parses only the ids that it needs, so the
difference is the interface's whole overhead. The benchmark fails if a public method is not timed.
"""

import inspect
import itertools
import json
from functools import partial

from benchmarks.datasets import generate_mixed_table
from benchmarks.harness import Measurement, measure_interleaved_seconds, register_benchmark
from benchmarks.servers import create_http_caller, create_temporary_server
from fitwell_client import Client, Comparison, Dataset, Job, Model
from tests.support.api import WAIT_HEADERS

_RUN_COUNT = 3
_OPTIONS = {"exclude": ["label", "many"], "model": {"penalty": "lasso"}}
_SPEC = {"target": "amount"} | _OPTIONS
_COMPARE_OPTIONS = {
    "exclude": _OPTIONS["exclude"],
    "candidates": [{"label": penalty, "model": {"penalty": penalty}} for penalty in ("none", "lasso")],
}
_CURVE_SPEC = _SPEC | {"vary": "lambda", "values": [0.001, 0.01, 0.1]}
_LONG_RUNNING_SPEC = _SPEC | {"model": {"solver": {"kind": "sgd", "max_epochs": 1_000_000, "tol": 0}}}


class _PlainHttp:
    """The API calls of a program without a client library, to the server on `port`."""

    def __init__(self, port):
        self._send_http_request = create_http_caller(port)

    def send_request(self, path, body=None, **options):
        """Send `body` (bytes, or a dict as JSON) to the API `path`, and return the response's bytes."""
        content = json.dumps(body) if isinstance(body, dict) else body
        return self._send_http_request(f"/api/v1/{path}", content, **options)

    def create_resource(self, path, body):
        """POST `body` to `path`, wait if that starts a job, and return the parsed response."""
        document = json.loads(self.send_request(path, body, **WAIT_HEADERS))
        assert document.get("status", "succeeded") == "succeeded", document
        return document

    def run_job_on_file(self, file, kind, body):
        """Upload `file`, run a job of `kind` on it with the fields `body`, and return the job."""
        dataset_id = self.create_resource("datasets", file.read_bytes())["id"]
        return self.create_resource(f"jobs/{kind}", body | {"dataset": dataset_id})

    def predict_file(self, file):
        """Upload `file`, predict it in a batch job, download the output, and delete the job and dataset."""
        job = self.run_job_on_file(file, "predict", {"model": "lasso"})
        self.send_request(f"jobs/{job['id']}/output")
        for path in (f"jobs/{job['id']}", f"datasets/{job['dataset_id']}"):
            self.send_request(path, method="DELETE")

    def fetch_all_pages(self, path):
        """Request every page of the list at `path`, which must have a query."""
        cursor = json.loads(self.send_request(path))["next_cursor"]
        while cursor is not None:
            cursor = json.loads(self.send_request(f"{path}&cursor={cursor}"))["next_cursor"]


def _iterate_dataset_calls(client, http, table, file):
    """Yield (label, call through `client`, call through `http`) for uploads and the methods of `Dataset`.

    `file` is the CSV file of the polars frame `table`.
    """
    csv, dataset_ids = file.read_bytes(), []
    for form, upload_data in _convert_table(table, file).items():
        yield (
            f"Client.upload {form}",
            partial(client.upload, upload_data),
            lambda: dataset_ids.append(http.create_resource("datasets", csv)["id"]),
        )
    datasets = [client.get_dataset(dataset_ids.pop()) for _ in range(_RUN_COUNT + 1)]
    yield (
        "Dataset.delete",
        lambda: datasets.pop().delete(),
        lambda: http.send_request(f"datasets/{dataset_ids.pop()}", method="DELETE"),
    )
    dataset = client.upload(file, "growing")
    path = f"datasets/{dataset.id}"
    yield "Dataset.reparse", client.upload(file).reparse, partial(http.send_request, f"{path}/reparse", b"")
    yield (
        "Dataset.iter_rows",
        lambda: list(dataset.iter_rows()),
        partial(http.fetch_all_pages, f"{path}/rows?limit=10000"),
    )
    targets = iter(table.columns)  # no profile comes from the cache
    yield (
        "Dataset.get_profile",
        lambda: dataset.get_profile(next(targets)),
        lambda: http.send_request(f"{path}/profile?target={next(targets)}"),
    )
    yield (
        "Dataset.append",
        partial(client.upload(file, "appended").append, file),
        partial(http.send_request, "datasets/growing/append", csv),
    )
    dataset, path = client.get_dataset("growing"), "datasets/growing"
    segment_id = next(dataset.iter_segments())["id"]
    for label, call_client, url, body in (
        ("Client.get_dataset", partial(client.get_dataset, "growing"), path, None),
        ("Client.iter_datasets", lambda: list(client.iter_datasets()), "datasets?limit=200", None),
        ("Dataset.iter_segments", lambda: list(dataset.iter_segments()), f"{path}/segments", None),
        (
            "Dataset.mark_segment",
            partial(dataset.mark_segment, segment_id),
            f"{path}/mark?segment={segment_id}",
            b"",
        ),
        ("Dataset.accept_marked_rows", dataset.accept_marked_rows, f"{path}/accept", b""),
    ):
        yield label, call_client, partial(http.send_request, url, body)


def _convert_table(table, file):
    """Return each form of the polars frame `table` that the client accepts, by name. `file` is its CSV."""
    return {"path": file, "polars": table, "pandas": table.to_pandas(), "records": table.to_dicts()}


def _iterate_prediction_calls(client, http, table, file):
    """Yield (label, call through `client`, call through `http`) for online predictions of `table`.

    `file` is its CSV file. Plain HTTP sends that file for a path, and otherwise JSON rows.
    """
    model, path = client.get_model("lasso"), "models/lasso/predict"
    record, rows_body = table.row(0, named=True), json.dumps({"rows": table.to_dicts()})
    yield (
        "Client.predict one record",
        partial(client.predict, "lasso", record),
        partial(http.send_request, path, json.dumps({"rows": [record]})),
    )
    for form, input_data in _convert_table(table, file).items():
        body, media_type = (
            (file.read_bytes(), "text/csv") if form == "path" else (rows_body, "application/json")
        )
        call_http = partial(http.send_request, path, body, media_type=media_type)
        yield f"Model.predict {form}", partial(model.predict, input_data), call_http
    yield (
        "Model.predict polars, explained",
        partial(model.predict, table, explain=True),
        partial(http.send_request, f"{path}?explain=true", rows_body),
    )


def _iterate_job_calls(client, http, file, output):
    """Yield (label, call through `client`, call through `http`) for each job kind and `Job` method.

    The jobs use the dataset `table`, which is an upload of `file`. Downloads are written to `output`.
    """
    model, compare_spec = client.get_model("lasso"), {"target": "amount"} | _COMPARE_OPTIONS
    for label, call_client, path, body in (
        ("Client.train", partial(client.train, "table", **_SPEC), "jobs/train", _SPEC),
        ("Client.compare", partial(client.compare, "table", **compare_spec), "jobs/compare", compare_spec),
        (
            "Client.submit_job curve, Job.wait",
            lambda: client.submit_job("curve", "table", **_CURVE_SPEC).wait(),
            "jobs/curve",
            _CURVE_SPEC,
        ),
        ("Model.retrain", model.retrain, "models/lasso/retrain", {}),
    ):
        yield label, call_client, partial(http.create_resource, path, body | {"dataset": "table"})
    yield "Model.predict_file", partial(model.predict_file, file, output), partial(http.predict_file, file)
    job = client.submit_job("predict", "table", model="lasso").wait()
    comparison = client.compare("table", **compare_spec)
    for label, call_client, path in (
        ("Job.download_output", partial(job.download_output, output), f"jobs/{job.id}/output"),
        ("Client.get_job", partial(client.get_job, job.id), f"jobs/{job.id}"),
        ("Client.iter_jobs", lambda: list(client.iter_jobs()), "jobs?limit=200"),
        ("Comparison.get_best_model", comparison.get_best_model, f"models/{comparison.best_model_id}"),
    ):
        yield label, call_client, partial(http.send_request, path)


def _iterate_model_calls(client, http, output):
    """Yield (label, call through `client`, call through `http`) for the other methods of the model `lasso`.

    Downloads are written to `output`.
    """
    model, path = client.get_model("lasso"), "models/lasso"
    model_file = model.export(output.with_name("model.json"))
    yield (
        "Model.evaluate",
        partial(model.evaluate, "table"),
        partial(http.send_request, f"{path}/evaluate", {"dataset": "table"}),
    )
    yield (
        "Client.import_model",
        partial(client.import_model, model_file),
        partial(http.send_request, "models/import", model_file.read_bytes()),
    )
    for label, call_client, url in (
        ("Client.get_model", partial(client.get_model, "lasso"), path),
        ("Client.iter_models", lambda: list(client.iter_models()), "models?limit=200"),
        ("Model.get_terms", model.get_terms, f"{path}/terms"),
        ("Model.get_monitoring", model.get_monitoring, f"{path}/monitoring"),
        ("Model.iter_evaluations", lambda: list(model.iter_evaluations()), f"{path}/evaluations"),
        ("Model.download_report", partial(model.download_report, output), f"{path}/report"),
        *(
            (
                f"Model.export {name}",
                partial(model.export, output, format=name),
                f"{path}/export?format={name}",
            )
            for name in ("json", "sql", "onnx", "xlsx")
        ),
    ):
        yield label, call_client, partial(http.send_request, url)
    alias_path = f"{path}/aliases/canary"
    yield (
        "Model.set_alias",
        partial(model.set_alias, "canary"),
        partial(http.send_request, alias_path, {"version": 2}, method="PUT"),
    )
    for version in itertools.islice(itertools.cycle([1, 2]), 2 * _RUN_COUNT + 2):
        http.send_request(alias_path, {"version": version}, method="PUT")
    yield (
        "Client.roll_back_alias",
        partial(client.roll_back_alias, "lasso", "canary"),
        partial(http.send_request, f"{alias_path}/rollback", method="POST"),
    )


def _iterate_command_calls(server, http, file, output):
    """Yield (label, run of a `fitwell` process, call through `http`) for each command that calls `server`.

    The commands read the table `file`, and `predict` writes `output`.
    """
    for arguments, call_http in (
        (
            ("train", file, "--target", "amount", "--spec", json.dumps(_OPTIONS)),
            partial(http.run_job_on_file, file, "train", _SPEC),
        ),
        (
            ("compare", file, "--target", "amount", "--spec", json.dumps(_COMPARE_OPTIONS)),
            partial(http.run_job_on_file, file, "compare", {"target": "amount"} | _COMPARE_OPTIONS),
        ),
        (("retrain", "lasso"), partial(http.create_resource, "models/lasso/retrain", {})),
        (("predict", "lasso", file, "--output", output), partial(http.predict_file, file)),
    ):
        yield f"fitwell {arguments[0]}", partial(server.run_cli, *arguments, "--url", server.url), call_http


def _iterate_cancellation_calls(client, http):
    """Yield (label, call through `client`, call through `http`) for the cancellation of a queued job."""
    jobs = [client.submit_job("train", "table", **_LONG_RUNNING_SPEC) for _ in range(2 * _RUN_COUNT + 2)]
    yield (
        "Job.cancel",
        lambda: jobs.pop().cancel(),
        lambda: http.send_request(f"jobs/{jobs.pop().id}/cancel", method="POST"),
    )


def _measure_all_calls(table):
    """Yield the median latency of every client method and command on `table`, and assert none is skipped."""
    untimed_methods = {
        method.__qualname__
        for resource_type in (Client, Comparison, Dataset, Job, Model)
        for name, method in vars(resource_type).items()
        if inspect.isfunction(method) and not name.startswith("_") and name != "close"
    }
    with create_temporary_server() as server, Client(server.start().url, progress=False) as client:
        http, output = _PlainHttp(server.port), server.directory / "output.csv"
        table.write_csv(file := server.directory / "input.csv")
        client.train(client.upload(file, "table"), name="lasso", **_SPEC).retrain()
        for label, call_interface, call_http in itertools.chain(
            _iterate_dataset_calls(client, http, table, file),
            _iterate_prediction_calls(client, http, table, file),
            _iterate_job_calls(client, http, file, output),
            _iterate_model_calls(client, http, output),
            _iterate_command_calls(server, http, file, output),
            _iterate_cancellation_calls(client, http),
        ):
            untimed_methods -= set(label.split())
            seconds, http_seconds = measure_interleaved_seconds(
                (call_interface, lambda _: None), (call_http, lambda _: None), run_count=_RUN_COUNT
            )
            note = f"(plain HTTP {1_000 * http_seconds:.1f} ms, {1_000 * (seconds - http_seconds):+.1f} ms)"
            yield Measurement(f"{table.height:,} × {table.width}, {label}", 1_000 * seconds, "ms", note=note)
    assert not untimed_methods, untimed_methods


@register_benchmark("clients, small", is_slow=True)
def benchmark_small_table():
    """Measure the overhead of the Python client and the commands on a table of 1,000 rows."""
    return _measure_all_calls(generate_mixed_table(1_000, 12))


@register_benchmark("clients, large", is_slow=True)
def benchmark_large_table():
    """Measure the overhead of the Python client and the commands on a table of 50,000 rows."""
    return _measure_all_calls(generate_mixed_table(50_000, 12))
