"""Elastic net minimisation of a quadratic whose Hessian R·Rᵀ has a rank below the number of nonzeros.

The ridge term makes the dual problem smooth, and the dual has one unknown per column of the root R, that is,
per row of data. Semismooth Newton steps on it factorise a matrix of that size, whereas the active-set method
of `quadratic` factorises one with the size of the support.
"""

import numpy as np
from scipy.linalg import lapack

from engine.core.arrays import Floats, Integers, Mask
from engine.glm.family import Family
from engine.solvers.cholesky import compute_damped_cholesky

_MIN_SUPPORT_SIZE = 100  # on a smaller support, the compiled active-set method is faster at any rank
_MAX_ITERATIONS = 50
_KKT_TOLERANCE = 1e-12  # relative to the L1 penalty
# The step's relative error is about machine epsilon times the ratio of the Hessian's trace to the ridge term.
_MAX_CONDITION_NUMBER = 1e10
_MAX_BISECTIONS, _STEP_SIZE_TOLERANCE = 30, 0.1


class DualSolveError(Exception):
    """The dual problem is ill-conditioned or did not converge, so the caller must solve the primal."""


def is_dual_faster(point: Floats, rank: int) -> bool:
    """Return whether the dual method is faster for the coefficients `point` and a Hessian of `rank`.

    That is so if `point` has more nonzeros than both `rank` and `_MIN_SUPPORT_SIZE`.
    """
    return int(np.count_nonzero(point)) > max(rank, _MIN_SUPPORT_SIZE)


def compute_hessian_root(
    family: Family, target: Floats, scores: Floats, columns: Floats, output_indices: Integers
) -> Floats:
    """Return R, shape (coefficients, outputs·rows), such that R·Rᵀ is the Hessian of the summed loss.

    The loss is that of `family` for `target` at `scores`. For each coefficient, `columns` has its term's
    values times the square roots of the row weights, and `output_indices` has its class.
    """
    if not family.has_score_per_class:
        return columns * np.sqrt(np.maximum(family.compute_curvature(target, scores), 0))
    # A row's curvature diag(p) − ppᵀ is B·Bᵀ, where B[j, k] = (δⱼₖ − pⱼ)·√pₖ.
    probabilities = family.compute_mean(scores).T
    curvature_roots = (np.eye(len(probabilities))[..., None] - probabilities[:, None]) * np.sqrt(
        probabilities
    )
    root: Floats = (curvature_roots[output_indices] * columns[:, None]).reshape(len(columns), -1)
    return root


