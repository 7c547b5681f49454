"""Test of upload, training and prediction with a client generated from /openapi.json."""

import importlib
import io
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.api import RENTALS, make_unique_name
from tests.support.programs import require_program
from tests.support.serving import predict_rows


@pytest.mark.slow
def test_generated_client_uploads_trains_and_predicts(server, tmp_path, monkeypatch):
    (openapi_path := tmp_path / "openapi.json").write_bytes(server.root.get("/openapi.json").content)
    (config_path := tmp_path / "config.json").write_text('{"post_hooks": []}')
    options = [
        "--path",
        openapi_path,
        "--config",
        config_path,
        "--meta",
        "none",
        "--output-path",
        tmp_path / "generated",
    ]
    command = [require_program("openapi-python-client", Path(sys.executable).parent), "generate", *options]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    (tmp_path / "log").write_text(process.stdout + process.stderr)
    monkeypatch.syspath_prepend(tmp_path)

    def import_generated_module(name):
        """Import and return the module `name` of the generated client package."""
        return importlib.import_module(f"generated.{name}")

    client, models = (
        import_generated_module("client").AuthenticatedClient(
            server.url, server.key, httpx_args={"trust_env": False}, timeout=120
        ),
        import_generated_module("models"),
    )
    file = import_generated_module("types").File(io.BytesIO(RENTALS.read_bytes()))
    dataset = import_generated_module("api.datasets.upload_dataset").sync(client=client, body=file)
    assert dataset.rows == 360

    name = make_unique_name()
    spec = {"dataset": dataset.id, "target": "count", "name": name, "features": ["temp", "weather"]}
    body = models.TrainRequest.from_dict(spec | {"model": {"kind": "linear", "penalty": "lasso"}})
    job = import_generated_module("api.jobs.train").sync(client=client, body=body, prefer="wait=50")
    assert job.status == "succeeded"
    model = import_generated_module("api.models.get_model").sync(name, client=client)
    assert (model.id, model.theta[0].term) == (job.result.model_id, "(intercept)")

    rows = [{"temp": 21.5, "weather": "clear"}]
    response = import_generated_module("api.predictions.predict").sync(
        name, client=client, body=models.PredictRequest.from_dict({"rows": rows})
    )
    assert response.predictions == predict_rows(server.client, name, rows)["predictions"]
