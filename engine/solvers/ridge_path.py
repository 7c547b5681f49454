"""Ridge regularisation paths: minimisers of ½βᵀGβ − cᵀβ + ½λβᵀβ, by the fastest numerically stable method."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_solve, eigvalsh_tridiagonal, lapack, solve_triangular

from engine.core.arrays import Floats, Mask
from engine.solvers.moments import compute_qr_factor
from engine.solvers.rank import MIN_RECIPROCAL_CONDITION, try_cholesky

_TRIDIAGONAL_BREAK_EVEN = 4  # tridiagonalization costs about as much as this many Cholesky factorisations
_LAPACK_BLOCK_SIZE = 64


def solve_primal_ridge_path(
    gram: Floats, cross_products: Floats, lambdas: Floats, compute_data_factor: Callable[[], Floats]
) -> Floats:
    """Return β = (G + λI)⁻¹c for each of `lambdas`, shape (lambdas, terms).

    G is `gram` and c is `cross_products`. Ill-conditioned systems are solved by QR from
    `compute_data_factor`, which returns [y, Z] with ZᵀZ = G and Zᵀy = c. It is called only then, because it
    needs another pass over the rows.
    """
    betas, is_solved = _solve_shifted_systems(gram, cross_products, lambdas)
    for index in np.flatnonzero(~is_solved):
        ridge_rows = np.sqrt(lambdas[index]) * np.eye(len(cross_products), len(cross_products) + 1)
        augmented_matrix = np.vstack([np.roll(compute_data_factor(), -1, axis=1), ridge_rows])
        factor = compute_qr_factor(augmented_matrix)[: len(cross_products)]
        betas[index] = solve_triangular(factor[:, :-1], factor[:, -1], check_finite=False)
    return betas


def solve_dual_ridge_path(columns: Floats, kernel: Floats, target: Floats, lambdas: Floats) -> Floats:
    """Return β = Zᵀ(ZZᵀ + λI)⁻¹y for each of `lambdas`, for designs with fewer rows than terms.

    `columns` is the transposed design Zᵀ, `target` is y, and `kernel` is ZZᵀ, of shape (rows, rows).
    Ill-conditioned systems are solved by SVD.
    """
    duals, is_solved = _solve_shifted_systems(kernel, target, lambdas)
    betas = duals @ columns.T
    if not is_solved.all():
        left_vectors, singular_values, right_vectors = np.linalg.svd(columns, full_matrices=False)
        betas[~is_solved] = (
            right_vectors
            @ target
            * singular_values
            / (singular_values * singular_values + lambdas[~is_solved, None])
            @ left_vectors.T
        )
    return betas


def _solve_shifted_systems(matrix: Floats, rhs: Floats, lambdas: Floats) -> tuple[Floats, Mask]:
    """Solve (`matrix` + λI)x = `rhs` for each well-conditioned λ. Return the solutions and the λ mask."""
    if len(lambdas) > _TRIDIAGONAL_BREAK_EVEN and len(rhs) > 1:
        solutions, is_solved = _solve_by_tridiagonalization(matrix, rhs, lambdas)
    else:
        solutions, is_solved = np.zeros((len(lambdas), len(rhs))), np.zeros(len(lambdas), np.bool_)
    for index in np.flatnonzero(~is_solved):
        factor = try_cholesky(matrix + lambdas[index] * np.eye(len(rhs)))
        if factor is not None:
            solutions[index], is_solved[index] = cho_solve((factor, False), rhs, check_finite=False), True
    return solutions, is_solved


def _solve_by_tridiagonalization(matrix: Floats, rhs: Floats, lambdas: Floats) -> tuple[Floats, Mask]:
    """Solve (`matrix` + λI)x = `rhs` for `lambdas`. Return the solutions and the mask of well-conditioned λ.

    The solutions for other λ values are 0. `matrix` is reduced to QTQᵀ, with T tridiagonal, so each λ needs
    only a solve with T + λI. This takes a quarter of the time of an eigendecomposition.
    """
    dimension = len(rhs)
    packed_reflectors, diagonal, off_diagonal, tau, _ = lapack.dsytrd(
        matrix.T, lower=True, lwork=_LAPACK_BLOCK_SIZE * dimension
    )
    reflectors = np.asfortranarray(packed_reflectors[1:, :-1])

    def apply_reflectors(vectors: Floats, transpose_flag: str) -> Floats:
        """Multiply each row of `vectors` in place by Q (`transpose_flag` "N") or Qᵀ ("T"); return `vectors`.

        Q is the orthogonal product of the tridiagonalization's Householder reflectors.
        """
        workspace_size = _LAPACK_BLOCK_SIZE * (len(vectors) + 2 * _LAPACK_BLOCK_SIZE)
        vectors[:, 1:] = lapack.dormqr(
            "L", transpose_flag, reflectors, tau, vectors[:, 1:].T, workspace_size
        )[0].T
        return vectors

    min_eigenvalue, max_eigenvalue = (
        eigvalsh_tridiagonal(
            diagonal, off_diagonal, "i", (eigenvalue_index, eigenvalue_index), check_finite=False
        )[0]
        for eigenvalue_index in (0, dimension - 1)
    )
    is_solved, solutions = (
        min_eigenvalue + lambdas > MIN_RECIPROCAL_CONDITION * max_eigenvalue,
        np.zeros((len(lambdas), dimension)),
    )
    rotated_rhs = apply_reflectors(rhs[None].copy(), "T")[0]
    for index in np.flatnonzero(is_solved):
        solutions[index] = lapack.dptsv(diagonal + lambdas[index], off_diagonal, rotated_rhs)[2]
    return apply_reflectors(solutions, "N"), is_solved
