"""Training cost and validation score by epoch, with the best epoch marked."""

from functools import partial

import altair as alt

from app.core.formatting import format_metric_name, format_numbers
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.spec.base import HasTrainingHistory

TOPIC = "convergence"


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot the training cost of `model` by epoch, with any validation score on a second y-axis.

    Raise `ChartNotApplicableError` if the model was not fitted iteratively.
    """
    history, spec = model.record.history, model.record.spec.model
    if not isinstance(spec, HasTrainingHistory) or len(history.epoch) < 2:
        raise ChartNotApplicableError(
            "This model was not fitted iteratively, so it has no cost history. "
            "To record one, train a linear model with the solver `batch_gd`, `sgd` or `minibatch`."
        )
    step_name = spec.step_name
    is_validated = any(score is not None for score in history.validation)
    build_line = partial(
        marks.build_epoch_line, history.epoch, step_name=step_name, include_zero=is_validated
    )
    layers = [build_line(history.cost, "training cost", titleColor=theme.PRIMARY_COLOR)]
    first_cost, last_cost = format_numbers([history.cost[0], history.cost[-1]], 6)
    note = f"The cost went from {first_cost} to {last_cost}."
    if is_validated:
        # The cost (such as MSE / 2) is not the metric, so a shared axis would falsely suggest overfitting.
        title = f"validation {spec.labels.history_validation_name or format_metric_name(model.metric)}"
        layers.append(
            build_line(history.validation, title, titleColor=theme.ACCENT_COLOR, orient="right", grid=False)
        )
        note += " Each line has its own axis."
    if history.best_epoch is not None:
        layers.append(theme.build_vertical_line(history.best_epoch))
        note += f" The dashed line marks the best {step_name}, {history.best_epoch:,}."
    return theme.Figure(
        alt.LayerChart(layer=layers).resolve_scale(y="independent"), f"Cost by {step_name}", note
    )
