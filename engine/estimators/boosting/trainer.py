"""The trainer of boosted trees: advances all boosters in lockstep until early stopping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller

import numpy as np

from engine.core.arrays import ALL_ROWS, Floats, Integers
from engine.core.parallel import limit_blas_threads, map_in_threads
from engine.data.design_matrix import DesignMatrix, EncodedBlock, FoldIds
from engine.data.shards import get_shard, require_memory
from engine.estimators.additive.model import AdditiveModel
from engine.estimators.boosting.additive_start import (
    fit_start_models,
    has_shuffled_dates,
    scale_trend_extrapolation,
)
from engine.estimators.boosting.binning import MAX_ENCODED_OUTPUTS, bin_numbers, choose_bin_count
from engine.estimators.boosting.blending import Blend, BoosterGroup, choose_blend
from engine.estimators.boosting.booster import Booster, BoostingData, fit_intercept
from engine.estimators.boosting.defaults import choose_depth, choose_start_weights
from engine.estimators.boosting.ensemble import sum_ensembles
from engine.estimators.boosting.estimator import BoostingEstimator, BoundBoostingEstimator
from engine.estimators.boosting.stopping import (
    MAX_AUTO_ROUNDS,
    MIN_ROWS_FOR_STOPPING,
    ModelPlan,
    Run,
    has_stopped_improving,
    plan_booster_runs,
)
from engine.estimators.fit_result import FitResult, RecordDetails
from engine.estimators.importances import compute_importances, decode_variable_values
from engine.features.encoder import ORDINAL_CODING
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.encoder_fit import build_encoder
from engine.spec.boosting import BoostingSpec
from engine.spec.results import Diagnostic, History, Statistics

# The rounds between two progress reports and stopping checks.
_ROUNDS_PER_STEP = 10
# Leaf values are rounded to this many digits of the largest, which halves the model file and the SQL export.
_LEAF_DIGITS = 7
# The maximum run count with one split or none: five inner folds and the final fit.
_MAX_INNER_RUNS = 6


@dataclass(frozen=True)
class BoostedModels:
    """Implements `ModelSet`. Model i is `estimators[i]` plus `start_weight` times `starts[i]`."""

    estimators: Sequence[BoundBoostingEstimator]
    starts: Sequence[AdditiveModel | None]
    log_smearing: Floats | None  # see `get_held_out_smearing`

    def __len__(self) -> int:
        """Return the number of `estimators`."""
        return len(self.estimators)

    def predict_expected_values(
        self, block: EncodedBlock, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Return each model's means for `row_selector` of `block`: shape (models, rows[, classes])."""
        design = block.design.take_rows(row_selector)
        values, offsets = (
            decode_variable_values(design),
            {} if block.offset is None else {"": block.offset[row_selector]},
        )
        scores = [estimator.predict_raw(values, offsets, design.row_count) for estimator in self.estimators]
        for model_scores, estimator, start_model in zip(scores, self.estimators, self.starts, strict=True):
            model_scores += estimator.start_weight * start_model.compute_scores(design) if start_model else 0
        return self.estimators[0].family.compute_mean(np.array(scores))


