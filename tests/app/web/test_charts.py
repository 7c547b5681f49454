"""Tests of chart data against pandas and scikit-learn, and of the escaping of user-supplied names."""

import io
import re
from xml.etree import ElementTree

import altair as alt
import jsonschema
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import confusion_matrix, roc_auc_score

from app.web.charts.registry import list_chart_kinds
from tests.support.api import assert_problem, train_model, upload_dataset

# For each chart: (attribute of `resource_paths`[?target], attributes of `special_names` in its text).
CHART_CASES = {
    "datasets": {
        "box": ("dataset", "group number levels"),
        "correlation": ("dataset", "path number"),
        "histogram": ("dataset", "number"),
        "scatter": ("dataset", "script number"),
        "shares": ("dataset?label", "label levels classes"),
    },
    "models": {
        "accuracy": ("linear", ""),
        "boundary": ("classifier", "script path classes"),
        "calibration": ("multinomial", "group levels"),
        "coefficients": ("lasso", "script path"),
        "confusion": ("multinomial", "group levels"),
        "cost": ("gradient_descent", ""),
        "cost_by_threshold": ("classifier", "label"),
        "drift": ("linear", ""),
        "effects": ("linear", "script path levels"),
        "fit": ("univariate", "script number"),
        "folds": ("linear", ""),
        "gain": ("multinomial", "group levels"),
        "importance": ("tree", "script path group"),
        "pairs": ("additive", "script group levels"),
        "path": ("lasso", "script path"),
        "precision_recall": ("multinomial", "group levels"),
        "residuals": ("linear", "number"),
        "roc": ("multinomial", "group levels"),
        "search": ("tree", ""),
        "shapes": ("additive", "script path group levels"),
        "target": ("classifier", "label classes"),
        "tree": ("tree", "number"),
        "week": ("with_datetime", ""),
    },
    "jobs": {"cost": ("training", ""), "curve": ("curve", ""), "leaderboard": ("comparison", "script path")},
}


def get_vega_lite_spec(client, resource_path, kind, **options):
    """Fetch chart `kind` of `resource_path` with the query `options`, and return its Vega-Lite spec."""
    response = client.get(f"{resource_path}/plots/{kind}", params={"format": "json", **options})
    assert response.status_code == 200, response.text
    return response.json()


def get_chart_data(client, resource_path, kind, layer_index=0, **options):
    """Fetch chart `kind` of `resource_path` with query `options`; return the data frame of one layer.

    `layer_index` selects the Vega-Lite layer.
    """
    spec = get_vega_lite_spec(client, resource_path, kind, **options)
    return pd.DataFrame(
        spec["datasets"][(spec.get("layer", [spec])[layer_index].get("data") or spec["data"])["name"]]
    )


@pytest.fixture(scope="module")
def pandas_frame(sample_frame):
    """Return `sample_frame` as a pandas DataFrame."""
    return pd.DataFrame(sample_frame.to_dict(as_series=False))


@pytest.fixture(scope="module")
def vega_lite_schema():
    """Return a validator for the Vega-Lite JSON schema that Altair bundles."""
    return jsonschema.Draft7Validator(alt.load_schema())


def test_chart_cases_cover_every_registered_kind():
    assert {family: list(charts) for family, charts in CHART_CASES.items()} == {
        family: list_chart_kinds(family) for family in CHART_CASES
    }


@pytest.mark.parametrize(
    ("family", "kind"), [(family, kind) for family in CHART_CASES for kind in CHART_CASES[family]]
)
def test_chart_with_special_characters_is_valid_vega_lite_and_escapes_names(
    client, resource_paths, special_names, vega_lite_schema, family, kind
):
    resource_name, expected_names = CHART_CASES[family][kind]
    resource_name, _, target = resource_name.partition("?")
    resource_path, options = (
        getattr(resource_paths, resource_name),
        {"width": 900} | ({"target": getattr(special_names, target)} if target else {}),
    )
    assert vega_lite_schema.is_valid(get_vega_lite_spec(client, resource_path, kind, **options))

    response = client.get(f"{resource_path}/plots/{kind}", params=options)
    assert response.headers["content-type"] == "image/svg+xml"
    svg = ElementTree.fromstring(response.content)
    assert not {element.tag.rpartition("}")[2] for element in svg.iter()} & {
        "script",
        "img",
        "image",
        "b",
        "i",
        "a",
    }
    text = "\n".join(svg.itertext())
    assert not re.search("undefined|NaN|null", text)
    for name in (getattr(special_names, attribute) for attribute in expected_names.split()):
        assert all(name_text in text for name_text in ([name] if isinstance(name, str) else name)), text


