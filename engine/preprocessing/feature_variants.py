"""Variants of a context's features: with short date parts shrunk or omitted, and with codes as categories."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from engine.data.design_matrix import TrainingRows
from engine.features.variables import Variable, VariableKey
from engine.preprocessing.category_levels import build_category, find_mode
from engine.preprocessing.column_accumulators import LevelAccumulator, accumulate_levels
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.encoder_fit import FeatureStatistics, build_encoder
from engine.preprocessing.term_limits import MAX_TERMS

# Newton's method stores square matrices of all the coefficients for an otherwise unpenalised fit.
_MAX_GLM_PARAMETERS = 4_000
_MIN_CODE_LEVELS = 20


@dataclass(frozen=True)
class FeatureVariant:
    """The changes to the default features that one training set requires."""

    short_date_parts: frozenset[VariableKey] = frozenset()
    codes: frozenset[str] = frozenset()


def apply_variant(context: TrainingContext, variant: FeatureVariant) -> TrainingContext:
    """Return a copy of `context` with the feature changes of `variant`.

    The integer columns `variant.codes` become categories. `variant.short_date_parts`, the date parts that
    span too few cycles, are dropped under ordinal coding; otherwise they and those categories are marked for
    shrinkage.
    """
    statistics = context.feature_statistics
    if variant.codes:
        statistics = _convert_codes_to_categories(
            context, [name for name in statistics.features if name in variant.codes]
        )
    if context.spec.model.encoding.is_ordinal:
        categories = [
            category for category in statistics.categories if category.key not in variant.short_date_parts
        ]
        statistics = replace(statistics, categories=categories)
    else:
        statistics = replace(
            statistics, shrunk_keys=variant.short_date_parts | {(name, None) for name in variant.codes}
        )
    return replace(context, feature_statistics=statistics)


def _convert_codes_to_categories(context: TrainingContext, names: Sequence[str]) -> FeatureStatistics:
    """Return the feature statistics of `context` with the numeric features `names` as categories."""
    statistics, spec = context.feature_statistics, context.spec
    accumulators_by_shard = context.rows.map_shards(partial(_accumulate_shard_levels, names))
    merged_accumulators = reduce(
        lambda merged, following: list(
            map(LevelAccumulator.merge_accumulator, merged, following, strict=True)
        ),
        accumulators_by_shard,
    )
    accumulators = dict(zip(names, merged_accumulators, strict=True))
    centres, max_levels = statistics.centres, None
    if not spec.model.encoding.is_ordinal:
        encoder = build_encoder(replace(statistics, texts=[]), "reference")
        centres = [
            centre
            for centre, term in zip(centres, encoder.dense_terms, strict=True)
            if term.columns[0] not in names
        ]
        level_counts = [len(accumulator.row_counts) for accumulator in merged_accumulators]
        max_levels = _compute_max_levels(level_counts, _get_max_terms(context) - len(encoder.terms))
        spec = spec.model_copy(update={"min_level_rows": 1})  # shrinkage makes pooling unnecessary
    categories = [
        build_category(Variable(column=name), accumulator, spec, False, True, max_levels)
        for name, accumulator in accumulators.items()
    ]
    inputs = [
        column.model_copy(
            update={
                "minimum": None,
                "maximum": None,
                "typical": find_mode(accumulators[column.name], "number"),
            }
        )
        if column.name in names
        else column
        for column in statistics.inputs
    ]
    return replace(
        statistics,
        inputs=inputs,
        numbers=[number for number in statistics.numbers if number.column not in names],
        categories=[*statistics.categories, *categories],
        centres=centres,
    )


def _accumulate_shard_levels(names: Sequence[str], rows: TrainingRows) -> list[LevelAccumulator]:
    """Return the row count and weight of each level of the columns `names` in one shard's `rows`."""
    return [accumulate_levels(rows.table[name], rows.weights) for name in names]


def _get_max_terms(context: TrainingContext) -> int:
    """Return the limit on the model's term count when integer code columns of `context` become categories."""
    family, encoding = context.spec.model.get_family(), context.target_encoding
    if family and family.is_least_squares:
        return MAX_TERMS
    return _MAX_GLM_PARAMETERS // (len(encoding.classes) if encoding.is_per_class else 1)


def _compute_max_levels(level_counts: Collection[int], max_total: int) -> int:
    """Return the largest cap on `level_counts` whose capped sum is at most `max_total`.

    No column is reduced to fewer than `_MIN_CODE_LEVELS` levels.
    """
    for remaining_column_count, level_count in zip(
        range(len(level_counts), 0, -1), sorted(level_counts), strict=True
    ):
        if level_count * remaining_column_count > max_total:
            return max(max_total // remaining_column_count, _MIN_CODE_LEVELS)
        max_total -= level_count
    return max(level_counts)
