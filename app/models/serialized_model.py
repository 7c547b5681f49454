"""The serialized model that a job or an import passes to the publishing transaction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from app.models.quality import LiveAssessment
from engine.data.target import TargetEncoding


@dataclass(frozen=True)
class SerializedModel:
    """A model serialized in advance, to keep the transaction that publishes it short."""

    kind: str
    target_encoding: TargetEncoding
    input_types: dict[str, str]
    predictor: bytes
    record: bytes | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    severe_codes: tuple[str, ...] = ()
    reference: bytes | None = None
    requested_spec: dict[str, Any] | None = None
    excluded_segment_ids: Sequence[str] = ()
    live_assessment: LiveAssessment | None = None
