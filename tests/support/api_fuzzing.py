"""Schemathesis against a server's own /openapi.json.

Random identifiers only produce 404s, so most generated values are replaced by ones that exist.
"""

import random
from collections import Counter, defaultdict

import hypothesis
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi import checks

from tests.support.api import run_job, train_model, upload_dataset
from tests.support.serving import build_linear_model_file

_CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
_COLUMNS = ["count", "temp", "weather", "workday", "datetime"]
_TABLE = b"x,y\n1,2\n"
_REPLACEMENT_PROBABILITY = 0.85
_NONTERMINATING_SOLVER = {"kind": "sgd", "learning_rate": 1e-9, "tol": 0, "max_epochs": 100_000}


class _Resources:
    """The datasets, models and jobs that generated requests refer to."""

    def __init__(self, client):
        """Create the dataset, the models and the jobs that generated requests refer to, through `client`."""
        self._client = client
        upload_dataset(client, name="rentals")
        self._spec = {"dataset": "rentals", "target": "count", "features": ["temp"]}
        train_model(client, **self._spec, name="demand", model={"penalty": "lasso"})
        train_model(client, "rentals", "weather", features=["temp"], name="demand", model={"kind": "tree"})
        self._batch_job = run_job(client, "predict", model="demand", dataset="rentals")["id"]
        self._compare_job = run_job(client, "compare", **self._spec, candidates=[{"label": "a"}])["id"]

    def prepare_valid_values(self, operation_label):
        """Return lists of valid values by parameter or field name, for `operation_label` ("METHOD path").

        For an operation that deletes or changes a resource, each call creates a new resource.
        """
        client = self._client
        values_by_name = dict.fromkeys(["target", "by", "column", "x", "y"], _COLUMNS) | {
            "name": ["demand"],
            "alias": ["live"],
            "version": [1, 2],
            "ref": ["rentals"] if "/datasets" in operation_label else ["demand@1", "demand@2", "demand"],
            "dataset": ["rentals"],
            "job_id": [self._compare_job],
            "rows": [[{"temp": 20}]],
            "inputs": [[{"name": "temp", "datatype": "FP64", "shape": [1], "data": [20]}]],
        }
        match operation_label.replace("/api/v1", ""):
            case "POST /jobs/predict":
                values_by_name["model"] = values_by_name["ref"]
            case "GET /models/{ref}/terms":
                values_by_name["ref"] = ["demand@1"]
            case "GET /models/{ref}/tree":
                values_by_name["ref"] = ["demand@2"]
            case operation if "/versions/" in operation:
                values_by_name["ref"] = ["demand"]
            case "GET /jobs/{job_id}/output":
                values_by_name["job_id"] = [self._batch_job]
            case "GET /jobs/{job_id}/plots/{kind}":
                values_by_name["kind"] = ["leaderboard"]
            case "POST /jobs/{job_id}/cancel":
                self._submit_job()  # occupies the worker, so the next job stays queued
                values_by_name["job_id"] = [self._submit_job()]
            case "DELETE /jobs/{job_id}":
                self._submit_job()
                values_by_name["job_id"] = [job_id := self._submit_job()]
                client.post(f"/jobs/{job_id}/cancel").raise_for_status()
            case "DELETE /datasets/{ref}" | "POST /datasets/{ref}/reparse" | "POST /datasets/{ref}/append":
                values_by_name["ref"] = [upload_dataset(client, _TABLE)["id"]]
            case "POST /datasets/{ref}/accept" | "POST /datasets/{ref}/mark":
                values_by_name["ref"] = [
                    dataset_id := client.post(
                        f"/datasets/{upload_dataset(client, _TABLE)['id']}/append", content=_TABLE
                    ).json()["id"]
                ]
                values_by_name["segment"] = [
                    client.get(f"/datasets/{dataset_id}/segments").json()["items"][0]["id"]
                ]
            case "DELETE /models/{ref}":
                values_by_name["ref"] = [
                    client.post("/models/import", json=build_linear_model_file(0)).json()["id"]
                ]
            case "DELETE /models/{name}/aliases/{alias}" | "POST /models/{name}/aliases/{alias}/rollback":
                for version in (1, 2):
                    client.put("/models/demand/aliases/live", json={"version": version}).raise_for_status()
        return values_by_name

    def cancel_jobs(self):
        """Cancel all queued and running jobs. This is slow, because it restarts a running job's process."""
        for status in ("queued", "running"):
            for job in self._client.get("/jobs", params={"status": status, "limit": 1000}).json()["items"]:
                self._client.post(f"/jobs/{job['id']}/cancel")

    def _submit_job(self):
        """Submit a training job that runs until it is cancelled, and return its id."""
        spec = self._spec | {"model": {"solver": _NONTERMINATING_SOLVER}}
        return self._client.post("/jobs/train", json=spec).raise_for_status().json()["id"]


