"""Tests of `DesignOperator` against products with the equivalent dense matrix."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine.data.design_matrix import NO_TERM, CodedTerms, DesignMatrix
from engine.solvers.design_operator import DesignOperator

ROW_COUNT = 2_500
ROW_SELECTIONS = [slice(None), slice(7, 900), slice(5, 5), np.arange(3, ROW_COUNT, 3), np.array([11])]


def make_design(dense_count):
    """Return a `DesignMatrix` with `dense_count` dense terms, their centres, and the equivalent matrix.

    The matrix has shape (rows, 1 + terms): an intercept, the centred dense terms, then the coded terms.
    """
    rng = np.random.default_rng(dense_count)
    centres = np.full(dense_count, 1e9)
    dense_terms = list(rng.normal(1e9, size=(dense_count, ROW_COUNT)))
    for term in dense_terms[::2]:
        term.flags.writeable = False
    codes = rng.integers(NO_TERM, 4, size=(2, ROW_COUNT), dtype=np.int32)
    coded_term_values = rng.normal(size=ROW_COUNT)
    coded_terms = [
        CodedTerms(codes[0], 4),
        CodedTerms(np.full(ROW_COUNT, NO_TERM, np.int32), 0),
        CodedTerms(codes[1], 4, coded_term_values),
    ]
    indicators = codes[:, None, :] == np.arange(4)[:, None]
    full_matrix = np.vstack(
        [
            np.ones(ROW_COUNT),
            *(term - 1e9 for term in dense_terms),
            indicators[0],
            indicators[1] * coded_term_values,
        ]
    )
    return DesignMatrix(ROW_COUNT, dense_terms, coded_terms), centres, full_matrix.T


@pytest.mark.parametrize("row_selection", ROW_SELECTIONS)
@pytest.mark.parametrize("dense_count", [0, 1, 6, 11, 200])
def test_operator_products_on_selected_rows_match_full_matrix(dense_count, row_selection):
    design, centres, full_matrix = make_design(dense_count)
    operator, full_matrix = DesignOperator(design, centres), full_matrix[row_selection]
    rng = np.random.default_rng(0)
    for vector_count in (1, 2, 7):
        coefficients = rng.normal(size=(vector_count, full_matrix.shape[1]))
        coefficients[:, 3::50] = 0
        residuals = rng.normal(size=(vector_count, len(full_matrix)))
        assert_allclose(
            operator.compute_scores(coefficients, row_selection), coefficients @ full_matrix.T, atol=1e-11
        )
        assert_allclose(
            operator.multiply_by_transpose(residuals, row_selection), residuals @ full_matrix, atol=1e-10
        )
    weights = rng.random(len(full_matrix))
    assert_allclose(operator.compute_gram(None, row_selection), full_matrix.T @ full_matrix, atol=1e-10)
    assert_allclose(
        operator.compute_gram(weights, row_selection), full_matrix.T * weights @ full_matrix, atol=1e-10
    )
    assert_allclose(
        operator.compute_weighted_sums(weights, row_selection),
        [weights @ full_matrix, weights @ full_matrix**2],
        atol=1e-10,
    )
    assert_allclose(operator.materialize_rows(row_selection), full_matrix.T)
    selected_term_indices = np.delete(np.arange(design.width), slice(1, dense_count + 4, 2))
    assert_allclose(
        operator.select_terms(selected_term_indices).materialize_rows(row_selection),
        full_matrix.T[[0, *(1 + selected_term_indices)]],
    )


def test_unpickled_operator_is_independent_of_original_arrays():
    design, centres, full_matrix = make_design(3)
    unpickled_operator = pickle.loads(pickle.dumps(DesignOperator(design, centres)))
    design.dense[1][:] = 0
    assert_allclose(unpickled_operator.materialize_rows(), full_matrix.T)


def test_operator_with_invalid_array_layout_or_indices_raises_error():
    with pytest.raises(TypeError):
        DesignOperator(DesignMatrix(3, [np.arange(6.0)[::2]]))
    with pytest.raises(TypeError):
        DesignOperator(DesignMatrix(3, [np.arange(3)]))
    with pytest.raises(ValueError, match="length"):
        DesignOperator(DesignMatrix(3, [np.zeros(2)]))
    with pytest.raises(ValueError, match="shape"):
        DesignOperator(DesignMatrix(3, [np.zeros(3)])).compute_scores(np.zeros((1, 5)))
    with pytest.raises(ValueError, match="strictly ascending"):
        DesignOperator(DesignMatrix(3, [np.zeros(3)])).compute_gram(None, np.array([0, 3]))
