"""Conversion of a parsed formula to a typed tree. Syntax that is not explicitly allowed is rejected."""

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from engine.core.errors import EngineError
from engine.data.column_names import NameMatcher
from engine.data.levels import format_intervals, format_level
from engine.data.table import ColumnInfo, ColumnType
from engine.formulas.operations import FUNCTIONS, OPERATIONS
from engine.formulas.parser import (
    MAX_DEPTH,
    MAX_LENGTH,
    Atom,
    ParsedFormula,
    make_depth_error,
    make_formula_error,
)


@dataclass(frozen=True)
class Node:
    """A typed expression node. `op` is a key of `OPERATIONS`, or one of the following, with `value`:

    - `column`: the column name.
    - `constant`: a float, a level, or None for missing.
    - `in`: the floats or levels to test against.
    - `cut`: the edges and the interval names.
    - `same_level`: None.
    """

    op: str
    type: ColumnType
    arguments: tuple[Node, ...] = ()
    value: Any = None
    size: int = 1  # the node count of this subtree, with shared nodes counted per use

    def list_post_order(self) -> list[Node]:
        """Return this tree's nodes, each after its arguments, with a shared node repeated for each use.

        The traversal is iterative, because the depth of `a + b + …` equals its number of terms.
        """
        nodes, pending_nodes = [], [self]
        while pending_nodes:
            nodes.append(pending_nodes.pop())
            pending_nodes += nodes[-1].arguments
        return nodes[::-1]


_ARITHMETIC = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
}  # fmt: skip
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_MISSING = Node("constant", "number")
_CONSTANTS = {
    "true": Node("constant", "boolean", value=1.0),
    "false": Node("constant", "boolean", value=0.0),
    "pi": Node("constant", "number", value=math.pi),
    "null": _MISSING,
    "none": _MISSING,
}
_SPECIAL_FUNCTIONS = ("where", "coalesce", "is_missing")
_TYPE_DESCRIPTIONS = {
    "number": "a number",
    "category": "text",
    "boolean": "a boolean",
    "datetime": "a date",
}


def check_types(
    parsed_formula: ParsedFormula, columns: Mapping[str, ColumnInfo], matcher: NameMatcher, location: str
) -> Node:
    """Return the typed tree of `parsed_formula`, or raise `EngineError` for an invalid name or type.

    `matcher` resolves its names among `columns`, and `location` prefixes error messages.
    """
    return _TypeChecker(parsed_formula.atoms, columns, matcher, location).build_typed_node(
        parsed_formula.tree, 0
    )


def resolve_column(atom: Atom, matcher: NameMatcher) -> str | None:
    """Return the column that `atom` refers to, or None for a literal, a constant or an unknown name."""
    if atom.kind in ("number", "text") or _is_builtin_constant(atom, matcher):
        return None
    return matcher.find_match(atom.text)


def _is_builtin_constant(atom: Atom, matcher: NameMatcher) -> bool:
    """Return whether `atom` is a built-in constant such as `pi`, and not exactly a column's name."""
    return (
        atom.kind == "word" and atom.text.lower() in _CONSTANTS and matcher.find_match(atom.text) != atom.text
    )


