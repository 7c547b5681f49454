"""The JSON model format. A file is untrusted input, so its sections are validated against each other."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from engine.core.base_schema import Document
from engine.core.errors import EngineError
from engine.data.table import ColumnType
from engine.data.target import TargetEncoding
from engine.estimators.base import Estimator
from engine.estimators.registry import MODEL_KINDS
from engine.features.encoder import Encoder
from engine.features.text import MAX_TEXT_TERMS
from engine.features.variables import Variable
from engine.prediction.interval_model import IntervalModel
from engine.preprocessing.term_limits import check_term_count

_MAX_TERM_NAME_CHARACTERS = 200_000_000
# Above this, the errors are counted and not listed: pydantic can only list all of them.
_MAX_REPORTED_ERRORS = 1_000
# The opening bracket of a JSON array, or the first key of an object if it has no escapes.
_JSON_START = re.compile(rb'\s*+(?:\[|\{\s*+"([^"\\]{0,200})")')

ModelSections = tuple[Encoder, Estimator, TargetEncoding, IntervalModel | None]

_EstimatorDocument = reduce(or_, (kind.document_class for kind in MODEL_KINDS.values()))


class _FileHeader(BaseModel):
    """The keys that every version of the model file has. Other keys are ignored."""

    format: Literal["fitwell.model"]
    version: int


class ModelFile(Document):
    """A model file: the feature encoder, the estimator, the target encoding (`outcome`) and intervals."""

    format: Literal["fitwell.model"]
    version: Literal[1, 2]
    encoder: Encoder
    estimator: Annotated[_EstimatorDocument, Field(discriminator="kind")]  # type: ignore[valid-type]
    outcome: TargetEncoding
    intervals: IntervalModel | None = None


def serialize_model(
    encoder: Encoder, estimator: Estimator, target_encoding: TargetEncoding, intervals: IntervalModel | None
) -> bytes:
    """Serialise a model's components as JSON in the current file version."""
    file = ModelFile.model_construct(
        format="fitwell.model",
        version=2,
        encoder=encoder,
        estimator=estimator.to_document(),
        outcome=target_encoding,
        intervals=intervals,
    )
    return file.model_dump_json().encode()


def _read_model_file(text: bytes | str) -> ModelSections:
    """Parse the model file JSON `text` into its encoder, estimator, target encoding and interval model.

    Raise `ValueError` if it is malformed or its sections are inconsistent.
    """
    file = ModelFile.model_validate_json(text, strict=True)
    names = [
        file.outcome.target,
        *(model_input.name for model_input in file.encoder.inputs),
        *file.encoder.derive,
    ]
    _require_condition(not any("\0" in name for name in names), "a column name contains the character U+0000")
    _check_encoder(file.encoder)
    _check_target_encoding(file.outcome)
    if file.intervals:
        _check_interval_model(file.intervals, file.encoder, file.outcome)
    return file.encoder, _load_estimator(file), file.outcome, file.intervals


# A new file version adds its reader here. Readers of released versions are never removed.
# Version 2 only adds fields, whose defaults reproduce version 1's behaviour.
_READERS: dict[int, Callable[[bytes | str], ModelSections]] = {
    1: _read_model_file,
    2: _read_model_file,
}


def check_file_start(text: bytes) -> None:
    """Raise `EngineError` if the model file `text` is a JSON array or begins with an unknown key.

    Only the leading bytes are parsed.
    """
    if match := _JSON_START.match(text):
        if match[1] is None:
            raise _build_file_error("it is an array, not an object")
        if (key := match[1].decode(errors="replace")) not in ModelFile.model_fields:
            raise _build_file_error(f"{key}: unknown field")


def check_required_keys(text: bytes) -> None:
    """Raise `EngineError` if a required top-level key occurs nowhere in `text`, without parsing it.

    Validation would copy the entire document into the error for each missing field.
    """
    for name, field in ModelFile.model_fields.items():
        if field.is_required() and f'"{name}"'.encode() not in text:
            raise _build_file_error(f"{name}: this field is required")


