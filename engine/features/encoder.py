"""The encoder from columns to terms. The same code handles arrays, Python scalars and SQL expressions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import Final, Literal, NamedTuple

import numpy as np

from engine.core.arrays import Integers
from engine.core.base_schema import Document
from engine.core.errors import EngineError
from engine.data.column_names import format_names
from engine.data.design_matrix import NO_TERM, CodedTerms, DesignMatrix, SparseTerms, TermMetadata
from engine.data.levels import MISSING_LEVEL
from engine.data.table import Table
from engine.features.bases import Basis, MathBackend, Value
from engine.features.inputs import Input
from engine.features.names import make_unique_names
from engine.features.text import TextVariable
from engine.features.variables import CategoricalVariable, LevelIndices, NumericVariable, VariableKey
from engine.formulas.derived_columns import DerivedColumns

# `reference` omits one level of every category; `full` omits one only from a category with two levels.
Coding = Literal["reference", "full", "tree"]
# The model file's name for the coding without imputation or one-hot terms, for any model kind.
ORDINAL_CODING: Final = "tree"


class Interaction(Document):
    """The product of two columns, each numeric or categorical."""

    columns: tuple[str, str]
    whole: tuple[bool, bool] = (False, False)
    """For each categorical column, whether its reference level is encoded too."""


@dataclass(slots=True)
class VariableValues:
    """The values of an encoder's variables for some rows, in the encoder's order."""

    numbers: Sequence[Value]  # imputed, unless the coding is ordinal
    missing_indicators: Sequence[Value]  # 1 where missing, for each number with `has_missing_indicator`
    level_indices: Sequence[Value]
    texts: Sequence[SparseTerms] = ()


@dataclass(frozen=True)
class TermGroup:
    """Mutually exclusive terms: the levels of one or two categories, optionally times a number."""

    category_indices: tuple[int, ...]
    number_index: int | None
    columns: tuple[str, ...]
    names: list[str]
    term_by_slot: LevelIndices  # one axis per category; the last entry of an axis is for unknown levels

    def compute_slot(self, variable_values: VariableValues) -> Value:
        """Return each row's flat index into `term_by_slot`, the table of terms by combination of levels.

        The rows' level indices are read from `variable_values`.
        """
        first_level_indices = variable_values.level_indices[self.category_indices[0]]
        if len(self.category_indices) == 1:
            return first_level_indices
        return (
            first_level_indices * self.term_by_slot.shape[1]
            + variable_values.level_indices[self.category_indices[1]]
        )


class Term(NamedTuple):
    """A term's name, the features that it depends on, and whether standardisation scales it."""

    name: str
    columns: tuple[str, ...]
    is_scaled: bool = True


