"""The nodes of the expression graph, and its traversal. Every exporter implements each `Operation`.

A node is a column of numbers, of text or of conditions. Any of them may be missing in a row, and conditions
have SQL's three-valued logic. An operation on a missing value is missing unless its comment states otherwise.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

Operation = Literal[
    "input",  # `parameter` is the name
    "constant",  # `parameter` is the value
    "cast",  # fixes the SQL type, which is `parameter`: "double" or "text"
    "step",  # the identity; SQL computes it in the earliest stage
    # Arithmetic whose caller prevents overflow, or checks the result with "finite". "add" is n-ary.
    "add", "subtract", "multiply", "divide", "unchecked_exp", "maximum", "minimum",
    # Operations that are missing where their result is not finite. For "*" and "/", `parameter` is whether
    # the operands may have any magnitude.
    "+", "-", "*", "/", "**", "log", "log10", "log1p", "exp", "sqrt", "sin", "cos", "finite",
    "abs", "floor", "ceil",
    "year", "month", "day", "dayofyear",  # of seconds since 1970
    # Conditions. For "in", `parameter` has the members.
    "==", "!=", "<", "<=", ">", ">=", "and", "or", "is_missing", "in",
    "indicator",  # a condition as 0 or 1
    "coalesce",  # the first of two arguments that is not missing
    "case", "lookup", "index",  # see `build_case`, `build_lookup` and `build_index`
    "bucket",  # the count of ascending edges in `parameter` that are at most the value; arbitrary if missing
    "table",  # the entry of the array in `parameter` at the arguments, which are valid indices
    "leaf_index",  # `parameter` is a `FlatTree` and the level count of each category; arguments are features
    "tree_sum",  # `parameter` is an `Ensemble` and an output index; arguments are features
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Node:
    """`operation` applied to `arguments`. A node that is used several times is computed once."""

    operation: Operation
    arguments: tuple[Node, ...] = ()
    parameter: Any = None

    def __add__(self, operand: Operand) -> Node:
        """Build the sum of this node and `operand`, with no overflow check."""
        return build_node("add", self, operand)

    def __radd__(self, operand: float) -> Node:
        """Build the sum of the constant `operand` and this node, with no overflow check."""
        return build_node("add", operand, self)

    def __sub__(self, operand: Operand) -> Node:
        """Build this node minus `operand`, with no overflow check."""
        return build_node("subtract", self, operand)

    def __rsub__(self, operand: float) -> Node:
        """Build the constant `operand` minus this node, with no overflow check."""
        return build_node("subtract", operand, self)

    def __mul__(self, operand: Operand) -> Node:
        """Build the product of this node and `operand`, with no overflow or underflow check."""
        return build_node("multiply", self, operand)

    def __truediv__(self, operand: Operand) -> Node:
        """Build this node divided by `operand`, with no check for overflow or a zero divisor."""
        return build_node("divide", self, operand)

    def __rtruediv__(self, operand: float) -> Node:
        """Build the constant `operand` divided by this node, with no check for overflow or a zero divisor."""
        return build_node("divide", operand, self)

    def __neg__(self) -> Node:
        """Build the product of this node and −1."""
        return self * -1.0


Constant = float | int | str | None  # None is a missing value
Operand = Node | Constant


def build_node(operation: Operation, *operands: Operand, parameter: Any = None) -> Node:
    """Build the node that applies `operation` with `parameter` to `operands`, which may be constants."""
    arguments = (
        operand if isinstance(operand, Node) else Node("constant", parameter=operand) for operand in operands
    )
    return Node(operation, tuple(arguments), parameter)


def build_double(value: Operand) -> Node:
    """Build a cast of `value` to a double, so that SQL doesn't infer an integer or decimal type."""
    return build_node("cast", value, parameter="double")


def build_case(*branches: tuple[Node, Operand], otherwise: Operand = None) -> Node:
    """Build a conditional node: the result of the first `(condition, result)` in `branches` that is true.

    If no condition is true, the value is `otherwise`.
    """
    return build_node("case", otherwise, *(operand for branch in branches for operand in branch))


def build_lookup(key: Node, table: Iterable[tuple[float | str, Operand]], otherwise: Operand = None) -> Node:
    """Build a node that maps `key` through the `(constant, result)` pairs of `table`.

    If no constant equals `key`, the value is `otherwise`.
    """
    results = dict(table)
    return build_node("lookup", key, otherwise, *results.values(), parameter=list(results))


def build_index(value: Node, index_by_value: dict[Any, int], missing_index: int, default_index: int) -> Node:
    """Build a node that maps `value` to an integer through `index_by_value`.

    A missing value maps to `missing_index`, and one that is not in `index_by_value` to `default_index`.
    """
    return build_node("index", value, parameter=(index_by_value, missing_index, default_index))


def build_min(left_operand: Node, right_operand: Operand) -> Node:
    """Build the minimum of `left_operand` and `right_operand`, which is missing if either is."""
    return build_case(
        (build_node("<=", left_operand, right_operand), left_operand),
        (build_node(">", left_operand, right_operand), right_operand),
    )


def build_max(left_operand: Node, right_operand: Operand) -> Node:
    """Build the maximum of `left_operand` and `right_operand`, which is missing if either is."""
    return build_case(
        (build_node(">=", left_operand, right_operand), left_operand),
        (build_node("<", left_operand, right_operand), right_operand),
    )


class GraphBackend:
    """The `MathBackend` with which a basis builds its terms as nodes."""

    def exp(self, value: Operand, /) -> Node:
        """Build the exponential of `value`, which must not overflow."""
        return build_node("unchecked_exp", value)

    def maximum(self, left_operand: Operand, right_operand: Operand, /) -> Node:
        """Build the maximum of `left_operand` and `right_operand`, which must not be missing."""
        return build_node("maximum", left_operand, right_operand)

    def minimum(self, left_operand: Operand, right_operand: Operand, /) -> Node:
        """Build the minimum of `left_operand` and `right_operand`, which must not be missing."""
        return build_node("minimum", left_operand, right_operand)


class _HasArguments(Protocol):
    """A node of any directed acyclic graph."""

    @property
    def arguments(self) -> tuple[Self, ...]:
        """The nodes that this node is computed from."""


def sort_nodes_topologically[Vertex: _HasArguments](output_nodes: Sequence[Vertex]) -> list[Vertex]:
    """Return `output_nodes` and their transitive arguments once each, with arguments first.

    The traversal is iterative, so the graph depth is unlimited.
    """
    visited_nodes: dict[Vertex, None] = {}
    stack = [(output_node, False) for output_node in reversed(output_nodes)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            visited_nodes[node] = None
        elif node not in visited_nodes:
            stack.append((node, True))
            stack += [(argument, False) for argument in reversed(node.arguments)]
    return list(visited_nodes)


def lower_graph[Target](
    output_nodes: Sequence[Node], lower_node: Callable[[Node, list[Target]], Target]
) -> list[Target]:
    """Convert the graph's `output_nodes` to an exporter's representation, such as SQL or ONNX.

    `lower_node(node, converted arguments)` is called once per node, in topological order.
    """
    value_by_node: dict[Node, Target] = {}
    for node in sort_nodes_topologically(output_nodes):
        value_by_node[node] = lower_node(node, [value_by_node[argument] for argument in node.arguments])
    return [value_by_node[output_node] for output_node in output_nodes]
