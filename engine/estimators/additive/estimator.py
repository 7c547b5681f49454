"""The `Estimator` of an additive model, and the computation of its scores for new rows."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.target import TargetEncoding
from engine.estimators.additive.document import AdditiveDocument, Axis, validate_document
from engine.estimators.additive.term_views import build_term_views
from engine.estimators.base import RowPredictor, ScoreDecomposition, validate_family
from engine.features.encoder import Encoder, VariableValues
from engine.glm.family import Family
from engine.spec.results import Coefficient
from engine.spec.terms import TermViews

# Terms are evaluated in batches of about this many values, so that a batch fits in the CPU cache.
_VALUES_PER_BATCH = 16_384


@dataclass(frozen=True)
class AdditiveEstimator:
    """Implements `Estimator` for the tables of an additive model."""

    document: AdditiveDocument

    kind = "additive"

    @cached_property
    def family(self) -> Family:
        """The family and link that `document` specifies."""
        return self.document.build_family()

    def bind_encoder(self, encoder: Encoder, target_encoding: TargetEncoding) -> BoundAdditiveEstimator:
        """Return the predictor of these term tables, for `encoder` and `target_encoding`."""
        return BoundAdditiveEstimator(self.document, self.family, encoder, target_encoding)

    def shift_intercept(self, shift: float) -> AdditiveEstimator:
        """Return a copy with `shift` added to each output's intercept."""
        intercepts = [intercept + shift for intercept in self.document.intercepts]
        return AdditiveEstimator(self.document.model_copy(update={"intercepts": intercepts}))

    def to_document(self) -> AdditiveDocument:
        """Return `document`, which is the estimator's only state."""
        return self.document

    @classmethod
    def from_document(
        cls, document: AdditiveDocument, encoder: Encoder, target_encoding: TargetEncoding
    ) -> Self:
        """Wrap `document`, after validating its axes and tables for `encoder` and `target_encoding`."""
        estimator = cls(document)
        validate_document(document, encoder, validate_family(estimator.family, target_encoding))
        return estimator


@dataclass(frozen=True)
class _AxisLookup:
    """An `Axis` as arrays. It locates a value as a node, and the fraction of the way to the next node."""

    variable: int
    knots: Floats
    knot_spacings: Floats  # from each knot to the next
    level_nodes: Integers

    @classmethod
    def from_axis(cls, axis: Axis) -> _AxisLookup:
        """Build a lookup from `axis`, with its knots and level-to-group indices converted to arrays."""
        knots = np.array(axis.knots)
        return cls(axis.variable, knots, np.append(np.diff(knots), 1.0), np.array(axis.level_nodes, np.intp))

    def locate_values(self, values: Any) -> tuple[Integers, Floats | float]:
        """Return the knot or level group index of each of `values`, and its fraction of the next interval.

        `values` are numbers, which are clipped to the range of the knots, or level indices, whose fraction is
        0. NaN maps to the index after the last knot.
        """
        if not len(self.knots):
            return self.level_nodes.take(values), 0.0
        is_missing = np.isnan(values)
        clipped_values = np.fmin(np.fmax(values, self.knots[0]), self.knots[-1])
        node_indices = self.knots[1:].searchsorted(clipped_values, "right")
        fractions = (clipped_values - self.knots.take(node_indices)) / self.knot_spacings.take(node_indices)
        node_indices[is_missing] = len(self.knots)
        return node_indices, fractions


@dataclass(frozen=True)
class _TermGroup:
    """The terms with one axis, or those with two, as indices into one flat table."""

    term_indices: list[int]
    axes: Integers  # (1 or 2, terms)
    starts: Integers  # (terms, 1): each term's first cell
    strides: Integers  # (terms, 1): the node count of its last axis


