"""Parsing and resolution of model references: an id, `name@3`, `name@alias`, or `name` for `name@live`."""

import re
from typing import Annotated

from fastapi import Path
from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from app.core.errors import ServiceError
from app.models.tables import Alias, Model

LIVE = "live"
ID_PREFIX = "mdl"
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}"
ALIAS_PATTERN = r"[A-Za-z][A-Za-z0-9_.-]{0,49}"
_REF_PATTERN = re.compile(
    rf"(?P<name>{NAME_PATTERN})(?:@(?:(?P<version>[1-9][0-9]{{0,14}})|(?P<alias>{ALIAS_PATTERN})))?"
)
_ID_QUERY = select(Model).where(Model.id == bindparam("id"))
_VERSION_QUERY = select(Model).where(Model.name == bindparam("name"), Model.version == bindparam("version"))
_ALIAS_QUERY = (
    select(Model).join(Alias).where(Alias.name == bindparam("name"), Alias.alias == bindparam("alias"))
)

_REF_DESCRIPTION = "A model's id, `name@3`, `name@alias`, or `name` for `name@live`."
Ref = Annotated[str, Path(description=_REF_DESCRIPTION, examples=["demand"])]
# For operations that would fail on the example model.
RefWithoutExample = Annotated[str, Path(description=_REF_DESCRIPTION)]


class UnknownModelError(ServiceError):
    """A 404 for a reference whose `name` has no version. Its first training job may be pending."""

    def __init__(self, ref: str, name: str) -> None:
        super().__init__(404, "model_not_found", f"There is no model {ref!r}. GET /api/v1/models lists them.")
        self.name = name


def get_alias_refs(name: str, alias: str) -> tuple[str, ...]:
    """Return all references equivalent to `name`@`alias`. For `live`, that includes the bare name."""
    return (name, f"{name}@{alias}") if alias == LIVE else (f"{name}@{alias}",)


def is_alias(ref: str) -> bool:
    """Return whether `ref` resolves through an alias rather than an id or a version number."""
    return not ref.startswith(f"{ID_PREFIX}_") and not ref.partition("@")[2].isdigit()


def resolve_model(session: Session, ref: str) -> Model:
    """Return the model row for `ref`, or raise a 404 that identifies the unknown name, version or alias."""
    match = _REF_PATTERN.fullmatch(ref)
    if match is None:
        raise build_not_found_error(
            f"{ref[:120]!r} is not a model's id, `name`, `name@version` or `name@alias`."
        )
    name, version, alias = match["name"], match["version"], match["alias"] or LIVE
    if version:
        model = session.scalar(_VERSION_QUERY, {"name": name, "version": int(version)})
    elif is_alias(ref):
        model = session.scalar(_ALIAS_QUERY, {"name": name, "alias": alias})
    else:
        model = session.scalar(_ID_QUERY, {"id": ref})
    if model is not None:
        return model
    if not has_versions(session, name):
        raise UnknownModelError(ref, name)
    if version:
        raise build_not_found_error(
            f"{name!r} has no version {version}. GET /api/v1/models?name={name} lists them."
        )
    raise build_not_found_error(
        f"{name!r} has no alias {alias!r}. Set it: PUT /api/v1/models/{name}/aliases/{alias}."
    )


def has_versions(session: Session, name: str) -> bool:
    """Return whether any stored model has the name `name`."""
    return session.scalar(select(Model.id).where(Model.name == name).limit(1)) is not None


def build_not_found_error(detail: str) -> ServiceError:
    """Return a 404 `model_not_found` error with `detail`."""
    return ServiceError(404, "model_not_found", detail)
