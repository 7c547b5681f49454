"""Assessment of a fitted candidate and of its new rows against the live model, on bounded samples."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from engine.core.arrays import Floats, Integers, Mask
from engine.data.column_names import format_names, match_column
from engine.data.design_matrix import TrainingRows
from engine.data.sampling import gather_rows, sample_indices
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.data.target import encode_target
from engine.estimators.fit_result import FitResult
from engine.metrics.scored_rows import ScoredRows
from engine.model_selection.scoring import compute_log_smearing
from engine.prediction.predictor import Predictor
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.resampling import hold_out_rows
from engine.preprocessing.row_selection import find_training_rows
from engine.preprocessing.spec_validation import validate_spec
from engine.promotion.data_checks import (
    MIN_CHECKED_ROWS,
    find_scale_shift,
    find_score_degradation,
    find_target_scale_shift,
)
from engine.promotion.results import Assessment, DataFailure, ScoreComparison
from engine.promotion.scores import BATCH_COUNT, compare_paired_rows, restore_scored_rows
from engine.spec.results import TrainingRecord
from engine.spec.splits import TimeOrdered
from engine.training.evaluation import NOT_HELD_OUT, map_folds_to_splits
from engine.training.pipeline import TrainedModel, fit_estimator

MIN_COMPARED_ROWS = 100
REFERENCE_ROW_COUNT = 5_000
_MAX_NEW_ROWS, _MAX_NEW_CELLS = 20_000, 2_000_000
_CORRELATION_ROW_COUNT = 1_000


@dataclass(frozen=True)
class NewRows:
    """The rows of a candidate's dataset that the live model wasn't trained on."""

    mask: Mask
    """Shape (dataset rows,)."""
    reference_inputs: Table
    """The live model's inputs in a sample of its training rows, in row order."""
    segment_starts: Sequence[int] = (0,)
    """The first row of each segment. Each segment's new rows are checked separately."""
    accepted_segments: Collection[int] = ()
    """The indices of the segments that are exempt from the checks."""

    def find_segment_indices(self, row_indices: Integers) -> Integers:
        """Return the index of the segment (upload or appended batch) that has each of `row_indices`."""
        return np.searchsorted(self.segment_starts, row_indices, "right") - 1


@dataclass(frozen=True)
class LiveModel:
    """The live model's predictor, record and data, for a training job."""

    predictor: Predictor
    record: TrainingRecord | None
    read_inputs: Callable[[Integers], Table]
    """Returns its inputs in the rows of the candidate's dataset at the given ascending indices."""
    new_rows: NewRows | None
    """None if they are unknown."""


