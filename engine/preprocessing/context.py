"""`TrainingContext`: the prepared data that all model kinds share before fitting."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.core.progress import ProgressCallback
from engine.data.booleans import BOOLEAN_VALUES
from engine.data.design_matrix import EncodedBlock, FoldIds, TrainingRows
from engine.data.levels import format_level
from engine.data.shards import MAX_DATA_MEMORY_FRACTION, DataSource, Shards, sum_shards
from engine.data.table import Column, Schema
from engine.data.target import TargetEncoding, encode_target
from engine.data.value_format import ValueFormat
from engine.features.encoder import Encoder
from engine.features.offsets import compute_column_offsets
from engine.glm.family import Family
from engine.metrics.registry import METRICS, Metric
from engine.preprocessing.column_binding import BoundSpec
from engine.preprocessing.duplicates import find_duplicates
from engine.preprocessing.encoder_fit import FeatureStatistics, fit_feature_statistics
from engine.preprocessing.folds import (
    FoldAssignment,
    FoldIdArray,
    Split,
    assign_folds,
    assign_folds_with_duplicates,
    find_level_index,
)
from engine.preprocessing.row_selection import FilteredRows, RowSummary, filter_shards, summarize_rows
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.defaults import is_classification_task, resolve_spec
from engine.spec.splits import Holdout, KFold
from engine.spec.threshold import DEFAULT_THRESHOLD
from engine.spec.training import TrainingSpec

# Per row: the encoded target, its transform, the fold id, and the temporaries of fold assignment.
_ROLE_BYTES_PER_ROW = 24


@dataclass(frozen=True)
class TrainingContext:
    """The resolved spec, training rows, folds, target encoding and feature statistics of a training run."""

    spec: TrainingSpec  # with defaults resolved
    schema: Schema  # including derived columns
    row_summary: RowSummary
    fold_assignment: FoldAssignment
    target_encoding: TargetEncoding
    rows: Shards[TrainingRows]
    target_rows: Shards[TrainingRows]  # the same rows; feature columns are omitted if streamed
    feature_statistics: FeatureStatistics
    on_progress: ProgressCallback
    # Fitted models that contexts with the same rows, weights and offsets share, under their trainers' keys.
    fit_cache: dict[Hashable, Any] | None = None
    estimated_family: Family | None = None  # the spec's, with its `auto` parameter or its smoothing set

    @property
    def family(self) -> Family:
        """The family whose loss the trainer minimises. The model kind must have one."""
        family = self.estimated_family or self.spec.model.get_family()
        assert family
        return family

    @property
    def splits(self) -> tuple[Split, ...]:
        """The train/test splits; empty without validation."""
        return self.fold_assignment.splits

    @property
    def final_fit_fold_ids(self) -> FoldIds:
        """The training folds of the model that is saved: all trainable folds, minus any excluded holdout."""
        return self.splits[0].train if self.spec.excludes_holdout else self.fold_assignment.trainable_fold_ids

    @property
    def training_sets(self) -> list[FoldIds]:
        """The distinct tuples of training fold ids: each split's, then `final_fit_fold_ids`."""
        return list(dict.fromkeys([*(split.train for split in self.splits), self.final_fit_fold_ids]))

    @property
    def metric_name(self) -> str:
        """The name of the spec's resolved metric."""
        assert self.spec.metric
        return self.spec.metric

    @property
    def metric(self) -> Metric:
        """The definition of the evaluation metric that the spec names."""
        return METRICS[self.metric_name]

    @property
    def is_smeared(self) -> bool:
        """Whether Duan's smearing correction converts a log-transformed target's predictions to a mean."""
        encoding = self.target_encoding
        return bool(encoding.transform and self.metric.is_optimized_by_mean and not encoding.quantile)

    def sum_fold_weights(self) -> Floats:
        """Return the total row weight of each fold, indexed by fold id."""
        return sum_shards(
            self.target_rows, partial(_sum_shard_fold_weights, len(self.fold_assignment.fold_ids))
        )

    def encode_shards(
        self, encoder: Encoder, variant_encoders: Sequence[Encoder] = ()
    ) -> Shards[EncodedBlock]:
        """Encode the training rows with `encoder` and each of `variant_encoders`, as one block per shard.

        The blocks are cached only if they fit in memory. `variant_encoders` are the encoders of alternative
        feature sets, and each adds a design matrix to every block.
        """
        bytes_per_row = sum(map(Encoder.estimate_bytes_per_row, [encoder, *variant_encoders]))
        added_bytes = self.row_summary.row_count * (_ROLE_BYTES_PER_ROW + bytes_per_row)
        blocks = self.rows.copy_with_added_bytes(added_bytes).derive_shards(
            partial(encode_rows, encoder, self.target_encoding, variant_encoders=variant_encoders)
        )
        # Tokenizing costs about 50 times a solver's pass, so text is cached even if its source is streamed.
        if encoder.texts and added_bytes <= MAX_DATA_MEMORY_FRACTION * blocks.memory_limit_bytes:
            return blocks.materialize_shards()
        return blocks


