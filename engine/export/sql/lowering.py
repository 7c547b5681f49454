"""Conversion of the expression graph to SQL expressions."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from engine.export.graph.nodes import Node, lower_graph
from engine.export.sql import arithmetic
from engine.export.sql.dialects import DialectBuilder, cast_to_double
from engine.export.sql.expressions import (
    Operand,
    Sql,
    build_and,
    build_binary,
    build_call,
    build_case,
    build_cast,
    build_chain,
    build_in,
    build_is_null,
    build_lookup,
    build_or,
    build_step,
    wrap_operand,
)
from engine.export.sql.trees import build_leaf_index, build_tree_sum

# The operations that depend on neither a parameter nor the dialect.
_SIMPLE_OPERATIONS: dict[str, Callable[..., Sql]] = {
    "step": build_step,
    "add": lambda *addends: build_chain("+", addends),
    "subtract": Sql.__sub__,
    "multiply": Sql.__mul__,
    "divide": Sql.__truediv__,
    "unchecked_exp": partial(build_call, "EXP"),
    "+": Sql.__add__,
    "-": Sql.__sub__,
    "*": Sql.__mul__,
    "/": arithmetic.build_division,
    "**": arithmetic.build_power,
    "log": arithmetic.build_log,
    "log10": arithmetic.build_log10,
    "log1p": arithmetic.build_log1p,
    "exp": arithmetic.build_exp,
    "sqrt": arithmetic.build_sqrt,
    "finite": arithmetic.nullify_infinite,
    **{
        name: partial(build_call, name.upper()) for name in ("sin", "cos", "abs", "floor", "ceil", "coalesce")
    },
    "==": partial(build_binary, "="),
    "!=": partial(build_binary, "<>"),
    "<": partial(build_binary, "<"),
    "<=": partial(build_binary, "<="),
    ">": partial(build_binary, ">"),
    ">=": partial(build_binary, ">="),
    "and": build_and,
    "or": build_or,
    "is_missing": build_is_null,
    "indicator": lambda condition: cast_to_double(build_cast(condition, "int")),
}


def lower_to_sql(results: Sequence[Node], inputs: Mapping[str, Sql], builder: DialectBuilder) -> list[Sql]:
    """Convert the graph nodes `results` to SQL. `inputs` has the SQL of each model input by name."""
    return lower_graph(results, partial(_lower_node, inputs, builder))


def _lower_node(inputs: Mapping[str, Sql], builder: DialectBuilder, node: Node, arguments: list[Sql]) -> Sql:
    """Convert the graph `node` to SQL, given the SQL of its `arguments` and of the model's `inputs`."""
    parameter = node.parameter
    match node.operation:
        case "input":
            return inputs[parameter]
        case "constant":
            return wrap_operand(parameter)
        case "cast":
            return build_cast(arguments[0], parameter)
        case "maximum":
            return builder.build_maximum(*arguments)
        case "minimum":
            return builder.build_minimum(*arguments)
        case "*" | "/" if parameter:
            return arithmetic.build_checked_product(node.operation, arguments[0], arguments[1], builder)
        case "year" | "month" | "day" | "dayofyear":
            return builder.extract_date_part(node.operation, arguments[0])
        case "in":
            return build_in(arguments[0], parameter)
        case "case":
            branches = zip(arguments[1::2], arguments[2::2], strict=True)
            return build_case(*branches, otherwise=_omit_null_default(node.arguments[0], arguments[0]))
        case "lookup":
            entries = zip(parameter, arguments[2:], strict=True)
            return build_lookup(arguments[0], entries, _omit_null_default(node.arguments[1], arguments[1]))
        case "index":
            return _build_index_case(arguments[0], *parameter)
        case "bucket":
            edge_branches = [
                (build_binary("<", arguments[0], edge), bucket_index)
                for bucket_index, edge in enumerate(parameter)
            ]
            return build_case(*edge_branches, otherwise=len(parameter))
        case "table":
            return wrap_operand(_look_up_cell(parameter, arguments))
        case "leaf_index":
            return build_leaf_index(parameter[0], parameter[1], arguments)
        case "tree_sum":
            return build_tree_sum(parameter[0], parameter[1], arguments)
    return _SIMPLE_OPERATIONS[node.operation](*arguments)


def _omit_null_default(node: Node, value: Sql) -> Sql | None:
    """Return `value`, the SQL of a CASE default `node`, or None to omit the ELSE if `node` is NULL."""
    return None if node.operation == "constant" and node.parameter is None else value


def _build_index_case(
    value: Sql, indices: Mapping[float | str, int], missing_index: int, default_index: int
) -> Sql:
    """Build a CASE that maps `value` through `indices`, with one branch for each distinct index.

    NULL maps to `missing_index`, and a value that is not in `indices` to `default_index`.
    """
    keys_by_index = defaultdict(list)
    for key, index in indices.items():
        keys_by_index[index].append(key)
    branches = [
        (build_binary("=", value, keys[0]) if len(keys) == 1 else build_in(value, keys), index)
        for index, keys in keys_by_index.items()
    ]
    return build_case((build_is_null(value), missing_index), *branches, otherwise=default_index)


def _look_up_cell(table: NDArray[Any], indices: Sequence[Sql]) -> Operand:
    """Return nested CASE expressions for the entry of `table` at `indices`, with zero as the default.

    If `indices` is empty, return the scalar `table` as a number.
    """
    if not indices:
        cell: float = table.item()
        return cell
    entries = [(index, _look_up_cell(row, indices[1:])) for index, row in enumerate(table) if row.any()]
    return build_lookup(indices[0], entries, table.dtype.type(0).item())