def assess_candidate(
    live_model: LiveModel,
    source: DataSource,
    context: TrainingContext,
    fit_result: FitResult,
    candidate: TrainedModel,
) -> Assessment:
    """Run the data checks on the rows that `live_model` wasn't trained on, and compare `candidate` with it.

    `candidate` was trained on `source`, with `context` and `fit_result`. If the two models differ in target,
    classes or positive class, the appended rows are only checked for unknown classes.
    """
    live_encoding, encoding = live_model.predictor.target_encoding, context.target_encoding
    context.on_progress({"stage": "scoring"})
    new_rows, training_row_count = live_model.new_rows, context.row_summary.row_count
    dataset_indices = (
        np.arange(training_row_count)
        if training_row_count == source.schema.row_count
        else np.flatnonzero(find_training_rows(source, validate_spec(fit_result.spec, source.schema)))
    )
    if not encoding.has_same_meaning(live_encoding):
        return Assessment(None, _find_unknown_classes(live_model, context, dataset_indices))
    is_new = new_rows.mask[dataset_indices] if new_rows else np.zeros(training_row_count, np.bool_)
    new_indices = np.flatnonzero(is_new)
    max_new_rows = np.clip(
        _MAX_NEW_CELLS // max(len(live_model.predictor.inputs), 1), _CORRELATION_ROW_COUNT, _MAX_NEW_ROWS
    )
    new_indices = new_indices[sample_indices(len(new_indices), int(max_new_rows), seed=0)]
    correlation_indices = sample_indices(training_row_count, _CORRELATION_ROW_COUNT, seed=0)
    indices = np.union1d(new_indices, correlation_indices)
    rows = gather_rows(context.rows, context.row_summary.shard_sizes, indices)
    live_inputs = live_model.read_inputs(dataset_indices[indices])
    live_rows, is_scorable = _score_rows(live_model.predictor, live_inputs, rows)
    is_in_correlation_sample = is_scorable & np.isin(indices, correlation_indices)
    correlation = _compute_rank_correlation(
        _score_rows(candidate.predictor, rows.table, rows)[0].predicted[is_in_correlation_sample],
        live_rows.predicted[is_in_correlation_sample],
    )
    if new_rows is None or (live_record := live_model.record) is None:
        return Assessment(correlation)

    is_scorable &= np.isin(indices, new_indices)
    segment_indices = new_rows.find_segment_indices(dataset_indices[indices])
    is_checked = is_scorable & ~np.isin(segment_indices, list(new_rows.accepted_segments))
    # Under another filter or other weights, the live model's validation score describes other rows.
    is_same_population = (live_record.spec.filter, live_record.spec.weights) == (
        context.spec.filter,
        context.spec.weights,
    )
    stored_rows, is_held_out = restore_scored_rows(live_record, live_encoding), live_record.scored.held_out
    check_rows = partial(
        _describe_first_failure, live_rows, live_inputs, stored_rows, is_held_out, new_rows.reference_inputs
    )
    failures = (
        list(_iter_failed_checks(check_rows, segment_indices, is_checked)) if is_same_population else []
    )

    group_keys = context.row_summary.fold_keys if getattr(context.spec.validation, "group", None) else None
    unit_ids = (
        np.unique(group_keys.values[indices], return_inverse=True)[1]
        if group_keys
        else np.cumsum(is_scorable)
    )
    compare_fit = partial(
        _compare_held_out_rows,
        str(live_record.spec.metric),
        candidate.predictor.target_encoding.threshold,
        live_rows,
        is_scorable,
        unit_ids % BATCH_COUNT,
    )
    comparison, scored_row_count = compare_fit(context, fit_result, rows)
    is_split_biased = group_keys is not None or isinstance(context.spec.validation, TimeOrdered)
    if (
        comparison
        and comparison.is_candidate_worse
        and is_split_biased
        and not failures
        and is_new.mean() <= 0.5
    ):
        # Unless most rows are new, the live model trained on later rows than the last time split, and on the
        # groups that a split holds out. Either would favour it over an identical spec.
        context = hold_out_rows(context, is_new)
        rows = replace(rows, fold_id=context.fold_assignment.fold_id[indices])
        comparison, scored_row_count = compare_fit(context, fit_estimator(context), rows)
    return Assessment(correlation, failures, comparison, scored_row_count)


def _find_unknown_classes(
    live_model: LiveModel, context: TrainingContext, dataset_indices: Integers
) -> list[DataFailure]:
    """Return a failure for each newly appended segment that has a target class unknown to `live_model`.

    A segment is one appended batch of the dataset's rows, and such a segment would block every later
    promotion. `dataset_indices` has the dataset index of each training row of `context`.
    """
    live_encoding, labels = live_model.predictor.target_encoding, context.row_summary.labels
    is_same_target = match_column(context.spec.target, [live_encoding.target]) is not None
    if not ((new_rows := live_model.new_rows) and labels and live_encoding.classes and is_same_target):
        return []
    is_unknown = np.isnan(encode_target(labels, live_encoding))
    row_indices, unknown_labels = dataset_indices[is_unknown], labels.take_rows(is_unknown)
    segment_indices = new_rows.find_segment_indices(row_indices)
    if not np.all(new_rows.mask[row_indices] & (segment_indices > 0)):
        return []  # excluding appended rows would not remove the class
    return [
        DataFailure(
            [segment_index],
            "the target has a class that the live version doesn't: "
            + format_names(
                unknown_labels.take_rows(segment_indices == segment_index).drop_unused_levels().levels
            ),
        )
        for segment_index in np.unique(segment_indices).tolist()
        if segment_index not in new_rows.accepted_segments
    ]


def _score_rows(predictor: Predictor, inputs: Table, rows: TrainingRows) -> tuple[ScoredRows, Mask]:
    """Return the predictions of `predictor` for `inputs`, and a mask of the rows without an error.

    The predictions are paired with the targets and weights in `rows`.
    """
    predictions, encoding = predictor.predict(inputs), predictor.target_encoding
    is_valid = np.ones(inputs.row_count, np.bool_)
    for error in predictions.errors:
        is_valid[error.row_indices] = False
    predicted_values, offsets = (
        encoding.compute_predictions(predictions.expected),
        predictor.compute_offsets(inputs),
    )
    return ScoredRows(
        encoding, predictor.estimator.family, rows.target, predicted_values, rows.weights, offsets
    ), is_valid


