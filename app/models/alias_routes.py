"""The /models/{name}/aliases routes. A change commits and refreshes the local cache before the response."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from app.api.dependencies import USES_DISK_RESERVE, ResourcesDep, SessionDep
from app.api.pagination import CURSOR_DESCRIPTION, Limit, Page
from app.models import aliases
from app.models.cache import CacheDep
from app.models.references import ALIAS_PATTERN, NAME_PATTERN, build_not_found_error, has_versions
from app.models.schemas import AliasChange, AliasGuard, AliasMove, AliasView

router = APIRouter(prefix="/{name}/aliases")

Name = Annotated[str, Path(pattern=f"^{NAME_PATTERN}$", examples=["demand"])]
AliasName = Annotated[str, Path(pattern=f"^{ALIAS_PATTERN}$", examples=["live"])]
# The examples that modify an alias use `canary`, because later examples need `live`.
CanaryAliasName = Annotated[str, Path(pattern=f"^{ALIAS_PATTERN}$", examples=["canary"])]
AliasNameWithoutExample = Annotated[str, Path(pattern=f"^{ALIAS_PATTERN}$")]


@router.get("")
def list_aliases(
    name: Name,
    session: SessionDep,
    limit: Limit = 50,
    cursor: Annotated[str | None, Query(pattern=f"^{ALIAS_PATTERN}$", description=CURSOR_DESCRIPTION)] = None,
) -> Page[AliasView]:
    """List a model name's aliases in alphabetical order."""
    if not has_versions(session, name):
        raise build_not_found_error(f"There is no model named {name!r}. GET /api/v1/models lists them.")
    alias_rows = aliases.list_aliases(session, name, limit + 1, cursor)
    next_cursor = alias_rows[limit - 1].alias if len(alias_rows) > limit else None
    return Page(
        items=[AliasView.model_validate(alias) for alias in alias_rows[:limit]], next_cursor=next_cursor
    )


@router.get("/{alias}")
def get_alias(name: Name, alias: AliasName, session: SessionDep) -> AliasView:
    """Return the version that an alias points to."""
    return AliasView.model_validate(aliases.get_alias(session, name, alias))


@router.put("/{alias}")
def set_alias(
    name: Name, alias: CanaryAliasName, move: AliasMove, resources: ResourcesDep, cache: CacheDep
) -> AliasView:
    """Point an alias at a version. It applies at once in this process, and within a second in others."""
    with cache.refresh_after_commit(resources.database.begin_write()) as session:
        return AliasView.model_validate(
            aliases.set_alias(session, name, alias, move.version, move.expected_version)
        )


@router.post("/{alias}/rollback")
def roll_back_alias(
    name: Name,
    alias: AliasNameWithoutExample,
    resources: ResourcesDep,
    cache: CacheDep,
    guard: AliasGuard | None = None,
) -> AliasView:
    """Restore the alias's previous version. Each further call goes back one more version."""
    with cache.refresh_after_commit(resources.database.begin_write()) as session:
        expected_version = guard.expected_version if guard else None
        return AliasView.model_validate(aliases.roll_back_alias(session, name, alias, expected_version))


@router.get("/{alias}/history")
def get_alias_history(
    name: Name,
    alias: AliasName,
    session: SessionDep,
    limit: Limit = 50,
    cursor: Annotated[str | None, Query(pattern="^[0-9]{1,15}$", description=CURSOR_DESCRIPTION)] = None,
) -> Page[AliasChange]:
    """List the alias's changes, newest first. The history remains after the alias is deleted."""
    alias_changes = aliases.list_alias_changes(
        session, name, alias, limit + 1, int(cursor) if cursor else None
    )
    if not alias_changes and cursor is None:
        raise aliases.build_alias_not_found_error(name, alias)
    next_cursor = str(alias_changes[limit - 1].revision) if len(alias_changes) > limit else None
    return Page(
        items=[AliasChange.model_validate(alias_change) for alias_change in alias_changes[:limit]],
        next_cursor=next_cursor,
    )


@router.delete("/{alias}", status_code=204, dependencies=USES_DISK_RESERVE)
def delete_alias(name: Name, alias: CanaryAliasName, resources: ResourcesDep, cache: CacheDep) -> None:
    """Delete an alias. The model that it points to is not deleted."""
    with cache.refresh_after_commit(resources.database.begin_write()) as session:
        aliases.delete_alias(session, name, alias)
