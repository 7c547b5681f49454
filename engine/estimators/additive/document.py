"""An additive model's section of the model file: axes, and a table of values for each term."""

from itertools import pairwise
from math import prod
from typing import Annotated, Literal

from pydantic import Field

from engine.core.base_schema import Document
from engine.estimators.family_document import FamilyDocument
from engine.features.encoder import Encoder
from engine.features.variables import CategoricalVariable, NumericVariable

# Within these limits, neither an interpolation nor a sum of terms overflows.
MAX_MAGNITUDE = 1e200
MIN_KNOT_GAP = 1e-200

Bounded = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
Index = Annotated[int, Field(ge=0)]


class Axis(Document):
    """The nodes of one variable, at which a term has values.

    A number has a node for each knot, and a last one for a missing value. A category has a node for each
    level or group of levels, and a last one for a missing value or an unseen level.
    """

    variable: Index
    """An index into the encoder's numbers, followed by its categories."""
    knots: list[Bounded] = []
    """For a number: ascending. A term is linear between knots, and constant beyond the first and last."""
    level_nodes: list[Index] = []
    """For a category: the node of each level, then that of an unknown level."""

    @property
    def node_count(self) -> int:
        """The number of nodes: one per knot or level group, plus one for a missing or unknown value."""
        return len(self.knots) + 1 if self.knots else self.level_nodes[-1] + 1

    def get_variable(self, encoder: Encoder) -> NumericVariable | CategoricalVariable:
        """Return the variable of `encoder` that this axis reads."""
        category_index = self.variable - len(encoder.numbers)
        return encoder.numbers[self.variable] if category_index < 0 else encoder.categories[category_index]


class TermTable(Document):
    """One term's values at its cells: the nodes of one axis, or those of two in row-major order."""

    axes: list[Index] = Field(min_length=1, max_length=2)
    values: list[list[Bounded]]
    """For each output, what each cell adds to the score."""
    std_errors: list[list[Annotated[float, Field(ge=0)]]]
    """The posterior standard deviations of `values`."""
    weights: list[Annotated[float, Field(ge=0, le=1)]]
    """Each cell's fraction of the training weight. A row between knots counts toward both."""


class AdditiveDocument(FamilyDocument):
    """An additive model's `estimator` section of the model file."""

    kind: Literal["additive"]
    intercepts: list[Bounded]
    """For each output: the mean score of the training rows, without offsets."""
    axes: list[Axis]
    terms: list[TermTable]


def validate_document(document: AdditiveDocument, encoder: Encoder, output_count: int) -> None:
    """Raise `ValueError` unless the axes and tables of `document` match `encoder` and `output_count`."""
    if len(document.intercepts) != output_count:
        raise ValueError(f"`intercepts` must have {output_count} value(s)")
    for index, axis in enumerate(document.axes):
        _validate_axis(f"`axes[{index}]`", axis, encoder)
    if {index for term in document.terms for index in term.axes} != set(range(len(document.axes))):
        raise ValueError(f"`terms` must use each of the {len(document.axes):,} `axes`, and no other")
    node_counts = [axis.node_count for axis in document.axes]
    previous_variable_sets: set[frozenset[int]] = set()
    for index, term in enumerate(document.terms):
        variables = frozenset(document.axes[axis].variable for axis in term.axes)
        if len(variables) < len(term.axes) or variables in previous_variable_sets:
            raise ValueError(f"`terms[{index}]` repeats a variable, or the variables of an earlier term")
        previous_variable_sets.add(variables)
        cell_count = prod(node_counts[axis] for axis in term.axes)
        if not len(term.values) == len(term.std_errors) == output_count or any(
            len(row) != cell_count for row in (*term.values, *term.std_errors, term.weights)
        ):
            raise ValueError(
                f"`terms[{index}]` must have {cell_count:,} `weights`, and {output_count} list(s) of "
                f"{cell_count:,} `values` and `std_errors`"
            )


def _validate_axis(location: str, axis: Axis, encoder: Encoder) -> None:
    """Raise `ValueError`, citing the field path `location`, unless `axis` is valid for `encoder`.

    Its variable must exist. A numeric one needs ascending `knots`, and a categorical one `level_nodes`, the
    group index of each level.
    """
    variable_count = len(encoder.numbers) + len(encoder.categories)
    if axis.variable >= variable_count:
        raise ValueError(f"{location}: `variable` is {axis.variable}, but must be below {variable_count}")
    variable = axis.get_variable(encoder)
    if isinstance(variable, NumericVariable):
        if axis.level_nodes or not axis.knots or any(b - a < MIN_KNOT_GAP for a, b in pairwise(axis.knots)):
            raise ValueError(f"{location} is a number, so it needs ascending `knots` and no `level_nodes`")
        return
    nodes = axis.level_nodes
    if (
        axis.knots
        or len(nodes) != len(variable.levels) + 1
        or not max(nodes[:-1]) + 1 == len(set(nodes[:-1])) == nodes[-1]
    ):
        raise ValueError(
            f"{location} is a category, so it needs no `knots`, and {len(variable.levels) + 1:,} "
            "`level_nodes` that use every node from 0, with the last node only in the last entry"
        )
