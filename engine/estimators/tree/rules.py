"""Formatting of a tree for display: a flat list of nodes, and a text rule for each leaf."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from engine.core.number_format import format_distinct_values, format_probability, format_significant_digits
from engine.data.levels import format_level
from engine.data.target import TargetEncoding
from engine.estimators.tree.flat_tree import FlatTree
from engine.estimators.tree.node_arrays import LEAF, PRESENCE_THRESHOLD
from engine.features.encoder import Encoder
from engine.features.names import make_unique_names
from engine.spec.results import TreeNode, TreeView

MAX_NODES = 5_000
# Up to this level count, a condition always lists the included levels, never the excluded ones.
_MAX_LEVELS_FOR_INCLUSION_LIST = 12
_MAX_DISPLAYED_LEVELS = 50


@dataclass(frozen=True)
class _Feature:
    """A feature's name and, if it is categorical, its level names."""

    name: str
    levels: tuple[str, ...] | None = None


@dataclass(frozen=True)
class _Constraint:
    """A feature's values that satisfy a path's splits: `lower_bound` < x <= `upper_bound`, or codes."""

    lower_bound: float = -np.inf
    upper_bound: float = PRESENCE_THRESHOLD
    included_codes: frozenset[int] | None = None
    excluded_codes: frozenset[int] = frozenset()
    allows_missing: bool = True


class TreeFormatter:
    """Formats the nodes, conditions and rules of `tree` with the original column, level and class names."""

    def __init__(self, tree: FlatTree, encoder: Encoder, target_encoding: TargetEncoding) -> None:
        """List the features of `encoder`, and create a cache of the formatted conditions of `tree`."""
        self._tree, self._target_encoding, self._features = tree, target_encoding, _list_features(encoder)
        self._format_condition_cached = lru_cache(MAX_NODES)(self._format_condition)  # paths share prefixes

    def format_path(self, node: int) -> list[str]:
        """Return the split conditions on the path from the root to `node`."""
        return [self._format_condition_cached(node) for node in self._tree.get_node_path(int(node))[1:]]

    def build_view(self, max_depth: int | None = None) -> TreeView:
        """Return the nodes and if-then rules down to `max_depth`, or the last depth within `MAX_NODES`."""
        depths = self._tree.depths
        last_depth = int(np.searchsorted(np.cumsum(np.bincount(depths)), MAX_NODES, side="right")) - 1
        last_depth = last_depth if max_depth is None else min(last_depth, max_depth)
        nodes = {
            node: self._build_tree_node(node, depth, last_depth)
            for node, depth in enumerate(depths)
            if depth <= last_depth
        }
        return TreeView(
            depth=max(depths),
            leaves=self._tree.feature.count(LEAF),
            truncated=last_depth < max(depths),
            nodes=list(nodes.values()),
            rules=list(self._format_rules(nodes)),
        )

    def _build_tree_node(self, node: int, depth: int, last_depth: int) -> TreeNode:
        """Return the `TreeNode` of `node`, without split fields if it is a leaf or is at `last_depth`."""
        tree, target_encoding = self._tree, self._target_encoding
        value = target_encoding.compute_predictions(tree.get_node_values(np.array([node])))
        label = (
            target_encoding.classes[target_encoding.predict_classes(value)[0]]
            if target_encoding.classes
            else float(value[0])
        )
        tree_node = TreeNode(
            id=node,
            parent=tree.parents[node] if node else None,
            depth=depth,
            rows=tree.rows[node],
            condition=self._format_condition(node) if node else None,
            prediction=label,
            probabilities=target_encoding.compute_probabilities(value)[0].tolist()
            if target_encoding.classes
            else None,
        )
        if tree.feature[node] == LEAF or depth == last_depth:
            return tree_node
        feature, threshold = self._features[tree.feature[node]], tree.threshold[node]
        split_fields = {
            "feature": feature.name,
            "threshold": None if feature.levels or threshold == PRESENCE_THRESHOLD else threshold,
            "levels": [feature.levels[code] for code in tree.levels[node]] if feature.levels else None,
            "missing": "left" if tree.missing_left[node] else "right",
            "left": tree.left[node],
            "right": tree.left[node] + 1,
        }
        return tree_node.model_copy(update=split_fields)

    def _format_rules(self, nodes: dict[int, TreeNode]) -> Iterator[str]:
        """Yield an `if … then …` rule for each leaf of `nodes`, from left to right.

        All splits on one feature are merged into one condition, which limits the length of a deep tree's
        rules.
        """
        prediction_texts = _format_predictions([node for node in nodes.values() if node.left is None])
        stack: list[tuple[TreeNode, dict[int, _Constraint]]] = [(nodes[0], {})]
        while stack:
            node, constraints = stack.pop()
            if node.left is None:
                conditions = [
                    _format_constraint(self._features[feature], constraint)
                    for feature, constraint in constraints.items()
                ]
                conditions = [
                    f"({condition})" if condition.endswith(_OR_MISSING) and len(conditions) > 1 else condition
                    for condition in conditions
                ]
                yield (
                    f"if {' and '.join(conditions)} then {prediction_texts[node.id]}"
                    if conditions
                    else f"always {prediction_texts[node.id]}"
                )
                continue
            feature = self._tree.feature[node.id]
            for child in (node.left + 1, node.left):
                child_constraint = self._intersect_constraint(constraints.get(feature, _Constraint()), child)
                stack.append((nodes[child], constraints | {feature: child_constraint}))

    def _format_condition(self, node: int) -> str:
        """Return the text of the split condition that leads from the parent of `node` to `node`."""
        feature = self._features[self._tree.feature[self._tree.parents[node]]]
        return _format_constraint(feature, self._intersect_constraint(_Constraint(), node))

    def _intersect_constraint(self, constraint: _Constraint, child: int) -> _Constraint:
        """Return the intersection of `constraint` with the split condition that leads to `child`."""
        tree, parent = self._tree, self._tree.parents[child]
        is_left, threshold = child == tree.left[parent], tree.threshold[parent]
        constraint = replace(
            constraint, allows_missing=constraint.allows_missing and tree.missing_left[parent] == is_left
        )
        if parent not in tree.levels:
            if is_left:
                return replace(constraint, upper_bound=min(constraint.upper_bound, threshold))
            return replace(constraint, lower_bound=max(constraint.lower_bound, threshold))
        left_codes = frozenset(tree.levels[parent])
        if is_left:
            return replace(
                constraint,
                included_codes=left_codes
                if constraint.included_codes is None
                else constraint.included_codes & left_codes,
            )
        return replace(constraint, excluded_codes=constraint.excluded_codes | left_codes)


