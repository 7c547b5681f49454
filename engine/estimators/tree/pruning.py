"""Cost-complexity pruning, which selects the subtree that minimises loss / total weight + penalty × leaves.

A split's critical alpha is the smallest penalty at which it is pruned. A penalty of 0 prunes nothing.
"""

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.core.jit import cached_njit
from engine.estimators.tree.grower import GrownTree
from engine.estimators.tree.grower_kernels import Indices
from engine.estimators.tree.node_arrays import LEAF
from engine.estimators.tree.splitter import TIE_TOLERANCE

MAX_PENALTIES = 30
_NO_NODE = -1


def compute_split_gains(tree: GrownTree) -> Floats:
    """Return the decrease in loss from each node's split, divided by the root's weight; 0 for leaves."""
    left_children = tree.splits.left
    gain = np.where(
        left_children == LEAF, 0, tree.loss - tree.loss[left_children] - tree.loss[left_children + 1]
    )
    return np.where(gain > TIE_TOLERANCE * tree.loss, gain, 0) / float(tree.weight[0])


def compute_critical_alphas(tree: GrownTree) -> Floats:
    """Return each node's critical cost-complexity penalty, capped at its parent's; `-inf` for leaves."""
    return _pool_split_gains(tree.splits.left.astype(np.int64), compute_split_gains(tree))


def is_split_retained(ccp_alphas: Floats, penalty: float) -> np.typing.NDArray[np.bool_]:
    """Return a mask of the splits that pruning with `penalty` retains, from their critical `ccp_alphas`."""
    return ccp_alphas > penalty if penalty else ccp_alphas >= 0


def build_penalty_grid(ccp_alphas: Floats) -> list[float]:
    """Return up to `MAX_PENALTIES` descending pruning penalties, from the nodes' critical `ccp_alphas`.

    They range from the root-only tree to the unpruned tree. A longer sequence is subsampled uniformly in the
    log of the leaf count. As in CART, each penalty is the geometric mean of the interval that selects its
    subtree, because the folds' critical alphas differ slightly.
    """
    negated_alphas, split_counts = np.unique(-ccp_alphas[ccp_alphas > 0], return_counts=True)
    if not len(negated_alphas):
        return [0.0]
    sqrt_alphas = np.sqrt(-negated_alphas)
    penalties = np.r_[-2 * negated_alphas[0], sqrt_alphas[:-1] * sqrt_alphas[1:], 0]
    if len(penalties) > MAX_PENALTIES:
        leaf_counts = np.r_[1, 1 + np.cumsum(split_counts)]
        penalties = penalties[
            np.unique(np.searchsorted(leaf_counts, np.geomspace(1, leaf_counts[-1], MAX_PENALTIES)))
        ]
    grid: list[float] = penalties.tolist()
    return grid


def find_pruned_leaves(
    leaf_indices: Integers, parents: Integers, ccp_alphas: Floats, penalties: Floats
) -> Integers:
    """Return each row's leaf after pruning with each of `penalties`, with shape (penalties, rows).

    `leaf_indices` has the rows' leaves in the unpruned tree. `parents` and `ccp_alphas` have each node's
    parent index and the penalty at which its split is pruned.
    """
    pruned_leaves = np.empty((len(penalties), len(leaf_indices)), dtype=np.intp)
    node_indices = leaf_indices.copy()
    for index in np.argsort(penalties):
        active_indices = np.arange(len(node_indices))
        while len(
            active_indices := active_indices[
                (node_indices[active_indices] > 0)
                & ~is_split_retained(ccp_alphas[parents[node_indices[active_indices]]], penalties[index])
            ]
        ):
            node_indices[active_indices] = parents[node_indices[active_indices]]
        pruned_leaves[index] = node_indices
    return pruned_leaves


@cached_njit
def _pool_split_gains(left_children: Indices, split_gains: Floats) -> Floats:
    """Return each node's critical pruning penalty, from the tree's `left_children` and `split_gains`.

    Bottom-up, a split is pooled with its highest-gain descendant pools while they increase its mean gain. A
    pool is pruned as a unit, at that mean. Each subtree stores its pools in a skew heap, for O(n log n) time.
    """
    node_count = len(left_children)
    ccp_alphas, pool_sizes = np.full(node_count, -np.inf), np.ones(node_count)
    subheaps = np.full((node_count, 2), _NO_NODE)
    for node in range(node_count - 1, -1, -1):
        if left_children[node] == LEAF:
            continue
        ccp_alphas[node] = split_gains[node]
        left_child, right_child = left_children[node], left_children[node] + 1
        heap_root = _merge_heaps(
            left_child if left_children[left_child] != LEAF else _NO_NODE,
            right_child if left_children[right_child] != LEAF else _NO_NODE,
            ccp_alphas,
            subheaps,
        )
        while heap_root != _NO_NODE and ccp_alphas[heap_root] > ccp_alphas[node]:
            merged_size = pool_sizes[node] + pool_sizes[heap_root]
            ccp_alphas[node] = (
                ccp_alphas[node] * pool_sizes[node] + ccp_alphas[heap_root] * pool_sizes[heap_root]
            ) / merged_size
            pool_sizes[node] = merged_size
            heap_root = _merge_heaps(subheaps[heap_root, 0], subheaps[heap_root, 1], ccp_alphas, subheaps)
        subheaps[node, 0] = heap_root
    for node in range(node_count):
        if left_children[node] != LEAF:
            for child in (left_children[node], left_children[node] + 1):
                ccp_alphas[child] = min(ccp_alphas[child], ccp_alphas[node])
    return ccp_alphas


@cached_njit
def _merge_heaps(first_root: int, second_root: int, ccp_alphas: Floats, subheaps: Indices) -> int:
    """Merge the skew max-heaps at `first_root` and `second_root`, keyed by `ccp_alphas`. Return the root.

    `subheaps` has each entry's two children, and is updated in place.
    """
    heap_root = last_node = _NO_NODE
    while first_root != _NO_NODE or second_root != _NO_NODE:
        if first_root == _NO_NODE or (
            second_root != _NO_NODE and ccp_alphas[second_root] > ccp_alphas[first_root]
        ):
            first_root, second_root = second_root, first_root
        if last_node == _NO_NODE:
            heap_root = first_root
        else:
            subheaps[last_node, 0] = first_root
        if second_root == _NO_NODE:
            break
        last_node, first_root = first_root, subheaps[first_root, 1]
        subheaps[last_node, 1], subheaps[last_node, 0] = subheaps[last_node, 0], _NO_NODE
    return heap_root
