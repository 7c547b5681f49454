"""Each term's Gaussian prior, in a basis in which its covariance is diagonal.

A term is Σₖ θₖ·φₖ, where each direction φₖ has mean 0 and variance 1 over the training rows. θₖ has the
prior variance Σ_c `variances[c]`·`spectra[c, k]`, summed over the components c.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.estimators.additive.document import Axis
from engine.features.variables import CategoricalVariable, NumericVariable

# BASE is the axis's kernel: Brownian motion for a number, and independent levels for a category. SMOOTH and
# JAGGED have its eigenvalues squared and square-rooted.
BASE, SMOOTH, JAGGED, LINEAR, MISSING = range(5)
COMPONENT_COUNT = 5

# `levels` is a category with too many levels for the joint system. It has one coefficient per node.
TermKind = Literal["number", "category", "levels", "pair"]

_CYCLE_LENGTHS = {"hour": 24, "weekday": 7, "month": 12}
_MIN_RELATIVE_EIGENVALUE = 1e-9
_PAIR_LINEAR_WEIGHT = 0.5
_MIN_SEASONAL_YEARS = 23 / 12  # monthly dates then have every month twice
_MAX_CYCLES_PER_KNOT = 0.35  # sparser knots can't represent the cycle


@dataclass(frozen=True)
class Basis:
    """Directions on one axis, with their prior variances in descending order."""

    functions: Floats  # (nodes, directions)
    eigenvalues: Floats


@dataclass(frozen=True)
class Term:
    """A term's prior and its current coefficients."""

    kind: TermKind
    axes: tuple[int, ...]
    node_counts: tuple[int, ...]
    functions: tuple[Floats, ...]  # for each axis, (nodes, directions); empty for the kind `levels`
    spectra: Floats  # (COMPONENT_COUNT, directions); a pair's directions are products, in row-major order
    variances: Floats  # (COMPONENT_COUNT,)
    active: Integers  # the ascending directions that are fitted; the others are 0
    coefficients: Floats  # (outputs, active)
    # By direction: the noise variance on its rows over that on all rows, at least 1. None means 1.
    noise_ratios: Floats | None = None

    @property
    def cell_count(self) -> int:
        """The number of cells in the term's table: the product of its axes' node counts."""
        return self.node_counts[0] * (self.node_counts[1] if self.kind == "pair" else 1)

    @cached_property
    def prior_variances(self) -> Floats:
        """The prior variance of each basis function's coefficient, summed over the prior's components."""
        return self.variances @ self.spectra

    @property
    def active_noise_ratios(self) -> Floats:
        """The relative residual variance of each fitted basis function; ones if `noise_ratios` is None."""
        return np.ones(len(self.active)) if self.noise_ratios is None else self.noise_ratios[self.active]

    def attach_noise_ratios(self, cell_sums: Floats, dispersion: float) -> Term:
        """Return a copy whose `noise_ratios` are each basis function's residual variance over `dispersion`.

        `cell_sums`, shape (2, cells), has each cell's sums of squared gradients and of curvatures. A ratio is
        at least 1.
        """
        squared_term = replace(
            self,
            functions=tuple(axis_functions**2 for axis_functions in self.functions),
            active=np.arange(self.spectra.shape[1]),
        )
        variances, curvatures = squared_term.project_cells(cell_sums)
        ratios = np.divide(
            variances, dispersion * curvatures, out=np.ones_like(variances), where=curvatures > 0
        )
        return replace(self, noise_ratios=np.maximum(ratios, 1))

    def expand_coefficients(self, coefficients: Floats) -> Floats:
        """Convert `coefficients`, shape (n, fitted basis functions), to table values of shape (n, cells)."""
        if self.kind == "levels":
            return coefficients
        all_coefficients = np.zeros((len(coefficients), self.spectra.shape[1]))
        all_coefficients[:, self.active] = coefficients
        if self.kind != "pair":
            return all_coefficients @ self.functions[0].T
        first_functions, second_functions = self.functions
        grid = all_coefficients.reshape(
            len(all_coefficients), first_functions.shape[1], second_functions.shape[1]
        )
        return (first_functions @ grid @ second_functions.T).reshape(len(all_coefficients), self.cell_count)

    def project_cells(self, cell_sums: Floats) -> Floats:
        """Return the inner products of `cell_sums`, shape (n, cells), with each fitted basis function.

        This is the transpose of `expand_coefficients`.
        """
        if self.kind == "levels":
            return cell_sums
        if self.kind != "pair":
            return (cell_sums @ self.functions[0])[:, self.active]
        first_functions, second_functions = self.functions
        grid = first_functions.T @ cell_sums.reshape(len(cell_sums), *self.node_counts) @ second_functions
        return grid.reshape(len(cell_sums), -1)[:, self.active]

    def replace_active_directions(self, active_indices: Integers) -> Term:
        """Return a copy that fits the basis functions at `active_indices`. New coefficients are 0."""
        all_coefficients = np.zeros((len(self.coefficients), self.spectra.shape[1]))
        all_coefficients[:, self.active] = self.coefficients
        return replace(self, active=active_indices, coefficients=all_coefficients[:, active_indices])


