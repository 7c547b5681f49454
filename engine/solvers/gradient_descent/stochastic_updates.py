"""Updates for `sgd` and `minibatch`: one step per batch, with the rows reshuffled every epoch."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engine.core.arrays import Floats
from engine.core.parallel import map_in_threads
from engine.solvers.design_kernels import Indices
from engine.solvers.design_operator import DesignOperator
from engine.solvers.gradient_descent import sgd_kernels
from engine.solvers.gradient_descent.batch_updates import EpochIterator
from engine.solvers.gradient_descent.objective import DescentObjective
from engine.solvers.gradient_descent.sgd_kernels import (
    FIRST_COLUMN,
    MAX_RATE,
    OFFSET,
    TARGET,
    WEIGHT,
    CumulativeL1Penalty,
    EpochInputs,
)
from engine.solvers.row_gradient import compile_gradient

_RATE_GROWTH, _RATE_DECAY = 1.1, 0.6  # adaptive rate multipliers, after the cost decreases or does not
_ROLLBACK_COST_RATIO = 1.5  # an epoch that multiplies the cost by more than this is rolled back


class _EpochParameters(NamedTuple):
    """The learning rates, L1 state and momentum of one epoch."""

    rate: float
    last_batch_rate: float
    cumulative_l1: CumulativeL1Penalty
    momentum: float = 0.0  # the initial point is extrapolated by this fraction of the previous epoch's update


class StochasticUpdater:
    """Runs stochastic epochs on a row-major copy of the training set, which allows fast random access."""

    def __init__(self, objective: DescentObjective, batch_size: int) -> None:
        """Copy the rows of `objective` to records, and allocate buffers for `batch_size` rows."""
        self._objective, family, coordinates = objective, objective.problem.family, objective.coordinates
        records, dense_count, self._squared_norms = _build_row_records(objective)
        gradient_address = (
            sgd_kernels.SOFTMAX_ADDRESS
            if family.has_score_per_class
            else compile_gradient(family.row_gradient_function)
        )
        rows_per_batch = min(batch_size, len(records))
        self._inputs = EpochInputs(
            records,
            dense_count,
            gradient_address,
            float(family.parameter),
            rows_per_batch,
            coordinates.l1,
            coordinates.l2,
        )
        self._row_gradients = np.empty((rows_per_batch, objective.problem.output_count))

    def estimate_stable_rate(self, point: Floats, curvature: float) -> float:
        """Estimate a learning rate that does not diverge at `point`. `curvature` is that of one row's loss.

        A batch's Hessian is the mean Hessian plus noise that is inversely proportional to the batch size.
        """
        inputs = self._inputs
        hessian_noise = curvature * self._squared_norms.mean() / inputs.batch_size
        max_curvature = (
            self._objective.compute_max_curvature(point) if inputs.batch_size > 1 else inputs.l2.max()
        )
        return float(1 / (max_curvature + 2 * hessian_noise or 1))

    def iter_scheduled_epochs(
        self, point: Floats, rates: Iterable[float], rng: np.random.Generator
    ) -> EpochIterator:
        """Run one epoch for each of `rates`, starting at `point`, and iterate over (point, cost)."""
        cumulative_l1 = _make_cumulative_l1(point)
        return self._iter_epochs(
            point, (_EpochParameters(float(rate), float(rate), cumulative_l1) for rate in rates), rng
        )

    def iter_adaptive_epochs(
        self, point: Floats, curvature: float, max_epochs: int, rng: np.random.Generator
    ) -> EpochIterator:
        """Yield (point, cost) for `max_epochs` epochs, with an adaptive learning rate and momentum.

        Momentum grows while the cost decreases, and the rate decays when it does not. An upper bound on the
        rate decays geometrically, so that the last epochs have little noise.
        The descent starts at `point`. `curvature` is the second derivative of one row's loss, and `rng`
        shuffles the rows.
        """
        records, rows_per_batch = self._inputs.records, self._inputs.batch_size
        # Cap each row's rate so that its step can't overshoot its own minimum. Small rates are unaffected.
        records[:, MAX_RATE] = records[:, WEIGHT] / np.maximum(curvature * self._squared_norms, 1e-300)
        initial_rate = rate = self.estimate_stable_rate(point, curvature)
        final_rate = min(initial_rate, rows_per_batch / (curvature * len(records)))
        cost, completed_epochs, improvement_streak = self._objective.compute_cost(point), 0, 0

        def iter_parameters() -> Iterator[_EpochParameters]:
            """Yield each remaining epoch's learning rates, cumulative L1 state and momentum."""
            nonlocal rate
            for epoch in range(completed_epochs, max_epochs):
                rate = min(rate, initial_rate * (final_rate / initial_rate) ** ((epoch + 0.5) / max_epochs))
                # Scale the rate of a partial last batch by its size. Reset the cumulative L1 penalty,
                # because a remainder from a higher rate would keep coefficients at 0.
                last_batch_rate = rate * (len(records) % rows_per_batch or rows_per_batch) / rows_per_batch
                yield _EpochParameters(
                    rate,
                    last_batch_rate,
                    _make_cumulative_l1(point),
                    max(improvement_streak - 3, 0) / (improvement_streak + 1),
                )

        while completed_epochs < max_epochs:
            for candidate, candidate_cost in self._iter_epochs(point, iter_parameters(), rng):
                completed_epochs, improvement_streak = (
                    completed_epochs + 1,
                    improvement_streak + 1 if candidate_cost < cost else 0,
                )
                if not candidate_cost <= _ROLLBACK_COST_RATIO * cost:
                    rate /= 4
                    yield point, cost
                    break
                rate *= _RATE_GROWTH if candidate_cost < cost else _RATE_DECAY
                point, cost = candidate, candidate_cost
                yield point, cost

    def _iter_epochs(
        self, point: Floats, schedule: Iterable[_EpochParameters], rng: np.random.Generator
    ) -> EpochIterator:
        """From `point`, run one epoch per entry of `schedule`; yield each new point and its cost.

        While one thread runs an epoch, another evaluates the previous point and shuffles for the next epoch.
        """

        def run_epoch(updated_point: Floats, row_order: Indices, parameters: _EpochParameters) -> Floats:
            """Update `updated_point` in place by one epoch over `row_order` with `parameters`; return it."""
            sgd_kernels.run_epoch(
                self._inputs,
                row_order,
                parameters.rate,
                parameters.last_batch_rate,
                updated_point,
                parameters.cumulative_l1,
                self._row_gradients,
            )
            return updated_point

        def evaluate_and_shuffle(previous_point: Floats | None) -> tuple[float, Indices]:
            """Return the cost at `previous_point` (0 for None) and a new permutation of the rows."""
            cost = 0 if previous_point is None else self._objective.compute_cost(previous_point)
            return cost, rng.permutation(len(self._squared_norms))

        (_, row_order), pending_point = evaluate_and_shuffle(None), None
        momentum_origin = point
        for parameters in schedule:
            start_point, momentum_origin = point + parameters.momentum * (point - momentum_origin), point
            tasks: list[Callable[[], Any]] = [
                partial(run_epoch, start_point, row_order, parameters),
                partial(evaluate_and_shuffle, pending_point),
            ]
            point, (cost, row_order) = map_in_threads(operator.call, tasks)
            if pending_point is not None:
                yield pending_point, cost
            pending_point = point
        yield point, self._objective.compute_cost(point)


