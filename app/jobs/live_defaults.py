"""Spec defaults that come from a name's live model, so that a retrained version can be promoted over it."""

from collections.abc import Callable, Iterator
from typing import Any, cast

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.jobs.schemas import CompareRequest, TrainRequest
from app.models.references import LIVE
from app.models.service import load_predictor, load_record
from app.models.tables import Alias
from engine.core.errors import EngineError
from engine.data.column_names import NameMatcher, match_column
from engine.data.levels import MAX_UNPOOLED_LEVELS
from engine.data.table import ColumnInfo, ColumnType, Schema
from engine.prediction.predictor import Predictor


def apply_live_defaults[Request: TrainRequest | CompareRequest](
    session: Session, request: Request, schema: Schema, check_spec: Callable[[Any, Schema], object]
) -> Request:
    """Return a copy of `request` with defaults from the live model of `request.name`, if there is one.

    The defaults are the positive class, text columns, input types and categorical columns. Fields set
    explicitly in `request` are unchanged. A default that `check_spec` rejects for the dataset's `schema` is
    skipped.
    """
    live_model_id = session.scalar(
        select(Alias.model_id).where(Alias.name == request.name, Alias.alias == LIVE)
    )
    if live_model_id is None:
        return request
    live_predictor, explicit_fields = load_predictor(session, live_model_id), set(request.model_fields_set)
    target_encoding, field_updates = live_predictor.target_encoding, dict[str, Any]()
    if (
        "default_positive_class" not in explicit_fields
        and target_encoding.positive is not None
        and match_column(request.target, [target_encoding.target])
    ):
        field_updates["default_positive_class"] = target_encoding.classes[target_encoding.positive]
    updated_request: Any = request.model_copy(update=field_updates)

    def apply_valid_fields(**fields: Any) -> Any:
        """Return `updated_request` with `fields`, or unchanged if `check_spec` rejects them."""
        try:
            check_spec(candidate := updated_request.model_copy(update=fields), schema)
        except EngineError:
            return updated_request
        return candidate

    if request.text is None:
        # A text column that the live model doesn't read would be a new input, which prevents promotion.
        updated_request = updated_request.model_copy(update={"text": []})
        for name in _list_live_text_columns(live_predictor, request):
            updated_request = apply_valid_fields(text=[*updated_request.text, name])
    if "input_types" in explicit_fields:
        return cast(Request, updated_request)
    for name, live_type in _iter_live_types(live_predictor, schema, request.target):
        fields = {"input_types": updated_request.input_types | {name: live_type}}
        is_converted = live_type != schema.columns[name].type
        updated_request = (
            apply_valid_fields(**fields) if is_converted else updated_request.model_copy(update=fields)
        )
    if "categorical" not in explicit_fields and (record := load_record(session, live_model_id)):
        for name in record.spec.categorical:
            if name != record.spec.target and not match_column(request.target, [name]):
                updated_request = apply_valid_fields(categorical=[*updated_request.categorical, name])
    return cast(Request, updated_request)


def _list_live_text_columns(live_predictor: Predictor, request: TrainRequest | CompareRequest) -> list[str]:
    """Return the text columns of `live_predictor`, except those that the `features` of `request` omit."""
    return [
        text_encoding.column
        for text_encoding in live_predictor.encoder.texts
        if request.features is None or match_column(text_encoding.column, request.features)
    ]


def _iter_live_types(
    live_predictor: Predictor, schema: Schema, target: str
) -> Iterator[tuple[str, ColumnType]]:
    """Yield `(column name, input type)` for inputs of `live_predictor` that retraining could retype.

    These are the columns of `schema` with another type than the input, and the integer columns that could be
    detected as categorical. The `target` column and continuous columns are skipped.
    """
    name_matcher = NameMatcher(schema.columns)
    categorical_names = {category.column for category in live_predictor.encoder.categories}
    for live_input in live_predictor.inputs:
        name = name_matcher.find_match(live_input.name)
        if name is None or name == name_matcher.find_match(target):
            continue
        column_info = schema.columns[name]
        if column_info.type == live_input.type:
            # An integer column could be detected as categorical codes.
            if (
                column_info.type == "number"
                and _has_integer_bounds(column_info)
                and live_input.name not in categorical_names
            ):
                yield name, live_input.type
        elif _has_integer_bounds(column_info) or (column_info.distinct_count or 0) <= MAX_UNPOOLED_LEVELS:
            yield name, live_input.type  # a continuous column would be useless as a category


def _has_integer_bounds(column_info: ColumnInfo) -> bool:
    """Return whether the minimum and maximum in `column_info` are integers or unknown."""
    return all(float(bound or 0).is_integer() for bound in (column_info.minimum, column_info.maximum))
