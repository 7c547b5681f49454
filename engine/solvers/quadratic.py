"""Minimisation of ½xᵀHx − bᵀx + Σ l1ⱼ|xⱼ| + ½Σ l2ⱼxⱼ², where H is `hessian` and b is `linear_term`.

H may be singular.
Coordinate descent identifies the support (the nonzero terms), but converges slowly on correlated terms.
Each sweep is therefore followed by an exact active-set solve, with an incrementally updated Cholesky factor.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.jit import compile_kernel, compile_no_refcount_kernel
from engine.solvers.design_kernels import Indices

MAX_SWEEPS = 2_000
# Tolerance of the KKT conditions, relative to the magnitude of the terms summed in the gradient.
_TOLERANCE = 1e-13
# Relative increment of the factor's diagonal. Along a singular direction the step is then large but
# finite, and stops where a coefficient reaches 0.
_JITTER = 1e-12
_MIN_TERMS_FOR_LAPACK = 100  # smaller factors are built incrementally


@dataclass(frozen=True)
class QuadraticResult:
    """The minimiser of a penalised quadratic, with its convergence history."""

    point: Floats
    objective_values: Floats  # the objective at the start, then after each sweep
    converged: bool


class ActiveSetFactor(NamedTuple):
    """A mutable Cholesky factor: RᵀR = H + diag(l2) on `active_terms[:size[0]]`, with R = `upper`.

    It stays valid between calls if rows and columns are only appended to H.
    """

    upper: Floats
    active_terms: Indices
    size: Indices
    l2: Floats  # each active term's L2 penalty when it was added

    @classmethod
    def allocate_storage(cls, term_count: int) -> ActiveSetFactor:
        """Allocate an empty factor with capacity for `term_count` terms."""
        return cls(
            np.empty((term_count, term_count)),
            np.empty(term_count, np.intp),
            np.zeros(1, np.intp),
            np.empty(term_count),
        )


def minimise_quadratic(
    hessian: Floats, linear_term: Floats, l1: Floats, l2: Floats, initial_point: Floats | None = None
) -> QuadraticResult:
    """Minimise ½xᵀHx − bᵀx + Σ l1ⱼ|xⱼ| + ½Σ l2ⱼxⱼ², where H is `hessian` and b is `linear_term`.

    The method is coordinate descent with active-set Newton steps, starting at `initial_point` (default: 0).
    """
    points = (
        np.zeros((1, len(linear_term))) if initial_point is None else np.array([initial_point], np.float64)
    )
    objective_values, converged_mask = _minimise_in_place(
        hessian, linear_term[None], l1[None], l2[None], points, None
    )
    return QuadraticResult(points[0], objective_values, bool(converged_mask[0]))


def minimise_along_path(
    hessian: Floats,
    linear_term: Floats,
    l1: Floats,
    l2: Floats,
    strengths: Floats,
    initial_point: Floats | None = None,
    factor: ActiveSetFactor | None = None,
) -> tuple[Floats, Mask]:
    """Run `minimise_quadratic` with `l1` and `l2` multiplied by each of `strengths`, with warm starts.

    Return the minimisers, shape (strengths, terms), and whether each converged. The first starts at
    `initial_point`. Only the leading len(`linear_term`) terms of `hessian` are used. `factor` is a Cholesky
    factor to reuse and update.
    """
    points = np.zeros((len(strengths), len(linear_term)))
    points[0] = 0 if initial_point is None else initial_point
    _, converged_mask = _minimise_in_place(
        hessian, linear_term[None], np.outer(strengths, l1), np.outer(strengths, l2), points, factor
    )
    return points, converged_mask


def minimise_batch(
    hessian: Floats,
    linear_terms: Floats,
    l1s: Floats,
    l2s: Floats,
    initial_points: Floats,
    factor: ActiveSetFactor,
) -> Floats:
    """Return the minimisers of several elastic net quadratics that share `hessian`.

    `linear_terms`, the penalties `l1s` and `l2s`, `initial_points` and the result have shape (problems,
    terms). `linear_terms` may instead have one shared row. `factor` is a Cholesky factor to reuse and update.
    """
    points = np.array(initial_points, np.float64)
    _minimise_in_place(hessian, linear_terms, l1s, l2s, points, factor)
    return points


def _minimise_in_place(
    hessian: Floats,
    linear_terms: Floats,
    l1s: Floats,
    l2s: Floats,
    points: Floats,
    factor: ActiveSetFactor | None,
) -> tuple[Floats, Mask]:
    """Overwrite each row of `points` with the minimiser of its elastic net quadratic.

    The problems share `hessian` and the reusable Cholesky `factor`. `linear_terms` and the penalties `l1s`
    and `l2s` have one row per problem. If `linear_terms` has a single row, each problem is warm-started from
    the previous solution. Return the last problem's objective value per sweep, and whether each problem
    converged. Raise ValueError if the shapes don't match.
    """
    problem_count, term_count = points.shape
    has_matching_shapes = l1s.shape == l2s.shape == points.shape and linear_terms.shape in (
        points.shape,
        (1, term_count),
    )
    if not has_matching_shapes or term_count > min(hessian.shape):
        raise ValueError(
            f"shapes do not match `points` {points.shape}: `hessian` {hessian.shape}, "
            f"`linear_terms` {linear_terms.shape}, `l1s` {l1s.shape}, `l2s` {l2s.shape}"
        )
    hessian, linear_terms, l1s, l2s = (
        np.require(array, np.float64, ["C", "W"]) for array in (hessian, linear_terms, l1s, l2s)
    )
    factor, objective_values = (
        factor or ActiveSetFactor.allocate_storage(term_count),
        np.empty(MAX_SWEEPS + 1),
    )
    workspace, is_in_factor, has_l2 = np.empty((4, term_count)), np.empty(term_count, np.bool_), l2s.any()
    converged_mask = np.empty(problem_count, np.bool_)
    # With an L2 penalty each strength needs a new factor, and LAPACK computes a large one faster.
    batch_size = 1 if term_count > _MIN_TERMS_FOR_LAPACK and has_l2 else problem_count
    for batch_start in range(0, problem_count, batch_size):
        batch, is_linear_shared = slice(batch_start, batch_start + batch_size), len(linear_terms) == 1
        if batch_start and is_linear_shared:
            points[batch_start] = points[batch_start - 1]
        if has_l2 or not factor.size[0]:
            _initialize_factor(factor, hessian, l2s[batch_start], np.flatnonzero(points[batch_start]))
        batch_linear_terms = linear_terms if is_linear_shared else linear_terms[batch]
        sweep_count = _run_coordinate_descent(
            hessian,
            batch_linear_terms,
            l1s[batch],
            l2s[batch],
            factor,
            points[batch],
            converged_mask[batch],
            objective_values,
            workspace,
            is_in_factor,
        )
    return objective_values[: sweep_count + 1], converged_mask


def _initialize_factor(factor: ActiveSetFactor, hessian: Floats, l2: Floats, support: Indices) -> None:
    """Store in `factor` the Cholesky factor of `hessian` + diag(`l2`) on the term indices `support`.

    A support of fewer than `_MIN_TERMS_FOR_LAPACK` terms is skipped, since incremental updates are faster.
    """
    support_size = len(support)
    if support_size < _MIN_TERMS_FOR_LAPACK:
        return
    # If rounding makes the matrix indefinite, the terms are added incrementally instead.
    with suppress(np.linalg.LinAlgError):
        _factorise_support(hessian, l2, support, factor.upper)
        factor.active_terms[:support_size], factor.l2[:support_size], factor.size[0] = (
            support,
            l2[support],
            support_size,
        )


@compile_kernel
def _factorise_support(hessian: Floats, l2: Floats, support: Indices, upper_factor: Floats) -> None:
    """Write the Cholesky factor of `hessian` + diag(`l2`), restricted to `support`, into `upper_factor`.

    It is compiled in order to release the GIL, which NumPy's and SciPy's Cholesky routines hold.
    """
    submatrix = np.empty((len(support), len(support)))
    for i, term in enumerate(support):
        for j in range(i):
            submatrix[i, j] = hessian[term, support[j]]
        submatrix[i, i] = (hessian[term, term] + l2[term]) * (1 + _JITTER)
    lower_factor = np.linalg.cholesky(submatrix)
    for i in range(len(support)):
        for j in range(i, len(support)):
            upper_factor[i, j] = lower_factor[j, i]


@compile_no_refcount_kernel
def _run_coordinate_descent(
    hessian: Floats,
    linear_terms: Floats,
    l1s: Floats,
    l2s: Floats,
    factor: ActiveSetFactor,
    points: Floats,
    is_converged: Mask,
    objective_values: Floats,
    workspace: Floats,
    is_in_factor: Mask,
) -> int:
    """Minimise elastic net quadratics, alternating coordinate sweeps with Newton steps on the support.

    The problems share `hessian`, and have one row each in `l1s`, `l2s` and `points`. Write their minimisers
    to `points` and their convergence flags to `is_converged`. Return the last problem's sweep count, and
    write its objective per sweep to `objective_values`. `workspace` and `is_in_factor` are scratch buffers.
    """
    gradient, tolerances, step, column_norms = workspace[0], workspace[1], workspace[2], workspace[3]
    for j in range(len(column_norms)):
        column_norms[j] = np.sqrt(max(hessian[j, j], 0.0))
    sweep_count = 0
    for index in range(len(points)):
        linear_term, l1, l2, x = (
            linear_terms[min(index, len(linear_terms) - 1)],
            l1s[index],
            l2s[index],
            points[index],
        )
        if index < len(linear_terms):
            _recompute_gradient(hessian, linear_term, x, column_norms, gradient, tolerances)
        else:
            for j in range(len(x)):
                x[j] = points[index - 1, j]
        for active_index in range(factor.size[0]):
            if factor.l2[active_index] != l2[factor.active_terms[active_index]]:
                factor.size[0] = 0
        for sweep_count in range(MAX_SWEEPS + 1):
            objective_values[sweep_count], is_converged[index], support_size = _evaluate_objective_and_kkt(
                linear_term, l1, l2, x, gradient, tolerances
            )
            if is_converged[index] or sweep_count == MAX_SWEEPS:
                break
            # If the factor lacks many terms, run only sweeps until their cost equals that of adding them.
            pending_count = max(support_size - factor.size[0] - _MIN_TERMS_FOR_LAPACK, 0)
            should_take_newton_step = 12 * sweep_count * len(x) >= pending_count * pending_count
            # Solve on the previous strength's factor before the first sweep: fewer terms enter spuriously.
            if sweep_count or not factor.size[0]:
                _sweep_coordinates(hessian, l1, l2, x, gradient, tolerances)
            if should_take_newton_step:
                _update_factor_to_support(hessian, l2, x, factor, is_in_factor, step)
                _solve_on_support(l1, l2, x, gradient, factor, step)
            _recompute_gradient(hessian, linear_term, x, column_norms, gradient, tolerances)
    return sweep_count


@compile_no_refcount_kernel
def _add_scaled_vector(destination: Floats, multiplier: float, source: Floats) -> None:
    """Add `multiplier`·`source` to `destination` in place (BLAS axpy)."""
    for i in range(len(destination)):
        destination[i] += multiplier * source[i]


@compile_no_refcount_kernel
def _recompute_gradient(
    hessian: Floats,
    linear_term: Floats,
    x: Floats,
    column_norms: Floats,
    gradient: Floats,
    tolerances: Floats,
) -> None:
    """Overwrite `gradient` with `hessian`·`x` − `linear_term`, and `tolerances` with the KKT tolerances.

    `column_norms`, the square root of the Hessian's diagonal, scales each coordinate's tolerance.
    """
    scaled_l1_norm = 0.0
    for j in range(len(x)):
        gradient[j] = -linear_term[j]
    for j in range(len(x)):
        if x[j] != 0:
            _add_scaled_vector(gradient, x[j], hessian[j])
            scaled_l1_norm += abs(x[j]) * column_norms[j]
    for j in range(len(x)):
        tolerances[j] = _TOLERANCE * (abs(linear_term[j]) + scaled_l1_norm * column_norms[j])


@compile_no_refcount_kernel
def _compute_kkt_violation(gradient: float, x: float, l1: float) -> float:
    """Return the violation of one coordinate's L1 subgradient condition; it is at most 0 at the optimum."""
    return abs(gradient) - l1 if x == 0 else abs(gradient + (l1 if x > 0 else -l1))