class Encoder(Document):
    """The fitted mapping from input columns to the terms of a design matrix."""

    coding: Coding
    inputs: list[Input]
    derive: dict[str, str] = {}
    features: list[str]
    """The feature names, in display order."""
    numbers: list[NumericVariable] = []
    categories: list[CategoricalVariable] = []
    texts: list[TextVariable] = []
    bases: list[Basis] = []
    distinct_splines: bool = False
    """Whether a column's splines with different knots have distinct names, and so keep all their terms."""
    interactions: list[Interaction] = []
    offset: str | None = None
    exposure: str | None = None
    centres: list[float] = []
    """Each dense term's training mean, estimated from a sample for basis and product terms."""

    @property
    def is_ordinal(self) -> bool:
        """Whether missing numbers stay NaN, and each category is one code per row rather than one-hot."""
        return self.coding == ORDINAL_CODING

    @cached_property
    def derivations(self) -> DerivedColumns:
        """The compiled formulas of `derive`."""
        return DerivedColumns.from_texts(
            self.derive, {input_column.name: input_column.to_column_info() for input_column in self.inputs}
        )

    def require_no_text(self, format_name: str) -> None:
        """Raise `not_exportable` if there is a text column, which `format_name` can't tokenize."""
        if self.texts:
            raise EngineError(
                "not_exportable",
                f"The model uses the words of {format_names([text.column for text in self.texts])}, and "
                f"{format_name} can't normalise and split Unicode text as the model does. Export it as JSON, "
                "or train with `text: []`.",
            )

    def encode_table(self, table: Table) -> DesignMatrix:
        """Return the design matrix of `table`: training rows, including their derived columns."""
        return self.encode_variables(self.read_variables(table, is_training_data=True), table.row_count)

    def estimate_bytes_per_row(self) -> int:
        """Return the bytes per row that `encode_table` allocates. Complete numeric columns aren't copied."""
        copied_count = sum(bool(number.part or number.missing_share) for number in self.numbers)
        dense_count = len(self.dense_terms) - len(self._main_effect_indices) + copied_count
        # Per entry: the term index, the value, and the solver's float32 copy of the value.
        text_bytes = sum(8 + round(14 * text.terms_per_row) for text in self.texts)
        return 8 * dense_count + 4 * len(self.groups) + text_bytes

    def read_variables(self, table: Table, *, is_training_data: bool = False) -> VariableValues:
        """Extract the imputed numbers, missing indicators, level indices and text terms from `table`.

        With `is_training_data`, skip the NaN scan of columns that were complete in training.
        """
        numbers, missing_indicators = [], []
        for number in self.numbers:
            values = number.read_column(table).values
            if not self.is_ordinal and (number.missing_share or not is_training_data):
                is_missing = np.isnan(values)
                if np.count_nonzero(is_missing):
                    values = np.where(is_missing, number.fill, values)
                if number.has_missing_indicator:
                    missing_indicators.append(is_missing.astype(np.float64))
            numbers.append(values)
        return VariableValues(
            numbers,
            missing_indicators,
            [category.compute_level_indices(category.read_column(table)) for category in self.categories],
            [text.encode_column(table[text.column]) for text in self.texts],
        )

    def encode_variables(self, values: VariableValues, row_count: int) -> DesignMatrix:
        """Build the design matrix of `row_count` rows from the variables' `values`."""
        coded_groups = [
            CodedTerms(
                np.asarray(group.term_by_slot.take(group.compute_slot(values))),
                len(group.names),
                None if group.number_index is None else values.numbers[group.number_index],
            )
            for group in self.groups
        ]
        with np.errstate(all="ignore"):
            return DesignMatrix(row_count, self.compute_dense_terms(values, np), coded_groups, values.texts)

    def compute_dense_terms(self, values: VariableValues, backend: MathBackend) -> list[Value]:
        """Evaluate the numeric terms on the variables' `values` with `backend`, in `dense_terms` order."""
        numbers = values.numbers
        terms = [numbers[index] for index in self._main_effect_indices]
        terms += values.missing_indicators
        if not (self.bases or self._product_indices):
            return terms
        for basis in self.bases:
            terms += basis.compute_terms(
                [numbers[self._number_index_by_column[name]] for name in basis.columns], backend
            )
        terms += [
            numbers[first_index] * numbers[second_index]
            for first_index, second_index in self._product_indices
        ]
        return [terms[index] for index in self.dense_terms.values()]

    @cached_property
    def dense_terms(self) -> dict[Term, int]:
        """The distinct dense terms, each with the index at which it is first computed.

        Order: main effects, missing indicators, bases, products. Two bases may generate the same term.
        """
        terms = [
            Term(self.numbers[index].name, (self.numbers[index].column,))
            for index in self._main_effect_indices
        ]
        if not self.is_ordinal:
            numbers_with_indicator = [number for number in self.numbers if number.has_missing_indicator]
            terms += [
                Term(f"{number.name}={MISSING_LEVEL}", (number.column,), False)
                for number in numbers_with_indicator
            ]
        for basis, suffix in zip(self.bases, self._list_name_suffixes(), strict=True):
            for name, column_indices in basis.list_terms(basis.columns):
                terms.append(Term(name + suffix, tuple(basis.columns[index] for index in column_indices)))
        for pair in self._product_indices:
            columns = tuple(self.numbers[index].column for index in pair)
            terms.append(Term("*".join(columns), columns))
        if not self.bases:
            return dict(zip(terms, range(len(terms)), strict=True))
        first_indices: dict[object, int] = {}
        for index, term in enumerate(terms):  # the key treats a*b and b*a as the same term
            first_indices.setdefault(
                (frozenset(term.columns), *sorted(term.name.split("*")), term.is_scaled), index
            )
        return {terms[index]: index for index in first_indices.values()}

    @cached_property
    def groups(self) -> list[TermGroup]:
        """The categorical term groups: main effects, then interactions that involve a category."""
        groups = [
            self._build_group([(index, category.whole)], None, (category.column,))
            for index, category in enumerate(self.categories)
            if category.alone
        ]
        for pair in self.interactions:
            factors = zip(pair.columns, pair.whole, strict=True)
            categorical_factors = [
                (self.category_index_by_column[name], has_reference_term)
                for name, has_reference_term in factors
                if name in self.category_index_by_column
            ]
            number_indices = [
                self._number_index_by_column[name]
                for name in pair.columns
                if name not in self.category_index_by_column
            ]
            if categorical_factors:
                groups.append(
                    self._build_group(
                        categorical_factors, number_indices[0] if number_indices else None, pair.columns
                    )
                )
        return groups

    @cached_property
    def terms(self) -> TermMetadata:
        """The metadata of all terms: dense, categorical, then text. Their names are unique."""
        terms = list(self.dense_terms)
        for group in self.groups:
            terms += [Term(name, group.columns, group.number_index is not None) for name in group.names]
        for text in self.texts:
            text_columns = (text.column,)
            terms += [Term(f"{text.column}:{term}", text_columns, False) for term in text.terms]
        columns = [term.columns for term in terms]
        centres = np.zeros(len(terms))
        centres[: len(self.centres)] = self.centres
        return TermMetadata(
            make_unique_names([term.name for term in terms], columns),
            columns,
            np.array([term.is_scaled for term in terms], np.bool_),
            centres,
            np.argsort(self._compute_display_ranks(), kind="stable"),
            self.text_term_count,
            sum(text.terms_per_row for text in self.texts),
        )

    @property
    def text_term_count(self) -> int:
        """The number of text terms (words and word pairs), which are last in the design matrix."""
        return sum(len(text.terms) for text in self.texts)

    def list_main_effect_terms(self) -> Iterator[tuple[VariableKey, Integers]]:
        """Yield the key and term indices of each variable that is a main effect, in design matrix order."""
        for term_index, number_index in enumerate(self._main_effect_indices):
            yield self.numbers[number_index].key, np.array([term_index])
        first_term_index = len(self.dense_terms)
        for category, group in zip(
            (variable for variable in self.categories if variable.alone), self.groups, strict=False
        ):
            yield category.key, first_term_index + np.arange(len(group.names))
            first_term_index += len(group.names)

    def key_by_number_index[Entry](self, value_by_column: Mapping[str, Entry]) -> dict[int, Entry]:
        """Return `value_by_column` keyed by index into `numbers`, omitting any other column."""
        indices = self._number_index_by_column
        return {indices[name]: value for name, value in value_by_column.items() if name in indices}

    @cached_property
    def category_index_by_column(self) -> dict[str, int]:
        """Indices into `categories` by column name, excluding date parts."""
        return {category.column: index for index, category in enumerate(self.categories) if not category.part}

    @cached_property
    def _number_index_by_column(self) -> dict[str, int]:
        """Indices into `numbers` by column name, excluding date parts."""
        return {number.column: index for index, number in enumerate(self.numbers) if not number.part}

    @cached_property
    def _main_effect_indices(self) -> list[int]:
        """The indices of the `numbers` that have a main-effect term."""
        return [index for index, number in enumerate(self.numbers) if number.alone or self.is_ordinal]

    @cached_property
    def _product_indices(self) -> list[tuple[int, int]]:
        """The pair of indices into `numbers` of each number × number interaction."""
        index_by_column = self._number_index_by_column
        pairs = [interaction.columns for interaction in self.interactions]
        return [
            (index_by_column[first_column], index_by_column[second_column])
            for first_column, second_column in pairs
            if first_column in index_by_column and second_column in index_by_column
        ]

    def _list_name_suffixes(self) -> Iterator[str]:
        """Yield each basis's term name suffix: ` #2` for a column's second distinct spline, and so on.

        Unlike other basis terms, a spline's names omit its parameters.
        """
        splines_by_column: dict[str, dict[str, int]] = defaultdict(dict)
        for basis in self.bases:
            spline_number = 1
            if self.distinct_splines and basis.kind == "spline":
                spline_number_by_knots = splines_by_column[basis.columns[0]]
                spline_number = spline_number_by_knots.setdefault(
                    repr(basis.knots), len(spline_number_by_knots) + 1
                )
            yield f" #{spline_number}" if spline_number > 1 else ""

    def _compute_display_ranks(self) -> list[float]:
        """Return each term's sort key for display.

        Main effects are in the order of `features`, and a basis is at its first column. Interactions follow,
        then text terms.
        """
        last_rank = len(self.features)
        rank_by_column = {name: index for index, name in enumerate(self.features)}
        rank_by_pair = {
            interaction.columns: last_rank + 1 + index for index, interaction in enumerate(self.interactions)
        }
        numbers = [self.numbers[index] for index in self._main_effect_indices]
        dense_ranks: list[float] = [rank_by_column.get(number.column, last_rank) for number in numbers]
        if not self.is_ordinal:
            dense_ranks += [
                rank_by_column.get(number.column, last_rank) + 0.5
                for number in self.numbers
                if number.has_missing_indicator
            ]
        for basis in self.bases:
            dense_ranks += [
                min(rank_by_column.get(name, last_rank) for name in basis.columns)
            ] * basis.count_terms()
        dense_ranks += [
            rank_by_pair[self.numbers[first_index].column, self.numbers[second_index].column]
            for first_index, second_index in self._product_indices
        ]
        ranks = [dense_ranks[index] for index in self.dense_terms.values()]
        for group in self.groups:
            first_column, last_column = group.columns[0], group.columns[-1]
            ranks += [
                rank_by_pair.get((first_column, last_column), rank_by_column.get(first_column, last_rank))
            ] * len(group.names)
        return ranks + [np.inf] * self.text_term_count

    def _build_group(
        self, factors: list[tuple[int, bool]], number_index: int | None, columns: tuple[str, ...]
    ) -> TermGroup:
        """Build the term group of one or two categories, optionally times `numbers[number_index]`.

        Each of `factors` is an index into `categories`, and whether to encode its reference level. `columns`
        has the group's column names, in the order in which they occur in its term names.
        """
        categories = [self.categories[index] for index, _ in factors]
        encoded_levels, labels = [], [[name] for name in columns]
        for category, (_, has_reference_term) in zip(categories, factors, strict=True):
            encoded_levels.append(
                [
                    level_index
                    for level_index in range(len(category.levels))
                    if has_reference_term or level_index != category.reference
                ]
            )
            labels[columns.index(category.column)] = [
                f"{category.name}={category.levels[level_index]}" for level_index in encoded_levels[-1]
            ]
        shape = [len(indices) for indices in encoded_levels]
        term_by_slot = np.full([len(category.levels) + 1 for category in categories], NO_TERM, np.int32)
        term_by_slot[np.ix_(*encoded_levels)] = np.arange(prod(shape)).reshape(shape)
        names = ["*".join(factor_names) for factor_names in product(*labels)]
        return TermGroup(tuple(index for index, _ in factors), number_index, columns, names, term_by_slot)