def build_main_effect_term(
    axis_index: int,
    axis: Axis,
    variable: NumericVariable | CategoricalVariable,
    masses: Floats,
    variance: float,
    output_count: int,
) -> Term:
    """Return the unfitted term of `variable` on `axis`, which is at `axis_index`, for `output_count` scores.

    Its basis is the eigenfunctions of the prior covariance under `masses`, each node's fraction of the
    training weight. `variance` scales the initial prior variance of each component.
    """
    kernel = _build_covariance_kernel(axis, variable)
    if variable.part == "trend":
        kernel = _remove_seasonality(kernel, np.array(axis.knots), masses[:-1])
    basis = _decompose_kernel(kernel, masses)
    columns, eigenvalues = [basis.functions], basis.eigenvalues
    direction_count, extra_components = len(eigenvalues), []
    if axis.knots:
        linear_function = _standardize_function(np.array(axis.knots), masses)
        for component, function in (
            (LINEAR, linear_function * (direction_count > 1)),
            (MISSING, _build_missing_indicator(masses)),
        ):
            if function.any():
                columns.append(function[:, None])
                extra_components.append(component)
    spectra = np.zeros((COMPONENT_COUNT, direction_count + len(extra_components)))
    spectra[extra_components, np.arange(direction_count, spectra.shape[1])] = 1
    is_ordered = bool(axis.knots or variable.part)
    powers = {BASE: 1.0, SMOOTH: 2.0, JAGGED: 0.5} if is_ordered and direction_count > 1 else {BASE: 1.0}
    for component, power in powers.items():
        spectra[component, :direction_count] = _normalise_spectrum(eigenvalues**power)
    variances = variance * np.array([0.1, 1, 0.02, 1, 0.1] if is_ordered else [1.0] * COMPONENT_COUNT)
    return Term(
        "number" if is_ordered else "category",
        (axis_index,),
        (len(masses),),
        (np.hstack(columns),),
        spectra,
        variances,
        np.zeros(0, np.intp),
        np.zeros((output_count, 0)),
    )


def build_levels_term(axis_index: int, node_count: int, variance: float, output_count: int) -> Term:
    """Return the term of a high-cardinality category on `axis_index`, with one coefficient per node.

    The coefficients, shape (`output_count`, `node_count`), start at 0. They are independent, with the prior
    `variance`.
    """
    spectra = np.zeros((COMPONENT_COUNT, node_count))
    spectra[BASE] = 1
    variances, coefficients = np.full(COMPONENT_COUNT, variance), np.zeros((output_count, node_count))
    return Term(
        "levels", (axis_index,), (node_count,), (), spectra, variances, np.arange(node_count), coefficients
    )


def build_pair_axis_basis(
    axis: Axis, variable: NumericVariable | CategoricalVariable, masses: Floats
) -> Basis:
    """Return the basis functions of `variable` on `axis`, for use in a pairwise interaction.

    `masses` has each node's fraction of the training weight. The eigenvalues sum to 1.
    """
    kernel = _build_covariance_kernel(axis, variable)
    if not axis.knots:
        return _decompose_kernel(kernel, masses)
    linear_function = _standardize_function(np.array(axis.knots), masses)[:-1]
    brownian_variance = -masses[:-1] @ kernel @ masses[:-1]
    basis = _decompose_kernel(
        kernel + _PAIR_LINEAR_WEIGHT * brownian_variance * np.outer(linear_function, linear_function), masses
    )
    if not (missing_indicator := _build_missing_indicator(masses)).any():
        return basis
    eigenvalues = _normalise_spectrum(np.append(basis.eigenvalues, 2 * masses[-1] * (1 - masses[-1])))
    order = np.argsort(-eigenvalues, kind="stable")
    return Basis(np.column_stack([basis.functions, missing_indicator])[:, order], eigenvalues[order])


def build_pair_term(
    axes: tuple[int, int], first_basis: Basis, second_basis: Basis, variance: float, output_count: int
) -> Term:
    """Return the unfitted interaction term on `axes`, for `output_count` scores.

    Its basis is the tensor product of `first_basis` and `second_basis`. `variance` scales the initial prior
    variances.
    """
    eigenvalues = np.outer(first_basis.eigenvalues, second_basis.eigenvalues).ravel()
    spectra = np.zeros((COMPONENT_COUNT, len(eigenvalues)))
    spectra[BASE], spectra[SMOOTH] = eigenvalues, _normalise_spectrum(eigenvalues**2)
    return Term(
        "pair",
        axes,
        (len(first_basis.functions), len(second_basis.functions)),
        (first_basis.functions, second_basis.functions),
        spectra,
        variance * np.array([1, 0.3, 1, 1, 1]),
        np.zeros(0, np.intp),
        np.zeros((output_count, 0)),
    )


