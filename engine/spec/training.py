"""`TrainingSpec`, which is the API's request schema, the stored format and the engine's input.

A field left as None takes a default that depends on the data or on other fields (`engine.spec.defaults`).
Combinations that are invalid for any data are rejected here, and the data-dependent ones in
`engine.preprocessing.spec_validation`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, model_validator

from engine.core.base_schema import Document, build_enum_schema, build_enum_validator
from engine.data.table import ColumnType
from engine.features.bases import Basis
from engine.metrics.registry import METRICS
from engine.spec.additive import AdditiveSpec
from engine.spec.base import Label
from engine.spec.boosting import BoostingSpec
from engine.spec.linear import Covariance, LinearSpec
from engine.spec.released_defaults import add_released_defaults
from engine.spec.splits import Validation
from engine.spec.tree import TreeSpec


def _build_default_kind_validator(kind: str) -> BeforeValidator:
    """Return a validator that sets a section's discriminator to `kind` when the input omits it."""

    def add_default_kind(section: Any) -> Any:
        """Return `section` with the default `kind` added, if it is a dict without one."""
        return {"kind": kind} | section if isinstance(section, dict) else section

    return BeforeValidator(add_default_kind)


ModelSection = Annotated[
    LinearSpec | TreeSpec | AdditiveSpec | BoostingSpec,
    Field(discriminator="kind"),
    _build_default_kind_validator("linear"),
]
ValidationSection = Annotated[Validation, Field(discriminator="kind"), _build_default_kind_validator("kfold")]
# The default depends on `model`. A factory omits it from the JSON schema, from which clients would copy it.
_TRUE_UNLESS_FIXED_OBJECTIVE = Field(default_factory=lambda: True)