def test_chart_in_png_format_has_twice_requested_width(client, resource_paths):
    response = client.get(f"{resource_paths.linear}/plots/residuals", params={"format": "png", "width": 400})
    assert response.headers["content-type"] == "image/png"
    assert response.content[:8] == b"\x89PNG\r\n\x1a\n"
    assert int.from_bytes(response.content[16:20]) == 800


@pytest.mark.parametrize(
    ("resource_name", "kind", "reason"),
    [
        ("linear", "roc", "predicts a number"),
        ("tree", "cost", "no cost history"),
        ("linear", "search", "no penalty search"),
        ("linear", "tree", "not a tree"),
        ("linear", "week", "no daily or weekly cycle"),
        ("classifier", "folds", "not validated"),
        ("tree", "path", "Only a linear model"),
        ("tree", "coefficients", "no coefficients"),
        ("classifier", "residuals", "predicts a class"),
        ("multinomial", "boundary", "exactly two numeric inputs"),
        ("imported", "confusion", "imported"),
        ("curve", "leaderboard", "`compare` job"),
        ("dataset", "shares", "not categorical and has more than 8 distinct values"),
    ],
)
def test_inapplicable_chart_kind_returns_422_with_reason(client, resource_paths, resource_name, kind, reason):
    assert_problem(
        client.get(f"{getattr(resource_paths, resource_name)}/plots/{kind}"),
        422,
        "plot_not_applicable",
        reason,
    )


def test_list_plots_of_imported_model_marks_applicable_kinds(client, resource_paths):
    plots = client.get(f"{resource_paths.imported}/plots").json()["items"]
    assert [plot["kind"] for plot in plots if plot["applies"]] == ["boundary", "effects"]
    assert all(plot["about"] and (plot["applies"] or plot["reason"]) for plot in plots)


def test_chart_request_with_invalid_parameter_returns_descriptive_error(client, resource_paths):
    plots_path = f"{resource_paths.linear}/plots"
    assert_problem(client.get(f"{plots_path}/pie"), 404, "plot_not_found", "residuals")
    assert_problem(client.get(f"{plots_path}/fit?format=gif"), 422, expected_detail="format")
    assert_problem(client.get(f"{plots_path}/fit?width=99999"), 422, expected_detail="width")
    assert_problem(client.get(f"{plots_path}/fit?colum=x"), 422, expected_detail="colum")
    assert_problem(
        client.get(f"{plots_path}/residuals?column=x"), 422, expected_detail="doesn't accept this parameter"
    )
    assert_problem(
        client.get(f"{resource_paths.dataset}/plots/histogram?column=a.b[1]"), 422, "unknown_column", "a.b[0]"
    )


def test_histogram_counts_match_numpy(client, resource_paths, pandas_frame, special_names):
    bins = get_chart_data(client, resource_paths.dataset, "histogram", column=special_names.script)
    assert (
        bins["count"].tolist()
        == np.histogram(pandas_frame[special_names.script], [*bins.x, bins.x2.iloc[-1]])[0].tolist()
    )
    assert bins["count"].sum() == len(pandas_frame)


def test_box_plot_quantiles_match_pandas(client, resource_paths, pandas_frame, special_names):
    box_statistics = get_chart_data(
        client, resource_paths.dataset, "box", column=special_names.group, target=special_names.number
    )
    expected = (
        pandas_frame.groupby(special_names.group)[special_names.number]
        .quantile([0.05, 0.25, 0.5, 0.75, 0.95])
        .unstack()
    )
    np.testing.assert_allclose(
        box_statistics[["low", "first", "median", "third", "high"]],
        expected.loc[box_statistics.name.str.strip()],
    )


def test_class_proportions_chart_matches_pandas_crosstab(client, resource_paths, pandas_frame, special_names):
    bars = get_chart_data(
        client, resource_paths.dataset, "shares", column=special_names.group, target=special_names.label
    )
    expected = pd.crosstab(
        pandas_frame[special_names.group], pandas_frame[special_names.label], normalize="index"
    )
    np.testing.assert_allclose(
        bars.end - bars.start, [expected.loc[row["name"].strip(), row.part] for _, row in bars.iterrows()]
    )


def test_correlation_with_missing_values_matches_pandas_pairwise(client):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        rng.normal(size=(200, 4)) @ rng.normal(size=(4, 4)) + [0, 1e9, 0, 0], columns=list("abcd")
    )
    table = table.mask(rng.random(table.shape) < 0.15)
    cells = get_chart_data(
        client, f"/datasets/{upload_dataset(client, table.to_csv(index=False))['id']}", "correlation"
    )
    np.testing.assert_allclose(cells.pivot(index="y", columns="x", values="r"), table.corr(), atol=1e-6)


