"""The base class of a spec's `model` section, through which shared code queries a model kind."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Protocol, Self, runtime_checkable

from pydantic import Field

from engine.core.base_schema import Document
from engine.core.errors import EngineError
from engine.data.table import ColumnInfo, Schema
from engine.glm.family import Family
from engine.spec.threshold import ThresholdOption, ThresholdRule

MAX_LAMBDAS = 1_000

Label = bool | int | float | str
Positive = Annotated[float, Field(gt=0)]
PenaltyStrength = Annotated[float, Field(ge=0)]
PenaltyStrengths = Annotated[list[PenaltyStrength], Field(min_length=1, max_length=MAX_LAMBDAS)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Ratios = Annotated[list[Ratio], Field(min_length=1, max_length=20)]
Selection = Literal["best", "one_se"]


@dataclass(frozen=True)
class Encoding:
    """How a model kind receives its features.

    With `is_ordinal`, a number keeps its missing values as NaN and a category is one code per row.
    Otherwise numbers are imputed, categories are one-hot terms, and bases and interactions are allowed.
    """

    is_ordinal: bool
    allows_offset: bool

    @property
    def unsupported_fields(self) -> tuple[str, ...]:
        """The names of the `TrainingSpec` fields that must be empty under this encoding."""
        term_fields = ("basis", "interactions", "reference") if self.is_ordinal else ()
        return term_fields + (() if self.allows_offset else ("offset", "exposure"))


@dataclass(frozen=True)
class DisplayLabels:
    """The text of charts and reports that depends on the model kind."""

    importance_note: str  # how feature importance is measured
    no_history_note: str = "This model is not fitted iteratively, so there is nothing to converge."
    penalty_name: str = "penalty"  # what `Candidate.lambda_` is
    search_title: str = "The search for the penalty"
    size_unit: tuple[str, str] = ("parameter", "parameters")  # what `Candidate.nonzero` counts
    history_validation_name: str | None = None  # what `History.validation` is, if not the spec's metric


@dataclass(frozen=True)
class LearningTask:
    """The properties of the target and the training spec on which a kind's defaults may depend."""

    target_name: str
    target: ColumnInfo
    is_classification: bool
    is_validated: bool
    has_offset: bool
    has_exposure: bool
    has_target_transform: bool


