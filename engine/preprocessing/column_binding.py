"""Binding of a spec to a schema: name resolution, formula type checking and feature selection."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from engine.core.errors import EngineError
from engine.data.casts import cast_column, cast_column_info
from engine.data.column_names import NameMatcher
from engine.data.table import ColumnInfo, Schema, Table
from engine.formulas.compiler import Formula
from engine.formulas.derived_columns import DerivedColumns
from engine.formulas.parser import make_formula_error
from engine.preprocessing.column_exclusion import is_known_identifier
from engine.preprocessing.term_limits import check_estimated_term_count
from engine.preprocessing.text_columns import select_text_columns
from engine.spec.base import raise_invalid_spec
from engine.spec.linear import Covariance
from engine.spec.results import Diagnostic
from engine.spec.splits import TimeOrdered
from engine.spec.training import TrainingSpec

_ROLES = ("target", "weights", "offset", "exposure")


@dataclass(frozen=True)
class BoundSpec:
    """A training spec resolved against a dataset's columns."""

    spec: TrainingSpec  # with the dataset's exact column names, and with `text` resolved
    schema: Schema  # including derived columns
    features: list[str]  # before `fit_feature_statistics` drops any
    identifiers: list[str]  # excluded from the default features by schema statistics, so never read
    raw_columns: list[str]
    derived_columns: DerivedColumns  # only those that training requires
    filter: Formula | None
    diagnostics: Sequence[Diagnostic] = ()

    @property
    def offset_columns(self) -> list[str]:
        """The names of the offset and exposure columns that are set."""
        return [name for name in (self.spec.offset, self.spec.exposure) if name is not None]

    def list_inputs(self, features: Iterable[str]) -> list[str]:
        """Return the raw columns required to compute `features`, the offset and the exposure."""
        sources = self.derived_columns.find_dependencies([*features, *self.offset_columns])
        return [name for name in self.raw_columns if name in sources]

    def collect_typed_columns(self) -> set[str]:
        """Return the columns whose type the spec depends on, which must not be converted to categories.

        They are the derived columns, `input_types`, the columns of the filter, bases, interactions,
        `monotone` and the roles (such as target and weights), and all of their formula dependencies.
        """
        spec, formulas = self.spec, self.derived_columns.formulas
        return self.derived_columns.find_dependencies(
            [
                *formulas,
                *spec.input_types,
                *spec.model.monotone,
                *(self.filter.dependencies if self.filter else ()),
                *(name for basis in spec.basis for name in basis.columns),
                *(name for pair in spec.interactions for name in pair),
                *_list_role_columns(spec),
            ]
        )

    def select_columns(self, names: Iterable[str], include_fold_column: bool = False) -> BoundSpec:
        """Return a copy that selects the same rows, but reads only the columns that are required.

        They are `names`, the filter's columns, and the target, weights, offset, exposure and cluster columns.
        With `include_fold_column`, it also reads the validation's group, time or fold column.
        """
        spec = self.spec if include_fold_column else self.spec.model_copy(update={"validation": None})
        required_columns = self.derived_columns.find_dependencies(
            [*names, *_list_role_columns(spec), *(self.filter.dependencies if self.filter else ())]
        )
        raw_columns = [name for name in self.raw_columns if name in required_columns]
        return replace(
            self,
            spec=spec,
            raw_columns=raw_columns,
            derived_columns=self.derived_columns.select_required_columns(required_columns),
        )

    def prepare_table(self, raw_table: Table) -> tuple[Table, Counter[str]]:
        """Return `raw_table` with casts, derived columns and the row filter applied, and failure counts.

        The counts are, by derived column, the remaining rows whose result is missing although its inputs are
        not.
        """
        columns = {name: raw_table[name] for name in self.raw_columns}
        for name in self.spec.input_types.keys() & columns.keys():
            columns[name] = cast_column(columns[name], self.spec.input_types[name])
        table = self.derived_columns.add_to_table(Table(columns, raw_table.row_count))
        if self.filter:
            row_mask = self.filter.evaluate_rows(table.columns, table.row_count).values == 1
            table = table if row_mask.all() else table.take_rows(np.flatnonzero(row_mask))
        formulas = self.derived_columns.formulas.items()
        failure_counts = Counter(
            {
                name: int(formula.find_failed_rows(table[name], table.columns).sum())
                for name, formula in formulas
            }
        )
        return table, +failure_counts


