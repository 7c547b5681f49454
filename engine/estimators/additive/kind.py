"""The registry entry of `model.kind: additive`."""

from engine.estimators.additive.document import AdditiveDocument
from engine.estimators.additive.estimator import AdditiveEstimator
from engine.estimators.base import ModelKind, WarmupSpec
from engine.spec.additive import AdditiveSpec

ADDITIVE_KIND = ModelKind(
    name="additive",
    spec_class=AdditiveSpec,
    estimator_class=AdditiveEstimator,
    document_class=AdditiveDocument,
    trainer_path="engine.estimators.additive.trainer:fit_additive_model",
    warmup_specs=(WarmupSpec("additive", {"kind": "additive", "pairs": [["x0", "group"]]}),),
)
