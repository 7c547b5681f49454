"""The trainer of additive models: fits each training set, and builds the `FitResult`."""

from collections.abc import Sequence
from functools import partial

from engine.core.parallel import map_in_threads
from engine.core.progress import ignore_progress
from engine.data.design_matrix import FoldIds
from engine.data.shards import MAX_DATA_MEMORY_FRACTION
from engine.estimators.additive.model import AdditiveModel, AdditiveProblem
from engine.estimators.convergence import report_unconverged_fit, report_unconverged_folds
from engine.estimators.fit_result import FitResult
from engine.estimators.importances import compute_importances
from engine.estimators.linear.inference import fit_null_intercepts
from engine.features.encoder import ORDINAL_CODING
from engine.model_selection.scoring import StackedModels
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.encoder_fit import build_encoder
from engine.spec.additive import AdditiveSpec
from engine.spec.results import Diagnostic, History


def fit_additive_model(context: TrainingContext) -> FitResult:
    """Train the additive model of `context.spec`. Smoothing and pairs are selected per training set."""
    model = context.spec.model
    assert isinstance(model, AdditiveSpec)
    encoder = build_encoder(context.feature_statistics, ORDINAL_CODING)
    blocks = context.encode_shards(encoder)
    problem = AdditiveProblem(context, encoder, blocks, context.family, model)
    final_model, *fold_models = _fit_training_sets(context, problem)
    estimator = final_model.to_estimator()
    link = estimator.family.link.name
    return FitResult(
        spec=context.spec.model_copy(update={"model": model.model_copy(update={"link": link})}),
        encoder=encoder,
        estimator=estimator,
        blocks=blocks,
        models=StackedModels([final_model, *fold_models]),
        fold_models=fold_models,
        compute_attribution=partial(
            compute_importances, estimator.bind_encoder(encoder, context.target_encoding)
        ),
        fit_null_intercepts=partial(fit_null_intercepts, problem.linear_problem),
        converged=final_model.converged,
        history=History(epoch=list(range(len(final_model.costs))), cost=final_model.costs),
        diagnostics=[*_diagnose_convergence(final_model, fold_models), *_diagnose_link_choice(context, link)],
    )


def _fit_training_sets(context: TrainingContext, problem: AdditiveProblem) -> list[AdditiveModel]:
    """Fit `problem` to `context.final_fit_fold_ids`, then to the training folds of each validation split.

    Return the models in that order. The first is the model that is stored. A pass over several shards uses
    every thread. With one shard, the training sets run in parallel instead.
    """
    final_fold_ids = context.final_fit_fold_ids
    training_sets = [final_fold_ids, *(split.train for split in context.splits)]
    distinct_sets = list(dict.fromkeys(training_sets))
    memory_bytes = (1 - MAX_DATA_MEMORY_FRACTION) * context.rows.memory_limit_bytes
    is_parallel = len(context.row_summary.shard_sizes) == 1 and len(distinct_sets) > 1

    def fit_training_set(fold_ids: FoldIds) -> AdditiveModel:
        """Return the model fitted to the rows in `fold_ids`.

        Only the fit of the stored model (`final_fold_ids`) computes standard errors and, unless the fits run
        in parallel, reports progress.
        """
        is_final = fold_ids == final_fold_ids
        on_progress = context.on_progress if is_final and not is_parallel else ignore_progress
        return problem.get_or_fit_model(fold_ids, on_progress, with_std_errors=is_final)

    context.on_progress({"stage": "fitting"})
    model_by_fold_ids: dict[FoldIds, AdditiveModel] = {}
    fitted_models = map_in_threads(
        fit_training_set, distinct_sets, memory_bytes / problem.bytes_per_fit if is_parallel else 1
    )
    for fold_ids, model in zip(distinct_sets, fitted_models, strict=True):
        model_by_fold_ids[fold_ids] = model
        if len(model_by_fold_ids) < len(distinct_sets):
            context.on_progress(
                {"stage": "validating", "fraction": (len(model_by_fold_ids) - 1) / (len(distinct_sets) - 1)}
            )
    return [model_by_fold_ids[fold_ids] for fold_ids in training_sets]


def _diagnose_convergence(
    final_model: AdditiveModel, fold_models: Sequence[AdditiveModel]
) -> list[Diagnostic]:
    """Return a diagnostic if a fit did not converge, or else an empty list.

    Its code is `not_converged` for `final_model`, the model that is stored, and otherwise
    `validation_not_converged` for any of the validation fits `fold_models`.
    """
    hint = "Check the target and any offset for extreme values, or use the family's default `link`."
    if not final_model.converged:
        return [report_unconverged_fit(len(final_model.costs) - 1, "iteration", hint)]
    if unconverged_count := sum(not model.converged for model in fold_models):
        return [report_unconverged_folds(unconverged_count, len(fold_models), hint)]
    return []


def _diagnose_link_choice(context: TrainingContext, link: str) -> list[Diagnostic]:
    """Return a `log_link` diagnostic if the fitted model's `link` differs from that of `context.family`."""
    if link == context.family.link.name:
        return []
    message = (
        f"{context.spec.target!r} is never negative, and a product of terms fits it significantly better "
        "than a sum, so the model has the log link: the terms add up to the log of the prediction. "
        "For terms in the target's units, set `model.link` to `identity`."
    )
    return [Diagnostic(code="log_link", severity="info", message=message)]