def parse_model(text: bytes | str) -> ModelSections:
    """Return the encoder, estimator, target encoding and interval model in the model file `text`.

    Any supported file version is accepted. Raise `EngineError` if the file is invalid.
    """
    try:
        version = _FileHeader.model_validate_json(text, strict=True).version
        _require_condition(version in _READERS, f"version: {version} is not one of {list(_READERS)}")
        return _READERS[version](text)
    except ValidationError as error:
        reason = _describe_first_error(error)
    except (ValueError, EngineError) as error:
        reason = str(error)[:500]
    raise _build_file_error(reason)


def _describe_first_error(error: ValidationError) -> str:
    """Return the location and message of the first error in `error`.

    Above `_MAX_REPORTED_ERRORS` errors, return only their count.
    """
    if error.error_count() > _MAX_REPORTED_ERRORS:
        return f"it has {error.error_count():,} unknown or invalid fields"
    first_error = error.errors(include_input=False, include_url=False, include_context=False)[0]
    location = ".".join(map(str, first_error["loc"]))[:200]
    return f"{location}: {first_error['msg'][:300]}" if location else first_error["msg"]


def _build_file_error(reason: str) -> EngineError:
    """Return the `invalid_model` error for `reason`."""
    return EngineError(
        "invalid_model",
        f"The model file is invalid or unsupported ({reason.rstrip('.')}). Send an unchanged JSON export.",
    )


def _require_condition(condition: object, message: str) -> None:
    """Raise `ValueError` with `message` if `condition` is falsy."""
    if not condition:
        raise ValueError(message)


def _has_no_duplicates(elements: Iterable[object]) -> bool:
    """Return whether `elements` contains no duplicates."""
    values = list(elements)
    return len(set(values)) == len(values)


def _check_encoder(encoder: Encoder) -> None:
    """Raise `ValueError` if the inputs, formulas, variables and terms of `encoder` are inconsistent."""
    _require_condition(
        _has_no_duplicates(model_input.name for model_input in encoder.inputs),
        "`encoder.inputs` contains a duplicate name",
    )
    for model_input in encoder.inputs:
        minimum, maximum = model_input.minimum, model_input.maximum
        _require_condition(
            minimum == maximum if minimum is None or maximum is None else minimum <= maximum,
            f"input {model_input.name!r}: `minimum` ({minimum}) and `maximum` ({maximum}) must both be null, "
            "or satisfy minimum <= maximum",
        )
        is_text = isinstance(model_input.typical, str)
        _require_condition(
            model_input.typical is None or is_text == (model_input.type == "category"),
            f"input {model_input.name!r}: `typical` must be a string for a category and a number otherwise",
        )
        _require_condition(
            model_input.type != "boolean" or model_input.typical in (None, 0, 1),
            f"input {model_input.name!r}: `typical` must be 0, 1 or null for a boolean",
        )
    types: dict[str, ColumnType] = {model_input.name: model_input.type for model_input in encoder.inputs}
    types |= {name: formula.type for name, formula in encoder.derivations.formulas.items()}
    _check_variables(encoder, types)
    offset_columns = [name for name in (encoder.offset, encoder.exposure) if name is not None]
    _require_condition(
        all(types.get(name) in ("number", "boolean") for name in offset_columns),
        "`encoder.offset` and `encoder.exposure` must name numeric or boolean columns",
    )
    _check_text_variables(encoder, types)
    used_columns = encoder.derivations.find_dependencies(
        [
            *(variable.column for variable in (*encoder.numbers, *encoder.categories)),
            *(text.column for text in encoder.texts),
            *offset_columns,
        ]
    )
    _require_condition(
        used_columns == types.keys(), "`encoder.inputs` or `encoder.derive` contains an unused column"
    )
    if encoder.is_ordinal:
        coding = f"`encoder.coding: {encoder.coding}`"
        _require_condition(
            not (encoder.bases or encoder.interactions), f"{coding} allows no bases or interactions"
        )
        _require_condition(not encoder.texts, f"{coding} allows no texts")
        has_all_levels = all(category.whole and category.alone for category in encoder.categories)
        _require_condition(
            has_all_levels, f"{coding} needs `whole` and `alone` to be true for every category"
        )
    else:
        _check_generated_terms(encoder)
    _require_condition(
        _estimate_term_name_length(encoder) <= _MAX_TERM_NAME_CHARACTERS,
        f"the term names exceed the limit of {_MAX_TERM_NAME_CHARACTERS:,} characters in total",
    )
    _require_condition(
        len(encoder.centres) == len(encoder.dense_terms), "`encoder.centres` needs one value per dense term"
    )