@dataclass(frozen=True)
class _TypeChecker:
    """Converts the syntax tree of one formula to typed `Node`s."""

    atoms: Mapping[str, Atom]
    columns: Mapping[str, ColumnInfo]
    matcher: NameMatcher
    location: str

    def build_typed_node(self, tree: ast.expr, depth: int) -> Node:
        """Recursively convert `tree`, at nesting level `depth`, to a typed node.

        Raise `EngineError` for unsupported syntax, an invalid name or type, or nesting beyond `MAX_DEPTH`.
        """
        if depth > MAX_DEPTH:
            raise make_depth_error(self.location)

        def build_child_node(child: ast.expr) -> Node:
            """Return the typed node of the subexpression `child`, at nesting level `depth` + 1."""
            return self.build_typed_node(child, depth + 1)

        match tree:
            case ast.Name(id=name):
                return self._build_atom_node(self.atoms[name])
            case ast.BinOp(op=op) if type(op) in _ARITHMETIC:
                return self._build_operator_chain_node(tree, depth)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._make_operation_node("not", self._coerce_to_boolean(build_child_node(operand)))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                return self._build_unary_node(build_child_node(operand), isinstance(sign, ast.USub))
            case ast.BoolOp(op=op, values=values):
                operands = [self._coerce_to_boolean(build_child_node(value)) for value in values]
                return self._make_operation_node("and" if isinstance(op, ast.And) else "or", *operands)
            case ast.Compare(left=left, ops=[ast.In() | ast.NotIn() as op], comparators=[choices]):
                membership = self._build_membership_node(
                    build_child_node(left), self._build_constant_nodes(choices, depth, "`in`")
                )
                return membership if isinstance(op, ast.In) else self._make_operation_node("not", membership)
            case ast.Compare(left=left, ops=ops, comparators=comparators) if set(map(type, ops)) <= set(
                _COMPARISONS
            ):
                pairs = zip(ops, pairwise(map(build_child_node, [left, *comparators])), strict=True)
                comparisons = [
                    self._build_comparison_node(_COMPARISONS[type(op)], *pair) for op, pair in pairs
                ]
                return (
                    comparisons[0]
                    if len(comparisons) == 1
                    else self._make_operation_node("and", *comparisons)
                )
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return self._build_call_node(
                    "where",
                    [build_child_node(test), build_child_node(body), build_child_node(otherwise)],
                )
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                function = self.atoms[name].text.lower()
                if function == "cut" and len(arguments) in (2, 3):
                    constant_lists = [
                        self._build_constant_nodes(argument, depth, "`cut`") for argument in arguments[1:]
                    ]
                    return self._build_cut_node(build_child_node(arguments[0]), *constant_lists)
                self._check_signature(function, len(arguments))
                return self._build_call_node(function, [build_child_node(argument) for argument in arguments])
        raise self._make_formula_error(
            "only arithmetic, comparisons, and, or, not, in, if … else and functions are allowed."
        )

    def _build_operator_chain_node(self, tree: ast.expr, depth: int) -> Node:
        """Return the typed node of `tree`, a left-associative chain such as `a + b - c`.

        The chain counts as one nesting level, so all its operands are at `depth` + 1.
        """
        operations = []
        while isinstance(tree, ast.BinOp) and type(tree.op) in _ARITHMETIC:
            operations.append((_ARITHMETIC[type(tree.op)], tree.right))
            tree = tree.left
        node = self.build_typed_node(tree, depth + 1)
        for op, operand in reversed(operations):
            node = self._build_arithmetic_node(op, node, self.build_typed_node(operand, depth + 1))
        return node

    def _build_atom_node(self, atom: Atom) -> Node:
        """Return the constant or column node for `atom`.

        `atom` is an operand token. Raise `EngineError` if it names an unknown column.
        """
        if atom.kind == "number":
            return Node("constant", "number", value=float(atom.text))
        if atom.kind == "text":
            return Node("constant", "category", value=format_level(atom.text))
        if _is_builtin_constant(atom, self.matcher):
            return _CONSTANTS[atom.text.lower()]
        name = self.matcher.require_match(atom.text, self.location)
        return Node("column", self.columns[name].type, value=name)

    def _build_unary_node(self, operand: Node, is_negative: bool) -> Node:
        """Return the node for unary plus or minus on a number, folding a constant `operand`.

        `is_negative` selects minus. Raise `invalid_formula` unless `operand` is a number or a boolean.
        """
        self._require_type("number", "a unary + or -", operand)
        if operand.op == "constant" and operand.value is not None:
            return Node("constant", "number", value=-operand.value if is_negative else operand.value)
        return self._make_operation_node("negate", operand) if is_negative else operand

    def _build_arithmetic_node(self, op: str, left_operand: Node, right_operand: Node) -> Node:
        """Return the node for an arithmetic `op`: on numbers, date ± days, or date − date (in days).

        Raise `invalid_formula` for any other operand types.
        """
        if op == "+" and right_operand.type == "datetime":
            left_operand, right_operand = right_operand, left_operand
        if op == "-" and "datetime" in (left_operand.type, right_operand.type):
            left_operand, right_operand = (
                self._coerce_to_date(left_operand),
                self._coerce_to_date(right_operand),
            )
        if left_operand.type == "datetime" and op in ("+", "-"):
            if op == "-" and right_operand.type == "datetime":
                return self._make_operation_node("days_between", left_operand, right_operand)
            return self._make_operation_node(
                "add_days", left_operand, self._build_unary_node(right_operand, op == "-")
            )
        self._require_type("number", op, left_operand, right_operand)
        return self._make_operation_node(op, left_operand, right_operand)

    def _build_comparison_node(self, op: str, left_operand: Node, right_operand: Node) -> Node:
        """Return the node for a comparison `op` on operands of one type. Text allows only == and !=.

        Raise `invalid_formula` for any other operands.
        """
        left_operand, right_operand = (
            self._coerce_constant(right_operand, left_operand),
            self._coerce_constant(left_operand, right_operand),
        )
        if self._unify_types(op, [left_operand, right_operand]) != "category":
            return self._make_operation_node(op, left_operand, right_operand)
        if op not in ("==", "!="):
            raise self._make_formula_error(f"text has no order, so {op} can't compare it. Use ==, != or in.")
        if left_operand.op == "constant":
            left_operand, right_operand = right_operand, left_operand
        equality = (
            self._build_membership_node(left_operand, [right_operand])
            if right_operand.op == "constant"
            else self._make_operation_node("same_level", left_operand, right_operand)
        )
        return equality if op == "==" else self._make_operation_node("not", equality)

    def _build_membership_node(self, operand: Node, choices: Sequence[Node]) -> Node:
        """Return the `in` node that tests `operand` against the constant `choices`.

        Raise `invalid_formula` if their types are incompatible.
        """
        choices = [self._coerce_constant(operand, choice) for choice in choices]
        self._unify_types("`in`", [operand, *choices])
        return self._make_operation_node(
            "in", operand, value=tuple(dict.fromkeys(choice.value for choice in choices))
        )

    def _coerce_constant(self, reference: Node, node: Node) -> Node:
        """Convert a constant `node` to the type of `reference`, the operand that it is compared with.

        Return `node` unchanged if it is not a constant or no conversion applies. Raise `invalid_formula` if
        it is null, or is not a valid date or boolean where one is required.
        """
        if node.op != "constant":
            return node
        if node.value is None:
            raise self._make_formula_error("a comparison with null is always missing. Use is_missing(…).")
        if reference.type == "datetime":
            return self._coerce_to_date(node)
        if reference.type == "category" and reference.op != "constant" and node.type != "category":
            value = bool(node.value) if node.type == "boolean" else node.value
            return Node("constant", "category", value=format_level(value))
        if reference.type == "boolean" and node.type == "category":
            words = (
                self.columns[reference.value].value_format.words
                if reference.op == "column"
                else ("false", "true")
            )
            valid_words = [format_level(word).lower() for word in (*words, "false", "true")]
            if node.value.lower() not in valid_words:
                raise self._make_formula_error(
                    f"a boolean value must be {words[0]!r} or {words[1]!r}, not {node.value!r}."
                )
            return Node("constant", "boolean", value=float(valid_words.index(node.value.lower()) % 2))
        return node

    def _coerce_to_date(self, node: Node) -> Node:
        """Convert the text constant `node`, in ISO 8601 (UTC by default), to a datetime constant.

        Return any other node unchanged. Raise `invalid_formula` if the text is not a date.
        """
        if node.op != "constant" or node.type != "category":
            return node
        try:
            timestamp = datetime.fromisoformat(node.value)
        except ValueError:
            raise self._make_formula_error(
                f"{node.value!r} is not a date like '2024-01-31' or '2024-01-31 18:30'."
            ) from None
        return Node(
            "constant", "datetime", value=timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
        )

    def _check_signature(self, function: str, argument_count: int) -> None:
        """Raise an error unless `function` exists and accepts `argument_count` arguments."""
        if function == "cut":
            raise self._make_formula_error("write cut(x, [edges]) or cut(x, [edges], [names]).")
        if function not in FUNCTIONS and function not in _SPECIAL_FUNCTIONS:
            valid_names = ", ".join(sorted([*FUNCTIONS, *_SPECIAL_FUNCTIONS, "cut"]))
            raise self._make_formula_error(
                f"there is no function {function!r}. Valid functions: {valid_names}."
            )
        arity = OPERATIONS[function].arity
        if argument_count != arity and (arity is not None or argument_count < 2):
            raise self._make_formula_error(
                f"{function} takes {arity or 'two or more'} argument(s), not {argument_count}."
            )

    def _build_call_node(self, function: str, arguments: list[Node]) -> Node:
        """Check the argument types of a call to `function`, and return its node."""
        if function == "is_missing":
            return self._make_operation_node(function, *arguments)
        if function == "where":
            return self._build_selection_node(
                function, [self._coerce_to_boolean(arguments[0])], arguments[1:]
            )
        has_dates = any(argument.type == "datetime" for argument in arguments)
        if function == "coalesce" or (has_dates and function in ("min", "max", "clip")):
            return self._build_selection_node(function, [], arguments)
        if FUNCTIONS[function].argument_type == "datetime":
            arguments = [self._coerce_to_date(argument) for argument in arguments]
        self._require_type(FUNCTIONS[function].argument_type, function, *arguments)
        return self._make_operation_node(function, *arguments)

    def _build_selection_node(self, function: str, conditions: list[Node], operands: list[Node]) -> Node:
        """Return the node for a `function`, such as `where` or `coalesce`, that selects one of `operands`.

        The `operands` must have one type, which is the result's. `conditions` are the boolean arguments
        before them.
        """
        if any(operand.type == "datetime" for operand in operands):
            operands = [self._coerce_to_date(operand) for operand in operands]
        result_type = self._unify_types(
            function, [operand for operand in operands if operand is not _MISSING]
        )
        operands = [
            replace(operand, type=result_type) if operand is _MISSING else operand for operand in operands
        ]
        return replace(self._make_operation_node(function, *conditions, *operands), type=result_type)

    def _build_cut_node(self, operand: Node, edges: list[Node], labels: list[Node] | None = None) -> Node:
        """Return the `cut` node that bins `operand` at `edges`, into intervals named by `labels`.

        Raise `invalid_formula` unless `operand` is numeric, `edges` ascend strictly, and each interval has a
        distinct name. If `labels` is None, the names are generated from `edges`.
        """
        self._require_type("number", "cut", operand, *edges)
        edge_values = tuple(edge.value for edge in edges)
        if any(upper_edge <= lower_edge for lower_edge, upper_edge in pairwise(edge_values)):
            raise self._make_formula_error("the edges of `cut` must be strictly ascending.")
        interval_names = (
            tuple(format_level(label.value) for label in labels) if labels else format_intervals(edge_values)
        )
        if len(set(interval_names)) != len(interval_names) or len(interval_names) != len(edge_values) + 1:
            raise self._make_formula_error(
                f"`cut` with {len(edge_values)} edge(s) needs {len(edge_values) + 1} distinct interval names."
            )
        return replace(
            self._make_operation_node("cut", operand, value=(edge_values, interval_names)), type="category"
        )

    def _build_constant_nodes(self, tree: ast.expr, depth: int, operation: str) -> list[Node]:
        """Return the typed element nodes of the list literal `tree`, at nesting level `depth`.

        Raise `invalid_formula` naming `operation` unless `tree` is a non-empty list of non-null constants.
        """
        if isinstance(tree, ast.List | ast.Tuple) and tree.elts:
            nodes = [self.build_typed_node(element, depth + 1) for element in tree.elts]
            if all(node.op == "constant" and node.value is not None for node in nodes):
                return nodes
        raise self._make_formula_error(f"{operation} needs a list of constants, like [1, 2] or ['a', 'b'].")

    def _coerce_to_boolean(self, node: Node) -> Node:
        """Return `node` as a boolean. A number is true if it is non-zero; other types are rejected."""
        self._require_type("number", "a condition", node)
        zero = Node("constant", "number", value=0.0)
        return node if node.type == "boolean" else self._make_operation_node("!=", node, zero)

    def _require_type(self, expected_type: ColumnType, operation: str, *nodes: Node) -> None:
        """Raise an error unless all `nodes` have the `expected_type` type. A boolean counts as a number.

        `operation` names the operator or function in the message.
        """
        for node in nodes:
            if node.type != expected_type and (node.type, expected_type) != ("boolean", "number"):
                raise self._make_formula_error(
                    f"{operation} needs {_TYPE_DESCRIPTIONS[expected_type]}, but {self._describe_node(node)}."
                )

    def _unify_types(self, operation: str, nodes: Sequence[Node]) -> ColumnType:
        """Return the common type of `nodes`, or raise an error. Numbers and booleans unify to number.

        `operation` names the operator or function in the message. An empty `nodes` has the type number.
        """
        types = {node.type: node for node in nodes}
        if types.keys() == {"number", "boolean"} or not types:
            return "number"
        if len(types) > 1:
            descriptions = " and ".join(map(self._describe_node, types.values()))
            raise self._make_formula_error(f"{operation} needs operands of one type, but {descriptions}.")
        return nodes[0].type

    def _describe_node(self, node: Node) -> str:
        """Describe the type of `node` for an error message, such as "'sky' is text"."""
        label = "one operand" if node.value is None or node.arguments else repr(node.value)
        return f"{label} is {_TYPE_DESCRIPTIONS[node.type]}"

    def _make_operation_node(self, op: str, *arguments: Node, value: Any = None) -> Node:
        """Return the node that applies `op` to `arguments`. Raise an error if the tree is too large.

        `value` is the operation's constant parameter, such as the choices of `in`.
        """
        # a < b < c evaluates b twice, so nested chains could expand a short text exponentially.
        node_count = 1 + sum(argument.size for argument in arguments)
        if node_count > 2 * MAX_LENGTH:
            raise self._make_formula_error(
                f"the formula expands to more than {2 * MAX_LENGTH:,} operations. "
                "Split it into several derived columns."
            )
        return Node(
            op, OPERATIONS[op].result_type if op in OPERATIONS else "boolean", arguments, value, node_count
        )

    def _make_formula_error(self, reason: str) -> EngineError:
        """Return an `invalid_formula` error with `reason` for this formula."""
        return make_formula_error(self.location, reason)
