"""Listing, marking and acceptance of a dataset's appended segments."""

from collections.abc import Mapping

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.api.pagination import Page, Paging
from app.core.errors import ServiceError
from app.datasets.schemas import Acceptance, SegmentView
from app.datasets.tables import Dataset, Segment


def list_segments(session: Session, dataset: Dataset, paging: Paging) -> Page[SegmentView]:
    """Return the page `paging` of the segments (appended files) of `dataset`, newest first."""
    columns = (getattr(Segment, name) for name in SegmentView.model_fields)
    query = select(*columns).where(dataset.segment_condition).order_by(Segment.id.desc())
    if paging.cursor is not None:
        query = query.where(Segment.id < paging.cursor)
    views = [SegmentView(**row._asdict()) for row in session.execute(query.limit(paging.limit + 1))]
    next_cursor = views[paging.limit - 1].id if len(views) > paging.limit else None
    return Page(items=views[: paging.limit], next_cursor=next_cursor)


def mark_segments(session: Session, reasons_by_id: Mapping[str, str]) -> None:
    """Exclude from retraining the segments (appended files) whose ids are the keys of `reasons_by_id`.

    Each is stored with the status `marked` and its reason. Segments with the status `accepted` are unchanged.
    """
    for segment_id, reason in reasons_by_id.items():
        is_markable = (Segment.id == segment_id) & (Segment.status != "accepted")
        session.execute(update(Segment).where(is_markable).values(status="marked", reason=reason))


def mark_requested_segment(session: Session, dataset: Dataset, segment_id: str) -> SegmentView:
    """Set the status `marked` on the segment (appended file) `segment_id` of `dataset`, and return it.

    This excludes its rows from retraining, even if it was `accepted`. Raise a 404 for an unknown id.
    """
    segment = session.scalar(
        update(Segment)
        .where(dataset.segment_condition, Segment.id == segment_id)
        .values(status="marked", reason="A request marked these rows.")
        .returning(Segment)
    )
    if segment is None:
        raise _build_not_found_error(dataset, segment_id)
    return SegmentView.model_validate(segment, from_attributes=True)


def accept_segments(session: Session, dataset: Dataset, segment_id: str | None) -> Acceptance:
    """Set the status `accepted` on segments (appended files) of `dataset`, so that retraining uses them.

    `segment_id` selects one segment, and None selects all marked ones. Return their ids and total row count.
    Raise 404 for an unknown `segment_id`.
    """
    is_selected = Segment.status == "marked" if segment_id is None else Segment.id == segment_id
    statement = update(Segment).where(dataset.segment_condition, is_selected).values(status="accepted")
    row_counts = dict(session.execute(statement.returning(Segment.id, Segment.rows)).all())
    if segment_id is not None and not row_counts:
        raise _build_not_found_error(dataset, segment_id)
    return Acceptance(segment_ids=sorted(row_counts), rows=sum(row_counts.values()))


def _build_not_found_error(dataset: Dataset, segment_id: str) -> ServiceError:
    """Return the 404 error for a `segment_id` that `dataset` doesn't have."""
    detail = f"The dataset has no segment {segment_id!r}. GET /datasets/{dataset.id}/segments lists them."
    return ServiceError(404, "segment_not_found", detail)
