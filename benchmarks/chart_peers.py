"""The closest matplotlib equivalents of Fitwell's charts, and a report of them with a statsmodels summary.

Dataset charts read their columns from a Parquet file. Model charts receive precomputed predictions.
"""

import io

import numpy as np

_MAX_POINTS = 2_000


def render_figure(image_format, plot_function, *arguments):
    """Return the figure that `plot_function(axes, *arguments)` draws, as `image_format` bytes.

    It has the size of Fitwell's charts: a PNG is 1,040 pixels wide.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((5.2, 3.3), dpi=200)
    axes = figure.subplots()
    axes.set(title="Title", xlabel="across", ylabel="upward")
    plot_function(axes, *arguments)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(file := io.BytesIO(), format=image_format)
    return file.getvalue()


def _read_columns(file, *columns):
    """Read `columns` (default: all) of the Parquet `file` with pandas."""
    import pandas as pd

    return pd.read_parquet(file, columns=list(columns) or None)


def plot_histogram(axes, file):
    """Plot on `axes` a 40-bin histogram of the column `count` of the Parquet `file`."""
    axes.hist(_read_columns(file, "count")["count"], 40)


def plot_scatter(axes, file):
    """Plot on `axes` the column `count` against `temp`, for `_MAX_POINTS` rows of the Parquet `file`."""
    table = _read_columns(file, "temp", "count")
    axes.plot(*table.sample(min(_MAX_POINTS, len(table))).to_numpy().T, ".", alpha=0.4)


def plot_box(axes, file):
    """Draw on `axes` box plots of the column `count` for 15 levels of `weather` in the Parquet `file`."""
    groups = dict(list(_read_columns(file, "weather", "count").groupby("weather")["count"])[:15])
    axes.boxplot(groups.values(), tick_labels=groups, showfliers=False, orientation="horizontal")


def plot_correlation(axes, file):
    """Draw on `axes` a heat map of the correlations of the Parquet `file`'s first 21 numeric columns.

    The correlations are computed for up to 300 columns, over a sample of a million cells.
    """
    table = _read_columns(file).select_dtypes("number").iloc[:, :300]
    correlations = table.sample(min(len(table), 1_000_000 // table.shape[1])).corr().iloc[:21, :21]
    axes.figure.colorbar(axes.imshow(correlations))
    axes.set_xticks(range(len(correlations)), correlations.columns)
    axes.set_yticks(range(len(correlations)), correlations.columns)


def plot_residuals(axes, target, predictions):
    """Plot on `axes` `target` − `predictions` against `predictions`, for the first `_MAX_POINTS` rows."""
    axes.plot(predictions[:_MAX_POINTS], (target - predictions)[:_MAX_POINTS], ".", alpha=0.4)


def plot_roc(axes, target, predictions):
    """Plot the ROC curve of the first `_MAX_POINTS` rows, with `target` above its median as positive."""
    from sklearn.metrics import roc_curve

    axes.plot(*roc_curve(target[:_MAX_POINTS] > np.median(target), predictions[:_MAX_POINTS])[:2])


def render_report(fit, chart_count):
    """Return HTML bytes with the statsmodels summary of `fit` and `chart_count` SVG charts.

    The first two are residual plots, and the remainder alternate between a bar chart and a line chart.
    """
    top_coefficients, line_coordinates = fit.params[:15], np.linspace(0, 1, 60)
    plots = [(plot_residuals, fit.model.endog, np.asarray(fit.fittedvalues))] * 2
    bar_and_line_plots = [
        (lambda axes: axes.barh(top_coefficients.index, top_coefficients),),
        (lambda axes: axes.plot(line_coordinates, line_coordinates),),
    ]
    plots += [bar_and_line_plots[index % 2] for index in range(chart_count - 2)]
    return fit.summary().as_html().encode() + b"".join(render_figure("svg", *plot) for plot in plots)