def _check_variables(encoder: Encoder, types: dict[str, ColumnType]) -> None:
    """Raise `ValueError` if a variable of `encoder` is duplicated, malformed or inconsistent with `types`."""

    def has_valid_source_type(variable: Variable, allowed_types: tuple[ColumnType, ...]) -> bool:
        """Return whether `variable`'s column has one of `allowed_types`, or is a datetime for a date part."""
        return types.get(variable.column) in (("datetime",) if variable.part else allowed_types)

    variables = (*encoder.numbers, *encoder.categories)
    _require_condition(
        _has_no_duplicates((variable.column, variable.part) for variable in variables),
        "`encoder.numbers` and `encoder.categories` encode the same column and `part` twice",
    )
    for number in encoder.numbers:
        _require_condition(
            has_valid_source_type(number, ("number",)),
            f"variable {number.name!r}: `column` must name a number, or a datetime if `part` is set",
        )
        _require_condition(
            number.minimum <= number.fill <= number.maximum,
            f"variable {number.name!r}: `fill` ({number.fill}) must be between `minimum` ({number.minimum}) "
            f"and `maximum` ({number.maximum})",
        )
    for category in encoder.categories:
        name = category.name
        _require_condition(
            has_valid_source_type(category, ("number", "category", "boolean")),
            f"variable {name!r}: `column` must name a number, category or boolean, "
            "or a datetime if `part` is set",
        )
        source_type = types[category.column]
        _require_condition(
            (source_type == "boolean") == bool(category.words),
            f"variable {name!r}: `words` must be set for a boolean column, and only for one",
        )
        if source_type != "category":
            level_values = np.fromiter(category.get_index_by_value(source_type), np.float64)
            _require_condition(
                np.isfinite(level_values).all(), f"variable {name!r}: `levels` must be finite numbers"
            )


def _check_text_variables(encoder: Encoder, types: dict[str, ColumnType]) -> None:
    """Raise `ValueError` unless `encoder.texts` are distinct categories in `types`, within the term limit."""
    names = [text.column for text in encoder.texts]
    _require_condition(
        _has_no_duplicates([*names, *encoder.category_index_by_column])
        and all(types.get(name) == "category" for name in names),
        "each of `encoder.texts` must name a different category column that is not in `encoder.categories`",
    )
    _require_condition(
        encoder.text_term_count <= MAX_TEXT_TERMS,
        f"`encoder.texts` have {encoder.text_term_count:,} terms, and the limit is {MAX_TEXT_TERMS:,}",
    )


def _check_generated_terms(encoder: Encoder) -> None:
    """Raise an error if a basis or interaction of `encoder` is invalid, or they have too many terms."""
    numeric_columns = {variable.column for variable in encoder.numbers if not variable.part}
    for basis in encoder.bases:
        is_valid = (
            basis.is_fitted()
            and numeric_columns.issuperset(basis.columns)
            and _has_no_duplicates(basis.columns)
        )
        _require_condition(
            is_valid,
            "each of `encoder.bases` must have fitted knots or centres, and distinct numeric `columns`",
        )
    pairs = [interaction.columns for interaction in encoder.interactions]
    valid_columns = numeric_columns | encoder.category_index_by_column.keys()
    _require_condition(
        all(a != b and a in valid_columns and b in valid_columns for a, b in pairs),
        "each of `encoder.interactions` must name two different encoded columns",
    )
    _require_condition(
        _has_no_duplicates(map(frozenset, pairs)), "`encoder.interactions` contains a duplicate pair"
    )
    # Count the terms before generating them, since a short file can describe billions.
    level_counts = {
        variable.column: max(len(variable.levels) - 1, 1)
        for variable in encoder.categories
        if not variable.part
    }
    check_term_count({}, encoder.bases, pairs, level_counts)


