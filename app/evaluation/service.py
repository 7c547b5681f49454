"""Computation of a model's metrics on a stored, labelled dataset, streamed in chunks."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

import numpy as np
from sqlalchemy.orm import Session

from app.core.database import generate_id
from app.core.errors import ServiceError
from app.core.resources import Resources
from app.datasets import service as datasets
from app.datasets.parser_pool import PARSER_POOL
from app.datasets.stored_dataset import StoredDataset
from app.evaluation.groups import Bins, GroupAccumulator
from app.evaluation.history import ID_PREFIX
from app.evaluation.labels import LabelReader, bind_target
from app.evaluation.schemas import Evaluation, EvaluationRequest
from app.models.loaded_model import LoadedModel
from app.models.service import load_record
from app.monitoring.observations import count_predicted_rows
from app.monitoring.schemas import Monitoring
from app.predictions.dataset_inputs import bind_inputs, require_inputs
from app.predictions.dataset_reader import DatasetReader, open_dataset_reader
from app.predictions.input_reader import get_input_reader
from app.predictions.row_issues import count_by_code, exclude_rows
from app.predictions.schemas import ScoringOptions
from app.predictions.scoring import compute_chunk_row_count, score_rows
from engine.core.arrays import Integers
from engine.data.table import Column, Schema, concatenate_columns
from engine.data.target import TargetEncoding
from engine.metrics.registry import (
    Accumulators,
    accumulate_metrics,
    compute_all_metrics,
    list_applicable_metrics,
)
from engine.metrics.scored_rows import ScoredRows
from engine.monitoring.drift import compute_drift
from engine.spec.training import TrainingSpec

DECILE = "decile"
# Bin edges are quantiles of a random sample of about this many rows, or of all rows if there are fewer.
_SAMPLE_ROW_COUNT = 200_000
_SKIP_INVALID_ROWS = ScoringOptions(on_error="null")
_SPECS: WeakKeyDictionary[LoadedModel, TrainingSpec | None] = WeakKeyDictionary()


@dataclass
class _ScoringPass:
    """One pass over the dataset. `skipped`, `warnings` and any `count_vector` accumulate during iteration."""

    reader: DatasetReader
    model: LoadedModel
    label_reader: LabelReader
    target_encoding: TargetEncoding  # the model's, with the requested threshold
    count_vector: Integers | None = None
    skipped: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)

    def __iter__(self) -> Iterator[tuple[ScoredRows, Column]]:
        """Yield each chunk's scored rows, and the column to group them by (default: the predicted rate).

        Skipped rows, warnings and the drift counts in `count_vector` are accumulated during iteration.
        """
        predictor, reader, label_reader = self.model.predictor, self.reader, self.label_reader
        target_encoding, family = self.target_encoding, predictor.estimator.family
        input_names = {model_input.name for model_input in predictor.inputs}
        for chunk in reader.iter_chunks(label_reader.raw_columns, compute_chunk_row_count(predictor)):
            frame, (bound_table, issues) = chunk.stored, reader.read_chunk(chunk)
            input_issues = [issue for issue in issues if issue.column in input_names]
            scoring_result = score_rows(predictor, bound_table, input_issues, _SKIP_INVALID_ROWS)
            table = label_reader.read_frame(
                frame, {binding.name: bound_table[binding.model_input.name] for binding in reader.bindings}
            )
            target, weights = (
                label_reader.encode_targets(table, target_encoding),
                label_reader.get_row_weights(table),
            )
            skip_masks = {
                "filtered": label_reader.find_filtered_rows(table),
                "no_target": table[label_reader.target].is_missing(),
                "unknown_class": np.isnan(target),
                "no_weight": ~(weights > 0),
                "bad_input": np.False_ if scoring_result.failed is None else scoring_result.failed,
            }
            is_skipped = np.zeros(frame.height, np.bool_)
            for reason, mask in skip_masks.items():
                self.skipped[reason] += int(np.count_nonzero(mask & ~is_skipped))
                is_skipped |= mask
            self.warnings += count_by_code(exclude_rows(scoring_result.warnings, is_skipped))
            if self.count_vector is not None:
                self.count_vector += count_predicted_rows(self.model, scoring_result.predictions, is_skipped)
            if len(scored_indices := np.flatnonzero(~is_skipped)):
                predicted_values = target_encoding.compute_predictions(
                    scoring_result.predictions.expected[scored_indices]
                )
                offsets = predictor.compute_offsets(bound_table)
                offsets = None if offsets is None else offsets[scored_indices]
                # Rank by rate: ranking by predicted total would attribute the exposure's lift to the model.
                rates = (
                    predicted_values
                    if offsets is None or label_reader.by
                    else predictor.rate_predictor.predict(bound_table).expected[scored_indices]
                )
                decile_keys = rates.max(axis=1) if target_encoding.is_per_class else rates
                group_column = (
                    table[label_reader.by].take_rows(scored_indices)
                    if label_reader.by
                    else Column("number", decile_keys)
                )
                yield (
                    ScoredRows(
                        target_encoding,
                        family,
                        target[scored_indices],
                        predicted_values,
                        weights[scored_indices],
                        offsets,
                    ),
                    group_column,
                )


def evaluate_dataset(
    resources: Resources, model: LoadedModel, request: EvaluationRequest, group_by: str | None
) -> Evaluation:
    """Compute the metrics and drift of `model` on the dataset rows that `request` selects.

    `group_by` is a column name, "decile" for deciles of the prediction, or None for no groups.
    """
    model.predictor.check_options(None, request.threshold)
    with resources.database.begin_read() as session:
        dataset_row, spec = datasets.resolve_dataset(session, request.dataset), _load_spec(session, model)
        require_inputs(model.predictor, dataset_row)
        dataset = dataset_row.to_stored_dataset()
    target_encoding = model.predictor.target_encoding
    if request.threshold is not None:
        target_encoding = target_encoding.model_copy(update={"threshold": request.threshold})
    derive_formulas, weights = (spec.derive, spec.weights) if spec else (model.predictor.encoder.derive, None)
    uses_spec_filter = "filter" not in request.model_fields_set
    filter_text = spec.filter if spec and uses_spec_filter else request.filter or None
    input_reader = get_input_reader(model)
    bindings = [*bind_inputs(model.predictor, input_reader, dataset), *bind_target(target_encoding, dataset)]
    bound_infos = {binding.name: binding.model_input.to_column_info() for binding in bindings}
    schema = Schema(dataset.schema.row_count, {**dataset.schema.columns, **bound_infos})
    label_reader = LabelReader.from_schema(
        schema,
        derive_formulas,
        target_encoding,
        weights,
        None if group_by == DECILE else group_by,
        filter_text,
    )
    run_task = resources.pools[PARSER_POOL].run_task
    with open_dataset_reader(resources.store, dataset, input_reader, bindings, run_task=run_task) as reader:
        return _compute_evaluation(reader, dataset, model, label_reader, target_encoding, group_by)


def _load_spec(session: Session, model: LoadedModel) -> TrainingSpec | None:
    """Return the resolved spec of `model`, or None if it was imported. The spec is freed with the model."""
    if model not in _SPECS:
        record = load_record(session, model.id)
        _SPECS[model] = record.spec if record else None
    return _SPECS[model]


def _compute_evaluation(
    reader: DatasetReader,
    dataset: StoredDataset,
    model: LoadedModel,
    label_reader: LabelReader,
    target_encoding: TargetEncoding,
    group_by: str | None,
) -> Evaluation:
    """Score the rows of `reader` with `model`, and return their drift and their overall and group metrics.

    `label_reader` reads the targets, weights and filter of `dataset`. `group_by` is a column name, "decile"
    or None. Raise 422 if no row can be scored.
    """
    count_vector = model.reference.create_count_vector()
    first_pass = _ScoringPass(reader, model, label_reader, target_encoding, count_vector)
    metric_totals, row_count, key_samples, weight_samples = Accumulators(), 0, [], []
    sample_fraction = _SAMPLE_ROW_COUNT / dataset.schema.row_count
    rng = np.random.default_rng(0)
    group_accumulator = GroupAccumulator(target_encoding, None)
    for scored_rows, group_column in first_pass:
        metric_totals += accumulate_metrics(scored_rows, list_applicable_metrics(target_encoding))
        if group_column.is_coded:
            group_accumulator.add_batch(scored_rows, group_column)
        elif group_by:
            chunk_row_count = len(group_column.values)
            sampled_indices = rng.permutation(chunk_row_count)[: math.ceil(sample_fraction * chunk_row_count)]
            key_samples.append(group_column.take_rows(sampled_indices))
            weight_samples.append(scored_rows.exposure_weights[sampled_indices])
        row_count += len(scored_rows.target)
    if not row_count:
        reasons = ", ".join(
            f"{reason}: {skipped_count:,}" for reason, skipped_count in (+first_pass.skipped).items()
        )
        hint = " To score every row, send `filter` as null." if first_pass.skipped["filtered"] else ""
        raise ServiceError(422, "no_rows", f"No row of the dataset can be scored ({reasons}).{hint}")

    if key_samples:  # numeric groups need a second pass, because their bin edges depend on the first
        group_keys = concatenate_columns(key_samples)
        bins = (
            Bins.from_column(group_keys)
            if label_reader.by
            else Bins.from_predictions(group_keys, np.concatenate(weight_samples))
        )
        group_accumulator = GroupAccumulator(target_encoding, bins)
        for scored_rows, group_column in _ScoringPass(reader, model, label_reader, target_encoding):
            group_accumulator.add_batch(scored_rows, group_column)
    return Evaluation(
        id=generate_id(ID_PREFIX),
        model_id=model.id,
        version=model.version,
        dataset_id=dataset.id,
        rows=row_count,
        skipped=+first_pass.skipped,
        filter=label_reader.row_filter.text if label_reader.row_filter else None,
        threshold=None if target_encoding.positive is None else target_encoding.threshold,
        weights=label_reader.weights,
        metrics=compute_all_metrics(metric_totals, target_encoding),
        warning_totals=first_pass.warnings,
        drift=Monitoring(**dict(compute_drift(model.reference, count_vector))),
        created_at=datetime.now(UTC),
        by=label_reader.by or group_by,
        groups=group_accumulator.build_groups(),
    )
