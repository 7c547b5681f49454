"""Pearson correlation over pairwise-complete rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.datasets.profile.schemas import Correlation
from app.ingest.schemas import Note
from engine.core.arrays import Floats
from engine.data.table import Column, Table

_MAX_COLUMNS = 200
_MEDIAN_SAMPLE_SIZE = 500


def standardize_column(column: Column) -> Floats:
    """Return `column` centred on an approximate median and scaled to [-1, 1], with NaN for missing.

    This prevents overflow and catastrophic cancellation in sums of squares.
    """
    is_missing = column.is_missing()
    values: Floats = np.where(is_missing, np.nan, column.values) if column.is_coded else column.values
    present_indices = np.flatnonzero(~is_missing)
    if not len(present_indices):
        return values
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    scale = max(-minimum, maximum) or 1.0
    values = values / scale
    sorted_sample = np.sort(values[present_indices[:: len(present_indices) // _MEDIAN_SAMPLE_SIZE + 1]])
    median = sorted_sample[len(sorted_sample) // 2]
    values -= median
    values /= max(median - minimum / scale, maximum / scale - median) or 1.0
    return values


def is_numeric(column: Column) -> bool:
    """Return whether `column` is a number or a boolean."""
    return column.type in ("number", "boolean")


def compute_pearson_r(x: NDArray[Any], y: Floats) -> float | None:
    """Return the Pearson correlation of `x` and `y`, of shape (n,) without NaN, or None if it is undefined.

    `y` must be within [-1, 1], and `x` may have any magnitude.
    """
    if len(x) < 2:
        return None
    x = x / (max(-x.min(), x.max()) or 1.0)
    # Subtracting the first value makes a constant exactly zero, which subtracting its rounded mean would not.
    x, y = x - x[0], y - y[0]
    x -= x.mean()
    y -= y.mean()
    norm_product = math.sqrt(x @ x) * math.sqrt(y @ y)
    return min(max(float(x @ y) / norm_product, -1.0), 1.0) if norm_product else None


def compute_pearson_matrix(columns: Sequence[Floats]) -> Floats:
    """Return the (k, k) Pearson correlation matrix of k `columns`, with NaN where it is undefined.

    `columns` are results of `standardize_column`. Each pair uses the rows in which neither value is NaN.
    """
    values = np.array(columns)
    is_missing = np.isnan(values)
    presence_indicators, values[is_missing] = (~is_missing).astype(np.float64), 0
    with np.errstate(all="ignore"):
        pair_counts, sums = presence_indicators @ presence_indicators.T, values @ presence_indicators.T
        cross_products = values @ values.T
        sums_of_squares = np.square(values, out=values) @ presence_indicators.T
        centred_sums_of_squares = sums_of_squares - sums**2 / pair_counts
        centred_sums_of_squares[centred_sums_of_squares <= 1e-12 * sums_of_squares] = np.nan
        r: Floats = np.clip(
            (cross_products - sums * sums.T / pair_counts)
            / np.sqrt(centred_sums_of_squares * centred_sums_of_squares.T),
            -1,
            1,
        )
    return r


def compute_correlation(table: Table, preferred_names: Sequence[str]) -> tuple[Correlation, list[Note]]:
    """Return the correlations of the numeric columns in table order, and a note if some are omitted.

    At most `_MAX_COLUMNS` are included: those in `preferred_names` first, then the leftmost.
    """
    numeric_names = [
        name for name in dict.fromkeys([*preferred_names, *table.columns]) if is_numeric(table[name])
    ]
    selected_names = set(numeric_names[:_MAX_COLUMNS])
    names = [name for name in table.columns if name in selected_names]
    notes = []
    if len(names) < len(numeric_names):
        selection_text = "most associated with the target" if preferred_names else "first"
        message = (
            f"Of {len(numeric_names):,} numeric columns, "
            f"the correlations are of the {len(names)} {selection_text}."
        )
        notes.append(Note(code="correlation_limited", message=message))
    matrix = (
        compute_pearson_matrix([standardize_column(table[name]) for name in names]).tolist() if names else []
    )
    nullable_matrix = [[None if math.isnan(r) else r for r in row] for row in matrix]
    return Correlation(columns=names, values=nullable_matrix), notes
