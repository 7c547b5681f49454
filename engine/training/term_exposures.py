"""The training exposure at each node of a model's terms, for its rate tables."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

import numpy as np

from engine.core.arrays import Floats
from engine.data.design_matrix import TrainingRows
from engine.data.shards import sum_shards
from engine.data.table import Table
from engine.estimators.base import HasTermViews
from engine.estimators.term_views import index_variables, map_levels_to_nodes
from engine.features.variables import CategoricalVariable, NumericVariable
from engine.metrics.registry import Accumulators
from engine.prediction.predictor import Predictor
from engine.preprocessing.context import TrainingContext
from engine.spec.terms import AxisView

_BoundAxis = tuple[AxisView, NumericVariable | CategoricalVariable]


def sum_term_exposures(context: TrainingContext, predictor: Predictor) -> dict[str, list[float]]:
    """Return Σ weight × exposure over the rows of `context` in each rate table cell, by term name.

    The terms are those of `predictor`, except interactions with a numeric variable. The result is empty if
    the rows have neither weights nor exposures.
    """
    spec = context.spec
    if not (spec.exposure or spec.weights) or not isinstance(predictor.bound_estimator, HasTermViews):
        return {}
    variables = index_variables(predictor.encoder)
    axes_by_term = {
        term.name: [(axis, variables[axis.variable, axis.column]) for axis in term.axes]
        for term in predictor.bound_estimator.build_term_views().terms
        if (len(term.axes) == 1 or all(axis.levels for axis in term.axes))
        and all((axis.variable, axis.column) in variables for axis in term.axes)
    }
    totals = sum_shards(context.rows, partial(_sum_shard_exposures, spec.exposure, axes_by_term))
    return {name: totals[name].tolist() for name in axes_by_term}


def _sum_shard_exposures(
    exposure_column: str | None, axes_by_term: Mapping[str, Sequence[_BoundAxis]], rows: TrainingRows
) -> Accumulators:
    """Return Σ weight × exposure over `rows` in each rate table cell, for each term in `axes_by_term`.

    If `exposure_column` is None, each row has an exposure of 1.
    """
    exposures = np.ones(len(rows.target)) if rows.weights is None else rows.weights
    if exposure_column:
        exposures = exposures * rows.table[exposure_column].to_floats()
    return Accumulators(
        {name: _sum_cell_exposures(axes, rows.table, exposures) for name, axes in axes_by_term.items()}
    )


def _sum_cell_exposures(axes: Sequence[_BoundAxis], table: Table, exposures: Floats) -> Floats:
    """Sum the `exposures` of the rows of `table` in each cell of the flattened grid that `axes` span.

    A numeric value between two knots is divided between their cells by linear interpolation.
    """
    positions = np.zeros(table.row_count)
    for axis, variable in axes:
        column = variable.read_column(table)
        if isinstance(variable, CategoricalVariable):
            node_positions = np.take(
                map_levels_to_nodes(axis, variable), variable.compute_level_indices(column)
            )
        else:
            knots = axis.knots or []
            node_positions = np.where(
                column.is_missing(), len(knots), np.interp(column.values, knots, range(len(knots)))
            )
        positions = positions * axis.node_count + node_positions
    cell_count, cell_indices = prod(axis.node_count for axis, _ in axes), positions.astype(np.intp)
    upper_exposures = exposures * (positions - cell_indices)
    sums = np.bincount(cell_indices, exposures - upper_exposures, cell_count).astype(np.float64)
    sums[1:] += np.bincount(cell_indices, upper_exposures, cell_count)[:-1]
    return sums
