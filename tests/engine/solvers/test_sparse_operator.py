"""`DesignOperator` on a design with sparse blocks, against the dense matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from engine.data.design_matrix import CodedTerms, DesignMatrix, SparseTerms
from engine.solvers.design_operator import DesignOperator

ROW_COUNT = 70


def generate_design():
    """Return a `DesignMatrix` of dense, categorical and sparse terms, and its dense array with intercept."""
    rng = np.random.default_rng(0)
    dense_terms, codes = rng.normal(size=(2, ROW_COUNT)), rng.integers(-1, 3, ROW_COUNT).astype(np.int32)
    matrices = [
        sparse.random_array((ROW_COUNT, term_count), density=0.3, format="csr", rng=rng)
        for term_count in (25, 4)
    ]
    blocks = [
        SparseTerms(
            matrix.indptr.astype(np.intp), matrix.indices.astype(np.uint16), matrix.data, matrix.shape[1]
        )
        for matrix in matrices
    ]
    column_blocks = [
        np.ones(ROW_COUNT),
        dense_terms.T,
        codes[:, None] == np.arange(3),
        sparse.hstack(matrices).toarray(),
    ]
    return DesignMatrix(ROW_COUNT, list(dense_terms), [CodedTerms(codes, 3)], blocks), np.column_stack(
        column_blocks
    )


@pytest.mark.parametrize(
    "row_selection", [slice(None), slice(9, 40), np.arange(1, ROW_COUNT, 3), np.arange(0)]
)
@pytest.mark.parametrize("vector_count", [1, 6, 9, 19])
def test_operator_products_with_sparse_blocks_match_dense_matrix(row_selection, vector_count):
    (design, matrix), rng = generate_design(), np.random.default_rng(1)
    operator, matrix = DesignOperator(design), matrix[row_selection]
    coefficients = rng.normal(size=(vector_count, matrix.shape[1]))
    residuals, weights = rng.normal(size=(vector_count, len(matrix))), rng.random(len(matrix))
    assert_allclose(operator.compute_scores(coefficients, row_selection), coefficients @ matrix.T)
    assert_allclose(operator.multiply_by_transpose(residuals, row_selection), residuals @ matrix)
    assert_allclose(
        operator.compute_weighted_sums(weights, row_selection), [weights @ matrix, weights @ matrix**2]
    )
    assert_allclose(operator.compute_gram(weights, row_selection), matrix.T * weights @ matrix)
    assert_allclose(DesignOperator(design.take_rows(row_selection)).materialize_rows(), matrix.T)
    for term_indices in (np.array([1, 3, 6, 20, 30, 31, 32, 33]), np.array([0, 2])):
        selected_matrix = operator.select_terms(term_indices).materialize_rows(row_selection)
        assert_allclose(selected_matrix[1:], matrix.T[1 + term_indices])


@pytest.mark.parametrize("vector_count", [1, 6, 12, 19])
def test_operator_in_single_precision_at_any_magnitude_matches_dense_matrix(vector_count):
    (design, matrix), rng = generate_design(), np.random.default_rng(1)
    operator, scales = DesignOperator(design), np.geomspace(1e-200, 1e200, vector_count)[:, None]
    coefficients = rng.normal(size=(vector_count, matrix.shape[1]))
    residuals = rng.normal(size=(vector_count, ROW_COUNT))
    scores = operator.compute_scores(coefficients * scales, is_exact=False)
    assert_allclose(scores / scales, coefficients @ matrix.T, atol=1e-5)
    products = operator.multiply_by_transpose(residuals * scales, is_exact=False)
    assert_allclose(products / scales, residuals @ matrix, atol=1e-5)
