"""The log of alias changes and model deletions. It provides alias history and cache invalidation."""

from collections.abc import Sequence

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.models.tables import Change, Registry


def lock_registry(session: Session) -> None:
    """Lock the registry row until `session`'s transaction ends, to serialize name and alias changes.

    Call it before reading the versions or aliases that the transaction modifies.
    """
    session.execute(select(Registry.id).with_for_update())


def log_changes(session: Session, changes: Sequence[Change]) -> None:
    """Assign consecutive revision numbers to `changes` and add them to `session`."""
    change_count = len(changes)
    statement = (
        update(Registry).values(revision=Registry.revision + change_count).returning(Registry.revision)
    )
    last_revision = session.execute(statement).scalar_one()
    for revision, change in enumerate(changes, last_revision - change_count + 1):
        change.revision = revision
    session.add_all(changes)


def get_current_revision(session: Session) -> int:
    """Return the revision number of the latest change."""
    return session.execute(select(Registry.revision)).scalar_one()


def list_changes_after(session: Session, revision: int) -> Sequence[Change]:
    """Return the changes after `revision`, oldest first."""
    return session.scalars(select(Change).where(Change.revision > revision).order_by(Change.revision)).all()