@pytest.mark.parametrize(
    "values",
    [
        [5] * 9,
        [1e300, -1e300, 3],
        [1e-300, 2e-300, 0],
        [1e17, 1e17 + 16, 1e17],
        [0.1, 0.2, 0.3],
        [f"x\x01{i}" for i in range(3)],
        ["1900-01-01", "2024-03-01", "2200-01-01"],
    ],
    ids=["constant", "large_magnitude", "small_magnitude", "adjacent_floats", "tenths", "control", "dates"],
)
def test_histogram_of_edge_case_values_counts_every_row(client, values):
    csv_buffer = io.StringIO()
    pd.DataFrame({"row": range(len(values)), "odd": values}).to_csv(csv_buffer, index=False)
    resource_path = f"/datasets/{upload_dataset(client, csv_buffer.getvalue())['id']}"
    bars = get_chart_data(client, resource_path, "histogram")
    assert bars.get("count", bars.get("value")).sum() == len(values)
    ElementTree.fromstring(client.get(f"{resource_path}/plots/histogram").content)


def test_scatter_of_large_dataset_samples_full_row_range(client):
    csv_text = "x,y\n" + "".join(f"{row},{row % 7}\n" for row in range(30_000))
    resource_path = f"/datasets/{upload_dataset(client, csv_text)['id']}"
    chart_points = get_chart_data(client, resource_path, "scatter")
    assert len(chart_points) == 2_000 and chart_points.x.min() < 100 and chart_points.x.max() > 29_900
    assert (
        "2,000 of 30,000 rows" in get_vega_lite_spec(client, resource_path, "scatter")["title"]["subtitle"][0]
    )


def test_fit_chart_line_matches_sklearn_least_squares(client, resource_paths, pandas_frame, special_names):
    line = get_chart_data(client, resource_paths.univariate, "fit", layer_index=1)
    reference = LinearRegression().fit(
        pandas_frame[[special_names.script]].to_numpy(), pandas_frame[special_names.number]
    )
    np.testing.assert_allclose(line.y, reference.predict(line[["x"]].to_numpy()), atol=1e-8)


def test_coefficients_chart_multiplies_coefficient_by_term_range(
    client, resource_paths, pandas_frame, special_names
):
    (chart_point,) = get_chart_data(client, resource_paths.univariate, "coefficients").itertuples()
    coefficient = np.polyfit(pandas_frame[special_names.script], pandas_frame[special_names.number], 1)[0]
    assert chart_point.x == pytest.approx(coefficient * np.ptp(pandas_frame[special_names.script]))
    assert chart_point.low < chart_point.x < chart_point.high


def test_classifier_charts_match_sklearn(client, resource_paths, pandas_frame, special_names):
    inputs, labels = (
        pandas_frame[[special_names.script, special_names.path]].to_numpy(),
        pandas_frame[special_names.label],
    )
    reference_model = LogisticRegression(C=np.inf, tol=1e-10).fit(inputs, labels)

    roc = get_chart_data(client, resource_paths.classifier, "roc")
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(
        roc_auc_score(labels, reference_model.decision_function(inputs)), abs=1e-4
    )
    confusion = get_chart_data(client, resource_paths.classifier, "confusion")
    assert (
        confusion.text.astype(int).tolist()
        == confusion_matrix(labels, reference_model.predict(inputs)).ravel().tolist()
    )

    probabilities = pd.Series(reference_model.predict_proba(inputs)[:, 1])
    deciles = (
        pd.DataFrame({"x": probabilities, "y": labels == reference_model.classes_[1]})
        .groupby(pd.qcut(probabilities, 10))
        .mean()
    )
    np.testing.assert_allclose(
        get_chart_data(client, resource_paths.classifier, "calibration")[["x", "y"]], deciles, atol=1e-5
    )

    regions = get_chart_data(client, resource_paths.classifier, "boundary").query("x2 - x > 0.2")
    classes = reference_model.predict(np.c_[(regions.x + regions.x2) / 2, regions.y])
    assert (
        len(set(zip(classes, regions.tint, strict=True))) == len(set(classes)) == regions.tint.nunique() == 2
    )


