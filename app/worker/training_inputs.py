"""Loading of a training job's excluded segments, and of the live model for its promotion checks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from app.datasets.stored_dataset import StoredDataset
from app.datasets.tables import Dataset, Segment
from app.jobs.schemas import CompareRequest, TrainPlan
from app.models.references import LIVE
from app.models.tables import Alias, Model, ModelContent


@dataclass(frozen=True)
class LiveSnapshot:
    """The live model at the start of a job. `predictor` and `record` are JSON."""

    model_id: str
    predictor: bytes
    record: bytes | None
    dataset: StoredDataset | None
    """The rows that it was trained on, unless that dataset is deleted."""
    new_segment_ids: Collection[str] | None
    """The job's segments that it wasn't trained on. None unless the job's dataset descends from `dataset`."""
    accepted_segment_ids: Collection[str]


@dataclass(frozen=True)
class TrainingInputs:
    """The marked segments that a job omits, and the live model if the job is to be promoted over one."""

    excluded_segment_ids: Sequence[str] = ()
    excluded_row_count: int = 0
    live: LiveSnapshot | None = None


def load_training_inputs(session: Session, plan: object, dataset: Dataset) -> TrainingInputs:
    """Return the anomalous segments to exclude from `dataset`, and the model that a promotion replaces.

    A segment is an appended batch of rows. The result is empty unless `plan`, the job's stored request,
    retrains or promotes a model.
    """
    if not (isinstance(plan, TrainPlan | CompareRequest) and plan.should_omit_marked_rows):
        return TrainingInputs()
    segments = dataset.list_segments()
    marked_segments = [segment for segment in segments if segment.status == "marked"]
    alias = session.get(Alias, (plan.name, LIVE)) if plan.promote else None
    return TrainingInputs(
        [segment.id for segment in marked_segments],
        sum(segment.rows for segment in marked_segments),
        _load_live_snapshot(session, alias.model_id, dataset.id, segments) if alias else None,
    )


def _load_live_snapshot(
    session: Session, model_id: str, dataset_id: str, segments: Sequence[Segment]
) -> LiveSnapshot:
    """Return a snapshot of the deployed model `model_id`: its JSON and its training dataset.

    It also has the ids of those `segments` (appended batches of rows) of `dataset_id` that the model wasn't
    trained on, and of those that are accepted.
    """
    live_dataset_id, content = (
        session.get_one(Model, model_id).dataset_id,
        session.get_one(ModelContent, model_id),
    )
    live_dataset = session.get(Dataset, live_dataset_id) if live_dataset_id else None
    omitted_ids, new_segment_ids = set(content.excluded_segment_ids or ()), None
    ancestor_ids = [*(segment.parent_id for segment in segments), dataset_id]
    if live_dataset_id and live_dataset_id in ancestor_ids:
        later_segments = segments[ancestor_ids.index(live_dataset_id) :]
        new_segment_ids = omitted_ids.union(segment.id for segment in later_segments)
    return LiveSnapshot(
        model_id,
        content.predictor,
        content.record,
        live_dataset.to_stored_dataset(omitted_ids) if live_dataset else None,
        new_segment_ids,
        [segment.id for segment in segments if segment.status == "accepted"],
    )
