"""Detection of sets of two or three columns from which the target can be computed exactly."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from app.datasets.profile.correlation import standardize_column
from engine.core.arrays import Floats
from engine.data.table import Table

MIN_ROWS_FOR_LEAK = 20
_MAX_COLUMNS = 12
_SAMPLE_ROWS = 5_000
# Tolerances are fractions of the target variance. Screening on a subsample eliminates most subsets.
_EXACT_TOLERANCE = 1e-6
_SCREENING_ROWS, _SCREENING_TOLERANCE = 100, 1e-2


def find_exact_combinations(table: Table, names: Sequence[str], y: Floats) -> Iterator[Sequence[str]]:
    """Yield the names of each minimal pair or triple of columns of `table` that determines `y` exactly.

    `y`, of shape (n,), must be a linear combination of the columns and, for a pair, their product. Only the
    first `_MAX_COLUMNS` of `names` are searched, on a subsample of the rows.
    """
    names, row_slice = names[:_MAX_COLUMNS], slice(None, None, max(table.row_count // _SAMPLE_ROWS, 1))
    if len(names) < 2:
        return
    columns, y = (
        np.array([standardize_column(table[name].take_rows(row_slice)) for name in names]),
        y[row_slice],
    )
    subsets = [subset for subset_size in (2, 3) for subset in combinations(range(len(names)), subset_size)]
    screening_slice = slice(None, None, len(y) // _SCREENING_ROWS + 1)
    residual_variances, _, _ = _fit_subset_regressions(
        columns[:, screening_slice], subsets, y[screening_slice]
    )
    matches: list[set[int]] = []
    for subset, is_candidate in zip(
        subsets, residual_variances <= _SCREENING_TOLERANCE * y.var(), strict=True
    ):
        if is_candidate and not any(match <= set(subset) for match in matches):
            (residual_variance,), (variance,), (row_count,) = _fit_subset_regressions(columns, [subset], y)
            if row_count >= MIN_ROWS_FOR_LEAK and residual_variance < _EXACT_TOLERANCE * variance:
                matches.append(set(subset))
                yield [names[index] for index in subset]


def _fit_subset_regressions(
    columns: Floats, subsets: Sequence[Sequence[int]], y: Floats
) -> tuple[Floats, Floats, Floats]:
    """Regress `y` on each subset of `columns` (shape (k, n)) by least squares over its complete rows.

    Return the residual variance, the variance of `y` and the row count, each with one entry per subset. For a
    pair, the third regressor is the product of the two columns. `subsets` has the indices of two or three of
    the k columns each.
    """
    variables = np.array(
        [[columns[a], columns[b], columns[c[0]] if c else columns[a] * columns[b], y] for a, b, *c in subsets]
    )
    is_complete = np.isfinite(variables).all(axis=1, keepdims=True)
    row_counts = np.maximum(is_complete.sum(axis=2, keepdims=True), 1)
    variables = np.where(is_complete, variables, 0)
    variables = (variables - variables.sum(axis=2, keepdims=True) / row_counts) * is_complete
    moments = variables @ variables.swapaxes(1, 2) / row_counts
    cross_covariances, variances = moments[:, :3, 3], moments[:, 3, 3]
    explained_variances = np.einsum(
        "si,sij,sj->s",
        cross_covariances,
        np.linalg.pinv(moments[:, :3, :3], 1e-12, hermitian=True),
        cross_covariances,
    )
    return variances - explained_variances, variances, row_counts.ravel()
