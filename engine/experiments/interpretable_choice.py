"""The choice of a comparison's best interpretable candidate, and its score difference from the best."""

import math

from engine.estimators.registry import MODEL_KINDS
from engine.experiments.candidate_training import CandidateTrainer
from engine.experiments.paired_scores import compute_paired_difference
from engine.experiments.spec import InterpretabilityCost
from engine.metrics.registry import to_finite_or_none
from engine.training.diagnostics import MIN_SIGNIFICANT_MARGIN


def choose_interpretable_label(trainer: CandidateTrainer) -> str | None:
    """Return the label of the simplest model in `trainer` that ties with the best interpretable model.

    A tie is a score within one paired standard error, and within `MIN_SIGNIFICANT_MARGIN` unpaired standard
    errors of the best interpretable score. Models are ordered by kind, then by their number of nonzero
    coefficients, then by score. Return None if no model is interpretable.
    """
    if not (labels := trainer.list_interpretable_labels()):
        return None
    # One extreme error increases a model's difference and its paired standard error equally, so without this
    # limit the model could tie however large that error is.
    max_difference = MIN_SIGNIFICANT_MARGIN * trainer.batch_scores[labels[0]].compute_std_error(
        _list_split_indices(trainer, labels[0])
    )

    def is_tied_with_best(label: str) -> bool:
        """Return whether the model `label` is within one standard error of the best interpretable model.

        The standard error is the paired one, capped at `max_difference`.
        """
        difference, std_error = _compute_loss_difference(trainer, label, labels[0])
        tolerance = min(std_error, max_difference) if math.isfinite(std_error) else 0
        return label == labels[0] or difference <= tolerance

    def get_complexity(label: str) -> tuple[int, int]:
        """Return the sort key of the model `label`: its kind's interpretability rank, then its term count.

        Only nonzero coefficients are counted, and a lower key is simpler.
        """
        record = trainer.models[label].record
        return list(MODEL_KINDS).index(record.spec.model.kind), sum(bool(term.value) for term in record.theta)

    return min(filter(is_tied_with_best, labels), key=get_complexity)


def compute_interpretability_cost(
    trainer: CandidateTrainer, label: str, best_label: str
) -> InterpretabilityCost | None:
    """Return how much worse the model `label` scores than `best_label`, or None if either has no score."""
    difference, std_error = _compute_loss_difference(trainer, label, best_label)
    if not math.isfinite(difference):
        return None
    best_magnitude = abs(trainer.get_loss(best_label))
    return InterpretabilityCost(
        difference=difference,
        relative_difference=to_finite_or_none(difference / best_magnitude) if best_magnitude else None,
        std_error=to_finite_or_none(std_error),
        is_significant=difference > MIN_SIGNIFICANT_MARGIN * std_error,
    )


def _compute_loss_difference(
    trainer: CandidateTrainer, label: str, reference_label: str
) -> tuple[float, float]:
    """Return the loss of the model `label` minus that of `reference_label`, and the paired standard error."""
    _, std_error = compute_paired_difference(
        trainer.batch_scores[label],
        trainer.batch_scores[reference_label],
        _list_split_indices(trainer, label),
    )
    return trainer.get_loss(label) - trainer.get_loss(reference_label), std_error


def _list_split_indices(trainer: CandidateTrainer, label: str) -> range:
    """Return the indices of the splits on which the model `label` of `trainer` was scored."""
    return range(len(trainer.models[label].record.fold_scores))