@compile_no_refcount_kernel
def _evaluate_objective_and_kkt(
    linear_term: Floats, l1: Floats, l2: Floats, x: Floats, gradient: Floats, tolerances: Floats
) -> tuple[float, bool, int]:
    """Return the objective at `x`, whether `x` satisfies the KKT conditions, and its number of nonzeros.

    The objective is a quadratic with `linear_term`, plus the penalties `l1` and `l2`. `gradient` is the
    quadratic's gradient at `x`, and `tolerances` has each coordinate's maximum KKT violation.
    """
    objective_value, is_optimal, support_size = 0.0, True, 0
    for j in range(len(x)):
        objective_value += x[j] * (gradient[j] - linear_term[j] + l2[j] * x[j]) / 2 + l1[j] * abs(x[j])
        is_optimal &= _compute_kkt_violation(gradient[j] + l2[j] * x[j], x[j], l1[j]) <= tolerances[j]
        support_size += x[j] != 0
    return objective_value, is_optimal, support_size


@compile_no_refcount_kernel
def _sweep_coordinates(
    hessian: Floats, l1: Floats, l2: Floats, x: Floats, gradient: Floats, tolerances: Floats
) -> None:
    """Apply a soft-thresholding update to each coordinate of `x` that violates its KKT condition on entry.

    `x`, `gradient` and `tolerances` are modified in place.
    """
    for j in range(len(x)):
        if _compute_kkt_violation(gradient[j] + l2[j] * x[j], x[j], l1[j]) <= tolerances[j]:
            tolerances[j] = np.inf
    for j in range(len(x)):
        curvature = hessian[j, j] + l2[j]
        if _compute_kkt_violation(gradient[j] + l2[j] * x[j], x[j], l1[j]) > tolerances[j]:
            unpenalised_numerator = hessian[j, j] * x[j] - gradient[j]
            new_value = (
                np.sign(unpenalised_numerator) * max(abs(unpenalised_numerator) - l1[j], 0.0) / curvature
                if curvature > 0
                else 0.0
            )
            _add_scaled_vector(gradient, new_value - x[j], hessian[j])
            x[j] = new_value


