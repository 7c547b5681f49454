"""The training cost by epoch of the job's current or last fit."""

from app.core.formatting import format_number
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.job import JobChartSource


def build_figure(job: JobChartSource, options: Options) -> theme.Figure:
    """Plot the training cost by epoch, from the progress that `job` has reported.

    Raise `ChartNotApplicableError` if it has reported no epoch.
    """
    if not job.epochs:
        raise ChartNotApplicableError(
            "This job has reported no epochs. Only iterative solvers report a cost per epoch."
        )
    lines = marks.build_epoch_line(job.epochs, job.costs, "training cost")
    return theme.Figure(
        lines, "Cost by epoch", f"{format_number(job.costs[-1], 6)} at epoch {job.epochs[-1]:,}."
    )
