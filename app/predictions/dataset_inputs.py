"""Binding of a model's inputs to a stored dataset's columns, from their metadata alone.

Upload infers column types without a model. A column's stored values are used if the model would parse its
text in the same way. Otherwise the text is reread from the source file.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from app.core.errors import ServiceError
from app.datasets.stored_dataset import StoredDataset
from app.datasets.tables import Dataset
from app.ingest.values.cells import is_unit_accepted
from app.predictions.input_reader import InputReader
from app.predictions.input_values import describe_unit_conflict
from engine.data.column_names import format_names
from engine.data.table import ColumnInfo
from engine.data.value_tokens import MISSING_TOKENS
from engine.features.inputs import Input
from engine.formulas.operations import SECONDS_PER_DAY
from engine.prediction.predictor import Predictor


@dataclass(frozen=True)
class ColumnBinding:
    """A model input, and the dataset column `name` that supplies it."""

    model_input: Input
    name: str
    needs_source_text: bool
    time_name: str | None = None
    """For a datetime input, the name of the dataset column that has its time of day."""
    is_displayed_percent: bool = False
    """Whether the stored values are a workbook's displayed percentages, and the model expects fractions."""


def bind_inputs(predictor: Predictor, reader: InputReader, dataset: StoredDataset) -> list[ColumnBinding]:
    """Return the binding of each input of `predictor` to a column of `dataset`, in input order.

    `reader` matches the names. Raise a 422 if a column or a required time of day is absent, or a unit
    differs.
    """
    columns, encoder = dataset.schema.columns, predictor.encoder
    reader.check_headerless_width(next(iter(columns.values())).value_format.headerless_width)
    matches, bindings = reader.match_names(columns), []
    hour_columns = {
        variable.column for variable in (*encoder.categories, *encoder.numbers) if variable.part == "hour"
    }
    hour_columns.update(*(formula.dependencies for formula in encoder.derivations.formulas.values()))
    for model_input, name in zip(predictor.inputs, reader.require_columns(columns), strict=True):
        trained_time_name = model_input.spelling.time_column
        time_name = matches.get(trained_time_name) if trained_time_name and dataset.source else None
        if time_name is None and (trained_time_name or model_input.name in hour_columns):
            time_name = columns[name].value_format.time_column
        if trained_time_name and time_name is None and _has_only_dates(columns[name]):
            detail = (
                f"The model needs the time of day, but {name!r} has only dates. Include the times in it, or "
                f"in an adjacent column named {trained_time_name!r}."
            )
            raise ServiceError(422, "missing_input", detail)
        bindings.append(bind_column(model_input, dataset, name, time_name))
    return bindings


def bind_column(
    model_input: Input, dataset: StoredDataset, name: str, time_name: str | None = None
) -> ColumnBinding:
    """Return the binding of `model_input` to the column `name` of `dataset`.

    `time_name` is the column with the time of day of a date. Raise a 422 if the units differ.
    """
    column, source, expected_format = dataset.schema.columns[name], dataset.source, model_input.spelling
    is_displayed_percent = False
    if column.type == model_input.type == "number" and not is_unit_accepted(
        column.value_format.unit, expected_format
    ):
        is_displayed_percent = bool(
            source
            and source.is_workbook
            and expected_format.unit is None
            and expected_format.workbook_percent == "stored"
        )
        if source and not (is_displayed_percent or name in source.forced_columns):
            detail = (
                f"{name!r} {describe_unit_conflict(model_input)} Convert the column, or reparse the dataset "
                f"with `types={name}:number` to use its numbers as they are written."
            )
            raise ServiceError(422, "wrong_type", detail)
    is_text_required = source is not None and _is_source_text_required(model_input, dataset, name, time_name)
    return ColumnBinding(model_input, name, is_text_required, time_name, is_displayed_percent)


