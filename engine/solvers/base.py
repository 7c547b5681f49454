"""The objective that every linear solver minimises, and the solvers' input and result types.

    J(θ) = Σ wᵢ·lossᵢ(θ) / Σ wᵢ  +  λ·[ l1_ratio·Σ|βⱼ| + (1 − l1_ratio)/2·Σβⱼ² ]

βⱼ is θⱼ times the scale of term j: its weighted population standard deviation over the training rows if
`standardize` applies to the term, otherwise 1. Outside a solver θ is always in the original units of the
data, with shape (1 + terms, outputs). Row 0 is the intercept, which is 0 in a model without one.

`Problem.prior_precisions` adds Σ pⱼθⱼ² / (2·Σ wᵢ), at every λ including 0: a Gaussian prior on single terms,
with variance dispersion / pⱼ in the data's units. Gradient descent does not support it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from engine.core.arrays import Floats, Mask
from engine.core.progress import ProgressCallback, ignore_progress
from engine.data.design_matrix import EncodedBlock, FoldIds, TermMetadata
from engine.data.shards import Shards
from engine.glm.family import Family


@dataclass(frozen=True)
class Problem:
    """The encoded data, family and options of a GLM fit, excluding the penalty and the training folds."""

    blocks: Shards[EncodedBlock]
    terms: TermMetadata
    family: Family
    shard_row_counts: Sequence[int]
    fold_count: int = 1
    output_count: int = 1  # the number of classes for a multinomial, otherwise 1
    has_intercept: bool = True
    standardize: bool = True
    shrinks_separated: bool = False  # whether an unpenalised Newton fit bounds separated coefficients
    seed: int = 0
    on_progress: ProgressCallback = ignore_progress
    # By training set, pⱼ for each term: 0 leaves it unpenalised, and infinity fixes its θ at 0.
    prior_precisions: Mapping[FoldIds, Floats] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        """The total number of rows in all shards."""
        return sum(self.shard_row_counts)

    def get_prior_precisions(self, fold_ids: FoldIds) -> Floats:
        """Return each term's prior precision on the training set `fold_ids`; zeros if it has no prior."""
        return self.prior_precisions.get(fold_ids, np.zeros(len(self.terms)))


@dataclass(frozen=True)
class Penalty:
    """An elastic net penalty: ridge at `l1_ratio` 0, lasso at 1."""

    strength: float = 0.0  # λ
    l1_ratio: float = 0.0

    @property
    def l1(self) -> float:
        """The coefficient of the L1 term: λ·`l1_ratio`."""
        return self.strength * self.l1_ratio

    @property
    def l2(self) -> float:
        """The coefficient of the L2 term: λ·(1 − `l1_ratio`)."""
        return self.strength * (1 - self.l1_ratio)

    def compute_cost(self, beta: Floats) -> float:
        """Return the elastic net penalty l1·Σ|β| + l2·Σβ²/2 of the standardised coefficients `beta`.

        `beta` excludes the intercept.
        """
        return float(self.l1 * abs(beta).sum() + self.l2 * (beta * beta).sum() / 2)


@dataclass(frozen=True)
class NullDerivatives:
    """Per-term derivatives of the mean loss in β at the intercept-only fit. They determine the λ grid."""

    # Absolute value, maximised over the outputs. All β are 0 while λ·l1_ratio exceeds every entry.
    gradient: Floats
    curvature: Floats  # the Hessian's diagonal


@dataclass(frozen=True)
class ValidationMonitor:
    """The validation metric that an iterative solver evaluates after each epoch."""

    compute_score: Callable[[Floats], float]  # takes θ
    higher_is_better: bool


@dataclass(frozen=True)
class SolverResult:
    """The coefficients, cost history and convergence diagnostics of one fit."""

    theta: Floats
    costs: Sequence[float]  # J at the start, then after each epoch or iteration
    converged: bool  # the optimality conditions hold at `theta`
    validation_scores: Sequence[float] = ()  # the validation metric for each entry of `costs`
    best_epoch: int | None = None
    # The next four are for unpenalised fits. Masks have one entry per term, excluding the intercept.
    aliased: Mask | None = None
    separated: Mask | None = None
    variances: Floats | None = None  # of each θ at dispersion 1, if the solver computes them
    null_intercepts: Floats | None = None  # of the intercept-only model, if the solver computes them
    shrunk_direction_count: int = 0  # the separating directions along which a prior bounds θ
    at_bound: Mask | None = None  # the terms that a sign constraint fixes at 0. They are `aliased` too
    stopped_early: bool = False  # not converged only because early stopping selected an earlier θ


@dataclass(frozen=True)
class PathResult:
    """The fits of several training sets at several λ."""

    thetas: Floats  # (sets, lambdas, 1 + terms, outputs)
    converged: Mask  # (sets, lambdas)


class Solver(Protocol):
    """A minimiser of J. It is constructed from a `Problem`, so that it can cache statistics between calls."""

    def compute_null_derivatives(self, fold_ids: FoldIds) -> NullDerivatives:
        """Return the mean loss's gradient and Hessian diagonal at the intercept-only fit on `fold_ids`."""

    def fit_paths(self, training_sets: Sequence[FoldIds], lambdas: Floats, l1_ratio: float) -> PathResult:
        """Return the regularisation path of each of `training_sets`, which are tuples of fold IDs.

        `lambdas` are descending penalty strengths, and may be [0]. `l1_ratio` is the L1 fraction of the
        penalty.
        """

    def fit(
        self,
        fold_ids: FoldIds,
        penalty: Penalty,
        initial_theta: Floats | None = None,
        validation_monitor: ValidationMonitor | None = None,
    ) -> SolverResult:
        """Minimise the mean loss plus `penalty` on the rows in `fold_ids`.

        An iterative solver may start at `initial_theta`, and score each epoch with `validation_monitor`.
        """
