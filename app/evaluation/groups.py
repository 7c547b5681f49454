"""Metrics, and actual and expected means or rates, by a column's levels or bins, or by prediction decile."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np

from app.core.errors import ServiceError
from app.core.formatting import are_times_of_day, format_time_of_day
from app.evaluation.schemas import EvaluationGroup
from engine.core.arrays import Floats, Integers
from engine.data.levels import format_level, sort_levels
from engine.data.sampling import compute_quantile_edges
from engine.data.table import MISSING_CODE, Column
from engine.data.target import TargetEncoding
from engine.metrics.registry import (
    Accumulators,
    accumulate_metrics,
    compute_all_metrics,
    list_applicable_metrics,
)
from engine.metrics.scored_rows import ScoredRows

MAX_GROUPS = 1_000
# With more classes, a confusion matrix for each group would make the response too large.
_MAX_CLASSES_WITH_DETAILS = 20
# A numeric column with more distinct values than this is binned by decile.
_MAX_UNBINNED_VALUES = 50
_DECILE_PROBABILITIES = np.arange(1, 10) / 10


@dataclass(frozen=True)
class Bins:
    """Right-closed intervals that partition a numeric or datetime column."""

    edges: Floats  # inclusive upper bounds; the last bin is unbounded
    labels: list[str]

    @classmethod
    def from_predictions(cls, sample: Column, weights: Floats) -> Bins:
        """Return bins of equal total `weights`, labelled 1 to 10, for a `sample` of predictions.

        Tied predictions fall in one bin, so some bins are empty if there are few distinct predictions.
        """
        return cls(
            compute_quantile_edges(sample.values, weights, 10), [str(decile) for decile in range(1, 11)]
        )

    @classmethod
    def from_column(cls, sample: Column) -> Bins | None:
        """Return decile bins of the column `sample`, labelled by interval.

        Return None if `sample` has at most `_MAX_UNBINNED_VALUES` distinct values.
        """
        values = sample.values[~sample.is_missing()]
        if len(np.unique(values)) <= _MAX_UNBINNED_VALUES:
            return None
        edges = np.unique(np.quantile(values, _DECILE_PROBABILITIES, method="inverted_cdf"))
        edge_labels = ["-inf", *(_format_value(edge, sample) for edge in edges.tolist())]
        return cls(
            edges,
            [
                *(f"({lower_edge}, {upper_edge}]" for lower_edge, upper_edge in pairwise(edge_labels)),
                f"({edge_labels[-1]}, inf)",
            ],
        )


class GroupAccumulator:
    """Per-group metrics and sums of actual and predicted values. If `bins` is None, each value is a group."""

    def __init__(self, target_encoding: TargetEncoding, bins: Bins | None) -> None:
        """Create empty per-group sums for `target_encoding`. `bins` partitions a numeric group column."""
        self._target_encoding, self._bins = target_encoding, bins
        self._output_count = len(target_encoding.classes) if target_encoding.is_per_class else 1
        # Layout: row count, total weight, weighted exposure, weighted actual sums, weighted expected sums.
        self._sums: dict[str | None, Floats] = defaultdict(lambda: np.zeros(3 + 2 * self._output_count))
        self._metric_totals: dict[str | None, Accumulators] = defaultdict(Accumulators)
        self._has_exposure = False

    def add_batch(self, scored_rows: ScoredRows, group_column: Column) -> None:
        """Add `scored_rows` to the sums and metrics of their groups, which `group_column` determines.

        Raise 422 if there are then more than `MAX_GROUPS` groups.
        """
        group_names, group_codes = self._assign_groups(group_column)
        weights, self._has_exposure = scored_rows.row_weights, scored_rows.exposures is not None
        if self._target_encoding.is_per_class:
            outcome_columns = [
                *(scored_rows.actual_classes == class_index for class_index in range(self._output_count)),
                *scored_rows.predicted.T,
            ]
        else:
            outcome_columns = [scored_rows.target, scored_rows.predicted]
        summands = [
            None,
            weights,
            scored_rows.exposure_weights,
            *(weights * column for column in outcome_columns),
        ]
        sums = np.stack(
            [np.bincount(group_codes - MISSING_CODE, summand, 1 + len(group_names)) for summand in summands],
            axis=1,
        )
        for name, group_sums in zip([None, *group_names], sums, strict=True):
            if group_sums[0]:
                self._sums[name] += group_sums
        if len(self._sums) > MAX_GROUPS:
            detail = f"`by` produces over {MAX_GROUPS:,} groups. Choose a column with fewer levels."
            raise ServiceError(422, "too_many_groups", detail)
        metric_names = list_applicable_metrics(self._target_encoding)
        nonempty_indices = np.flatnonzero(sums[:, 0])
        group_ends = np.cumsum(sums[nonempty_indices, 0]).astype(np.intp)
        row_indices_by_group = np.split(np.argsort(group_codes, kind="stable"), group_ends[:-1])
        for index, row_indices in zip(nonempty_indices.tolist(), row_indices_by_group, strict=True):
            group_metrics = accumulate_metrics(scored_rows.take_rows(row_indices), metric_names)
            self._metric_totals[group_names[index - 1] if index else None] += group_metrics

    def build_groups(self) -> list[EvaluationGroup]:
        """Return the non-empty groups in bin or level order, with the missing-value group last."""
        ordered_names = self._bins.labels if self._bins else sort_levels(name for name in self._sums if name)
        return [
            self._build_group(name, self._sums[name]) for name in (*ordered_names, None) if name in self._sums
        ]

    def _assign_groups(self, group_column: Column) -> tuple[list[str], Integers]:
        """Return the group names of `group_column`, and each row's index into the names.

        A row with a missing value has the index `MISSING_CODE`.
        """
        if group_column.is_coded:
            return list(group_column.levels), group_column.values
        if self._bins:
            edges, names = self._bins.edges, self._bins.labels
        else:
            edges = np.unique(group_column.values[~group_column.is_missing()])
            names = [_format_value(value, group_column) for value in edges.tolist()]
        return names, np.where(
            group_column.is_missing(), MISSING_CODE, np.searchsorted(edges, group_column.values)
        )

    def _build_group(self, name: str | None, sums: Floats) -> EvaluationGroup:
        """Return the group `name` with its metrics and its mean actual and predicted values.

        `sums` contains the row count, total weight and weighted exposure, then the weighted actual and
        predicted sums of each output. The means are per unit of exposure if the model has one.
        """
        labels = [str(label) for label in self._target_encoding.classes]
        actual_mean, predicted_mean = (
            dict(zip(labels, means, strict=True)) if self._target_encoding.is_per_class else means[0]
            for means in (sums[3:] / sums[2]).reshape(2, -1).tolist()
        )
        metrics = compute_all_metrics(self._metric_totals[name], self._target_encoding)
        if len(labels) > _MAX_CLASSES_WITH_DETAILS:
            metrics = {metric: value for metric, value in metrics.items() if not isinstance(value, list)}
        return EvaluationGroup(
            group=name,
            rows=int(sums[0]),
            weight=sums[1],
            exposure=sums[2] if self._has_exposure else None,
            actual=actual_mean,
            expected=predicted_mean,
            metrics=metrics,
        )


def _format_value(value: float, column: Column) -> str:
    """Format `value` as a group label: ISO 8601 if `column` is a datetime, otherwise as a number."""
    if column.type != "datetime":
        return format_level(value)
    if are_times_of_day([np.nanmin(column.values), np.nanmax(column.values)]):
        return format_time_of_day(value)
    return (datetime.fromtimestamp(0, UTC) + timedelta(seconds=value)).isoformat().removesuffix("+00:00")
