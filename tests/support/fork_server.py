"""A fork server, which has loaded the service and the kernels, and forks a process for each request.

Imports take 1 to 5 CPU seconds in each process of a server, which is longer than most tests. A forked process
runs the same `main` function. Its job and pool processes are forked too, so they are not its children.
"""

import fcntl
import os
import select
import signal
import socket
import sys
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from app.cli import commands
from app.core import subprocesses
from app.core.cgroups import limit_thread_count
from app.core.imports import suspend_garbage_collection
from tests.support.forked_process import ForkedProcess

_MAIN_FUNCTIONS = {"app": commands.main, subprocesses.__name__: subprocesses.main}
_PRELOADED_MODULES = (
    "alembic.command",
    "app.maintenance.migrations",
    "app.server.runner",
    "app.web.charts.theme",
    "app.worker.child",
    "psycopg",
)


def _preload_service():
    """Import the service and load the kernels. Return the environment variables that doing so has set."""
    initial_variables = set(os.environ.items())
    limit_thread_count()  # before NumPy is imported, as in `commands.main`
    with suspend_garbage_collection():
        for module_name in _PRELOADED_MODULES:
            import_module(module_name)
        import_module("app.worker.warmup").run_all_warmup_steps()
    return dict(set(os.environ.items()) - initial_variables)


def _fork_for_each_connection(listener):
    """Fork for each connection to the socket `listener`, and return that connection in the child.

    The parent never returns. It exits when its standard input closes, which the test process does on exit.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client_socket:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                listener.close()
                return Connection(client_socket.detach())
    os._exit(0)


def _fork_and_report_status(connection):
    """Fork, and return in the child. The parent sends the child's id and exit status on `connection`."""
    if pid := os.fork():
        try:
            connection.send(pid)
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def main():
    """Serve `ForkedProcess` requests on the listening socket whose descriptor is the first argument."""
    listener = socket.socket(fileno=int(sys.argv[1]))
    ForkedProcess.server_address, subprocesses.Popen = listener.getsockname(), ForkedProcess
    import_time_variables = _preload_service()
    with _fork_for_each_connection(listener) as connection:
        _fork_and_report_status(connection)
        arguments, environment, working_directory, target_descriptors = connection.recv()
        received_descriptors = [recv_handle(connection) for _ in target_descriptors]
    # They are first moved above every target, so that none is overwritten by another.
    moved_descriptors = [
        fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(target_descriptors) + 1)
        for descriptor in received_descriptors
    ]
    for descriptor in received_descriptors:
        os.close(descriptor)
    for descriptor, target_descriptor in zip(moved_descriptors, target_descriptors, strict=True):
        os.dup2(descriptor, target_descriptor)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment | import_time_variables)
    os.chdir(working_directory)
    sys.argv = arguments
    _MAIN_FUNCTIONS[arguments[0]]()


if __name__ == "__main__":
    main()
