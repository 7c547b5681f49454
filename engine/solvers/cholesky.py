"""Cholesky factors of penalised Hessians, which rounding error may make indefinite."""

import numpy as np
from scipy.linalg import get_lapack_funcs

from engine.core.arrays import Floats

# The fractions of the diagonal that are added to it, in turn, until the factorisation succeeds.
_DAMPING_FRACTIONS = {
    np.dtype(np.float64): (1e-15, 1e-13, 1e-11, 1e-7, 1e-3, 10),
    np.dtype(np.float32): (0, 1e-4, 1e-2, 10),
}


def compute_damped_cholesky(matrix: Floats, ridge: Floats | float = 0.0) -> Floats:
    """Return the upper Cholesky factor of `matrix` + diag(`ridge`), with the minimum damping needed.

    The factor has the dtype of `matrix`: float64 or float32. Damping adds a fraction of the diagonal to
    itself. If every damping fails, return the factor of the diagonal.
    """
    diagonal = matrix.diagonal() + ridge
    diagonal = np.where(diagonal > 0, diagonal, 1.0)
    for damping in _DAMPING_FRACTIONS[matrix.dtype]:
        damped_matrix = matrix.T.copy(order="F")
        np.fill_diagonal(damped_matrix, diagonal * (1 + damping))
        factor: Floats
        factor, lapack_status = get_lapack_funcs("potrf", dtype=matrix.dtype)(damped_matrix, overwrite_a=True)
        if not lapack_status:
            return factor
    return np.diag(np.sqrt(diagonal).astype(matrix.dtype))


def compute_covariance_root(matrix: Floats, ridge: Floats | float = 0.0) -> Floats:
    """Return the upper triangular R for which R·Rᵀ is the inverse of `matrix` + diag(`ridge`)."""
    factor = compute_damped_cholesky(matrix, ridge)
    root: Floats = get_lapack_funcs("trtri", dtype=factor.dtype)(factor, overwrite_c=True)[0]
    return root
