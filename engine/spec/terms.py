"""Schemas of a linear or additive model's terms, as tables from which its score can be computed."""

from typing import Literal

from pydantic import Field

from engine.core.base_schema import Document
from engine.spec.base import Label
from engine.spec.results import Coefficient

# One value per node of a term's axis. For two axes, one list per node of the first.
Cells = list[float] | list[list[float]]
OptionalCells = list[float | None] | list[list[float | None]] | None


class AxisView(Document):
    """The nodes of one variable: one for each of `knots` or `levels`, then one for a missing value.

    For a category, the last node is that of an unseen level, and of a missing value unless that is a level.
    """

    variable: str
    """The column's name, or a date part such as `hour(when)`. A date's trend is in years, such as 2024.5."""
    column: str
    knots: list[float] | None = None
    """For a number. The term is linear between them."""
    extrapolation: Literal["constant", "linear", "basis"] | None = None
    """The term beyond the knots. With `basis`, the knots only sample a curve of the model's `basis`."""
    levels: list[str] | None = None
    idf: list[float] | None = Field(None, exclude_if=lambda idf: idf is None)
    """For text, whose `levels` are words and word pairs: the inverse document frequency of each. The term is
    the sum of each one's value times (1 + log count) × `idf`, after those factors are scaled to length 1."""
    remaining_levels: list[str] = Field([], exclude_if=lambda levels: not levels)
    """In a pair, the rare levels that share the node `(remaining levels)`."""

    @property
    def node_count(self) -> int:
        """The number of knots or levels, plus one node for a missing value or an unseen level."""
        return len(self.knots or self.levels or ()) + 1


class TermView(Document):
    """The contribution of one variable, or of a pair of variables, to the score."""

    name: str
    class_: Label | None = Field(None, alias="class", exclude_if=lambda label: label is None)
    axes: list[AxisView]
    values: Cells
    std_errors: OptionalCells
    """Null where the fit computes none, as for a penalised linear model."""
    ci_low: OptionalCells = None
    """The lower end of each value's 95% interval, where it has a standard error."""
    ci_high: OptionalCells = None
    weights: Cells | None
    """Each node's fraction of the training weight. Null where the model doesn't store it."""
    exposures: Cells | None = None
    """Each node's training total of weight × exposure. Null without either, or in a numeric pair."""
    exp_values: Cells | None = None
    """The relativities exp(value), which multiply the mean under a log link, or the odds under a logit."""
    exp_ci_low: OptionalCells = None
    """The lower end of each relativity's 95% interval."""
    exp_ci_high: OptionalCells = None
    coefficients: list[Coefficient] = Field([], exclude_if=lambda coefficients: not coefficients)
    """A linear model's θ for this term. A product of three or more columns has these, and no values."""


class Intercept(Document):
    """The constant of one output's score."""

    class_: Label | None = Field(None, alias="class", exclude_if=lambda label: label is None)
    value: float
    exp_value: float | None = None


class TermViews(Document):
    """A model's score as its intercept, plus its terms, plus `offset` and log(`exposure`)."""

    family: str
    link: str
    target_transform: Literal["log", "log1p"] | None
    offset: str | None
    exposure: str | None
    intercepts: list[Intercept]
    terms: list[TermView]
