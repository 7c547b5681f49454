"""Translation of formulas to the expression graph. Booleans are 0 or 1, as in `engine.formulas`."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import cast

from engine.export.graph.nodes import (
    Node,
    Operation,
    build_case,
    build_lookup,
    build_max,
    build_min,
    build_node,
)
from engine.formulas import type_checker
from engine.formulas.operations import DATE_PARTS, MAX_DATE, MIN_DATE, SECONDS_PER_DAY, SECONDS_PER_YEAR

# In SQL each range check adds stages, and databases limit their number.
_MAX_CHECKED_PRODUCTS = 50
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
# The seconds in a unit, and the number of units in a period.
_CLOCK_PARTS = {"hour": (3_600.0, 24.0), "minute": (60.0, 60.0), "second": (1.0, 60.0)}


def translate_formula(
    root: type_checker.Node, columns: Mapping[str, Node], *, check_range: bool = True
) -> Node:
    """Translate the formula with the syntax tree `root` to a graph node. `columns` has the nodes by name.

    `check_range` guards products and quotients against overflow and underflow. Without it, the caller must
    ensure that neither occurs.
    """
    formula_nodes = root.list_post_order()
    check_range &= sum(node.op in ("*", "/") for node in formula_nodes) <= _MAX_CHECKED_PRODUCTS
    stack: list[Node] = []
    for node in formula_nodes:
        first_argument_index = len(stack) - len(node.arguments)
        stack[first_argument_index:] = [
            _translate_node(node, stack[first_argument_index:], columns, check_range)
        ]
    return stack[0]


def _translate_node(
    node: type_checker.Node, arguments: list[Node], columns: Mapping[str, Node], check_range: bool
) -> Node:
    """Translate one syntax tree `node` of a formula to a graph node, given its translated `arguments`.

    See `translate_formula` for `columns` and `check_range`.
    """
    operation = cast(Operation, node.op)
    if node.op == "column":
        return columns[node.value]
    if node.op == "constant":
        return build_node("cast", node.value, parameter="text" if node.type == "category" else "double")
    if node.op == "in":
        return build_node("indicator", build_node("in", arguments[0], parameter=list(node.value)))
    if node.op == "cut":
        (edges, bands), operand = node.value, arguments[0]
        branches = [(build_node("<=", operand, edge), band) for edge, band in zip(edges, bands, strict=False)]
        return build_case(*branches, (build_node(">", operand, edges[-1]), bands[-1]))
    if node.op == "same_level":
        return build_node("indicator", build_node("==", *arguments[:2]))
    if node.op in _COMPARISONS:
        return build_node("indicator", build_node(operation, *arguments))
    if node.op in ("*", "/"):
        # A constant operand overflows only with a value near the largest double.
        has_constant = any(argument.op == "constant" for argument in node.arguments)
        return build_node(operation, *arguments, parameter=check_range and not has_constant)
    if node.op in DATE_PARTS:
        return translate_date_part(node.op, arguments[0])
    if node.op in _COMPOSITE_OPERATIONS:
        return _COMPOSITE_OPERATIONS[node.op](*arguments)
    return build_node(operation, *arguments)


def translate_date_part(date_part: str, date: Node) -> Node:
    """Build `date_part` of `date`, which is in seconds since 1970. Weeks and weekdays follow ISO 8601."""
    if date_part == "trend":
        return date / SECONDS_PER_YEAR + 1970.0
    if date_part == "quarter":
        return build_node("ceil", build_node("month", date) / 3.0)
    if date_part == "week":
        thursday = date + (4.0 - translate_date_part("weekday", date)) * SECONDS_PER_DAY
        return build_node("floor", (build_node("dayofyear", thursday) - 1.0) / 7.0) + 1.0
    if date_part == "weekday":
        return _build_modulo(build_node("floor", date / SECONDS_PER_DAY) + 3.0, 7.0) + 1.0
    if date_part in _CLOCK_PARTS:
        unit_seconds, period = _CLOCK_PARTS[date_part]
        return _build_modulo(build_node("floor", date / unit_seconds), period)
    return build_node(cast(Operation, date_part), date)


def _build_modulo(unit_count: Node, period: float) -> Node:
    """Build the graph node of `unit_count` modulo `period`, which is non-negative."""
    return unit_count - build_node("floor", unit_count / period) * period


def _build_floor_division(dividend: Node, divisor: Node) -> Node:
    """Build the graph node of `dividend // divisor`, which is missing if the quotient is not finite."""
    return build_node("floor", build_node("/", dividend, divisor))


def _build_remainder(dividend: Node, divisor: Node) -> Node:
    """Build the graph node of `dividend % divisor`, which has the sign of `divisor`, as in Python."""
    return build_node("-", dividend, _build_floor_division(dividend, divisor) * divisor)


def _build_logical_operation(operation: Operation, *operands: Node) -> Node:
    """Join the 0/1 `operands` with `operation`, which is "and" or "or", into a 0/1 value."""
    conditions = (build_node("==", operand, 1) for operand in operands)
    return build_node("indicator", build_node(operation, *conditions))


def _add_days(date: Node, day_count: Node) -> Node:
    """Build `date`, in seconds since 1970, plus `day_count` days. The result is missing if out of range."""
    shifted_date = date + day_count * SECONDS_PER_DAY
    bounds = build_node(">=", shifted_date, MIN_DATE), build_node("<=", shifted_date, MAX_DATE)
    return build_case((build_node("and", *bounds), shifted_date))


# The formula operations that are built from others. Each remaining one is an `Operation` of the same name.
_COMPOSITE_OPERATIONS: dict[str, Callable[..., Node]] = {
    "round": lambda value: build_node("floor", value + 0.5),
    "min": lambda *values: reduce(build_min, values),
    "max": lambda *values: reduce(build_max, values),
    "clip": lambda value, low, high: build_min(build_max(value, low), high),
    "//": _build_floor_division,
    "%": _build_remainder,
    "negate": Node.__neg__,
    "and": partial(_build_logical_operation, "and"),
    "or": partial(_build_logical_operation, "or"),
    "not": lambda operand: 1.0 - operand,
    "is_missing": lambda value: build_node("indicator", build_node("is_missing", value)),
    "where": lambda condition, then, otherwise: build_lookup(condition, [(1, then), (0, otherwise)]),
    "coalesce": lambda *values: reduce(partial(build_node, "coalesce"), values),
    "add_days": _add_days,
    "days_between": lambda later, earlier: (later - earlier) / SECONDS_PER_DAY,
}
