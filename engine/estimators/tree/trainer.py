"""The trainer of decision trees: grows one per training set, selects the pruning penalty, and prunes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from engine.core.arrays import ALL_ROWS, Floats, Integers
from engine.data.design_matrix import DesignMatrix, EncodedBlock, FoldIds, TermMetadata
from engine.data.shards import Shards, get_shard, require_memory
from engine.data.target import TargetEncoding
from engine.estimators.fit_result import Attribution, FitResult
from engine.estimators.tree import pruning
from engine.estimators.tree.estimator import TreeEstimator
from engine.estimators.tree.grower import GrownTree, GrowthConfig, filter_entries, grow_tree, sort_columns
from engine.estimators.tree.node_arrays import LEAF
from engine.features.encoder import ORDINAL_CODING
from engine.model_selection.scoring import StackedModels, score_candidates
from engine.model_selection.selection import select_candidate
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.encoder_fit import build_encoder
from engine.spec.results import Search
from engine.spec.tree import TreeSpec

# Four 8-byte copies per value: the encoded shard, the joined block, the sorted entry and a fold's entry.
_BYTES_PER_VALUE = 32
# Scratch buffers per row, and the arrays per node. Each tree has up to two nodes per leaf.
_BYTES_PER_ROW, _BYTES_PER_NODE = 64, 72


@dataclass(frozen=True)
class PrunedTrees:
    """Implements `ModelSet` for one grown tree, pruned with each of `penalties`."""

    grown_tree: GrownTree
    ccp_alphas: Floats
    parents: Integers
    values: Floats
    penalties: Sequence[float] = (0.0,)

    def __len__(self) -> int:
        """Return the number of prunings, one for each of `penalties`."""
        return len(self.penalties)

    def predict_expected_values(
        self, block: EncodedBlock, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Return the leaf values of `row_selector` of `block`: shape (penalties, rows[, classes])."""
        # No row needs to descend below a split that even the smallest penalty prunes.
        is_split = pruning.is_split_retained(self.ccp_alphas, min(self.penalties))
        splits = self.grown_tree.splits
        splits = replace(splits, feature=np.where(is_split, splits.feature, LEAF))
        leaf_indices = splits.find_leaves(block.design.take_rows(row_selector))
        return self.values[
            pruning.find_pruned_leaves(leaf_indices, self.parents, self.ccp_alphas, np.array(self.penalties))
        ]

    def replace_penalties(self, *penalties: float) -> PrunedTrees:
        """Return a copy that prunes the same grown tree with each of the cost-complexity `penalties`."""
        return replace(self, penalties=penalties)

    def truncate_to_depth(self, depth: int) -> PrunedTrees:
        """Return a copy whose nodes at `depth` are leaves."""
        return replace(
            self, grown_tree=replace(self.grown_tree, splits=self.grown_tree.splits.truncate_to_depth(depth))
        )


def fit_tree(context: TrainingContext) -> FitResult:
    """Train the decision tree of `context.spec` in memory, with a fixed or searched pruning penalty.

    Raise `EngineError` if the estimated memory exceeds the limit.
    """
    model = context.spec.model
    assert isinstance(model, TreeSpec)
    require_memory(context.rows, _estimate_memory_bytes(context, model), "A tree", "a linear model")
    encoder = build_encoder(context.feature_statistics, ORDINAL_CODING)
    blocks = context.encode_shards(encoder).materialize_shards()
    final_tree, *fold_trees = _grow_trees(context, model, blocks)
    search, penalty = (
        (None, model.prune)
        if isinstance(model.prune, float)
        else _search_penalty(context, model, blocks, final_tree, fold_trees)
    )
    is_split = pruning.is_split_retained(final_tree.ccp_alphas, penalty)
    gains = pruning.compute_split_gains(final_tree.grown_tree)[is_split]
    features = final_tree.grown_tree.splits.feature[is_split]
    fit_result = FitResult(
        spec=context.spec,
        encoder=encoder,
        estimator=_build_estimator(final_tree, is_split),
        blocks=blocks,
        models=StackedModels([tree.replace_penalties(penalty) for tree in (final_tree, *fold_trees)]),
        fold_models=[tree.replace_penalties(penalty) for tree in fold_trees],
        compute_attribution=lambda design: Attribution(
            _compute_importances(encoder.terms, design, features, gains)
        ),
        build_details=lambda sample: {"lambda_": penalty},
        search=search,
    )
    return replace(fit_result, truncate_to_depth=partial(truncate_fit_result, fit_result))


def truncate_fit_result(fit_result: FitResult, depth: int) -> FitResult:
    """Return `fit_result` with the `models` and `fold_models` of a fit with `max_depth = depth`.

    No refit is needed, because the upper levels of a greedy tree are independent of its depth limit.
    """
    assert isinstance(fit_result.models, StackedModels)
    trees = [tree.truncate_to_depth(depth) for tree in fit_result.models.models]
    return replace(fit_result, models=StackedModels(trees), fold_models=trees[1:])


