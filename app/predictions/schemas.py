"""Prediction options, and body schemas for OpenAPI. The endpoint parses bodies without pydantic."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from engine.core.base_schema import Document
from engine.spec.base import Label

ARROW_MEDIA_TYPE = "application/vnd.apache.arrow.stream"
MAX_LISTED_WARNINGS = 100
MAX_LISTED_ERRORS = 1_000

Cell = float | str | bool | None


class ScoringOptions(Document):
    """Options common to predict requests, inference requests and batch jobs."""

    strict: bool = False
    """Treat as errors the values that would get a warning: nulls, unseen levels, numbers far out of range."""
    on_error: Literal["fail", "null"] = "fail"
    """With `null`, an invalid row gets a null prediction and an error, and the other rows are scored."""
    interval: float | None = Field(None, gt=0, lt=1)
    """For regression: add a prediction interval with this coverage probability, such as 0.9."""
    threshold: float | None = Field(None, ge=0, le=1)
    """For two classes: predict the positive one at or above this probability. Overrides the model's value."""


class PredictOptions(ScoringOptions):
    """Query parameters of a predict request."""

    explain: bool = False
    """Add each input's contribution with a tree's path to the leaf and a text's most influential words."""


class PredictRequest(Document):
    """Either `rows` or `columns`. Inputs are bound by name, and others are ignored."""

    rows: list[dict[str, Cell]] | None = None
    columns: dict[str, list[Cell]] | None = None


class _ResponseBase(BaseModel):
    """Base class of the response schemas."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class RowWarning(_ResponseBase):
    """A warning about one row's value."""

    row: int
    """The zero-based row index."""
    column: str | None
    code: str
    """`imputed`, `unseen_category`, `out_of_range` or `row_dropped`."""


class RowError(RowWarning):
    """The reason that one row has no prediction."""

    code: str
    detail: str


class Explanation(_ResponseBase):
    """`baseline` and `contributions` sum to `score`. If the model has a score per class, values are lists."""

    baseline: float | list[float]
    contributions: dict[str, float | list[float]]
    score: float | list[float]
    """The linear score, before the link and any transform. For a tree, the leaf's value."""
    path: list[str] | None = None
    """A tree's conditions, from the root to the leaf."""
    words: dict[str, dict[str, float | list[float]]] | None = None
    """By text column, the 10 words or word pairs that add most to the score or subtract most from it."""


class PredictResponse(_ResponseBase):
    """Predictions in request row order, with warnings and any requested extra outputs."""

    model_id: str
    """The model that made the predictions."""
    version: int | None
    predictions: list[Label | None]
    """Numbers, or class labels as in the training file. Null for an invalid row with `on_error=null`."""
    classes: list[Label]
    """The column order of `probabilities`. Both are empty for regression."""
    probabilities: list[list[float] | None]
    warnings: list[RowWarning] = Field(max_length=MAX_LISTED_WARNINGS)
    """The first warnings, in row order."""
    warning_totals: dict[str, int]
    """The total number of warnings, by code."""
    errors: list[RowError] | None = Field(None, max_length=MAX_LISTED_ERRORS)
    """With `on_error=null`: the first errors, in row order."""
    error_totals: dict[str, int] | None = None
    intervals: list[list[float] | None] | None = None
    """With `interval`: each row's lower and upper bound."""
    explanations: list[Explanation | None] | None = None
    """With `explain`: each row's explanation."""
