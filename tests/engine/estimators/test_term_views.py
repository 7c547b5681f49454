"""Tests that the intercept plus the interpolated term views equals the model's score."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.interpolate import RegularGridInterpolator

from engine.data.shards import DataSource
from engine.data.table import Table
from engine.features.variables import extract_date_part
from engine.prediction.rate_tables import build_rate_tables
from tests.support.feature_tables import SKY, WIND, fit_table, generate_edge_case_data, get_predictor


def compute_node_positions(axis, columns):
    """Return each row's fractional index among the knots or levels of the term axis `axis`, shape (rows,).

    The index is computed from `columns` without the predictor. An unknown level or a missing number maps to
    the index after the last level or knot.
    """
    values = columns[axis.column]
    if axis.variable != axis.column:
        date_part = axis.variable.partition("(")[0]
        values = extract_date_part(Table.from_arrays(columns)[axis.column], date_part).values
    if axis.knots:
        return np.nan_to_num(np.interp(values, axis.knots, range(len(axis.knots))), nan=len(axis.knots))
    node_index_by_level = {level: node for node, level in enumerate(axis.levels)}
    node_index_by_level |= dict.fromkeys(axis.remaining_levels, len(axis.levels) - 1)
    labels = [
        "(missing)"
        if value is None or value != value
        else value
        if isinstance(value, str)
        else str(value).lower().removesuffix(".0")
        for value in values.tolist()
    ]
    return np.array([node_index_by_level.get(label, len(axis.levels)) for label in labels])


def assert_terms_reproduce_scores(predictor, columns):
    """Assert that interpolating the terms of `predictor` reproduces its scores for `columns`."""
    views, scores = predictor.bound_estimator.build_term_views(), []
    for intercept in views.intercepts:
        score = intercept.value + (np.log(columns[views.exposure]) if views.exposure else 0)
        for term in (term for term in views.terms if term.class_ == intercept.class_):
            grid = [np.arange(node_count) for node_count in np.shape(term.values)]
            node_positions = np.column_stack([compute_node_positions(axis, columns) for axis in term.axes])
            score = score + RegularGridInterpolator(grid, np.array(term.values))(node_positions)
        scores.append(score)
    expected = predictor.predict(Table.from_arrays(columns), explain=True).contributions.scores
    assert pytest.approx(expected, abs=1e-9) == np.squeeze(scores).T


def select_unpooled_rows(columns):
    """Return the rows of `columns` whose `shop` level is too frequent to be pooled with the rare levels."""
    mask = np.isin(columns["shop"], [f"s{index}" for index in range(1, 9)])
    return {name: values[mask] for name, values in columns.items()}


@pytest.mark.parametrize("name", ["additive", "poisson_additive", "class_additive"])
def test_terms_of_additive_model_reproduce_scores(name):
    assert_terms_reproduce_scores(get_predictor(name), select_unpooled_rows(generate_edge_case_data(seed=1)))


@pytest.mark.parametrize("target", ["y", "grade"])
def test_terms_of_linear_model_with_interactions_reproduce_scores(target):
    columns = generate_edge_case_data()
    interactions = [[WIND, "temp"], [SKY, "days"], [SKY, "open"], ["days", WIND]]
    features, model = ["temp", WIND, SKY, "open", "days"], {"penalty": "ridge", "lambda": 0.01}
    trained_model = fit_table(
        columns, target=target, features=features, interactions=interactions, model=model
    )
    assert_terms_reproduce_scores(trained_model.predictor, columns)


def test_term_views_of_polynomial_basis_match_function_at_knots():
    x = np.linspace(0, 2, 50)
    basis = [{"kind": "polynomial", "columns": ["x"], "degree": 2}]
    views = fit_table({"x": x, "y": 1 + x * x}, basis=basis).predictor.bound_estimator.build_term_views()
    ((axis,), values) = views.terms[0].axes, np.array(views.terms[0].values[:-1])
    assert axis.extrapolation == "basis"
    assert views.intercepts[0].value + values == pytest.approx(1 + np.square(axis.knots))


def test_terms_of_poisson_model_match_statsmodels():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=500), rng.choice(["a", "b", "c"], 500)
    y = rng.poisson(np.exp(0.3 * x + (group == "b")))
    trained_model = fit_table({"x": x, "group": group, "y": y}, model={"family": "poisson"})
    numeric_term, categorical_term = trained_model.predictor.bound_estimator.build_term_views(
        trained_model.record.theta
    ).terms
    design = sm.add_constant(np.column_stack([x, group == "b", group == "c"]))
    reference_fit, distances = (
        sm.GLM(y, design, sm.families.Poisson()).fit(),
        np.array([x.min(), x.max()]) - x.mean(),
    )
    assert numeric_term.values[:2] == pytest.approx(reference_fit.params[1] * distances)
    assert numeric_term.std_errors[:2] == pytest.approx(reference_fit.bse[1] * np.abs(distances), rel=1e-5)
    assert categorical_term.axes[0].levels == ["a", "b", "c"]
    assert categorical_term.exp_values[:3] == pytest.approx(np.exp([0, *reference_fit.params[2:]]))
    assert categorical_term.std_errors[:3] == pytest.approx([0, *reference_fit.bse[2:]], rel=1e-5)
    assert categorical_term.weights[:3] == pytest.approx([np.mean(group == level) for level in "abc"])


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_confidence_intervals_of_exponentiated_effects_match_statsmodels(family):
    rng = np.random.default_rng(0)
    group = rng.choice(["a", "b", "c"], 40)
    y = 1 + rng.poisson(np.exp(1 + (group == "b")))
    trained_model = fit_table({"group": group, "y": y}, model={"family": family})
    (term,) = build_rate_tables(trained_model.predictor.bound_estimator, trained_model.record).terms
    reference_family = (
        sm.families.Gamma(sm.families.links.Log()) if family == "gamma" else sm.families.Poisson()
    )
    design = sm.add_constant(np.column_stack([group == "b", group == "c"]) * 1.0)
    lower_bounds, upper_bounds = np.exp(
        sm.GLM(y, design, reference_family).fit(use_t=family == "gamma").conf_int()[1:].T
    )
    assert term.exp_ci_low[:-1] == pytest.approx([1, *lower_bounds], rel=1e-5)
    assert term.exp_ci_high[:-1] == pytest.approx([1, *upper_bounds], rel=1e-5)
    assert (term.exp_ci_low[-1], term.exposures) == (None, None)


@pytest.mark.parametrize(
    "fields",
    [
        {"model": {"family": "poisson"}, "interactions": [[SKY, "open"]]},
        {"model": {"family": "poisson", "kind": "additive", "pairs": [[SKY, "open"]]}},
    ],
)
def test_term_exposures_equal_weighted_exposure_by_level(fields):
    columns = generate_edge_case_data()
    source = DataSource.from_table(Table.from_arrays(columns), rows_per_shard=150)
    features, exposures = ["temp", SKY, "open"], columns["days"] * columns["size"]
    trained_model = fit_table(
        source, target="count", features=features, exposure="days", weights="size", **fields
    )
    terms = {
        term.name: term
        for term in build_rate_tables(trained_model.predictor.bound_estimator, trained_model.record).terms
    }
    assert [np.sum(term.exposures) for term in terms.values()] == pytest.approx([exposures.sum()] * 4)
    for node, level in enumerate(terms[SKY].axes[0].levels[:6]):
        assert terms[SKY].exposures[node] == pytest.approx(exposures[columns[SKY] == level].sum())
        open_exposure = exposures[(columns[SKY] == level) & columns["open"]].sum()
        assert terms[f"{SKY} × open"].exposures[node][1] == pytest.approx(open_exposure)
    *knot_exposures, missing_exposure = terms["temp"].exposures
    assert missing_exposure == pytest.approx(exposures[np.isnan(columns["temp"])].sum())
    assert np.dot(knot_exposures, terms["temp"].axes[0].knots) == pytest.approx(
        np.nansum(exposures * columns["temp"])
    )
