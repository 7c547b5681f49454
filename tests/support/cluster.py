"""A Dask scheduler and workers, each in a separate process on loopback."""

import subprocess
import sys

from distributed import Client

from tests.support.programs import allocate_port
from tests.support.server import ROOT, build_environment

_DASK = [sys.executable, "-m", "dask"]


class Cluster:
    """A running Dask cluster with a `client`. `variables` are added to each process's environment."""

    def __init__(self, directory, worker_count=2, **variables):
        """Start a scheduler and `worker_count` workers in `directory`, with the environment `variables`."""
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._variables, port = directory, variables, allocate_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self._processes = []
        self.scheduler = self._spawn_process("scheduler", f"--port={port}")
        self.workers = [self.add_worker() for _ in range(worker_count)]
        try:
            self.client = Client(self.address, timeout=60, set_as_default=False)
            self.client.wait_for_workers(worker_count, 60)
        except BaseException:
            self._kill_processes()
            raise

    def add_worker(self):
        """Start a single-threaded Dask worker and return its process, without adding it to `self.workers`."""
        options = ["--nthreads=1", "--no-nanny", f"--local-directory={self._directory}"]
        return self._spawn_process("worker", self.address, *options)

    def count_tasks(self):
        """Return the scheduler's current and cumulative task counts."""
        return self.client.run_on_scheduler(
            lambda dask_scheduler: (len(dask_scheduler.tasks), dask_scheduler.n_tasks)
        )

    def read_log(self):
        """Return the combined output of the scheduler and workers."""
        return (self._directory / "log").read_text()

    def close(self):
        """Close the client and kill all processes."""
        self.client.close()
        self._kill_processes()

    def _spawn_process(self, *arguments):
        """Start `dask` with `arguments` on loopback and return the process."""
        command = [
            *_DASK,
            *arguments,
            "--host=127.0.0.1",
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
        ]
        with (self._directory / "log").open("a") as log:
            env = build_environment(**self._variables)
            self._processes.append(subprocess.Popen(command, env=env, cwd=ROOT, stdout=log, stderr=log))
        return self._processes[-1]

    def _kill_processes(self):
        """Kill the scheduler and all workers, and wait for them to exit."""
        for process in self._processes:
            process.kill()
            process.wait()
