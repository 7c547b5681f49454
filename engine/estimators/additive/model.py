"""`AdditiveModel`, one training set's fit, and `AdditiveProblem`, which fits it from a `TrainingContext`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from engine.core.arrays import ALL_ROWS, Floats, Integers
from engine.core.parallel import limit_blas_threads
from engine.core.progress import ProgressCallback, ignore_progress
from engine.data.design_matrix import DesignMatrix, EncodedBlock, FoldIds
from engine.data.sampling import sample_indices
from engine.data.shards import Shards, get_shard, require_memory
from engine.estimators.additive.axes import choose_axes, locate_rows
from engine.estimators.additive.document import AdditiveDocument, Axis, TermTable
from engine.estimators.additive.estimator import AdditiveEstimator
from engine.estimators.additive.fit import MAX_JOINT_PARAMETERS, Solution, fit_terms
from engine.estimators.additive.hessian_sample import choose_sample_size
from engine.estimators.additive.monotone import constrain_solution, remove_violations
from engine.estimators.additive.objective import MAX_NODE_GRAM_VALUES
from engine.estimators.additive.pair_search import VariablePair
from engine.estimators.additive.passes import (
    CellLayout,
    ScoreTables,
    compute_rank_fraction,
    sum_cell_weights,
)
from engine.estimators.additive.priors import BASE, Term
from engine.estimators.additive.training_set import TrainingSet
from engine.estimators.family_document import serialize_family
from engine.estimators.linear.inference import estimate_null_intercepts
from engine.features.encoder import Encoder
from engine.glm.family import Family
from engine.preprocessing.context import TrainingContext, split_by_shard
from engine.solvers.base import Problem
from engine.solvers.target_summary import TargetSummary
from engine.spec.additive import AUTO_PAIR_COUNT, AdditiveSpec
from engine.spec.family import FamilySpec

_MAX_KNOT_SAMPLE_SIZE, _KNOT_SAMPLE_VALUES = 30_000, 4_000_000
# A shape's strength is its variance times the information. Smoothing may miss a shape of the first strength,
# and a fitted shape of the second has clearly been detected.
_UNDETECTABLE_STRENGTH, _DETECTED_STRENGTH = 10.0, 20.0
# Of the Hessian's size, at the peak: the running sum, the chunks' sums in progress, and the posterior.
_HESSIAN_COPIES = 6
_SAMPLE_COPIES = 2  # the shards' samples for the Hessian, and their concatenation


@dataclass(frozen=True)
class AdditiveModel:
    """A fitted additive model. It implements `ModelSet` for that one model."""

    axes: list[Axis]  # only those that a term uses
    term_axes: list[list[int]]
    tables: ScoreTables  # each term has a training mean of 0
    weights: Floats  # by cell: its fraction of the training weight
    std_errors: Floats | None  # shaped like `tables.values`
    costs: list[float]  # the mean training loss at the start, and after each iteration
    converged: bool

    def __len__(self) -> int:
        """Return 1: as a `ModelSet`, this is a single model."""
        return 1

    def compute_scores(self, design: DesignMatrix, row_selector: slice | Integers = ALL_ROWS) -> Floats:
        """Return the link-scale scores, without offsets, of the rows of `design` in `row_selector`.

        `design` has ordinal coding. The shape is (rows[, classes]).
        """
        positions = locate_rows(self.axes, design, row_selector, np.float64, range(len(self.axes)))
        return self.tables.compute_scores(positions, None)

    def predict_expected_values(
        self, block: EncodedBlock, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Return the predicted means of the rows of `block` in `row_selector`, offsets included.

        The shape is (1, rows[, classes]).
        """
        scores = self.compute_scores(block.design, row_selector)
        return self.tables.family.compute_mean(
            scores if block.offset is None else scores + block.offset[row_selector]
        )[None]

    def to_estimator(self) -> AdditiveEstimator:
        """Convert this fit to a serialisable `AdditiveEstimator`. `std_errors` must not be None."""
        assert self.std_errors is not None
        tables, family = self.tables, self.tables.family
        terms = [
            TermTable.model_construct(
                axes=axes,
                values=tables.values[:, cell_slice].tolist(),
                std_errors=_round_to_significant_digits(self.std_errors[:, cell_slice]).tolist(),
                weights=_round_to_significant_digits(self.weights[cell_slice]).tolist(),
            )
            for axes, cell_slice in zip(self.term_axes, tables.layout.slices, strict=True)
        ]
        return AdditiveEstimator(
            AdditiveDocument.model_validate(
                {
                    "kind": "additive",
                    **serialize_family(family),
                    "intercepts": tables.intercepts.tolist(),
                    "axes": self.axes,
                    "terms": terms,
                }
            )
        )


