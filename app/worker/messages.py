"""Messages between a supervisor and its child process, over a private socket pair.

supervisor: the settings and the store, once; then one `Task` at a time
child:      `READY`, once; then `TaskStarted` and `TaskFinished` for each task, with any number of
            `ProgressReport` messages before either
"""

from dataclasses import dataclass

from app.core.errors import ServiceError
from app.datasets.stored_dataset import StoredDataset
from app.jobs.handlers import JobOutput
from app.jobs.queue import Claim, ProgressReport
from app.worker.training_inputs import TrainingInputs

READY = "ready"


@dataclass(frozen=True)
class Task:
    """All inputs of one run, since the child has no database access. `predictor` is a model's JSON."""

    claim: Claim
    dataset: StoredDataset
    predictor: bytes | None
    output_key: str | None
    training_inputs: TrainingInputs
    reference: bytes | None = None  # that model's reference histograms, as JSON


@dataclass(frozen=True)
class TaskStarted:
    """Sent when a task starts, with the child's RSS as the baseline for the memory limit."""

    resident_bytes: int


@dataclass(frozen=True)
class TaskFinished:
    """Sent when a task ends, with its output or error and its final progress."""

    result: JobOutput | ServiceError
    report: ProgressReport
