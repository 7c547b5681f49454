"""A temporary Postgres server that runs from the installed binaries."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.programs import allocate_port, require_program, wait_until


class Postgres:
    """A Postgres server on loopback in a temporary directory. The constructor initializes and starts it."""

    def __init__(self):
        """Initialize a database cluster in a temporary directory, and start it on a free port."""
        debian_directories = sorted(
            Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name)
        )
        self.binaries = Path(require_program("initdb", *debian_directories)).resolve().parent
        self.port = allocate_port()
        self._database_ids = itertools.count()
        # Postgres doesn't run as root, and another user can't access pytest's temporary directories.
        self._directory = Path(tempfile.mkdtemp(prefix="fitwell-postgres-"))
        self._process_options = {"cwd": self._directory}
        if os.geteuid() == 0:
            unprivileged_user = pwd.getpwnam("nobody")
            os.chown(self._directory, unprivileged_user.pw_uid, unprivileged_user.pw_gid)
            self._process_options |= {"user": unprivileged_user.pw_uid, "group": unprivileged_user.pw_gid}
        options = ["--username=fitwell", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        command = [self.binaries / "initdb", "-D", "data", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._process_options)
        self.start()

    def start(self):
        """Start the server and wait until it accepts connections."""
        options = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off", f"port={self.port}"]
        command = [self.binaries / "postgres", "-D", "data", *(f"--{option}" for option in options)]
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._process_options)
        wait_until(self._is_ready)

    def stop(self, simulate_crash=False):
        """Stop the server and drop all connections. `simulate_crash` forces WAL recovery at next start."""
        self._process.send_signal(signal.SIGQUIT if simulate_crash else signal.SIGINT)
        self._process.wait(60)

    def restart(self, simulate_crash=False):
        """Stop the server, without a clean shutdown if `simulate_crash`, and start it again."""
        self.stop(simulate_crash)
        self.start()

    def ensure_running(self):
        """Start the server if it has stopped."""
        if self._process.poll() is not None:
            self.start()

    def create_database(self, options=""):
        """Create an empty database with the SQL `options`, and return its URL."""
        self.ensure_running()
        name = f"test_{next(self._database_ids)}"
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self._build_url(name)

    def remove(self):
        """Stop the server and delete its directory."""
        self.stop(simulate_crash=True)
        shutil.rmtree(self._directory)

    def _build_url(self, name):
        """Return the connection URL of the database `name`."""
        return f"postgresql://fitwell@127.0.0.1:{self.port}/{name}"

    def _is_ready(self):
        """Return whether the server accepts connections. Fail if its process has exited."""
        assert self._process.poll() is None, (self._directory / "log").read_text()
        try:
            psycopg.connect(self._build_url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
