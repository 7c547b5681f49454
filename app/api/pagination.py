"""Keyset pagination, newest first. The cursor is the last id returned, so every page costs the same."""

from dataclasses import dataclass
from functools import cache, reduce
from itertools import accumulate
from operator import add
from typing import Annotated, Any

import orjson
from fastapi import Depends, Query
from pydantic import BaseModel, Field
from sqlalchemy import (
    JSON,
    ColumnElement,
    Dialect,
    Integer,
    Select,
    String,
    Text,
    TypeDecorator,
    bindparam,
    cast,
    func,
    select,
)
from sqlalchemy.orm import Session

from app.core.database import Base

Limit = Annotated[int, Query(ge=1, le=1000, description="The maximum number of items to return.")]
CURSOR_DESCRIPTION = "The previous page's `next_cursor`."
# Parsed and validated, JSON takes over ten times its length in memory.
_MAX_PAGE_CHARACTERS = 8_000_000
_ROW_LIMIT = bindparam("row_limit", type_=Integer)


class _JsonFragment(TypeDecorator[orjson.Fragment]):
    """The text of a JSON column, which orjson embeds in a document without parsing it."""

    impl = Text
    cache_ok = True

    def process_result_value(self, value: str | None, dialect: Dialect) -> orjson.Fragment | None:
        """Wrap the JSON text `value`, unless it is null."""
        return None if value is None else orjson.Fragment(value)


class Page[Item](BaseModel):
    """One page of a list."""

    items: list[Item]
    next_cursor: str | None = Field(description="The `cursor` for the next page. Null on the last page.")


@dataclass(frozen=True)
class Paging:
    """The page size and cursor of a list request."""

    limit: int = 50
    cursor: str | None = None


async def _get_paging(
    limit: Limit = 50,
    cursor: Annotated[
        str | None, Query(pattern=r"^[a-z]+_[0-9a-f]{24}$", description=CURSOR_DESCRIPTION)
    ] = None,
) -> Paging:
    """Return the `limit` (page size) and `cursor` query parameters as a `Paging`."""
    return Paging(limit, cursor)


PagingDep = Annotated[Paging, Depends(_get_paging)]


def fetch_page[View: BaseModel](
    session: Session, table: type[Base], item_schema: type[View], paging: Paging, **filters: object
) -> Page[View]:
    """Return one page of `table` in descending id order, selecting only the columns in `item_schema`.

    `filters` are equality conditions by column name. Each needs an index on (column, id).
    """
    query, length_query = _build_page_queries(table, item_schema, tuple(filters), paging.cursor is not None)
    parameters = filters | {"cursor": paging.cursor}
    page_size = _fetch_page_size(session, length_query, parameters, paging.limit)
    query_result = session.connection().execute(query, parameters | {"row_limit": page_size + 1})
    column_names, rows = list(query_result.keys()), query_result.all()
    page_items = [dict(zip(column_names, row, strict=True)) for row in rows[:page_size]]
    next_cursor = rows[page_size - 1].id if len(rows) > page_size else None
    # Validating the stored JSON as text is faster than parsing it into Python objects first.
    page_json = orjson.dumps({"items": page_items, "next_cursor": next_cursor})
    return Page[item_schema].model_validate_json(page_json)  # type: ignore[valid-type]


@cache
def _build_page_queries(
    table: type[Base], item_schema: type[BaseModel], filter_names: tuple[str, ...], has_cursor: bool
) -> tuple[Select[Any], Select[Any]]:
    """Return a query for one page of `table`, and a query for the text length of each of its rows.

    The page has the columns in `item_schema`. The bind parameters are `filter_names`, `row_limit` and, if
    `has_cursor`, `cursor`. The queries are cached because building one takes longer than running it.
    """
    table_columns = table.__table__.c
    columns = [table_columns[name] for name in item_schema.model_fields if name in table_columns]
    query = select(*columns).where(*(table_columns[name] == bindparam(name) for name in filter_names))
    if has_cursor:
        query = query.where(table_columns.id < bindparam("cursor"))
    query = query.order_by(table_columns.id.desc()).limit(_ROW_LIMIT)
    page_columns = [
        cast(column, _JsonFragment).label(column.name) if isinstance(column.type, JSON) else column
        for column in columns
    ]
    return query.with_only_columns(*page_columns), _build_length_query(query)


def _build_length_query(query: Select[Any]) -> Select[Any]:
    """Return a query for the total length of the text and JSON columns in each row of `query`.

    Its parameter `row_limit` is the maximum number of rows.
    """
    column_lengths: list[ColumnElement[int]] = [
        func.coalesce(func.length(cast(column, Text)), 0)
        for column in query.selected_columns
        if isinstance(column.type, String | JSON)
    ]
    return query.with_only_columns(reduce(add, column_lengths), maintain_column_froms=True).limit(_ROW_LIMIT)


def _fetch_page_size(
    session: Session, length_query: Select[Any], parameters: dict[str, object], max_row_count: int
) -> int:
    """Return the page size: `max_row_count`, or less (at least 1) to fit in `_MAX_PAGE_CHARACTERS`.

    `length_query`, run with `parameters`, selects the text length of each row.
    """
    row_lengths = session.connection().scalars(length_query, parameters | {"row_limit": max_row_count}).all()
    for row_count, total_length in enumerate(accumulate(row_lengths)):
        if total_length > _MAX_PAGE_CHARACTERS:
            return max(row_count, 1)
    return max_row_count


def reduce_page_limit(session: Session, query: Select[Any], max_row_count: int) -> int:
    """Return the page size for `query`: `max_row_count`, or less (at least 1) if the rows are large."""
    return _fetch_page_size(session, _build_length_query(query), {}, max_row_count)
