"""Database operations on aliases: read, set, roll back, delete and list changes."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from app.core.database import build_now_expression
from app.core.errors import ServiceError
from app.models.change_log import lock_registry, log_changes
from app.models.references import LIVE, resolve_model
from app.models.schemas import ChangeReason, Promotion
from app.models.tables import Alias, Change, Model

_ALIASES_QUERY = (
    select(Alias.model_id, Alias.alias)
    .where(Alias.model_id.in_(bindparam("model_ids", expanding=True)))
    .order_by(Alias.alias)
)


def get_alias(session: Session, name: str, alias: str) -> Alias:
    """Return the row of `name`@`alias`, or raise 404."""
    alias_row = session.get(Alias, (name, alias))
    if alias_row is None:
        raise build_alias_not_found_error(name, alias)
    return alias_row


def build_alias_not_found_error(name: str, alias: str) -> ServiceError:
    """Return the 404 error for an `alias` that the model `name` doesn't have."""
    detail = f"{name!r} has no alias {alias!r}. GET /api/v1/models/{name}/aliases lists its aliases."
    return ServiceError(404, "alias_not_found", detail)


def list_aliases(
    session: Session, name: str, max_count: int = 1000, after_alias: str | None = None
) -> Sequence[Alias]:
    """Return up to `max_count` aliases of `name` that sort after `after_alias`, in alphabetical order."""
    query = select(Alias).where(Alias.name == name, Alias.alias > (after_alias or ""))
    return session.scalars(query.order_by(Alias.alias).limit(max_count)).all()


def get_aliases_by_model(session: Session, model_ids: Collection[str]) -> defaultdict[str, list[str]]:
    """Return the sorted alias names of each of `model_ids`, keyed by model id."""
    aliases_by_model = defaultdict(list)
    for model_id, alias in session.execute(_ALIASES_QUERY, {"model_ids": list(model_ids)}):
        aliases_by_model[model_id].append(alias)
    return aliases_by_model


def set_alias(
    session: Session, name: str, alias: str, version: int, expected_version: int | None = None
) -> Alias:
    """Point `alias` at `version` of the model `name`, and return the alias's row.

    Raise 404 if there is no such version, or 409 if `expected_version` is set and differs from the alias's
    current version.
    """
    lock_registry(session)
    model = resolve_model(session, f"{name}@{version}")
    current_alias = session.get(Alias, (name, alias))
    _check_expected_version(current_alias, expected_version)
    if current_alias is not None and current_alias.model_id == model.id:
        return current_alias
    return assign_alias(session, alias, model, "set")


def find_previous_change(session: Session, alias_row: Alias) -> Change | None:
    """Return the change that a rollback of `alias_row` would restore, or None if there is none."""
    replaced_revision = session.get_one(Change, alias_row.set_by).replaces
    return None if replaced_revision is None else session.get_one(Change, replaced_revision)


def roll_back_alias(session: Session, name: str, alias: str, expected_version: int | None = None) -> Alias:
    """Point `name`@`alias` at its previous version, and return the alias's row.

    Repeated calls restore earlier versions. Raise 409 if `expected_version` is set and differs from the
    current version, or if the previous version is absent or deleted.
    """
    lock_registry(session)
    current_alias = get_alias(session, name, alias)
    _check_expected_version(current_alias, expected_version)
    previous_change = find_previous_change(session, current_alias)
    if previous_change is None:
        detail = f"{name}@{alias} had no version before {current_alias.version}. Choose one with PUT."
        raise ServiceError(409, "nothing_to_roll_back", detail)
    model = session.get(Model, previous_change.model_id)
    if model is None:
        detail = (
            f"The previous version of {name}@{alias}, {previous_change.version}, is deleted. "
            "Choose a version with PUT."
        )
        raise ServiceError(409, "nothing_to_roll_back", detail)
    alias_row = assign_alias(session, alias, model, "rolled_back")
    alias_row.set_by = previous_change.revision
    return alias_row


def delete_alias(session: Session, name: str, alias: str) -> None:
    """Delete `name`@`alias` and log the change. Raise 404 if it doesn't exist."""
    lock_registry(session)
    current_alias = get_alias(session, name, alias)
    log_changes(
        session, [Change(name=name, alias=alias, previous_version=current_alias.version, reason="deleted")]
    )
    session.delete(current_alias)


def assign_alias(session: Session, alias: str, model: Model, reason: ChangeReason) -> Alias:
    """Point `alias` at `model`, log the change with `reason`, and return the alias's row.

    The caller must have called `lock_registry`.
    """
    assert model.version is not None
    alias_row = session.get(Alias, (model.name, alias)) or Alias(name=model.name, alias=alias)
    alias_change = Change(
        name=model.name, alias=alias, model_id=model.id, version=model.version, reason=reason
    )
    alias_change.previous_version, alias_change.replaces = alias_row.version, alias_row.set_by
    log_changes(session, [alias_change])
    alias_row.model_id, alias_row.version = model.id, model.version
    alias_row.set_by, alias_row.updated_at = alias_change.revision, build_now_expression()
    session.add(alias_row)
    session.flush()
    return alias_row


def apply_promotion(session: Session, model: Model, promotion: Promotion) -> None:
    """Point the alias `live` at `model` if `promotion.promoted`, and log the decision in either case.

    The caller must have called `lock_registry`.
    """
    if promotion.promoted:
        alias_change = session.get_one(Change, assign_alias(session, LIVE, model, "promoted").set_by)
    else:
        alias_change = Change(name=model.name, alias=LIVE, reason="refused")
        if alias_row := session.get(Alias, (model.name, LIVE)):
            alias_change.model_id = alias_row.model_id
            alias_change.version = alias_change.previous_version = alias_row.version
        log_changes(session, [alias_change])
    alias_change.candidate_version, alias_change.promotion = model.version, promotion.model_dump(mode="json")


def list_alias_changes(
    session: Session, name: str, alias: str, max_count: int, before_revision: int | None
) -> Sequence[Change]:
    """Return up to `max_count` changes of `name`@`alias` that precede `before_revision`, newest first."""
    query = select(Change).where(Change.name == name, Change.alias == alias)
    if before_revision is not None:
        query = query.where(Change.revision < before_revision)
    return session.scalars(query.order_by(Change.revision.desc()).limit(max_count)).all()


def _check_expected_version(current_alias: Alias | None, expected_version: int | None) -> None:
    """Raise 409 unless `expected_version` is None or the version of `current_alias` (0 if it is None)."""
    if expected_version is not None and expected_version != (current_alias.version if current_alias else 0):
        state = f"is at version {current_alias.version}" if current_alias else "is not set"
        detail = f"The alias {state}, but `expected_version` is {expected_version}. Read it again and retry."
        raise ServiceError(409, "alias_conflict", detail)
