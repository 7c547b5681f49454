"""SQL for the leaf of a decision tree, and for the sum of an ensemble of symmetric trees."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from engine.estimators.boosting.ensemble import Ensemble
from engine.estimators.tree.flat_tree import FlatTree
from engine.estimators.tree.node_arrays import LEAF, PRESENCE_THRESHOLD
from engine.export.sql.dialects import cast_to_double
from engine.export.sql.expressions import (
    Dialect,
    Operand,
    Sql,
    build_call,
    build_chain,
    build_lookup,
    format_literal,
    render_membership_test,
    wrap_operand,
)

# One CASE expression covers this many tree levels, since databases limit the depth of an expression.
_TREE_LEVELS_PER_STEP = 7


def build_leaf_index(tree: FlatTree, level_counts: Sequence[int], features: Sequence[Sql]) -> Sql:
    """Build SQL for the node index of a row's leaf in `tree`.

    `features` are the numeric columns, then each category's level index. `level_counts` has each category's
    number of levels. Each CASE expression descends `_TREE_LEVELS_PER_STEP` tree levels.
    """
    pending_nodes: list[int] = []

    def render_subtree(dialect: Dialect, names: Mapping[int, str], node: int, remaining_depth: int) -> str:
        """Return nested CASEs for `remaining_depth` levels below `node`. `names` has the feature columns."""
        feature, true_child, is_missing_left = tree.feature[node], tree.left[node], tree.missing_left[node]
        if feature == LEAF or not remaining_depth:
            return str(node)
        false_child, category_index = true_child + 1, feature - (len(features) - len(level_counts))
        if category_index >= 0:
            missing_codes = [level_counts[category_index]] if is_missing_left else []
            condition = render_membership_test(dialect, names[feature], tree.levels[node] + missing_codes)
        else:
            # A parser that rounds the last digit up would read the largest double as infinity.
            threshold = 1.79e308 if tree.threshold[node] == PRESENCE_THRESHOLD else tree.threshold[node]
            condition = f"{names[feature]} {'>' if is_missing_left else '<='} {format_literal(threshold)}"
            if is_missing_left:  # a NULL never satisfies the condition, so it takes the ELSE branch
                true_child, false_child = false_child, true_child
        return (
            f"CASE WHEN {condition} THEN {render_subtree(dialect, names, true_child, remaining_depth - 1)} "
            f"ELSE {render_subtree(dialect, names, false_child, remaining_depth - 1)} END"
        )

    def build_subtree_case(root: int) -> Operand:
        """Build the CASE that descends from the node `root`, and queue the split nodes at which it ends."""
        if tree.feature[root] == LEAF:
            return root
        split_nodes, feature_indices = [root], []
        for _ in range(_TREE_LEVELS_PER_STEP):
            feature_indices += [tree.feature[node] for node in split_nodes]
            children = [child for node in split_nodes for child in (tree.left[node], tree.left[node] + 1)]
            split_nodes = [child for child in children if tree.feature[child] != LEAF]
        pending_nodes.extend(split_nodes)
        return _build_on_feature_columns(
            lambda dialect, names: render_subtree(dialect, names, root, _TREE_LEVELS_PER_STEP),
            features,
            feature_indices,
        )

    current_node = wrap_operand(build_subtree_case(0))
    while pending_nodes:
        subtree_roots, pending_nodes = pending_nodes, []
        current_node = build_lookup(
            current_node, [(root, build_subtree_case(root)) for root in subtree_roots], current_node
        )
    return current_node


def _build_on_feature_columns(
    render_text: Callable[[Dialect, Mapping[int, str]], str], features: Sequence[Sql], indices: Iterable[int]
) -> Sql:
    """Build the expression `render_text(dialect, column name by index)`, which reads `features` at `indices`.

    Rendering many splits as one expression is several times faster than a graph node for each.
    """
    sorted_indices = sorted(set(indices))
    # Passing each feature twice makes it a step, so its text is a name that can be repeated.
    return Sql(
        lambda dialect, *names: render_text(dialect, dict(zip(sorted_indices, names, strict=False))),
        2 * tuple(features[index] for index in sorted_indices),
    )


def build_tree_sum(ensemble: Ensemble, output_index: int, features: Sequence[Sql]) -> Sql:
    """Build SQL for the sum of the trees of `ensemble` at `features`, for the output `output_index`.

    A tree's leaf values are one string of fixed-width numbers, which every dialect can index. A CASE over
    the leaves would be several times longer, and would need a column per tree, of which databases allow few.
    """
    split_features, thresholds = ensemble.split_features.tolist(), ensemble.split_thresholds.tolist()

    def render_leaf_offset(names: Mapping[int, str], splits: list[int], field_width: int) -> str:
        """Return SQL for the text offset 1 + `field_width` × the index of the leaf that `splits` select.

        `names` has each feature's column name.
        """
        addends = ["1"]
        for level, split in enumerate(splits):
            name, threshold = names[split_features[split]], format_literal(thresholds[split])
            addends.append(
                f"CASE WHEN {name} <= {threshold} THEN 0 ELSE {field_width << level} END"
                if ensemble.split_missing_right[split]
                else f"CASE WHEN {name} > {threshold} THEN {field_width << level} ELSE 0 END"
            )
        return " + ".join(addends)

    def build_tree_value(splits: list[int], leaf_values: list[float]) -> Sql:
        """Build SQL for one tree's prediction: the entry of `leaf_values` that its `splits` select."""
        texts = list(map(repr, leaf_values))
        field_width = 1 + max(map(len, texts))
        position = _build_on_feature_columns(
            lambda _, names: render_leaf_offset(names, splits, field_width),
            features,
            [split_features[split] for split in splits],
        )
        return cast_to_double(
            build_call("SUBSTR", "".join([text.rjust(field_width) for text in texts]), position, field_width)
        )

    leaf_values = ensemble.leaf_values[output_index].tolist()
    return build_chain(
        "+", list(map(build_tree_value, ensemble.tree_splits.tolist(), leaf_values, strict=True))
    )
