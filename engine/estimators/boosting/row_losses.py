"""`RowLosses`, which evaluates a family's loss and its derivatives on a range of a booster's rows."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from engine.core.arrays import Floats
from engine.core.parallel import map_in_threads
from engine.glm import losses
from engine.glm.family import Family

# The temporaries of a chunk stay in the CPU cache.
_VALUES_PER_CHUNK, _MIN_ROWS_PER_CHUNK = 16_000, 1_024
_MIN_VALUES_FOR_THREADS = 100_000
# Under a canonical link the gradient is μ − y and the curvature is the variance, so both follow from μ.
_CANONICAL_LOSSES = (losses.SQUARED_ERROR, losses.LOGIT, losses.POISSON, losses.SOFTMAX)


class RowLosses:
    """The weighted losses of rows with `target` and `weights`, at the current values of `scores`.

    `scores` has shape (outputs, rows). It is a view, which the booster updates in place.
    """

    def __init__(self, family: Family, target: Floats, weights: Floats | None, scores: Floats) -> None:
        """Store references to `target`, `weights` and `scores`, and divide the rows into cache-sized chunks.

        `family` defines the loss, and `scores` has shape (outputs, rows).
        """
        self._family, self._target, self._weights = family, target, weights
        self._scores = scores.T if family.has_score_per_class else scores[0]
        self._is_canonical = family.loss_functions in _CANONICAL_LOSSES
        self._max_concurrency = math.inf if scores.size >= _MIN_VALUES_FOR_THREADS else 1
        rows_per_chunk = max(_VALUES_PER_CHUNK // len(scores), _MIN_ROWS_PER_CHUNK)
        self._chunks = [
            slice(start_index, start_index + rows_per_chunk)
            for start_index in range(0, len(target), rows_per_chunk)
        ]
        self.total_weight = float(len(target) if weights is None else weights.sum())

    def sum_losses(self) -> float:
        """Return the weighted sum of the rows' losses."""
        return sum(self._map_chunks(self._sum_chunk_losses))

    def update_derivatives(self, gradients: Floats, curvatures: Floats) -> None:
        """Write each row's weighted first and second loss derivatives to `gradients` and `curvatures`.

        Both have shape (outputs, rows).
        """
        self._map_chunks(partial(self._update_chunk_derivatives, gradients, curvatures))

    def _map_chunks[Result](self, function: Callable[[slice], Result]) -> list[Result]:
        """Return the result of `function` for each chunk of rows."""
        if len(self._chunks) == 1:  # this runs twice per tree, so a small table avoids the generic dispatch
            return [function(self._chunks[0])]
        return list(map_in_threads(function, self._chunks, self._max_concurrency))

    def _sum_chunk_losses(self, chunk: slice) -> float:
        """Return the weighted sum of the losses of the rows in the slice `chunk`."""
        row_losses = self._family.compute_loss(self._target[chunk], self._scores[chunk])
        return float(row_losses.sum() if self._weights is None else row_losses @ self._weights[chunk])

    def _update_chunk_derivatives(self, gradients: Floats, curvatures: Floats, chunk: slice) -> None:
        """Write the weighted loss derivatives of the row slice `chunk` to `gradients` and `curvatures`."""
        family, target, scores = self._family, self._target[chunk], self._scores[chunk]
        gradients, curvatures = gradients[:, chunk], curvatures[:, chunk]
        if self._is_canonical:
            mean = family.compute_mean(scores).T
            observed_values = (
                target == np.arange(len(mean))[:, None] if family.has_score_per_class else target
            )
            np.subtract(mean, observed_values, out=gradients)
            curvatures[:] = family.compute_variance(mean)
        else:
            gradients[:] = family.compute_gradient(target, scores).T
            curvatures[:] = family.compute_curvature(target, scores).T
        if self._weights is not None:
            gradients *= self._weights[chunk]
            curvatures *= self._weights[chunk]
