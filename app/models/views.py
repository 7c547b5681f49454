"""Construction of model detail and list responses.

A detail combines the model's row, predictor and training record. A list is sorted by recency or by a metric;
in both cases a page is one index range scan.
"""

import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy import select, tuple_
from sqlalchemy.orm import Session

from app.api.pagination import Page, Paging, fetch_page, reduce_page_limit
from app.core.errors import ServiceError
from app.datasets import service as datasets
from app.models.aliases import get_aliases_by_model
from app.models.references import ID_PREFIX
from app.models.schemas import ModelDetail, ModelInput, ModelSummary, RepeatableSpec
from app.models.service import load_record
from app.models.tables import Model, ModelScore
from engine.estimators.base import HasCoefficients
from engine.prediction.predictor import Predictor
from engine.spec.results import Coefficient

_ID_PATTERN = rf"{ID_PREFIX}_[0-9a-f]+"
# The cursor includes the loss, so it remains valid after its model is deleted.
_RANKED_CURSOR = re.compile(rf"({_ID_PATTERN}):(-?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)")


def list_models(
    session: Session,
    paging: Paging,
    *,
    name: str | None = None,
    dataset: str | None = None,
    sort: str | None = None,
) -> Page[ModelSummary]:
    """Return a page of models filtered by `name` and `dataset`, newest first by default.

    If `sort` names a validation metric, order by it and omit models that have no value for it.
    """
    filters = {
        "name": name,
        "dataset_id": None if dataset is None else datasets.resolve_dataset_id(session, dataset),
    }
    active_filters = {column: value for column, value in filters.items() if value is not None}
    page = (
        _list_models_by_metric(session, paging, sort, active_filters)
        if sort
        else _list_newest_models(session, paging, active_filters)
    )
    attach_aliases(session, page.items)
    return page


def _list_newest_models(session: Session, paging: Paging, filters: dict[str, str]) -> Page[ModelSummary]:
    """Return the page `paging` of the models that match `filters`, newest first.

    Raise 422 if `paging.cursor` is malformed.
    """
    if paging.cursor is not None and not re.fullmatch(_ID_PATTERN, paging.cursor):
        raise _build_cursor_error()
    return fetch_page(session, Model, ModelSummary, paging, **filters)


def _list_models_by_metric(
    session: Session, paging: Paging, metric: str, filters: dict[str, str]
) -> Page[ModelSummary]:
    """Return the page `paging` of the models that match `filters`, from best to worst validation `metric`.

    Raise 422 if `paging.cursor` is malformed.
    """
    sort_columns = (ModelScore.loss, ModelScore.model_id)
    query = select(ModelScore.loss).filter_by(metric=metric, **filters).add_columns(Model).join(Model)
    if paging.cursor is not None:
        cursor_match = _RANKED_CURSOR.fullmatch(paging.cursor)
        if cursor_match is None:
            raise _build_cursor_error()
        query = query.where(tuple_(*sort_columns) > (float(cursor_match[2]), cursor_match[1]))
    query = query.order_by(*sort_columns)
    page_size = reduce_page_limit(session, query, paging.limit)
    fetched_rows = session.execute(query.limit(page_size + 1)).all()
    page_rows = fetched_rows[:page_size]
    loss, model = page_rows[-1] if len(fetched_rows) > len(page_rows) else (None, None)
    cursor = model and f"{model.id}:{loss!r}".replace("+", "")
    return Page(items=[ModelSummary.model_validate(model) for _, model in page_rows], next_cursor=cursor)


def attach_aliases(session: Session, summaries: Sequence[ModelSummary]) -> None:
    """Set the `aliases` field of each of `summaries` in place, with one query."""
    aliases_by_model = get_aliases_by_model(session, [summary.id for summary in summaries])
    for summary in summaries:
        if summary.id in aliases_by_model:
            summary.aliases = aliases_by_model[summary.id]


def _build_cursor_error() -> ServiceError:
    """Return the 422 error for a cursor that is malformed or belongs to another sort order."""
    detail = "cursor: send the `next_cursor` of the last page, with the same `sort`."
    return ServiceError(422, "invalid_request", detail)


_RECORD_FIELDS = (
    "rows", "lambda_", "l1_ratio", "converged", "theta", "statistics", "metrics", "importances",
    "diagnostics", "threshold_search",
)  # fmt: skip


def build_model_detail(session: Session, model: Model, predictor: Predictor) -> ModelDetail:
    """Combine `model`'s row, its `predictor` and its training record, if any, into one response."""
    summary = ModelSummary.model_validate(model)
    attach_aliases(session, [summary])
    fields: dict[str, Any] = summary.model_dump(exclude={"metrics"})
    fields |= {
        "inputs": list_model_inputs(predictor),
        "classes": predictor.target_encoding.classes,
        "threshold": None
        if predictor.target_encoding.positive is None
        else predictor.target_encoding.threshold,
    }
    record = load_record(session, model.id)
    if record is None:
        return ModelDetail(**fields, theta=list_coefficients(predictor))
    spec_fields: dict[str, Any] = {**dict(record.spec), "dataset": model.dataset_id, "name": model.name}
    spec = RepeatableSpec.model_construct(**spec_fields)
    fields |= {name: getattr(record, name) for name in _RECORD_FIELDS}
    return ModelDetail(**fields, spec=spec, display_name=record.spec.model.display_name)


def list_model_inputs(predictor: Predictor) -> list[ModelInput]:
    """Describe `predictor`'s inputs for API clients.

    Category levels exclude the encoder's internal levels for missing values and for merged rare values.
    """
    encoder = predictor.encoder
    levels_by_column = {
        category.column: category.user_levels for category in encoder.categories if not category.part
    }
    required_names = encoder.derivations.find_dependencies(
        name for name in (encoder.offset, encoder.exposure) if name
    )
    return [
        ModelInput(
            **model_input.model_dump(exclude={"spelling"}),
            levels=levels_by_column.get(model_input.name, []),
            is_text=any(text.column == model_input.name for text in encoder.texts),
            nullable=model_input.name not in required_names,
        )
        for model_input in predictor.inputs
    ]


def list_coefficients(predictor: Predictor) -> list[Coefficient]:
    """List `predictor`'s coefficients, if it has any. Used for imported models, which have no record."""
    estimator = predictor.bound_estimator
    return estimator.list_coefficients() if isinstance(estimator, HasCoefficients) else []
