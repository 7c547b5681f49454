"""A replacement for `subprocess.Popen` that starts Fitwell's processes from `tests.support.fork_server`."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Client
from multiprocessing.reduction import send_handle
from pathlib import Path


class ForkedProcess:
    """A forked process with the `pid`, `poll`, `wait`, `terminate` and `kill` of `subprocess.Popen`."""

    server_address = None  # of the fork server's socket, once it is started
    _server_lock = threading.Lock()

    def __init__(self, command, *, env, cwd=None, stdout=sys.stdout, stderr=sys.stderr, pass_fds=(), **_):
        """Run `command`, which has the form `python -m MODULE ...`, with the options of `subprocess.Popen`.

        Standard input is empty, and any other option is ignored.
        """
        with self._server_lock:
            ForkedProcess.server_address = self.server_address or _start_fork_server()
        self._command, self._exit_status, self._lock = command, None, threading.Lock()
        self._connection = Client(self.server_address)
        self.pid = self._connection.recv()
        with Path(os.devnull).open() as stdin:
            streams = dict(enumerate(stream.fileno() for stream in (stdin, stdout, stderr)))
            descriptor_by_target = streams | {descriptor: descriptor for descriptor in pass_fds}
            arguments = list(map(str, command[command.index("-m") + 1 :]))
            self._connection.send((arguments, env, cwd or Path.cwd(), list(descriptor_by_target)))
            for descriptor in descriptor_by_target.values():
                send_handle(self._connection, descriptor, self.pid)

    def poll(self):
        """Return the exit status (the negated signal number after a signal), or None while running."""
        with self._lock:
            if self._exit_status is None and self._connection.poll():
                self._exit_status = self._connection.recv()
            return self._exit_status

    def wait(self, timeout_seconds=None):
        """Wait for the exit status and return it. Raise `TimeoutExpired` after `timeout_seconds`."""
        if not self._connection.poll(timeout_seconds):  # it stays readable once the fork server has closed it
            raise subprocess.TimeoutExpired(self._command, timeout_seconds)
        return self.poll()

    def send_signal(self, signal_number):
        """Send `signal_number`, unless the process has exited."""
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        """Send SIGTERM, unless the process has exited."""
        self.send_signal(signal.SIGTERM)

    def kill(self):
        """Send SIGKILL, unless the process has exited."""
        self.send_signal(signal.SIGKILL)


def _start_fork_server():
    """Start a fork server that exits with this process, and return the path of its socket."""
    directory = tempfile.TemporaryDirectory(prefix="fitwell-fork-")
    atexit.register(directory.cleanup)
    address = f"{directory.name}/socket"
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-m", "tests.support.fork_server", str(listener.fileno())]
        process = subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        )
    atexit.register(process.communicate)
    return address
