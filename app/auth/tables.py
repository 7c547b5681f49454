"""The `api_keys` table."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from app.core.database import Base, build_now_expression


class ApiKey(Base):
    """An API key's digest and metadata.

    Rows are never deleted: a key from `keys create`, even if revoked, disables `--no-auth` and the creation
    of local keys.
    """

    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    hint: Mapped[str]
    """The key's first characters, which identify it in `keys list`."""
    name: Mapped[str | None]
    scope: Mapped[str]
    created_at: Mapped[datetime] = mapped_column(default=build_now_expression())
    revoked_at: Mapped[datetime | None]
    key_file: Mapped[str | None]
    """`host:path` of the `local.key` that stores the key. Null for a key from `keys create`."""
    database_fingerprint: Mapped[str | None]
    """Set with `key_file`. In a restored copy, it differs from the database's current fingerprint."""
