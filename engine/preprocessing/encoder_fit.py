"""Fitting of levels, imputation values and bases on the training rows, without using the target."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine.data.design_matrix import TrainingRows
from engine.data.levels import MAX_UNPOOLED_LEVELS, MISSING_KEY
from engine.data.shards import Shards
from engine.features.bases import Basis
from engine.features.encoder import ORDINAL_CODING, Coding, Encoder, Interaction
from engine.features.inputs import Input
from engine.features.text import TextVariable
from engine.features.variables import (
    MISSING_INDICATOR_THRESHOLD,
    CategoricalVariable,
    NumericVariable,
    Variable,
    VariableKey,
)
from engine.preprocessing import column_exclusion
from engine.preprocessing.basis_placement import fit_bases
from engine.preprocessing.category_levels import build_category, find_mode
from engine.preprocessing.column_accumulators import sum_weights
from engine.preprocessing.column_binding import BoundSpec, collect_named_columns, make_no_features_error
from engine.preprocessing.column_statistics import (
    ColumnStatistics,
    compute_column_statistics,
    list_variable_keys,
)
from engine.preprocessing.term_limits import (
    MAX_TERM_MAGNITUDE,
    check_magnitude,
    check_mean_weight,
    check_term_count,
    check_term_ranges,
    count_category_terms,
)
from engine.preprocessing.vocabulary import fit_text_variables
from engine.spec.results import Diagnostic
from engine.spec.training import TrainingSpec


@dataclass(frozen=True)
class FeatureStatistics:
    """The fitted variables and bases, from which `build_encoder` builds an encoder of any coding."""

    spec: TrainingSpec
    features: list[str]
    inputs: list[Input]
    derive: dict[str, str]
    numbers: list[NumericVariable]
    categories: list[CategoricalVariable]
    diagnostics: list[Diagnostic]
    typed_columns: set[str]  # the spec relies on their being numbers, so they never become categories
    bases: list[Basis] = field(default_factory=list)
    centres: list[float] = field(default_factory=list)
    shrunk_keys: frozenset[VariableKey] = frozenset()  # variables with a prior, and a term for every level
    texts: list[TextVariable] = field(default_factory=list)


def fit_feature_statistics(
    rows: Shards[TrainingRows], bound_spec: BoundSpec, output_count: int = 1
) -> FeatureStatistics:
    """Fit the variables and bases on `rows`, dropping constant and identifier columns with diagnostics.

    Unless the model uses ordinal coding, also enforce the limits on term count and magnitude.
    `output_count` is the model's number of scores per row, which limits the vocabulary of text.
    """
    spec = bound_spec.spec
    used_columns = list(
        dict.fromkeys([*bound_spec.features, *(name for pair in spec.interactions for name in pair)])
    )
    number_keys, category_keys = list_variable_keys(used_columns, bound_spec)
    statistics = compute_column_statistics(rows, bound_spec, number_keys, category_keys)
    check_mean_weight(statistics.weight / sum_weights(statistics.row_count, None))
    numbers, categories = _build_encoder_variables(number_keys, category_keys, statistics, bound_spec)
    texts = fit_text_variables(rows, statistics.shard_sizes, spec, output_count)

    varying_columns = {
        number.column for number in numbers if number.minimum < number.maximum or 0 < number.missing_share < 1
    }
    varying_columns |= {category.column for category in categories if len(category.levels) > 1}
    varying_columns |= {text.column for text in texts}
    dropped_identifiers, used_identifiers = _find_identifier_columns(varying_columns, statistics, bound_spec)
    all_rare_columns = {
        name
        for name, date_part in category_keys
        if name not in varying_columns
        and name not in dropped_identifiers
        and len(statistics.levels[name, date_part].row_counts) > MAX_UNPOOLED_LEVELS
    }
    constant_columns = [
        name
        for name in used_columns
        if name not in varying_columns and name not in dropped_identifiers and name not in all_rare_columns
    ]
    if dropped_identifiers:
        numbers = [number for number in numbers if number.column not in dropped_identifiers]
        categories = [category for category in categories if category.column not in dropped_identifiers]
    retained_columns = {variable.column for variable in (*numbers, *categories)} | {
        text.column for text in texts
    }
    all_dropped_identifiers = [*bound_spec.identifiers, *dropped_identifiers]
    if not retained_columns and (spec.features is None or not spec.model.has_intercept):
        raise make_no_features_error(
            [*constant_columns, *sorted(all_rare_columns), *all_dropped_identifiers],
            () if spec.text else bound_spec.diagnostics,
        )

    pooled_columns = list(
        dict.fromkeys(
            [*(category.column for category in categories if category.pooled), *sorted(all_rare_columns)]
        )
    )
    formulas = bound_spec.derived_columns.select_required_columns(
        [*retained_columns, *bound_spec.offset_columns]
    ).formulas
    feature_statistics = FeatureStatistics(
        spec,
        [name for name in bound_spec.features if name in retained_columns or spec.features is not None],
        [
            _build_model_input(name, statistics, bound_spec)
            for name in bound_spec.list_inputs(retained_columns)
        ],
        {name: formula.text for name, formula in formulas.items()},
        numbers,
        categories,
        [
            *column_exclusion.build_column_diagnostics(
                constant_columns,
                all_dropped_identifiers,
                used_identifiers,
                pooled_columns,
                spec.min_level_rows,
            ),
            *bound_spec.diagnostics,
        ],
        bound_spec.collect_typed_columns(),
        texts=texts,
    )
    if spec.model.encoding.is_ordinal:
        return feature_statistics
    _check_variable_term_count(spec, numbers, categories)
    check_term_ranges(spec, numbers)
    bases, centres = fit_bases(
        spec,
        numbers,
        rows,
        statistics.shard_sizes,
        lambda bases: build_encoder(replace(feature_statistics, bases=bases, texts=[]), "reference"),
    )
    return replace(feature_statistics, bases=bases, centres=centres)


def build_encoder(feature_statistics: FeatureStatistics, coding: Coding) -> Encoder:
    """Build the encoder of the fitted variables and bases in `feature_statistics`.

    `coding` selects one-hot or ordinal categories, and determines which reference levels have terms.
    """
    spec, features = feature_statistics.spec, set(feature_statistics.features)
    # Without an intercept, the first category needs a term for its reference level.
    main_effects = [category for category in feature_statistics.categories if category.alone]
    intercept_category = main_effects[0] if main_effects and not spec.model.has_intercept else None
    has_reference_term = {
        category.key: (coding == "full" and len(category.levels) > 2)
        or category.key in feature_statistics.shrunk_keys
        for category in feature_statistics.categories
    }
    categories = [
        _to_ordinal_category(category)
        if coding == ORDINAL_CODING
        else replace_category_fields(
            category, whole=has_reference_term[category.key] or category is intercept_category
        )
        for category in feature_statistics.categories
    ]
    # Under `monotone`, each term of a number must increase in it and have a free coefficient. So a spline is
    # cumulative, and an interaction has one coefficient per level, not a main effect and contrasts.
    monotone_by_column = spec.model.monotone
    bases = [
        basis.model_copy(update={"cumulative": True})
        if basis.kind == "spline" and basis.columns[0] in monotone_by_column
        else basis
        for basis in feature_statistics.bases
    ]
    # In an interaction, a reference level is spanned by the other column's main effect, if there is one.
    interactions = [
        Interaction(
            columns=(first_column, second_column),
            whole=(
                has_reference_term.get((first_column, None))
                or second_column not in features
                or second_column in monotone_by_column,
                has_reference_term.get((second_column, None))
                or first_column not in features
                or first_column in monotone_by_column,
            ),
        )
        for first_column, second_column in spec.interactions
    ]
    return Encoder(
        coding=coding,
        inputs=feature_statistics.inputs,
        derive=feature_statistics.derive,
        features=feature_statistics.features,
        numbers=feature_statistics.numbers,
        categories=categories,
        texts=feature_statistics.texts,
        bases=bases,
        distinct_splines=spec.distinct_names,
        interactions=interactions,
        offset=spec.offset,
        exposure=spec.exposure,
        centres=[number.fill for number in feature_statistics.numbers]
        if coding == ORDINAL_CODING
        else feature_statistics.centres,
    )


def _to_ordinal_category(category: CategoricalVariable) -> CategoricalVariable:
    """Return `category` for ordinal coding: no reference level is omitted, and `(missing)` is removed.

    A tree routes missing values to the lower-loss child of each split, so they need no level.
    """
    if category.levels[-1] != category.missing_level:
        return replace_category_fields(
            category, whole=True, missing=None if category.part else category.missing
        )
    present_fraction = sum(category.shares[:-1])
    proportions = [proportion / present_fraction for proportion in category.shares[:-1]]
    return replace_category_fields(
        category, levels=category.levels[:-1], shares=proportions, missing=None, whole=True
    )


def replace_category_fields(category: CategoricalVariable, **changes: Any) -> CategoricalVariable:
    """Copy `category` with `changes`. Unlike `model_copy`, this discards the cached lookup tables."""
    fields = {name: getattr(category, name) for name in CategoricalVariable.model_fields}
    return CategoricalVariable.model_construct(None, **fields | changes)


def _build_encoder_variables(
    number_keys: Sequence[VariableKey],
    category_keys: Sequence[VariableKey],
    statistics: ColumnStatistics,
    bound_spec: BoundSpec,
) -> tuple[list[NumericVariable], list[CategoricalVariable]]:
    """Build the numeric and categorical variables that vary, or that a basis or interaction requires.

    `number_keys` and `category_keys` are the candidates' (column, date part) keys in `statistics`. Raise
    `value_too_large` if a number exceeds the magnitude limit.
    """
    spec, features = bound_spec.spec, set(bound_spec.features)
    basis_columns = {name for basis in spec.basis for name in basis.columns}
    required_columns = basis_columns | {name for pair in spec.interactions for name in pair}
    # A monotone number in an interaction has one coefficient per level, which replaces its main effect.
    replaced_columns = basis_columns | (required_columns & spec.model.monotone.keys())
    has_intercept = spec.model.has_intercept
    max_magnitude = math.inf if spec.model.encoding.is_ordinal else MAX_TERM_MAGNITUDE
    numbers, categories = [], []
    for name, date_part in number_keys:
        accumulator = statistics.numbers[name, date_part]
        minimum, maximum = (accumulator.minimum, accumulator.maximum) if accumulator.count else (0.0, 0.0)
        if not -max_magnitude < minimum <= maximum < max_magnitude:
            check_magnitude(name, max(-minimum, maximum))
        # The fraction must be positive if any value is missing, however small those rows' weights are.
        missing_fraction = (statistics.weight - accumulator.weight) / statistics.weight
        missing_fraction = (
            max(missing_fraction, math.ulp(0)) if accumulator.count < statistics.row_count else 0.0
        )
        # Without an intercept, a non-zero constant column acts as a user-supplied intercept.
        is_informative = minimum < maximum or not (has_intercept or date_part or minimum == 0)
        is_main_effect = is_informative and name in features and name not in replaced_columns
        if is_main_effect or name in required_columns or MISSING_INDICATOR_THRESHOLD < missing_fraction < 1:
            numbers.append(
                NumericVariable(
                    column=name,
                    part=date_part,
                    fill=accumulator.mean,
                    minimum=minimum,
                    maximum=maximum,
                    missing_share=missing_fraction,
                    alone=is_main_effect,
                )
            )
    for name, date_part in category_keys:
        variable = Variable(column=name, part=date_part)
        is_boolean = bound_spec.schema.columns[name].type == "boolean"
        category = build_category(
            variable, statistics.levels[name, date_part], spec, is_boolean, name in features
        )
        if len(category.levels) > 1 or name in required_columns:
            categories.append(category)
    return numbers, categories


def _find_identifier_columns(
    varying_columns: set[str], statistics: ColumnStatistics, bound_spec: BoundSpec
) -> tuple[dict[str, None], list[str]]:
    """Return the identifier columns to drop, and the text identifiers that the spec names explicitly.

    An identifier is a row number or a nearly all-distinct text column. A row number is retained if it is the
    only usable raw input in `varying_columns`, because it is then a time index.
    """
    named_columns, formulas = collect_named_columns(bound_spec.spec), bound_spec.derived_columns.formulas
    text_identifiers, row_numbers = [], []
    for name in bound_spec.features:
        column_info = bound_spec.schema.columns[name]
        if column_info.type == "category" and name not in (bound_spec.spec.text or ()):
            level_counts = statistics.levels[name, None].row_counts
            if column_exclusion.is_nearly_all_distinct(
                len(level_counts), statistics.row_count - level_counts[MISSING_KEY]
            ):
                text_identifiers.append(name)
        elif column_info.type == "number" and name not in named_columns and name not in formulas:
            row_numbers += [name] * _is_row_number(name, statistics, bound_spec)
    # A row number that is the only varying raw input is the time index of a series, so retain it.
    if (
        row_numbers
        and (varying_columns - set(text_identifiers) - formulas.keys()) == set(row_numbers)
        and len(row_numbers) == 1
    ):
        row_numbers = []
    dropped_identifiers = dict.fromkeys(
        [*row_numbers, *(name for name in text_identifiers if name not in named_columns)]
    )
    return dropped_identifiers, [name for name in text_identifiers if name in named_columns]


def _is_row_number(name: str, statistics: ColumnStatistics, bound_spec: BoundSpec) -> bool:
    """Return whether column `name` is probably a row counter or a numeric id.

    It must have integer bounds and no missing values. With an identifier-like name, it must be increasing,
    consecutive or unique. With any other name, it must be increasing or consecutive, and lie between 0 and
    the dataset's row count.
    """
    accumulator, dataset_row_count = statistics.numbers[name, None], bound_spec.schema.row_count
    minimum, maximum = accumulator.minimum, accumulator.maximum
    if not (
        minimum.is_integer()
        and maximum.is_integer()
        and accumulator.count == statistics.row_count >= column_exclusion.MIN_IDENTIFIER_ROWS
    ):
        return False
    is_sequence = accumulator.is_integer_sequence or (
        maximum - minimum + 1 == statistics.row_count and accumulator.mean == (minimum + maximum) / 2
    )
    if column_exclusion.has_identifier_name(name):
        return is_sequence or bound_spec.schema.columns[name].distinct_count == dataset_row_count
    return is_sequence and minimum >= 0 and maximum <= dataset_row_count


def _build_model_input(name: str, statistics: ColumnStatistics, bound_spec: BoundSpec) -> Input:
    """Build the `Input` for the raw column `name`, with its training range and its mean or mode."""
    column_info, accumulator = bound_spec.schema.columns[name], statistics.numbers.get((name, None))
    minimum, maximum, typical_value = None, None, None
    if accumulator is None:
        levels = statistics.levels.get((name, None))  # None for text, which has no typical value
        typical_value = find_mode(levels, column_info.type) if levels else None
    elif -math.inf < accumulator.minimum <= accumulator.maximum < math.inf:
        minimum, maximum, typical_value = accumulator.minimum, accumulator.maximum, accumulator.mean
    return Input(
        name=name,
        type=column_info.type,
        spelling=column_info.value_format,
        minimum=minimum,
        maximum=maximum,
        typical=typical_value,
    )


def _check_variable_term_count(
    spec: TrainingSpec, numbers: Sequence[NumericVariable], categories: Sequence[CategoricalVariable]
) -> None:
    """Raise `too_many_terms` if the fitted variables, bases and interactions exceed `MAX_TERMS`."""
    level_term_counts = {category.name: count_category_terms(len(category.levels)) for category in categories}
    main_effect_counts = {number.column: number.alone + number.has_missing_indicator for number in numbers}
    main_effect_counts |= {
        category.name: level_term_counts[category.name] for category in categories if category.alone
    }
    check_term_count(main_effect_counts, spec.basis, spec.interactions, level_term_counts)
