"""Selection of a spec's text columns: those that it names, or by default the features that are prose."""

from collections.abc import Iterable, Mapping

from engine.core.errors import EngineError
from engine.data.column_names import format_names
from engine.data.table import ColumnInfo
from engine.spec.base import raise_invalid_spec
from engine.spec.results import Diagnostic
from engine.spec.splits import NoValidation
from engine.spec.training import TrainingSpec


def select_text_columns(
    spec: TrainingSpec, eligible_columns: Iterable[str], columns: Mapping[str, ColumnInfo]
) -> tuple[list[str], list[Diagnostic]]:
    """Return the columns to encode as free text, and a diagnostic if they were detected automatically.

    They are `spec.text` or, if that is None, are detected among `eligible_columns`. Raise `EngineError` if
    `spec.text` names a column that the model can't use as text.
    """
    conflict = spec.model.find_text_conflict(
        not isinstance(spec.validation, NoValidation), is_default=spec.text is None
    )
    field_by_category = {
        name: field
        for field, names in (
            ("categorical", spec.categorical),
            ("reference", spec.reference),
            ("interactions", [name for pair in spec.interactions for name in pair]),
        )
        for name in names
    }
    if spec.text is not None:
        if spec.text and conflict:
            raise_invalid_spec(f"`text` can't be used, because {conflict}.")
        for name in spec.text:
            if columns[name].type != "category":
                raise EngineError(
                    "wrong_column_type",
                    f"`text` can't use {name!r}, a {columns[name].type} column. It must be of type category.",
                )
            if field := "exclude" if name in spec.exclude else field_by_category.get(name):
                raise_invalid_spec(f"{name!r} is in both `text` and `{field}`. Remove it from one of them.")
        return spec.text, []
    names = [name for name in eligible_columns if columns[name].is_prose and name not in field_by_category]
    if not names:
        return [], []
    message = (
        f"The words of the prose in {format_names(names)} are not used, because {conflict}."
        if conflict
        else f"The prose in {format_names(names)} is used as text: its words and word pairs are terms, under "
        "a searched penalty. The model has no standard errors, and exports only as JSON. To train without "
        "it, set `text: []`."
    )
    diagnostic = Diagnostic(code="text_column", severity="info", message=message, columns=names)
    return [] if conflict else names, [diagnostic]
