"""An additive model's terms as `TermViews`."""

import numpy as np

from engine.data.target import TargetEncoding
from engine.estimators.additive.document import AdditiveDocument, Axis
from engine.estimators.term_views import build_axis_view, build_term_view, collect_term_views
from engine.features.encoder import Encoder
from engine.features.variables import NumericVariable
from engine.glm.family import Family
from engine.spec.terms import AxisView, TermViews

_GROUPED_LEVELS_LABEL = "(remaining levels)"


def build_term_views(
    document: AdditiveDocument, family: Family, encoder: Encoder, target_encoding: TargetEncoding
) -> TermViews:
    """Return each term's values, standard errors and weights in `document`, for every output.

    `encoder` supplies the axis labels. `family` and `target_encoding` determine the scale of the values.
    """
    axis_views, terms = [_build_axis_view(axis, encoder) for axis in document.axes], []
    for output_index in range(len(document.intercepts)):
        for term in document.terms:
            shape = [document.axes[axis].node_count for axis in term.axes]
            tables = (term.values[output_index], term.std_errors[output_index], term.weights)
            values, std_errors, weights = (np.reshape(table, shape) for table in tables)
            axes = [axis_views[axis] for axis in term.axes]
            terms.append(
                build_term_view(family, target_encoding, output_index, axes, values, std_errors, weights)
            )
    return collect_term_views(family, encoder, target_encoding, document.intercepts, terms)


def _build_axis_view(axis: Axis, encoder: Encoder) -> AxisView:
    """Return the `AxisView` with the knots or level labels of `axis`, whose variable is in `encoder`.

    Levels that are merged into one node have the label `_GROUPED_LEVELS_LABEL`.
    """
    variable = axis.get_variable(encoder)
    if isinstance(variable, NumericVariable):
        return build_axis_view(variable, knots=axis.knots, extrapolation="constant")
    levels_by_node: list[list[str]] = [[] for _ in range(axis.node_count)]
    for level, node in zip(variable.levels, axis.level_nodes, strict=False):
        levels_by_node[node].append(level)
    labels = [levels[0] if len(levels) == 1 else _GROUPED_LEVELS_LABEL for levels in levels_by_node[:-1]]
    grouped_levels = [level for levels in levels_by_node if len(levels) > 1 for level in levels]
    return build_axis_view(variable, levels=labels, remaining_levels=grouped_levels)
