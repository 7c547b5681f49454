"""Greedy breadth-first tree growth (CART), from feature columns that are sorted once."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np

from engine.core.arrays import Floats, Integers, Mask
from engine.core.parallel import get_thread_count, map_in_threads
from engine.data.design_matrix import NO_TERM, DesignMatrix
from engine.estimators.tree import grower_kernels as kernels
from engine.estimators.tree.grower_kernels import BestSplits, NodeStatistics, NumberedRows, SplitBuffers
from engine.estimators.tree.node_arrays import LEAF, PRESENCE_THRESHOLD, SplitArrays
from engine.estimators.tree.splitter import (
    ENTROPY,
    ERROR,
    GINI,
    MISSING_RANK,
    RANK_SHIFT,
    ROW_MASK,
    TIE_TOLERANCE,
    VARIANCE,
    Entries,
    SplitParams,
)

# With fewer entries in a level, the overhead of threads exceeds their benefit.
_MIN_ENTRIES_FOR_THREADS = 50_000


def _compute_gini_loss(class_weights: Floats, weight: Floats) -> Floats:
    """Return each node's `weight` times its Gini impurity, from `class_weights` (nodes, classes)."""
    loss: Floats = (class_weights * (1 - class_weights / weight[:, None])).sum(axis=1)
    return loss


def _compute_entropy_loss(class_weights: Floats, weight: Floats) -> Floats:
    """Return each node's `weight` times its entropy in bits, from `class_weights` (nodes, classes)."""
    loss: Floats = -(
        class_weights * np.log2(np.where(class_weights > 0, class_weights / weight[:, None], 1))
    ).sum(axis=1)
    return loss


def _compute_error_loss(class_weights: Floats, weight: Floats) -> Floats:
    """Return each node's misclassified weight, from `class_weights` (nodes, classes)."""
    loss: Floats = weight - class_weights.max(axis=1)
    return loss


_CLASS_CRITERIA: dict[str, tuple[int, Callable[[Floats, Floats], Floats]]] = {
    "gini": (GINI, _compute_gini_loss),
    "entropy": (ENTROPY, _compute_entropy_loss),
    "error": (ERROR, _compute_error_loss),
}


@dataclass(frozen=True)
class GrowthConfig:
    """The rows of all training sets, and the hyperparameters, shared by every tree of one training run."""

    design: DesignMatrix
    target: Floats
    weights: Floats | None
    class_count: int  # 0 for regression
    criterion: str
    max_depth: int | None
    min_leaf: int


@dataclass(frozen=True)
class GrownTree:
    """An unpruned tree, with one entry per node in breadth-first order. Row weights are scaled to mean 1."""

    splits: SplitArrays
    row_counts: Integers
    weight: Floats
    mean: Floats
    loss: Floats  # the criterion, summed over the node's rows
    class_weights: Floats  # shape (nodes, classes)


def sort_columns(design: DesignMatrix) -> Entries:
    """Sort the rows of `design` by each feature. Return `rank << 32 | row` entries: (features, rows).

    A number's rank is its index among the distinct values, a level's is its code, and missing sorts last.
    """
    dense_count = len(design.dense)
    entries = np.empty((dense_count + len(design.coded), design.row_count), dtype=np.int64)

    def sort_feature(feature_index: int) -> None:
        """Sort the rows by the feature `feature_index`, and write them to that feature's row of `entries`.

        Each entry is `rank << 32 | row index`, and missing values sort last.
        """
        if feature_index < dense_count:
            kernels.fill_ranked_entries(*_sort_values(design.dense[feature_index]), entries[feature_index])
        else:
            codes = design.coded[feature_index - dense_count].codes
            ranks = np.where(codes == NO_TERM, MISSING_RANK, codes).astype(np.int64)
            entries[feature_index] = np.sort(ranks << RANK_SHIFT | np.arange(design.row_count))

    _run_per_feature(sort_feature, len(entries), entries.size)
    return entries


