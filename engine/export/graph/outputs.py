"""Translation of the inverse link and the target encoding to the expression graph."""

from typing import NamedTuple

import numpy as np

from engine.data.table import ColumnInfo
from engine.data.target import MAX_LOG_TARGET, TargetEncoding
from engine.export.graph.formulas import translate_formula
from engine.export.graph.nodes import Node, build_case, build_max, build_min, build_node
from engine.formulas.compiler import Formula
from engine.glm.links import Link


class ModelGraph(NamedTuple):
    """A model's outputs. Both are missing in a row for which the service reports an error."""

    prediction: Node
    probabilities: list[Node]  # one for each class; none for regression


def apply_inverse_link(link: Link, raw_scores: list[Node], target_encoding: TargetEncoding) -> ModelGraph:
    """Convert `raw_scores`, one for each output, to the prediction and the class probabilities.

    A `link` without an inverse formula is the softmax, computed after subtracting the maximum score.
    """
    scores, classes = [build_node("finite", score) for score in raw_scores], target_encoding.classes
    if link.inverse_formula is None:
        max_score = build_node("maximum", *scores)
        exp_scores = [build_node("exp", score - max_score) for score in scores]
        exp_sum = build_node("add", *exp_scores)
        argmax_branches = [
            (build_node("==", score, max_score), label) for score, label in zip(scores, classes, strict=True)
        ]
        label = build_case((build_node("is_missing", exp_sum), None), *argmax_branches)
        return ModelGraph(label, [exp_score / exp_sum for exp_score in exp_scores])
    inverse = Formula.from_text(link.inverse_formula, {"score": ColumnInfo("number")})
    mean = translate_formula(inverse.root, {"score": scores[0]}, check_range=False)
    if target_encoding.positive is None:
        if (max_mean := target_encoding.get_overflow_threshold(link.max_mean)) < np.inf:
            mean = build_case((build_node("<", mean, max_mean), mean))
        return ModelGraph(_convert_to_original_scale(mean, target_encoding), [])
    label = build_case(
        (build_node(">=", mean, target_encoding.threshold), classes[target_encoding.positive]),
        (build_node("<", mean, target_encoding.threshold), classes[1 - target_encoding.positive]),
    )
    return ModelGraph(label, [1.0 - mean, mean] if target_encoding.positive else [mean, 1.0 - mean])


def _convert_to_original_scale(mean: Node, target_encoding: TargetEncoding) -> Node:
    """Build the prediction on the target's original scale from `mean`, which is on the fitted scale.

    Invert the log transform of `target_encoding` with its smearing bias correction, then clip to its bounds.
    """
    if target_encoding.transform:
        mean = build_node("exp", build_min(mean + target_encoding.log_smearing, MAX_LOG_TARGET))
        mean = mean - 1.0 if target_encoding.transform == "log1p" else mean
    if target_encoding.low is not None:
        mean = build_max(mean, target_encoding.low)
    return mean if target_encoding.high is None else build_min(mean, target_encoding.high)
