"""Additive decomposition of each row's score into one contribution per raw input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats
from engine.estimators.base import ScoreDecomposition, WordContributions
from engine.features.encoder import Encoder


@dataclass(frozen=True)
class Contributions:
    """Per-input contributions, where `baseline + values.sum(axis=1)` equals `scores`.

    With one score per class, each array has an additional class axis.
    """

    inputs: list[str]
    baseline: Floats  # scalar: the score of the average training row, or a tree's value at its root
    values: Floats  # (rows, inputs)
    scores: Floats  # (rows,): the linear score, or a tree's value
    words: Mapping[str, Sequence[WordContributions]]  # by text column, then row


def sum_contributions_by_input(
    encoder: Encoder, decomposition: ScoreDecomposition, scores: Floats
) -> Contributions:
    """Sum the components in `decomposition` into one contribution per raw input of `encoder`.

    `scores` has the shape (rows[, classes]). A component of several inputs is divided equally among them.
    """
    baseline = decomposition.baseline
    index_by_name = {model_input.name: index for index, model_input in enumerate(encoder.inputs)}
    totals = np.zeros((len(index_by_name), *scores.T.shape))
    for column_names, component in decomposition.components:
        input_indices = [
            index_by_name[name]
            for name in encoder.derivations.find_dependencies(column_names)
            if name in index_by_name
        ]
        for index in input_indices:
            totals[index] += component / len(input_indices)
        if not input_indices and component.size:  # a constant formula depends on no input
            baseline = baseline + component[..., 0]
    return Contributions(
        list(index_by_name), baseline, np.moveaxis(totals, -1, 0), scores, decomposition.words
    )
