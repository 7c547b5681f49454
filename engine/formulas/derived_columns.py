"""Derived columns: formulas over raw and other derived columns, evaluated in dependency order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from engine.core.errors import EngineError
from engine.data.column_names import NameMatcher
from engine.data.table import ColumnInfo, Table
from engine.formulas.compiler import Formula
from engine.formulas.parser import parse_formula
from engine.formulas.type_checker import check_types, resolve_column

MAX_DERIVED = 500
MAX_TOTAL_LENGTH = 50_000


@dataclass(frozen=True)
class DerivedColumns:
    """The compiled formulas of a spec's `derive`, by column name."""

    formulas: Mapping[str, Formula]  # in topological order

    @classmethod
    def from_texts(cls, texts: Mapping[str, str], raw_columns: Mapping[str, ColumnInfo]) -> DerivedColumns:
        """Parse, sort and type-check the formula `texts`, which may use `raw_columns` and each other.

        Raise `EngineError` if a formula or its name is invalid, or the dependencies form a cycle.
        """
        if not texts:
            return cls({})
        _check_names_and_size(texts, raw_columns)
        matcher = NameMatcher(dict.fromkeys([*raw_columns, *texts]))
        parsed_formulas = {name: parse_formula(text, _format_location(name)) for name, text in texts.items()}
        dependencies = {
            name: [
                dependency
                for atom in syntax.list_operands()
                if (dependency := resolve_column(atom, matcher)) in texts and dependency
            ]
            for name, syntax in parsed_formulas.items()
        }
        columns, formulas = dict(raw_columns), {}
        for name in _sort_columns_topologically(dependencies):
            root = check_types(parsed_formulas[name], columns, matcher, _format_location(name))
            formulas[name] = Formula.from_tree(texts[name], root, columns)
            columns[name] = ColumnInfo(root.type)
        return cls(formulas)

    def find_dependencies(self, names: Iterable[str]) -> set[str]:
        """Return `names` and every raw or derived column that they transitively depend on."""
        dependencies = set(names)
        for name in reversed(list(self.formulas)):
            if name in dependencies:
                dependencies.update(self.formulas[name].dependencies)
        return dependencies

    def find_dependents(self, name: str) -> set[str]:
        """Return `name` and every derived column that transitively depends on it."""
        dependents = {name}
        for derived_name, formula in self.formulas.items():
            if not dependents.isdisjoint(formula.dependencies):
                dependents.add(derived_name)
        return dependents

    def select_required_columns(self, names: Iterable[str]) -> DerivedColumns:
        """Return only the formulas required to compute the columns `names`."""
        required_columns = self.find_dependencies(names)
        return DerivedColumns(
            {name: formula for name, formula in self.formulas.items() if name in required_columns}
        )

    def get_column_infos(self) -> dict[str, ColumnInfo]:
        """Return a `ColumnInfo` with the result type of each formula."""
        return {name: ColumnInfo(formula.type) for name, formula in self.formulas.items()}

    def add_to_table(self, table: Table) -> Table:
        """Return a table with the columns of `table` and each formula's result. `table` is not modified."""
        if not self.formulas:
            return table
        columns = dict(table.columns)
        for name, formula in self.formulas.items():
            columns[name] = formula.evaluate_rows(columns, table.row_count)
        return Table(columns, table.row_count)


def _format_location(name: str) -> str:
    """Return the error message prefix for the derived column `name`."""
    return f"The formula for {name!r}"


def _check_names_and_size(texts: Mapping[str, str], raw_columns: Mapping[str, ColumnInfo]) -> None:
    """Raise an error if `texts` exceeds the size limits, or a name is blank or in `raw_columns`."""
    total_length = sum(map(len, texts.values()))
    if len(texts) > MAX_DERIVED or total_length > MAX_TOTAL_LENGTH:
        raise EngineError(
            "invalid_formula",
            f"`derive` has {len(texts):,} formulas with {total_length:,} characters in total; the limits are "
            f"{MAX_DERIVED} and {MAX_TOTAL_LENGTH:,}. Compute some of them before the upload.",
        )
    for name in texts:
        if not name.strip():
            raise EngineError("invalid_formula", "A column name in `derive` must not be blank.")
        if name in raw_columns:
            raise EngineError(
                "duplicate_column",
                f"`derive` defines {name!r}, but that column already exists. Choose another name.",
            )


def _sort_columns_topologically(dependencies: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the columns in depth-first post-order, dependencies first, or raise `formula_cycle`."""
    sorted_names: dict[str, None] = {}
    for root_name in dependencies:
        path = {root_name: iter(dependencies[root_name])}
        while path:
            current_name = next(reversed(path))
            successor = next((name for name in path[current_name] if name not in sorted_names), None)
            if successor is None:
                sorted_names[path.popitem()[0]] = None
            elif successor in path:
                cycle = [*list(path)[list(path).index(successor) :], successor]
                raise EngineError(
                    "formula_cycle",
                    f"Derived columns form a cycle: {' -> '.join(cycle)}. Remove one of these dependencies.",
                )
            else:
                path[successor] = iter(dependencies[successor])
    return list(sorted_names)