def _build_covariance_kernel(axis: Axis, variable: NumericVariable | CategoricalVariable) -> Floats:
    """Return the prior covariance of the nodes of `axis`, up to terms that centring removes.

    A numeric `variable` is Brownian motion in the knot index, without its missing-value node. A cyclic date
    part is a Brownian bridge, and the levels of any other category are independent.
    """
    if isinstance(variable, NumericVariable):
        # A trend's outer knots have no mass. There, this kernel's directions are constant.
        ranks = np.arange(len(axis.knots), dtype=np.float64)
        return -np.abs(ranks[:, None] - ranks)
    if variable.part and all(level.isdigit() for level in variable.levels):
        phases = np.array(variable.levels, np.float64) / _CYCLE_LENGTHS[variable.part]
        distances = np.abs(phases[:, None] - phases)
        bridge_covariance: Floats = distances * (distances - 1)
        return bridge_covariance
    return np.eye(axis.node_count)


def _remove_seasonality(kernel: Floats, years: Floats, masses: Floats) -> Floats:
    """Return a trend's covariance `kernel`, conditioned on the trend having no yearly cycle.

    Otherwise the trend could absorb the seasonality, and forecasts would omit it. `years` has the knots, and
    `masses` their fractions of the training weight. Under about two years of data, `kernel` is unchanged.
    """
    observed_years = years[masses > 0]
    if len(observed_years) < 2 or np.ptp(observed_years) < _MIN_SEASONAL_YEARS:
        return kernel
    knot_spacing = np.median(np.diff(observed_years))
    frequencies = [frequency for frequency in (1, 2) if frequency * knot_spacing < _MAX_CYCLES_PER_KNOT]
    angles = 2 * np.pi * np.outer(years, frequencies)
    harmonics = np.hstack([np.sin(angles), np.cos(angles)])
    contrasts = masses[:, None] * (harmonics - masses @ harmonics / masses.sum())
    covariances = kernel @ contrasts
    conditioned_kernel: Floats = (
        kernel - covariances @ np.linalg.pinv(contrasts.T @ covariances, 1e-9) @ covariances.T
    )
    return conditioned_kernel


def _decompose_kernel(kernel: Floats, masses: Floats) -> Basis:
    """Return the eigenfunctions and normalised eigenvalues of the centred covariance matrix `kernel`.

    The inner product is weighted by `masses`, each node's fraction of the training weight. The functions are
    0 at nodes beyond the size of `kernel`, and at nodes with no weight and no covariance with any other.
    """
    node_count = len(kernel)
    functions, present_mass = np.zeros((len(masses), node_count)), masses[:node_count].sum()
    if np.count_nonzero(masses[:node_count]) < 2:
        return Basis(functions[:, :0], np.zeros(0))
    is_isolated = (
        (masses[:node_count] == 0) & (np.count_nonzero(kernel, axis=1) == 1) & (kernel.diagonal() > 0)
    )
    means = kernel @ masses[:node_count] / present_mass
    sqrt_masses = np.sqrt(masses[:node_count])
    weighted_kernel = (
        kernel - means - means[:, None] + means @ masses[:node_count] / present_mass
    ) * sqrt_masses
    eigenvalues, eigenvectors = np.linalg.eigh(sqrt_masses[:, None] * weighted_kernel)
    retained_indices = np.flatnonzero(eigenvalues > _MIN_RELATIVE_EIGENVALUE * max(eigenvalues[-1], 1e-6))[
        ::-1
    ]
    functions = functions[:, : len(retained_indices)]
    functions[:node_count] = (
        weighted_kernel
        @ eigenvectors[:, retained_indices]
        / eigenvalues[retained_indices]
        * ~is_isolated[:, None]
    )
    return Basis(functions, _normalise_spectrum(eigenvalues[retained_indices]))


def _standardize_function(knot_values: Floats, masses: Floats) -> Floats:
    """Return `knot_values` scaled to mean 0 and variance 1 under the node weights `masses`.

    A 0 is appended for the missing-value node. The result is all zeros if the weighted variance is 0.
    """
    if np.count_nonzero(masses[:-1]) < 2:
        return np.zeros(len(masses))
    centred_values = (knot_values - knot_values[0]) / (knot_values[-1] - knot_values[0])
    centred_values = np.append(centred_values - np.average(centred_values, weights=masses[:-1]), 0)
    variance = masses @ centred_values**2
    return centred_values / np.sqrt(variance) if variance > 1e-20 else np.zeros(len(masses))


def _build_missing_indicator(masses: Floats) -> Floats:
    """Return the indicator of the last (missing-value) node, standardised under the node weights `masses`.

    The result is all zeros if no value, or every value, is missing.
    """
    missing_mass, present_mass = masses[-1], masses[:-1].sum()
    if min(missing_mass, present_mass) < 1e-12:
        return np.zeros(len(masses))
    indicator: Floats = np.append(np.full(len(masses) - 1, -missing_mass), present_mass) / np.sqrt(
        missing_mass * present_mass
    )
    return indicator


def _normalise_spectrum(eigenvalues: Floats) -> Floats:
    """Return the positive `eigenvalues` divided by their sum."""
    return eigenvalues / eigenvalues.sum() if len(eigenvalues) else eigenvalues