def _sort_values(values: Floats) -> tuple[Floats, kernels.Indices]:
    """Return `values` in ascending order with NaN last, and the row index of each.

    NumPy sorts integers several times as fast as it argsorts. So each value's leading bits are sorted with
    its row index in the trailing bits. A stable sort, linear on nearly sorted input, fixes any inversions.
    """
    raw_bits, index_mask = values.view(np.int64), 2 ** len(values).bit_length() - 1
    keys = raw_bits ^ (raw_bits >> 63 & np.iinfo(np.int64).max)  # has the same order as the floats
    keys &= ~index_mask
    keys |= np.arange(len(values))
    keys.sort()
    keys &= index_mask
    nearly_sorted_values = values[keys]
    if (nearly_sorted_values[:-1] <= nearly_sorted_values[1:]).all():
        return nearly_sorted_values, keys
    order = np.argsort(nearly_sorted_values, kind="stable")
    return nearly_sorted_values[order], keys[order]


def filter_entries(entries: Entries, row_mask: Mask) -> Entries:
    """Return a copy of `entries` with only the rows in `row_mask`, preserving their order.

    `entries` has each feature's sorted `rank << 32 | row index` values, with shape (features, rows).
    """
    filtered_entries = np.empty((len(entries), int(row_mask.sum())), dtype=np.int64)

    def filter_feature(feature_index: int) -> None:
        """Copy the sorted entries of `feature_index` to `filtered_entries`, for the rows in `row_mask`."""
        np.compress(
            row_mask[entries[feature_index] & ROW_MASK],
            entries[feature_index],
            out=filtered_entries[feature_index],
        )

    _run_per_feature(filter_feature, len(entries), entries.size)
    return filtered_entries


def grow_tree(config: GrowthConfig, entries: Entries, row_indices: Integers) -> GrownTree:
    """Grow an unpruned tree with `config` on `row_indices`, breadth-first.

    `entries` has those rows sorted by each feature, as from `sort_columns`, and is reordered in place.
    """
    grower = _Grower(config, entries, row_indices)
    design_indices, target, weights = grower.rows
    root_rows = NumberedRows(
        design_indices[row_indices], target[row_indices], weights[row_indices] if len(weights) else weights
    )
    nodes = grower.summarize_nodes(root_rows, np.array([0]), np.array([len(row_indices)]))
    levels: list[GrownTree] = []
    first_node_id = 0
    while len(nodes.start):
        level, children = grower.split_level(
            nodes, first_node_id, is_last_level=len(levels) == config.max_depth
        )
        levels.append(level)
        first_node_id, nodes = first_node_id + len(nodes.start), children
    split_arrays = [
        np.concatenate([getattr(level.splits, field.name) for level in levels])
        for field in fields(SplitArrays)
    ]
    node_statistics = [
        np.concatenate([getattr(level, field.name) for level in levels]) for field in fields(GrownTree)[1:]
    ]
    return GrownTree(SplitArrays(*split_arrays), *node_statistics)


def _run_per_feature(function: Callable[[int], None], feature_count: int, entry_count: int) -> None:
    """Call `function` with each feature index, on threads if `entry_count` is large enough.

    Each thread takes indices from a shared iterator, which is cheaper than one task per feature.
    """
    feature_indices = iter(range(feature_count))
    thread_count = get_thread_count() if entry_count >= _MIN_ENTRIES_FOR_THREADS else 1
    list(map_in_threads(lambda _: list(map(function, feature_indices)), range(thread_count)))


def _select_nodes(nodes: NodeStatistics, indices: Integers) -> NodeStatistics:
    """Return the `NodeStatistics` of the `nodes` at `indices`."""
    return NodeStatistics(*(field[indices] for field in nodes))  # type: ignore[arg-type]


