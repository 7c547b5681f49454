"""The `Idempotency-Key` header: a create request retried within 24 hours creates one resource."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import orjson
from fastapi import Depends, Header, Request
from pydantic import BaseModel
from sqlalchemy import Insert, bindparam, delete, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Mapped, Session, mapped_column

from app.core.database import Base, build_now_expression
from app.core.errors import ServiceError

LIFETIME_SECONDS = 24 * 3600


class IdempotencyKey(Base):
    """A used idempotency key, with its request's fingerprint and the id of the resource created."""

    __tablename__ = "idempotency_keys"

    caller: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    fingerprint: Mapped[str]
    resource_id: Mapped[str | None]
    """Null only inside the transaction that creates the resource."""
    created_at: Mapped[datetime] = mapped_column(index=True)


def _build_key_upsert(statement: postgresql.Insert | sqlite.Insert) -> Insert:
    """Extend `statement`, an INSERT of a key, so that it replaces an expired key and retains any other."""
    initial_values = {"resource_id": None, "created_at": build_now_expression()}
    return statement.values(initial_values).on_conflict_do_update(
        index_elements=["caller", "key"],
        set_=initial_values | {"fingerprint": statement.excluded.fingerprint},
        where=_IS_EXPIRED,
    )


_IS_EXPIRED = IdempotencyKey.created_at < build_now_expression(-LIFETIME_SECONDS)
_MATCHES_KEY = (IdempotencyKey.caller == bindparam("api_key_id")) & (
    IdempotencyKey.key == bindparam("key_text")
)
_INSERT_KEY_BY_DIALECT = {
    "postgresql": _build_key_upsert(postgresql.insert(IdempotencyKey)),
    "sqlite": _build_key_upsert(sqlite.insert(IdempotencyKey)),
}
_KEY_QUERY = select(IdempotencyKey.fingerprint, IdempotencyKey.resource_id).where(_MATCHES_KEY)
_UPDATE_KEY = update(IdempotencyKey).where(_MATCHES_KEY)


@dataclass(frozen=True)
class IdempotencyContext:
    """The idempotency key of one request. The default has no key, so it always creates a resource."""

    key: str | None = None
    api_key_id: str = ""
    """Namespaces `key`, so that different clients' keys can't collide."""
    request_target: str = ""
    """The path and query. A retry must have the same target and the same body."""

    def create_resource_once(
        self, session: Session, body: BaseModel | bytes, table: type[Base], create_resource: Callable[[], str]
    ) -> str:
        """Return the id from `create_resource`, or the id stored earlier for this idempotency key.

        `body` is the request body, or its hash if it is large. The key commits atomically with the new row of
        `table`; a concurrent retry blocks on the INSERT until then. Raise 422 if the key was used for a
        different request, and 410 if its resource was deleted.
        """
        if self.key is None:
            return create_resource()
        fingerprint = self._compute_fingerprint(body)
        connection, key_parameters = (
            session.connection(),
            {"api_key_id": self.api_key_id, "key_text": self.key},
        )
        connection.execute(
            _INSERT_KEY_BY_DIALECT[connection.dialect.name],
            {"caller": self.api_key_id, "key": self.key, "fingerprint": fingerprint},
        )
        stored_fingerprint, resource_id = connection.execute(_KEY_QUERY, key_parameters).one()
        if stored_fingerprint != fingerprint:
            detail = f"Idempotency-Key {self.key!r} was used for a different request. Send a new key."
            raise ServiceError(422, "idempotency_key_reused", detail)
        if resource_id is None:
            resource_id = create_resource()
            connection.execute(_UPDATE_KEY, key_parameters | {"resource_id": resource_id})
        elif session.get(table, resource_id) is None:
            detail = (
                f"The first request with this Idempotency-Key created {resource_id}, which has since been "
                "deleted. To create it again, send a new key."
            )
            raise ServiceError(410, "idempotency_key_spent", detail)
        return resource_id

    def compute_request_hash(self, body: bytes) -> str | None:
        """Return a hash of the key, the request target and `body`, or None if the request has no key."""
        return None if self.key is None else self._compute_fingerprint(self.key.encode() + b"\0" + body)

    def _compute_fingerprint(self, body: BaseModel | bytes) -> str:
        """Return the SHA-256 hex digest of `self.request_target` and the request `body`."""
        if isinstance(body, BaseModel):
            # Round-trip through orjson to sort the keys: their order in a JSON object is insignificant.
            body = orjson.dumps(orjson.loads(body.model_dump_json()), option=orjson.OPT_SORT_KEYS)
        digest = hashlib.sha256(self.request_target.encode() + b"\0")
        digest.update(body)
        return digest.hexdigest()


def delete_expired_keys(session: Session) -> None:
    """Delete the idempotency keys older than `LIFETIME_SECONDS`."""
    session.execute(delete(IdempotencyKey).where(_IS_EXPIRED))


async def _get_idempotency_context(
    request: Request,
    key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            min_length=1,
            max_length=255,
            description="Any text. A retry with the same key within 24 hours creates nothing new.",
        ),
    ] = None,
) -> IdempotencyContext:
    """Build the context from the `Idempotency-Key` header, the API key id, the path and the query."""
    request_target = f"{request.scope['path']}?{sorted(request.query_params.multi_items())}"
    return IdempotencyContext(key, request.scope.get("key_id", ""), request_target)


IdempotencyDep = Annotated[IdempotencyContext, Depends(_get_idempotency_context)]
