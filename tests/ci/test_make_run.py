"""Test of `make run` and the README in a fresh clone. It installs packages, so only .ci/run selects it."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.ci.test_install import assert_readme_prediction
from tests.support.programs import allocate_port, is_listening, wait_until
from tests.support.server import ROOT, build_environment


@contextmanager
def run_process_group(command, **options):
    """Yield the process of `command`, started with the Popen `options` in a new process group.

    On exit, send SIGTERM to the group if the process is still running.
    """
    with subprocess.Popen(command, process_group=0, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


@pytest.fixture(scope="module")
def clone_directory(tmp_path_factory):
    """Yield a temporary git clone of the repository."""
    directory = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, directory], check=True)
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


# The busy case is first, so that it includes the installation and the compilation.
@pytest.mark.timeout(900)
@pytest.mark.parametrize("busy_core_count", [os.process_cpu_count(), 0], ids=["busy", "idle"])
def test_make_run_in_new_clone_serves_readme_prediction(clone_directory, busy_core_count, tmp_path):
    port = allocate_port()
    command = ["make", "run", f"ARGS=--port {port}"]
    # MAKEFLAGS would pass on the variables of the `make test` that runs this test.
    environment = build_environment(data_dir=tmp_path / "fitwell-data", MAKEFLAGS="")
    with ExitStack() as stack:
        for _ in range(busy_core_count):
            stack.enter_context(run_process_group([sys.executable, "-c", "while True: pass"]))
        make_process = stack.enter_context(run_process_group(command, cwd=clone_directory, env=environment))
        wait_until(lambda: make_process.poll() is not None or is_listening(port), timeout_seconds=600)
        assert make_process.poll() is None
        assert_readme_prediction(port, tmp_path)
