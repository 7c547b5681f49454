"""A table of edge cases, and models of every kind trained on it, for feature and export tests."""

from functools import cache

import numpy as np

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

SKY, WIND = 'sky "now"', "wind's; -- speed"
SKY_LEVELS = ["clear", "it's wet", 'so "so"', "back\\slash", "50%", "7"]


def generate_edge_case_data(row_count=400, seed=0, with_unseen_values=False):
    """Return arrays by column name, with missing values, rare levels and text that needs quoting.

    `with_unseen_values` adds levels and extreme values that are absent from the default data.
    """
    rng = np.random.default_rng(seed)
    temp, wind = rng.normal(15, 8, row_count), rng.gamma(2, 3, row_count)
    sky = rng.choice(np.array(SKY_LEVELS, object), row_count)
    shop = np.array([f"s{shop_index}" for shop_index in rng.geometric(0.1, row_count)], object)
    timestamps = np.datetime64("2023-01-01T00:00:00") + rng.integers(0, 500 * 86_400, row_count)
    size_levels, is_open = rng.integers(1, 5, row_count).astype(float), rng.random(row_count) < 0.6
    score = 0.05 * temp - 0.04 * wind + 0.5 * (sky == "clear") + 0.3 * is_open - 0.4 * (size_levels == 2)
    days = rng.uniform(0.5, 3, row_count)
    targets = {
        "y": score + rng.normal(0, 0.3, row_count),
        "amount": np.exp(score + rng.normal(0, 0.3, row_count)),
        "count": rng.poisson(days * np.exp(score)),
        "sold": np.where(score + rng.logistic(0, 0.5, row_count) > 0.7, "It's so", "No"),
        "grade": np.array(["a'", "b", "c"])[np.digitize(score + rng.logistic(0, 0.5, row_count), [0.3, 1.1])],
    }
    temp[rng.random(row_count) < 0.05] = np.nan
    sky[rng.random(row_count) < 0.05] = None
    timestamps[rng.random(row_count) < 0.03] = np.datetime64("NaT", "s")
    if with_unseen_values:
        sky[::11], shop[::13], size_levels[::17], wind[::19] = "hail", "new", 9, 200
        sky[1::23], sky[2::29], shop[3::31], size_levels[4::37], wind[5::41] = (
            " clear ",
            "7.0",
            None,
            np.nan,
            np.nan,
        )
    inputs = {
        "temp": temp,
        WIND: wind,
        SKY: sky,
        "shop": shop,
        "when": timestamps,
        "size": size_levels,
        "open": is_open,
    }
    return inputs | {"days": days} | targets


_FEATURES = ["temp", WIND, SKY, "shop", "when", "size", "open"]
_RIDGE = {"penalty": "ridge", "lambda": 0.01}
_ADDITIVE = {"kind": "additive", "pairs": [["temp", WIND], ["temp", "shop"], [SKY, "open"]]}
_BOOSTING = {"kind": "boosting", "rounds": 25, "learning_rate": 0.2}
SPECS = {
    "plain": {"target": "y", "features": ["temp", WIND, SKY, "shop", "size", "open"]},
    "curved": {
        "target": "amount",
        "target_transform": "log1p",
        "clip": [0.8, 4],
        "features": [*_FEATURES, "calm", "band"],
        "derive": {"calm": f"log(`{WIND}` - 1)", "band": "cut(temp, [10, 20])"},
        "basis": [
            {"kind": "spline", "columns": ["temp"]},
            {"kind": "polynomial", "columns": ["temp", "calm"]},
            {"kind": "gaussian", "columns": [WIND], "centres": 3},
            {"kind": "sigmoid", "columns": ["days"], "centres": 3},
        ],
        "interactions": [[SKY, "size"], ["temp", "open"], [WIND, "days"], ["band", "calm"]],
        "model": _RIDGE,
    },
    "poisson": {"target": "count", "exposure": "days", "model": {"family": "poisson"} | _RIDGE},
    "gamma": {"target": "amount", "features": ["temp", SKY], "model": {"family": "gamma", "link": "inverse"}},
    "quantile": {"target": "y", "features": ["temp", SKY], "model": {"family": "quantile", "quantile": 0.8}},
    "proportion": {
        "target": "rate",
        "derive": {"rate": "count / (count + 2)"},
        "features": ["temp", SKY],
        "model": {"family": "binomial"},
    },
    "logit": {"target": "sold", "features": ["temp", SKY, "open"], "model": {"positive_class": "It's so"}},
    "probit": {"target": "sold", "model": {"link": "probit", "family": "binomial"} | _RIDGE},
    "cloglog": {"target": "sold", "model": {"link": "cloglog", "family": "binomial"} | _RIDGE},
    "multinomial": {"target": "grade", "interactions": [["temp", SKY]], "model": _RIDGE},
    "additive": {"target": "amount", "target_transform": "log", "model": _ADDITIVE},
    "poisson_additive": {"target": "count", "exposure": "days", "model": _ADDITIVE | {"family": "poisson"}},
    "class_additive": {"target": "grade", "model": {"kind": "additive", "pairs": [["temp", SKY]]}},
    "tree": {"target": "amount", "target_transform": "log", "model": {"kind": "tree", "prune": 0}},
    "class_tree": {
        "target": "grade",
        "features": ["temp", SKY, "size"],
        "model": {"kind": "tree", "prune": 0},
    },
    "boosting": {"target": "amount", "target_transform": "log", "model": _BOOSTING | {"start": "additive"}},
    "poisson_boosting": {"target": "count", "exposure": "days", "model": {"family": "poisson"} | _BOOSTING},
    "class_boosting": {"target": "grade", "model": _BOOSTING | {"depth": 3}},
    "stump": {"target": "sold", "features": [SKY], "model": {"kind": "tree", "max_depth": 1, "prune": 0}},
}


def fit_table(training_data, **spec):
    """Train a model on `training_data` (arrays by name, a table or a source) with the spec fields `spec`.

    By default, the target is `y` and there is no validation.
    """
    table = Table.from_arrays(training_data) if isinstance(training_data, dict) else training_data
    return train_model(
        table, TrainingSpec.model_validate({"target": "y", "validation": {"kind": "none"}} | spec)
    )


@cache
def get_predictor(name):
    """Return the cached predictor trained with `SPECS[name]` on the edge-case data."""
    base_spec = {"features": _FEATURES, "categorical": ["size"], "validation": {"kind": "holdout"}}
    return fit_table(generate_edge_case_data(), **base_spec | SPECS[name]).predictor