@np.errstate(all="ignore")
def _compute_rank_correlation(predicted_values: Floats, live_predictions: Floats) -> float | None:
    """Return the rank correlation of `predicted_values` and `live_predictions`; None if undefined.

    With one column per class, the ranks are computed per class and then pooled.
    """
    if not len(predicted_values):
        return None
    ranks, live_ranks = (
        np.array([np.sort(column).searchsorted(column) for column in np.atleast_2d(values.T)], np.float64)
        for values in (predicted_values, live_predictions)
    )
    ranks, live_ranks = (values - values.mean(axis=1, keepdims=True) for values in (ranks, live_ranks))
    correlation = np.vdot(ranks, live_ranks) / (np.linalg.norm(ranks) * np.linalg.norm(live_ranks))
    return float(correlation) if np.isfinite(correlation) else None


def _describe_first_failure(
    live_rows: ScoredRows,
    live_inputs: Table,
    stored_rows: ScoredRows,
    is_held_out: bool,
    reference_inputs: Table,
    mask: Mask,
) -> str | None:
    """Run the scale and score checks on the new rows in `mask`. Describe the first failure, or return None.

    `live_inputs` and `live_rows` are the live model's inputs and predictions for the new rows.
    `reference_inputs` and `stored_rows` are the same for samples of its training rows. The score check
    requires `is_held_out`, since in-sample predictions in `stored_rows` would be optimistic.
    """
    if mask.sum() < MIN_CHECKED_ROWS:
        return None
    checked_rows = live_rows.take_rows(mask)
    return (
        find_scale_shift(live_inputs.take_rows(mask), reference_inputs)
        or find_target_scale_shift(checked_rows, stored_rows)
        or (find_score_degradation(checked_rows, stored_rows) if is_held_out else None)
    )


def _iter_failed_checks(
    check_rows: Callable[[Mask], str | None], segment_indices: Integers, is_checked: Mask
) -> Iterator[DataFailure]:
    """Yield a `DataFailure` for each segment (appended batch of rows) that fails `check_rows`.

    `check_rows` takes a row mask, and returns a failure's description or None. `segment_indices` has each
    row's segment, and only rows in `is_checked` are used. The passing segments are then checked together,
    since some are too small to fail separately.
    """
    passing_indices = []
    for segment_index in np.unique(segment_indices[is_checked]).tolist():
        if description := check_rows(is_checked & (segment_indices == segment_index)):
            yield DataFailure([segment_index], description)
        else:
            passing_indices.append(segment_index)
    if len(passing_indices) > 1 and (
        description := check_rows(is_checked & np.isin(segment_indices, passing_indices))
    ):
        yield DataFailure(passing_indices, description)


def _compare_held_out_rows(
    metric_name: str,
    threshold: float,
    live_rows: ScoredRows,
    is_eligible: Mask,
    batch_ids: Integers,
    context: TrainingContext,
    fit_result: FitResult,
    rows: TrainingRows,
) -> tuple[ScoreComparison | None, int]:
    """Compare the out-of-fold predictions of `fit_result` with the live model's predictions `live_rows`.

    Only the held-out `rows` in the mask `is_eligible` are compared. Return the comparison (None for fewer
    than `MIN_COMPARED_ROWS` rows) and the row count. `threshold` is the candidate's decision threshold, and
    `batch_ids` has each row's jackknife batch.
    """
    split_indices, encoding = map_folds_to_splits(context)[rows.fold_id], context.target_encoding
    indices = np.flatnonzero(is_eligible & (split_indices != NOT_HELD_OUT))
    if len(indices) < MIN_COMPARED_ROWS:
        return None, len(indices)
    split_indices, training_sets = split_indices[indices], [split.train for split in context.splits]
    smearing = np.ravel(
        compute_log_smearing(context, fit_result.blocks, fit_result.fold_models, training_sets)
    )
    expected_values = fit_result.models.predict_expected_values(
        fit_result.encode_rows(encoding, rows), indices
    )
    live_rows = live_rows.take_rows(indices)
    candidate_rows = replace(
        live_rows,
        target_encoding=live_rows.target_encoding.model_copy(update={"threshold": threshold}),
        predicted=encoding.compute_predictions(
            expected_values[1 + split_indices, np.arange(len(indices))], smearing[split_indices]
        ),
    )
    return compare_paired_rows(metric_name, candidate_rows, live_rows, batch_ids[indices]), len(indices)
