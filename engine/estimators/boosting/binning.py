"""Conversion of numbers and categories to features of at most 255 ordered bins."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.core.parallel import map_in_threads
from engine.estimators.boosting.ensemble import LevelEncoding
from engine.estimators.boosting.kernels import CUT_TABLE_LENGTH, Bytes, assign_bins
from engine.features.variables import CategoricalVariable, NumericVariable

MIN_BINS, MAX_BINS = 32, 254
MAX_ENCODED_OUTPUTS = 4
# Numbers are above this threshold, so its split separates only the missing values.
PRESENCE_THRESHOLD = -1e308
_MAX_SAMPLED_VALUES = 50_000
# A level's effect is shrunk toward 0 as if it had this many more rows without an effect.
_PRIOR_ROWS = 10
# With more levels, a training row is encoded without its target, which the trees would otherwise fit.
_MAX_IN_SAMPLE_LEVELS = 32
_ENCODING_FOLDS = 8


@dataclass(frozen=True, eq=False)
class BinnedFeature:
    """A feature's bin for each row: the number of `cuts` below its value."""

    feature: int  # as in `Ensemble.split_features`
    cuts: Floats
    missing_bin: int
    bins: Bytes


def choose_bin_count(row_count: int) -> int:
    """Return the maximum number of bins of a feature. It grows with √`row_count`, to limit noise."""
    return min(max(2 * math.isqrt(row_count), MIN_BINS), MAX_BINS)


def bin_numbers(variables: Sequence[NumericVariable], columns: Sequence[Floats]) -> list[BinnedFeature]:
    """Bin the `columns` of the numeric `variables`, without using the target.

    A column with missing values yields two features, which order them first and last. Otherwise a missing
    value at prediction gets the bin of the training mean.
    """

    def bin_column(index: int) -> list[BinnedFeature]:
        """Return the binned feature of `columns[index]`, or two features if the column has missing values."""
        variable, column = variables[index], columns[index]
        bin_edges = _compute_bin_edges(column)
        if not variable.missing_share:
            return [_bin_values(index, column, bin_edges, int(bin_edges.searchsorted(variable.fill)))]
        return [
            _bin_values(
                index, column, np.append(PRESENCE_THRESHOLD, bin_edges[bin_edges > PRESENCE_THRESHOLD]), 0
            ),
            _bin_values(index, column, bin_edges, len(bin_edges)),
        ]

    return [feature for features in map_in_threads(bin_column, range(len(columns))) for feature in features]


def encode_categories(
    variables: Sequence[CategoricalVariable],
    level_indices: Sequence[Integers],
    gradients: Floats,
    curvatures: Floats,
    first_feature_index: int,
    rng: np.random.Generator,
) -> Iterator[tuple[LevelEncoding, BinnedFeature]]:
    """Yield target encodings of the categorical `variables` as numeric features, each with its bins.

    A level's value is its regularised Newton step, or that step's rank, for each of up to
    `MAX_ENCODED_OUTPUTS` outputs. A date part also gets its calendar order. `gradients` and `curvatures` have
    shape (outputs, training rows), and each array of `level_indices` begins with the training rows. Features
    are numbered from `first_feature_index`. `rng` assigns the folds for out-of-fold encoding.
    """
    training_row_count, feature_index = gradients.shape[1], first_feature_index
    output_indices = np.argsort(-curvatures.sum(axis=1), kind="stable")[:MAX_ENCODED_OUTPUTS]
    fold_ids = rng.integers(_ENCODING_FOLDS, size=training_row_count)
    for category_index, (variable, indices) in enumerate(zip(variables, level_indices, strict=True)):
        level_count, training_indices = len(variable.levels), indices[:training_row_count]
        tables: list[tuple[Floats, Floats | None]] = []
        for output_index in output_indices[: 1 if level_count <= 2 else None]:
            prior_curvature = _PRIOR_ROWS * curvatures[output_index].mean() or 1.0
            gradient_sums, curvature_sums = (
                np.bincount(
                    fold_ids * (level_count + 1) + training_indices,
                    weights,
                    _ENCODING_FOLDS * (level_count + 1),
                ).reshape(_ENCODING_FOLDS, -1)
                for weights in (gradients[output_index], curvatures[output_index])
            )
            gradient_totals, curvature_totals = (
                gradient_sums.sum(axis=0),
                curvature_sums.sum(axis=0) + prior_curvature,
            )
            steps = -gradient_totals / curvature_totals
            if level_count > _MAX_IN_SAMPLE_LEVELS:
                fold_steps = (gradient_sums - gradient_totals) / (curvature_totals - curvature_sums)
                tables.append((steps, fold_steps[fold_ids, training_indices]))
            else:  # ranks separate levels with equal steps, which may still differ in an interaction
                tables.append((steps.argsort(kind="stable").argsort().astype(np.float64), None))
        if variable.part and level_count > 2:
            tables.append((np.append(np.arange(level_count), level_count // 2).astype(np.float64), None))
        for table, training_values in tables:
            values = table.take(indices)
            if training_values is not None:
                values[:training_row_count] = training_values
            cuts = _compute_bin_edges(values[:training_row_count], _MAX_IN_SAMPLE_LEVELS + 1)
            yield LevelEncoding(category_index, table), _bin_values(feature_index, values, cuts, 0)
            feature_index += 1


def _compute_bin_edges(values: Floats, bin_count: int | None = None) -> Floats:
    """Return midpoints that divide `values` into at most `bin_count` bins of about equal row counts.

    A frequent value occupies only one bin. The default `bin_count` is that of `choose_bin_count`.
    """
    bin_count = bin_count or choose_bin_count(len(values))
    if len(values) > _MAX_SAMPLED_VALUES:
        sample = values[np.random.default_rng(0).integers(len(values), size=_MAX_SAMPLED_VALUES)]
        values = np.append(sample, [np.fmin.reduce(values), np.fmax.reduce(values)])
    distinct_values, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    lower_indices = np.arange(len(distinct_values) - 1)
    if len(distinct_values) > bin_count:
        weights = counts.astype(np.float64)
        for _ in range(8):
            weights = np.minimum(weights, weights.sum() / bin_count)
        cumulative_weights = weights.cumsum()
        lower_indices = np.unique(
            cumulative_weights[:-2].searchsorted(np.arange(1, bin_count) * cumulative_weights[-1] / bin_count)
        )
    midpoints = distinct_values[lower_indices] / 2 + distinct_values[lower_indices + 1] / 2
    # The midpoint of two adjacent floats may round up to the larger one.
    return np.where(midpoints < distinct_values[lower_indices + 1], midpoints, distinct_values[lower_indices])


def _bin_values(feature_index: int, values: Floats, bin_edges: Floats, missing_bin: int) -> BinnedFeature:
    """Return the `BinnedFeature` numbered `feature_index`, with `values` binned at ascending `bin_edges`.

    NaN is assigned to `missing_bin`.
    """
    table, bins = np.full(CUT_TABLE_LENGTH, np.inf), np.empty(len(values), np.uint8)
    table[: len(bin_edges)] = bin_edges
    assign_bins(values, table, missing_bin, bins)
    return BinnedFeature(feature_index, bin_edges, missing_bin, bins)
