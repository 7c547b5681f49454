"""API responses while the first job of a new installation is pending."""

import pytest

from tests.support.api import assert_problem, upload_dataset
from tests.support.programs import wait_until

REQUEST = {"dataset": "rentals", "target": "count", "name": "demand"}
ROWS = {"rows": [{"temp": 21.5}]}


@pytest.mark.slow
def test_job_progress_with_empty_kernel_cache_reports_compiling(start_server, tmp_path):
    client = start_server(NUMBA_CACHE_DIR=tmp_path / "kernels").client
    upload_dataset(client, name="rentals")
    job_id = client.post("/jobs/train", json=REQUEST | {"model": {"kind": "tree"}}).json()["id"]

    def is_job_compiling():
        """Return whether the job's stage is `compiling`, asserting that it is still pending."""
        job = client.get(f"/jobs/{job_id}").json()
        assert job["status"] in ("queued", "running")
        return (job["progress"] or {}).get("stage") == "compiling"

    wait_until(is_job_compiling, timeout_seconds=120)


def test_model_lookup_while_first_version_is_queued_returns_404_with_job_path(start_server, database_url):
    server = start_server(database_url=database_url, workers=0)
    client = server.client
    upload_dataset(client, name="rentals")
    # A curve job has a name, but stores no model.
    client.post("/jobs/curve", json=REQUEST | {"vary": "training_size"}).raise_for_status()
    assert_problem(client.post("/models/demand/predict", json=ROWS), 404, expected_detail="There is no model")

    job_path = client.post("/jobs/train", json=REQUEST).headers["Location"]
    for response in (
        client.post("/models/demand/predict", json=ROWS),
        client.get("/models/demand@1"),
        client.post("/jobs/predict", json={"dataset": "rentals", "model": "demand"}),
    ):
        assert_problem(response, 404, "model_not_found", f"is queued. GET {job_path} ")
    assert job_path in server.root.get("/v2/models/demand/ready").json()["error"]
    assert_problem(client.get("/models/other"), 404, expected_detail="There is no model")

    server.root.post(f"{job_path}/cancel").raise_for_status()
    assert_problem(client.post("/models/demand/predict", json=ROWS), 404, expected_detail="There is no model")
