"""The loss of a set of terms on one training set, and its derivatives in the terms' active directions.

θ has shape (outputs, parameters): the intercept, then each term's active directions. Terms of the kind
`levels` come last. The parameters before them are the joint ones, which have a full Hessian.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.estimators.additive import passes
from engine.estimators.additive.hessian_sample import (
    HessianRows,
    build_sampling_rates,
    sample_hessian_rows,
)
from engine.estimators.additive.passes import CellLayout, FunctionSet, ScoreTables
from engine.estimators.additive.priors import Term
from engine.estimators.additive.training_set import TrainingSet

MAX_NODE_GRAM_VALUES = 4_000_000
# Above this mean number of directions per shape, summing the Hessian by node is faster than by direction.
_MIN_NODE_GRAM_DIRECTIONS = 8
# Added to the Hessian's diagonal, as a fraction of it, to exceed the rounding error of single precision.
_GRAM_JITTER = 2e-5
_MIN_INTERCEPT_CURVATURE = 1e-9  # as a fraction of the mean over the outputs: a class may have no rows
# With at most this many levels, each has enough rows that shrinkage leaves little effect in its residuals.
_MAX_UNCENTRED_LEVELS = 20
_MIN_RESIDUAL_CURVATURE = 1e-6  # as a fraction of a level's curvature; less is a single row's rounding error


@dataclass(frozen=True)
class Point:
    """The weighted loss and its derivatives at `theta`."""

    theta: Floats
    loss: float
    gradient: Floats
    curvature: float  # Σ w·h, averaged over the outputs
    dispersion: float  # the gradient's variance over the curvature, without a correction for the fit


@dataclass(frozen=True)
class Hessian:
    """Each output's Hessian of the loss. Blocks between outputs, and those of `levels` terms, are omitted."""

    joint: Floats  # (outputs, joint parameters, joint parameters)
    diagonal: Floats  # (outputs, parameters of `levels` terms)


