"""Common API requests and assertions for tests."""

from pathlib import Path
from uuid import uuid4

from tests.support.server import ROOT

RENTALS = ROOT / "examples" / "rentals.csv"
WAIT_HEADERS = {"Prefer": "wait=50"}


def make_unique_name(prefix="name"):
    """Return `prefix` with a random suffix, to avoid name collisions on a shared server."""
    return f"{prefix}-{uuid4().hex[:8]}"


def upload_dataset(client, table=RENTALS, **options):
    """Upload `table` (a path, text or bytes) with the query parameters `options`, and return the dataset."""
    content = table.read_bytes() if isinstance(table, Path) else table
    response = client.post("/datasets", content=content, params=options)
    assert response.status_code == 201, response.text
    return response.json()


def wait_for_job(client, job):
    """Long-poll `job` through `client` until it has a terminal status, and return its latest JSON."""
    while job["status"] in ("queued", "running"):
        job = client.get(f"/jobs/{job['id']}", headers=WAIT_HEADERS).raise_for_status().json()
    return job


def run_job(client, kind, **body):
    """Submit a job of `kind` with `body`, and return it once it has a terminal status."""
    response = client.post(f"/jobs/{kind}", json=body, headers=WAIT_HEADERS)
    assert response.status_code in (200, 202), response.text
    return wait_for_job(client, response.json())


def train_model(client, dataset, target, **spec):
    """Run a training job for `target` with the fields `spec`, assert success, and return its result.

    `dataset` is a dataset's name or id, or its JSON object.
    """
    reference = dataset if isinstance(dataset, str) else dataset["id"]
    job = run_job(client, "train", dataset=reference, target=target, **spec)
    assert job["status"] == "succeeded", job["error"]
    return job["result"]


def assert_problem(response, status, code=None, expected_detail=""):
    """Assert that `response` is an RFC 9457 problem document with `status`, and return its JSON.

    Its code must equal `code` unless that is None, and its detail must contain `expected_detail`.
    """
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem["status"] == status
    assert code in (None, problem["code"]), problem
    assert expected_detail in problem["detail"], problem
    return problem