@limit_blas_threads()
def fit_boosting(context: TrainingContext) -> FitResult:
    """Train the boosted trees of `context.spec` in memory, and return the stored and validation fits.

    Raise `EngineError` if the estimated memory exceeds the limit, or rows are too few for early stopping.
    """
    model, target_encoding = context.spec.model, context.target_encoding
    assert isinstance(model, BoostingSpec)
    output_count = len(target_encoding.classes) if target_encoding.is_per_class else 1
    # All rows are counted, so that each split's fit has the options of the final fit.
    row_count = context.row_summary.row_count
    depth = choose_depth(model, row_count)
    start_weights = choose_start_weights(model, row_count, has_shuffled_dates(context))
    required_bytes = _estimate_memory_bytes(context, model, depth, output_count, len(start_weights))
    require_memory(context.rows, required_bytes, "Boosting", "folds, or a smaller `depth`")
    encoder = build_encoder(context.feature_statistics, ORDINAL_CODING)
    blocks = context.encode_shards(encoder).materialize_shards()
    block = EncodedBlock.from_blocks(list(blocks.map_shards(get_shard)))
    values, family = decode_variable_values(block.design), context.family
    binned_numbers = bin_numbers(encoder.numbers, values.numbers)
    has_held_out_smearing = context.is_smeared and all(
        block.get_fold_mask(fold_ids).sum() >= MIN_ROWS_FOR_STOPPING for fold_ids in context.training_sets
    )
    training_data = BoostingData(
        model,
        family,
        output_count,
        encoder,
        block,
        values.level_indices,
        binned_numbers,
        depth,
        has_held_out_smearing,
    )
    plan = plan_booster_runs(context, block, model.rounds == "auto" or has_held_out_smearing)
    final_plan = plan.models[0]
    start_runs = [*(model_plan.training_set for model_plan in plan.models), *plan.runs]
    start_by_run = (
        fit_start_models(context, encoder, blocks, family, start_runs) if model.start == "additive" else {}
    )

    def build_start_model(run: Run, weight: float) -> AdditiveModel | None:
        """Return the additive model that initialises the boosting run `run`, or None for a constant.

        Its trend slopes beyond the training dates are divided by `weight`, its factor in the score.
        """
        return scale_trend_extrapolation(start_by_run[run], encoder, weight) if start_by_run else None

    def create_booster(start_weight: float, run_index: int) -> Booster:
        """Return a `Booster` for the training and early-stopping rows in `plan.runs[run_index]`.

        Its initial score weights that run's additive model by `start_weight`, and a constant by the
        remainder.
        """
        run = plan.runs[run_index]
        start_model = build_start_model(run, start_weight) if start_weight else None
        start_scores = np.atleast_2d(start_model.compute_scores(block.design).T) if start_model else None
        return Booster(
            training_data,
            run.training_indices,
            run.monitored_indices,
            (context.spec.seed, run_index, start_weights.index(start_weight)),
            start_scores,
            start_weight,
            run_index in final_plan.members,
        )

    groups = [
        BoosterGroup(weight, list(map_in_threads(partial(create_booster, weight), range(len(plan.runs)))))
        for weight in start_weights
    ]
    has_stopped = _run_boosters(context, model, groups, final_plan)
    blends = [choose_blend(context, training_data, groups, model_plan) for model_plan in plan.models]
    tree_estimators = list(
        map(partial(_build_estimator, training_data, groups), plan.models, blends, strict=True)
    )
    log_smearing = np.array([[blend.log_smearing] for blend in blends]) if has_held_out_smearing else None
    bound_trees = [estimator.bind_encoder(encoder, target_encoding) for estimator in tree_estimators]
    start_models = [
        build_start_model(model_plan.training_set, tree_estimator.start_weight)
        for model_plan, tree_estimator in zip(plan.models, tree_estimators, strict=True)
    ]
    estimator = replace(tree_estimators[0], start=start_models[0].to_estimator() if start_models[0] else None)
    bound_estimator = estimator.bind_encoder(encoder, target_encoding)
    return FitResult(
        spec=context.spec,
        encoder=encoder,
        estimator=estimator,
        blocks=blocks,
        models=BoostedModels(bound_trees, start_models, log_smearing),
        fold_models=[
            BoostedModels(
                [bound_trees[index]],
                [start_models[index]],
                None if log_smearing is None else log_smearing[[index]],
            )
            for index in range(1, len(plan.models))
        ],
        compute_attribution=partial(compute_importances, bound_estimator),
        build_details=partial(_build_record_details, bound_estimator),
        fit_null_intercepts=partial(_fit_null_intercepts, training_data),
        history=_build_history(model, groups, final_plan, blends[0]),
        diagnostics=[] if has_stopped else [_report_round_limit()],
    )


def _estimate_memory_bytes(
    context: TrainingContext, model: BoostingSpec, depth: int, output_count: int, initial_score_count: int
) -> int:
    """Return the estimated peak memory of the encoded rows of `context`, and of all boosters, in bytes.

    Each booster has its buffers, and `model.rounds` trees of `depth` levels with `output_count` outputs. Each
    training set has `initial_score_count` boosters.
    """
    row_count, statistics = context.row_summary.row_count, context.feature_statistics
    number_count = sum(1 + bool(number.missing_share) for number in statistics.numbers)
    encoding_count = len(statistics.categories) * (min(output_count, MAX_ENCODED_OUTPUTS) + 1)
    bin_count = number_count * choose_bin_count(row_count) + encoding_count * 32
    round_count = MAX_AUTO_ROUNDS if model.rounds == "auto" else model.rounds
    # Per row and output: the score, gradient, curvature and two packed copies. The trees are copied once.
    run_bytes = row_count * (2 * (number_count + encoding_count) + 40 * output_count + 60) + (1 << depth) * (
        4 * output_count * bin_count + 16 * (output_count + 1) * round_count
    )
    has_inner_folds = len(context.splits) < 2 and row_count < 25_000
    run_count = _MAX_INNER_RUNS if has_inner_folds else max(len(context.splits), 1) + 1
    run_count *= initial_score_count
    # Each value is in the encoded shards and in the joined block.
    return (
        row_count * (17 * len(statistics.numbers) + 12 * len(statistics.categories)) + run_count * run_bytes
    )


