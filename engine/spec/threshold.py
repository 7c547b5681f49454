"""The rule that chooses a binary classifier's decision threshold, and the schemas of its result."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from engine.core.base_schema import Document

DEFAULT_THRESHOLD = 0.5

ThresholdMetric = Literal["f1", "accuracy", "balanced_accuracy", "mcc"]
Cost = Annotated[float, Field(gt=0, le=1e15)]


class ErrorCosts(Document):
    """The cost of each kind of error, relative to the correct decision for the same row."""

    false_positive: Cost
    false_negative: Cost


class ThresholdRule(Document):
    """The objective that the threshold optimises on the held-out predictions."""

    metric: ThresholdMetric | None = None
    """The metric to maximise."""
    cost: ErrorCosts | None = None
    """Instead of `metric`: the costs whose mean per row is minimised."""

    @model_validator(mode="after")
    def _require_one_objective(self) -> Self:
        """Raise `ValueError` unless exactly one of `metric` and `cost` is set."""
        if (self.metric is None) == (self.cost is None):
            raise ValueError("set either `metric` or `cost`")
        return self


def _get_option_tag(option: Any) -> str:
    """Return the union tag for `option`, the raw value of `threshold`: a `ThresholdRule` or a float.

    With the tag, pydantic reports errors for only that member of the union.
    """
    return "constrained-rule" if isinstance(option, dict | ThresholdRule) else "constrained-float"


ThresholdOption = Annotated[
    Annotated[float, Field(ge=0, le=1), Tag("constrained-float")]
    | Annotated[ThresholdRule, Tag("constrained-rule")],
    Discriminator(_get_option_tag),
]


class ThresholdSearch(Document):
    """The result of a `ThresholdRule` on all held-out rows together."""

    objective: ThresholdMetric | Literal["cost"]
    """A `cost` is the weighted mean per row."""
    value: float
    """The objective at the chosen threshold."""
    default_value: float
    """The objective at a threshold of 0.5."""


class ThresholdCurve(Document):
    """The objective of a `ThresholdRule` at ascending thresholds."""

    thresholds: list[float]
    values: list[float]