def _make_cumulative_l1(point: Floats) -> CumulativeL1Penalty:
    """Return a zeroed accumulator of the L1 penalty applied to each coordinate of `point`."""
    return CumulativeL1Penalty(np.zeros(1), np.zeros(point.shape))


def _build_row_records(objective: DescentObjective) -> tuple[Floats, int, Floats]:
    """Copy the training rows into the record layout of `sgd_kernels`, in descent coordinates.

    Return the records, the number of dense columns, and each row's weight times its squared norm.
    """
    masked_blocks = list(
        objective.problem.blocks.map_shards(lambda block: (block, block.get_fold_mask(objective.fold_ids)))
    )
    block_offsets = np.cumsum([0, *(np.count_nonzero(row_mask) for _, row_mask in masked_blocks)])
    dense_count, group_count = (
        len(array) for array in DesignOperator(masked_blocks[0][0].design).extract_compact_rows(slice(0))[:2]
    )
    records, squared_norms = (
        np.empty((block_offsets[-1], FIRST_COLUMN + dense_count + 2 * group_count)),
        np.empty(block_offsets[-1]),
    )
    coordinates = objective.coordinates

    def write_block_records(block_index: int) -> None:
        """Copy the training rows of the block at `block_index` to `records` and `squared_norms`."""
        block, row_indices = masked_blocks[block_index][0], np.flatnonzero(masked_blocks[block_index][1])
        record_slice = slice(block_offsets[block_index], block_offsets[block_index + 1])
        destination, operator = records[record_slice], DesignOperator(block.design, coordinates.origin[1:])
        sgd_kernels.fill_record_terms(
            operator.layout, row_indices, coordinates.multipliers, destination, squared_norms[record_slice]
        )
        fields = np.zeros((len(row_indices), FIRST_COLUMN))
        fields[:, TARGET], fields[:, MAX_RATE] = block.target[row_indices], np.inf
        fields[:, OFFSET] = 0 if block.offset is None else block.offset[row_indices]
        weights = 1 if block.weights is None else block.weights[row_indices]
        fields[:, WEIGHT] = weights * len(records) / objective.total_weight
        destination[:, :FIRST_COLUMN] = fields
        squared_norms[record_slice] *= fields[:, WEIGHT]

    list(map_in_threads(write_block_records, range(len(masked_blocks))))
    return records, dense_count, squared_norms
