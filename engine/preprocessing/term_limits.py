"""Limits on the magnitude and the number of a linear model's terms, checked without generating them."""

import math
from collections.abc import Mapping, Sequence

from engine.core.errors import EngineError
from engine.data.levels import MAX_UNPOOLED_LEVELS
from engine.data.table import Schema
from engine.features.bases import Basis
from engine.features.variables import NumericVariable
from engine.spec.training import TrainingSpec

MAX_TERMS = 10_000
# Above this, a term's sum of squares overflows.
MAX_TERM_MAGNITUDE = 1e150
# Below this, the weighted sum of squares underflows, and the term would be treated as constant.
MIN_TERM_RANGE = 1e-120
# The limit on the mean weight and on its reciprocal: weights are squared, and also multiply squared terms.
MAX_MEAN_WEIGHT = 1e50


def check_magnitude(term: str, magnitude: float) -> None:
    """Raise `value_too_large` unless the `magnitude` of `term` is below `MAX_TERM_MAGNITUDE`."""
    if not magnitude < MAX_TERM_MAGNITUDE:
        raise EngineError(
            "value_too_large",
            f"{term!r} reaches {magnitude:.3g}, too large to fit. Rescale it with `derive`, lower the "
            "degree, or exclude those rows with `filter`.",
        )


def check_term_ranges(spec: TrainingSpec, numbers: Sequence[NumericVariable]) -> None:
    """Raise `value_too_small` if a linear, power or product term varies by less than `MIN_TERM_RANGE`.

    Spline, Gaussian and sigmoid terms are scale-invariant, so they need no check.
    """
    interaction_columns = {name for pair in spec.interactions for name in pair}
    ranges = {
        number.column: number.maximum - number.minimum or number.magnitude
        for number in numbers
        if number.magnitude
    }
    linear_columns = [
        number.column for number in numbers if number.alone or number.column in interaction_columns
    ]
    factors = [[min(linear_columns, key=lambda name: ranges.get(name, 1))]] if linear_columns else []
    factors += [[name] * basis.get_max_power() for basis in spec.basis for name in basis.columns]
    for names in (*factors, *spec.interactions):
        factor_ranges = [ranges[name] for name in names if name in ranges]
        if math.prod(factor_ranges) < MIN_TERM_RANGE:
            term = f"{names[0]}^{len(names)}" if len(set(names)) < len(names) else "*".join(names)
            raise EngineError(
                "value_too_small",
                f"{term!r} varies by less than {MIN_TERM_RANGE:.0e}, too little to fit. Rescale it or take "
                "its log with `derive`, lower the degree, or `exclude` it.",
            )


def check_mean_weight(mean: float) -> None:
    """Raise `invalid_weights` unless the `mean` row weight is within a factor `MAX_MEAN_WEIGHT` of 1."""
    if not 1 / MAX_MEAN_WEIGHT < mean < MAX_MEAN_WEIGHT:
        raise EngineError(
            "invalid_weights",
            f"The `weights` average {mean:.3g}, too {'large' if mean > 1 else 'small'} to fit. Only their "
            "ratios affect the model, so rescale them with `derive`.",
        )


def check_term_count(
    main_effect_counts: Mapping[str, int],
    bases: Sequence[Basis],
    pairs: Sequence[Sequence[str]],
    level_term_counts: Mapping[str, int],
) -> None:
    """Raise `too_many_terms`, naming the largest contributor, if the total exceeds `MAX_TERMS`.

    `main_effect_counts` has each column's number of main-effect terms, and `level_term_counts` each
    category's multiplier in the interactions `pairs`.
    """
    term_counts = [
        (basis.count_terms(), f"the {basis.kind} basis on {basis.columns[0]!r}") for basis in bases
    ]
    term_counts += [
        (
            level_term_counts.get(first_column, 1) * level_term_counts.get(second_column, 1),
            f"the interaction of {first_column!r} and {second_column!r}",
        )
        for first_column, second_column in pairs
    ]
    total_count = sum(main_effect_counts.values()) + sum(term_count for term_count, _ in term_counts)
    if total_count > MAX_TERMS:
        max_count, source = max(
            term_counts
            + [(term_count, f"the column {name!r}") for name, term_count in main_effect_counts.items()]
        )
        raise EngineError(
            "too_many_terms",
            f"The model would have {total_count:,} terms, and the limit is {MAX_TERMS:,}. The largest "
            f"source is {source}, with {max_count:,}. Use fewer columns or a lower degree, or pool more "
            "levels with `min_level_rows`.",
        )


def count_category_terms(level_count: int) -> int:
    """Return a category's term count under full coding: one per level, but 1 for up to two levels."""
    return level_count if level_count > 2 else 1


def check_estimated_term_count(spec: TrainingSpec, schema: Schema, features: Sequence[str]) -> None:
    """Raise `too_many_terms` if the statistics in `schema` imply over `MAX_TERMS` terms for `features`.

    No row is read. Levels that may still be pooled or filtered out are checked by `fit_feature_statistics`.
    """
    if spec.model.encoding.is_ordinal:
        return
    categorical_names = set(spec.categorical)
    basis_columns = {name for basis in spec.basis for name in basis.columns}
    level_term_counts = {
        name: count_category_terms(column_info.distinct_count)
        for name, column_info in schema.columns.items()
        if (column_info.type == "category" or name in categorical_names)
        and column_info.distinct_count
        and not spec.filter
        if column_info.distinct_count <= max(MAX_UNPOOLED_LEVELS, schema.row_count // spec.min_level_rows)
    }
    unpooled_counts = {
        name: term_count
        for name, term_count in level_term_counts.items()
        if term_count <= MAX_UNPOOLED_LEVELS or spec.min_level_rows == 1
    }
    generated_columns = basis_columns.union(spec.text or ())
    main_effect_counts = {
        name: unpooled_counts.get(name, 1) for name in features if name not in generated_columns
    }
    check_term_count(main_effect_counts, spec.basis, spec.interactions, level_term_counts)
