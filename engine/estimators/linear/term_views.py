"""A linear model's coefficients as `TermViews`: one table for the terms of each variable or pair."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from engine.core.arrays import Floats
from engine.data.target import TargetEncoding
from engine.estimators.term_views import (
    NORMAL_CRITICAL_VALUE,
    build_axis_view,
    build_term_view,
    collect_term_views,
)
from engine.features.encoder import Encoder, TermGroup, VariableValues
from engine.features.variables import NumericVariable
from engine.glm.family import Family
from engine.spec.results import Coefficient
from engine.spec.terms import AxisView, TermViews

_BASIS_KNOTS = 21
# A number's grid has its knots, then a missing value, then its training mean.
_MISSING_POINT, _MEAN_POINT = _BASIS_KNOTS, _BASIS_KNOTS + 1


@dataclass(frozen=True)
class _Table:
    """The terms of one variable or interaction, with their values and standard errors for each output."""

    term_indices: Sequence[int]
    axes: list[AxisView]
    values: Floats  # (outputs, *nodes)
    std_errors: Floats  # NaN where a value depends on several coefficients, whose covariance isn't stored
    weights: Floats | None = None
    centres: Floats | float = 0.0  # by output: the constant subtracted from `values`


def build_term_views(
    theta: Floats,
    family: Family,
    encoder: Encoder,
    target_encoding: TargetEncoding,
    effect_tables: Sequence[tuple[TermGroup, Floats]],
    coefficients: Sequence[Coefficient],
) -> TermViews:
    """Return the effect table of each variable or interaction of `encoder`, for each output.

    `theta` has shape (1 + terms, outputs), and `coefficients` supplies its standard errors. `effect_tables`
    has the effects by level of each categorical term group. `family` and `target_encoding` determine the
    scale of the values.
    """
    coefficients_by_term = defaultdict(list)
    for coefficient in coefficients:
        coefficients_by_term[coefficient.term].append(coefficient)
    std_errors = np.array(
        [
            [coefficient.std_error for coefficient in coefficients_by_term[name]]
            for name in encoder.terms.names
        ],
        np.float64,
    ).reshape(theta[1:].shape)
    with np.errstate(all="ignore"):
        tables = [
            *_tabulate_dense_terms(encoder, theta[1:], std_errors),
            *_tabulate_categorical_terms(encoder, effect_tables, std_errors),
            *_tabulate_text_terms(encoder, theta[1:]),
        ]
    ranks = np.argsort(encoder.terms.display_order)
    tables.sort(key=lambda table: min(ranks[table.term_indices], default=len(ranks)))
    critical_value = _find_critical_value(coefficients)
    term_views = [
        build_term_view(
            family,
            target_encoding,
            output_index,
            table.axes,
            table.values[output_index],
            table.std_errors[output_index],
            table.weights,
            critical_value,
        ).model_copy(
            update={
                "coefficients": [
                    coefficients_by_term[encoder.terms.names[index]][output_index]
                    for index in table.term_indices
                ]
            }
        )
        for output_index in range(theta.shape[1])
        for table in tables
    ]
    intercepts = theta[0] + sum(table.centres for table in tables)
    return collect_term_views(family, encoder, target_encoding, intercepts.tolist(), term_views)


def _find_critical_value(coefficients: Sequence[Coefficient]) -> float:
    """Return the t or z quantile of the confidence intervals in `coefficients`: half-width / std. error.

    If no coefficient has an interval, return `NORMAL_CRITICAL_VALUE`.
    """
    # Use the coefficient with the smallest |value| / standard error, to minimise cancellation.
    ratios = [
        (abs(coefficient.value) / std_error, (coefficient.ci_high - coefficient.value) / std_error)
        for coefficient in coefficients
        if (std_error := coefficient.std_error) and coefficient.ci_high is not None
    ]
    return min(ratios)[1] if ratios else NORMAL_CRITICAL_VALUE


def _build_number_axis(encoder: Encoder, number: NumericVariable) -> tuple[AxisView, list[int]]:
    """Return the `AxisView` of the variable `number`, and each node's index into `_build_value_grid`.

    It has `_BASIS_KNOTS` knots if a basis of `encoder` uses the variable, and otherwise two.
    """
    is_curved = any(number.column in basis.columns for basis in encoder.bases)
    grid_indices = list(range(_BASIS_KNOTS)) if is_curved else [0, _BASIS_KNOTS - 1]
    knots = _build_value_grid(number)[grid_indices].tolist()
    return build_axis_view(number, knots=knots, extrapolation="basis" if is_curved else "linear"), [
        *grid_indices,
        _MISSING_POINT,
    ]


def _build_value_grid(number: NumericVariable) -> Floats:
    """Return `_BASIS_KNOTS` evenly spaced values over the range of `number`, then its mean twice.

    The last two entries represent a missing value, which is imputed by the mean, and the centring point.
    """
    fractions = np.linspace(0, 1, _BASIS_KNOTS)
    return np.append(number.minimum * (1 - fractions) + number.maximum * fractions, [number.fill] * 2)


def _tabulate_dense_terms(encoder: Encoder, theta: Floats, std_errors: Floats) -> Iterator[_Table]:
    """Yield a table of the summed numeric terms of `encoder`, for each variable or set of variables.

    `theta` and `std_errors` have shape (terms, outputs). A one-variable table is relative to its value at the
    variable's mean. A table of three or more variables has no values.
    """
    numbers, grids = encoder.numbers, [_build_value_grid(number) for number in encoder.numbers]
    index_by_column = {number.column: index for index, number in enumerate(numbers)}
    terms_by_numbers: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for term_index, term in enumerate(encoder.dense_terms):
        terms_by_numbers[tuple(sorted({index_by_column[name] for name in term.columns}))].append(term_index)
    indicators = [(np.arange(_MEAN_POINT + 1) == _MISSING_POINT) * 1.0] * sum(
        number.has_missing_indicator for number in numbers
    )

    @cache
    def evaluate_terms(index_bit: int | None) -> list[Floats]:
        """Evaluate all numeric terms on the variables' grids, or on a flattened two-dimensional grid.

        With `index_bit`, a variable varies along the second dimension if its index has that bit set, and
        otherwise along the first.
        """
        grid_size = _MEAN_POINT + 1
        values = [
            grid
            if index_bit is None
            else np.tile(grid, grid_size)
            if index & index_bit
            else np.repeat(grid, grid_size)
            for index, grid in enumerate(grids)
        ]
        return encoder.compute_dense_terms(VariableValues(values, indicators, []), np)

    for number_indices, term_indices in terms_by_numbers.items():
        axes, grid_indices = zip(
            *(_build_number_axis(encoder, numbers[index]) for index in number_indices), strict=True
        )
        centres, weights = np.zeros(len(term_indices)), None
        if len(number_indices) == 1:
            grid_values = np.array([evaluate_terms(None)[index] for index in term_indices])
            centres = grid_values[:, _MEAN_POINT]
            basis = grid_values[:, grid_indices[0]] - centres[:, None]
            weights = (
                _compute_endpoint_weights(numbers[number_indices[0]]) if len(grid_indices[0]) == 3 else None
            )
        elif len(number_indices) == 2:
            index_bit = (
                1 << (number_indices[0] ^ number_indices[1]).bit_length() - 1
            )  # which only the larger index has
            grid_values = np.array(
                [evaluate_terms(index_bit)[index].reshape(_MEAN_POINT + 1, -1) for index in term_indices]
            )
            basis = grid_values[:, grid_indices[0]][:, :, grid_indices[1]]
        else:
            basis = np.zeros((len(term_indices), 0))
        is_used = basis != 0
        table_std_errors = np.array(
            [
                np.where(is_used, np.abs(basis.T * column).T, 0).sum(axis=0)
                for column in std_errors[term_indices].T
            ]
        )
        table_std_errors[:, is_used.sum(axis=0) > 1] = np.nan
        table_std_errors[np.isnan(std_errors[term_indices]).all(axis=0)] = np.nan
        values = np.tensordot(theta[term_indices].T, basis, 1)
        yield _Table(
            term_indices, list(axes), values, table_std_errors, weights, centres @ theta[term_indices]
        )


def _compute_endpoint_weights(number: NumericVariable) -> Floats:
    """Return the fractions of training rows assigned to the minimum, maximum and missing value of `number`.

    A present value is divided between the minimum and the maximum by linear interpolation.
    """
    maximum_fraction = (number.fill - number.minimum) / (number.maximum - number.minimum or 1)
    present_fraction = 1 - number.missing_share
    return np.array(
        [(1 - maximum_fraction) * present_fraction, maximum_fraction * present_fraction, number.missing_share]
    )


def _tabulate_text_terms(encoder: Encoder, theta: Floats) -> Iterator[_Table]:
    """Yield a table of word coefficients for each text column of `encoder`, without standard errors.

    `theta` has shape (terms, outputs). An unknown word's value is 0.
    """
    start_index = len(theta) - encoder.text_term_count
    for text in encoder.texts:
        term_indices = list(range(start_index, start_index := start_index + len(text.terms)))
        axis = AxisView(variable=text.column, column=text.column, levels=text.terms, idf=text.idf)
        values = np.pad(theta[term_indices].T, ((0, 0), (0, 1)))
        yield _Table(term_indices, [axis], values, np.full_like(values, np.nan))


def _tabulate_categorical_terms(
    encoder: Encoder, effect_tables: Sequence[tuple[TermGroup, Floats]], std_errors: Floats
) -> Iterator[_Table]:
    """Yield a table for each category, pair of categories, or category-number interaction of `encoder`.

    `effect_tables` has each such term group's effects by level. `std_errors` has shape (terms, outputs).
    """
    start_index, output_count = len(encoder.dense_terms), std_errors.shape[1]
    for group, effects in effect_tables:
        term_indices = list(range(start_index, start_index := start_index + len(group.names)))
        categories = [encoder.categories[index] for index in group.category_indices]
        axes = [build_axis_view(category, levels=category.levels) for category in categories]
        values = effects.reshape(output_count, *group.term_by_slot.shape)
        # A reference level, whose term is -1, is exactly 0. An unknown level is a mean of coefficients.
        table_std_errors = np.hstack([std_errors[term_indices].T, np.zeros((output_count, 1))])[
            :, group.term_by_slot
        ]
        table_std_errors[:, -1] = table_std_errors[..., -1] = table_std_errors[
            np.isnan(std_errors[term_indices]).all(axis=0)
        ] = np.nan
        if group.number_index is not None:
            axis, grid_indices = _build_number_axis(encoder, number := encoder.numbers[group.number_index])
            factors = _build_value_grid(number)[grid_indices]
            axes, values, table_std_errors = (
                [*axes, axis],
                values[..., None] * factors,
                table_std_errors[..., None] * np.abs(factors),
            )
        weights = np.append(categories[0].shares, 0) if len(axes) == 1 else None
        yield _Table(term_indices, axes, values, table_std_errors, weights)
