"""A graph of SQL expressions, each of which renders itself as text.

Users' text enters a query only through `format_literal` and `quote_identifier`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from typing import Literal

from engine.core.errors import EngineError

SOURCE = "source"
_MAX_CHAIN_LENGTH = 50

Dialect = Literal["sqlite", "postgres", "duckdb"]
Operator = Literal["+", "-", "*", "/", "=", "<>", "<", "<=", ">", ">=", "AND", "OR", "IS", "||", "GLOB", "~"]
# A type's name in each dialect where that is not the upper-case form of the key.
_TYPE_NAMES = {"double": {"sqlite": "REAL", "postgres": "DOUBLE PRECISION"}, "int": {"sqlite": "INTEGER"}}


class OperatorText(str):
    """The text of an operator expression, which needs parentheses as the operand of another operator."""

    __slots__ = ()


@dataclass(frozen=True, eq=False, slots=True)
class Sql:
    """A lazy SQL expression: `render(dialect, *texts)` returns its text, given the texts of `operands`.

    The database may evaluate it for any row, even one that doesn't use it, so it must never raise an error.
    """

    render: Callable[..., str]
    operands: tuple[Operand, ...] = ()

    @property
    def arguments(self) -> tuple[Sql, ...]:
        """The `operands` that are expressions, not Python constants."""
        return tuple([operand for operand in self.operands if type(operand) is Sql])

    def __add__(self, operand: Operand) -> Sql:
        """Build the SQL `self + operand`."""
        return build_binary("+", self, operand)

    def __radd__(self, operand: float) -> Sql:
        """Build the SQL `operand + self`."""
        return build_binary("+", operand, self)

    def __sub__(self, operand: Operand) -> Sql:
        """Build the SQL `self - operand`."""
        return build_binary("-", self, operand)

    def __rsub__(self, operand: float) -> Sql:
        """Build the SQL `operand - self`."""
        return build_binary("-", operand, self)

    def __mul__(self, operand: Operand) -> Sql:
        """Build the SQL `self * operand`."""
        return build_binary("*", self, operand)

    def __truediv__(self, operand: Operand) -> Sql:
        """Build the SQL `self / operand`, with no cast and no check for a zero divisor."""
        return build_binary("/", self, operand)

    def __rtruediv__(self, operand: float) -> Sql:
        """Build the SQL `operand / self`, with no cast and no check for a zero divisor."""
        return build_binary("/", operand, self)

    def __neg__(self) -> Sql:
        """Build the SQL `self * -1.0`."""
        return self * -1.0


Operand = Sql | float | int | str | None


def wrap_operand(operand: Operand) -> Sql:
    """Return `operand` as a `Sql`, wrapping a Python constant as a literal."""
    return operand if isinstance(operand, Sql) else Sql(lambda _: format_literal(operand))


def format_literal(constant: float | str | None) -> str:
    """Return the SQL literal for `constant`, with NULL for None and parentheses if it is negative."""
    if constant is None:
        return "NULL"
    if isinstance(constant, str):
        return _quote_text(constant, "'")
    text = repr(constant)
    # Without an exponent, DuckDB would parse the literal as DECIMAL, not DOUBLE.
    if not isinstance(constant, int) and "e" not in text:
        text += "e0"
    return f"({text})" if text[0] == "-" else text


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return _quote_text(name, '"')


def build_column(name: str) -> Sql:
    """Build a reference to the source table's column `name`."""
    return Sql(lambda _: f"{SOURCE}.{quote_identifier(name)}")


def build_binary(operator: Operator, left_operand: Operand, right_operand: Operand) -> Sql:
    """Build the SQL `left_operand operator right_operand`, with parentheses around nested operators."""
    return Sql(
        lambda _, left_text, right_text: OperatorText(
            f"{_parenthesise_operand(left_text)} {operator} {_parenthesise_operand(right_text)}"
        ),
        (left_operand, right_operand),
    )


def build_call(function: str, *arguments: Operand) -> Sql:
    """Build a call of the SQL `function` with `arguments`. The name is the same in every dialect."""
    return Sql(lambda _, *texts: f"{function}({', '.join(texts)})", arguments)


def build_cast(value: Operand, sql_type: str, function: Literal["CAST", "TRY_CAST"] = "CAST") -> Sql:
    """Build `function(value AS sql_type)`, with the dialect's name for the lower-case `sql_type`."""
    type_names = _TYPE_NAMES.get(sql_type, {})
    return Sql(
        lambda dialect, text: f"{function}({text} AS {type_names.get(dialect, sql_type.upper())})", (value,)
    )


def build_not(condition: Sql) -> Sql:
    """Build the SQL condition `NOT condition`."""
    return Sql(lambda _, text: OperatorText(f"NOT {_parenthesise_operand(text)}"), (condition,))