@compile_no_refcount_kernel
def _solve_lower_triangular(factor: ActiveSetFactor, vector: Floats) -> None:
    """Solve Rᵀz = `vector` in place by forward substitution, where R is the Cholesky `factor`."""
    active_count = factor.size[0]
    for i in range(active_count):
        if vector[i] != 0:
            vector[i] /= factor.upper[i, i]
            _add_scaled_vector(vector[i + 1 : active_count], -vector[i], factor.upper[i, i + 1 :])


@compile_no_refcount_kernel
def _update_factor_to_support(
    hessian: Floats, l2: Floats, x: Floats, factor: ActiveSetFactor, is_in_factor: Mask, column: Floats
) -> None:
    """Update `factor` in place to the Cholesky factor of `hessian` + diag(`l2`) on the nonzeros of `x`.

    `is_in_factor` and `column` are scratch buffers.
    """
    for j in range(len(x)):
        is_in_factor[j] = False
    for active_index in range(factor.size[0] - 1, -1, -1):
        is_in_factor[factor.active_terms[active_index]] = True
        if x[factor.active_terms[active_index]] == 0:
            _remove_from_factor(factor, active_index)
    for j in range(len(x)):
        diagonal = hessian[j, j] + l2[j]
        if x[j] != 0 and not is_in_factor[j] and diagonal > 0:
            active_count = factor.size[0]
            for i in range(active_count):
                column[i] = hessian[j, factor.active_terms[i]]
            _solve_lower_triangular(factor, column)
            pivot = diagonal
            for i in range(active_count):
                factor.upper[i, active_count] = column[i]
                pivot -= column[i] * column[i]
            factor.upper[active_count, active_count] = np.sqrt(max(pivot, 0.0) + _JITTER * diagonal)
            factor.active_terms[active_count], factor.l2[active_count], factor.size[0] = (
                j,
                l2[j],
                active_count + 1,
            )


