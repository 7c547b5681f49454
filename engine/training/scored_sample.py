"""A sample of scored rows, held out where possible, for charts and for calibrating prediction intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.data.design_matrix import DesignMatrix, EncodedBlock, TrainingRows
from engine.data.sampling import gather_rows, sample_indices, select_rows
from engine.data.table import Column, Table
from engine.estimators.fit_result import FitResult
from engine.glm.family import Family
from engine.metrics.registry import to_json_list
from engine.metrics.scored_rows import ScoredRows
from engine.preprocessing.context import TrainingContext
from engine.spec.results import ScoredRowsDocument
from engine.training.evaluation import NOT_HELD_OUT, map_folds_to_splits

SAMPLE_ROWS = 2_000
MAX_CHARTED_INPUTS = 4


@dataclass(frozen=True)
class ScoredSample:
    """Sampled training rows, raw (`table`) and encoded (`block`), with their predictions."""

    table: Table
    block: EncodedBlock
    is_held_out: bool
    expected: Floats  # on the fitted scale
    model_indices: Integers  # for each row, the index in `FitResult.models` of the fit that predicted it


def draw_scored_sample(
    context: TrainingContext, fit_result: FitResult, max_rows: int = SAMPLE_ROWS
) -> ScoredSample:
    """Sample up to `max_rows` held-out rows of `context`, with their out-of-fold predictions.

    Without validation, all rows are eligible, and the only model of `fit_result` predicts them.
    """
    indices = _sample_row_indices(context, max_rows)
    return _score_sample(
        context, fit_result, gather_rows(context.rows, context.row_summary.shard_sizes, indices)
    )


def draw_stored_samples(context: TrainingContext, fit_result: FitResult) -> tuple[ScoredSample, Table]:
    """Return a held-out sample with the predictions of `fit_result`, and a uniform sample of all rows.

    Each has at most `SAMPLE_ROWS` rows of `context`, and both are read in one pass.
    """
    scored_indices = _sample_row_indices(context, SAMPLE_ROWS)
    uniform_indices = sample_indices(context.row_summary.row_count, SAMPLE_ROWS, context.spec.seed)
    all_indices = np.union1d(scored_indices, uniform_indices)
    rows = gather_rows(context.rows, context.row_summary.shard_sizes, all_indices)
    scored_rows, uniform_rows = (
        select_rows(None, rows, all_indices.searchsorted(indices))
        for indices in (scored_indices, uniform_indices)
    )
    return _score_sample(context, fit_result, scored_rows), uniform_rows.table


def _score_sample(context: TrainingContext, fit_result: FitResult, rows: TrainingRows) -> ScoredSample:
    """Return `rows` with their out-of-fold predictions from the models of `fit_result`."""
    block = fit_result.encode_rows(context.target_encoding, rows)
    # A row that is in no test fold uses the final fit, which has index 0.
    model_indices = 1 + map_folds_to_splits(context)[rows.fold_id]
    expected_values = fit_result.models.predict_expected_values(block)[
        model_indices, np.arange(len(model_indices))
    ]
    return ScoredSample(rows.table, block, bool(context.splits), expected_values, model_indices)


def resample_by_weight(block: EncodedBlock) -> DesignMatrix:
    """Return the design of `block`, resampled to `SAMPLE_ROWS` rows in proportion to its weights, if any."""
    if block.weights is None:
        return block.design
    cumulative_weights = np.cumsum(block.weights)
    # One random position in each equal stratum. Evenly spaced positions would alias with periodic weights.
    jitter = np.random.default_rng(0).random(SAMPLE_ROWS)
    positions = (np.arange(SAMPLE_ROWS) + jitter) / SAMPLE_ROWS * cumulative_weights[-1]
    return block.design.take_rows(np.searchsorted(cumulative_weights, positions))


def build_scored_rows(
    context: TrainingContext,
    family: Family | None,
    sample: ScoredSample,
    smearing: Floats,
    features: Sequence[str],
) -> ScoredRowsDocument:
    """Convert `sample` to its stored form, with the raw values of the first `MAX_CHARTED_INPUTS` features.

    `smearing` is each model's log smearing, shape (models, 1). `features` must be in descending order of
    importance.
    """
    target_encoding = context.target_encoding
    predicted_values = np.nan_to_num(
        target_encoding.compute_predictions(sample.expected, smearing[sample.model_indices, 0])
    )
    inputs = {name: _serialize_column(sample.table[name]) for name in features[:MAX_CHARTED_INPUTS]}
    block = sample.block
    weights = _convert_to_list(block.weights)
    if not target_encoding.classes:
        target_values = sample.table[target_encoding.target].values
        scored_rows = ScoredRows(
            target_encoding, family, target_values, predicted_values, block.weights, block.offset
        )
        is_additive = scored_rows.exposures is None and scored_rows.link_name == "identity"
        return ScoredRowsDocument(
            held_out=sample.is_held_out,
            actual=target_values.tolist(),
            predicted=predicted_values.tolist(),
            weights=weights,
            exposures=_convert_to_list(scored_rows.exposures),
            offsets=_convert_to_list(block.offset if is_additive else None),
            inputs=inputs,
        )
    ranked_probabilities = ScoredRows(
        target_encoding, family, block.target, predicted_values, offset=block.offset
    ).ranked_probabilities
    return ScoredRowsDocument(
        held_out=sample.is_held_out,
        actual=target_encoding.to_class_indices(sample.block.target).tolist(),
        predicted=target_encoding.predict_classes(predicted_values).tolist(),
        probabilities=target_encoding.compute_probabilities(predicted_values).round(6).tolist(),
        ranked_probabilities=[]
        if ranked_probabilities is predicted_values
        else ranked_probabilities.tolist(),
        weights=weights,
        inputs=inputs,
    )


def _convert_to_list(values: Floats | None) -> list[float]:
    """Return `values` as a list, which is empty for None."""
    return [] if values is None else list(values.tolist())


def _serialize_column(column: Column) -> list[float | str | None]:
    """Return the values of `column` as JSON-compatible numbers or level names, with None for missing."""
    if not column.is_coded:
        return to_json_list(column.values)
    labels: list[float | str | None] = np.array([*column.levels, None], dtype=object)[column.values].tolist()
    return labels


def _sample_row_indices(context: TrainingContext, max_rows: int) -> Integers:
    """Sample up to `max_rows` indices of held-out rows, or of all rows if there is no validation."""
    split_by_fold = map_folds_to_splits(context)
    training_only_fold_ids = (
        np.flatnonzero(split_by_fold == NOT_HELD_OUT) if context.splits else split_by_fold[:0]
    )
    eligible_indices = (
        np.flatnonzero(~np.isin(context.fold_assignment.fold_id, training_only_fold_ids))
        if len(training_only_fold_ids)
        else None
    )
    eligible_count = context.row_summary.row_count if eligible_indices is None else len(eligible_indices)
    sampled_indices = sample_indices(eligible_count, max_rows, context.spec.seed)
    return sampled_indices if eligible_indices is None else eligible_indices[sampled_indices]
