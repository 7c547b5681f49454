"""Test data and models for prediction tests: a sales table with quoted names, missing values and dates."""

from datetime import datetime, timedelta
from functools import cache

import numpy as np
import polars as pl

from tests.support.api import make_unique_name, train_model, upload_dataset

SHOP, SIZE = "o'shop", 'size "m"'
SHOPS = ["Ann's", 'the "best"', "=cmd|x", "plain"]
FEATURES = ["temp", SIZE, SHOP, "open", "day"]
ROW = {"temp": 12.5, SIZE: 3, SHOP: "Ann's", "open": True, "day": "2024-02-03 10:00:00"}
SPECS = {
    "linear": {"target": "amount", "model": {"penalty": "none"}},
    "logistic": {"target": "bought", "model": {"penalty": "ridge", "lambda": 0.01}},
    "multinomial": {"target": "grade", "model": {"penalty": "ridge", "lambda": 0.01}},
    "poisson": {"target": "visits", "exposure": "hours", "model": {"family": "poisson", "penalty": "none"}},
    "additive": {"target": "amount", "model": {"kind": "additive", "pairs": [["temp", SHOP]]}},
    "tree": {"target": "amount", "model": {"kind": "tree", "min_leaf": 20}},
    "boosting": {"target": "grade", "model": {"kind": "boosting", "rounds": 20}},
    "class tree": {"target": "grade", "model": {"kind": "tree", "max_depth": 4}},
}


def generate_sales(row_count, seed, with_missing=True):
    """Return a random sales table of `row_count` rows, generated from `seed`.

    If `with_missing`, about 5% of the values of `temp` and `SHOP` are null.
    """
    rng = np.random.default_rng(seed)
    temp, size_levels = rng.normal(15, 5, row_count).round(2), rng.integers(1, 6, row_count)
    shop, is_open, hours = (
        rng.integers(0, len(SHOPS), row_count),
        rng.random(row_count) < 0.6,
        rng.uniform(1, 4, row_count),
    )
    score = 0.2 * (temp - 15) + 0.3 * (size_levels - 3) + 0.5 * (shop - 1.5) + 0.6 * is_open
    noisy_score = score + rng.logistic(size=row_count)
    timestamps = [
        datetime(2024, 1, 1, 9) + timedelta(days=int(day)) for day in rng.integers(0, 56, row_count)
    ]
    presence_mask = rng.random((2, row_count)) > 0.05 * with_missing
    return pl.DataFrame(
        {
            "id": [f"{row_index:07}" for row_index in range(row_count)],
            "temp": pl.Series(np.where(presence_mask[0], temp, np.nan), nan_to_null=True),
            SIZE: size_levels,
            SHOP: [
                SHOPS[shop_index] if is_present else None
                for shop_index, is_present in zip(shop, presence_mask[1], strict=True)
            ],
            "open": is_open,
            "day": [
                str(timestamp + timedelta(hours=row_index % 2))
                for row_index, timestamp in enumerate(timestamps)
            ],
            "hours": hours.round(2),
            "amount": (50 + 10 * score + rng.normal(0, 4, row_count)).round(2),
            "bought": np.where(noisy_score > 0, "Yes", "No"),
            "grade": np.array(["low", "mid", "top"])[np.digitize(noisy_score, [-0.7, 1.2])],
            "visits": rng.poisson(hours * np.exp(1 + 0.3 * score)),
        }
    )


@cache
def get_sales_dataset(client, row_count=3000, seed=0):
    """Upload a sales table once per client and return its dataset id."""
    return upload_dataset(client, generate_sales(row_count, seed).write_csv())["id"]


@cache
def get_sales_model(client, kind):
    """Train `SPECS[kind]` once per client and return the model's name. Tests must not modify the model."""
    name = make_unique_name("sales")
    train_model(client, get_sales_dataset(client), name=name, features=FEATURES, **SPECS[kind])
    return name


def predict_rows(client, ref, rows, **options):
    """Predict `rows` with the model `ref` and the query `options`. Assert 200 and return the body."""
    response = client.post(f"/models/{ref}/predict", json={"rows": rows}, params=options)
    assert response.status_code == 200, response.text
    return response.json()


def build_linear_model_file(intercept, input_name="x"):
    """Return a model file that predicts `intercept` plus the input `input_name`."""
    return {
        "format": "fitwell.model",
        "version": 1,
        "encoder": {
            "coding": "reference",
            "inputs": [{"name": input_name, "type": "number", "minimum": 0, "maximum": 9}],
            "features": [input_name],
            "numbers": [{"column": input_name, "fill": 1, "minimum": 0, "maximum": 9}],
            "centres": [1],
        },
        "estimator": {"kind": "linear", "family": "gaussian", "link": "identity", "theta": [[intercept, 1]]},
        "outcome": {"target": "y"},
    }


def import_linear_model(client, name, intercept, input_name="x", **options):
    """Import `build_linear_model_file(intercept, input_name)` under `name` and return the model."""
    response = client.post(
        "/models/import",
        json=build_linear_model_file(intercept, input_name),
        params={"name": name, **options},
    )
    assert response.status_code == 201, response.text
    return response.json()


def predict_intercept(client, ref):
    """Return the prediction of the model `ref` at x = 0, which is the intercept of a linear model of `x`."""
    return predict_rows(client, ref, [{"x": 0}])["predictions"][0]
