"""Tests that the client runs the example in docs/client.md in an environment without the server package."""

import subprocess
import sys

import pytest

from tests.support.manual import extract_code_blocks
from tests.support.server import ROOT, build_environment

UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.mark.parametrize("python_version", ["3.11", "3.15"])
def test_client_installed_without_server_package_runs_documented_example(
    python_version, start_server, tmp_path
):
    server, environment_path = start_server(data_dir=tmp_path / "fitwell-data"), tmp_path / "venv"
    python_path = environment_path / "bin/python"
    subprocess.run([*UV, "venv", "--python", python_version, environment_path], check=True, cwd=tmp_path)
    subprocess.run([*UV, "pip", "install", "--python", python_path, ROOT / "client", "pandas"], check=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = extract_code_blocks("docs/client.md", "python")[0].replace("8000", str(server.port))
    process = subprocess.run(
        [python_path, "-I", "-c", script],
        cwd=tmp_path,
        env=build_environment(),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    row = {"datetime": "2024-05-02 08:00", "temp": 21.5, "weather": "clear", "wind": 8}
    expected = server.client.post("/models/demand@1/predict", json={"rows": [row]}).json()["predictions"]
    assert str(expected) in process.stdout
    assert (tmp_path / "report.html").stat().st_size and "SELECT" in (tmp_path / "demand.sql").read_text()
