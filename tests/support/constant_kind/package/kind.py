"""The registry entry of `model.kind: constant`."""

from engine.estimators.constant.estimator import ConstantEstimator
from engine.spec.constant import ConstantSpec

from engine.estimators.base import ModelKind

CONSTANT_KIND = ModelKind(
    name="constant",
    spec_class=ConstantSpec,
    estimator_class=ConstantEstimator,
    document_class=ConstantEstimator,
    trainer_path="engine.estimators.constant.trainer:fit_constant_model",
)
