"""Translation of a predictor to the expression graph, with one translator for each estimator class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, singledispatch

import numpy as np

from engine.core.errors import EngineError
from engine.data.target import TargetEncoding
from engine.estimators.additive.estimator import AdditiveEstimator
from engine.estimators.base import Estimator
from engine.estimators.boosting.estimator import BoostingEstimator
from engine.estimators.linear.estimator import LinearEstimator, LinearScorer
from engine.estimators.tree.estimator import TreeEstimator
from engine.estimators.tree.node_arrays import LEAF
from engine.export.graph.additive import build_additive_addends
from engine.export.graph.nodes import (
    Constant,
    GraphBackend,
    Node,
    build_case,
    build_double,
    build_lookup,
    build_node,
)
from engine.export.graph.outputs import ModelGraph, apply_inverse_link
from engine.export.graph.variables import translate_columns, translate_variables
from engine.features.encoder import Encoder, VariableValues
from engine.features.offsets import compute_column_offsets
from engine.prediction.predictor import Predictor

# A term up to this, or down to its reciprocal, can be multiplied by a coefficient of 1e±18.
_MAX_TERM = 1e290


@dataclass(frozen=True)
class _TranslationContext:
    """The parts of a predictor that every estimator's translator needs, with its variables as nodes."""

    encoder: Encoder
    target_encoding: TargetEncoding
    values: VariableValues
    offsets: list[Node]
    must_bound_products: bool


def translate_predictor(predictor: Predictor, *, must_bound_products: bool = False) -> ModelGraph:
    """Return the expression graph that computes the outputs of `predictor` from its raw inputs.

    `must_bound_products` is for Postgres, which aborts a query if one product overflows or underflows.
    """
    encoder = predictor.encoder
    columns = translate_columns(encoder)
    offsets = compute_column_offsets(
        encoder.offset, encoder.exposure, columns.__getitem__, partial(build_node, "log")
    )
    values = translate_variables(encoder, columns)
    context = _TranslationContext(
        encoder, predictor.target_encoding, values, [*offsets.values()], must_bound_products
    )
    return _translate_estimator(predictor.estimator, context)


@singledispatch
def _translate_estimator(estimator: Estimator, context: _TranslationContext) -> ModelGraph:
    """Return the expression graph of `estimator` in `context`, by dispatch on its class.

    This default implementation, for an unregistered class, raises `not_exportable`.
    """
    raise EngineError(
        "not_exportable", f"A model of kind `{estimator.kind}` has no SQL or ONNX export. Use `format=json`."
    )


@_translate_estimator.register
def _translate_tree(estimator: TreeEstimator, context: _TranslationContext) -> ModelGraph:
    """Build the graph of a decision tree: the row's leaf index, then a lookup of that leaf's outputs."""
    values, target_encoding = context.values, context.target_encoding
    level_counts = [len(category.levels) for category in context.encoder.categories]
    leaf_index = build_node(
        "leaf_index", *values.numbers, *values.level_indices, parameter=(estimator, level_counts)
    )
    leaf_node_indices = [node for node, feature in enumerate(estimator.feature) if feature == LEAF]
    leaf_means = estimator.get_node_values(np.array(leaf_node_indices))

    def build_leaf_lookup(leaf_values: Sequence[Constant]) -> Node:
        """Build a graph node that maps each row's tree leaf to that leaf's entry in `leaf_values`."""
        return build_lookup(leaf_index, zip(leaf_node_indices, leaf_values, strict=True))

    if not target_encoding.classes:
        is_capped = leaf_means >= target_encoding.get_overflow_threshold()
        predictions = np.where(is_capped, np.array(None), target_encoding.compute_predictions(leaf_means))
        return ModelGraph(build_double(build_leaf_lookup(predictions.tolist())), [])
    labels = [target_encoding.classes[index] for index in target_encoding.predict_classes(leaf_means)]
    probabilities = target_encoding.compute_probabilities(leaf_means).T.tolist()
    return ModelGraph(
        build_leaf_lookup(labels),
        [build_double(build_leaf_lookup(class_probabilities)) for class_probabilities in probabilities],
    )