def _run_boosters(
    context: TrainingContext, model: BoostingSpec, groups: Sequence[BoosterGroup], final_plan: ModelPlan
) -> bool:
    """Add trees to the boosters of all `groups` in parallel, until `model.rounds` or early stopping.

    Each group stops on the held-out loss of the boosters that `final_plan` assigns to the stored model.
    Progress, with the lowest training loss, is reported to `context`. Return False only if `rounds: auto`
    reached `MAX_AUTO_ROUNDS`.
    """
    max_rounds = MAX_AUTO_ROUNDS if model.rounds == "auto" else model.rounds
    final_boosters, active_groups = [group.boosters[final_plan.members[0]] for group in groups], groups

    def get_min_cost() -> float:
        """Return the lowest current mean training loss among the boosters of the stored model."""
        return min(booster.costs[-1] for booster in final_boosters)

    context.on_progress({"stage": "fitting", "epoch": 0, "cost": get_min_cost()})
    for start_round in range(0, max_rounds, _ROUNDS_PER_STEP):
        stop_round = min(start_round + _ROUNDS_PER_STEP, max_rounds)
        boosters = [booster for group in active_groups for booster in group.boosters]
        list(map_in_threads(methodcaller("run_rounds", stop_round - start_round), boosters))
        context.on_progress({"epoch": stop_round, "cost": get_min_cost()})
        if model.rounds != "auto":
            context.on_progress({"fraction": stop_round / max_rounds})
            continue
        active_groups = [
            group
            for group in active_groups
            if not has_stopped_improving(group.pool_monitored_losses(final_plan))
        ]
        if not active_groups:
            return True
    return model.rounds != "auto"


def _build_estimator(
    training_data: BoostingData, groups: Sequence[BoosterGroup], plan: ModelPlan, blend: Blend
) -> BoostingEstimator:
    """Combine the boosters of `groups` by the weights in `blend`, into an estimator with no additive model.

    They were fitted to `training_data`. Within each group, the boosters in `plan.members` are averaged.
    """
    ensembles, weights, intercept, start_weight = (
        [],
        [],
        np.zeros(training_data.output_count),
        1 - sum(blend.weights),
    )
    for group, round_count, weight in zip(groups, blend.round_counts, blend.weights, strict=True):
        start_weight += weight * group.start_weight
        for index in plan.members if weight else ():
            ensembles.append(group.boosters[index].build_ensemble(round_count))
            weights.append(weight / len(plan.members))
            intercept += weights[-1] * group.boosters[index].intercept
    ensemble = sum_ensembles(ensembles, weights, len(training_data.encoder.numbers))
    leaf_values = ensemble.leaf_values
    magnitude = max(np.abs(leaf_values).max(initial=0), 1e-250)
    ensemble = replace(
        ensemble, leaf_values=leaf_values.round(_LEAF_DIGITS - math.ceil(math.log10(magnitude)))
    )
    # Without an additive model, `start_weight` has no effect and has its default value.
    return BoostingEstimator(training_data.family, intercept, ensemble, start_weight=start_weight or 1.0)


def _build_history(
    model: BoostingSpec, groups: Sequence[BoosterGroup], plan: ModelPlan, blend: Blend
) -> History:
    """Return the loss curves by round of the booster group in `groups` with the most weight in `blend`.

    The training loss is averaged over the boosters in `plan.members`, and the held-out loss over those in
    `plan.monitors`. If `model.rounds` is `auto`, `best_epoch` is the selected round count.
    """
    group_index = int(np.argmax(blend.weights))
    group = groups[group_index]
    costs = np.mean([group.boosters[index].costs for index in plan.members], axis=0)
    return History(
        epoch=list(range(len(costs))),
        cost=costs.tolist(),
        validation=group.pool_monitored_losses(plan).tolist() if plan.monitors else [],
        best_epoch=blend.round_counts[group_index] if model.rounds == "auto" else None,
    )


def _build_record_details(estimator: BoundBoostingEstimator, sample: DesignMatrix) -> RecordDetails:
    """Return the training record's `additive_fraction`, or no fields if `estimator` has no additive model.

    It is the fraction of the score variance over `sample` that the additive model explains.
    """
    if not estimator.start:
        return RecordDetails()
    values = decode_variable_values(sample)
    scores = estimator.predict_raw(values, {}, sample.row_count)
    residuals = scores - estimator.start.predict_raw(values, {}, sample.row_count)
    variance, residual_variance = (
        float(values_by_row.var(axis=0).sum()) for values_by_row in (scores, residuals)
    )
    fraction = max(1 - residual_variance / variance, 0.0) if variance else 1.0
    return RecordDetails(statistics=Statistics(additive_fraction=fraction))


def _fit_null_intercepts(training_data: BoostingData, training_sets: Sequence[FoldIds]) -> Floats:
    """Fit the model with only an intercept and the offset to each training set: shape (sets, outputs)."""
    masks = map(training_data.block.get_fold_mask, training_sets)
    return np.array([fit_intercept(training_data, np.flatnonzero(mask)) for mask in masks])


def _report_round_limit() -> Diagnostic:
    """Return the `round_limit` diagnostic: boosting reached `MAX_AUTO_ROUNDS` before early stopping."""
    return Diagnostic(
        code="round_limit",
        severity="info",
        message=f"The held-out loss was still decreasing after {MAX_AUTO_ROUNDS:,} rounds, the limit of "
        "`rounds: auto`. Increase `rounds`, `depth` or `learning_rate`.",
    )
