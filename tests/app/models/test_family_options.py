"""Tests of quantiles, proportions, estimated parameters and clustered errors through the API."""

import numpy as np
import pandas as pd
import pytest

from tests.support.api import assert_problem, make_unique_name, train_model, upload_dataset

UPPER_DECILE = {"family": "quantile", "quantile": 0.9}
# By name: the spec, and a text that its report must contain.
CASES = {
    "quantile": ({"target": "count", "model": UPPER_DECILE}, "the model aims for 90%"),
    "proportions": (
        {
            "target": "rate",
            "weights": "trials",
            "model": {"family": "binomial"},
            "validation": {"group": "shop"},
        },
        "standard errors: clustered by shop",
    ),
    "alpha": (
        {"target": "count", "model": {"family": "negative_binomial", "alpha": "auto"}},
        "was estimated as",
    ),
}


@pytest.fixture(scope="module")
def shop_frame():
    """Return a generated table with counts and proportions that depend on `x`."""
    rng = np.random.default_rng(0)
    x, trials = rng.normal(size=300), rng.integers(5, 30, 300)
    counts, rates = (
        rng.negative_binomial(3, 1 / (1 + 9 * np.exp(x))),
        rng.binomial(trials, 1 / (1 + np.exp(-x))) / trials,
    )
    return pd.DataFrame(
        {"x": x, "trials": trials, "shop": np.arange(300) % 50, "count": counts, "rate": rates}
    )


@pytest.mark.parametrize(("spec", "expected_text"), CASES.values(), ids=CASES)
def test_model_with_family_option_supports_prediction_evaluation_report_and_import(
    client, shop_frame, spec, expected_text
):
    dataset = upload_dataset(client, shop_frame.to_csv(index=False))
    path = f"/models/{train_model(client, dataset, features=['x'], **spec)['model_id']}"
    model = client.get(path).json()
    metric = model["spec"]["metric"]
    evaluation = (
        client.post(f"{path}/evaluate?by=decile", json={"dataset": dataset["id"]}).raise_for_status().json()
    )
    assert evaluation["metrics"][metric] == pytest.approx(model["metrics"]["train"][metric])
    assert expected_text in client.get(f"{path}/report").text
    assert client.get(f"{path}/export?format=xlsx").status_code == 200
    imported_model = (
        client.post("/models/import", json=client.get(f"{path}/export").json()).raise_for_status().json()
    )
    original_predictions, imported_predictions = (
        client.post(f"{model_path}/predict?explain=true&interval=0.8", json={"rows": [{"x": 0.5}]})
        .raise_for_status()
        .json()
        for model_path in (path, f"/models/{imported_model['id']}")
    )
    for field in ("predictions", "intervals", "explanations"):
        assert original_predictions[field] == imported_predictions[field]


def test_promotion_with_different_quantile_is_rejected(client, shop_frame):
    dataset, options = (
        upload_dataset(client, shop_frame.to_csv(index=False)),
        {"name": make_unique_name(), "features": ["x"]},
    )
    train_model(client, dataset, "count", model=UPPER_DECILE, **options)
    promotion = train_model(client, dataset, "count", model={"family": "quantile"}, promote=True, **options)[
        "promotion"
    ]
    assert not promotion["promoted"]
    assert "0.5 quantile regression" in promotion["reason"]


def test_proportions_target_above_one_is_rejected_at_submission(client, shop_frame):
    dataset = upload_dataset(client, shop_frame.to_csv(index=False))
    body = {"dataset": dataset["id"], "target": "count", "model": {"family": "binomial", "proportions": True}}
    assert_problem(
        client.post("/jobs/train", json=body), 422, "target_out_of_range", "proportions from 0 to 1"
    )