def _is_source_text_required(
    model_input: Input, dataset: StoredDataset, name: str, time_name: str | None
) -> bool:
    """Return whether column `name` of `dataset` must be parsed again from the uploaded file's text.

    That is so if parsing the text for `model_input` may produce values other than the stored ones.
    `time_name` is the column whose time of day is added to a date, if any.
    """
    column, source = dataset.schema.columns[name], dataset.source
    expected_format, stored_format = model_input.spelling, column.value_format
    assert source is not None
    if name in source.native_columns:
        return False
    if column.type == "category":
        # The stored text has native numbers with a decimal point, and lacks a separate column's times.
        has_different_decimal_mark = (
            model_input.type == "number" and expected_format.decimal_mark == "," and not source.separator
        )
        return has_different_decimal_mark or time_name is not None
    if column.type != model_input.type:
        return True
    if column.type == "number":
        return not source.options.decimal_mark and stored_format.decimal_mark != expected_format.decimal_mark
    if column.type == "boolean":
        return False
    # Without a stored order, every date is valid in only one order, or the same in both.
    date_orders = {expected_format.date_order, stored_format.date_order} - {None}
    has_different_date_order = len(date_orders) > 1 and not source.options.date_order
    has_different_time_zone = name in dataset.zoned_columns and expected_format.utc_offset_minutes not in (
        None,
        stored_format.utc_offset_minutes,
    )
    return (
        has_different_date_order
        or has_different_time_zone
        or stored_format.time_column != time_name
        or stored_format.clock_only != expected_format.clock_only
    )


def require_inputs(predictor: Predictor, dataset_row: Dataset) -> None:
    """Raise a 422 if the dataset lacks an input of `predictor`, or information that the input needs.

    Only a dataset from 0.1.0, which has no source file, can have lost information: text that became missing
    values, or local times that became UTC.
    """
    dataset = dataset_row.to_stored_dataset()
    bindings = bind_inputs(predictor, InputReader(predictor), dataset)
    if dataset.source is None:
        _require_lossless_columns(predictor, dataset_row, bindings)


def _require_lossless_columns(
    predictor: Predictor, dataset_row: Dataset, bindings: Sequence[ColumnBinding]
) -> None:
    """Raise a 422 if the upload discarded text or time zones that `predictor` needs.

    The parsing notes of `dataset_row` record such losses. Only the columns in `bindings` are checked.
    """
    missing_value_names, invalid_text_names, zoned_names = map(
        dataset_row.find_noted_columns, ("missing_values", "stray_text", "time_zone")
    )
    for binding in bindings:
        model_input, name = binding.model_input, binding.name
        if model_input.type == "category" and (
            name in invalid_text_names
            or (name in missing_value_names and _is_sensitive_to_missing_tokens(predictor, model_input.name))
        ):
            loss_description = (
                "as text, but the dataset has another type, so cells such as NA became missing values"
            )
        elif (
            name in zoned_names
            and model_input.type == "datetime"
            and model_input.spelling.utc_offset_minutes is None
        ):
            loss_description = "in local time, but the dataset has only UTC"
        else:
            continue
        raise ServiceError(
            422, "wrong_type", f"The model reads {format_names([name])} {loss_description}. Upload it again."
        )


def _is_sensitive_to_missing_tokens(predictor: Predictor, name: str) -> bool:
    """Return whether reading tokens such as NA as missing values in input `name` can change predictions.

    True if a formula of `predictor` reads the input. Otherwise False if the input is not a category, if
    training had neither such tokens nor missing values, or if the only such token is also the level that
    missing values map to.
    """
    encoder = predictor.encoder
    if any(name in formula.dependencies for formula in encoder.derivations.formulas.values()):
        return True
    if name not in encoder.category_index_by_column:  # in a text column, such a token is negligible
        return False
    category = encoder.categories[encoder.category_index_by_column[name]]
    missing_token_levels = [
        level for level in (*category.levels, *category.pooled) if level.lower() in MISSING_TOKENS
    ]
    return missing_token_levels != ([] if category.missing is None else [category.levels[category.missing]])


def _has_only_dates(column: ColumnInfo) -> bool:
    """Infer from `column`'s range and distinct count whether it is a datetime with no times of day."""
    minimum, maximum = column.minimum, column.maximum
    if column.type != "datetime" or column.value_format.time_column or minimum is None or maximum is None:
        return False
    return (
        minimum % SECONDS_PER_DAY == maximum % SECONDS_PER_DAY == 0
        and (column.distinct_count or 0) <= (maximum - minimum) / SECONDS_PER_DAY + 1
    )