_OR_MISSING = " or missing"


def _list_features(encoder: Encoder) -> list[_Feature]:
    """Return the features of `encoder` in the tree's index order: numeric, then categorical."""
    variables = [*encoder.numbers, *encoder.categories]
    names = make_unique_names(
        [variable.name for variable in variables], [(variable.column,) for variable in variables]
    )
    levels = [None] * len(encoder.numbers) + [tuple(category.levels) for category in encoder.categories]
    return list(map(_Feature, names, levels, strict=True))


def _format_constraint(feature: _Feature, constraint: _Constraint) -> str:
    """Return `constraint` on `feature` as text, including whether it allows missing values."""
    condition = (
        _format_numeric_constraint(feature.name, constraint)
        if feature.levels is None
        else _format_categorical_constraint(feature, constraint)
    )
    return (
        f"{feature.name} is missing"
        if condition is None
        else condition + _OR_MISSING * constraint.allows_missing
    )


def _format_numeric_constraint(name: str, constraint: _Constraint) -> str | None:
    """Return the interval of `constraint` as text, or None if it is empty.

    Thresholds have 15 significant digits: enough to apply a rule, without a midpoint's rounding error. `name`
    is the feature's name in the text.
    """
    if constraint.lower_bound >= constraint.upper_bound:
        return None
    if constraint.upper_bound == PRESENCE_THRESHOLD:
        return (
            f"{name} is present"
            if constraint.lower_bound == -np.inf
            else f"{name} > {constraint.lower_bound:.15g}"
        )
    prefix = "" if constraint.lower_bound == -np.inf else f"{constraint.lower_bound:.15g} < "
    return f"{prefix}{name} <= {constraint.upper_bound:.15g}"


def _format_categorical_constraint(feature: _Feature, constraint: _Constraint) -> str | None:
    """Return the level set of `constraint` as an `is`, `in` or `not in` condition, or None if it is empty."""
    levels = feature.levels or ()
    codes, operator = constraint.excluded_codes, "not in"
    if constraint.included_codes is not None or len(levels) <= _MAX_LEVELS_FOR_INCLUSION_LIST:
        codes, operator = (
            (
                frozenset(range(len(levels)))
                if constraint.included_codes is None
                else constraint.included_codes
            )
            - constraint.excluded_codes,
            "in",
        )
    if not codes:
        return None
    if len(codes) == 1 and operator == "in":
        return f"{feature.name} is {levels[min(codes)]}"
    level_names = ", ".join(levels[code] for code in sorted(codes)[:_MAX_DISPLAYED_LEVELS])
    suffix = f", … {len(codes) - _MAX_DISPLAYED_LEVELS:,} more" if len(codes) > _MAX_DISPLAYED_LEVELS else ""
    return f"{feature.name} {operator} {{{level_names}{suffix}}}"


def _format_predictions(leaves: list[TreeNode]) -> dict[int, str]:
    """Return the text of the prediction and row count of each of `leaves`, by node ID.

    Numbers have enough digits to distinguish the leaves.
    """
    if leaves[0].probabilities is None:
        prediction_texts = format_distinct_values(
            [float(leaf.prediction) for leaf in leaves], format_significant_digits, 6
        )
        prefixes = [f"{value} (" for value in prediction_texts]
    else:
        probabilities = list({value for leaf in leaves for value in leaf.probabilities or ()})
        text_by_probability = dict(
            zip(probabilities, format_distinct_values(probabilities, format_probability, 2, 4), strict=True)
        )
        prefixes = [
            f"{format_level(leaf.prediction)} "
            f"({' / '.join(text_by_probability[value] for value in leaf.probabilities or ())}; "
            for leaf in leaves
        ]
    return {
        leaf.id: f"{prefix}{leaf.rows:,} row{'s' * (leaf.rows != 1)})"
        for leaf, prefix in zip(leaves, prefixes, strict=True)
    }
