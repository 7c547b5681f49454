"""Association of each column with the target, and detection of target leaks.

All type pairs use one score so that they can be ranked together: the adjusted R² of the target on the
column's groups. A category is grouped by level, and a number by quantile bin, which captures nonlinear
effects. The variance of a categorical target is that of its one-hot encoding (the Gini impurity).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.core.formatting import format_percent
from app.datasets.profile.correlation import compute_pearson_r, is_numeric, standardize_column
from app.datasets.profile.schemas import Association, Flag
from app.datasets.profile.target_leaks import MIN_ROWS_FOR_LEAK, find_exact_combinations
from app.ingest.schemas import Note
from engine.core.arrays import Floats
from engine.data.table import Column, Table

_MAX_BINS = 50
_MIN_ROWS_PER_GROUP = 5
_MIN_LEAK_SCORE = 0.97


def rank_associations(
    table: Table,
    target: str,
    identifier_names: set[str],
    map_function: Callable[..., Iterator[Any]] = map,
) -> tuple[list[Association], list[Note]]:
    """Return the columns of `table` ranked by association with `target`, and notes on suspected leaks.

    Rows with a missing target are ignored. The columns in `identifier_names` are flagged as `identifier`.
    `map_function` is `map` or an executor's `map`, and is applied over the columns.
    """
    if (is_unlabelled := table[target].is_missing()).any():
        table = table.take_rows(np.flatnonzero(~is_unlabelled))
    target_column = table[target]
    y = standardize_column(target_column)
    columns = {name: column for name, column in table.columns.items() if name != target}
    scores, correlations = {}, {}
    for name, measurement in zip(
        columns, map_function(partial(_measure_association, target_column, y), columns.values()), strict=True
    ):
        scores[name], correlations[name] = measurement
    ranked_names = sorted(scores, key=lambda name: -scores[name])

    notes = []
    if table.row_count >= MIN_ROWS_FOR_LEAK:
        single_column_leaks = [name for name in ranked_names if scores[name] >= _MIN_LEAK_SCORE]
        notes += [
            _build_leak_note([name], f"{name!r} alone explains {format_percent(scores[name])} of {target!r}")
            for name in single_column_leaks[:20]
        ]
        candidates = [
            name for name in ranked_names if name not in single_column_leaks and table[name].type == "number"
        ]
        for names in find_exact_combinations(table, candidates, y) if target_column.type == "number" else ():
            notes.append(
                _build_leak_note(names, f"{target!r} can be computed from {' and '.join(map(repr, names))}")
            )
    else:
        single_column_leaks = []
    leak_names = {*single_column_leaks, *(name for note in notes for name in note.columns)}

    def get_flags(name: str) -> list[Flag]:
        """Return the flags of the column `name`: `leak` for suspected target leakage, and `identifier`."""
        columns_by_flag: dict[Flag, set[str]] = {"leak": leak_names, "identifier": identifier_names}
        return [flag for flag, names in columns_by_flag.items() if name in names]

    return [
        Association(column=name, score=scores[name], correlation=correlations[name], flags=get_flags(name))
        for name in ranked_names
    ], notes


def _measure_association(target_column: Column, y: Floats, column: Column) -> tuple[float, float | None]:
    """Return the adjusted R² of `target_column` on `column`, and Pearson's r (None if undefined).

    The R² is the larger of a fit by group means and, for numeric columns, a linear fit. `y` is the
    standardised `target_column`, of shape (row_count,).
    """
    score = _compute_adjusted_r_squared(_assign_groups(column), target_column, y) if len(y) > 2 else 0.0
    if not (is_numeric(column) and is_numeric(target_column) and len(y)):
        return score, None
    is_present = ~column.is_missing()
    row_count = int(np.count_nonzero(is_present))
    r = compute_pearson_r(column.values.compress(is_present), y.compress(is_present))
    if r is None:
        return score, None
    # Binning underestimates a linear relationship, so also compute the linear adjusted R².
    linear_score = (
        (1 - (1 - r * r) * (row_count - 1) / (row_count - 2)) * row_count / len(y) if row_count > 2 else 0.0
    )
    return max(score, linear_score), r


def _build_leak_note(column_names: Sequence[str], description: str) -> Note:
    """Build the target leakage note for `column_names`, with a message that begins with `description`."""
    message = f"{description}. Add columns that are unavailable at prediction time to `exclude`."
    return Note(code="leak", message=message, columns=list(column_names))


def _assign_groups(column: Column) -> NDArray[np.intp]:
    """Return a group id for each row of `column`: its level or quantile bin, or one id for missing values.

    Rare levels are pooled into one group; otherwise an identifier would fit the target exactly.
    """
    if column.is_coded:
        codes = column.values.astype(np.intp) + 1
        min_rows = _MIN_ROWS_PER_GROUP if len(codes) > 100 else 2
        return np.where(np.bincount(codes)[codes] >= min_rows, codes + 1, 0)
    is_missing = column.is_missing()
    sorted_values = np.sort(column.values)[: np.count_nonzero(~is_missing)]  # NaN sorts last
    bin_count = int(np.clip(len(sorted_values) // (2 * _MIN_ROWS_PER_GROUP), 2, _MAX_BINS))
    has_many_distinct = np.count_nonzero(sorted_values[1:] != sorted_values[:-1]) >= bin_count
    edges = np.unique(
        sorted_values[np.arange(1, bin_count) * len(sorted_values) // bin_count]
        if has_many_distinct
        else sorted_values
    )
    # With at most `_MAX_BINS` edges, a comparison per edge is faster than a binary search.
    bin_ids = (column.values > edges[:, np.newaxis]).view(np.uint8).sum(axis=0, dtype=np.uint8)
    return (bin_ids + ~is_missing).astype(np.intp)


def _compute_adjusted_r_squared(group_ids: NDArray[np.intp], target_column: Column, y: Floats) -> float:
    """Return the adjusted R² of predicting `target_column` by its group means, clipped to [0, 1].

    That is 1 - (SS_within / SS_total) (n - 1) / (n - k), for n rows in k groups. `group_ids` and `y`, the
    standardised target, have shape (n,). A categorical target uses the sums of squares of its one-hot
    encoding.
    """
    row_count, group_sizes = len(group_ids), np.bincount(group_ids)
    if target_column.is_coded:
        class_count = len(target_column.levels)
        group_class_codes, group_class_counts = np.unique(
            group_ids * class_count + target_column.values, return_counts=True
        )
        within_sum_of_squares = row_count - float(
            (group_class_counts**2 / group_sizes[group_class_codes // class_count]).sum()
        )
        total_sum_of_squares = row_count - float((np.bincount(target_column.values) ** 2).sum()) / row_count
    else:
        residuals = (np.bincount(group_ids, y) / np.maximum(group_sizes, 1)).take(group_ids)
        residuals -= y
        within_sum_of_squares = float(np.square(residuals, out=residuals).sum())
        total_sum_of_squares = float(np.square(y - y.mean()).sum())
    group_count = int(np.count_nonzero(group_sizes))
    if total_sum_of_squares <= 0 or group_count >= row_count:
        return 0.0
    return min(
        max(
            1 - within_sum_of_squares / total_sum_of_squares * (row_count - 1) / (row_count - group_count),
            0.0,
        ),
        1.0,
    )
