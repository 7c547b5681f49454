"""The registry entry of `model.kind: boosting`."""

from engine.estimators.base import ModelKind, WarmupSpec
from engine.estimators.boosting.document import BoostingDocument
from engine.estimators.boosting.estimator import BoostingEstimator
from engine.spec.boosting import BoostingSpec

BOOSTING_KIND = ModelKind(
    name="boosting",
    spec_class=BoostingSpec,
    estimator_class=BoostingEstimator,
    document_class=BoostingDocument,
    trainer_path="engine.estimators.boosting.trainer:fit_boosting",
    # The kernels have one signature, whatever the family.
    warmup_specs=(
        WarmupSpec("boosting", {"kind": "boosting", "rounds": 2}),
        WarmupSpec(
            "monotone boosting",
            {"kind": "boosting", "rounds": 2, "monotone": {"x0": "increasing"}},
            is_low_priority=True,
        ),
    ),
)
