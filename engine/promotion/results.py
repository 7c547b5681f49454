"""The results of comparing a candidate with the live model."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.core.base_schema import Document
from engine.metrics.registry import METRICS

# A candidate is rejected if it is worse by more than this many standard errors, and by more than this
# fraction of the live model's loss. An out-of-fold fit has fewer rows than the final fit, so
# the first condition alone rejects valid candidates too often: see benchmarks/promotion.py.
MAX_STANDARD_ERRORS = 2.0
MIN_RELATIVE_DEFICIT = 0.02


class ScoreComparison(Document):
    """The scores of a candidate and of the live model, on the live model's metric."""

    metric: str
    candidate: float
    live: float
    std_error: float
    """The standard error of their difference: paired on new rows, and unpaired for validation scores."""
    rows: int
    """The number of new rows that both models were scored on, or 0 if these are their validation scores."""

    @property
    def deficit(self) -> float:
        """The amount by which the candidate's score is worse than the live model's; negative if better."""
        return (self.live - self.candidate) * (1 if METRICS[self.metric].higher_is_better else -1)

    @property
    def is_candidate_worse(self) -> bool:
        """Whether the candidate's score is significantly worse than the live model's.

        `deficit` must exceed both `MAX_STANDARD_ERRORS` standard errors and `MIN_RELATIVE_DEFICIT` times the
        live model's loss.
        """
        live_loss = 1 - self.live if METRICS[self.metric].higher_is_better else self.live
        return self.deficit > max(MAX_STANDARD_ERRORS * self.std_error, MIN_RELATIVE_DEFICIT * live_loss)

    def format_scores(self) -> str:
        """Format the metric, both scores and the standard error for a message."""
        return (
            f"{self.metric} is {self.candidate:.4g} against the live version's {self.live:.4g}, with "
            f"{'a paired' if self.rows else 'an unpaired'} standard error of {self.std_error:.2g}"
        )


@dataclass(frozen=True)
class DataFailure:
    """A failed check of the new rows in the segments `segment_indices`."""

    segment_indices: Sequence[int]
    description: str


@dataclass(frozen=True)
class Assessment:
    """The results of a training job's data checks, and of comparing its candidate with the live model."""

    correlation: float | None
    """The rank correlation of the two models' predictions, if it is defined."""
    data_failures: Sequence[DataFailure] = ()
    comparison: ScoreComparison | None = None
    """On the new rows. None if too few of them could be scored."""
    scored_row_count: int = 0
    """The number of new rows that both models could be scored on."""
