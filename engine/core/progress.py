"""Progress updates from a running fit to its caller."""

from collections.abc import Callable
from typing import Literal, TypedDict


class Progress(TypedDict, total=False):
    """An update with only the changed keys. Solvers send one per epoch, so callbacks must be cheap."""

    stage: Literal["reading", "encoding", "searching", "validating", "fitting", "scoring", "predicting"]
    candidate: str
    fold: int
    lambda_: float
    epoch: int
    cost: float
    fraction: float  # of the stage, from 0 to 1


ProgressCallback = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """Discard `progress`. This is the default callback."""
