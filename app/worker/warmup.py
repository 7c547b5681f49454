"""Warm-up fits on a small table, which make Numba compile or load its kernels before the first job.

`python -m app.worker.warmup` fills the kernel cache, for example when building an image.
"""

from collections.abc import Callable

import numpy as np
from numba.core import event

from engine.data.table import Table
from engine.estimators.base import WarmupSpec
from engine.estimators.registry import list_warmup_specs
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

# By step name, with the most commonly used first.
WARMUP_STEPS = {spec.name: spec for spec in list_warmup_specs()}


def _generate_table(warmup_spec: WarmupSpec) -> Table:
    """Return a seeded table of the size in `warmup_spec`: numbers, the category `group` and a target `y`."""
    rng = np.random.default_rng(0)
    *numbers, noise = rng.normal(size=(1 + warmup_spec.numeric_feature_count, warmup_spec.row_count))
    target = numbers[0] + 2 * noise > 0 if warmup_spec.is_classification else numbers[0] + noise
    return Table.from_arrays(
        {f"x{index}": values for index, values in enumerate(numbers)}
        | {"group": rng.choice(["a", "b", "c"], warmup_spec.row_count), "y": target}
    )


class CompilationListener(event.Listener):
    """Track "numba:compile" events, and call `callback` before each top-level compilation."""

    def __init__(self, callback: Callable[[], None] = lambda: None) -> None:
        self._callback = callback
        self._depth = 0

    @property
    def is_compiling(self) -> bool:
        """Whether a Numba compilation is in progress."""
        return self._depth > 0

    def on_start(self, _: event.Event) -> None:
        """Increment the nesting depth, and call the callback for a top-level compilation."""
        self._depth += 1
        if self._depth == 1:
            self._callback()

    def on_end(self, _: event.Event) -> None:
        """Decrement the nesting depth."""
        self._depth -= 1


def run_warmup_step(step: str, check_interrupt: Callable[[], None] = lambda: None) -> None:
    """Train the warm-up spec named `step` on a small generated table, so that Numba loads its kernels.

    `check_interrupt` is called frequently and may raise to abort. Kernels compiled by then stay cached.
    """
    warmup_spec = WARMUP_STEPS[step]
    spec = {
        "target": "y",
        "text": ["group"] if warmup_spec.has_text else [],
        "model": warmup_spec.model,
        "validation": {"folds": 2},
    }
    with event.install_listener("numba:compile", CompilationListener(check_interrupt)):
        train_model(
            _generate_table(warmup_spec), TrainingSpec.model_validate(spec), lambda _: check_interrupt()
        )


def run_all_warmup_steps() -> None:
    """Train every spec in `WARMUP_STEPS` on a small generated table, to fill Numba's kernel cache."""
    for step in WARMUP_STEPS:
        run_warmup_step(step)


if __name__ == "__main__":
    run_all_warmup_steps()
