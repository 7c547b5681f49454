"""Chart source for a job."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from app.web.charts.registry import ChartNotApplicableError, ChartSource, Family
from engine.experiments.spec import CompareResult, CurveResult


@dataclass(frozen=True)
class JobChartSource(ChartSource):
    """A job's serialised result and its cost by epoch, for its charts."""

    family: ClassVar[Family] = "jobs"
    kind: str
    status: str
    result: dict[str, Any] | None
    epochs: list[int]
    costs: list[float]

    @cached_property
    def comparison(self) -> CompareResult:
        """The parsed result of a `compare` job."""
        return CompareResult.model_validate(self._require_result("compare"), extra="ignore")

    @cached_property
    def curve(self) -> CurveResult:
        """The parsed result of a `curve` job."""
        return CurveResult.model_validate(self._require_result("curve"))

    def _require_result(self, kind: str) -> dict[str, Any]:
        """Return the job's result. Raise `ChartNotApplicableError` if it has none or isn't a `kind` job."""
        if self.kind != kind:
            raise ChartNotApplicableError(
                f"This plot requires a `{kind}` job, and this job's kind is `{self.kind}`."
            )
        if self.result is None:
            raise ChartNotApplicableError(f"The job has no result to plot: its status is `{self.status}`.")
        return self.result
