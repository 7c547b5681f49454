"""Checks that decide whether a new version becomes `live`, so that retraining never breaks clients."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import orjson
from sqlalchemy import Row, select
from sqlalchemy.orm import Session

from app.models.quality import check_correlation, check_new_rows, check_scores
from app.models.references import LIVE
from app.models.schemas import Promotion
from app.models.serialized_model import SerializedModel
from app.models.tables import Alias, Model, ModelContent
from engine.data.column_names import NameMatcher
from engine.data.target import TargetEncoding
from engine.promotion.results import ScoreComparison
from engine.promotion.scores import compare_validation_scores
from engine.spec.results import TrainingRecord


def decide_promotion(
    session: Session, name: str, candidate: SerializedModel, submitted_at: datetime
) -> Promotion:
    """Decide whether `candidate`, a new version of the model `name`, replaces the live version.

    In order, check the rows added since the live version's training, the candidate's diagnostics, its
    compatibility with the live version, the correlation of the two models' predictions, and their scores. The
    candidate is rejected if `submitted_at` precedes the live version's submission.
    """
    live_row = session.execute(
        select(
            Model.id,
            Model.version,
            Model.submitted_at,
            ModelContent.input_types,
            ModelContent.predictor,
            ModelContent.record,
        )
        .join(Alias, Alias.model_id == Model.id)
        .join(ModelContent, ModelContent.model_id == Model.id)
        .where(Alias.name == name, Alias.alias == LIVE)
    ).one_or_none()
    live_assessment, comparison = candidate.live_assessment, None
    decision = check_new_rows(live_assessment) if live_assessment else None
    if decision is None and candidate.severe_codes:
        decision = _build_rejection(f"It has a severe diagnostic: {', '.join(candidate.severe_codes)}.")
    if live_row is None:
        decision = decision or Promotion(
            promoted=True, reason="It has no severe diagnostic, and no version was live."
        )
    else:
        # Not `Predictor.from_json`: validating a large estimator would prolong the write transaction.
        live_encoding = TargetEncoding.model_validate(orjson.loads(live_row.predictor)["outcome"])
        comparison, fallback_cause = _compare_scores(candidate, live_row, live_encoding)
        decision = (
            decision
            or _check_compatibility(candidate, submitted_at, live_row, live_encoding)
            or (check_correlation(live_assessment) if live_assessment else None)
            or check_scores(comparison, fallback_cause)
        )
    sentences = [decision.reason]
    if not decision.promoted:
        sentences.append("To serve it anyway, move the `live` alias.")
    if candidate.excluded_segment_ids:
        sentences.append("Rows that were marked earlier were left out of its training.")
    return decision.model_copy(update={"reason": " ".join(sentences), "comparison": comparison})


def _check_compatibility(
    candidate: SerializedModel,
    submitted_at: datetime,
    live_row: Row[*tuple[Any, ...]],
    live_encoding: TargetEncoding,
) -> Promotion | None:
    """Return a rejection if `candidate` can't replace the live model `live_row`, or else None.

    The candidate is rejected if its target differs from `live_encoding`, if `submitted_at` precedes the live
    model's submission, or if it has an input that the live model lacks or has with another type.
    """
    if difference := _find_target_difference(candidate.target_encoding, live_encoding):
        field, value, live_value = difference
        return _build_rejection(
            f"Its {field} is {value}, but the live version, {live_row.version}, has {live_value}."
        )
    if submitted_at < live_row.submitted_at:
        return _build_rejection(f"It was submitted before the live version, {live_row.version}.")
    if new_inputs := _find_new_inputs(candidate.input_types, live_row.input_types):
        return _build_rejection(
            f"It needs inputs that the live version, {live_row.version}, doesn't: {', '.join(new_inputs)}."
        )
    return None


def _compare_scores(
    candidate: SerializedModel, live_row: Row[*tuple[Any, ...]], live_encoding: TargetEncoding
) -> tuple[ScoreComparison | None, str | None]:
    """Return (comparison, fallback cause) for the scores of `candidate` and the live model `live_row`.

    If both were scored on the rows added since the live model's training, the cause is None. Otherwise the
    cause states why validation scores are used, and the comparison is None if those are not comparable.
    """
    live_assessment, encoding = candidate.live_assessment, candidate.target_encoding
    if live_assessment is None or live_assessment.live_model_id != live_row.id:
        fallback_cause = "The live version changed during training"
    elif live_assessment.fallback_cause:
        fallback_cause = live_assessment.fallback_cause
    else:
        return live_assessment.assessment.comparison, None
    if not (candidate.record and live_row.record and encoding.has_same_meaning(live_encoding)):
        return None, fallback_cause
    record, live_record = map(TrainingRecord.model_validate_json, (candidate.record, live_row.record))
    return compare_validation_scores(record, encoding, live_record, live_encoding), fallback_cause


def _find_target_difference(
    target_encoding: TargetEncoding, live_encoding: TargetEncoding
) -> tuple[str, str, str] | None:
    """Return the first difference of `target_encoding` from `live_encoding` that affects clients, or None.

    The result is (field name, new value, live value), formatted for a message.
    """
    if NameMatcher([live_encoding.target]).find_match(target_encoding.target) is None:
        return "target", repr(target_encoding.target), repr(live_encoding.target)
    if _describe_task(target_encoding) != _describe_task(live_encoding):
        return "task", _describe_task(target_encoding), _describe_task(live_encoding)
    # Order matters: clients of the inference protocol read probabilities by index.
    if target_encoding.classes != live_encoding.classes:
        return "list of classes", repr(target_encoding.classes), repr(live_encoding.classes)
    if target_encoding.positive != live_encoding.positive:
        return (
            "positive class",
            _format_positive_class(target_encoding),
            _format_positive_class(live_encoding),
        )
    return None


def _describe_task(target_encoding: TargetEncoding) -> str:
    """Return the task of `target_encoding`, such as "classification" or "0.9 quantile regression"."""
    if target_encoding.quantile:
        return f"{target_encoding.quantile} quantile regression"
    return "classification" if target_encoding.classes else "regression"


def _format_positive_class(target_encoding: TargetEncoding) -> str:
    """Return the `repr` of the positive class label of `target_encoding`, or "none" if it has none."""
    return (
        "none"
        if target_encoding.positive is None
        else repr(target_encoding.classes[target_encoding.positive])
    )


def _find_new_inputs(input_types: Mapping[str, str], live_input_types: Mapping[str, str]) -> list[str]:
    """List the names in `input_types` that are absent from `live_input_types` or have another type there."""
    new_inputs, name_matcher = [], NameMatcher(live_input_types)
    for name, input_type in input_types.items():
        live_name = name_matcher.find_match(name)
        if live_name is None:
            new_inputs.append(name)
        elif live_input_types[live_name] != input_type:
            new_inputs.append(f"{name} (as a {input_type})")
    return new_inputs


def _build_rejection(reason: str) -> Promotion:
    """Return a `Promotion` with `promoted=False` and `reason`."""
    return Promotion(promoted=False, reason=reason)
