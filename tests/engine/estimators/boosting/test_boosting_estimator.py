"""Tests of a boosted model's explanations, one-row path and model file."""

import json

import numpy as np
import pytest

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.features.encoder import VariableValues
from engine.prediction.predictor import Predictor
from tests.support.feature_tables import fit_table, generate_edge_case_data, get_predictor


@pytest.mark.parametrize("depth", [1, 5, 8])
@pytest.mark.parametrize("target", ["y", "sold", "grade"])
def test_single_row_predictor_at_each_tree_depth_matches_vectorised_predictor(target, depth):
    columns = generate_edge_case_data() | {"temp": np.arange(400.0) % 7 / 3}
    model_spec = {
        "kind": "boosting",
        "rounds": 12,
        "depth": depth,
        "start": "additive" if depth == 5 else "constant",
    }
    predictor = fit_table(
        columns, target=target, features=["temp", "days", "shop", "open"], model=model_spec
    ).predictor
    table = Table.from_arrays(columns).take_rows(slice(30))
    variable_values, predict_row = (
        predictor.encoder.read_variables(table),
        predictor.bound_estimator.get_row_predictor(),
    )
    rows = zip(
        np.array(variable_values.numbers).T.tolist(),
        np.array(variable_values.level_indices).T.tolist(),
        strict=True,
    )
    actual = [predict_row(VariableValues(numeric_values, [], indices)) for numeric_values, indices in rows]
    np.testing.assert_allclose(np.squeeze(actual), predictor.predict(table).expected, rtol=1e-12)


def test_contributions_for_additive_target_match_centred_true_effects():
    a, b, unused_feature = np.random.default_rng(0).choice([-1.5, 0.5, 1.5], (3, 5_000))
    columns = {"a": a, "b": b, "unused": unused_feature, "y": 10 + 2 * a + b**2}
    model = {"kind": "boosting", "rounds": 80, "learning_rate": 0.2, "depth": 3}
    predictor = fit_table(columns, model=model).predictor
    contributions = predictor.predict(Table.from_arrays(columns), explain=True).contributions
    effects = np.column_stack([2 * a, b**2, 0 * unused_feature])
    assert contributions.baseline == pytest.approx(contributions.scores.mean())
    np.testing.assert_allclose(contributions.values, effects - effects.mean(axis=0), atol=0.1)


@pytest.mark.parametrize("name", ["boosting", "poisson_boosting", "class_boosting"])
def test_contributions_of_imported_model_sum_to_original_scores(name):
    original_predictor = get_predictor(name)
    table = Table.from_arrays(generate_edge_case_data(5_000, seed=1, with_unseen_values=True))
    contributions = (
        Predictor.from_json(original_predictor.to_json()).predict(table, explain=True).contributions
    )
    expected = original_predictor.predict(table, explain=True).contributions.scores
    np.testing.assert_allclose(
        contributions.baseline + contributions.values.sum(axis=1), expected, atol=1e-12
    )


@pytest.mark.parametrize(
    ("key_path", "invalid_value", "message"),
    [
        (["family"], "binomial", "has no `link`"),
        (["intercept"], [0.0, 1.0], "`intercept` must have 1 value"),
        (["depth"], 5, r"`trees\[0\].splits` must be 5 indices"),
        (["start", "link"], "log", "`start` must have the model's"),
        (["start", "intercepts"], [], "`intercepts` must have 1"),
        (["depth"], 9, "less than or equal to 8"),
        (["encodings", 0, "category"], 99, "category` must be below"),
        (["encodings", 0, "values"], [0.0], r"`encodings\[0\].values` must have"),
        (["splits", 0, 0], 999, "the feature of each of `splits`"),
        (["splits", 0, 0], -1, "greater than or equal to 0"),
        (["trees", 3, "splits", 0], 10**6, r"`trees\[3\].splits`"),
        (["trees", 3, "values"], [[0.0]], r"`trees\[3\].values`"),
        (["trees", 3, "values", 0, 0], 1e308, "less than or equal to"),
        (["trees", 3, "rows"], [], r"`trees\[3\].rows`"),
        (["trees", 3, "rows", 0], 10**30, "less than or equal to"),
    ],
)
def test_import_of_inconsistent_estimator_is_rejected(key_path, invalid_value, message):
    document = json.loads(get_predictor("boosting").to_json())
    section = document["estimator"]
    for key in key_path[:-1]:
        section = section[key]
    section[key_path[-1]] = invalid_value
    with pytest.raises(EngineError, match=message):
        Predictor.from_json(json.dumps(document))