def prepare_training(
    source: DataSource, spec: TrainingSpec, on_progress: ProgressCallback
) -> TrainingContext:
    """Validate `spec`, select the training rows, assign folds, and fit the target and feature encodings.

    Return them as a `TrainingContext`. The rows are read from `source`, and `on_progress` receives the
    `encoding` stage.
    """
    on_progress({"stage": "encoding"})
    bound_spec = validate_spec(spec, source.schema)
    summary_shards, training_shards, target_shards = _create_filtered_shards(source, bound_spec)
    row_summary = summarize_rows(
        summary_shards, bound_spec.spec, bound_spec.schema.columns[bound_spec.spec.target]
    )
    spec = resolve_spec(bound_spec.spec, row_summary.target, row_summary.row_count)
    classes = row_summary.labels if is_classification_task(spec, row_summary.target) else None
    target_format = bound_spec.schema.columns[spec.target].value_format
    target_encoding = _build_target_encoding(spec, row_summary, classes, target_format)
    fold_assignment = assign_folds(
        spec.validation, row_summary.row_count, classes, row_summary.fold_keys, spec.seed
    )
    build_rows = partial(_build_training_rows, spec, target_encoding)
    fold_ids_by_shard = split_by_shard(fold_assignment.fold_id, row_summary.shard_sizes)
    rows = training_shards.derive_shards(build_rows, fold_ids_by_shard)
    output_count = len(target_encoding.classes) if target_encoding.is_per_class else 1
    feature_statistics = fit_feature_statistics(rows, bound_spec, output_count)
    # Duplicates are found last, because they may differ in the identifier columns that were just dropped.
    if spec.group_duplicates and isinstance(spec.validation, KFold | Holdout) and not spec.validation.group:
        duplicates = find_duplicates(
            lambda names: _select_filtered_columns(source, bound_spec, names) or training_shards,
            rows,
            row_summary.shard_sizes,
            list_compared_columns(spec, feature_statistics),
            spec.target,
        )
        if grouped_assignment := duplicates and assign_folds_with_duplicates(
            spec.validation, row_summary.row_count, classes, duplicates, spec.seed
        ):
            fold_assignment = grouped_assignment
            fold_ids_by_shard = split_by_shard(fold_assignment.fold_id, row_summary.shard_sizes)
            rows = training_shards.derive_shards(build_rows, fold_ids_by_shard)
    model = spec.model
    if target_encoding.positive is not None:
        model = model.model_copy(update={"positive_class": target_encoding.classes[target_encoding.positive]})
    spec = spec.model_copy(update={"features": list(feature_statistics.features), "model": model})
    target_rows = (
        rows
        if target_shards is training_shards
        else target_shards.derive_shards(build_rows, fold_ids_by_shard)
    )
    return TrainingContext(
        spec,
        bound_spec.schema,
        row_summary,
        fold_assignment,
        target_encoding,
        rows,
        target_rows,
        feature_statistics,
        on_progress,
    )


def _create_filtered_shards(source: DataSource, bound_spec: BoundSpec) -> list[Shards[FilteredRows]]:
    """Return three shard sets of the filtered rows: for the row summary, for fitting and for target sums.

    For a streamed `source`, each set reads only the columns that its use requires.
    """
    if not source.select_columns:
        return [filter_shards(source.shards, bound_spec)] * 3
    interaction_columns = (name for pair in bound_spec.spec.interactions for name in pair)
    projections = (
        bound_spec.select_columns(bound_spec.derived_columns.formulas, include_fold_column=True),
        bound_spec.select_columns(
            [*bound_spec.features, *interaction_columns, *bound_spec.spec.duplicate_columns]
        ),
        bound_spec.select_columns([]),
    )
    return [
        filter_shards(source.select_columns(projection.raw_columns), projection) for projection in projections
    ]


def _select_filtered_columns(
    source: DataSource, bound_spec: BoundSpec, names: Sequence[str]
) -> Shards[FilteredRows] | None:
    """Return the filtered rows of `source` with the columns `names`; None if `source` is not streamed.

    The filter's columns and the target, weights, offset, exposure and cluster columns are also read.
    """
    if not source.select_columns:
        return None
    projection = bound_spec.select_columns(names)
    return filter_shards(source.select_columns(projection.raw_columns), projection)


