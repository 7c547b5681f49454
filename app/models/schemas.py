"""Request and response schemas of the model and alias routes."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from app.models.references import ID_PREFIX, NAME_PATTERN
from engine.core.base_schema import Document
from engine.data.table import ColumnType
from engine.promotion.results import ScoreComparison
from engine.spec.base import Label
from engine.spec.results import Coefficient, Diagnostic, Metrics, Statistics
from engine.spec.threshold import ThresholdSearch
from engine.spec.training import TrainingSpec

MAX_VERSION = 10**15 - 1
_ID_PREFIXES = (f"{ID_PREFIX}_", "ds_", "job_")

ChangeReason = Literal["first_version", "promoted", "refused", "set", "rolled_back", "deleted"]


def _reject_id_prefix(name: str) -> str:
    """Return `name`, or raise ValueError if it could be mistaken for an id."""
    if name.startswith(_ID_PREFIXES):
        raise ValueError(f"a name may not start with an id prefix ({', '.join(_ID_PREFIXES)})")
    return name


ModelName = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$"), AfterValidator(_reject_id_prefix)]


class View(BaseModel):
    """Base class of responses that are built from the attributes of an ORM row or another object."""

    model_config = ConfigDict(
        from_attributes=True, validate_by_name=True, serialize_by_alias=True, use_attribute_docstrings=True
    )


class Promotion(Document):
    """Whether a new version became `live`, and why."""

    promoted: bool
    """Whether the model became `live`."""
    reason: str
    comparison: ScoreComparison | None = None
    """Its score and the live model's, if they could be compared."""
    marked_rows: int = 0
    """The number of appended rows that failed the check of new rows, and that later retrains omit."""


class _ModelBase(View):
    """Fields common to model summaries and details."""

    id: str
    name: str | None
    version: int | None
    aliases: list[str] = []
    label: str | None = None
    """The candidate's label in the comparison that trained it."""
    kind: str
    """The `model.kind` of its spec, such as `linear` or `tree`."""
    target: str
    dataset_id: str | None
    """Null for an imported model. The dataset may have been deleted since."""
    dataset_name: str | None
    job_id: str | None
    created_at: datetime


class ModelSummary(_ModelBase):
    """A model's entry in a list."""

    metrics: dict[str, float]
    """The validation metrics."""


class ModelInput(View):
    """A column that a prediction request must provide."""

    name: str
    type: ColumnType
    levels: list[str]
    """The levels that have their own term or branch. Empty if the model treats the input as numeric."""
    is_text: bool = Field(False, exclude_if=lambda is_text: not is_text)
    """Whether the model reads the words of this category."""
    minimum: float | None
    """The training minimum. For a datetime, this, `maximum` and `typical` are in seconds since 1970."""
    maximum: float | None
    typical: float | str | None
    nullable: bool
    """False for an offset or an exposure, which is never imputed."""


class RepeatableSpec(TrainingSpec):
    """The spec with every default resolved. POST it to /jobs/train to reproduce the model."""

    dataset: str
    name: str | None = Field(None, exclude_if=lambda name: name is None)


class ModelDetail(_ModelBase):
    """A model's full description. An imported model has inputs, classes and θ, but no training results."""

    spec: RepeatableSpec | None = None
    display_name: str | None = None
    """The conventional name of the model that `spec` fits, such as "lasso regression"."""
    inputs: list[ModelInput]
    classes: list[Label]
    threshold: float | None = None
    """For two classes, the minimum probability at which the positive class is predicted."""
    threshold_search: ThresholdSearch | None = None
    """Null unless the spec's `threshold` is a rule."""
    rows: int | None = None
    lambda_: float | None = Field(None, alias="lambda")
    l1_ratio: float | None = None
    converged: bool | None = None
    theta: list[Coefficient]
    statistics: Statistics = Statistics()
    metrics: Metrics = Metrics(train={})
    importances: dict[str, float] = {}
    diagnostics: list[Diagnostic] = []


class ImportedModel(ModelDetail):
    """An imported model and its promotion decision."""

    promotion: Promotion | None
    """Null if the request repeats an earlier `Idempotency-Key`."""


class AliasGuard(Document):
    """An optional precondition on an alias's current version."""

    model_config = ConfigDict(json_schema_extra={"examples": [{}]})

    expected_version: int | None = Field(None, ge=0, le=MAX_VERSION)
    """Return 409 unless the alias is currently at this version. 0 requires the alias to be unset."""


class AliasMove(AliasGuard):
    """The version to point an alias at."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"version": 1}]})

    version: int = Field(ge=1, le=MAX_VERSION)


class AliasView(View):
    """An alias and the model version that it points to."""

    name: str
    alias: str
    version: int
    model_id: str
    updated_at: datetime


class AliasChange(View):
    """One entry in an alias's history."""

    version: int | None
    """The alias's version after the entry, which a refusal leaves unchanged. Null if it is deleted."""
    model_id: str | None
    previous_version: int | None
    reason: ChangeReason
    candidate_version: int | None
    """For `promoted` and `refused`: the version that `promotion` decided on."""
    promotion: Promotion | None
    changed_at: datetime
