"""/readyz reports whether any worker can run jobs."""

import pytest

from tests.support.programs import wait_until
from tests.support.server import ROOT


@pytest.mark.slow
def test_readiness_without_usable_worker_is_degraded_with_reason(start_server, database_url, tmp_path):
    server = start_server(database_url=database_url, workers=0, lease_seconds=3)

    def get_degraded_reason():
        """Return the `reason` field of /readyz, or an empty string if it is absent."""
        return server.anonymous.get("/readyz").raise_for_status().json().get("reason", "")

    assert server.anonymous.get("/readyz").json()["status"] == "degraded"
    assert "No worker is running" in get_degraded_reason()
    (tmp_path / "numba.py").write_text("raise ImportError('damaged installation')")
    with server.run_worker(PYTHONPATH=f"{tmp_path}:{ROOT}"):
        wait_until(lambda: "loading the engine raised ImportError" in get_degraded_reason())
        with server.run_worker():
            wait_until(lambda: server.anonymous.get("/readyz").json() == {"status": "ok"})
    wait_until(lambda: "No worker is running" in get_degraded_reason())
