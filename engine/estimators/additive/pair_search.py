"""The selection of pairs by their gain in marginal likelihood on the residuals of the current fit."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from engine.estimators.additive.axes import AxisSet
from engine.estimators.additive.passes import (
    FunctionSet,
    ScoreTables,
    compute_rank_fraction,
    sum_product_derivatives,
)
from engine.estimators.additive.priors import Basis, Term, build_pair_axis_basis, build_pair_term
from engine.estimators.additive.training_set import TrainingSet
from engine.features.encoder import Encoder

VariablePair = tuple[int, int]  # ascending indices, as in `Axis.variable`

MAX_SCREENED_FUNCTIONS = 400
_MAX_SCREENED_VARIABLES = 100
_NUMBER_DIRECTIONS, _CATEGORY_DIRECTIONS = 8, 24
# Under the null hypothesis, the largest gain of n candidates is up to about slope·log(n) − offset nats.
_NULL_GAIN_SLOPE, _NULL_GAIN_OFFSET = 0.8, 1.2
_MIN_GAIN = 1.0
# A pair gets fine axes if the data would determine this many of its directions.
_MIN_FINE_DIRECTIONS = 40


class PairSearch:
    """Scores every pair of variables at once, and builds the terms of those with the highest gain."""

    def __init__(self, training_set: TrainingSet, encoder: Encoder, axis_set: AxisSet) -> None:
        """Prepare the search of `training_set`, over the variables of `encoder` on `axis_set`."""
        self._training_set, self._axis_set = training_set, axis_set
        axes, masses = axis_set.axes, training_set.masses
        self._get_basis = cache(
            lambda index: build_pair_axis_basis(axes[index], axes[index].get_variable(encoder), masses[index])
        )

    def select_pairs(
        self,
        state: ResidualState,
        ranked_variables: Sequence[int],
        excluded_pairs: Collection[VariablePair],
        max_pair_count: int,
    ) -> dict[VariablePair, Term]:
        """Return the terms of up to `max_pair_count` variable pairs with a significant gain, highest first.

        The gain is in log marginal likelihood, on the residuals of the fit `state`. Only the first
        `_MAX_SCREENED_VARIABLES` of `ranked_variables` are paired, and `excluded_pairs` are skipped.
        """
        scores = self._score_pairs(state, ranked_variables[:_MAX_SCREENED_VARIABLES])
        min_gain = max(_MIN_GAIN, _NULL_GAIN_SLOPE * np.log(max(len(scores), 1)) - _NULL_GAIN_OFFSET)
        candidates = [
            pair for pair, (gain, _) in scores.items() if gain > min_gain and pair not in excluded_pairs
        ]
        candidates.sort(key=lambda pair: -scores[pair][0])
        return {
            pair: self._build_interaction_term(state, pair, scores[pair][1])
            for pair in candidates[:max_pair_count]
        }

    def build_pairs(self, state: ResidualState, pairs: Collection[VariablePair]) -> list[Term]:
        """Return an interaction term for each of `pairs`, with its prior variance estimated from `state`.

        No minimum gain applies. A pair with a constant variable is omitted.
        """
        scores = self._score_pairs(state, sorted({variable for pair in pairs for variable in pair}))
        return [
            self._build_interaction_term(state, pair, scores[pair][1]) for pair in pairs if pair in scores
        ]

    def _score_pairs(
        self, state: ResidualState, variables: Sequence[int]
    ) -> dict[VariablePair, tuple[float, float]]:
        """Return (gain, strength) for each pair of `variables`, on the residuals of the fit `state`.

        The strength is the interaction's prior variance times the Fisher information. It is chosen from a
        grid to maximise the gain, which is the increase in log marginal likelihood in nats. The products of
        the two variables' leading basis functions are treated as orthogonal. Constant variables are omitted.
        """
        coarse_axes = self._axis_set.coarse
        variables = sorted(
            index for index in variables if len(self._get_basis(coarse_axes[index]).eigenvalues)
        )
        if len(variables) < 2:
            return {}
        bases: list[Basis] = [self._get_basis(coarse_axes[index]) for index in variables]
        direction_counts = np.array(
            [
                min(
                    len(basis.eigenvalues),
                    _NUMBER_DIRECTIONS
                    if self._axis_set.axes[coarse_axes[index]].knots
                    else _CATEGORY_DIRECTIONS,
                )
                for index, basis in zip(variables, bases, strict=True)
            ]
        )
        while direction_counts.sum() > MAX_SCREENED_FUNCTIONS and direction_counts.max() > 1:
            direction_counts = np.minimum(direction_counts, direction_counts.max() - 1)
        functions = FunctionSet.from_blocks(
            [
                (coarse_axes[index], basis.functions[:, :direction_count])
                for index, basis, direction_count in zip(variables, bases, direction_counts, strict=True)
            ]
        )
        eigenvalues = np.concatenate(
            [
                basis.eigenvalues[:direction_count]
                for basis, direction_count in zip(bases, direction_counts, strict=True)
            ]
        )
        # With these scales, a null direction has a gradient of variance 1 and a curvature of about 1.
        scales = (
            1 / (state.dispersion * np.sqrt(state.information)),
            1 / (state.dispersion * state.information),
        )
        gradients, curvatures, *variances = self._training_set.sum_rows(
            partial(sum_product_derivatives, state.tables, functions, *scales),
            state.tables.layout.axis_indices | set(functions.axes.tolist()),
        )
        if variances:  # a direction that is concentrated on noisy rows has less information
            inflation = np.maximum(variances[0] / np.maximum(curvatures, 1e-30), 1)
            gradients, curvatures = gradients / inflation, curvatures / inflation
        spectrum = np.outer(eigenvalues, eigenvalues)
        signals, informations = (
            (gradients**2 * spectrum).astype(np.float32),
            (curvatures * spectrum).astype(np.float32),
        )
        variable_starts, rank_fraction = (
            np.cumsum(direction_counts) - direction_counts,
            compute_rank_fraction(len(gradients)),
        )
        strengths = (2 * 3.0 ** np.arange(np.log(self._training_set.row_count) / np.log(3))).tolist()
        gains = np.empty((len(strengths), len(variables), len(variables)))
        for strength, gain in zip(strengths, gains, strict=True):
            ratios = 1 + strength * informations
            direction_gains = (strength * signals / ratios - rank_fraction * np.log(ratios)).sum(axis=0) / 2
            gain[:] = np.add.reduceat(
                np.add.reduceat(direction_gains, variable_starts, axis=1), variable_starts
            )
        max_gains, optimal_strengths = (
            gains.max(axis=0).tolist(),
            np.take(strengths, gains.argmax(axis=0)).tolist(),
        )
        return {
            (variables[first_index], variables[second_index]): (
                max_gains[first_index][second_index],
                optimal_strengths[first_index][second_index],
            )
            for second_index in range(len(variables))
            for first_index in range(second_index)
        }

    def _build_interaction_term(self, state: ResidualState, pair: VariablePair, strength: float) -> Term:
        """Return the unfitted term of `pair`, with prior variance `strength` / `state.information`.

        The term uses the fine axes if the data would determine enough of its coefficients.
        """
        first_eigenvalues, second_eigenvalues = (
            self._get_basis(self._axis_set.coarse[index]).eigenvalues for index in pair
        )
        is_fine = np.count_nonzero(strength * np.outer(first_eigenvalues, second_eigenvalues) > 1) >= min(
            _MIN_FINE_DIRECTIONS, 0.8 * len(first_eigenvalues) * len(second_eigenvalues)
        )
        axis_by_variable = self._axis_set.fine if is_fine else self._axis_set.coarse
        axes = axis_by_variable[pair[0]], axis_by_variable[pair[1]]
        variance, output_count = strength / state.information, len(state.tables.intercepts)
        return build_pair_term(
            axes, self._get_basis(axes[0]), self._get_basis(axes[1]), variance, output_count
        )


@dataclass(frozen=True)
class ResidualState:
    """The fit whose residuals are searched."""

    tables: ScoreTables
    dispersion: float
    information: float  # of a direction with variance 1: the total curvature over the dispersion
