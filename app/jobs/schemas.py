"""Request and response schemas of the job routes."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from app.core.problem_details import Problem
from app.models.schemas import ModelName, Promotion
from app.predictions.batch import BatchResult
from engine.core.base_schema import Document
from engine.experiments.spec import CompareResult, CompareSpec, CurveResult, CurveSpec
from engine.spec.results import Diagnostic, Metrics
from engine.spec.training import TrainingSpec

JobKind = Literal["train", "compare", "curve", "predict"]
JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class DatasetFields(Document):
    """The dataset reference of a job request."""

    dataset: str
    """A dataset's id, or a name, which resolves to the newest dataset with that name at submission."""


class ModelNameFields(Document):
    """The name and promotion fields of a job request that stores a model."""

    name: ModelName | None = None
    """The model becomes this name's next version. A name's first version is `live` immediately."""
    promote: bool = False
    """Make it `live` if it has the live model's target, task, classes and positive class, has no severe
    diagnostic, needs no new inputs, is the later submission, and passes the comparison of quality."""

    @property
    def should_omit_marked_rows(self) -> bool:
        """Whether training skips appended dataset segments flagged as invalid (status `marked`)."""
        return self.promote

    @model_validator(mode="after")
    def _check_promote_has_name(self) -> Self:
        """Reject `promote` without `name`."""
        if self.promote and self.name is None:
            raise ValueError("`promote` needs a `name`")
        return self


class TrainRequest(TrainingSpec, ModelNameFields, DatasetFields):
    """A training spec, the dataset to train on, and the model's name."""


class TrainPlan(TrainRequest):
    """A validated training request, with the defaults from the live model applied."""

    requested_spec: dict[str, Any] | None = None
    """The fields of `TrainingSpec` that the client set. None in a job that 0.1.0 queued."""
    is_retrain: bool = False

    @property
    def should_omit_marked_rows(self) -> bool:
        """Whether training skips appended dataset segments flagged as invalid (status `marked`)."""
        return self.promote or self.is_retrain


class RetrainRequest(Document):
    """The options of a retraining job."""

    dataset: str | None = None
    """A dataset's id or name. Default: the newest dataset with the name of the model's dataset."""
    promote: bool = False
    """Make the new version `live` if it passes the promotion checks."""


class CompareRequest(CompareSpec, ModelNameFields, DatasetFields):
    """Candidates to score on the same folds. `name` and `promote` apply to the best of them."""


class CurveRequest(CurveSpec, DatasetFields):
    """A training spec and the parameter to vary. The job stores no model."""

    name: ModelName | None = None
    """The job is listed under this model name."""


class TrainResult(Document):
    """The result of a `train` job."""

    model_id: str
    version: int | None
    """Null for a model without a name."""
    dataset_id: str | None = None
    """Null, like `rows`, in a result from 0.1.0."""
    dataset_name: str | None = None
    rows: int | None = None
    """The number of training rows."""
    excluded_rows: int = 0
    """The number of marked rows that were excluded."""
    metrics: Metrics
    diagnostics: list[Diagnostic]
    promotion: Promotion


class CompareJobResult(CompareResult):
    """The result of a `compare` job, with the best model's version and promotion status."""

    version: int | None = None
    """The best model's version, if the request gave a name."""
    promotion: Promotion | None = None


class JobProgress(BaseModel):
    """The latest progress report. A field is null until the job reports it."""

    stage: str | None = None
    fraction: float | None = Field(None, description="The completed fraction of the stage, from 0 to 1.")
    candidate: str | None = None
    fold: int | None = None
    lambda_: float | None = Field(None, alias="lambda")
    epoch: int | None = None
    cost: float | None = None

    model_config = ConfigDict(serialize_by_alias=True)


class JobView(BaseModel):
    """A job's status, progress, and result or error."""

    id: str
    kind: JobKind
    status: JobStatus
    attempt: int = Field(
        description="The number of runs started, excluding those interrupted by a worker's shutdown."
    )
    progress: JobProgress | None
    # Their required fields differ, so the first match is the only one, and the others need no validation.
    result: TrainResult | CompareJobResult | CurveResult | BatchResult | None = Field(
        union_mode="left_to_right"
    )
    error: Problem | None
    dataset_id: str
    name: str | None = Field(description="The model name in the request.")
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None

    model_config = ConfigDict(from_attributes=True, title="Job")

    @property
    def has_ended(self) -> bool:
        """Whether the job has succeeded, failed or been cancelled."""
        return self.ended_at is not None


class Trace(BaseModel):
    """The cost by epoch of the current fit, downsampled evenly to at most 256 points."""

    epoch: list[int]
    cost: list[float]


class JobEvent(JobView):
    """A job with its revision and cost trace, as sent in server-sent events."""

    revision: int = Field(description="Increases with every change to the job.")
    trace: Trace | None

    model_config = ConfigDict(title="JobEvent")


class JobFilter(BaseModel):
    """Equality filters for listing jobs. A null field matches every job."""

    status: JobStatus | None = None
    kind: JobKind | None = None
    dataset: str | None = None
    name: str | None = None