class BoundAdditiveEstimator:
    """Implements `BoundEstimator` and `HasTermViews`. The raw score is the sum of the terms and offsets.

    The one-row and vectorised paths add in the same order, so rounding is independent of the batch size.
    """

    def __init__(
        self, document: AdditiveDocument, family: Family, encoder: Encoder, target_encoding: TargetEncoding
    ) -> None:
        """Precompute the axis lookups and the table layout of `document`."""
        self._document, self._family = document, family
        self._encoder, self._target_encoding = encoder, target_encoding
        self._lookups = [_AxisLookup.from_axis(axis) for axis in document.axes]
        terms, node_counts = document.terms, [axis.node_count for axis in document.axes]
        first_cells = np.cumsum([0, *(len(term.weights) for term in terms)])
        strides = np.array([node_counts[term.axes[-1]] for term in terms], np.intp)
        # The cell after a last node is read, and multiplied by a fraction of 0.
        padding = np.zeros((len(document.intercepts), max(node_counts, default=0) + 1))
        self._table = np.concatenate([*(term.values for term in terms), padding], axis=1)
        self._groups = [
            _TermGroup(
                indices,
                np.array([terms[index].axes for index in indices]).T,
                first_cells[indices, None],
                strides[indices, None],
            )
            for axis_count in (1, 2)
            if (indices := [index for index, term in enumerate(terms) if len(term.axes) == axis_count])
        ]

    def predict_raw(self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int) -> Floats:
        """Return the link-scale scores, shape (`row_count`[, classes]): intercept + terms + `offsets`.

        The terms are evaluated at the variables' `values`.
        """
        scores = np.repeat(np.array(self._document.intercepts)[:, None], row_count, axis=1)
        for _, term_values in self._evaluate_terms(values, row_count):
            scores += term_values
        for offset in offsets.values():
            scores += offset
        return np.ascontiguousarray(scores.T if self._target_encoding.is_per_class else scores[0])

    def compute_contributions(
        self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int
    ) -> ScoreDecomposition:
        """Decompose the scores of the `row_count` rows in `values` by term, and by each of `offsets`.

        The baseline is the intercept, because every term has a training mean of 0.
        """
        document, output_selector = self._document, slice(None) if self._target_encoding.is_per_class else 0
        column_names = [axis.get_variable(self._encoder).column for axis in document.axes]
        components = (
            (tuple(column_names[axis] for axis in document.terms[index].axes), term_values[output_selector])
            for index, term_values in self._evaluate_terms(values, row_count)
        )
        return ScoreDecomposition(
            np.asarray(np.array(document.intercepts)[output_selector]),
            chain(components, (((name,), offset) for name, offset in offsets.items())),
        )

    def get_row_predictor(self) -> RowPredictor | None:
        """Return the single-row fast path, which every additive model has."""
        return self._predict_row

    def build_term_views(self, coefficients: Sequence[Coefficient] = ()) -> TermViews:
        """Return the stored term tables as views. `coefficients` is ignored."""
        return build_term_views(self._document, self._family, self._encoder, self._target_encoding)

    def _evaluate_terms(self, values: VariableValues, row_count: int) -> Iterator[tuple[int, Floats]]:
        """Yield each term's index, and its values for the rows of `values`: shape (outputs, row_count)."""
        variables, array_shape = [*values.numbers, *values.level_indices], (len(self._lookups), row_count)
        node_indices, fractions = np.empty(array_shape, np.intp), np.empty(array_shape)
        for index, lookup in enumerate(self._lookups):
            node_indices[index], fractions[index] = lookup.locate_values(variables[lookup.variable])
        batch_size = max(_VALUES_PER_BATCH // max(row_count * len(self._table), 1), 1)
        for group in self._groups:
            for start_index in range(0, len(group.term_indices), batch_size):
                term_slice = slice(start_index, start_index + batch_size)
                axis_indices = group.axes[:, term_slice]
                cell_indices, last_fractions = (
                    node_indices[axis_indices[-1]] + group.starts[term_slice],
                    fractions[axis_indices[-1]],
                )
                if len(axis_indices) == 1:
                    term_values = self._interpolate_cells(cell_indices, last_fractions)
                else:
                    cell_indices += node_indices[axis_indices[0]] * group.strides[term_slice]
                    term_values = self._interpolate_cells(cell_indices, last_fractions)
                    upper_values = self._interpolate_cells(
                        cell_indices + group.strides[term_slice], last_fractions
                    )
                    term_values += fractions[axis_indices[0]] * (upper_values - term_values)
                yield from zip(group.term_indices[term_slice], term_values.swapaxes(0, 1), strict=True)

    def _interpolate_cells(self, cell_indices: Integers, fractions: Floats) -> Floats:
        """Interpolate linearly between the table entries at `cell_indices` and `cell_indices` + 1.

        `fractions` is the weight of the second entry. The result has shape (outputs, *cells.shape).
        """
        lower_values: Floats = self._table.take(cell_indices, axis=1)
        upper_values: Floats = self._table.take(cell_indices + 1, axis=1)
        return lower_values + fractions * (upper_values - lower_values)

    def _predict_row(self, values: VariableValues) -> float | Floats:
        """Return the expected value of the single row in `values`, which has no missing number.

        It is a float, or class probabilities of shape (1, classes). Terms are summed as Python scalars.
        """
        variables, positions = [*values.numbers, *values.level_indices], []
        axes, tables, main_effects, pairs = self._row_layout
        for variable, knots, level_nodes in axes:
            value = variables[variable]
            if level_nodes:
                positions.append((level_nodes[value], 0.0))
            elif 0 < (node := bisect_right(knots, value)) < len(knots):
                lower_value = knots[node - 1]
                positions.append((node - 1, (value - lower_value) / (knots[node] - lower_value)))
            else:
                positions.append((node and node - 1, 0.0))
        scores = []
        for score, table in zip(self._document.intercepts, tables, strict=True):
            for first_cell, axis in main_effects:
                cell, fraction = positions[axis]
                lower_value = table[cell := cell + first_cell]
                score += lower_value + fraction * (table[cell + 1] - lower_value)
            for first_cell, cell_stride, first_axis, second_axis in pairs:
                node, first_fraction = positions[first_axis]
                cell, fraction = positions[second_axis]
                lower_value = table[cell := cell + first_cell + node * cell_stride]
                lower_value += fraction * (table[cell + 1] - lower_value)
                if first_fraction:
                    upper_value = table[cell := cell + cell_stride]
                    lower_value += first_fraction * (
                        upper_value + fraction * (table[cell + 1] - upper_value) - lower_value
                    )
                score += lower_value
            scores.append(score)
        if self._target_encoding.is_per_class:
            return self._family.compute_mean(np.array([scores]))
        return float(self._family.link.inverse(scores[0]))

    @cached_property
    def _row_layout(self) -> tuple[list[Any], list[list[float]], list[Any], list[Any]]:
        """The model as Python lists for `_predict_row`: (axes, tables, main effects, pair terms).

        An axis is (variable index, knots, group index of each level). A main effect is (offset in the flat
        table, axis index), and a pair term is (offset, stride, first axis index, second axis index).
        """
        main_effects, pairs = [], []
        for group in self._groups:
            if len(group.axes) == 1:
                main_effects = np.hstack([group.starts, group.axes.T]).tolist()
            else:
                pairs = np.hstack([group.starts, group.strides, group.axes.T]).tolist()
        axes = [(axis.variable, axis.knots, axis.level_nodes) for axis in self._document.axes]
        return axes, self._table.tolist(), main_effects, pairs
