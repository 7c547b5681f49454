"""Utilities for external programs in tests: lookup, port allocation and polling."""

import os
import random
import shutil
import socket
import time

import pytest

# Each test process has a disjoint set of ports, below the ephemeral port range.
_PORT_RANGE = range(10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10, 32_768, 10)
_PORTS = iter(random.SystemRandom().sample(_PORT_RANGE, len(_PORT_RANGE)))


def skip_or_fail(reason):
    """Skip the test with `reason`, or fail it if FITWELL_TEST_REQUIRE_SERVICES=1."""
    if os.environ.get("FITWELL_TEST_REQUIRE_SERVICES") == "1":
        pytest.fail(f"{reason} (FITWELL_TEST_REQUIRE_SERVICES=1 allows no skip)", pytrace=False)
    pytest.skip(reason)


def require_program(name, *directories):
    """Return the path of the program `name` in `directories` or PATH. Call `skip_or_fail` if it is absent."""
    search_path = os.pathsep.join([*map(str, directories), os.environ.get("PATH", "")])
    return shutil.which(name, path=search_path) or skip_or_fail(f"{name} is not installed")


def allocate_port():
    """Return a free port from this process's `_PORT_RANGE`. No port is returned twice."""
    return next(port for port in _PORTS if not is_listening(port))


def is_listening(port):
    """Return whether `port` accepts TCP connections on loopback."""
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", port)) == 0


def wait_until(predicate, timeout_seconds=60):
    """Poll `predicate` and return its first truthy result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the predicate is still false after {timeout_seconds} s"
        time.sleep(0.02)
    return value
