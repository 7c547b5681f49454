"""The record's summaries of a linear fit: coefficient table, cost history and path."""

import numpy as np
from pydantic import TypeAdapter

from engine.core.arrays import Floats
from engine.data.design_matrix import DesignMatrix, TermMetadata
from engine.data.target import TargetEncoding
from engine.estimators.linear.inference import Inference
from engine.estimators.linear.penalty_search import PenaltySearchResult
from engine.features.names import INTERCEPT
from engine.metrics.registry import to_json_list
from engine.solvers.base import Problem, SolverResult
from engine.solvers.design_operator import DesignOperator
from engine.solvers.moments import Moments
from engine.spec.results import Coefficient, CoefficientPath, History

MAX_PATH_TERMS = 30
_INFERENCE_FIELDS = ("std_error", "p_value", "ci_low", "ci_high")
_COEFFICIENTS_ADAPTER = TypeAdapter(list[Coefficient])


def build_coefficient_table(
    problem: Problem, target_encoding: TargetEncoding, theta: Floats, inference: Inference | None
) -> list[Coefficient]:
    """Return a `Coefficient` for each output and term of `problem`, in display order.

    The values are `theta`, shape (1 + terms, outputs). `inference` adds standard errors, p-values and
    intervals, and `target_encoding` supplies the class labels.
    """
    display_indices = [0] * problem.has_intercept + (1 + problem.terms.display_order).tolist()
    names = [INTERCEPT, *problem.terms.names]
    values_by_field = {
        "term": [names[index] for index in display_indices] * problem.output_count,
        "value": theta[display_indices].T.ravel().tolist(),
    }
    if target_encoding.is_per_class:
        values_by_field["class"] = [label for label in target_encoding.classes for _ in display_indices]
    if inference:
        values_by_field |= {
            name: to_json_list(getattr(inference, name)[display_indices].T.ravel())
            for name in _INFERENCE_FIELDS
        }
    return _COEFFICIENTS_ADAPTER.validate_python(
        [dict(zip(values_by_field, row, strict=True)) for row in zip(*values_by_field.values(), strict=True)]
    )


def build_history(fit: SolverResult) -> History:
    """Return the training loss and validation score of each epoch or iteration of `fit`."""
    return History(
        epoch=list(range(len(fit.costs))),
        cost=list(fit.costs),
        validation=to_json_list(np.array(fit.validation_scores)),
        best_epoch=fit.best_epoch,
    )


def build_coefficient_path(
    terms: TermMetadata, search_result: PenaltySearchResult, sample: DesignMatrix
) -> CoefficientPath:
    """Return the regularisation paths in `search_result` of the `MAX_PATH_TERMS` largest coefficients.

    Coefficients of numeric `terms` are multiplied by the term's standard deviation in `sample`. For a
    multinomial, a term's path is that of the class with the largest magnitude at the smallest λ.
    """
    coefficients = search_result.path[:, 1:]
    coefficients = coefficients[:, np.arange(len(terms)), np.abs(coefficients[-1]).argmax(axis=1)]
    used_term_indices = np.flatnonzero(coefficients.any(axis=0))
    scales = np.ones(len(terms))
    dense_indices = used_term_indices[
        (used_term_indices < len(sample.dense)) & terms.is_scaled[used_term_indices]
    ]
    matrix, row_count = (
        DesignOperator(
            DesignMatrix(
                sample.row_count, [sample.dense[term_index] for term_index in dense_indices.tolist()]
            )
        ),
        sample.row_count,
    )
    scales[dense_indices] = np.sqrt(
        Moments.from_rows(matrix, None, np.arange(row_count)).sums_of_squares / row_count
    )
    scaled_coefficients = coefficients[:, used_term_indices] * scales[used_term_indices]
    # Rank by magnitude at the selected λ first, because rare levels can dominate at the smallest λ.
    top_indices = np.lexsort(
        (
            -np.abs(scaled_coefficients).max(axis=0, initial=0),
            -np.abs(scaled_coefficients[search_result.selected_index]),
        )
    )[:MAX_PATH_TERMS]
    paths = {
        terms.names[used_term_indices[index]]: scaled_coefficients[:, index].tolist() for index in top_indices
    }
    return CoefficientPath(lambdas=search_result.lambdas.tolist(), terms=paths)
