"""Least squares from per-fold scatter matrices, which need one pass over in-memory or streamed shards."""

from functools import cached_property

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.data.design_matrix import FoldIds
from engine.solvers import quadratic, ridge_path
from engine.solvers.base import Penalty, Problem
from engine.solvers.moments import ScatterMoments, merge_fold_moments
from engine.solvers.rank import RankAnalyzer
from engine.solvers.standardization import Standardization

# A squared error below this fraction of the terms that it is summed from is inaccurate due to cancellation.
_CANCELLATION_TOLERANCE = 1e-8


class GramBackend:
    """The least squares backend for tall designs, which works from the moments and not from the rows."""

    def __init__(self, problem: Problem, rank_analyzer: RankAnalyzer) -> None:
        """Use the per-fold scatter matrices of `problem` that `rank_analyzer` computes."""
        self._problem, self._rank_analyzer, self._scatters = problem, rank_analyzer, rank_analyzer.scatters

    def make_training_set(self, fold_ids: FoldIds) -> GramTrainingSet:
        """Return the training set that consists of the folds `fold_ids`."""
        return GramTrainingSet(self._problem, self._rank_analyzer, fold_ids)

    def compute_mean_squared_errors(self, thetas: Floats, fold_ids: FoldIds) -> Floats | None:
        """Return the weighted MSE on `fold_ids` of each row of `thetas`, shape (models, 1 + terms).

        It is computed from the scatter matrices. Return None if cancellation makes any value inaccurate.
        """
        scatter: ScatterMoments = merge_fold_moments(self._scatters, fold_ids)
        contrasts = thetas.copy()
        contrasts[:, 0] = -1  # the coefficient of the target column
        bias = contrasts @ scatter.origin + thetas[:, 0] + contrasts @ scatter.mean_offset
        errors: Floats = scatter.compute_quadratic_forms(contrasts) / scatter.total_weight + bias * bias
        magnitudes = np.abs(contrasts) @ np.sqrt(scatter.sums_of_squares / scatter.total_weight)
        return errors if (errors >= _CANCELLATION_TOLERANCE * magnitudes * magnitudes).all() else None


class GramTrainingSet:
    """The Gram matrix G and cross products c of one training set, in β, without constant terms."""

    def __init__(self, problem: Problem, rank_analyzer: RankAnalyzer, fold_ids: FoldIds) -> None:
        """Merge the moments of `fold_ids` from `rank_analyzer`, and standardise them for `problem`."""
        scatter = merge_fold_moments(rank_analyzer.scatters, fold_ids)
        self.moments = scatter
        self.scaling = Standardization.from_moments(problem, scatter, fold_ids)
        self.varying_terms = np.flatnonzero(~self.scaling.is_constant)
        self._rank_analyzer, self._fold_ids, self._is_centred = rank_analyzer, fold_ids, problem.has_intercept
        self._column_indices, self._scales = (
            np.append(0, 1 + self.varying_terms),
            np.append(1, self.scaling.scales[self.varying_terms]),
        )

    @property
    def cross_products(self) -> Floats:
        """The weighted mean product of each standardised, non-constant term with the target."""
        return self._cross_products_and_gram[0]

    @property
    def _gram(self) -> Floats:
        """The Gram matrix of the standardised, non-constant terms, divided by the total weight."""
        return self._cross_products_and_gram[1]

    @cached_property
    def _cross_products_and_gram(self) -> tuple[Floats, Floats]:
        """The cross products and the Gram matrix, computed lazily because only penalised fits use them."""
        products, scales = self.moments.compute_mean_products(self._is_centred), self._scales[1:]
        products.flat[len(products) + 1 :: len(products) + 1] += self.scaling.prior_l2  # the terms' diagonal
        if len(self._column_indices) < len(products):
            products = products[np.ix_(self._column_indices, self._column_indices)]
        return products[0, 1:] / scales, products[1:, 1:] / (scales[:, None] * scales)

    @cached_property
    def _data_factor(self) -> Floats:
        """A QR factor [y, Z] for which ZᵀZ is the Gram matrix and Zᵀy the cross products.

        Computing it takes another pass over the rows.
        """
        factor = merge_fold_moments(
            self._rank_analyzer.qr_moments, self._fold_ids
        ).compute_mean_products_factor(self._is_centred)
        return np.asarray(self.scaling.append_prior_rows(factor)[:, self._column_indices] / self._scales)

    def solve_ridge_path(self, lambdas: Floats) -> Floats:
        """Return the standardised ridge coefficients at `lambdas`, shape (lambdas, non-constant terms)."""
        return ridge_path.solve_primal_ridge_path(
            self._gram, self.cross_products, lambdas, lambda: self._data_factor
        )

    def solve_elastic_net_path(self, lambdas: Floats, l1_ratio: float) -> tuple[Floats, Mask]:
        """Return the standardised coefficients at the descending `lambdas`, and a mask of converged fits.

        The coefficients have shape (lambdas, non-constant terms). `l1_ratio` is the L1 fraction of the
        penalty.
        """
        l1 = np.full(len(self.cross_products), l1_ratio)
        return quadratic.minimise_along_path(self._gram, self.cross_products, l1, 1 - l1, lambdas)

    def solve_elastic_net(self, penalty: Penalty, initial_beta: Floats) -> quadratic.QuadraticResult:
        """Minimise ½βᵀGβ − cᵀβ plus `penalty` by coordinate descent, starting at `initial_beta`.

        G is the Gram matrix, c is `cross_products`, and β has the standardised coefficients.
        """
        unit_weights = np.ones(len(self.cross_products))
        return quadratic.minimise_quadratic(
            self._gram,
            self.cross_products,
            penalty.l1 * unit_weights,
            penalty.l2 * unit_weights,
            initial_beta,
        )