class AdditiveProblem:
    """The data and options common to the fits of one `TrainingContext`. `fit_model` is thread-safe."""

    def __init__(
        self,
        context: TrainingContext,
        encoder: Encoder,
        blocks: Shards[EncodedBlock],
        family: Family,
        model: AdditiveSpec | None = None,
    ) -> None:
        """Resolve the options in `model`, check the memory limit, and summarise the target of `context`.

        `blocks` has all rows, encoded by the ordinal `encoder`, and `family` defines the loss. Without
        `model`, pairs are selected automatically and the link is that of `family`.
        """
        self._context, self._encoder, self._blocks = context, encoder, blocks
        self._is_link_auto = model is not None and model.link == "auto"
        self._pairs = _resolve_pairs(model or AdditiveSpec(kind="additive"), context, encoder)
        self._options_json = (model or AdditiveSpec(kind="additive")).model_dump_json(
            exclude=set(FamilySpec.model_fields)
        )
        target_encoding = context.target_encoding
        output_count = len(target_encoding.classes) if target_encoding.is_per_class else 1
        self.bytes_per_fit = _estimate_fit_bytes(
            encoder, context.row_summary.row_count, output_count, bool(self._pairs)
        )
        require_memory(blocks, self.bytes_per_fit, "An additive model's Hessian", "fewer features or classes")
        fold_count = len(context.fold_assignment.fold_ids)
        self.linear_problem = Problem(
            blocks, encoder.terms, family, context.row_summary.shard_sizes, fold_count, output_count
        )
        self._target_summary = TargetSummary.from_problem(self.linear_problem)

    def get_or_fit_model(
        self, fold_ids: FoldIds, on_progress: ProgressCallback = ignore_progress, with_std_errors: bool = True
    ) -> AdditiveModel:
        """Return the model of the rows in `fold_ids` from the context's `fit_cache`, or fit and cache it.

        A cached model without standard errors is refitted if `with_std_errors`. `on_progress` is called only
        during a fit.
        """
        context = self._context
        if context.fit_cache is None:
            return self.fit_model(fold_ids, on_progress, with_std_errors)
        cache_key = (
            self._options_json,
            frozenset(context.spec.model.monotone_signs.items()),
            self._encoder.model_dump_json(),
            context.target_encoding.transform,
            np.packbits(np.isin(context.fold_assignment.fold_id, fold_ids)).tobytes(),
        )
        model: AdditiveModel | None = context.fit_cache.get((cache_key, self.linear_problem.family))
        if model is None or (with_std_errors and model.std_errors is None):
            model = self.fit_model(fold_ids, on_progress, with_std_errors)
            context.fit_cache[cache_key, model.tables.family] = model
        return model

    @limit_blas_threads()
    def fit_model(
        self, fold_ids: FoldIds, on_progress: ProgressCallback = ignore_progress, with_std_errors: bool = True
    ) -> AdditiveModel:
        """Fit an additive model to the rows in `fold_ids`, with standard errors if `with_std_errors`.

        No other row affects the knots, the smoothing or the pairs. `on_progress` receives each iteration's
        number and mean loss.
        """
        context = self._context
        shard_fold_ids = split_by_shard(context.fold_assignment.fold_id, context.row_summary.shard_sizes)
        shard_bounds = np.cumsum([0, *(np.isin(ids, fold_ids).sum() for ids in shard_fold_ids)]).tolist()
        *shard_starts, row_count = shard_bounds
        sample, bounds = self._sample_numbers(fold_ids, row_count, shard_starts)
        axis_set = choose_axes(self._encoder, list(sample), bounds, row_count, bool(self._pairs))
        training_set = TrainingSet.from_blocks(
            self._blocks, fold_ids, shard_bounds, axis_set.axes, self.linear_problem.family
        )
        total_weight = float(self._target_summary.sums[list(fold_ids), 0].sum())
        with np.errstate(all="ignore"):  # the line search rejects a step that overflows
            solution = fit_terms(
                training_set,
                self._encoder,
                axis_set,
                estimate_null_intercepts(self._target_summary, fold_ids),
                self._pairs,
                lambda losses: on_progress({"epoch": len(losses) - 1, "cost": losses[-1] / total_weight}),
                self._is_link_auto,
            )
            if signs := self._encoder.key_by_number_index(self._context.spec.model.monotone_signs):
                solution = constrain_solution(solution, axis_set.axes, signs)
        model = _build_additive_model(solution, axis_set.axes, total_weight, with_std_errors)
        remove_violations(model.tables, model.weights, model.term_axes, model.axes, signs)
        return model

    def _sample_numbers(
        self, fold_ids: FoldIds, row_count: int, shard_starts: Sequence[int]
    ) -> tuple[Floats, Floats]:
        """Return a row sample of the numeric variables in `fold_ids`, and their minima and maxima.

        The folds have `row_count` rows, and `shard_starts` has each shard's first index among them. The
        results have the shapes (variables, sampled rows) and (variables, 2).
        """
        sample_size = min(_MAX_KNOT_SAMPLE_SIZE, _KNOT_SAMPLE_VALUES // max(len(self._encoder.numbers), 1))
        indices = sample_indices(row_count, sample_size, 0)
        indices_by_shard = np.split(indices, np.searchsorted(indices, shard_starts[1:]))
        local_indices = [
            shard_indices - shard_start
            for shard_indices, shard_start in zip(indices_by_shard, shard_starts, strict=True)
        ]
        samples, bounds = zip(
            *self._blocks.derive_shards(partial(_sample_shard_numbers, fold_ids), local_indices).map_shards(
                get_shard
            ),
            strict=True,
        )
        minima, maxima = np.array(bounds).transpose(1, 0, 2)
        return np.hstack(samples), np.column_stack([np.fmin.reduce(minima), np.fmax.reduce(maxima)])


def _sample_shard_numbers(fold_ids: FoldIds, block: EncodedBlock, indices: Integers) -> tuple[Floats, Floats]:
    """Return the numeric variables of `block` at `indices`, which count only its rows in `fold_ids`.

    Also return each variable's minimum and maximum in those folds. The shapes are (variables, indices) and
    (2, variables).
    """
    row_indices, dense_columns = np.flatnonzero(block.get_fold_mask(fold_ids)), block.design.dense
    sample, bounds = np.empty((len(dense_columns), len(indices))), np.empty((2, len(dense_columns)))
    for index, column in enumerate(dense_columns):
        values = column if len(row_indices) == len(column) else column[row_indices]
        sample[index] = values[indices]
        bounds[:, index] = np.fmin.reduce(values, initial=np.nan), np.fmax.reduce(values, initial=np.nan)
    return sample, bounds


def _resolve_pairs(
    model: AdditiveSpec, context: TrainingContext, encoder: Encoder
) -> int | list[VariablePair]:
    """Return `model.pairs` as a maximum pair count, or as pairs of indices of the variables of `encoder`.

    Names are matched against the columns of `context`. A date column expands to all its date parts.
    """
    if not isinstance(model.pairs, list):
        return AUTO_PAIR_COUNT if model.pairs == "auto" else model.pairs
    column_names = [variable.column for variable in (*encoder.numbers, *encoder.categories)]
    pairs = {
        (min(indices), max(indices))
        for names in model.match_pairs(context.schema.columns)
        for indices in product(
            *([index for index, column in enumerate(column_names) if column == name] for name in names)
        )
        if indices[0] != indices[1]
    }
    return sorted(pairs) or 0


def _estimate_fit_bytes(encoder: Encoder, row_count: int, output_count: int, has_pairs: bool) -> int:
    """Return the estimated peak memory of one fit's Hessian, posterior and row sample, in bytes.

    The fit has the variables of `encoder`, `row_count` rows, `output_count` scores per row and, if
    `has_pairs`, pairwise interactions. The encoded rows are not included.
    """
    variable_count = len(encoder.numbers) + len(encoder.categories)
    node_count = 65 * len(encoder.numbers) + sum(len(category.levels) + 1 for category in encoder.categories)
    parameter_count = int(MAX_JOINT_PARAMETERS / output_count ** (1 / 3)) + variable_count
    if not (has_pairs and variable_count > 1):
        parameter_count = min(parameter_count, node_count)
    axis_count = variable_count * (3 if has_pairs else 1)
    sample_bytes = 4 * axis_count * choose_sample_size(row_count, axis_count)
    hessian_element_count = _HESSIAN_COPIES * output_count * parameter_count**2
    node_gram_element_count = min(output_count * node_count**2, MAX_NODE_GRAM_VALUES)
    return 8 * (hessian_element_count + node_gram_element_count) + _SAMPLE_COPIES * sample_bytes


def _build_additive_model(
    solution: Solution, axes: Sequence[Axis], total_weight: float, with_std_errors: bool
) -> AdditiveModel:
    """Convert `solution` to an `AdditiveModel`, moving each term's training mean into the intercept.

    Unused `axes` are dropped. `total_weight`, the sum of the training weights, normalises the cell weights
    and the losses. Standard errors are computed only if `with_std_errors`.
    """
    objective, posterior = solution.objective, solution.posterior
    training_set, uncentred_tables = objective.training_set, objective.build_tables(solution.theta)
    source_weights = (
        training_set.sum_rows(partial(sum_cell_weights, objective.layout), objective.layout.axis_indices)
        / total_weight
    )
    terms = objective.terms
    term_order = sorted(range(len(terms)), key=lambda index: (len(terms[index].axes), terms[index].axes))
    used_axis_indices = sorted({axis for term in terms for axis in term.axes})
    term_axes = [[used_axis_indices.index(axis) for axis in terms[index].axes] for index in term_order]
    layout = CellLayout.from_axes(term_axes, [training_set.node_counts[axis] for axis in used_axis_indices])
    intercepts, weights = uncentred_tables.intercepts.copy(), np.zeros(layout.size)
    values, std_errors = np.zeros((2, len(intercepts), layout.size))
    for index, cell_slice in zip(term_order, layout.slices, strict=True):
        term, source_slice = terms[index], objective.layout.slices[index]
        weights[cell_slice] = source_weights[source_slice].clip(0, 1)
        means = uncentred_tables.values[:, source_slice] @ weights[cell_slice]
        intercepts += means
        values[:, cell_slice] = uncentred_tables.values[:, source_slice] - means[:, None]
        if term.kind == "levels":  # as in the other terms, a level without rows has the mean effect
            values[:, cell_slice] *= weights[cell_slice] > 0
        if with_std_errors:
            coefficient_slice = objective.slices[index]
            variances = (
                posterior.variances[:, coefficient_slice] * term.active_noise_ratios
                if term.kind == "levels"
                else np.array(
                    [
                        _compute_cell_variances(term, root[coefficient_slice], weights[cell_slice])
                        for root in posterior.roots
                    ]
                )
            )
            if term.kind == "number":
                shrinkages = (
                    posterior.variances[:, coefficient_slice] * posterior.precisions[coefficient_slice]
                )
                variances += _compute_smoothing_variances(term, shrinkages, solution.information)
            std_errors[:, cell_slice] = np.sqrt(variances * compute_rank_fraction(len(intercepts)))
    return AdditiveModel(
        [axes[axis] for axis in used_axis_indices],
        term_axes,
        ScoreTables(training_set.family, layout, intercepts, values),
        weights,
        std_errors if with_std_errors else None,
        [loss / total_weight for loss in solution.losses],
        solution.converged,
    )


def _compute_cell_variances(term: Term, covariance_root: Floats, weights: Floats) -> Floats:
    """Return the posterior variance of each table entry of `term`, centred under the cell `weights`.

    `covariance_root` is R such that R·Rᵀ is the covariance of the fitted coefficients, before scaling by
    `term.noise_ratios`. A basis function that is not fitted contributes its prior variance.
    """
    directions = term.expand_coefficients(np.diag(np.sqrt(term.active_noise_ratios)))
    directions -= (directions @ weights)[:, None]
    inactive_variances = term.prior_variances.copy()
    inactive_variances[term.active] = 0
    first_squares, second_squares = (
        term.functions[0] ** 2,
        term.functions[1] ** 2 if term.kind == "pair" else np.ones((1, 1)),
    )
    prior_variances = (
        first_squares
        @ inactive_variances.reshape(first_squares.shape[1], second_squares.shape[1])
        @ second_squares.T
    )
    variances: Floats = (covariance_root @ covariance_root.T @ directions * directions).sum(axis=0).clip(
        0
    ) + prior_variances.ravel()
    return variances


def _compute_smoothing_variances(term: Term, shrinkages: Floats, information: float) -> Floats:
    """Return the variance that uncertain smoothing adds to the one-variable `term`: shape (outputs, cells).

    The posterior of a term that is shrunk to 0 is too narrow. The result is the mean squared bias of an
    effect too small to detect at the Fisher `information`, and it decreases to 0 as the fitted effect grows.
    `shrinkages`, shape (outputs, coefficients), has the fraction by which each coefficient is shrunk.
    """
    bias_fractions = np.ones((len(shrinkages), term.spectra.shape[1]))
    bias_fractions[:, term.active] = shrinkages
    fitted_strengths = information * (term.coefficients**2).sum(axis=1, keepdims=True)
    missed_strengths = _UNDETECTABLE_STRENGTH * (1 - fitted_strengths / _DETECTED_STRENGTH).clip(0)
    direction_variances = missed_strengths / information * term.spectra[BASE]
    variances: Floats = (bias_fractions**2 * direction_variances) @ (term.functions[0] ** 2).T
    return variances


def _round_to_significant_digits(values: Floats) -> Floats:
    """Round non-negative `values` to 6 significant digits, which shortens the model file."""
    scales = 10.0 ** (5 - np.floor(np.log10(np.maximum(values, 1e-290))))
    rounded_values: Floats = np.round(values * scales) / scales
    return rounded_values
