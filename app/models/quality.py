"""The quality checks of promotion: the new rows, the direction of the predictions, and the scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from app.datasets.stored_dataset import StoredSegment
from app.models.schemas import Promotion
from engine.promotion.results import Assessment, ScoreComparison


@dataclass(frozen=True)
class LiveAssessment:
    """A job's `assessment` against the model `live_model_id`, on the `segments` of dataset `dataset_id`."""

    live_model_id: str
    assessment: Assessment
    dataset_id: str
    segments: Sequence[StoredSegment]
    fallback_cause: str | None
    """Why validation scores must be compared instead of the scores on new rows."""

    def list_failed_segments(self) -> list[tuple[StoredSegment, str]]:
        """Return (segment, reason) for each appended block of dataset rows that failed a data check."""
        return [
            (self.segments[index], f"On these rows, {failure.description}.")
            for failure in self.assessment.data_failures
            for index in failure.segment_indices
            if self.segments[index].id
        ]


def check_new_rows(live_assessment: LiveAssessment) -> Promotion | None:
    """Return a rejection if `live_assessment` reports a failed data check, or else None.

    The data checks apply to the rows added since the live model was trained.
    """
    if not (failures := live_assessment.assessment.data_failures):
        return None
    reason = f"The data or the world has changed: on the new rows, {failures[0].description}."
    marked_row_count = sum(segment.row_count for segment, _ in live_assessment.list_failed_segments())
    if marked_row_count:
        reason += (
            f" {marked_row_count:,} appended rows are now marked, and later retrains leave them out. If they "
            f"are valid, POST /datasets/{live_assessment.dataset_id}/accept and retrain."
        )
    return Promotion(promoted=False, reason=reason, marked_rows=marked_row_count)


def check_correlation(live_assessment: LiveAssessment) -> Promotion | None:
    """Return a rejection if the candidate's and live model's predictions correlate negatively, or else None.

    The correlation is read from `live_assessment`.
    """
    correlation = live_assessment.assessment.correlation
    if correlation is None or correlation >= 0:
        return None
    reason = (
        f"Its predictions are negatively correlated with the live version's ({correlation:.2f}): the labels "
        "were probably inverted."
    )
    return Promotion(promoted=False, reason=reason)


def check_scores(comparison: ScoreComparison | None, fallback_cause: str | None) -> Promotion:
    """Return a decision that promotes the candidate unless `comparison.is_candidate_worse`.

    `fallback_cause`, if set, states why validation scores were compared instead of scores on new rows. If
    `comparison` is None, the candidate is promoted.
    """
    if comparison is None:
        reason = "Its quality was not compared, because it or the live version has no validation score."
        return Promotion(promoted=True, reason=reason)
    comparison_text = "worse" if comparison.is_candidate_worse else "not clearly worse"
    reason = (
        f"{fallback_cause}, so the validation scores were compared. It is {comparison_text}"
        if fallback_cause
        else f"It is {comparison_text} on the {comparison.rows:,} new rows"
    )
    return Promotion(
        promoted=not comparison.is_candidate_worse, reason=f"{reason}: {comparison.format_scores()}."
    )
