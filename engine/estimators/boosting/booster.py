"""`Booster`, which adds one tree per round to the scores of one training set."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats, Integers, Mask
from engine.core.parallel import get_thread_count, map_in_threads
from engine.data.design_matrix import EncodedBlock
from engine.estimators.boosting import kernels, monotone
from engine.estimators.boosting.binning import BinnedFeature, encode_categories
from engine.estimators.boosting.defaults import choose_learning_rate, choose_row_fraction
from engine.estimators.boosting.ensemble import Ensemble
from engine.estimators.boosting.row_losses import RowLosses
from engine.features.encoder import Encoder
from engine.glm.family import Family
from engine.spec.boosting import BoostingSpec

# From this many sampled values, one level's histograms take far longer than a dispatch to the thread pool.
_MIN_VALUES_FOR_THREADS = 500_000
# On a log or logit scale, Newton's step overshoots where the curvature is nearly 0.
_MAX_UNITLESS_STEP = 3.0
_MAX_INTERCEPT_ITERATIONS = 100
_MIN_WINDOW_COUNT = 1_000
# A tree's splits are chosen among at least this many features, if there are that many.
_MIN_COLUMNS = 12
_RETAINED_LEVELS = 4  # the previous tree's levels whose features `kernels.select_columns` retains
_MIN_COLUMN_BINS, _ROWS_PER_COLUMN_BIN = 16, 50


@dataclass(frozen=True)
class BoostingData:
    """All rows and the options, which the boosters of one training run share."""

    model: BoostingSpec
    family: Family
    output_count: int
    encoder: Encoder
    block: EncodedBlock
    level_indices: Sequence[Integers]
    binned_numbers: Sequence[BinnedFeature]
    depth: int
    is_smeared: bool  # whether held-out rows estimate the smearing of a log target

    def get_row_weights(self, row_indices: Integers) -> Floats | None:
        """Return the weights of `row_indices`, scaled to a mean of 1 over all rows; None if unweighted."""
        weights = self.block.weights
        return None if weights is None else weights[row_indices] / weights.mean()


class Booster:
    """Boosts on `training_indices` of `training_data`, and records the cost on them and `monitored_indices`.

    The monitored rows never affect a tree. After t rounds, `monitored_losses[t]` is the weighted sum of their
    losses and, with `should_record_costs`, `costs[t]` is the mean training loss. `monitored_start_scores`,
    shape (outputs, monitored rows), has the additive model's scores with the offsets, or else the constant's.
    """

    def __init__(
        self,
        training_data: BoostingData,
        training_indices: Integers,
        monitored_indices: Integers,
        seed: Sequence[int],
        start_scores: Floats | None,
        start_weight: float,
        should_record_costs: bool,
    ) -> None:
        """Fit the intercept to `training_indices` of `training_data`, and initialise buffers and losses.

        `monitored_indices` are only scored. `seed` determines the sampling of rows and features.
        `start_scores`, shape (outputs, all rows), has an additive model's scores. The initial score is their
        weighted mean with the constant score, in which they have `start_weight`. `should_record_costs`
        enables the training loss history.
        """
        block, row_indices = training_data.block, np.concatenate([training_indices, monitored_indices])
        self._model, self._family, self._rng = (
            training_data.model,
            training_data.family,
            np.random.default_rng(seed),
        )
        self._depth, self.monitored_indices = training_data.depth, monitored_indices
        self._training_count = training_count = len(training_indices)
        self.intercept = fit_intercept(training_data, training_indices)
        self._scores = self.intercept[:, None] + (
            np.zeros(len(row_indices)) if block.offset is None else block.offset[row_indices]
        )
        self._gradients, self._curvatures = np.empty((2, training_data.output_count, training_count))
        self._training_losses, self._monitored_losses = (
            RowLosses(
                training_data.family, block.target[subset], training_data.get_row_weights(subset), scores
            )
            for subset, scores in zip(
                (training_indices, monitored_indices), np.hsplit(self._scores, [training_count]), strict=True
            )
        )
        self.monitored_weight, self._should_record_costs = (
            self._monitored_losses.total_weight,
            should_record_costs,
        )
        self._training_losses.update_derivatives(self._gradients, self._curvatures)
        self._l2 = training_data.model.l2 * self._estimate_penalty_unit()
        encoded_categories = list(
            encode_categories(
                training_data.encoder.categories,
                [indices[row_indices] for indices in training_data.level_indices],
                self._gradients,
                self._curvatures,
                len(training_data.encoder.numbers),
                self._rng,
            )
        )
        self.monitored_start_scores = self._scores[:, training_count:].copy()
        if start_scores is not None:
            start_effects = start_scores[:, row_indices] - self.intercept[:, None]
            self.monitored_start_scores += start_effects[:, training_count:]
            self._scores += start_weight * start_effects
            self.intercept = (1 - start_weight) * self.intercept
        self.costs: list[float] = []
        self.monitored_losses: list[float] = []
        self._record_losses()
        self._encodings = [encoding for encoding, _ in encoded_categories]
        row_fraction = choose_row_fraction(training_data.model, training_count)
        # Each tree's sample is a random window of one mask, which is much faster than drawing one per tree.
        self._sample_positions = np.flatnonzero(
            self._rng.random(2 * training_count + _MIN_WINDOW_COUNT, np.float32) < row_fraction
        )
        self._allocate_workspace(
            training_data.binned_numbers, [feature for _, feature in encoded_categories], row_indices
        )
        sign_by_feature = training_data.encoder.key_by_number_index(training_data.model.monotone_signs)
        self._signs = (
            monotone.build_constraint_table(self._features, sign_by_feature) if sign_by_feature else None
        )
        self._retained_features = np.zeros(0, np.int64)
        self._tree_chunks = [self._allocate_tree_chunk(0)]

    def run_rounds(self, round_count: int) -> None:
        """Add `round_count` trees, and record the losses after each.

        If all features are constant, only the loss histories are extended.
        """
        workspace = self._workspace
        if not self._features:
            for _ in range(round_count):
                self._record_losses()
            return
        splits, leaf_values, row_counts = self._allocate_tree_chunk(round_count)
        feature_count = len(self._features)
        is_candidate = np.arange(self._column_count) < self._model.feature_fraction * feature_count
        is_candidate = self._rng.permuted(np.tile(is_candidate, (round_count, self._depth, 1)), axis=-1)
        random_keys = self._rng.integers(1 << 30, size=(round_count, feature_count))
        feature_orders = random_keys.argsort(kind="stable")
        columns = np.empty((self._column_count, 3), np.int64)
        window_starts = self._rng.integers(self._training_count + _MIN_WINDOW_COUNT, size=round_count)
        windows = self._sample_positions.searchsorted(
            [window_starts, window_starts + self._training_count]
        ).T.tolist()
        max_step = math.inf if self._family.link.name == "identity" else _MAX_UNITLESS_STEP
        for index, window_start in enumerate(window_starts.tolist()):
            self._training_losses.update_derivatives(self._gradients, self._curvatures)
            positions = self._sample_positions[slice(*windows[index])]
            kernels.select_columns(
                self._retained_features, feature_orders[index], random_keys[index], self._shifts, columns
            )
            l2 = kernels.prepare_row_sample(workspace, positions, window_start, columns, self._l2)
            self._choose_splits(len(positions), l2, columns, is_candidate[index], splits[index])
            self._retained_features = splits[index, :_RETAINED_LEVELS, 0].copy()
            learning_rate = choose_learning_rate(
                self._model, self._training_count, len(self.monitored_losses) - 1
            )
            kernels.fit_leaves(
                workspace,
                splits[index],
                self._l2,
                max_step,
                learning_rate,
                leaf_values[index],
                row_counts[index],
            )
            if self._signs is not None:
                monotone.constrain_leaves(workspace, splits[index], self._signs, leaf_values[index, 0])
            self._record_losses()
        self._tree_chunks.append((splits, leaf_values, row_counts))

    def compute_monitored_scores(self, round_count: int) -> Floats:
        """Return the scores of the early-stopping rows after `round_count` trees, shape (outputs, rows)."""
        # Early stopping discards few trees, so subtracting those is faster than summing the others.
        splits, leaf_values, _ = self._concatenate_trees(slice(round_count, None))
        scores = self._scores[:, self._training_count :].copy()
        kernels.subtract_trees(self._workspace, splits, leaf_values, scores)
        return scores

    def build_ensemble(self, round_count: int) -> Ensemble:
        """Return the first `round_count` trees as an `Ensemble`, which lists every bin edge as a split."""
        features = self._features
        splits, leaf_values, row_counts = self._concatenate_trees(slice(round_count))
        cut_counts = np.array([len(cuts) for _, cuts, _ in features], np.intp)
        is_missing_right = [np.arange(len(cuts)) < missing_bin for _, cuts, missing_bin in features]
        return Ensemble(
            self._encodings,
            np.array([feature for feature, _, _ in features], np.intp).repeat(cut_counts),
            np.concatenate([np.zeros(0), *(cuts for _, cuts, _ in features)]),
            np.concatenate([np.zeros(0, np.bool_), *is_missing_right]),
            (cut_counts.cumsum() - cut_counts)[splits[..., 0]] + splits[..., 1],
            leaf_values.swapaxes(0, 1),
            row_counts,
        )

    def _concatenate_trees(self, round_slice: slice) -> tuple[NDArray[np.int64], Floats, Integers]:
        """Return the splits, leaf values and leaf row counts of the trees in the slice `round_slice`.

        The stored chunks of trees are merged into one first.
        """
        if len(self._tree_chunks) > 1:
            splits, leaf_values, row_counts = map(np.concatenate, zip(*self._tree_chunks, strict=True))
            self._tree_chunks = [(splits, leaf_values, row_counts)]
        splits, leaf_values, row_counts = self._tree_chunks[0]
        return splits[round_slice], leaf_values[round_slice], row_counts[round_slice]

    def _allocate_tree_chunk(self, round_count: int) -> tuple[NDArray[np.int64], Floats, Integers]:
        """Return zeroed arrays for the splits, leaf values and leaf row counts of `round_count` trees."""
        return (
            np.zeros((round_count, self._depth, 2), np.int64),
            np.zeros((round_count, len(self._scores), 1 << self._depth)),
            np.zeros((round_count, 1 << self._depth), np.int64),
        )

    def _allocate_workspace(
        self,
        numeric_features: Sequence[BinnedFeature],
        categorical_features: Sequence[BinnedFeature],
        row_indices: Integers,
    ) -> None:
        """Allocate the kernels' buffers, and copy the bins at `row_indices` of each non-constant feature.

        `numeric_features` has bins for all rows, and `categorical_features` only for `row_indices`.
        """
        features = [feature for feature in (*numeric_features, *categorical_features) if len(feature.cuts)]
        self._features = [(feature.feature, feature.cuts, feature.missing_bin) for feature in features]
        min_column_count = min(len(features), max(_MIN_COLUMNS, self._model.feature_fraction * len(features)))
        padded_count = math.ceil(min_column_count / kernels.COLUMNS_PER_PASS) * kernels.COLUMNS_PER_PASS
        self._column_count = min(padded_count, len(features))
        bins = np.empty((len(features), len(row_indices)), np.uint8)
        number_count = sum(len(feature.cuts) > 0 for feature in numeric_features)
        for index, feature in enumerate(features):
            bins[index] = feature.bins.take(row_indices) if index < number_count else feature.bins
        bin_counts = np.array([len(feature.cuts) + 1 for feature in features], np.int64)
        max_column_bins = max(self._training_count / _ROWS_PER_COLUMN_BIN, _MIN_COLUMN_BINS)
        self._shifts = np.ceil(np.log2(bin_counts / max_column_bins)).clip(0).astype(np.int64)
        max_bin_count = (
            int(((bin_counts >> self._shifts) + 2).sum() + _RETAINED_LEVELS * bin_counts.max(initial=0))
            + padded_count
        )
        output_count, entry_count, leaf_count = (
            len(self._scores),
            self._training_count + 1,
            1 << self._depth,
        )
        self._workspace = kernels.Workspace(
            bins=bins,
            bin_counts=bin_counts,
            scores=self._scores,
            gradients=self._gradients,
            curvatures=self._curvatures,
            leaves=np.empty(len(row_indices), np.uint8),
            sample_row_indices=np.empty(entry_count, np.uint32),
            sample_bins=np.zeros((padded_count, entry_count), np.uint8),
            bin_starts=np.zeros(padded_count + 1, np.int64),
            sample_leaves=np.empty(entry_count, np.uint8),
            sample_packed=np.empty((output_count, entry_count), np.int64),
            active_row_indices=np.empty(entry_count, np.uint32),
            active_offsets=np.empty(entry_count, np.uint32),
            active_packed=np.empty((output_count, entry_count), np.int64),
            smaller_sides=np.empty(leaf_count, np.uint8),
            histograms=np.empty((output_count, leaf_count // 2 * max_bin_count), np.int64),
            gains=np.empty(max_bin_count, np.float32),
            node_sums=np.empty((2, 2 * leaf_count)),
        )

    def _choose_splits(
        self,
        sample_count: int,
        l2: float,
        columns: NDArray[np.int64],
        is_candidate: Mask,
        splits: NDArray[np.int64],
    ) -> None:
        """Write the (feature, bin) with the highest gain for each level of one tree to `splits`.

        Gains are computed on the `sample_count` sampled rows, with the penalty `l2` in quantised units.
        `is_candidate`, shape (levels, columns), masks the eligible `columns`. A large sample uses threads.
        """
        workspace = self._workspace
        is_small = sample_count * len(workspace.sample_bins) * len(workspace.scores) < _MIN_VALUES_FOR_THREADS
        if is_small and self._signs is None:
            kernels.choose_splits(workspace, sample_count, l2, columns, is_candidate, splits)
            return
        pass_count, active_count = len(workspace.sample_bins) // kernels.COLUMNS_PER_PASS, sample_count
        bounds = np.unique(
            np.linspace(0, pass_count, (1 if is_small else get_thread_count()) + 1).astype(int)
        )
        column_ranges = list(pairwise((bounds * kernels.COLUMNS_PER_PASS).tolist()))
        _map_column_ranges(
            partial(kernels.gather_sample_bins, workspace, sample_count, columns), column_ranges
        )
        for level in range(len(splits)):
            _map_column_ranges(
                partial(kernels.score_splits, workspace, level, active_count, l2), column_ranges
            )
            if self._signs is not None:
                monotone.constrain_gains(
                    workspace, level, l2, monotone.select_column_constraints(self._signs, columns)
                )
            active_count = kernels.apply_best_split(
                workspace, level, sample_count, columns, is_candidate[level], splits
            )

    def _record_losses(self) -> None:
        """Append the held-out loss to `monitored_losses`, and the training loss to `costs` if enabled."""
        self.monitored_losses.append(self._monitored_losses.sum_losses())
        if self._should_record_costs:
            self.costs.append(self._training_losses.sum_losses() / self._training_losses.total_weight)

    def _estimate_penalty_unit(self) -> float:
        """Return the factor that scales the `l2` option, so that the fit is invariant to the target's scale.

        Under the identity link it is a row's mean curvature. Under other links it is at least the dispersion,
        which corresponds to a prior variance of 1 / `l2`.
        """
        mean_curvature = float(self._curvatures.mean())
        if self._family.link.name == "identity" or not mean_curvature:
            return mean_curvature
        return max(mean_curvature, float(np.square(self._gradients / math.sqrt(mean_curvature)).mean()))


def _map_column_ranges(kernel: Callable[[int, int], None], column_ranges: Sequence[tuple[int, int]]) -> None:
    """Call `kernel` in parallel with the start and stop index of each of `column_ranges`."""
    list(map_in_threads(lambda column_range: kernel(*column_range), column_ranges))


def fit_intercept(training_data: BoostingData, row_indices: Integers) -> Floats:
    """Return the intercept, shape (outputs,), that minimises the loss of the rows at `row_indices`.

    The loss includes any offsets in `training_data`.
    """
    block, family = training_data.block, training_data.family
    target, weights = block.target[row_indices], None if block.weights is None else block.weights[row_indices]
    if family.has_score_per_class:
        class_weights = np.bincount(target.astype(np.intp), weights, training_data.output_count)
        return np.log(np.maximum(class_weights / class_weights.sum(), 1e-9))
    if family.quantile:
        residuals = target if block.offset is None else target - block.offset[row_indices]
        return np.quantile(residuals, [family.quantile], weights=weights, method="inverted_cdf")
    mean = np.average(target, weights=weights)
    if not family.is_least_squares:  # the target of these rows may be all 0 or all 1
        mean = np.clip(mean, 1e-9 * np.abs(block.target).max(), family.mean_range[1] - 1e-9)
    intercept = family.link.forward(np.array([mean]))
    if block.offset is None:
        return intercept
    offset = block.offset[row_indices]
    intercept = intercept - np.average(offset, weights=weights)
    for _ in range(0 if family.is_least_squares else _MAX_INTERCEPT_ITERATIONS):
        gradient, curvature = (
            np.average(derivative(target, intercept + offset), weights=weights)
            for derivative in (family.compute_gradient, family.compute_curvature)
        )
        if not abs(gradient) > 1e-10 * curvature:
            break
        intercept -= gradient / max(curvature, abs(gradient))  # a Newton step of at most 1
    return intercept
