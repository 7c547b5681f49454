"""The registry entry of `model.kind: tree`."""

from engine.estimators.base import ModelKind, WarmupSpec
from engine.estimators.tree.estimator import TreeEstimator
from engine.spec.tree import TreeSpec

TREE_KIND = ModelKind(
    name="tree",
    spec_class=TreeSpec,
    estimator_class=TreeEstimator,
    document_class=TreeEstimator,
    trainer_path="engine.estimators.tree.trainer:fit_tree",
    warmup_specs=(
        WarmupSpec("regression tree", {"kind": "tree"}),
        WarmupSpec("classification tree", {"kind": "tree"}, is_classification=True),
    ),
)
