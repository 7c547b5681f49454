"""The objective J of one fit (see `engine.solvers.base`), and the iterates at which it is evaluated."""

from dataclasses import dataclass

import numpy as np

from engine.core.arrays import Floats, Integers, Mask
from engine.data.design_matrix import FoldIds
from engine.data.shards import Shards
from engine.solvers.newton.data_passes import FitCoroutine, await_request
from engine.solvers.newton.pass_requests import GradientRequest
from engine.solvers.newton.prepared_shard import PreparedShard


@dataclass(frozen=True)
class Iterate:
    """A flat θ with its mean loss and gradient. These exclude the penalty, so they are valid for any λ."""

    theta: Floats
    loss: float
    gradient: Floats


@dataclass(frozen=True)
class Subsample:
    """In-memory rows whose mean Hessian approximates that of the full training set."""

    shards: Shards[PreparedShard]
    total_weight: float


@dataclass(frozen=True)
class Objective:
    """J(θ) = mean loss + Σ l1·|θ| + Σ l2·θ²/2, for one training set and penalty, over flat θ."""

    fold_ids: FoldIds
    total_weight: float  # Σw
    free_mask: Mask  # the other entries of θ are fixed at 0
    l1: Floats  # per entry of θ, including its term's scale
    l2: Floats
    is_convex: bool
    group_starts: Integers  # within one output's entries: each coded group's start, then the last one's end
    subsample: Subsample | None
    is_penalised: bool  # whether λ > 0, so that every term is penalised and none can diverge
    max_hessian_rank: int  # rows × outputs
    has_explicit_hessian: bool = True  # if False, conjugate gradients compute each step without forming it
    has_sparse_terms: bool = False
    min_cost_scale: float = 0.0  # tolerances are relative to max(cost, min_cost_scale)
    perfect_fit_cost: float = 0.0  # below this the classes are fully separated and the optimum is infinite

    def evaluate_loss(self, theta: Floats) -> FitCoroutine[Iterate]:
        """Compute the mean loss and its gradient at `theta` in one data pass."""
        request = GradientRequest(self.fold_ids, theta, is_deferrable=self.has_sparse_terms)
        means = (yield from await_request(request)) / self.total_weight
        return Iterate(theta, float(means[0]), means[1:])

    def compute_cost(self, iterate: Iterate) -> float:
        """Return the mean loss of `iterate` plus the L1 and L2 penalties of its θ."""
        return iterate.loss + float(
            self.l1 @ np.abs(iterate.theta) + (self.l2 * iterate.theta) @ iterate.theta / 2
        )

    def compute_smooth_gradient(self, iterate: Iterate) -> Floats:
        """Return the gradient of the mean loss plus the L2 penalty at `iterate`, without the L1 penalty."""
        return iterate.gradient + self.l2 * iterate.theta

    def predict_decrease(self, iterate: Iterate, step: Floats) -> float:
        """Return the cost decrease for `step` from `iterate`, with the loss and the L2 penalty linearised."""
        if not self.l1.any():
            return -float(self.compute_smooth_gradient(iterate) @ step)
        indices = np.flatnonzero(step != 0)
        return float(
            compute_linear_decrease(
                iterate.theta[indices],
                step[indices],
                iterate.gradient[indices],
                self.l1[indices],
                self.l2[indices],
            )
        )


def compute_linear_decrease(theta: Floats, step: Floats, gradient: Floats, l1: Floats, l2: Floats) -> Floats:
    """Return the cost decrease that a first-order model predicts for `step` from `theta`.

    It is −(`gradient` + `l2`·θ)ᵀstep − `l1`ᵀ(|θ + step| − |θ|), summed over the last axis. `gradient` is that
    of the loss, and `l1` and `l2` are per-coefficient penalties.
    """
    new_theta = theta + step
    # Where the sign is unchanged, avoid subtracting absolute values: cancellation would lose a small step.
    abs_change = np.where(theta * new_theta > 0, np.sign(theta) * step, np.abs(new_theta) - np.abs(theta))
    decrease: Floats = -np.vecdot(gradient + l2 * theta, step) - np.vecdot(l1, abs_change)
    return decrease