def bind_spec(spec: TrainingSpec, schema: Schema) -> BoundSpec:
    """Resolve the column names and formulas of `spec` against `schema`, and select the features.

    Raise `EngineError` if a name, type or formula is invalid, no feature remains, or there are too many
    terms.
    """
    if spec.input_types:
        spec, schema = _apply_input_types(spec, schema)
    derived_columns = DerivedColumns.from_texts(spec.derive, schema.columns)
    columns = {**schema.columns, **derived_columns.get_column_infos()}
    spec = _resolve_column_names(spec, NameMatcher(columns).require_match)
    _check_column_types(spec, columns)
    row_filter = None if spec.filter is None else compile_filter(spec.filter, columns)
    eligible_columns = _list_eligible_columns(spec, columns, derived_columns)
    text_columns, diagnostics = select_text_columns(spec, eligible_columns, columns)
    model = spec.model.resolve_text_defaults() if text_columns else spec.model
    spec = spec.model_copy(update={"text": text_columns, "model": model})
    features, identifiers = _select_features(spec, schema, columns, eligible_columns, diagnostics)
    used_columns = [*features, *(name for pair in spec.interactions for name in pair)]
    _check_target_is_unused(spec, used_columns, derived_columns)
    full_schema = Schema(schema.row_count, columns)
    check_estimated_term_count(spec, full_schema, features)
    required_columns = derived_columns.find_dependencies(
        [
            *used_columns,
            *spec.duplicate_columns,
            *_list_role_columns(spec),
            *(row_filter.dependencies if row_filter else ()),
        ]
    )
    raw_columns = [name for name in schema.columns if name in required_columns]
    return BoundSpec(
        spec,
        full_schema,
        features,
        identifiers,
        raw_columns,
        derived_columns.select_required_columns(required_columns),
        row_filter,
        diagnostics,
    )


def _apply_input_types(spec: TrainingSpec, schema: Schema) -> tuple[TrainingSpec, Schema]:
    """Return `spec` with the dataset's exact names in `input_types`, and `schema` with those types."""
    matcher = NameMatcher(schema.columns)
    input_types = {
        matcher.require_match(name, "`input_types`"): new_type for name, new_type in spec.input_types.items()
    }
    column_infos = {
        name: cast_column_info(name, schema.columns[name], new_type) for name, new_type in input_types.items()
    }
    return spec.model_copy(update={"input_types": input_types}), replace(
        schema, columns={**schema.columns, **column_infos}
    )


