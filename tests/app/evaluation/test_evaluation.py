"""Tests of POST /models/{ref}/evaluate against scikit-learn and pandas."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import metrics

from tests.support.api import assert_problem, make_unique_name, train_model, upload_dataset
from tests.support.serving import (
    SHOP,
    SIZE,
    generate_sales,
    get_sales_dataset,
    get_sales_model,
    import_linear_model,
    predict_rows,
)

TEST_TABLE = generate_sales(500, 14)


def post_evaluation(client, model, dataset=None, **query):
    """Evaluate `model` on `dataset` (default: `TEST_TABLE`) with `query`, and return the HTTP response."""
    body = {"dataset": dataset or get_sales_dataset(client, 500, 14)}
    return client.post(f"/models/{model}/evaluate", json=body, params=query)


def test_evaluation_of_classifier_matches_sklearn_for_text_and_boolean_labels(client):
    model = get_sales_model(client, "logistic")
    probabilities = np.array(predict_rows(client, model, TEST_TABLE.to_dicts())["probabilities"])[:, 1]
    y_true = (TEST_TABLE["bought"] == "Yes").to_numpy()
    actual_metrics = post_evaluation(client, model).json()["metrics"]
    assert actual_metrics["auc"] == pytest.approx(metrics.roc_auc_score(y_true, probabilities))
    assert actual_metrics["log_loss"] == pytest.approx(metrics.log_loss(y_true, probabilities))
    assert actual_metrics["confusion"] == metrics.confusion_matrix(y_true, probabilities >= 0.5).tolist()
    boolean_dataset = upload_dataset(client, TEST_TABLE.with_columns(bought=y_true).write_csv())["id"]
    assert post_evaluation(client, model, boolean_dataset).json()["metrics"] == actual_metrics


@pytest.mark.parametrize("group_by", [SHOP, SIZE, "temp", "decile"])
def test_evaluation_by_group_matches_pandas_groupby(client, group_by):
    model, frame = get_sales_model(client, "poisson"), TEST_TABLE.to_pandas()
    frame["expected"] = predict_rows(client, model, TEST_TABLE.to_dicts())["predictions"]
    group_keys = frame["expected"] / frame["hours"] if group_by == "decile" else frame[group_by]
    if group_by in ("temp", "decile"):
        weights = frame["hours"] if group_by == "decile" else None
        edges = np.nanquantile(group_keys, np.arange(1, 10) / 10, weights=weights, method="inverted_cdf")
        group_keys = pd.cut(group_keys, [-np.inf, *edges, np.inf])
    groups = frame.groupby(group_keys, dropna=False)
    rates = groups[["visits", "expected"]].sum().div(groups["hours"].sum(), axis=0)
    expected = np.c_[groups.size(), rates]
    evaluation = post_evaluation(client, model, by=group_by).json()
    np.testing.assert_allclose(
        [[group["rows"], group["actual"], group["expected"]] for group in evaluation["groups"]],
        expected,
    )
    assert evaluation["metrics"]["deviance"] == pytest.approx(
        metrics.mean_poisson_deviance(frame["visits"], frame["expected"])
    )


def test_evaluation_with_unscorable_rows_reports_skip_counts_by_reason(client):
    grades = TEST_TABLE["grade"].clone().scatter([0, 1], None).scatter(2, "odd")
    table = TEST_TABLE.with_columns(grades, TEST_TABLE["open"].cast(pl.String).scatter(3, "ajar"))
    evaluation = post_evaluation(
        client,
        get_sales_model(client, "multinomial"),
        upload_dataset(client, table.write_csv())["id"],
        by="open",
    ).json()
    assert (evaluation["rows"], evaluation["skipped"]) == (
        496,
        {"no_target": 2, "unknown_class": 1, "bad_input": 1},
    )
    closed_rows = TEST_TABLE[4:].filter(~pl.col("open"))
    assert evaluation["groups"][0]["actual"]["top"] == pytest.approx((closed_rows["grade"] == "top").mean())


def test_evaluation_with_derived_target_and_weights_uses_training_formulas(client):
    derived_formulas = {"rate": "visits / hours", "large": "temp > 15", "unused": "amount * 2"}
    model = train_model(
        client, get_sales_dataset(client), "rate", derive=derived_formulas, features=["temp"], weights="hours"
    )["model_id"]
    dataset = upload_dataset(client, TEST_TABLE.select("temp", "visits", "hours").write_csv())["id"]
    predictions = predict_rows(client, model, TEST_TABLE.to_dicts())["predictions"]
    evaluation = post_evaluation(client, model, dataset, by="large").json()
    expected = metrics.mean_squared_error(
        TEST_TABLE["visits"] / TEST_TABLE["hours"], predictions, sample_weight=TEST_TABLE["hours"]
    )
    assert evaluation["metrics"]["mse"] == pytest.approx(expected)
    assert (evaluation["weights"], [group["group"] for group in evaluation["groups"]]) == (
        "hours",
        ["false", "true", None],
    )


def test_evaluation_with_incompatible_dataset_returns_422_with_cause(client):
    model = import_linear_model(client, make_unique_name(), 1)["id"]
    high_cardinality_csv = "x,y,who\n" + "".join(f"1,{row},n{row}\n" for row in range(1100))
    for table, query, expected_detail in [
        ("x,z\n1,2\n3,4\n", {}, "target names 'y'"),
        ("z,y\n1,2\n3,4\n", {}, "needs 'x'"),
        ("x,y\n1,a\n3,b\n", {}, "must have type number or boolean"),
        ("x,y\na,1\nb,2\n", {}, "bad_input: 2"),
        (high_cardinality_csv, {"by": "whom"}, "Did you mean 'who'"),
        (high_cardinality_csv, {"by": "who"}, "over 1,000 groups"),
    ]:
        assert_problem(
            post_evaluation(client, model, upload_dataset(client, table)["id"], **query),
            422,
            expected_detail=expected_detail,
        )


def generate_policies():
    """Generate 3,000 insurance policies with Poisson `claims` at a constant rate of 2 per unit of `years`."""
    rng = np.random.default_rng(3)
    years = np.exp(rng.uniform(-2, 2, 3_000))
    columns = {"noise": rng.normal(size=3_000), "years": years, "log_years": np.log(years)}
    columns |= {"region": np.where(years > 1, "north", "south"), "w": rng.integers(1, 9, 3_000)}
    return pl.DataFrame(columns | {"claims": rng.poisson(2 * years)})


@pytest.mark.parametrize(
    "spec", [{"exposure": "years"}, {"offset": "log_years"}, {"exposure": "years", "weights": "w"}]
)
def test_evaluation_with_exposure_reports_group_rates_without_spurious_lift(client, spec):
    policies = generate_policies()
    dataset = upload_dataset(client, policies.write_csv())["id"]
    spec = spec | {"features": ["noise"], "model": {"family": "poisson"}}
    train_result = train_model(client, dataset, "claims", **spec)
    frame = policies.to_pandas()
    weights = frame["w"] if "weights" in spec else 1
    totals = frame[["claims", "years"]].mul(weights, axis=0).groupby(frame["region"]).sum()
    evaluation = post_evaluation(client, train_result["model_id"], dataset, by="decile").json()
    deciles = pd.DataFrame(evaluation["groups"])
    np.testing.assert_allclose(deciles["exposure"], [totals["years"].sum() / 10] * 10, rtol=0.03)
    np.testing.assert_allclose(deciles[["actual", "expected"]], 2, rtol=0.1)
    assert deciles["expected"].is_monotonic_increasing
    assert evaluation["metrics"]["r2"] == pytest.approx(0, abs=0.01)
    regions = post_evaluation(client, train_result["model_id"], dataset, by="region").json()["groups"]
    np.testing.assert_allclose([group["actual"] for group in regions], totals["claims"] / totals["years"])


def test_evaluation_deciles_with_additive_offset_have_equal_weight_and_no_lift(client):
    dataset = upload_dataset(client, generate_policies().write_csv())["id"]
    model = train_model(client, dataset, "claims", features=["noise"], offset="years", weights="w")[
        "model_id"
    ]
    deciles = pd.DataFrame(post_evaluation(client, model, dataset, by="decile").json()["groups"])
    np.testing.assert_allclose(deciles["weight"], deciles["weight"].mean(), rtol=0.01)
    assert deciles["actual"].max() < 1.5 * deciles["actual"].min()
    assert deciles["exposure"].isna().all()


def test_evaluation_filter_without_request_override_defaults_to_spec_filter(client):
    spec = {"features": ["temp"], "derive": {"double": "hours * 2"}, "filter": "double > 6 and temp > 5"}
    model = train_model(client, get_sales_dataset(client), "amount", **spec)["model_id"]
    frame = TEST_TABLE.to_pandas()
    absolute_errors = (
        frame["amount"] - predict_rows(client, model, TEST_TABLE.to_dicts())["predictions"]
    ).abs()

    def post_evaluation_body(dataset=None, **body):
        """POST an evaluation of `model` on `dataset` (default: `TEST_TABLE`) with extra fields `body`."""
        return client.post(
            f"/models/{model}/evaluate",
            json={"dataset": dataset or get_sales_dataset(client, 500, 14)} | body,
        )

    for body, row_mask in [
        ({}, (frame["hours"] > 3) & (frame["temp"] > 5)),
        ({"filter": "double <= 6"}, frame["hours"] <= 3),
        ({"filter": None}, frame["hours"] > 0),
    ]:
        evaluation = post_evaluation_body(**body).json()
        assert (evaluation["rows"], evaluation["skipped"].get("filtered", 0)) == (
            row_mask.sum(),
            (~row_mask).sum(),
        )
        assert evaluation["metrics"]["mae"] == pytest.approx(absolute_errors[row_mask].mean())
        assert evaluation["filter"] == body.get("filter", spec["filter"])
    assert_problem(post_evaluation_body(filter="temp"), 422, "invalid_formula", "true or false")
    assert_problem(post_evaluation_body(filter="temp > 1e9"), 422, "no_rows", "filtered: 500")
    dataset_without_hours = upload_dataset(client, TEST_TABLE.drop("hours").write_csv())["id"]
    assert_problem(
        post_evaluation_body(dataset_without_hours), 422, expected_detail="null to score every row"
    )
    assert post_evaluation_body(dataset_without_hours, filter=None).json()["rows"] == 500


def test_evaluation_group_metrics_with_threshold_match_sklearn(client):
    model, frame = get_sales_model(client, "logistic"), TEST_TABLE.to_pandas()
    frame["probability"] = np.array(predict_rows(client, model, TEST_TABLE.to_dicts())["probabilities"])[:, 1]
    body = {"dataset": get_sales_dataset(client, 500, 14), "threshold": 0.8}
    evaluation = client.post(f"/models/{model}/evaluate", json=body, params={"by": SHOP}).json()
    assert (evaluation["threshold"], len(evaluation["groups"])) == (0.8, 5)
    group_keys = frame[SHOP].fillna("")
    metrics_and_frames = [
        (group["metrics"], frame[group_keys == (group["group"] or "")]) for group in evaluation["groups"]
    ]
    for scores, group_frame in [(evaluation["metrics"], frame), *metrics_and_frames]:
        y_true, probabilities = group_frame["bought"] == "Yes", group_frame["probability"]
        assert scores.keys() == evaluation["metrics"].keys()
        assert scores["auc"] == pytest.approx(metrics.roc_auc_score(y_true, probabilities))
        assert scores["f1"] == pytest.approx(metrics.f1_score(y_true, probabilities >= 0.8))
    response = client.post(f"/models/{get_sales_model(client, 'linear')}/evaluate", json=body)
    assert_problem(response, 422, "invalid_option", "`threshold`")


def test_evaluations_are_listed_newest_first_without_groups_after_dataset_deletion(per_database_client):
    client, name = per_database_client, make_unique_name()
    import_linear_model(client, name, 0)
    dataset_id = upload_dataset(client, "x,y,owner\n1,2,private\n2,2,private\n")["id"]
    evaluations = [post_evaluation(client, name, dataset_id, by="owner").json() for _ in range(3)]
    client.delete(f"/datasets/{dataset_id}").raise_for_status()
    first_page = client.get(f"/models/{name}/evaluations", params={"limit": 2}).json()
    last_page = client.get(f"/models/{name}/evaluations", params={"cursor": first_page["next_cursor"]}).json()
    assert first_page["items"] + last_page["items"] == [
        {field: value for field, value in evaluation.items() if field not in ("by", "groups")}
        for evaluation in reversed(evaluations)
    ]
    assert evaluations[0]["groups"][0]["metrics"]["mae"] == 0.5


def test_evaluation_with_same_idempotency_key_after_dataset_name_is_reused_returns_422(client):
    name = make_unique_name()
    upload_dataset(client, "x,y\n1,2\n2,2\n", name=name)
    import_linear_model(client, name, 0)
    request_kwargs = {"json": {"dataset": name}, "headers": {"Idempotency-Key": name}}
    url = f"/models/{name}/evaluate"
    assert client.post(url, **request_kwargs).json()["id"] == client.post(url, **request_kwargs).json()["id"]
    upload_dataset(client, "x,y\n1,5\n2,9\n", name=name)
    assert_problem(client.post(url, **request_kwargs), 422, "idempotency_key_reused")