def _replace_values(case, values_by_name, rng, probability):
    """Replace the parameters and body fields of the Schemathesis `case` in place, each with `probability`.

    `rng` draws a replacement from `values_by_name[name]`. Names absent from `values_by_name` are unchanged.
    """
    for container in (case.path_parameters, case.query, case.body):
        for name in sorted(values_by_name.keys() & container.keys()) if isinstance(container, dict) else ():
            if rng.random() < probability:
                container[name] = rng.choice(values_by_name[name])


def fuzz_api(server, max_case_count, seed, modes=tuple(schemathesis.GenerationMode)):
    """Send up to `max_case_count` generated requests to each operation of `server`, and check the responses.

    `modes` selects valid or invalid requests. An operation with no body and no query parameter has few
    distinct cases, so it receives a fifth as many. Return a Counter of response statuses for each operation,
    and a description of each failed check.
    """
    resources, rng = _Resources(server.client), random.Random(seed)
    statuses, failures = defaultdict(Counter), []
    # A generated body is rarely a table and never a model file, so these operations begin with a valid one.
    valid_files = {
        "POST /api/v1/datasets": ("application/octet-stream", _TABLE),
        "POST /api/v1/datasets/{ref}/append": ("application/octet-stream", _TABLE),
        "POST /api/v1/models/import": ("application/json", build_linear_model_file(0)),
    }
    schema = schemathesis.openapi.from_dict(server.root.get("/openapi.json").json())
    settings = hypothesis.settings(
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def send_case(case):
        """Send the generated request `case`, and record its status and any failed response check.

        Most identifiers are first replaced by those of existing resources. The first case of an upload or
        import operation receives a valid file.
        """
        label = case.operation.label
        probability = _REPLACEMENT_PROBABILITY if label in statuses else 1  # 1 for an operation's first case
        _replace_values(case, resources.prepare_valid_values(label), rng, probability)
        if label in valid_files and label not in statuses:
            case.media_type, case.body = valid_files[label]
            case.query, case.headers = {}, {}
        response = case.call(
            base_url=server.url, headers=server.auth_headers, timeout=120, allow_redirects=False
        )
        statuses[label][response.status_code] += 1
        try:
            case.validate_response(response, checks=_CHECKS)
        except FailureGroup as group:
            failures.append(f"{case.as_curl_command()[:1500]}\n{group.exceptions[0]}"[:2500])

    for operation_result in schema.get_all_operations():
        operation = operation_result.ok()
        strategy = hypothesis.strategies.one_of(operation.as_strategy(mode) for mode in modes)
        case_count = (
            max_case_count if len(operation.body) or len(operation.query) else max(max_case_count // 5, 1)
        )
        case_settings = hypothesis.settings(settings, max_examples=case_count)
        hypothesis.seed(seed)(case_settings(hypothesis.given(strategy)(send_case)))()
        if operation.path.endswith("/cancel") or operation.label.startswith("DELETE /api/v1/jobs"):
            resources.cancel_jobs()  # the jobs that `prepare_valid_values` submitted never terminate
    return statuses, failures
