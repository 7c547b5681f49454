"""Tests that the examples in the manual of 0.1.0 run unchanged, after the upgrade step `--no-auth`."""

import gzip
import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import polars as pl
import pytest

from tests.support.api import RENTALS, run_job, train_model, upload_dataset
from tests.support.manual import extract_code_blocks, run_examples
from tests.support.server import Server

pytestmark = pytest.mark.slow

EXAMPLES_PAGE = "tests/releases/0.1.0/examples.md"
# A field that only the request of one job kind has. Any other request is for a training job.
JOB_KIND_BY_FIELD = {"candidates": "compare", "vary": "curve", "keep": "predict"}


@pytest.fixture(scope="module")
def keyless_server(tmp_path_factory):
    """Yield a server without authentication, with the datasets that the JSON examples name."""
    with closing(Server(tmp_path_factory.mktemp("keyless"), no_auth=True)) as server:
        client = server.start().client
        rng, row_count = np.random.default_rng(0), 400
        years = rng.uniform(0.2, 1, row_count)
        policies = pl.DataFrame(
            {
                "age": rng.integers(18, 80, row_count),
                "household": rng.integers(0, 200, row_count),
                "claims": rng.poisson(years),
            }
        )
        upload_dataset(client, policies.with_columns(years=years).write_csv(), name="policies")
        upload_dataset(client, policies.with_columns(policy_years=years).write_csv(), name="claims")
        upload_dataset(client, pl.read_csv(RENTALS).with_row_index("id").write_csv(), name="next_week")
        yield server


@pytest.fixture(scope="module")
def shell_outputs(keyless_server, tmp_path_factory):
    """Run the shell examples, which create `rentals` and the model `demand`, and return their outputs."""
    directory, client = tmp_path_factory.mktemp("examples"), keyless_server.client
    sales = pl.DataFrame({"zip": [10115, 80331, 20095], "amount": [1.5, 2.5, 4.0]})
    sales.write_csv(directory / "sales.csv")
    sales.write_excel(directory / "sales.xlsx", "2024")
    (directory / "large.csv.gz").write_bytes(gzip.compress(RENTALS.read_bytes()))
    candidates = [{"label": "linear"}, {"label": "tree", "model": {"kind": "tree"}}]
    comparison = run_job(client, "compare", dataset="policies", target="claims", candidates=candidates)
    variables = {"COMPARE_JOB": comparison["id"], "FITWELL_URL": keyless_server.url}
    return run_examples(EXAMPLES_PAGE, keyless_server.port, directory, **variables)


def test_shell_examples_of_first_release_succeed(shell_outputs):
    assert len(shell_outputs) == 14
    assert [output for output in shell_outputs if '"status":"failed"' in output] == []


@pytest.mark.usefixtures("shell_outputs")
@pytest.mark.parametrize("block", extract_code_blocks(EXAMPLES_PAGE, "json"), ids=lambda block: block[:60])
def test_job_example_of_first_release_succeeds(keyless_server, block):
    request_body = json.loads(block)
    kind = next((kind for field, kind in JOB_KIND_BY_FIELD.items() if field in request_body), "train")
    if "dataset" not in request_body:  # the example has only the `model` section
        request_body |= {"dataset": "rentals", "target": "count"}
    job = run_job(keyless_server.client, kind, **request_body)
    assert job["status"] == "succeeded", job["error"]


@pytest.mark.usefixtures("shell_outputs")
def test_triton_example_of_first_release_prints_predictions(keyless_server):
    client = keyless_server.client
    version = train_model(client, "rentals", "count", name="demand", features=["temp"])["version"]
    client.put("/models/demand/aliases/live", json={"version": version}).raise_for_status()
    response = client.post("/models/demand/predict", json={"columns": {"temp": [21.5, 8.0]}})
    (script,) = extract_code_blocks(EXAMPLES_PAGE, "python")
    command = [sys.executable, "-c", script.replace("8000", str(keyless_server.port))]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert [float(text) for text in output.strip("[]\n").split()] == pytest.approx(
        response.json()["predictions"]
    )