class Objective:
    """Evaluates the loss of `terms` on `training_set`, with one pass over the shards for each call."""

    def __init__(self, training_set: TrainingSet, terms: Sequence[Term]) -> None:
        """Assign each of `terms` a slice of the parameter vector, for a fit to `training_set`.

        High-cardinality categories (kind `levels`) are last, outside the dense block of the Hessian.
        """
        self.training_set = training_set
        self.terms = sorted(terms, key=lambda term: term.kind == "levels")
        self.joint_terms = [term for term in self.terms if term.kind != "levels"]
        self.layout = self._build_cell_layout(self.terms)
        slice_bounds = np.cumsum([1, *(len(term.active) for term in self.terms)]).tolist()
        self.slices = [slice(start_index, stop_index) for start_index, stop_index in pairwise(slice_bounds)]
        self.joint_count: int = slice_bounds[len(self.joint_terms)]

    def pack_theta(self, intercepts: Floats) -> Floats:
        """Concatenate `intercepts` and the terms' coefficients into θ, shape (outputs, parameters)."""
        return np.hstack([intercepts[:, None], *(term.coefficients for term in self.terms)])

    def unpack_terms(self, theta: Floats, variances: Floats) -> list[Term]:
        """Return the terms with the coefficients in `theta`, and `variances` of shape (terms, components)."""
        return [
            replace(term, coefficients=theta[:, coefficient_slice], variances=term_variances)
            for term, coefficient_slice, term_variances in zip(
                self.terms, self.slices, variances, strict=True
            )
        ]

    def build_tables(self, theta: Floats) -> ScoreTables:
        """Expand the coefficients `theta`, shape (outputs, parameters), into each term's lookup table."""
        values = np.zeros((len(theta), self.layout.size))
        for term, coefficient_slice, cells in zip(self.terms, self.slices, self.layout.slices, strict=True):
            values[:, cells] = term.expand_coefficients(theta[:, coefficient_slice])
        return ScoreTables(self.training_set.family, self.layout, theta[:, 0], values)

    def evaluate_point(self, theta: Floats) -> Point:
        """Return the training loss, its gradient, curvature and dispersion at the coefficients `theta`."""
        loss, intercept_gradient, cell_gradients, curvature, variance = self.training_set.sum_rows(
            partial(passes.sum_gradients, self.build_tables(theta)), self.layout.axis_indices
        )
        term_gradients = (
            term.project_cells(cell_gradients[:, cells])
            for term, cells in zip(self.terms, self.layout.slices, strict=True)
        )
        gradient = np.hstack([intercept_gradient[:, None], *term_gradients])
        return Point(theta, loss, gradient, curvature / len(theta), variance / curvature)

    def attach_noise_ratios(self, point: Point, terms: Sequence[Term]) -> list[Term]:
        """Return `terms` with `noise_ratios` estimated from the residuals at `point`, for heteroscedasticity.

        A ratio is the residual variance on a basis function's rows over that on all rows. For a
        classification or an exact fit, the terms are unchanged.
        """
        if self.training_set.family.is_classification or not point.dispersion > 0:
            return list(terms)
        centred_indices = [
            index
            for index, term in enumerate(terms)
            if term.kind in ("category", "levels") and term.cell_count > _MAX_UNCENTRED_LEVELS
        ]
        layout = self._build_cell_layout(terms)
        centring_layout = self._build_cell_layout([terms[index] for index in centred_indices])
        sums, centring_sums = self.training_set.sum_rows(
            partial(
                passes.sum_cell_gradient_moments, self.build_tables(point.theta), layout, centring_layout
            ),
            self.layout.axis_indices | layout.axis_indices,
        )
        for index, centring_cells in zip(centred_indices, centring_layout.slices, strict=True):
            cells = layout.slices[index]
            sums[:, cells] = _centre_level_sums(sums[:, cells], centring_sums[:, centring_cells])
        return [
            term.attach_noise_ratios(sums[:, cells], point.dispersion)
            for term, cells in zip(terms, layout.slices, strict=True)
        ]

    def compute_hessian(self, point: Point) -> Hessian:
        """Return the Hessian of the loss at `point`. For a large table, it is estimated from sampled rows."""
        if not self.terms:
            return Hessian(np.full((len(point.theta), 1, 1), point.curvature), point.theta[:, :0])
        terms, (hessian_rows, diagonal) = self.joint_terms, self._sample_hessian_rows(point)
        layout = self._build_cell_layout(terms)
        if (
            all(term.kind != "pair" for term in terms)
            and 0 < _MIN_NODE_GRAM_DIRECTIONS * len(terms) < self.joint_count
            and len(point.theta) * layout.size**2 <= MAX_NODE_GRAM_VALUES
        ):
            joint_hessian = self._project_node_grams(layout, hessian_rows.compute_node_grams(layout))
        else:
            joint_hessian = hessian_rows.compute_direction_grams(*self._direction_factors)
        indices = np.arange(self.joint_count)
        joint_hessian[:, indices, indices] *= 1 + _GRAM_JITTER
        joint_hessian[:, 0, 0] += _MIN_INTERCEPT_CURVATURE * point.curvature
        return Hessian(joint_hessian, diagonal[:, : point.theta.shape[1] - self.joint_count])

    def _sample_hessian_rows(self, point: Point) -> tuple[HessianRows, Floats]:
        """Return the rows from which the dense Hessian block is computed, with curvatures at `point`.

        Also return the exact Hessian diagonal of the high-cardinality (`levels`) terms: shape (outputs,
        cells).
        """
        training_set, tables, sampling_rates = self.training_set, self.build_tables(point.theta), None
        if training_set.is_hessian_sampled:
            main_effects = [term for term in self.joint_terms if term.kind != "pair"] or self.terms
            masses = [training_set.masses[term.axes[0]] for term in main_effects]
            sampling_rates = build_sampling_rates(
                tables,
                self._build_cell_layout(main_effects),
                masses,
                training_set.hessian_row_count / point.curvature,
            )
        levels_layout = self._build_cell_layout(self.terms[len(self.joint_terms) :])
        samples, diagonal = [], np.zeros((len(point.theta), levels_layout.size))
        for sample, shard_diagonal in training_set.map_rows(
            partial(sample_hessian_rows, tables, levels_layout, sampling_rates), self.layout.axis_indices
        ):
            samples.append(sample)
            diagonal += shard_diagonal
        return HessianRows.from_shards(samples), diagonal

    def _build_cell_layout(self, terms: Sequence[Term]) -> CellLayout:
        """Return the index range of each of `terms` in one flat table of their values."""
        return CellLayout.from_axes([term.axes for term in terms], self.training_set.node_counts)

    def _project_node_grams(self, layout: CellLayout, node_grams: Floats) -> Floats:
        """Change the basis of the Hessians `node_grams` from the node values in `layout` to the coefficients.

        The result is symmetric, with shape (outputs, `joint_count`, `joint_count`).
        """
        # The first term's nodes sum to 1 in every row, so their sum is the intercept's column.
        blocks = [term.functions[0][:, term.active] for term in self.joint_terms]
        blocks[0] = np.column_stack([np.ones(len(blocks[0])), blocks[0]])
        coefficient_slices = [slice(0, self.slices[0].stop), *self.slices[1 : len(blocks)]]
        left_products = np.concatenate(
            [block.T @ node_grams[:, cells] for block, cells in zip(blocks, layout.slices, strict=True)],
            axis=1,
        )
        grams = np.empty((len(node_grams), self.joint_count, self.joint_count))
        for block, cells, term_columns in zip(blocks, layout.slices, coefficient_slices, strict=True):
            grams[:, :, term_columns] = left_products[:, :, cells] @ block
        return np.triu(grams) + np.triu(grams, 1).swapaxes(1, 2)

    @cached_property
    def _direction_factors(self) -> tuple[FunctionSet, Integers]:
        """The basis functions of the dense Hessian block, each factored into two one-variable functions.

        The tuple has the set of one-variable functions, and each coefficient's two indices into that set,
        with shape (`joint_count`, 2).
        """
        smallest_axis = int(np.argmin(self.training_set.node_counts))
        blocks = [(smallest_axis, np.ones((self.training_set.node_counts[smallest_axis], 1)))]
        pair_functions_by_axis: dict[int, Floats] = {}
        pair_indices = {}
        for index, term in enumerate(self.joint_terms):
            if term.kind == "pair":
                pair_indices[index] = np.divmod(term.active, term.functions[1].shape[1])
                for axis, functions, used_indices in zip(
                    term.axes, term.functions, pair_indices[index], strict=True
                ):
                    if (
                        axis not in pair_functions_by_axis
                        or pair_functions_by_axis[axis].shape[1] <= used_indices.max()
                    ):
                        pair_functions_by_axis[axis] = functions[:, : used_indices.max() + 1]
        blocks += pair_functions_by_axis.items()
        *pair_starts, next_index = np.cumsum([functions.shape[1] for _, functions in blocks]).tolist()
        start_by_axis = dict(zip(pair_functions_by_axis, pair_starts, strict=True))
        factors = np.zeros((self.joint_count, 2), np.intp)
        for index, (term, coefficient_slice) in enumerate(zip(self.joint_terms, self.slices, strict=False)):
            if term.kind == "pair":
                for dimension, axis in enumerate(term.axes):
                    factors[coefficient_slice, dimension] = (
                        start_by_axis[axis] + pair_indices[index][dimension]
                    )
            else:
                blocks.append((term.axes[0], term.functions[0][:, term.active]))
                factors[coefficient_slice, 0] = np.arange(
                    next_index, next_index := next_index + len(term.active)
                )
        return FunctionSet.from_blocks(blocks), factors


def _centre_level_sums(cell_sums: Floats, centring_sums: Floats) -> Floats:
    """Return each category level's sum of squared centred gradients, and its residual curvature.

    A row's gradient is centred by applying its level's unpenalised Newton step. `cell_sums` and
    `centring_sums` are the two results of `passes.sum_cell_gradient_moments`. The result has the shape
    (2, levels), and is 0 for a level with under two rows. Uncentred residuals include the effect that
    shrinkage removed, so a large effect would count as noise and be shrunk further.
    """
    (squared_gradients, curvatures), (gradients, products, squared_curvatures) = cell_sums, centring_sums
    steps, mean_curvatures = np.divide(
        [gradients, squared_curvatures], curvatures, out=np.zeros_like(cell_sums), where=curvatures > 0
    )
    variances = squared_gradients - 2 * steps * products + steps**2 * squared_curvatures
    residual_curvatures = curvatures - mean_curvatures
    has_residuals = residual_curvatures > _MIN_RESIDUAL_CURVATURE * curvatures
    return np.where(has_residuals, [variances, residual_curvatures], 0.0)
