"""The acceptance test and step reduction of a backtracking line search.

`predicted_decrease` is the gradient's estimate of the full step's cost decrease, and `cost_change` the actual
change at `step_size` times that step.
"""

import math

MAX_LINE_SEARCH_TRIALS = 60
_ARMIJO_FRACTION = 1e-4  # the fraction of the predicted decrease that a step must achieve


def is_decrease_sufficient(step_size: float, cost_change: float, predicted_decrease: float) -> bool:
    """Return whether the `cost_change` at `step_size` satisfies the Armijo condition.

    `predicted_decrease` is the cost decrease that the gradient predicts for the full step.
    """
    return cost_change <= -_ARMIJO_FRACTION * step_size * predicted_decrease


def reduce_step_size(step_size: float, cost_change: float, predicted_decrease: float) -> float:
    """Return the next step size of a backtracking line search, from 0.2 to 0.5 times `step_size`.

    It minimises the parabola with initial derivative −`predicted_decrease` and the value `cost_change` at
    `step_size`.
    """
    parabola_minimiser = (
        step_size * predicted_decrease / (2 * (cost_change + step_size * predicted_decrease))
        if math.isfinite(cost_change)
        else 0.0
    )
    return step_size * min(max(parabola_minimiser, 0.2), 0.5)
