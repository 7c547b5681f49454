"""The base class and validation helpers of the engine's JSON documents."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, GetCoreSchemaHandler, WithJsonSchema
from pydantic_core import CoreSchema

_UNION_MEMBER = re.compile(r"constrained-\w+|(list|literal)\[.*\]")
# The `kind` tags of each discriminated union, by field name. Filled as `Document` subclasses are defined.
_KINDS_BY_FIELD: defaultdict[str, set[str]] = defaultdict(set)


def _enable_fail_fast(schema: Any) -> None:
    """Set `fail_fast` on every collection nested in the core `schema`, in place."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "set", "frozenset", "dict"):
            schema["fail_fast"] = True
        schema = [child for key, child in schema.items() if key not in ("default", "metadata")]
    if isinstance(schema, list | tuple):
        for child in schema:
            _enable_fail_fast(child)


class Document(BaseModel):
    """An immutable model that rejects unknown fields and NaN, and serialises by alias (`lambda`)."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Register the `kind` tags of the subclass's union fields, for `format_field_path`."""
        for name, field in cls.model_fields.items():
            if len(kinds := list(_iter_kind_annotations(field.annotation))) > 1:
                _KINDS_BY_FIELD[name].update(*map(get_args, kinds))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler, /) -> CoreSchema:
        """Return the core schema of `source`, set to stop validating a collection at its first invalid item.

        This bounds memory use, because each validation error occupies about a kilobyte.
        """
        schema = handler(source)
        _enable_fail_fast(handler.resolve_ref_schema(schema))
        return schema


def _iter_kind_annotations(annotation: Any) -> Iterator[Any]:
    """Yield the annotation of the `kind` field of every document type nested in `annotation`."""
    if kind := getattr(annotation, "__pydantic_fields__", {}).get("kind"):
        yield kind.annotation
    for argument in get_args(annotation):
        yield from _iter_kind_annotations(argument)


def format_field_path(location: Sequence[int | str]) -> str:
    """Format a pydantic error `location` as a path such as `basis[0].degree`, without union tags."""
    path = ""
    kinds: Collection[str] = ()
    for segment in location:
        if isinstance(segment, int):
            path += f"[{segment}]"
            continue
        if not (segment in kinds or (path and _UNION_MEMBER.fullmatch(segment))):
            path += f".{segment:.100}"
        kinds = _KINDS_BY_FIELD.get(segment, ())
    return path.lstrip(".")


def build_enum_validator(names: Collection[str]) -> AfterValidator:
    """Return a pydantic validator that accepts only the strings in `names`.

    `names` is read at validation time, so it may be a registry that gains entries later.
    """

    def check_name(name: str) -> str:
        """Return `name`, or raise `ValueError` if it is not in `names`."""
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}")
        return name

    return AfterValidator(check_name)


def build_enum_schema(names: Collection[str]) -> WithJsonSchema:
    """Return an annotation that documents a string field as an enum of `names` in JSON Schema."""
    return WithJsonSchema({"type": "string", "enum": list(names)})