def _estimate_memory_bytes(context: TrainingContext, model: TreeSpec) -> int:
    """Return the estimated peak bytes for growing the returned tree and each validation split's tree."""
    row_count, feature_count = context.row_summary.row_count, len(context.feature_statistics.features)
    max_leaves = min(row_count // model.min_leaf, 2 ** min(model.max_depth or 62, 62))
    return row_count * (
        feature_count * _BYTES_PER_VALUE + _BYTES_PER_ROW
    ) + 2 * max_leaves * _BYTES_PER_NODE * (1 + len(context.splits))


def _grow_trees(context: TrainingContext, model: TreeSpec, blocks: Shards[EncodedBlock]) -> list[PrunedTrees]:
    """Return unpruned trees grown with `model` on `blocks`: the stored model's, then each split's.

    The training sets are those of `context`, to which progress is reported.
    """
    assert model.criterion
    full_block = EncodedBlock.from_blocks(list(blocks.map_shards(get_shard)))
    class_count = len(context.target_encoding.classes)
    config = GrowthConfig(
        full_block.design,
        full_block.target,
        full_block.weights,
        class_count,
        model.criterion,
        model.max_depth,
        model.min_leaf,
    )
    entries = sort_columns(full_block.design)
    training_sets = [context.final_fit_fold_ids, *(split.train for split in context.splits)]
    tree_by_fold_ids: dict[FoldIds, PrunedTrees] = {}
    # The final tree is grown last, so that if it uses all rows it can reorder `entries` without a copy.
    for index, fold_ids in enumerate(distinct_sets := list(dict.fromkeys(training_sets))[::-1]):
        context.on_progress(
            {
                "stage": "fitting" if fold_ids == context.final_fit_fold_ids else "validating",
                "fraction": index / len(distinct_sets),
            }
        )
        row_mask = full_block.get_fold_mask(fold_ids)
        training_entries = (
            entries
            if fold_ids == context.final_fit_fold_ids and row_mask.all()
            else filter_entries(entries, row_mask)
        )
        grown_tree = grow_tree(config, training_entries, np.flatnonzero(row_mask))
        node_values = _compute_node_values(grown_tree, context.target_encoding)
        tree_by_fold_ids[fold_ids] = PrunedTrees(
            grown_tree,
            pruning.compute_critical_alphas(grown_tree),
            grown_tree.splits.compute_parents(),
            node_values,
        )
    return [tree_by_fold_ids[fold_ids] for fold_ids in training_sets]


def _compute_node_values(tree: GrownTree, target_encoding: TargetEncoding) -> Floats:
    """Return the mean target, or the smoothed class probabilities, of each node of `tree`.

    A probability is (class weight + the class's proportion at the root) / (node weight + 1). Smoothing makes
    the log loss finite. A binary target has only the positive class's probability.
    """
    if not target_encoding.classes:
        return tree.mean
    prior = tree.class_weights[0] / tree.weight[0]
    probabilities: Floats = np.minimum((tree.class_weights + prior) / (tree.weight[:, None] + 1), 1)
    return probabilities if target_encoding.is_per_class else probabilities[:, 1].copy()


def _search_penalty(
    context: TrainingContext,
    model: TreeSpec,
    blocks: Shards[EncodedBlock],
    final_tree: PrunedTrees,
    fold_trees: Sequence[PrunedTrees],
) -> tuple[Search, float]:
    """Select the pruning penalty by scoring `fold_trees` on the held-out rows of `blocks`.

    The candidates are the list `model.prune`, or else a grid derived from `final_tree`. Return the `Search`
    record and the selected penalty.
    """
    context.on_progress({"stage": "searching"})
    requested_penalties = sorted(set(model.prune), reverse=True) if isinstance(model.prune, list) else None
    penalties = requested_penalties or pruning.build_penalty_grid(final_tree.ccp_alphas)
    scores = score_candidates(context, blocks, [tree.replace_penalties(*penalties) for tree in fold_trees])
    leaf_counts = [
        1 + int(pruning.is_split_retained(final_tree.ccp_alphas, penalty).sum()) for penalty in penalties
    ]
    search, selected_index = select_candidate(context, scores, penalties, leaf_counts)
    return search, penalties[selected_index]


def _build_estimator(tree: PrunedTrees, is_split: np.typing.NDArray[np.bool_]) -> TreeEstimator:
    """Return `tree` pruned to the splits in the mask `is_split`, with its nodes renumbered consecutively."""
    splits = tree.grown_tree.splits
    is_retained = is_split[tree.parents]
    is_retained[0] = True
    new_ids = np.cumsum(is_retained) - 1
    levels: dict[int, list[int]] = {}
    pairs = splits.left_levels[is_split[splits.left_levels[:, 0]]]
    for node, code in sorted(zip(new_ids[pairs[:, 0]].tolist(), pairs[:, 1].tolist(), strict=True)):
        levels.setdefault(node, []).append(code)
    return TreeEstimator(
        feature=np.where(is_split, splits.feature, LEAF)[is_retained].tolist(),
        left=np.where(is_split, new_ids[splits.left], LEAF)[is_retained].tolist(),
        threshold=np.where(is_split, splits.threshold, 0)[is_retained].tolist(),
        levels=levels,
        missing_left=(is_split & splits.missing_left)[is_retained].tolist(),
        value=tree.values[is_retained].tolist(),
        rows=tree.grown_tree.row_counts[is_retained].tolist(),
    )


def _compute_importances(
    terms: TermMetadata, design: DesignMatrix, features: Integers, gains: Floats
) -> dict[str, float]:
    """Return the sum of the splits' `gains` by input column.

    `features` has each split's index among the variables of `design`, and `terms` maps those to columns.
    """
    term_counts = [1] * len(design.dense) + [group.width for group in design.coded]
    first_term_indices = np.cumsum([0, *term_counts])
    gain_by_feature = np.bincount(features, gains)
    gain_by_column: Counter[str] = Counter()
    for feature in np.flatnonzero(gain_by_feature):
        gain_by_column[terms.columns[first_term_indices[feature]][0]] += gain_by_feature[feature]
    return {name: float(gain) for name, gain in gain_by_column.items()}
