"""The held-out score and standard error of each candidate in a comparison, best first."""

import altair as alt
import numpy as np

from app.core.formatting import format_metric_name
from app.web.charts import marks, theme
from app.web.charts.registry import Options
from app.web.charts.sources.job import JobChartSource


def build_figure(job: JobChartSource, options: Options) -> theme.Figure:
    """Plot the held-out score ± one standard error of each candidate of the comparison `job`."""
    comparison = job.comparison
    scored_candidates = [candidate for candidate in comparison.leaderboard if candidate.score is not None]
    scores = np.array([candidate.score for candidate in scored_candidates])
    std_errors = np.array([candidate.std_error for candidate in scored_candidates], dtype=np.float64)
    layers = marks.build_estimate_layers(
        [candidate.label for candidate in scored_candidates],
        scores,
        scores - std_errors,
        scores + std_errors,
        f"held-out {format_metric_name(comparison.metric)}",
        options.width,
        highlight_mask=[candidate.label == comparison.best_label for candidate in scored_candidates],
    )
    note = f"{marks.describe_metric_direction(comparison.metric)} The winner is orange."
    if np.isfinite(std_errors).any():
        note += " Lines are one standard error."
    return theme.Figure(
        alt.LayerChart(layer=layers), "Leaderboard", note, marks.compute_rows_height(len(scored_candidates))
    )
