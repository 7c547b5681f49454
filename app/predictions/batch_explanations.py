"""The columns that `explain` adds to a batch job's output: reason codes, contributions, words and paths."""

import numpy as np
import polars as pl

from engine.estimators.base import HasTreeStructure, WordContributions
from engine.prediction.predictor import Predictions, Predictor


def list_explanation_names(predictor: Predictor, reason_count: int) -> list[str]:
    """Return the names of the explanation columns of `predictor`.

    The `reason_N` columns name a row's largest contributing inputs, for N up to `reason_count`.
    """
    ranks = range(1, 1 + min(reason_count, len(predictor.inputs)))
    return [
        *(name for rank in ranks for name in (f"reason_{rank}", f"reason_{rank}_contribution")),
        "baseline",
        *(f"contribution_{model_input.name}" for model_input in predictor.inputs),
        *(f"words_{text.column}" for text in predictor.encoder.texts),
        *(("path",) if isinstance(predictor.bound_estimator, HasTreeStructure) else ()),
    ]


def build_explanation_columns(predictions: Predictions, reason_count: int) -> list[pl.Series]:
    """Return the columns of `list_explanation_names` for `predictions`, which must have contributions.

    The reasons are the `reason_count` inputs with the largest absolute contributions; one that contributes 0
    is null. With a score per class, every value is that of the row's predicted class.
    """
    contributions = predictions.contributions
    assert contributions is not None
    row_indices, contribution_values = np.arange(len(predictions.values)), contributions.values
    baselines, class_indices = np.full(len(row_indices), contributions.baseline.flat[0]), None
    if contribution_values.ndim == 3:
        class_indices = predictions.values.astype(np.intp)
        contribution_values, baselines = (
            contribution_values[row_indices, :, class_indices],
            contributions.baseline[class_indices],
        )
    input_names, columns = pl.Series(contributions.inputs, dtype=pl.String), []
    magnitudes = np.abs(contribution_values.T, order="C")
    reversed_indices = np.arange(len(input_names), dtype=np.min_scalar_type(len(input_names)))[::-1, None]
    # Repeated selection of the maximum is several times faster than sorting each row.
    for _ in range(min(reason_count, len(input_names))):
        # This equals `argmax(axis=0)`, which isn't vectorised across rows.
        is_maximum = magnitudes == magnitudes.max(axis=0)
        input_indices = len(input_names) - 1 - (is_maximum * reversed_indices).max(axis=0).astype(np.intp)
        flat_indices = input_indices * len(row_indices) + row_indices
        magnitudes.put(flat_indices, -1)
        reason_values = pl.Series(contribution_values.T.take(flat_indices))
        is_zero = reason_values == 0
        columns += [input_names.gather(input_indices).set(is_zero, None), reason_values.set(is_zero, None)]
    columns += [pl.Series(baselines), *map(pl.Series, contribution_values.T)]
    row_classes = [None] * len(row_indices) if class_indices is None else class_indices.tolist()
    for words_by_row in contributions.words.values():
        columns.append(
            pl.Series(
                list(map(_format_word_contributions, words_by_row, row_classes, strict=True)), dtype=pl.String
            )
        )
    if predictions.paths is not None:
        columns.append(pl.Series([" and ".join(path) for path in predictions.paths], dtype=pl.String))
    return columns


def _format_word_contributions(words: WordContributions, class_index: int | None) -> str | None:
    """Format the word contributions `words` as "great: +0.8; not bad: +0.3", largest magnitude first.

    `class_index` selects the class if there is a score per class. Return None if `words` is empty.
    """
    pairs = [(word, value if class_index is None else value[class_index]) for word, value in words.items()]
    pairs.sort(key=lambda pair: -abs(pair[1]))
    return "; ".join(f"{word}: {value:+.3g}" for word, value in pairs) or None
