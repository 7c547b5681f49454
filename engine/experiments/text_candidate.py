"""The automatic candidates of a table with text: one that uses its words, and the default ones without it."""

from collections.abc import Callable
from typing import Any

from engine.core.errors import EngineError
from engine.core.progress import ignore_progress
from engine.data.shards import DataSource
from engine.experiments.auto_candidates import Candidate
from engine.experiments.spec import apply_overrides
from engine.preprocessing.context import list_compared_columns, prepare_training
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.splits import Holdout, KFold
from engine.spec.training import TrainingSpec


def build_candidates_with_text(
    source: DataSource,
    shared_spec: TrainingSpec,
    build_candidates: Callable[[TrainingSpec], dict[str, Candidate]],
) -> dict[str, Candidate]:
    """Return the automatic candidates by label, plus one labelled "text" if `source` has text columns.

    `build_candidates` receives `shared_spec` with the text columns excluded, so only the "text" candidate
    uses them. It is the only candidate if `source` has no other feature.
    """
    text_columns = validate_spec(shared_spec, source.schema).spec.text
    if not text_columns:
        return build_candidates(apply_overrides(shared_spec, {"text": []}))
    overrides: dict[str, Any] = {
        "validation": shared_spec.validation or (KFold() if shared_spec.refit else Holdout())
    }
    if shared_spec.group_duplicates is True:  # all candidates need the same duplicates and folds
        context = prepare_training(source, apply_overrides(shared_spec, overrides), ignore_progress)
        overrides["group_duplicates"] = (
            list_compared_columns(context.spec, context.feature_statistics) or True
        )
    text_spec = apply_overrides(shared_spec, overrides)
    try:
        candidates = build_candidates(
            apply_overrides(text_spec, {"text": [], "exclude": [*text_spec.exclude, *text_columns]})
        )
    except EngineError as error:
        if error.code != "no_features":
            raise
        candidates = {}
    return candidates | {"text": Candidate(text_spec)}
