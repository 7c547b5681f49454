"""The automatic candidates of a comparison. Each is an ordinary `TrainingSpec`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.core.progress import ignore_progress
from engine.data.sampling import gather_rows, sample_indices
from engine.data.shards import DataSource
from engine.experiments.spec import apply_overrides
from engine.preprocessing.context import TrainingContext, prepare_training
from engine.spec.splits import Holdout, KFold
from engine.spec.training import TrainingSpec

_SAMPLE_ROWS = 30_000
_MIN_SKEWNESS_FOR_LOG = 1.0
# To become the interpretable choice, a simpler candidate must come within one standard error on all splits.
_SIMPLER_CANDIDATE_MARGIN = 3.0
_LOG_ADDITIVE_LABEL = "log target, additive"
# Except in least squares, each λ needs separate data passes, and a finer grid barely changes the best score.
_ITERATIVE_LAMBDA_COUNT = 20
_PENALTY_FIELDS: dict[str, Any] = dict.fromkeys(("lambda", "l1_ratio", "r", "dispersion")) | {"solver": {}}


@dataclass(frozen=True)
class Candidate:
    """A spec to compare."""

    spec: TrainingSpec
    # If set, it is first scored on one split, and dropped if it is worse than the best interpretable
    # candidate by over this many paired standard errors.
    elimination_margin: float | None = None
    # The additive candidate that supplies its link, its feature encoding and its initial fits.
    start_label: str | None = None
    # If set, it is trained only if the candidate `start_label` scored better than this label's.
    start_reference_label: str | None = None


def build_auto_candidates(
    source: DataSource, shared_spec: TrainingSpec, interpretable_only: bool
) -> dict[str, Candidate]:
    """Return the default candidates of a comparison on `source`, by label, in training order.

    Each is a variation of `shared_spec`. `interpretable_only` omits boosting. The additive model is trained
    second, because its score is the most likely to eliminate later candidates.
    """
    validation = shared_spec.validation or (KFold() if shared_spec.refit else Holdout())
    unpenalized_spec = apply_overrides(
        shared_spec, {"validation": validation, **_build_linear_overrides(shared_spec, "none")}
    )
    context = prepare_training(source, unpenalized_spec, ignore_progress)
    unpenalized_spec = apply_overrides(unpenalized_spec, {"metric": context.metric_name})
    family, transform = context.spec.model.get_family(), _choose_log_transform(context)
    assert family
    # RMSLE is the squared error of log1p, so the flexible models need no other scale.
    default_transform = (
        transform if transform and context.metric_name == "rmsle" else unpenalized_spec.target_transform
    )

    def build_spec(overrides: Mapping[str, Any], target_transform: str | None) -> TrainingSpec:
        """Return a copy of the unpenalised linear spec, with `overrides` and `target_transform` applied."""
        return apply_overrides(unpenalized_spec, {**overrides, "target_transform": target_transform})

    lambda_count = None if family.is_least_squares else _ITERATIVE_LAMBDA_COUNT
    ridge_overrides, lasso_overrides = (
        _build_linear_overrides(shared_spec, penalty, lambda_count) for penalty in ("ridge", "lasso")
    )
    additive_overrides, tree_overrides, boosting_overrides = (
        _build_kind_overrides(shared_spec, kind) for kind in ("additive", "tree", "boosting")
    )
    candidates = {
        "plain": Candidate(unpenalized_spec),
        "additive": Candidate(build_spec(additive_overrides, default_transform)),
    }
    screened_specs = {
        "ridge": build_spec(ridge_overrides, unpenalized_spec.target_transform),
        "lasso": build_spec(lasso_overrides, unpenalized_spec.target_transform),
    }
    if transform:
        screened_specs["log target"] = build_spec(ridge_overrides, transform)
    # A tree supports no offset, quantile or constraint, and its only deviance is the squared error.
    if not (
        unpenalized_spec.offset
        or unpenalized_spec.exposure
        or family.quantile
        or unpenalized_spec.model.monotone
        or (context.metric_name == "deviance" and not family.is_least_squares)
    ):
        screened_specs["tree"] = build_spec(tree_overrides, default_transform)
    candidates |= {
        label: Candidate(spec, _SIMPLER_CANDIDATE_MARGIN) for label, spec in screened_specs.items()
    }
    has_second_scale = transform not in (None, default_transform)
    if has_second_scale:  # it is no simpler than `additive`, so it is useful only if it scores better
        candidates[_LOG_ADDITIVE_LABEL] = Candidate(build_spec(additive_overrides, transform), 0.0)
    if interpretable_only or family.loss_functions.requires_positive_scores:
        return candidates
    boosting_overrides["model"].setdefault("start", "additive")
    candidates["boosting"] = Candidate(
        build_spec(boosting_overrides, default_transform), start_label="additive"
    )
    if has_second_scale:
        candidates["log target, boosting"] = Candidate(
            build_spec(boosting_overrides, transform),
            start_label=_LOG_ADDITIVE_LABEL,
            start_reference_label="additive",
        )
    return candidates


def _build_linear_overrides(
    shared_spec: TrainingSpec, penalty: str, lambda_count: int | None = None
) -> dict[str, Any]:
    """Return the spec overrides for a linear model with `penalty` and a grid of `lambda_count` λ values.

    A penalised model inherits the selection rule of `shared_spec`. Its other penalty and solver options are
    reset to their defaults.
    """
    selection_rule = None if penalty == "none" else shared_spec.model.select
    options = {"kind": "linear", "penalty": penalty, "select": selection_rule, "lambda_count": lambda_count}
    options |= {} if penalty == "none" else {"covariance": None}
    return {"model": options | _PENALTY_FIELDS}


def _build_kind_overrides(shared_spec: TrainingSpec, kind: str) -> dict[str, Any]:
    """Return the spec overrides that select the model kind `kind`.

    They include the model options of `shared_spec` only if its model has that kind.
    """
    model = shared_spec.model
    if model.kind == kind:
        return {"model": model.model_dump()}
    # The best of a tree's prunings scores well partly by chance, and would displace better candidates.
    options = {"select": "one_se"} if kind == "tree" else {}
    return {"model": {"kind": kind} | options}


def _choose_log_transform(context: TrainingContext) -> str | None:
    """Return the `target_transform` ("log" or "log1p") to try for the target of `context`, or None.

    The model must be least squares and the target non-negative. RMSLE selects "log1p", since it measures the
    error on that scale. With other metrics, the target's skewness must exceed `_MIN_SKEWNESS_FOR_LOG`.
    """
    spec, min_target, family = (
        context.spec,
        context.row_summary.target.minimum,
        context.spec.model.get_family(),
    )
    if not (family and family.is_least_squares) or spec.target_transform or spec.offset:
        return None
    if min_target is None or min_target < 0:
        return None
    if context.metric_name == "rmsle":
        return "log1p"
    row_indices = sample_indices(context.row_summary.row_count, _SAMPLE_ROWS, spec.seed)
    target = gather_rows(context.target_rows, context.row_summary.shard_sizes, row_indices).target
    with np.errstate(all="ignore"):
        skewness = np.mean(((target - target.mean()) / target.std()) ** 3)
    return None if not skewness > _MIN_SKEWNESS_FOR_LOG else "log" if min_target > 0 else "log1p"
