"""Construction of `TermViews`, for the model kinds whose score is a sum of tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.core.arrays import Floats
from engine.data.target import TargetEncoding
from engine.features.encoder import Encoder
from engine.features.variables import CategoricalVariable, NumericVariable, Variable
from engine.glm.family import Family
from engine.glm.links import compute_clipped_exp
from engine.spec.terms import AxisView, Intercept, TermView, TermViews

_MULTIPLICATIVE_LINKS = ("log", "logit", "softmax")
NORMAL_CRITICAL_VALUE = 1.959963984540054  # of a two-sided 95% interval


def build_axis_view(variable: Variable, **fields: Any) -> AxisView:
    """Return the `AxisView` (an effect table's axis) of `variable`, with the additional `fields`."""
    return AxisView(variable=variable.name, column=variable.column, **fields)


def index_variables(encoder: Encoder) -> dict[tuple[str, str], NumericVariable | CategoricalVariable]:
    """Return the variables of `encoder` by their `AxisView.variable` and `AxisView.column`."""
    variables: list[NumericVariable | CategoricalVariable] = [*encoder.numbers, *encoder.categories]
    return {(variable.name, variable.column): variable for variable in variables}


def map_levels_to_nodes(axis: AxisView, variable: CategoricalVariable) -> list[int]:
    """Return the index on `axis` of each level of `variable`, then that of an unknown level."""
    node_by_level = {level: node for node, level in enumerate(axis.levels or ())}
    node_by_level |= dict.fromkeys(axis.remaining_levels, axis.node_count - 2)
    return [*(node_by_level[level] for level in variable.levels), axis.node_count - 1]


def build_term_view(
    family: Family,
    target_encoding: TargetEncoding,
    output_index: int,
    axes: list[AxisView],
    values: Floats,
    std_errors: Floats,
    weights: Floats | None,
    critical_value: float = NORMAL_CRITICAL_VALUE,
) -> TermView:
    """Return the `TermView` of one term's `values` for the score at `output_index`, with intervals.

    `values`, `std_errors` (NaN where unknown) and the training `weights` have one dimension for each of
    `axes`. An interval is ±`critical_value` standard errors. Exponentiated values are included if the link of
    `family` or the transform of `target_encoding` is a logarithm.
    """
    is_unknown, is_logarithm = np.isnan(std_errors), _has_logarithmic_score(family, target_encoding)

    def convert_to_nullable_lists(statistics: Floats) -> Any:
        """Return `statistics` as nested lists, with None where `std_errors` is NaN; None if all are NaN."""
        return None if is_unknown.all() else np.where(is_unknown, np.array(None), statistics).tolist()

    with np.errstate(all="ignore"):
        lower_bounds, upper_bounds = (
            values - critical_value * std_errors,
            values + critical_value * std_errors,
        )
    return TermView.model_construct(
        name=" × ".join(axis.variable for axis in axes),
        class_=target_encoding.classes[output_index] if target_encoding.is_per_class else None,
        axes=axes,
        values=values.tolist(),
        std_errors=convert_to_nullable_lists(std_errors),
        ci_low=convert_to_nullable_lists(lower_bounds),
        ci_high=convert_to_nullable_lists(upper_bounds),
        weights=None if weights is None else weights.tolist(),
        exp_values=_exponentiate_values(family, target_encoding, values),
        exp_ci_low=convert_to_nullable_lists(compute_clipped_exp(lower_bounds)) if is_logarithm else None,
        exp_ci_high=convert_to_nullable_lists(compute_clipped_exp(upper_bounds)) if is_logarithm else None,
    )


def collect_term_views(
    family: Family,
    encoder: Encoder,
    target_encoding: TargetEncoding,
    intercepts: Sequence[float],
    terms: list[TermView],
) -> TermViews:
    """Assemble `terms` and each output's value in `intercepts` into `TermViews`.

    `family`, `encoder` and `target_encoding` supply the link, offset, exposure, transform and class labels.
    """
    return TermViews(
        family=family.name,
        link=family.link.name,
        target_transform=target_encoding.transform,
        offset=encoder.offset,
        exposure=encoder.exposure,
        intercepts=[
            Intercept.model_validate(
                {
                    "class": target_encoding.classes[output_index] if target_encoding.is_per_class else None,
                    "value": value,
                    "exp_value": _exponentiate_values(family, target_encoding, np.array(value)),
                }
            )
            for output_index, value in enumerate(intercepts)
        ],
        terms=terms,
    )


def _exponentiate_values(family: Family, target_encoding: TargetEncoding, values: Floats) -> Any:
    """Return exp(`values`) as lists if the score is a logarithm, otherwise None."""
    return compute_clipped_exp(values).tolist() if _has_logarithmic_score(family, target_encoding) else None


def _has_logarithmic_score(family: Family, target_encoding: TargetEncoding) -> bool:
    """Return whether the link of `family`, or the transform of `target_encoding`, is a logarithm."""
    return family.link.name in _MULTIPLICATIVE_LINKS or bool(target_encoding.transform)