def _resolve_column_names(spec: TrainingSpec, require_match: Callable[[str, str], str]) -> TrainingSpec:
    """Return `spec` with the dataset's exact column names, and with duplicates removed from its lists.

    `require_match(name, field)` returns the column that `name` matches, or raises an error citing `field`.
    """

    def match_names(names: Iterable[str], field: str) -> list[str]:
        """Return the distinct columns that `names` match. `field` names the spec field in errors."""
        return list(dict.fromkeys(require_match(name, f"`{field}`") for name in names))

    field_updates: dict[str, Any] = {
        role: require_match(name, f"`{role}`") for role in _ROLES if (name := getattr(spec, role)) is not None
    }
    for field in ("features", "exclude", "categorical", "text", "group_duplicates"):
        if isinstance(names := getattr(spec, field), list):
            field_updates[field] = match_names(names, field)
    field_updates["reference"] = {
        require_match(name, "`reference`"): level for name, level in spec.reference.items()
    }
    field_updates["basis"] = [
        basis.model_copy(update={"columns": match_names(basis.columns, "basis")}) for basis in spec.basis
    ]
    pairs: dict[frozenset[str], list[str]] = {}
    for pair in spec.interactions:
        pair_names = match_names(pair, "interactions")
        if len(pair_names) == 1:
            raise_invalid_spec(
                f"`interactions` pairs {pair_names[0]!r} with itself. For a square, use a polynomial `basis`."
            )
        pairs.setdefault(frozenset(pair_names), pair_names)
    field_updates["interactions"] = list(pairs.values())
    for field in ("group", "column"):
        if spec.validation and (name := getattr(spec.validation, field, None)) is not None:
            field_updates["validation"] = spec.validation.model_copy(
                update={field: require_match(name, f"`validation.{field}`")}
            )
    if spec.cluster_column is not None:
        column = require_match(spec.cluster_column, "`model.covariance.column`")
        field_updates["model"] = spec.model.model_copy(
            update={"covariance": Covariance(kind="cluster", column=column)}
        )
    if spec.model.monotone:
        monotone_by_column = {
            require_match(name, "`model.monotone`"): direction
            for name, direction in spec.model.monotone.items()
        }
        field_updates["model"] = field_updates.get("model", spec.model).model_copy(
            update={"monotone": monotone_by_column}
        )
    return spec.model_copy(update=field_updates)


def _check_column_types(spec: TrainingSpec, columns: Mapping[str, ColumnInfo]) -> None:
    """Raise `wrong_column_type` if a field of `spec` names a column of a type that it can't use."""
    categorical_names = set(spec.categorical)

    def require_type(
        name: str, field: str, allowed_types: tuple[str, ...], hint: str, should_recategorize: bool = True
    ) -> None:
        """Raise `wrong_column_type`, citing `field` and `hint`, unless column `name` is of `allowed_types`.

        With `should_recategorize`, a number column listed in `categorical` counts as a category.
        """
        actual_type = columns[name].type
        actual_type = (
            "category"
            if should_recategorize and name in categorical_names and actual_type == "number"
            else actual_type
        )
        if actual_type not in allowed_types:
            raise EngineError(
                "wrong_column_type", f"`{field}` can't use {name!r}, a {actual_type} column. {hint}"
            )

    date_hint = "To use a date, derive a number from it, such as trend(date) or hour(date)."
    non_date_types = ("number", "category", "boolean")
    for role in ("weights", "offset", "exposure"):
        if (name := getattr(spec, role)) is not None:
            require_type(name, role, ("number", "boolean"), "It must be numeric.", should_recategorize=False)
    for name in spec.categorical:
        require_type(name, "categorical", non_date_types, date_hint)
    for name in spec.reference:
        require_type(
            name, "reference", ("category", "boolean"), "Add a numeric column to `categorical` first."
        )
    for name in (name for basis in spec.basis for name in basis.columns):
        require_type(name, "basis", ("number",), f"It must be numeric. {date_hint}")
    for name in spec.model.monotone:
        require_type(name, "model.monotone", ("number",), "Derive a number from it, and constrain that.")
    for name in (name for pair in spec.interactions for name in pair):
        require_type(name, "interactions", non_date_types, date_hint)


def compile_filter(text: str, columns: Mapping[str, ColumnInfo]) -> Formula:
    """Compile the row filter `text`, which must be boolean, against `columns`.

    Raise `EngineError` if it is invalid or has another type.
    """
    formula = Formula.from_text(text, columns, "`filter`")
    if formula.type != "boolean":
        raise make_formula_error("`filter`", "it must be true or false for each row, like `price > 0`.")
    return formula


def _list_role_columns(spec: TrainingSpec) -> list[str]:
    """Return the target, weights, offset, exposure, cluster and validation columns that `spec` sets."""
    names = [*(getattr(spec, role) for role in _ROLES), spec.cluster_column]
    names += [getattr(spec.validation, field, None) for field in ("group", "column")]
    return [name for name in names if name is not None]