class LowRankQuadratic:
    """Computes proximal Newton steps for one Hessian, reusing its dual matrix between calls."""

    def __init__(self, root: Floats, l2_weights: Floats) -> None:
        """Prepare the Hessian `root`·`root`ᵀ, with L2 penalties proportional to `l2_weights`.

        Coefficients with a weight of 0, such as intercepts, must also have no L1 penalty. They are eliminated
        by projecting the other rows of `root` onto the orthogonal complement of theirs.
        """
        self._is_penalised = l2_weights > 0
        self._l2_weights = l2_weights[self._is_penalised]
        unpenalised_root, self._root = root[~self._is_penalised], root[self._is_penalised]
        pseudo_inverse = np.linalg.pinv(unpenalised_root)
        self._unpenalised_inverse = pseudo_inverse.T @ pseudo_inverse
        self._projections = self._root @ pseudo_inverse
        self._root -= self._projections @ unpenalised_root
        self._scaled_trace = float((np.vecdot(self._root, self._root) / self._l2_weights).sum())
        # The kernel is Σ rⱼrⱼᵀ / `l2_weights`[j] over the rows rⱼ of the root that are in the support.
        self._kernel = np.zeros((root.shape[1], root.shape[1]))
        self._is_in_kernel = np.zeros(len(self._root), np.bool_)
        self._factors_by_l2_scale: dict[float, Floats] = {}  # of the current kernel; at most one

    def compute_step(self, point: Floats, gradient: Floats, l1: Floats, l2_scale: float) -> Floats:
        """Return the step from `point` that minimises the quadratic plus the elastic net penalty.

        `gradient` is that of the quadratic at `point`. The penalties of each coefficient are `l1` and
        `l2_scale` times its L2 weight. Raise `DualSolveError` if the step can't be computed accurately.
        """
        if not self._scaled_trace < _MAX_CONDITION_NUMBER * l2_scale:
            raise DualSolveError
        is_penalised, step = self._is_penalised, np.empty_like(point)
        unpenalised_gradient = gradient[~is_penalised]
        step[is_penalised] = penalised_step = self._solve_dual(
            point[is_penalised],
            gradient[is_penalised] - self._projections @ unpenalised_gradient,
            l1[is_penalised],
            l2_scale,
        )
        step[~is_penalised] = (
            -self._unpenalised_inverse @ unpenalised_gradient - penalised_step @ self._projections
        )
        return step

    def _solve_dual(self, point: Floats, gradient: Floats, l1: Floats, l2_scale: float) -> Floats:
        """Return the proximal Newton step of the penalised coefficients `point`, by solving the dual problem.

        R is the Hessian's root. The dual variable u estimates Rᵀ·step, and implies the gradient g =
        `gradient` + R·u and the coefficients soft_threshold(−g, `l1`) divided by their L2 penalties. Each
        iteration solves u = Rᵀ·step with the coefficients' signs fixed. Raise `DualSolveError` if the KKT
        conditions are not satisfied within `_MAX_ITERATIONS`.
        """
        l2, dual = l2_scale * self._l2_weights, np.zeros(self._root.shape[1])
        signs = np.where(point != 0, np.sign(point), _compute_coefficient_signs(gradient, l1))
        for iteration in range(_MAX_ITERATIONS):
            residual = _compute_primal_step(point, gradient, l1, l2, signs) @ self._root - dual
            direction = l2_scale * lapack.dpotrs(self._factorise_kernel(signs != 0, l2_scale), residual)[0]
            gradient_change = self._root @ direction
            new_gradient = gradient + gradient_change
            violations = np.where(signs != 0, l1 + signs * new_gradient, np.abs(new_gradient) - l1)
            if (violations <= _KKT_TOLERANCE * l1).all():
                return _compute_primal_step(point, new_gradient, l1, l2, signs)
            # The first signs come from `point`, not from u, so the first step may increase the objective.
            step_size = (
                _search_step_size(point, gradient, l1, l2, dual, direction, gradient_change)
                if iteration
                else 1.0
            )
            dual, gradient = dual + step_size * direction, gradient + step_size * gradient_change
            signs = _compute_coefficient_signs(gradient, l1)
        raise DualSolveError

    def _factorise_kernel(self, is_in_support: Mask, l2_scale: float) -> Floats:
        """Return the Cholesky factor of K + `l2_scale`·I, after updating the kernel matrix K.

        K = Rᵀ·D⁻¹·R, where R has the Hessian root's rows in the mask `is_in_support`, and the diagonal matrix
        D has their L2 weights.
        """
        for is_changed, add_or_subtract in (
            (is_in_support & ~self._is_in_kernel, np.add),
            (self._is_in_kernel & ~is_in_support, np.subtract),
        ):
            if is_changed.any():
                scaled_rows = self._root[is_changed] / np.sqrt(self._l2_weights[is_changed, None])
                add_or_subtract(self._kernel, scaled_rows.T @ scaled_rows, out=self._kernel)
                self._factors_by_l2_scale = {}
        self._is_in_kernel = is_in_support
        if l2_scale not in self._factors_by_l2_scale:
            self._factors_by_l2_scale = {l2_scale: compute_damped_cholesky(self._kernel, l2_scale)}
        return self._factors_by_l2_scale[l2_scale]


def _compute_coefficient_signs(gradient: Floats, l1: Floats) -> Floats:
    """Return each coefficient's optimal sign: opposite to `gradient`, or 0 where |`gradient`| ≤ `l1`."""
    return -np.sign(gradient) * (np.abs(gradient) > l1)


def _compute_primal_step(point: Floats, gradient: Floats, l1: Floats, l2: Floats, signs: Floats) -> Floats:
    """Return the step from `point` to the coefficients with `signs` whose penalty cancels `gradient`.

    `l1` and `l2` are the penalties of each coefficient. A coefficient with a sign of 0 becomes exactly 0.
    """
    return (-gradient - l1 * signs) / l2 * np.abs(signs) - point


def _search_step_size(
    point: Floats,
    gradient: Floats,
    l1: Floats,
    l2: Floats,
    dual: Floats,
    direction: Floats,
    gradient_change: Floats,
) -> float:
    """Return a step size of at most 1 that nearly minimises the dual objective from `dual` along `direction`.

    It bisects on the sign of the derivative. A full step adds `gradient_change` to `gradient`. `point` has
    the current primal coefficients, and `l1` and `l2` the penalties of each.
    """
    min_step_size, max_step_size, step_size = 0.0, 1.0, 1.0
    for _ in range(_MAX_BISECTIONS):
        trial_gradient = gradient + step_size * gradient_change
        primal_step = _compute_primal_step(
            point, trial_gradient, l1, l2, _compute_coefficient_signs(trial_gradient, l1)
        )
        if direction @ (dual + step_size * direction) > gradient_change @ primal_step:
            max_step_size = step_size
        else:
            min_step_size = step_size
        if max_step_size - min_step_size <= _STEP_SIZE_TOLERANCE * min_step_size:
            break
        step_size = (min_step_size + max_step_size) / 2
    return min_step_size