def test_search_and_cost_charts_mark_selected_lambdas_and_best_epoch(client, resource_paths):
    search = client.get(f"{resource_paths.lasso}/search").json()
    assert get_chart_data(client, resource_paths.lasso, "search", layer_index=2).x.tolist() == [
        search[selection_rule]["lambda"] for selection_rule in ("best", "one_se")
    ]
    history = client.get(f"{resource_paths.gradient_descent}/history").json()
    training_cost, validation_cost, best_epoch_marker = (
        get_chart_data(client, resource_paths.gradient_descent, "cost", layer_index)
        for layer_index in range(3)
    )
    assert best_epoch_marker.x.tolist() == [history["best_epoch"]]
    assert [training_cost.y.iloc[-1], validation_cost.y.iloc[-1]] == [
        history["cost"][-1],
        history["validation"][-1],
    ]


def test_folds_chart_mean_equals_held_out_score(client, resource_paths):
    scores = get_chart_data(client, resource_paths.linear, "folds").set_index("name").x
    metrics = client.get(resource_paths.linear).json()["metrics"]
    assert [scores["training"], scores["held out"]] == [
        metrics[split]["mse"] for split in ("train", "validation")
    ]
    assert scores.filter(like="fold").mean() == pytest.approx(scores["held out"])


def test_tree_chart_at_narrow_width_uses_indented_layout_within_width(client, resource_paths):
    wide_nodes, narrow_nodes = (
        get_chart_data(client, resource_paths.tree, "tree", layer_index=1, width=width_px)
        for width_px in (900, 300)
    )
    assert narrow_nodes.condition.tolist() == wide_nodes.condition.tolist()
    assert narrow_nodes.x2.max() <= 300 and narrow_nodes.y.is_unique


def test_effect_charts_of_different_inputs_have_same_y_domain(client, resource_paths, special_names):
    specs = [
        get_vega_lite_spec(client, resource_paths.linear, "effects", column=name)
        for name in (special_names.script, special_names.path)
    ]
    strong_effect_domain, weak_effect_domain = (spec["encoding"]["y"]["scale"]["domain"] for spec in specs)
    effect_values = get_chart_data(
        client, resource_paths.linear, "effects", column=special_names.script
    ).value
    assert weak_effect_domain == strong_effect_domain == [effect_values.min(), effect_values.max()]


def test_dataset_charts_with_binary_numeric_target_plot_classes(client):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"noise": rng.normal(size=99), "grade": rng.integers(1, 4, 99), "fare": rng.random(99)}
    )
    table["lived"] = (table.fare > 0.6) * 1
    resource_path = f"/datasets/{upload_dataset(client, table.to_csv(index=False))['id']}"
    titles = [
        get_vega_lite_spec(client, resource_path, kind)["description"]
        for kind in ("box", "scatter", "shares")
    ]
    assert titles == ["fare by lived", "lived against fare", "lived by grade"]
    assert (
        get_chart_data(client, resource_path, "histogram").value.tolist()
        == table.lived.value_counts().tolist()
    )


def test_error_charts_with_exposure_show_rates(client):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=300), "years": rng.uniform(1, 50, 300)})
    table["claims"] = rng.poisson(3 * table.years)
    dataset = upload_dataset(client, table.to_csv(index=False))
    model = train_model(client, dataset, "claims", exposure="years", model={"family": "poisson"})["model_id"]
    path, rates = f"/models/{model}", table.claims / table.years
    chart_points = get_chart_data(client, path, "fit")
    np.testing.assert_allclose(chart_points.x, 3, rtol=0.05)
    np.testing.assert_allclose(chart_points.y, rates, rtol=1e-5)
    np.testing.assert_allclose(get_chart_data(client, path, "residuals").y, rates - chart_points.x, atol=1e-4)
    np.testing.assert_allclose(get_chart_data(client, path, "fit", 1, column="x").y, 3, rtol=0.05)


def test_roc_and_calibration_with_weights_match_sklearn(client):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=300)})
    table["y"] = (table.x > rng.logistic(size=300)) * 1
    table["w"] = np.where(table.y == (table.x > 0), 1, 3) * np.where(table.y, 1, 5)
    dataset = upload_dataset(client, table.to_csv(index=False))
    path = (
        f"/models/{train_model(client, dataset, 'y', weights='w', validation={'kind': 'none'})['model_id']}"
    )
    probabilities = (
        LogisticRegression(C=np.inf).fit(table[["x"]], table.y, table.w).predict_proba(table[["x"]])
    )
    curve = get_chart_data(client, path, "roc")
    expected = roc_auc_score(table.y, probabilities[:, 1], sample_weight=table.w)
    assert np.trapezoid(curve.y, curve.x) == pytest.approx(expected, abs=1e-3)
    positive_rate = get_chart_data(client, path, "calibration").y.mean()
    assert positive_rate == pytest.approx(np.average(table.y, weights=table.w), abs=0.02)
