"""A `fitwell serve` subprocess for tests, with HTTP clients."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.forked_process import ForkedProcess
from tests.support.programs import allocate_port, is_listening, wait_until

ROOT = Path(__file__).parents[2]
FITWELL = [sys.executable, "-m", "app"]
# Benchmarks also use `Server`, and must measure the startup time and memory of a new interpreter.
_IS_PYTEST_RUN = "PYTEST_VERSION" in os.environ


def build_environment(**settings):
    """Return the current environment with its FITWELL_ variables replaced by `settings`.

    An upper-case name is used verbatim, without the prefix. A None value is omitted.
    """
    inherited_variables = {
        name: value for name, value in os.environ.items() if not name.startswith("FITWELL_")
    }
    variables = {
        name if name.isupper() else f"FITWELL_{name.upper()}": str(value)
        for name, value in settings.items()
        if value is not None
    }
    return inherited_variables | variables


class Server:
    """A Fitwell server in `directory`. `client` has the base URL /api/v1, and `root` has the base URL /.

    Both send the local key, if the server has one. `auth_headers` contains it for other clients.
    `anonymous` is `root` without a key. If `use_fork_server` is false, every process is a new interpreter.
    """

    def __init__(self, directory, *, use_fork_server=_IS_PYTEST_RUN, **settings):
        """Allocate a port and create the HTTP clients, without starting the server.

        `directory` contains the data and the log. `settings` become FITWELL_ environment variables.
        `use_fork_server` starts processes as `ForkedProcess` instances.
        """
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.settings = {"data_dir": directory / "data", "port": allocate_port(), "job_nice": 0} | settings
        self.data_dir = self.settings["data_dir"]
        self.port = self.settings["port"]
        self.url = f"http://127.0.0.1:{self.port}"
        # The URL is not HTTPS, and loading the CA certificates would take longer than most requests.
        self.client, self.root, self.anonymous = (
            httpx.Client(base_url=self.url + path, timeout=120, trust_env=False, verify=False)
            for path in ("/api/v1", "", "")
        )
        self.key, self.auth_headers = None, {}
        self._log_path = directory / "log"
        self._processes = []
        self._use_fork_server = use_fork_server

    def spawn(self, *arguments, **settings):
        """Start `fitwell` with `arguments`, this server's log, and its settings overridden by `settings`.

        Return the process, which `close` kills.
        """
        with self._log_path.open("a") as log:
            return self._start_process(arguments, self.settings | settings, log, log)

    def _start_process(self, arguments, settings, stdout, stderr):
        """Start `fitwell` with `arguments`, `settings` and the output files `stdout` and `stderr`.

        Return the process, which `close` kills.
        """
        # Only a new interpreter reads variables such as PYTHONPATH and NUMBA_CACHE_DIR.
        should_fork = self._use_fork_server and not any(
            name.startswith(("PYTHON", "NUMBA")) for name in settings
        )
        process = (ForkedProcess if should_fork else subprocess.Popen)(
            [*FITWELL, *map(str, arguments)],
            env=build_environment(**settings),
            cwd=ROOT,
            stdout=stdout,
            stderr=stderr,
        )
        self._processes.append(process)
        return process

    @contextmanager
    def run_worker(self, **settings):
        """Run a `fitwell worker` process with `settings` for the duration of the block."""
        process = self.spawn("worker", **settings)
        try:
            yield process
        finally:
            process.terminate()
            process.wait(60)

    def run_cli(self, *arguments, check=True):
        """Run `fitwell` with `arguments` and return the completed process. If `check`, assert success."""
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            exit_status = self._start_process(arguments, self.settings, stdout, stderr).wait(120)
            stdout.seek(0)
            stderr.seek(0)
            process = subprocess.CompletedProcess(arguments, exit_status, stdout.read(), stderr.read())
        assert not check or process.returncode == 0, process.stderr
        return process

    def start(self):
        """Start the server, wait until it listens, set its local key on the clients, and return `self`."""
        self.process = self.spawn("serve")
        wait_until(lambda: self.process.poll() is not None or is_listening(self.port))
        assert self.process.poll() is None, self.read_log()
        key_file = Path(self.data_dir) / "local.key"
        if key_file.exists() and (key := key_file.read_text().strip()) != self.key:
            self.key, self.auth_headers = key, {"Authorization": f"Bearer {key}"}
            self.client.headers.update(self.auth_headers)
            self.root.headers.update(self.auth_headers)
        return self

    def stop(self):
        """Stop the server with SIGTERM and wait for it to exit."""
        self.process.terminate()
        self.process.wait(60)

    def kill(self):
        """Stop the server with SIGKILL and wait for it to exit."""
        self.process.kill()
        self.process.wait()

    def restart(self):
        """Stop the server and start it with the current `settings`."""
        self.stop()
        self.start()

    def read_log(self):
        """Return the combined output of all spawned processes."""
        return self._log_path.read_text()

    def close(self):
        """Close the clients and kill all spawned processes."""
        self.client.close()
        self.root.close()
        self.anonymous.close()
        for process in self._processes:
            process.kill()
            process.wait()
