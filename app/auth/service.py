"""Creating, listing and revoking keys. Only a key's hash is stored."""

import hashlib
import secrets
from collections.abc import Sequence

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.auth.scopes import KeyScope
from app.auth.tables import ApiKey
from app.core.database import build_now_expression, generate_id
from app.core.errors import ServiceError

KEY_PREFIX = "fw_"


def hash_secret(secret: bytes) -> str:
    """Return the SHA-256 hex digest of `secret`. Random secrets, unlike passwords, need no slow hash."""
    return hashlib.sha256(secret).hexdigest()


def create_key(session: Session, scope: KeyScope, name: str | None = None, **column_values: str) -> str:
    """Insert an API key with `scope` and the label `name`, and return its secret.

    The database stores the secret's hash and first characters. `column_values` set further `ApiKey` columns.
    """
    secret = KEY_PREFIX + secrets.token_hex(32)
    hint = secret[: len(KEY_PREFIX) + 6]
    session.add(
        ApiKey(
            id=generate_id("key"),
            digest=hash_secret(secret.encode()),
            hint=hint,
            name=name,
            scope=scope,
            **column_values,
        )
    )
    return secret


def has_created_keys(session: Session) -> bool:
    """Return whether any key, even a revoked one, came from `fitwell keys create` and not from `serve`."""
    return session.scalar(select(ApiKey.id).where(ApiKey.key_file.is_(None)).limit(1)) is not None


def list_keys(session: Session) -> Sequence[ApiKey]:
    """Return all keys, including revoked ones, oldest first."""
    return session.scalars(select(ApiKey).order_by(ApiKey.id)).all()


def revoke_key(session: Session, id_or_secret: str) -> str:
    """Revoke the key matching `id_or_secret` and return its id. Idempotent; raise 404 if none matches."""
    matches_key = (ApiKey.id == id_or_secret) | (ApiKey.digest == hash_secret(id_or_secret.encode()))
    key_id = session.scalar(select(ApiKey.id).where(matches_key))
    if key_id is None:
        raise ServiceError(404, "key_not_found", "There is no such key. `fitwell keys list` shows their ids.")
    session.execute(
        update(ApiKey)
        .where(matches_key, ApiKey.revoked_at.is_(None))
        .values(revoked_at=build_now_expression())
    )
    return key_id
