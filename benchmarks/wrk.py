"""Load generation with wrk, with wrk and the server pinned to different cores."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open(%s, "rb"):read("*a")
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("\\n%%d %%d %%d", summary.requests, summary.duration,
    e.connect + e.read + e.write + e.status))
end
"""


@dataclass(frozen=True)
class LoadResult:
    """The number of requests that a wrk run completed, and its duration."""

    request_count: int
    seconds: float

    @property
    def requests_per_second(self):
        """The mean throughput of the run."""
        return self.request_count / self.seconds


def pin_to_one_core(pid):
    """Pin all threads of process `pid` to the first available core. New threads and children inherit it."""
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, {min(os.sched_getaffinity(0))})


def run_load_test(url, body, headers, seconds):
    """POST `body` with `headers` to `url` for `seconds`, using wrk with 16 connections.

    Return the completed request count and the duration. Raise `RuntimeError` if any request fails.
    """
    with tempfile.TemporaryDirectory() as directory:
        (file := Path(directory, "body")).write_bytes(body)
        (script := Path(directory, "post.lua")).write_text(_SCRIPT % json.dumps(str(file)))
        command = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), "wrk", "--script", script]
        command += ["--threads", "1", "--connections", "16", "--duration", f"{seconds}s"]
        command += [
            argument for name, value in headers.items() for argument in ("--header", f"{name}: {value}")
        ]
        stdout = subprocess.run([*command, url], capture_output=True, text=True, check=True).stdout
    request_count, microseconds, failure_count = map(int, stdout.splitlines()[-1].split())
    if failure_count:
        raise RuntimeError(f"{failure_count} requests to {url} failed")
    return LoadResult(request_count, microseconds / 1e6)
