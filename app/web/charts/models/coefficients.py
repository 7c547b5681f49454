"""The most important coefficients with 95% intervals, each scaled by its term's range for comparison."""

import altair as alt
import numpy as np

from app.core.formatting import format_number, select_top_terms
from app.web.charts import marks, theme
from app.web.charts.registry import ChartNotApplicableError, Options
from app.web.charts.sources.model import ModelChartSource
from engine.features.encoder import Encoder, VariableValues
from engine.spec.results import Coefficient

TOPIC = "importance"
_MAX_TERMS = 15


def build_figure(model: ModelChartSource, options: Options) -> theme.Figure:
    """Plot up to `_MAX_TERMS` nonzero coefficients of `model`, with their 95% confidence intervals.

    Each coefficient is multiplied by its term's range, so that their magnitudes are comparable. Raise
    `ChartNotApplicableError` if there is no nonzero coefficient other than the intercept.
    """
    if not model.has_coefficients:
        alternatives = "`tree` and `importance`" if model.has_tree_structure else "`importance`"
        alternatives = "`shapes` and `pairs`" if model.has_shapes else alternatives
        raise ChartNotApplicableError(
            f"This {model.predictor.estimator.kind} model has no coefficients. See {alternatives}."
        )
    term_ranges = _compute_term_ranges(model.predictor.encoder)
    nonzero_coefficients = [
        coefficient
        for coefficient in model.record.theta
        if coefficient.value and coefficient.term in term_ranges
    ]
    if not nonzero_coefficients:
        raise ChartNotApplicableError("Every coefficient but the intercept is zero.")
    top_coefficients = _select_top_coefficients(model, nonzero_coefficients, term_ranges)
    scaled_estimates = np.array(
        [[coefficient.value, coefficient.ci_low, coefficient.ci_high] for coefficient in top_coefficients],
        dtype=np.float64,
    ).T * [term_ranges[coefficient.term] for coefficient in top_coefficients]
    names = [
        coefficient.term if coefficient.class_ is None else f"{coefficient.term} [{coefficient.class_}]"
        for coefficient in top_coefficients
    ]
    layers = marks.build_estimate_layers(
        names,
        scaled_estimates[0],
        scaled_estimates[1],
        scaled_estimates[2],
        "θ × the term's range",
        options.width,
        highlight_mask=[coefficient.value < 0 for coefficient in top_coefficients],
        include_zero=True,
        texts=[format_number(coefficient.value, 3) for coefficient in top_coefficients],
    )
    note = "How far each term can move the score. θ itself is at the right."
    note += " Lines are 95% intervals." * bool(np.isfinite(scaled_estimates[1]).any())
    note += f" Shown: {len(top_coefficients)} of {len(nonzero_coefficients):,}." * (
        len(top_coefficients) < len(nonzero_coefficients)
    )
    return theme.Figure(
        alt.LayerChart(layer=[*layers, theme.build_vertical_line(0)]),
        "Coefficients",
        note,
        marks.compute_rows_height(len(top_coefficients)),
    )


def _compute_term_ranges(encoder: Encoder) -> dict[str, float]:
    """Estimate the range (max - min) of each term of `encoder` over the training ranges, keyed by term name.

    A level's indicator has the range 1. A word's range is its mean value in the texts that contain the word.
    """
    rng, range_fractions = np.random.default_rng(0), np.linspace(0, 1, 64)
    numeric_values = [
        numeric_input.minimum
        + (numeric_input.maximum - numeric_input.minimum)
        * np.r_[range_fractions, rng.permutation(range_fractions)]
        for numeric_input in encoder.numbers
    ]
    missing_indicators = [
        np.arange(2.0) for numeric_input in encoder.numbers if numeric_input.has_missing_indicator
    ]
    with np.errstate(all="ignore"):
        dense_terms = encoder.compute_dense_terms(VariableValues(numeric_values, missing_indicators, []), np)
    term_ranges = [float(np.ptp(values)) for values in dense_terms]
    for group in encoder.groups:
        group_range = 1.0 if group.number_index is None else float(np.ptp(numeric_values[group.number_index]))
        term_ranges += [group_range] * len(group.names)
    for text in encoder.texts:  # a term with this idf is in about exp(1 − idf) of the texts
        term_ranges += np.minimum(text.mean_array * np.exp(np.array(text.idf) - 1), 1).tolist()
    return dict(zip(encoder.terms.names, term_ranges, strict=True))


def _select_top_coefficients(
    model: ModelChartSource, coefficients: list[Coefficient], term_ranges: dict[str, float]
) -> list[Coefficient]:
    """Select up to `_MAX_TERMS` of `coefficients`, ranked by the importance of their features in `model`.

    Ties are ordered by |θ| times the term's entry in `term_ranges`. Magnitude is not the primary key, because
    a rare level's θ can be large.
    """
    terms, importances = model.predictor.encoder.terms, model.record.importances
    features_by_term = dict(zip(terms.names, terms.columns, strict=True))

    def get_sort_key(coefficient: Coefficient) -> tuple[float, float]:
        """Return the key that sorts `coefficient` by descending importance, then by descending effect size.

        The importance is the lowest among its term's features. The effect size is the coefficient's absolute
        value times the term's range.
        """
        return -min(importances.get(name, 0) for name in features_by_term[coefficient.term]), -abs(
            coefficient.value
        ) * term_ranges[coefficient.term]

    return select_top_terms(
        sorted(coefficients, key=get_sort_key),
        lambda coefficient: features_by_term[coefficient.term],
        _MAX_TERMS,
    )