def build_is_null(value: Sql) -> Sql:
    """Build the SQL condition `value IS NULL`."""
    return build_binary("IS", value, None)


def build_in(value: Sql, constants: Iterable[float | str]) -> Sql:
    """Build the SQL condition that `value` is one of `constants`."""
    members = list(constants)
    return Sql(lambda dialect, text: render_membership_test(dialect, text, members), (value,))


def render_membership_test(dialect: Dialect, value_text: str, members: Iterable[float | str]) -> str:
    """Return the condition in `dialect` that the expression `value_text` is a constant in `members`."""
    operand, literals = _parenthesise_operand(value_text), ", ".join(map(format_literal, members))
    # DuckDB rewrites a long IN list as a join, which loses the row order.
    return OperatorText(
        f"LIST_CONTAINS([{literals}], {operand})" if dialect == "duckdb" else f"{operand} IN ({literals})"
    )


def build_case(*branches: tuple[Sql, Operand], otherwise: Operand = None) -> Sql:
    """Build a searched CASE from `(condition, result)` `branches`, with `otherwise` as its ELSE."""
    if not branches:
        return wrap_operand(otherwise)
    template = f"CASE{' WHEN %s THEN %s' * len(branches)}{'' if otherwise is None else ' ELSE %s'} END"
    operands = (otherwise, *chain.from_iterable(branches))
    if otherwise is None:
        return Sql(lambda _, *texts: template % texts, operands[1:])
    return Sql(lambda _, default_text, *texts: template % (*texts, default_text), operands)


def build_lookup(key: Sql, table: Iterable[tuple[float | str, Operand]], otherwise: Operand = None) -> Sql:
    """Build a CASE that maps `key` through the `(constant, result)` pairs of `table`, else `otherwise`."""
    entries = list(table)

    def render_lookup(_: Dialect, key_text: str, _repeated_key: str, default_text: str, *texts: str) -> str:
        """Return a SQL CASE on `key_text`, with one of `texts` as the result of each table entry.

        `default_text` is the ELSE result, if there is one. `_repeated_key` is unused.
        """
        when_clauses = "".join(
            [
                f" WHEN {format_literal(constant)} THEN {text}"
                for (constant, _), text in zip(entries, texts, strict=True)
            ]
        )
        return f"CASE {key_text}{when_clauses}{'' if otherwise is None else f' ELSE {default_text}'} END"

    # DuckDB copies the key into every branch. Passing it twice makes it a step, so only its name is copied.
    operands = (key, key, otherwise, *(branch_result for _, branch_result in entries))
    return Sql(render_lookup, operands) if entries else wrap_operand(otherwise)


def build_chain(operator: Operator, operands: Sequence[Operand]) -> Sql:
    """Join `operands` with the associative `operator`, as in a + b + c.

    A chain longer than `_MAX_CHAIN_LENGTH` is nested in groups, since databases limit expression depth.
    """
    if len(operands) > _MAX_CHAIN_LENGTH:
        groups = batched(operands, _MAX_CHAIN_LENGTH, strict=False)
        return build_chain(operator, [build_chain(operator, group) for group in groups])
    text_type = OperatorText if len(operands) > 1 else str
    return Sql(
        lambda _, *texts: text_type(f" {operator} ".join(map(_parenthesise_operand, texts))), tuple(operands)
    )


def build_and(*conditions: Sql) -> Sql:
    """Join `conditions` with AND."""
    return build_chain("AND", conditions)


def build_or(*conditions: Sql) -> Sql:
    """Join `conditions` with OR. With none, the result is false."""
    return build_chain("OR", conditions) if conditions else build_binary("=", 0, 1)


def build_between(value: Sql, lower_bound: Operand, upper_bound: Operand) -> Sql:
    """Build the condition `lower_bound <= value <= upper_bound`."""
    return build_and(build_binary(">=", value, lower_bound), build_binary("<=", value, upper_bound))


def build_step(value: Sql) -> Sql:
    """Return `value` as a named intermediate column, computed in the earliest possible subquery.

    Later subqueries then don't have to forward the columns of its arguments.
    """
    return Sql(lambda _, text, _repeated_text: text, (value, value))


def _parenthesise_operand(text: str) -> str:
    """Wrap `text` in parentheses if it is an operator expression, to preserve precedence."""
    return f"({text})" if type(text) is OperatorText else text


def _quote_text(text: str, quote: str) -> str:
    """Enclose `text` in the character `quote`, doubling each occurrence of it.

    Raise `EngineError` if `text` contains U+0000.
    """
    if "\0" in text:
        raise EngineError(
            "not_exportable", f"{text[:60]!r} contains a NUL character, which SQL can't represent."
        )
    return f"{quote}{text.replace(quote, 2 * quote)}{quote}"