class TrainingSpec(Document):
    """The target, features, model options and validation of a training job."""

    target: str
    features: list[str] | None = None
    """Default: every usable raw or derived column, except those with another role and their sources."""
    exclude: list[str] = []
    filter: str | None = None
    """A formula that selects the training rows."""
    categorical: list[str] = []
    """Numeric columns to treat as categorical."""
    text: list[str] | None = None
    """Columns whose words and word pairs are terms. Default: the features that are clearly prose, if the
    model is linear and can search a penalty; under a `name` with a live model, only that model's."""
    input_types: dict[str, ColumnType] = {}
    """Dataset columns to read as another type. Default under a `name`: the types of its live model."""
    reference: dict[str, Label] = {}
    """Each category's reference level, omitted by an unpenalised fit. Default: the first in sorted order."""
    min_level_rows: int = Field(5, ge=1, le=1_000_000_000)
    """In a column with over 20 levels, levels with fewer rows than this are pooled."""
    derive: dict[str, str] = {}
    """New columns, as formulas over other columns."""
    basis: list[Basis] = []
    distinct_names: bool = True
    """Keep the values `(missing)` and `(other)` apart from generated levels, and a column's splines apart."""
    interactions: list[Annotated[list[str], Field(min_length=2, max_length=2)]] = []
    target_transform: Literal["log", "log1p"] | None = None
    clip: Annotated[list[float | None], Field(min_length=2, max_length=2)] | None = None
    """The minimum and maximum prediction; either may be null."""
    weights: str | None = None
    offset: str | None = None
    exposure: str | None = None
    """A positive column whose log is added to the score."""
    default_positive_class: Label | None = None
    """The default of `model.positive_class`, if it is one of two classes. Default: the live model's."""
    model: ModelSection = LinearSpec()
    shrink_separated: bool | None = None
    """In an unpenalised GLM, shrink only the separated terms. Default: with the `auto` penalty and solver."""
    stabilize_contributions: bool = True
    """Prevent a linear model's nearly collinear features from cancelling in explanations and importances."""
    exclude_unconverged: bool = True
    """Exclude a λ from a search or a curve if one of its fits did not converge."""
    shrink_dates: bool = _TRUE_UNLESS_FIXED_OBJECTIVE
    """Shrink a date's parts that span under two cycles. Default: true, unless λ is a number or `none`."""
    detect_codes: bool = _TRUE_UNLESS_FIXED_OBJECTIVE
    """Fit integer columns detected as codes as categories. The default is as for `shrink_dates`."""
    validation: ValidationSection | None = None
    """Default: 5-fold for under 50,000 rows or with a penalty search, otherwise a 20% holdout."""
    group_duplicates: bool | Annotated[list[str], Field(min_length=1)] = True
    """Keep duplicate rows in one shuffled fold. A list names the columns to compare instead of the inputs."""
    cluster_by_group: bool = True
    """Cluster a linear model's standard errors by `validation.group` by default, given 40 or more groups."""
    cross_validate_baseline: bool = True
    """If a random holdout's gain over the baseline is inconclusive, measure it again on 5 folds."""
    refit: bool = True
    """Fit the final model on all rows. With `false`, use the fit that was scored on the holdout."""
    metric: Annotated[str, build_enum_validator(METRICS), build_enum_schema(METRICS)] | None = None
    """The metric that a search optimises. Default: `mse`, `log_loss`, `pinball` or `deviance`, by family."""
    metric_baseline: Literal["offset", "mean"] = "offset"
    """With `offset`, `r2` and `auc` exclude the effect of an offset or exposure. With `mean`, they don't."""
    intervals: Literal["normalized", "unscaled"] = "normalized"
    """How prediction intervals are calibrated: with a scale for each row, or with one width for all."""
    seed: int = Field(0, ge=0, lt=2**32)

    @property
    def excludes_holdout(self) -> bool:
        """Whether a single holdout's rows are excluded from the fit of the model that is stored."""
        return self.model.has_early_stopping or not self.refit

    @property
    def duplicate_columns(self) -> list[str]:
        """The columns that `group_duplicates` names, if it is a list."""
        return self.group_duplicates if isinstance(self.group_duplicates, list) else []

    @property
    def cluster_column(self) -> str | None:
        """The column that `model.covariance` names, if any."""
        covariance = self.model.covariance if isinstance(self.model, LinearSpec) else None
        return covariance.column if covariance else None

    _add_released_defaults = model_validator(mode="before")(add_released_defaults)

    @model_validator(mode="wrap")
    @classmethod
    def _disable_default_priors(cls, raw_spec: Any, validate_fields: ModelWrapValidatorHandler[Self]) -> Self:
        """Validate `raw_spec`, and default `shrink_dates` and `detect_codes` to false for a fixed penalty.

        Both options add a prior to the objective. A default factory could read `model` too, but it would add
        a spurious error to every invalid spec.
        """
        spec = validate_fields(raw_spec)
        # An instance is skipped: it may be a resolved spec, in which `auto` has become `penalty: none`.
        if isinstance(raw_spec, dict) and spec.model.has_fixed_objective:
            vars(spec).update(dict.fromkeys({"shrink_dates", "detect_codes"} - spec.model_fields_set, False))
        return spec

    @model_validator(mode="after")
    def _require_cluster_column(self) -> Self:
        """Reject `covariance.kind: cluster` without a `column` or a `validation.group`."""
        is_clustered = isinstance(self.model, LinearSpec) and self.model.covariance == Covariance(
            kind="cluster"
        )
        if is_clustered and not getattr(self.validation, "group", None):
            raise ValueError("`model.covariance.kind: cluster` needs a `column`, or a `validation.group`")
        return self

    @model_validator(mode="after")
    def _validate_clip_and_encoding(self) -> Self:
        """Reject reversed `clip` bounds, and fields that the model kind's encoding doesn't support."""
        if (
            self.clip
            and self.clip[0] is not None
            and self.clip[1] is not None
            and self.clip[0] > self.clip[1]
        ):
            raise ValueError(
                f"`clip` is [minimum, maximum], but {self.clip[0]:.15g} is greater than {self.clip[1]:.15g}"
            )
        for field in self.model.encoding.unsupported_fields:
            if getattr(self, field):
                raise ValueError(f"`{field}` is not supported by `model.kind: {self.model.kind}`")
        return self
