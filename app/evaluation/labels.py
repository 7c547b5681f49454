"""Reading of the target, weight and grouping columns, and the row filter, from an evaluation dataset."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from app.core.errors import ServiceError
from app.datasets import loader as loader
from app.datasets.stored_dataset import StoredDataset
from app.predictions.dataset_inputs import ColumnBinding, bind_column
from engine.core.arrays import Floats, Mask
from engine.core.errors import EngineError
from engine.data.booleans import BOOLEAN_VALUES
from engine.data.column_names import NameMatcher
from engine.data.table import Column, Schema, Table
from engine.data.target import TargetEncoding, encode_target
from engine.data.value_format import ValueFormat
from engine.features.inputs import Input
from engine.formulas.compiler import Formula
from engine.formulas.derived_columns import DerivedColumns
from engine.formulas.parser import parse_formula
from engine.formulas.type_checker import resolve_column
from engine.preprocessing.column_binding import compile_filter


@dataclass(frozen=True)
class LabelReader:
    """Reader of the `target`, `weights` and `by` columns, and of the rows that pass `row_filter`.

    A column that the dataset lacks is computed with the model's `derive` formulas, as in training.
    """

    schema: Schema
    derivations: DerivedColumns
    target: str
    weights: str | None
    by: str | None
    row_filter: Formula | None

    @classmethod
    def from_schema(
        cls,
        schema: Schema,
        derive_formulas: Mapping[str, str],
        target_encoding: TargetEncoding,
        weights: str | None,
        group_by: str | None,
        filter_text: str | None,
    ) -> LabelReader:
        """Create a reader for a dataset with `schema`, whose absent columns come from `derive_formulas`.

        `weights` and `group_by` are column names, and `filter_text` is a formula that selects rows. An absent
        `weights` column is ignored. Raise an error if the target of `target_encoding` or `group_by` is
        absent, or if a regression target or the weights are not numeric.
        """
        dataset_matcher = NameMatcher(schema.columns)
        derive_formulas = {
            name: formula
            for name, formula in derive_formulas.items()
            if dataset_matcher.find_match(name) is None
        }
        name_matcher = NameMatcher(dict.fromkeys([*schema.columns, *derive_formulas]))
        target = name_matcher.require_match(target_encoding.target, "The model's target")
        weights, group_by = (
            weights and name_matcher.find_match(weights),
            group_by and name_matcher.require_match(group_by, "`by`"),
        )
        row_filter, filter_formulas = _bind_filter(filter_text, derive_formulas, name_matcher, schema)
        derivations = DerivedColumns.from_texts(
            _collect_formulas((target, weights, group_by), derive_formulas, name_matcher) | filter_formulas,
            schema.columns,
        )
        types_by_name = {
            name: column_info.type
            for name, column_info in (derivations.get_column_infos() | dict(schema.columns)).items()
        }
        for name in (None if target_encoding.classes else target, weights):
            if name and types_by_name[name] not in ("number", "boolean"):
                detail = (
                    f"Column {name!r} must have type number or boolean, but has type {types_by_name[name]}."
                )
                raise ServiceError(422, "wrong_column_type", detail)
        return cls(schema, derivations, target, weights, group_by, row_filter)

    @property
    def raw_columns(self) -> list[str]:
        """The dataset columns needed to read or derive the target, weights, groups and row filter."""
        filter_names = self.row_filter.dependencies if self.row_filter else ()
        source_names = self.derivations.find_dependencies(
            name for name in (self.target, self.weights, self.by, *filter_names) if name
        )
        return [name for name in self.schema.columns if name in source_names]

    def read_frame(self, frame: pl.DataFrame, bound_columns: Mapping[str, Column]) -> Table:
        """Convert the `raw_columns` of `frame` to a table, and add the derived columns.

        `bound_columns` are already converted to the model's types, and replace the columns of the same names.
        """
        columns = {
            name: bound_columns.get(name) or loader.convert_to_column(frame[name], self.schema.columns[name])
            for name in self.raw_columns
        }
        return self.derivations.add_to_table(Table(columns, frame.height))

    def encode_targets(self, table: Table, target_encoding: TargetEncoding) -> Floats:
        """Return the target of each row of `table`, encoded by `target_encoding`, with shape (row_count,).

        A target that is missing or is not one of the model's classes is NaN.
        """
        return encode_target(
            _relabel_boolean_target(table[self.target], target_encoding), target_encoding
        ).astype(np.float64)

    def find_filtered_rows(self, table: Table) -> Mask:
        """Return a mask of the rows of `table` for which `row_filter` is false or missing, as in training."""
        if self.row_filter is None:
            return np.zeros(table.row_count, np.bool_)
        is_filtered: Mask = self.row_filter.evaluate_rows(table.columns, table.row_count).values != 1
        return is_filtered

    def get_row_weights(self, table: Table) -> Floats:
        """Return the weight of each row of `table`, or ones if there is no weight column."""
        return table[self.weights].values.astype(np.float64) if self.weights else np.ones(table.row_count)


def bind_target(target_encoding: TargetEncoding, dataset: StoredDataset) -> list[ColumnBinding]:
    """Return a list of at most one `ColumnBinding`, which parses the target of `dataset` as in training.

    The binding applies the type and value format in `target_encoding`. The list is empty if `dataset` has no
    source file or no numeric target column, or if the model has classes and none is a string.
    """
    name = NameMatcher(dataset.schema.columns).find_match(target_encoding.target)
    if (
        name is None
        or dataset.source is None
        or (column_info := dataset.schema.columns[name]).type != "number"
    ):
        return []
    if target_encoding.classes:
        has_string_labels = any(isinstance(label, str) for label in target_encoding.classes)
        return [bind_column(Input(name=name, type="category"), dataset, name)] if has_string_labels else []
    value_format = target_encoding.spelling
    if value_format is None:  # a model from 0.1.0, which read a workbook's percentages as fractions
        is_fraction = dataset.source.is_workbook and column_info.value_format.unit == "%"
        value_format = ValueFormat() if is_fraction else column_info.value_format
    return [bind_column(Input(name=name, type="number", spelling=value_format), dataset, name)]


def _bind_filter(
    filter_text: str | None, derive_formulas: Mapping[str, str], name_matcher: NameMatcher, schema: Schema
) -> tuple[Formula | None, dict[str, str]]:
    """Compile `filter_text` against `schema`. Return it with the `derive_formulas` that it depends on.

    `name_matcher` resolves column names. Return (None, {}) if `filter_text` is None.
    """
    if filter_text is None:
        return None, {}
    try:
        operands = (
            resolve_column(operand, name_matcher)
            for operand in parse_formula(filter_text, "`filter`").list_operands()
        )
        formulas = _collect_formulas(operands, derive_formulas, name_matcher)
        derived_infos = DerivedColumns.from_texts(formulas, schema.columns).get_column_infos()
        return compile_filter(filter_text, {**schema.columns, **derived_infos}), formulas
    except EngineError as error:
        hint = "The default `filter` is the model's. Send another, or null to score every row."
        raise EngineError(error.code, f"{error} {hint}") from None


def _collect_formulas(
    column_names: Iterable[str | None], derive_formulas: Mapping[str, str], name_matcher: NameMatcher
) -> dict[str, str]:
    """Return the `derive_formulas` (formula text by derived column) that `column_names` depend on.

    Dependencies are transitive, and `name_matcher` resolves their names. The other formulas are omitted
    because they may read columns that the dataset lacks.
    """
    formulas: dict[str, str] = {}
    pending_names = list(column_names)
    while pending_names:
        name = pending_names.pop()
        if name is not None and name in derive_formulas and name not in formulas:
            formulas[name] = derive_formulas[name]
            pending_names += [
                resolve_column(operand, name_matcher)
                for operand in parse_formula(derive_formulas[name], name).list_operands()
            ]
    return formulas


def _relabel_boolean_target(target: Column, target_encoding: TargetEncoding) -> Column:
    """Return `target` with its boolean levels renamed to the model's class labels, such as `Yes`.

    It is unchanged unless it is boolean and the classes of `target_encoding` are one true and one false
    value.
    """
    labels_by_value = {
        BOOLEAN_VALUES.get(str(label).lower(), label): str(label) for label in target_encoding.classes
    }
    if target.type == "boolean" and labels_by_value.keys() == {0, 1}:
        return replace(target, levels=(labels_by_value[0], labels_by_value[1]))
    return target