@compile_no_refcount_kernel
def _remove_from_factor(factor: ActiveSetFactor, active_index: int) -> None:
    """Delete the active term at `active_index` from the Cholesky `factor`, in place, by Givens rotations."""
    upper_factor, active_count = factor.upper, factor.size[0] - 1
    for i in range(active_count + 1):
        row = upper_factor[i, max(i - 1, active_index) : active_count + 1]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for i in range(active_index, active_count):
        upper_row, lower_row = upper_factor[i, i:active_count], upper_factor[i + 1, i:active_count]
        norm = np.sqrt(upper_row[0] * upper_row[0] + lower_row[0] * lower_row[0])
        cosine, sine = upper_row[0] / norm, lower_row[0] / norm
        for j in range(len(upper_row)):
            upper_row[j], lower_row[j] = (
                cosine * upper_row[j] + sine * lower_row[j],
                cosine * lower_row[j] - sine * upper_row[j],
            )
        factor.active_terms[i], factor.l2[i] = factor.active_terms[i + 1], factor.l2[i + 1]
    factor.size[0] = active_count


@compile_no_refcount_kernel
def _solve_on_support(
    l1: Floats, l2: Floats, x: Floats, gradient: Floats, factor: ActiveSetFactor, step: Floats
) -> None:
    """Take Newton steps on the active terms of `x` with their signs fixed, in place.

    A step stops where a coefficient reaches 0; that term is removed, and the solve repeats on the others.
    The Cholesky `factor` is updated, the penalties' gradient is added to `gradient`, and `step` is a scratch
    buffer.
    """
    active_terms, remaining_fraction = factor.active_terms, 1.0
    for j in range(len(x)):
        gradient[j] += l2[j] * x[j] + l1[j] * np.sign(x[j])
    while remaining_fraction > 0:
        active_count = factor.size[0]
        for i in range(active_count):
            step[i] = -remaining_fraction * gradient[active_terms[i]]
        _solve_lower_triangular(factor, step)
        step_fraction, blocking_index = 1.0, -1
        for i in range(active_count - 1, -1, -1):
            row, solved_entries, residual = factor.upper[i, i + 1 : active_count], step[i + 1 :], step[i]
            for j in range(len(row)):
                residual -= row[j] * solved_entries[j]
            step[i] = residual / factor.upper[i, i]
            old_value = x[active_terms[i]]
            if (
                l1[active_terms[i]] > 0
                and old_value * step[i] < 0
                and abs(old_value) < step_fraction * abs(step[i])
            ):
                step_fraction, blocking_index = -old_value / step[i], i
        for i in range(active_count):
            old_value = x[active_terms[i]]
            new_value = old_value + step_fraction * step[i]
            x[active_terms[i]] = (
                0.0
                if i == blocking_index or (l1[active_terms[i]] > 0 and new_value * old_value <= 0)
                else new_value
            )
        for i in range(active_count - 1, -1, -1):
            if x[active_terms[i]] == 0:
                _remove_from_factor(factor, i)
        # A fraction of the Newton step reduces the gradient on the support by the same fraction.
        remaining_fraction *= 1 - step_fraction