class ModelSpec(Document):
    """The options common to all model kinds. A kind subclasses it and overrides the members that differ."""

    positive_class: Label | None = None
    """For two classes, the one whose probability is modelled.

    Default: the live model's, else the word for true in a pair such as yes/no, else the last in sorted order.
    """
    threshold: ThresholdOption | None = None
    """The minimum probability at which the positive class is predicted, or a rule for it. Default 0.5."""
    monotone: dict[str, Literal["increasing", "decreasing"]] = {}
    """Numeric features in which the prediction, or the positive class's probability, has one direction."""
    select: Selection | None = None
    """The candidate a search selects: the `best` (default), or the simplest within one standard error."""
    kind: str

    encoding: ClassVar[Encoding]
    labels: ClassVar[DisplayLabels]
    # For each value of a curve's `vary` that is an option of this kind, the name of its field.
    tunable_parameters: ClassVar[Mapping[str, str]] = {}
    # The largest value of the option that `vary: max_depth` sets.
    depth_limit: ClassVar[float] = math.inf
    # Whether coefficients, shapes or rules describe the model completely.
    is_interpretable: ClassVar[bool] = True
    # Whether the model can grow until it reproduces any training rows.
    is_nonparametric: ClassVar[bool] = False
    # Whether a stronger penalty can scale the scores toward a constant without changing their order.
    has_shrinkage_penalty: ClassVar[bool] = False

    @property
    @abstractmethod
    def display_name(self) -> str:
        """The lower-case name of the model that this resolved spec fits, such as "lasso regression"."""

    @property
    def monotone_signs(self) -> dict[str, int]:
        """`monotone`, with 1 for increasing and −1 for decreasing."""
        return {name: 1 if direction == "increasing" else -1 for name, direction in self.monotone.items()}

    @property
    def threshold_rule(self) -> ThresholdRule | None:
        """The metric or cost that the decision threshold optimises, or None if `threshold` sets neither."""
        return self.threshold if isinstance(self.threshold, ThresholdRule) else None

    @property
    def has_search(self) -> bool:
        """Whether training cross-validates several penalties, given that there are validation rows."""
        return False

    @property
    def is_search_required(self) -> bool:
        """Whether the user requested the search, so that training without validation is an error."""
        return self.has_search

    @property
    def is_search_possible(self) -> bool:
        """Whether the trainer may cross-validate several penalties, even if `has_search` is False."""
        return self.has_search

    @property
    def overfit_hint(self) -> str:
        """The advice of the `overfit` diagnostic, which names only options of this model."""
        return "Use fewer features, or more rows."

    @property
    def has_early_stopping(self) -> bool:
        """Whether training stops early on the score of a holdout, whose rows the stored model never fits."""
        return False

    @property
    def has_intercept(self) -> bool:
        """Whether the model can fit a constant without any feature."""
        return True

    @property
    def has_robust_errors(self) -> bool:
        """Whether standard errors come from the residuals, instead of the family's variance function."""
        return False

    @property
    def supports_shrinkage(self) -> bool:
        """Whether the trainer can shrink variables (`FeatureStatistics.shrunk_keys`) toward 0 by a prior."""
        return False

    @property
    def has_fixed_objective(self) -> bool:
        """Whether the user fixed the penalty exactly, so that no shrinkage prior is added by default."""
        return False

    @property
    def is_nested_by_depth(self) -> bool:
        """Whether a fit at a lower `max_depth` equals a deeper fit truncated to that depth."""
        return False

    @property
    def has_l1_penalty(self) -> bool:
        """Whether the penalty has an L1 term, which sets coefficients to exactly 0."""
        return False

    def find_text_conflict(self, is_validated: bool, is_default: bool) -> str | None:
        """Return why the model can't use text columns, as a clause for a message, or None if it can.

        `is_validated` is whether there are held-out rows, and `is_default` whether the spec omits `text`.
        """
        return f"`model.kind: {self.kind}` has no text terms: only `linear` has"

    def resolve_text_defaults(self) -> Self:
        """Return the spec with the defaults for text terms; this base implementation returns `self`."""
        return self

    def replace_early_stopping(self, epoch_count: int) -> Self:
        """Return a spec that trains for `epoch_count` epochs without early stopping; by default, `self`."""
        return self

    def get_family(self) -> Family | None:
        """Return the exponential family, or None if the kind has none or it is not yet resolved."""
        return None

    def list_task_constraints(self) -> list[tuple[str, bool]]:
        """Return `(description, is_classification)` for each provided option specific to one task."""
        return []

    def resolve_defaults(self, task: LearningTask) -> Self:
        """Return the spec with the defaults for `task`; this base implementation returns `self`.

        An override raises `EngineError` for an option that is incompatible with `task`.
        """
        return self

    def validate_for_schema(self, schema: Schema) -> None:
        """Do nothing. An override raises `EngineError` if the options are incompatible with `schema`."""

    def validate_for_features(self, features: Collection[str], columns: Mapping[str, ColumnInfo]) -> None:
        """Do nothing. An override raises `EngineError` if an option names `columns` outside `features`."""

    def validate_for_curve(self, varied_parameter: str) -> None:
        """Do nothing. An override raises `ValueError` if a validation curve can't vary `varied_parameter`."""

    def get_curve_overrides(self, varied_parameter: str) -> dict[str, Any]:
        """Return the options, by JSON key, to override when a curve job varies `varied_parameter`.

        They enable the cross-validated penalty search if `varied_parameter` is `lambda`, and otherwise
        disable automatic regularisation. This base implementation has none.
        """
        return {}


@runtime_checkable
class HasTrainingHistory(Protocol):
    """A `ModelSpec` whose trainer minimises a cost iteratively and records it in `FitResult.history`."""

    @property
    def step_name(self) -> str:
        """The unit of `History.epoch`, such as "epoch" or "iteration"."""

    @property
    def convergence_note(self) -> str | None:
        """The report text for a converged fit, without a full stop, or None to report the costs instead."""


def reject_provided_fields(section: Document, fields: tuple[str, ...], reason: str) -> None:
    """Raise `ValueError` with `reason` for the first of `fields` that is not None in `section`."""
    for field in fields:
        if getattr(section, field) is not None:
            raise ValueError(f"`{field.rstrip('_')}` {reason}")


def raise_invalid_spec(detail: str) -> NoReturn:
    """Raise `EngineError` with the code `invalid_spec` and the message `detail`."""
    raise EngineError("invalid_spec", detail)


def fill_defaults[Section: Document](section: Section, **defaults: Any) -> Section:
    """Return a copy of `section` in which each field named in `defaults` is set, if it was None."""
    updates = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return section.model_copy(update=updates)
