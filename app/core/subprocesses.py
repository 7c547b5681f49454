"""Low-priority child processes, connected to their parent by a socket pair."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import DEVNULL, Popen

import psutil

from app.core.imports import suspend_garbage_collection

_FAULT_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


class ChildProcess:
    """A Python process that runs `serve_connection` of `module`, with its niceness raised by `niceness`."""

    def __init__(
        self, module: str, niceness: int, default_environment: Mapping[str, str] | None = None
    ) -> None:
        """Start a child process that runs `module`, connected to this process by a pipe.

        The child's nice value is this process's plus `niceness`. It inherits this process's environment
        variables, which override those in `default_environment`.
        """
        self.connection, child_connection = Pipe()
        with child_connection:
            # -P keeps the current directory, which may contain another `app` package, off the import path.
            # A separate process group isolates the child from the terminal's SIGINT: the parent handles it.
            descriptor = child_connection.fileno()
            command = [sys.executable, "-P", "-m", __name__, str(descriptor), module]
            self._popen = Popen(
                command,
                stdin=DEVNULL,
                pass_fds=[descriptor],
                process_group=0,
                env={**(default_environment or {}), **os.environ},
            )
        self._process = psutil.Process(self._popen.pid)
        # The API keeps priority for CPU time, and Linux's OOM killer selects the child first.
        with suppress(psutil.Error, OSError):
            self._process.nice(psutil.Process().nice() + niceness)
            Path(f"/proc/{self._popen.pid}/oom_score_adj").write_text("1000")

    @property
    def is_alive(self) -> bool:
        """Whether the process is still running."""
        return self._popen.poll() is None

    @property
    def has_crashed(self) -> bool:
        """Whether a fault in native code ended the process, as opposed to an exit or an external signal."""
        return -(self._popen.poll() or 0) in _FAULT_SIGNALS

    def get_cpu_seconds(self) -> float:
        """Return the user and system CPU time so far, or 0 if the process has exited."""
        with suppress(psutil.Error):
            cpu_times = self._process.cpu_times()
            return cpu_times.user + cpu_times.system
        return 0

    def get_resident_bytes(self) -> int:
        """Return the resident set size, or 0 if the process has exited."""
        with suppress(psutil.Error):
            return self._process.memory_info().rss
        return 0

    def close(self) -> str:
        """Kill the process if it is running, and return how it ended, such as "exited with status 1"."""
        self._popen.kill()
        return_code = self._popen.wait()
        if return_code >= 0:
            return f"exited with status {return_code}"
        return f"was ended by signal {-return_code} ({signal.strsignal(-return_code)})"


def main() -> None:
    """Run a child process, whose command-line arguments are its socket's descriptor and its module."""
    with suspend_garbage_collection():
        child_module = import_module(sys.argv[2])
    with suppress(EOFError, ConnectionError):  # the parent has exited
        child_module.serve_connection(Connection(int(sys.argv[1])))


if __name__ == "__main__":
    main()