def _list_eligible_columns(
    spec: TrainingSpec, columns: Mapping[str, ColumnInfo], derived_columns: DerivedColumns
) -> list[str]:
    """Return the features that `spec` names or, by default, the usable `columns`, identifiers included.

    The default omits `exclude`, role columns (such as target and weights) and their dependencies, columns
    derived from the target, and time-of-day columns that were merged into a date. Raise `EngineError` if
    `exclude` names a basis column or removes all of `features`.
    """
    basis_columns = list(dict.fromkeys(name for basis in spec.basis for name in basis.columns))
    excluded_columns = set(spec.exclude)
    if conflicts := [name for name in basis_columns if name in excluded_columns]:
        raise_invalid_spec(
            f"{conflicts[0]!r} is in both `basis` and `exclude`. A basis already replaces its linear term."
        )
    if spec.features is not None:
        named_columns = dict.fromkeys([*spec.features, *basis_columns, *(spec.text or ())])
        features = [name for name in named_columns if name not in excluded_columns]
        if spec.features and not (features or spec.interactions):
            raise EngineError("no_features", "`exclude` removes every column in `features`.")
        return features

    role_columns = _list_role_columns(spec)
    if isinstance(spec.validation, TimeOrdered):
        role_columns.remove(spec.validation.column)  # the time column remains eligible as a feature
    ineligible_columns = (
        excluded_columns
        | derived_columns.find_dependencies(role_columns)
        | derived_columns.find_dependents(spec.target)
    )
    ineligible_columns |= {
        column_info.value_format.time_column
        for column_info in columns.values()
        if column_info.value_format.time_column
    }
    ineligible_columns -= {*basis_columns, *(spec.text or ())}
    return [name for name in columns if name not in ineligible_columns]


def _select_features(
    spec: TrainingSpec,
    schema: Schema,
    columns: Mapping[str, ColumnInfo],
    eligible_columns: list[str],
    text_diagnostics: Sequence[Diagnostic],
) -> tuple[list[str], list[str]]:
    """Divide `eligible_columns` into the features, and the identifiers that the default features omit.

    If no feature remains, the error includes `text_diagnostics`, which explain any unused text column.
    """
    if spec.features is not None:
        return eligible_columns, []
    named_columns = collect_named_columns(spec)
    identifiers = [
        name
        for name in eligible_columns
        if name not in named_columns and is_known_identifier(columns[name], schema.row_count)
    ]
    identifier_set = set(identifiers)
    features = [name for name in eligible_columns if name not in identifier_set]
    if not features and not spec.interactions:
        raise make_no_features_error(identifiers, text_diagnostics)
    return features, identifiers


def collect_named_columns(spec: TrainingSpec) -> set[str]:
    """Return the feature columns that `spec` names explicitly. They are never dropped as identifiers."""
    name_lists = [
        spec.features or [],
        spec.categorical,
        list(spec.model.monotone),
        spec.text or [],
        *spec.interactions,
        *(basis.columns for basis in spec.basis),
    ]
    return {name for names in name_lists for name in names} | spec.reference.keys()


def make_no_features_error(
    dropped_columns: Iterable[str], diagnostics: Iterable[Diagnostic] = ()
) -> EngineError:
    """Return the `no_features` error, with up to five of `dropped_columns` and each of `diagnostics`."""
    names = ", ".join(map(repr, list(dropped_columns)[:5]))
    explanation = f" Dropped as constant or identifier columns: {names}." if names else ""
    explanation += "".join(f" {diagnostic.message}" for diagnostic in diagnostics)
    return EngineError(
        "no_features",
        f"No column is usable as a feature.{explanation} List the columns to use in `features` or `text`.",
    )


def _check_target_is_unused(
    spec: TrainingSpec, used_columns: list[str], derived_columns: DerivedColumns
) -> None:
    """Reject target leakage: a feature, offset or exposure that is, or is derived from, the target."""
    target_dependents = derived_columns.find_dependents(spec.target)
    for name in (*used_columns, spec.offset, spec.exposure):
        if name in target_dependents:
            relation = "is" if name == spec.target else "is derived from"
            raise_invalid_spec(
                f"{name!r} {relation} the target, so it can't be a model input. Remove it from the spec."
            )
