"""The table of model kinds. A kind is listed here and in `engine.spec.training.ModelSection`."""

from engine.estimators.additive.kind import ADDITIVE_KIND
from engine.estimators.base import ModelKind, WarmupSpec
from engine.estimators.boosting.kind import BOOSTING_KIND
from engine.estimators.linear.kind import LINEAR_KIND
from engine.estimators.tree.kind import TREE_KIND

# In descending order of interpretability, which breaks ties among a comparison's candidates.
MODEL_KINDS: dict[str, ModelKind] = {
    kind.name: kind for kind in (LINEAR_KIND, TREE_KIND, ADDITIVE_KIND, BOOSTING_KIND)
}


def list_warmup_specs() -> list[WarmupSpec]:
    """Return the warm-up training specs of all `MODEL_KINDS`, with the low-priority ones last."""
    specs = [spec for kind in MODEL_KINDS.values() for spec in kind.warmup_specs]
    return sorted(specs, key=lambda spec: spec.is_low_priority)
