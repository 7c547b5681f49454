"""Parsing of a file with the columns, types and value formats of an existing dataset, for `append`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from app.core.errors import ServiceError
from app.ingest.columns.observations import ColumnObservations
from app.ingest.columns.type_inference import ColumnPlan, TypeInferrer
from app.ingest.layout.column_names import deduplicate_names
from app.ingest.options import ReadOptions
from app.ingest.parquet_writer import WriteResult, write_table
from app.ingest.raw_table import RawTable, build_input_error
from app.ingest.reader import open_table
from app.ingest.values.cells import is_unit_accepted
from engine.data.column_names import NameMatcher, format_names
from engine.data.table import ColumnInfo
from engine.data.value_format import ValueFormat

_LAYOUT_OPTIONS = {"separator", "encoding", "header", "sheet"}
# By decimal mark or date order: the kind of cell (see `ColumnObservations`) that it can't read.
_CONTRADICTING_KINDS = {".": "comma", ",": "point", "dmy": "mdy", "mdy": "dmy"}


@dataclass(frozen=True)
class ExpectedTable:
    """The `columns` that a file must have, and the `options` with which the dataset's first file was read."""

    columns: Mapping[str, ColumnInfo]
    options: ReadOptions
    lenient_names: Collection[str]
    """The columns whose invalid cells and unit symbols the dataset already ignores."""


def read_conforming_file(
    path: Path, options: ReadOptions, output_path: Path, max_bytes: int, expected_table: ExpectedTable
) -> WriteResult:
    """Convert `path` to Parquet at `output_path`, with the column names and types of `expected_table`.

    Raise a 422 for a column that differs. `max_bytes` limits the decompressed size. The `missing` values of
    `expected_table` are added to those of `options`. Its layout options are the defaults, but the layout is
    detected if they fail, because the file may have another format.
    """
    missing_lists = [
        missing_list
        for missing_list in (expected_table.options.missing, options.missing)
        if missing_list is not None
    ]
    if missing_lists:
        missing_entries = dict.fromkeys(
            missing_entry for missing_list in missing_lists for missing_entry in missing_list
        )
        options = options.model_copy(update={"missing": list(missing_entries)})
    inherited_layout = {
        name: value
        for name in _LAYOUT_OPTIONS
        if getattr(options, name) is None and (value := getattr(expected_table.options, name)) is not None
    }
    if inherited_layout:
        with suppress(ServiceError):
            inherited_options = options.model_copy(update=inherited_layout)
            return _convert_file(path, inherited_options, output_path, max_bytes, expected_table)
    return _convert_file(path, options, output_path, max_bytes, expected_table)


def _convert_file(
    path: Path, options: ReadOptions, output_path: Path, max_bytes: int, expected_table: ExpectedTable
) -> WriteResult:
    """Convert `path` to Parquet at `output_path` with `options`, and return the file's metadata.

    Raise a 422 if the columns don't match `expected_table`. `max_bytes` limits the decompressed size.
    """

    def check_extra_names(header_names: Sequence[str]) -> None:
        """Raise a 422 if one of the file's column names `header_names` is not in `expected_table`.

        `header_names` may be incomplete, so an absent column alone is not an error.
        """
        names = [name for name in _match_column_names(header_names, expected_table.columns) if name]
        if not expected_table.columns.keys() >= set(names):
            _check_column_names(names, expected_table.columns)

    with open_table(path, options, max_bytes, check_extra_names) as table:
        create_inferrer = partial(_ConformingInferrer, expected=expected_table)
        write_result = write_table(
            _rename_columns(table, expected_table.columns), options, output_path, create_inferrer
        )
    _check_column_names([column["name"] for column in write_result.columns], expected_table.columns)
    empty_names = {
        column["name"] for column in write_result.columns if column["missing"] == write_result.rows
    }
    for note in (note for note in write_result.notes if note["code"] == "stray_text"):
        if (name := note["columns"][0]) not in expected_table.lenient_names or name in empty_names:
            detail = (
                f"{note['message'].partition(' It is not a ')[0]} In the dataset, that column's type is "
                f"{expected_table.columns[name].type}. Correct the file, or list the value in `missing`."
            )
            raise build_input_error("column_mismatch", detail)
    return write_result


def _match_column_names(header_names: Sequence[str], columns: Mapping[str, ColumnInfo]) -> list[str]:
    """Return the file's column names `header_names`, each replaced by any matching name in `columns`."""
    name_matcher = NameMatcher(columns)
    # An unnamed column stays unnamed, so that it is dropped if it is empty.
    return [
        name_matcher.find_match(name) or (name if raw_name.strip() else "")
        for name, raw_name in zip(deduplicate_names(header_names)[0], header_names, strict=True)
    ]


def _rename_columns(table: RawTable, columns: Mapping[str, ColumnInfo]) -> RawTable:
    """Return `table` with each column renamed to its match in `columns`, the expected columns by name.

    Raise a 422 if a column is extra or absent. Only expected number columns remain eligible for direct
    parsing as floats.
    """
    names = _match_column_names(table.names, columns)
    _check_column_names([name for name in names if name], columns)
    # Parsing as Float64 would lose a category's text, and read the thousands separator in 1.234 as a point.
    float_candidates = [
        index
        for index in table.float_candidates
        if (column := columns.get(names[index]))
        and column.type == "number"
        and not (table.separator and column.value_format.decimal_mark == ",")
    ]
    return replace(table, names=names, float_candidates=float_candidates)