def list_compared_columns(spec: TrainingSpec, feature_statistics: FeatureStatistics) -> list[str]:
    """Return the columns, besides the target, that are compared to detect duplicate rows.

    They are `spec.duplicate_columns`, or else the inputs of `feature_statistics`. Inputs with a non-integer
    minimum or maximum are first, because they are the most likely to be distinct in every row.
    """
    inputs = sorted(
        feature_statistics.inputs,
        key=lambda column: all(float(bound or 0).is_integer() for bound in (column.minimum, column.maximum)),
    )
    return spec.duplicate_columns or [column.name for column in inputs]


def encode_rows(
    encoder: Encoder,
    target_encoding: TargetEncoding,
    rows: TrainingRows,
    variant_encoders: Sequence[Encoder] = (),
) -> EncodedBlock:
    """Encode one shard's `rows`: the features as a design matrix, and the target on the fitted scale.

    Each of `variant_encoders`, the encoders of alternative feature sets, adds another design matrix.
    """
    return EncodedBlock(
        encoder.encode_table(rows.table),
        target_encoding.to_fitted_scale(rows.target),
        rows.weights,
        rows.offset,
        rows.fold_id,
        [variant_encoder.encode_table(rows.table) for variant_encoder in variant_encoders],
    )


def split_by_shard(values: Integers, shard_sizes: Sequence[int]) -> list[Integers]:
    """Split the per-row `values` into one view per shard, with the row counts `shard_sizes`."""
    return np.split(values, np.cumsum(shard_sizes)[:-1])


def _sum_shard_fold_weights(fold_count: int, rows: TrainingRows) -> Floats:
    """Return the total row weight of each fold in one shard, with shape (`fold_count`,)."""
    return np.bincount(rows.fold_id, rows.weights, fold_count).astype(np.float64)


def _build_target_encoding(
    spec: TrainingSpec, row_summary: RowSummary, classes: Column | None, value_format: ValueFormat
) -> TargetEncoding:
    """Build the target encoding: for regression if `classes` is None, else binary or multiclass."""
    if classes is None:
        (lower_bound, upper_bound), family = spec.clip or (None, None), spec.model.get_family()
        return TargetEncoding(
            target=spec.target,
            spelling=value_format,
            centre=row_summary.target_mean,
            metric_baseline=spec.metric_baseline,
            quantile=family.quantile if family else None,
            transform=spec.target_transform,
            low=lower_bound,
            high=upper_bound,
        )
    names = list(classes.levels)
    labels: list[int | float | str] = [*names]
    if row_summary.target.type == "number":
        labels = [int(number) if number.is_integer() else number for number in map(float, names)]
    target_encoding = TargetEncoding(target=spec.target, classes=labels, metric_baseline=spec.metric_baseline)
    if spec.model.threshold is None:
        return target_encoding
    positive_index = _choose_positive_index(spec, names)
    positive_fraction = float(np.mean(classes.values == positive_index))
    threshold = DEFAULT_THRESHOLD if spec.model.threshold_rule else spec.model.threshold
    return target_encoding.model_copy(
        update={"positive": positive_index, "threshold": threshold, "centre": positive_fraction}
    )


def _choose_positive_index(spec: TrainingSpec, class_names: list[str]) -> int:
    """Return the index of the positive class in the two sorted `class_names`.

    The precedence is `positive_class`, `default_positive_class`, a word for true such as "yes", then index 1.
    """
    if spec.model.positive_class is not None:
        return find_level_index(spec.model.positive_class, class_names, "`positive_class`")
    if spec.default_positive_class is not None and format_level(spec.default_positive_class) in class_names:
        return class_names.index(format_level(spec.default_positive_class))
    # Sorting puts the word for true first in ja/nein and Yes/no.
    return 0 if [BOOLEAN_VALUES.get(name.lower()) for name in class_names] == [1, 0] else 1


def _build_training_rows(
    spec: TrainingSpec, target_encoding: TargetEncoding, filtered_rows: FilteredRows, fold_id: FoldIdArray
) -> TrainingRows:
    """Attach the encoded target, weights, total offset and `fold_id` to one shard's `filtered_rows`."""
    table = filtered_rows.table
    weights = table[spec.weights].to_floats() if spec.weights else None
    offsets = compute_column_offsets(spec.offset, spec.exposure, lambda name: table[name].to_floats())
    offset = np.sum([*offsets.values()], axis=0) if offsets else None
    return TrainingRows(table, encode_target(table[spec.target], target_encoding), weights, offset, fold_id)
