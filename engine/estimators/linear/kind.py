"""The registry entry of `model.kind: linear`."""

from engine.estimators.base import ModelKind, WarmupSpec
from engine.estimators.linear.estimator import LinearDocument, LinearEstimator
from engine.spec.linear import LinearSpec

_LASSO = {"penalty": "lasso", "lambda": [0.1, 0.01]}


def _build_descent_warmup(name: str, solver_kind: str, is_classification: bool = False) -> WarmupSpec:
    """Return a low-priority `WarmupSpec` called `name`, which runs two epochs of `solver_kind`.

    The run makes Numba compile that gradient descent solver's kernels. `is_classification` selects the type
    of target.
    """
    model = {"solver": {"kind": solver_kind, "max_epochs": 2}}
    return WarmupSpec(name, model, is_classification, is_low_priority=True)


LINEAR_KIND = ModelKind(
    name="linear",
    spec_class=LinearSpec,
    estimator_class=LinearEstimator,
    document_class=LinearDocument,
    trainer_path="engine.estimators.linear.trainer:fit_linear_model",
    warmup_specs=(
        WarmupSpec("least squares", {}),
        WarmupSpec("lasso", _LASSO),
        WarmupSpec("logistic", {}, is_classification=True),
        WarmupSpec("logistic lasso", _LASSO, is_classification=True),
        WarmupSpec("text", {"penalty": "ridge", "lambda": [0.1, 0.01]}, is_low_priority=True, has_text=True),
        WarmupSpec(
            "large logistic",
            {"penalty": "ridge", "lambda": 0.1},
            is_classification=True,
            is_low_priority=True,
            row_count=8_000,
            numeric_feature_count=40,
        ),
        _build_descent_warmup("sgd", "sgd"),
        _build_descent_warmup("mini-batch", "minibatch", is_classification=True),
        _build_descent_warmup("batch descent", "batch_gd"),
    ),
)