def _estimate_term_name_length(encoder: Encoder) -> int:
    """Estimate the total length of all term names, in characters, without building them.

    The names repeat column names and levels, so they can be far larger than the file.
    """

    def measure_term_names(name: str, levels: Sequence[str]) -> tuple[int, int]:
        """Return the count and total name length of the terms of column `name`, one for each of `levels`."""
        return len(levels), len(levels) * len(name) + sum(map(len, levels))

    total_length = sum(
        measure_term_names(category.name, category.levels)[1] for category in encoder.categories
    )
    total_length += sum(basis.count_terms() * max(map(len, basis.columns)) for basis in encoder.bases)
    total_length += sum(measure_term_names(text.column, text.terms)[1] for text in encoder.texts)
    levels = {
        name: encoder.categories[index].levels for name, index in encoder.category_index_by_column.items()
    }
    for pair in encoder.interactions:
        (first_count, first_length), (second_count, second_length) = (
            measure_term_names(name, levels.get(name, [""])) for name in pair.columns
        )
        total_length += first_length * second_count + second_length * first_count
    return total_length


def _check_target_encoding(target_encoding: TargetEncoding) -> None:
    """Raise `ValueError` if the classes, bounds or residual quantiles of `target_encoding` are invalid."""
    classes = target_encoding.classes
    _require_condition(
        len(classes) != 1 and _has_no_duplicates(classes),
        "`outcome.classes` must be empty, or have two or more distinct classes",
    )
    _require_condition(
        all(abs(label) < 2**63 for label in classes if isinstance(label, int)),
        "an integer in `outcome.classes` must have a magnitude below 2**63",
    )
    _require_condition(
        target_encoding.positive is None or len(classes) == 2,
        f"`outcome.positive` needs two classes, but there are {len(classes)}",
    )
    is_numeric = (
        target_encoding.transform
        or target_encoding.residual_quantiles
        or (target_encoding.low, target_encoding.high) != (None, None)
    )
    _require_condition(
        not (classes and is_numeric),
        "`outcome.classes` can't be combined with `transform`, `low`, `high` or `residual_quantiles`",
    )
    _require_condition(
        target_encoding.low is None
        or target_encoding.high is None
        or target_encoding.low <= target_encoding.high,
        f"`outcome.low` ({target_encoding.low}) is greater than `outcome.high` ({target_encoding.high})",
    )
    quantiles = target_encoding.residual_quantiles
    _require_condition(
        len(quantiles) != 1 and all(a <= b for a, b in pairwise(quantiles)),
        "`outcome.residual_quantiles` must be empty, or have two or more values in ascending order",
    )


def _check_interval_model(
    intervals: IntervalModel, encoder: Encoder, target_encoding: TargetEncoding
) -> None:
    """Raise `ValueError` if `intervals` belongs to a classifier, or reads a variable that the model lacks."""
    _require_condition(not target_encoding.classes, "`outcome.classes` can't be combined with `intervals`")
    if weights := intervals.weights:
        _require_condition("\0" not in weights.name, "`intervals.weights.name` contains the character U+0000")
        _require_condition(
            weights.type in ("number", "boolean"), "`intervals.weights.type` must be number or boolean"
        )
    for term in intervals.terms:
        if term.source == "coded":
            group = encoder.groups[term.index] if term.index < len(encoder.groups) else None
            is_valid = group is not None and len(term.factors) == len(group.names) + 2
        elif term.source == "dense":
            is_valid = term.index < len(encoder.dense_terms)
        else:
            is_valid = term.source == "prediction" or intervals.weights is not None
        _require_condition(
            is_valid, f"`intervals.terms` has a `{term.source}` term ({term.index}) that the model lacks"
        )


def _load_estimator(file: ModelFile) -> Estimator:
    """Build the estimator of `file`. Raise `ValueError` if its kind can't use the file's encoder."""
    encoder = file.encoder
    document: Any = file.estimator
    kind = MODEL_KINDS[document.kind]
    encoding = kind.spec_class.encoding
    _require_condition(
        encoder.is_ordinal == encoding.is_ordinal,
        f"`encoder.coding: {encoder.coding}` is not supported by `estimator.kind: {kind.name}`",
    )
    _require_condition(
        encoding.allows_offset or (encoder.offset is None and encoder.exposure is None),
        f"`estimator.kind: {kind.name}` allows no offset or exposure",
    )
    return kind.estimator_class.from_document(document, encoder, file.outcome)
