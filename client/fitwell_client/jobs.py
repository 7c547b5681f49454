"""Jobs: submission, waiting and cancellation."""

import math
import os
import time
from pathlib import Path
from typing import Self

from fitwell_client.connection import Connection, Json
from fitwell_client.errors import JobError
from fitwell_client.progress import show_progress
from fitwell_client.resource import Resource

# The duration of one long poll. A progress bar needs a shorter duration.
_POLL_SECONDS, _PROGRESS_POLL_SECONDS = 30.0, 0.2


class Job(Resource):
    """A queued, running or ended job. `wait` and `cancel` update this object."""

    collection = "jobs"
    kind: str
    status: str
    progress: Json | None
    result: Json
    error: Json | None
    ended_at: str | None

    def wait(self, timeout_seconds: float = math.inf) -> Self:
        """Wait until the job has succeeded, and return it.

        Raise `JobError` if it fails or is cancelled, and `TimeoutError` after `timeout_seconds`. In that case
        the job continues.
        """
        deadline, should_show_progress = (
            time.monotonic() + timeout_seconds,
            self._connection.should_show_progress,
        )
        with show_progress(should_show_progress) as report_progress:
            while self.ended_at is None:
                report_progress(self._describe_progress(), (self.progress or {}).get("fraction"))
                poll_seconds = _PROGRESS_POLL_SECONDS if should_show_progress else _POLL_SECONDS
                headers = {"Prefer": f"wait={max(min(poll_seconds, deadline - time.monotonic()), 0):.3f}"}
                self.document = self._connection.send_request("GET", self._build_path(), headers=headers)
                if self.document["ended_at"] is None and time.monotonic() >= deadline:
                    raise TimeoutError(f"Job {self.id} is still {self.status} after {timeout_seconds:g} s.")
        if self.error:
            raise JobError(self.error["status"], self.error["code"], self.error["detail"], self.id)
        if self.status != "succeeded":
            raise JobError(409, "cancelled", f"Job {self.id} was cancelled.", self.id)
        return self

    def cancel(self) -> None:
        """Cancel the job and discard its work. The request is not retried, so that Ctrl-C exits quickly."""
        self.document = self._connection.send_request("POST", self._build_path("cancel"), can_retry=False)

    def download_output(self, output: str | os.PathLike[str]) -> Path:
        """Write the result of a `predict` job to the file `output`, and return its path."""
        return self._download_file("output", output)

    def _describe_progress(self) -> str:
        """Return the job's stage, with its candidate, epoch and cost if it reports them."""
        progress = self.progress or {}
        descriptions = [(progress.get("stage") or self.status).capitalize(), progress.get("candidate")]
        if progress.get("cost") is not None:
            descriptions.append(f"epoch {progress['epoch']}, cost {progress['cost']:.6g}")
        return ", ".join(filter(None, descriptions))


def run_job(connection: Connection, path: str, body: Json) -> Job:
    """POST `body` to `path`, and return the job once it has succeeded. Ctrl-C cancels the job."""
    job = Job(connection, connection.send_request("POST", path, body=body))
    try:
        return job.wait()
    except KeyboardInterrupt:
        # Otherwise the job could promote its model after the user interrupted the program.
        job.cancel()
        raise