@_translate_estimator.register
def _translate_linear_model(estimator: LinearEstimator, context: _TranslationContext) -> ModelGraph:
    """Translate a linear model to a sum of terms for each output, followed by the inverse link."""
    encoder, values, offsets = context.encoder, context.values, context.offsets
    if context.must_bound_products:
        numbers, is_extreme = _zero_extreme_numbers(encoder, values.numbers)
        values = replace(values, numbers=numbers)
        offsets = [*offsets, build_case((is_extreme, None), otherwise=0.0)]
    terms = encoder.compute_dense_terms(values, GraphBackend())
    scores = [
        build_node(
            "add", *offsets, *_build_linear_addends(LinearScorer(encoder, theta[:, None]), terms, values)
        )
        for theta in estimator.theta.T
    ]
    return apply_inverse_link(estimator.family.link, scores, context.target_encoding)


@_translate_estimator.register
def _translate_boosting(estimator: BoostingEstimator, context: _TranslationContext) -> ModelGraph:
    """Build the graph of a boosted model: the inverse link of the score of each output.

    A score is the sum of the offsets, the intercept, the weighted initial additive model and the trees.
    """
    ensemble, values = estimator.ensemble, context.values
    features = [*values.numbers]
    for encoding in ensemble.encodings:
        features.append(
            build_node("table", values.level_indices[encoding.category], parameter=encoding.values)
        )
    start_addends = build_additive_addends(estimator.start.document, values) if estimator.start else None
    scores = []
    for output_index, intercept in enumerate(estimator.intercept.tolist()):
        addends = [*context.offsets, build_double(intercept)]
        if start_addends:
            addends += [addend * estimator.start_weight for addend in start_addends[output_index]]
        if len(ensemble.tree_splits):
            addends.append(build_node("tree_sum", *features, parameter=(ensemble, output_index)))
        scores.append(build_node("add", *addends))
    return apply_inverse_link(estimator.family.link, scores, context.target_encoding)


@_translate_estimator.register
def _translate_additive_model(estimator: AdditiveEstimator, context: _TranslationContext) -> ModelGraph:
    """Translate an additive model to a sum of interpolated lookups, followed by the inverse link."""
    scores = [
        build_node("add", *addends, *context.offsets)
        for addends in build_additive_addends(estimator.document, context.values)
    ]
    return apply_inverse_link(estimator.family.link, scores, context.target_encoding)


def _zero_extreme_numbers(encoder: Encoder, numbers: Sequence[Node]) -> tuple[list[Node], Node]:
    """Return `numbers` with extreme magnitudes replaced by 0, and the condition that any is too large.

    `numbers` are the nodes of `encoder.numbers`. A magnitude is extreme if a product of terms could overflow
    or underflow. A small value is replaced only if it is below the rounding error of the variable's largest
    training value.
    """
    has_products = bool(encoder.bases or encoder.interactions)
    magnitude_limit = _MAX_TERM ** (
        1 / max([1 + has_products, *(basis.get_max_power() for basis in encoder.bases)])
    )
    bounded_numbers, conditions = [], []
    for variable, number in zip(encoder.numbers, numbers, strict=True):
        min_magnitude = min(1 / magnitude_limit, variable.magnitude * 1e-17)
        max_magnitude = max(magnitude_limit, variable.magnitude)
        # Each use has a separate "abs" node: SQL stores a shared node in one of its limited columns.
        is_in_range = build_node(
            "and",
            build_node(">=", build_node("abs", number), min_magnitude),
            build_node("<=", build_node("abs", number), max_magnitude),
        )
        bounded_numbers.append(build_case((is_in_range, number), otherwise=0.0))
        conditions.append(build_node(">", build_node("abs", number), max_magnitude))
    return bounded_numbers, build_node("step", build_node("or", *conditions))


def _build_linear_addends(scorer: LinearScorer, terms: list[Node], values: VariableValues) -> list[Node]:
    """Build the addends of the score of `scorer`: intercept, dense `terms`, and level effects at `values`.

    Zero coefficients are omitted.
    """
    addends = [build_double(scorer.intercept)]
    addends += [
        term * coefficient
        for term, coefficient in zip(terms, scorer.dense_coefficients, strict=True)
        if coefficient
    ]
    for group, table in scorer.effect_tables:
        if table.any():
            effect = build_node("table", group.compute_slot(values), parameter=table)
            addends.append(
                effect if group.number_index is None else effect * values.numbers[group.number_index]
            )
    return addends
