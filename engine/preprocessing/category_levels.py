"""Construction of categorical variables: level order, pooling, reference level and missing values."""

from collections.abc import Sequence
from math import fsum

from engine.core.errors import EngineError
from engine.data.column_names import NameMatcher, format_names
from engine.data.levels import (
    MAX_UNPOOLED_LEVELS,
    MISSING_KEY,
    MISSING_LEVEL,
    POOLED_LEVEL,
    format_level,
    is_na_like,
    parse_level_number,
    sort_levels,
)
from engine.data.table import ColumnType
from engine.features.names import make_generated_level
from engine.features.variables import CategoricalVariable, Variable
from engine.preprocessing.column_accumulators import LevelAccumulator
from engine.spec.base import Label
from engine.spec.training import TrainingSpec


def build_category(
    variable: Variable,
    accumulator: LevelAccumulator,
    spec: TrainingSpec,
    is_boolean: bool,
    is_main_effect: bool,
    max_levels: int | None = None,
) -> CategoricalVariable:
    """Build the categorical variable for the level counts in `accumulator`.

    With more than `MAX_UNPOOLED_LEVELS` levels, those under `spec.min_level_rows` rows are pooled. So are the
    rarest levels beyond `max_levels`. `variable` names the column and any date part. `is_boolean` orders the
    levels as false, true, and `is_main_effect` is false if the variable is used only in interactions.
    """
    if not spec.distinct_names:
        accumulator = _merge_missing_level(accumulator)
    row_counts, weights = accumulator.row_counts, dict(accumulator.weights)
    user_levels = row_counts.keys() - ({MISSING_KEY} if spec.distinct_names else {MISSING_KEY, POOLED_LEVEL})
    pooled_level, missing_level = (
        make_generated_level(name, user_levels) for name in (POOLED_LEVEL, MISSING_LEVEL)
    )
    if MISSING_KEY in weights:
        weights[missing_level] = weights.pop(MISSING_KEY)
    words = (accumulator.words[0], accumulator.words[1]) if is_boolean else None
    # User-defined `(other)` and `(missing)` sort last, so that neither is the default reference level.
    last_names = (POOLED_LEVEL, MISSING_LEVEL)
    ordered_names = words or [*sort_levels(user_levels - {*last_names}), *last_names]
    names = [name for name in ordered_names if name in user_levels]
    imputed_level = _select_imputed_level(variable, accumulator, names, missing_level)
    if variable.part and imputed_level and imputed_level != missing_level:
        weights[imputed_level] += weights.pop(missing_level)
    requested_reference = spec.reference.get(variable.column)
    reference = (
        None
        if requested_reference is None
        else _match_reference_level(
            requested_reference, names + [missing_level] * (MISSING_KEY in row_counts), words, variable
        )
    )

    rare_levels = [
        name
        for name in names
        if row_counts[name] < spec.min_level_rows and name not in (reference, imputed_level)
    ]
    pooled_levels = rare_levels if len(names) > MAX_UNPOOLED_LEVELS and len(rare_levels) > 1 else []
    if max_levels and len(names) - len(pooled_levels) > max_levels:
        pooled_levels = sorted(names, key=row_counts.__getitem__, reverse=True)[max_levels - 1 :]
    if pooled_levels:
        weights[pooled_level] = weights.get(pooled_level, 0) + sum(
            weights.pop(name) for name in pooled_levels
        )
    levels = [name for name in (*names, pooled_level, missing_level) if name in weights]
    total_weight = fsum(weights.values())
    return CategoricalVariable(
        column=variable.column,
        part=variable.part,
        levels=levels,
        # Round weighted proportions, whose last digits depend on the sharding.
        shares=[float(f"{weights[name] / total_weight:.{12 if spec.weights else 17}g}") for name in levels],
        pooled=pooled_levels,
        generated_levels=(pooled_level, missing_level) if spec.distinct_names else None,
        missing=None if imputed_level is None else levels.index(imputed_level),
        words=words,
        reference=0 if reference is None else levels.index(reference),
        alone=is_main_effect,
    )


def find_mode(accumulator: LevelAccumulator, column_type: ColumnType) -> float | str | None:
    """Return the most frequent non-missing level as a `column_type` value, or None if there is none."""
    observed_levels = (level for level in accumulator.row_counts if level != MISSING_KEY)
    level = min(observed_levels, key=lambda level: (-accumulator.row_counts[level], level), default=None)
    if level is None or column_type == "category":
        return level
    return float(accumulator.words.index(level) if column_type == "boolean" else level)


def _merge_missing_level(accumulator: LevelAccumulator) -> LevelAccumulator:
    """Return `accumulator` with the rows of the value `(missing)` counted as missing values."""
    if MISSING_LEVEL not in accumulator.row_counts:
        return accumulator
    row_counts, weights = accumulator.row_counts.copy(), accumulator.weights.copy()
    row_counts[MISSING_KEY] += row_counts.pop(MISSING_LEVEL)
    weights[MISSING_KEY] += weights.pop(MISSING_LEVEL)
    return LevelAccumulator(row_counts, weights, accumulator.words)


def _select_imputed_level(
    variable: Variable, accumulator: LevelAccumulator, names: Sequence[str], missing_level: str
) -> str | None:
    """Return the level that missing values of `variable` map to, or None to treat them as unknown.

    If `accumulator` counts missing values, it is `missing_level` or, for a date part, the most frequent of
    the levels `names`. Otherwise it is the level such as "NA" or "null", if `names` has exactly one.
    """
    if MISSING_KEY not in accumulator.row_counts:
        na_like_levels = [name for name in names if is_na_like(name)]
        return na_like_levels[0] if len(na_like_levels) == 1 else None
    # Impute a date part with its mode: the date's trend already has the missing indicator.
    return max(names, key=accumulator.row_counts.__getitem__) if variable.part and names else missing_level


def _match_reference_level(
    requested_level: Label, names: Sequence[str], words: tuple[str, str] | None, variable: Variable
) -> str:
    """Return the entry of `names` that matches the `requested_level` reference, or raise `unknown_level`.

    A number also matches the only level with its value. For a boolean with the labels `words`, true, false,
    0 and 1 are accepted too.
    """
    name, matcher = format_level(requested_level), NameMatcher(dict.fromkeys(names))
    match = matcher.find_match(name)
    if match is None and words and name.lower() in ("false", "true", "0", "1"):
        match = matcher.find_match(words[name.lower() in ("true", "1")])
    if match is None and (number := parse_level_number(name)) is not None:
        matches = [level for level in names if parse_level_number(level) == number]
        match = matches[0] if len(matches) == 1 else None
    if match is None:
        raise EngineError(
            "unknown_level",
            f"`reference` names {name!r}, but the levels of {variable.column!r} are {format_names(names)}.",
        )
    return match