def _check_column_names(names: Sequence[str], columns: Mapping[str, ColumnInfo]) -> None:
    """Raise a 422 that lists the `columns` that are not in `names`, and the `names` not in `columns`."""
    name_set, differences = set(names), []
    if missing_names := [name for name in columns if name not in name_set]:
        differences.append(f"lacks the dataset's {format_names(missing_names)}")
    if extra_names := [name for name in names if name not in columns]:
        differences.append(f"has {format_names(extra_names)}, which the dataset doesn't")
    if differences:
        detail = (
            f"The file {', and '.join(differences)}. Send the dataset's columns, in any order, or upload a "
            "new dataset."
        )
        raise build_input_error("column_mismatch", detail)


@dataclass(frozen=True)
class _ConformingInferrer(TypeInferrer):
    """A `TypeInferrer` that uses the types and formats of `expected`, unless the file contradicts them."""

    expected: ExpectedTable

    def infer_plans(self, all_observations: Sequence[ColumnObservations]) -> list[ColumnPlan]:
        """Return the type and format of each column in `all_observations`.

        Types come from the existing dataset, `self.expected`. So do formats, unless the file requires others.
        """
        columns = [self.expected.columns.get(name) for name in self.names]
        types = {name: column.type for name, column in self.expected.columns.items()}
        inferrer = TypeInferrer(self.names, types, self.options, self.separator, self.line_label)
        # One contradicted column shows that the file has another locale, which applies to all its columns.
        contradicted_types = {
            column.type
            for column, observations in zip(columns, all_observations, strict=True)
            if column
            and _CONTRADICTING_KINDS.get(get_decimal_mark_or_date_order(column) or "")
            in observations.occurrences
        }
        plans = inferrer.infer_plans(all_observations)
        for index, (column, observations) in enumerate(zip(columns, all_observations, strict=True)):
            has_format_conflict = bool(column and column.type in contradicted_types)
            if column and column.type == "number":
                plans[index] = self._build_number_plan(
                    self.names[index], plans[index], observations, has_format_conflict
                )
            elif column and column.type == "datetime":
                plans[index] = self._build_datetime_plan(
                    column.value_format, plans[index], observations, has_format_conflict
                )
        return plans

    def _build_number_plan(
        self,
        name: str,
        inferred_plan: ColumnPlan,
        observations: ColumnObservations,
        has_format_conflict: bool,
    ) -> ColumnPlan:
        """Return the type and value format for the number column `name` of an appended file.

        It has the dataset's format, unless `inferred_plan` is required: `decimal` is set,
        `has_format_conflict` (a value is valid only with the other decimal mark), the file adds thousands
        separators, or it stores numbers natively. The plan has `error` set if a unit in `observations`
        differs from the dataset's.
        """
        expected_format = self.expected.columns[name].value_format
        for unit, occurrence in observations.get_variants("unit").items():
            if not (is_unit_accepted(unit, expected_format) or name in self.expected.lenient_names):
                detail = (
                    f"{name!r} has {occurrence.format_location(self.line_label)}, but the dataset's numbers "
                    f"have {expected_format.unit or 'no symbol'} instead of {unit}. Convert the column."
                )
                return replace(inferred_plan, error=build_input_error("column_mismatch", detail))
        has_new_separator = not expected_format.grouped and observations.count_cells(
            "comma?" if expected_format.decimal_mark == "." else "point?"
        )
        # A format without a field separator stores numbers natively, whatever the dataset's decimal mark.
        is_native = self.separator is None and inferred_plan.error is None
        if self.options.decimal_mark or has_format_conflict or has_new_separator or is_native:
            return inferred_plan
        return ColumnPlan("number", replace(expected_format, missing=self.options.missing_values))

    def _build_datetime_plan(
        self,
        expected_format: ValueFormat,
        inferred_plan: ColumnPlan,
        observations: ColumnObservations,
        has_format_conflict: bool,
    ) -> ColumnPlan:
        """Return the type and value format for a datetime column of an appended file, from `expected_format`.

        The date order of `inferred_plan` is used if `date_order` is set, `expected_format` has none, or
        `has_format_conflict` (a date is valid only in another order). No time column is added to dates that
        include a time.
        """
        value_format = replace(expected_format, missing=self.options.missing_values)
        if observations.count_cells("with_time"):
            value_format = replace(value_format, time_column=None)
        if self.options.date_order or has_format_conflict or expected_format.date_order is None:
            value_format = replace(value_format, date_order=inferred_plan.value_format.date_order)
            return ColumnPlan("datetime", value_format, inferred_plan.error)
        return ColumnPlan("datetime", value_format)


def get_decimal_mark_or_date_order(column: ColumnInfo) -> str | None:
    """Return the decimal mark of a number `column`, and otherwise its date order, if it has one."""
    return column.value_format.decimal_mark if column.type == "number" else column.value_format.date_order