class _Grower:
    """Grows one tree a level at a time, and stores the buffers that persist between levels."""

    def __init__(self, config: GrowthConfig, entries: Entries, row_indices: Integers) -> None:
        """Allocate the buffers for a tree with `config` on `row_indices`, whose sort orders are `entries`."""
        self.config, self.entries = config, entries
        weights = (
            np.empty(0) if config.weights is None else config.weights / config.weights[row_indices].mean()
        )
        # With two classes, Gini impurity is twice the variance of the 0/1 target, which is faster to search.
        use_variance = not config.class_count or (config.criterion, config.class_count) == ("gini", 2)
        criterion = VARIANCE if use_variance else _CLASS_CRITERIA[config.criterion][0]
        counts = np.arange(len(row_indices) + 1.0 if criterion == ENTROPY and config.weights is None else 0)
        n_log_n = counts * np.log2(np.maximum(counts, 1))
        target = np.require(config.target, requirements="W")
        self.split_params = SplitParams(
            target, weights, config.class_count, criterion, config.min_leaf, n_log_n
        )
        self.rows = NumberedRows(np.arange(len(target)), target, weights)
        self.buffers = SplitBuffers(
            np.empty(len(row_indices), np.int64),
            np.empty(len(target), np.uint32),
            np.empty((len(row_indices), 2), np.int64),
        )
        # The start, cut and stop of each node that the previous level split. A feature's entries are
        # partitioned just before its search.
        self.pending_spans = np.empty((0, 3), np.int64)

    def summarize_nodes(
        self, rows: NumberedRows, span_starts: kernels.Indices, span_stops: kernels.Indices
    ) -> NodeStatistics:
        """Return the statistics of the nodes at [`span_starts`, `span_stops`) in `rows`."""
        node_count = len(span_starts)
        weight, mean, loss = np.empty((3, node_count))
        nodes = NodeStatistics(
            span_starts, span_stops, weight, mean, loss, np.zeros((node_count, self.config.class_count))
        )
        kernels.fill_node_statistics(rows, nodes)
        if self.config.class_count:
            loss[:] = _CLASS_CRITERIA[self.config.criterion][1](nodes.class_weights, weight)
        return nodes

    def split_level(
        self, nodes: NodeStatistics, first_node_id: int, is_last_level: bool
    ) -> tuple[GrownTree, NodeStatistics]:
        """Split the `nodes` of one tree level, whose ids begin at `first_node_id`.

        Return the level's node arrays, and the statistics of the children. If `is_last_level`, all become
        leaves.
        """
        node_count, row_counts = len(nodes.start), nodes.end - nodes.start
        impure_indices = np.flatnonzero(
            (nodes.loss > 0) & (row_counts >= 2 * self.config.min_leaf) & (not is_last_level)
        )
        splittable_indices, best_splits = self._choose_splits(_select_nodes(nodes, impure_indices))
        split_indices = impure_indices[splittable_indices]
        parents = _select_nodes(nodes, split_indices)
        child_rows = NumberedRows(*map(np.empty_like, self.rows))  # type: ignore[arg-type]
        pair_count = kernels.apply_splits(
            self.entries,
            len(self.config.design.dense),
            self.split_params,
            parents,
            best_splits,
            self.rows,
            child_rows,
            self.buffers,
        )
        self.rows = child_rows
        self.split_params = self.split_params._replace(target=child_rows.target, weights=child_rows.weights)
        cut_positions = parents.start + best_splits.left_count
        self.pending_spans = np.column_stack([parents.start, cut_positions, parents.end])
        children = self.summarize_nodes(
            child_rows, self.pending_spans[:, :2].flatten(), self.pending_spans[:, 1:].flatten()
        )

        feature, left_children = np.full((2, node_count), LEAF)
        threshold, missing_left = np.zeros(node_count), np.zeros(node_count, np.bool_)
        feature[split_indices], left_children[split_indices] = (
            best_splits.feature,
            first_node_id + node_count + 2 * np.arange(len(split_indices)),
        )
        threshold[split_indices] = self._compute_thresholds(best_splits.feature, cut_positions)
        is_left_heavier = children.weight[::2] >= children.weight[1::2]
        missing_left[split_indices] = np.where(
            best_splits.missing_side < 0, is_left_heavier, best_splits.missing_side == 0
        )
        left_levels = self.buffers.left_levels[:pair_count].copy()
        left_levels[:, 0] = first_node_id + split_indices[left_levels[:, 0]]
        splits = SplitArrays(feature, left_children, threshold, missing_left, left_levels)
        return GrownTree(
            splits, row_counts, nodes.weight, nodes.mean, nodes.loss, nodes.class_weights
        ), children

    def _choose_splits(self, nodes: NodeStatistics) -> tuple[Integers, BestSplits]:
        """Return the indices of the splittable `nodes`, and the best split of each.

        A split with zero gain is allowed. Ties resolve to the lowest feature index.
        """
        feature_count, node_count = len(self.entries), len(nodes.start)
        if not (feature_count and node_count):
            empty_indices = np.empty(0, np.int64)
            return empty_indices, BestSplits(empty_indices, empty_indices, empty_indices, empty_indices)
        gains, cuts = (
            np.empty((feature_count, node_count)),
            np.empty((feature_count, node_count, 2), np.int64),
        )
        span_lengths = self.pending_spans[:, 2] - self.pending_spans[:, 0]
        max_span_length = int(span_lengths.max(initial=0)) or self.entries.shape[1]
        min_gains = np.full(node_count, -np.inf)

        def search_feature(feature_index: int) -> None:
            """Write each node's best split on the feature `feature_index` to `gains` and `cuts`.

            The feature's sorted rows are first partitioned in place by the previous level's splits.
            """
            entries, buffer = self.entries[feature_index], np.empty(max_span_length, np.int64)
            kernels.partition_entries(entries, self.pending_spans, self.buffers.child_numbers, buffer)
            is_category = feature_index >= len(self.config.design.dense)
            kernels.search_feature_splits(
                entries,
                is_category,
                self.split_params,
                nodes,
                buffer,
                np.empty(self.config.class_count),
                min_gains,
                gains[feature_index],
                cuts[feature_index],
            )

        _run_per_feature(search_feature, feature_count, feature_count * int((nodes.end - nodes.start).sum()))
        max_gains = gains.max(axis=0)
        splittable_indices = np.flatnonzero(max_gains > -np.inf)
        best_features = (gains >= max_gains - TIE_TOLERANCE * nodes.loss).argmax(axis=0)[splittable_indices]
        orderings, left_counts = cuts[best_features, splittable_indices].T.copy()
        return splittable_indices, BestSplits(
            best_features, orderings, left_counts, np.full(len(best_features), -1)
        )

    def _compute_thresholds(self, features: Integers, cut_positions: Integers) -> Floats:
        """Return the threshold of each split on `features`, or 0 if its feature is categorical.

        It is the midpoint of the values before and at its index in `cut_positions`, in the partitioned rows.
        A split of present from missing values has `PRESENCE_THRESHOLD`.
        """
        dense_terms = self.config.design.dense
        adjacent_rows = self.rows.design_indices[[cut_positions - 1, cut_positions]]
        adjacent_values = np.zeros(adjacent_rows.shape)
        for feature in np.unique(features[features < len(dense_terms)]):
            split_indices = np.flatnonzero(features == feature)
            adjacent_values[:, split_indices] = dense_terms[feature][adjacent_rows[:, split_indices]]
        lower_values, upper_values = adjacent_values
        midpoint = lower_values / 2 + upper_values / 2
        # The midpoint of adjacent floats may round up to the greater, which belongs to the right child.
        return np.where(
            np.isnan(upper_values),
            PRESENCE_THRESHOLD,
            np.where((lower_values <= midpoint) & (midpoint < upper_values), midpoint, lower_values),
        )
