"""L1 regularisation paths solved on a working set of terms, since few coefficients are ever nonzero.

The set grows along the path, and every solution is checked against the KKT conditions of the other terms.
"""

from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.solvers.design_operator import compute_inner_products

LAMBDA_BATCH_SIZE = 9  # λ values solved together, so that their KKT check is one matrix product
MIN_LAMBDA_RATIO = 0.9  # between consecutive λ; after a larger decrease, screening selects too many terms
KKT_TOLERANCE = 1e-10
_SCREENING_THRESHOLD = 0.85  # a term is added when its gradient exceeds this fraction of the L1 penalty
_BASE_GROWTH = 48


class WorkingSet(ABC):
    """A growing subset of terms with contiguous copies of their columns. A point has one value per term.

    With several outputs, a term is one column in one output, and the terms are numbered output-major.
    """

    def __init__(self, columns: Floats, l1_ratio: float, output_count: int = 1) -> None:
        """Start with no active terms among `columns` × `output_count`, for a penalty with `l1_ratio`."""
        self._term_count = len(columns) * output_count
        self._all_columns, self._column_buffer, self.l1_ratio = columns, columns[:0], l1_ratio
        self.active_terms: Integers = np.empty(0, np.intp)

    @abstractmethod
    def solve_subproblems(self, lambdas: Floats, initial_point: Floats) -> Floats:
        """Return the optimum over the active terms for each of `lambdas`, or for a prefix of them."""

    @abstractmethod
    def compute_residuals(self, points: Floats) -> Floats:
        """Return the weighted residuals of `points`, shape (points, rows) or (points, outputs, rows).

        A residual vector's inner product with a term's column is that term's loss gradient, up to its sign.
        """

    @property
    def columns(self) -> Floats:
        """The columns of the active terms, with shape (active terms, rows)."""
        return self._column_buffer[: len(self.active_terms)]

    def solve_path(self, lambdas: Floats, null_point: Floats) -> Floats:
        """Return the standardised coefficients at the descending `lambdas`, shape (lambdas, all terms).

        `null_point` is the optimum at a λ so large that every penalised coefficient is 0.
        """
        null_gradients = self.compute_kkt_ratios(null_point[None], np.ones(1))[0]
        lambda_max = null_gradients.max(initial=0) if self.l1_ratio else np.inf
        grid = _densify_lambda_grid(lambdas, lambda_max) if self.l1_ratio else lambdas
        betas, solved_count = (
            np.zeros((len(grid), self._term_count)),
            int(np.count_nonzero(grid >= lambda_max)),
        )
        betas[:solved_count, self.active_terms], initial_point, kkt_ratios = (
            null_point,
            null_point,
            null_gradients / (lambda_max or 1),
        )
        while solved_count < len(grid):
            self.add_screened_terms(kkt_ratios)
            lambda_batch = grid[solved_count : solved_count + LAMBDA_BATCH_SIZE]
            points = self.solve_subproblems(
                lambda_batch, np.append(initial_point, np.zeros(len(self.active_terms) - len(initial_point)))
            )
            batch_kkt_ratios = self.compute_kkt_ratios(points, lambda_batch[: len(points)])
            valid_count = int(np.append(batch_kkt_ratios.max(axis=1) > 1 + KKT_TOLERANCE, True).argmax())
            betas[solved_count : solved_count + valid_count, self.active_terms] = points[:valid_count]
            last_index = min(valid_count, len(points) - 1)
            solved_count, initial_point, kkt_ratios = (
                solved_count + valid_count,
                points[last_index],
                batch_kkt_ratios[last_index:].max(axis=0),
            )
        return betas if len(grid) == len(lambdas) else betas[np.searchsorted(-grid, -lambdas)]

    def compute_kkt_ratios(self, points: Floats, lambdas: Floats) -> Floats:
        """Return |gradient| / (λ·l1_ratio) for each point and inactive term; above 1 the KKT condition fails.

        The result has shape (points, all terms), with 0 for the active terms.
        """
        if len(self.active_terms) == self._term_count:
            return np.zeros((len(points), self._term_count))
        residuals = self.compute_residuals(points).reshape(len(points), -1) / (
            self.l1_ratio * lambdas[:, None]
        )
        scaled_gradients = compute_inner_products(
            self._all_columns, residuals.reshape(-1, self._all_columns.shape[1])
        )
        kkt_ratios = np.abs(scaled_gradients.T, order="C").reshape(len(points), -1)
        kkt_ratios[:, self.active_terms] = 0
        return np.asarray(kkt_ratios)

    def add_screened_terms(self, kkt_ratios: Floats) -> None:
        """Add the terms whose `kkt_ratios` exceed `_SCREENING_THRESHOLD` to the working set, largest first.

        At most `_BASE_GROWTH` plus half the number of active terms are added.
        """
        candidates = np.flatnonzero(kkt_ratios > _SCREENING_THRESHOLD)
        max_added_count = _BASE_GROWTH + len(self.active_terms) // 2
        self.add_terms(candidates[np.argsort(-kkt_ratios[candidates], kind="stable")[:max_added_count]])

    def add_terms(self, terms: Integers) -> None:
        """Append `terms` to the working set, growing the column buffer if necessary."""
        old_count, new_count = len(self.active_terms), len(self.active_terms) + len(terms)
        if new_count > len(self._column_buffer):
            row_count = self._all_columns.shape[1]
            capacity = min(max(3 * new_count // 2, min(2 * row_count, 1_000)), self._term_count)
            buffer = np.empty((capacity, row_count))
            buffer[:old_count] = self.columns
            self._column_buffer = buffer
        self._column_buffer[old_count:new_count] = self._all_columns[terms % len(self._all_columns)]
        self.active_terms = np.concatenate([self.active_terms, terms])


def _densify_lambda_grid(lambdas: Floats, lambda_max: float) -> Floats:
    """Return `lambdas` in descending order, with values inserted where consecutive ones are far apart.

    Below `lambda_max`, consecutive values then have a ratio of about `MIN_LAMBDA_RATIO` or more.
    """
    edges = np.minimum(np.append(lambda_max, lambdas), lambda_max)
    intermediate_lambdas = [
        np.geomspace(
            upper_lambda,
            lower_lambda,
            2 + int(np.log(lower_lambda / upper_lambda) / np.log(MIN_LAMBDA_RATIO)),
        )[1:-1]
        for upper_lambda, lower_lambda in pairwise(edges)
        if lower_lambda < MIN_LAMBDA_RATIO * upper_lambda
    ]
    return np.sort(np.concatenate([lambdas, *intermediate_lambdas]))[::-1]
