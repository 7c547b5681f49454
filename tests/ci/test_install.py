"""Tests of the README's examples against an installed package, outside the checkout."""

import site
import subprocess
import sys
import venv

import pandas as pd
import pytest

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.api import RENTALS
from tests.support.manual import parse_json_documents, run_examples
from tests.support.programs import allocate_port, is_listening, skip_or_fail, wait_until
from tests.support.server import ROOT, build_environment

UV = [sys.executable, "-m", "uv"]
OFFLINE = ["--quiet", "--no-cache", "--no-index", "--no-build-isolation"]


def build_wheel(directory):
    """Build the project's wheel in `directory` and return its path."""
    subprocess.run(
        [*UV, "build", *OFFLINE, "--python", sys.executable, "--wheel", "--out-dir", directory, ROOT],
        check=True,
    )
    return next(directory.glob("*.whl"))


def get_git_url(_directory):
    """Return the checkout's git+file URL; skip or fail outside git. `_directory` mirrors `build_wheel`."""
    if not (ROOT / ".git").exists():
        skip_or_fail("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


def install_package(package, directory):
    """Install `package` in a new venv at `directory` and return the path of its `fitwell` command.

    The venv reuses the current dependencies, but not the editable install, whose .pth file it doesn't read.
    """
    venv.create(directory, symlinks=True)
    (site_packages_directory,) = directory.glob("lib/*/site-packages")
    (site_packages_directory / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([*UV, "pip", "install", *OFFLINE, "--no-deps", "--python", directory, package], check=True)
    return directory / "bin/fitwell"


@pytest.mark.parametrize("get_package", [build_wheel, get_git_url])
def test_installed_package_runs_readme_examples(get_package, tmp_path):
    command, port = install_package(get_package(tmp_path), tmp_path / "venv"), allocate_port()
    server = subprocess.Popen(
        [command, "serve", "--port", str(port)], cwd=tmp_path, env=build_environment(job_nice=0)
    )
    try:
        wait_until(lambda: server.poll() is not None or is_listening(port))
        assert_readme_prediction(port, tmp_path)
    finally:
        server.terminate()
        server.wait(60)


def assert_readme_prediction(port, working_directory):
    """Run the README's examples against `port`, and assert that they match a locally trained model."""
    dataset, job, response = parse_json_documents(run_examples("README.md", port, working_directory)[0])
    assert (dataset["rows"], job["status"]) == (360, "succeeded")

    table = pd.read_csv(RENTALS)[["temp", "weather", "wind", "count"]]
    spec = TrainingSpec.model_validate({"target": "count", "model": {"kind": "additive"}})
    predictor = train_model(
        Table.from_arrays({name: table[name].to_numpy() for name in table}), spec
    ).predictor
    row = Table.from_arrays({"temp": [21.5], "weather": ["clear"], "wind": [8.0]})
    assert response["predictions"] == pytest.approx(predictor.predict(row).values, rel=1e-4)
