"""Additive models with every family, role column, validation kind and source of shards."""

import json
from dataclasses import replace

import numpy as np
import pytest

from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.estimators.additive import hessian_sample, training_set
from engine.prediction.predictor import Predictor
from engine.preprocessing.context import prepare_training
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.training import TrainingSpec
from engine.training.pipeline import fit_estimator, train_model
from tests.support.feature_tables import fit_table, generate_edge_case_data, get_predictor
from tests.support.glm import FAMILIES_BY_ID, generate_target
from tests.support.shards import make_remote_shards

ADDITIVE = {"kind": "additive"}


def generate_regression_columns(row_count=600, seed=0):
    """Return features, weights `w`, a target `y`, and its mean `signal`, which has an interaction."""
    rng = np.random.default_rng(seed)
    a, b, group = (
        rng.normal(size=row_count),
        rng.uniform(-1, 1, row_count),
        rng.choice(list("pqr"), row_count),
    )
    signal = 1.5 * np.sin(2 * a) + 2 * b * (group == "p")
    y, weights = signal + rng.normal(0, 0.5, row_count), rng.uniform(0.5, 2, row_count)
    return {"a": a, "b": b, "group": group, "signal": signal, "y": y, "w": weights}


def fit_additive_model(columns, model=(), **spec):
    """Train an additive model on the features `a`, `b` and `group` of `columns`.

    `model` has the model's options, and `spec` any other fields of the `TrainingSpec`.
    """
    return fit_table(columns, features=["a", "b", "group"], model=ADDITIVE | dict(model), **spec)


def predict_expected_values(trained_model, columns):
    """Return the expected values of `trained_model` for the arrays `columns`."""
    return trained_model.predictor.predict(Table.from_arrays(columns)).expected


@pytest.mark.parametrize("family", FAMILIES_BY_ID.values(), ids=FAMILIES_BY_ID)
def test_training_with_each_family_converges_and_outperforms_linear_model(family):
    columns = generate_regression_columns(1_500)
    columns["y"] = generate_target(family, columns["signal"], np.random.default_rng(1))
    family_options = {"family": family.name, "link": family.link.name}
    family_options |= {family.parameter_name: family.parameter} if family.parameter_name else {}
    validation = {"kind": "holdout"}
    additive_record = fit_additive_model(columns, family_options, validation=validation).record
    linear_record = fit_table(
        columns, features=["a", "b", "group"], model=family_options, validation=validation
    ).record
    assert additive_record.converged
    assert (
        additive_record.metrics.validation[additive_record.spec.metric]
        < 0.95 * linear_record.metrics.validation[linear_record.spec.metric]
    )


def test_weighted_fit_has_zero_mean_residual_and_is_invariant_to_weight_scale():
    columns = generate_regression_columns()
    predictions, scaled_weight_predictions = (
        predict_expected_values(
            fit_additive_model(columns | {"w": columns["w"] * scale}, weights="w"), columns
        )
        for scale in (1, 1e6)
    )
    assert np.average(columns["y"] - predictions, weights=columns["w"]) == pytest.approx(0, abs=1e-4)
    assert scaled_weight_predictions == pytest.approx(predictions, abs=1e-4)


def test_fit_with_offset_equals_fit_of_target_minus_offset():
    columns = generate_regression_columns()
    shifted_columns = columns | {"y": columns["y"] + 10 * columns["w"], "shift": 10 * columns["w"]}
    expected = predict_expected_values(fit_additive_model(columns), columns) + shifted_columns["shift"]
    assert predict_expected_values(
        fit_additive_model(shifted_columns, offset="shift"), shifted_columns
    ) == pytest.approx(expected, abs=1e-4)


def test_poisson_fit_with_exposure_recovers_expected_counts():
    columns = generate_regression_columns(3_000)
    mean = columns["w"] ** 3 * np.exp(columns["signal"] / 2)
    columns |= {"days": columns["w"] ** 3, "y": np.random.default_rng(1).poisson(mean)}
    predictions = predict_expected_values(
        fit_additive_model(columns, {"family": "poisson"}, exposure="days"), columns
    )
    assert predictions.sum() == pytest.approx(columns["y"].sum(), rel=1e-3)
    assert np.abs(np.log(predictions / mean)).mean() < 0.06


@pytest.mark.parametrize(("feature_scale", "target_scale"), [(1e-119, 1e100), (1e140, 1e-100)])
def test_training_with_extreme_scales_preserves_predictions(feature_scale, target_scale):
    columns = generate_regression_columns()
    scaled_columns = columns | {"a": columns["a"] * feature_scale, "y": columns["y"] * target_scale}
    expected = predict_expected_values(fit_additive_model(columns), columns)
    assert predict_expected_values(
        fit_additive_model(scaled_columns), scaled_columns
    ) / target_scale == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "validation",
    [
        {"kind": "kfold", "folds": 3},
        {"kind": "holdout"},
        {"kind": "time", "column": "w", "folds": 2},
        {"kind": "kfold", "folds": 3, "group": "w"},
    ],
    ids=str,
)
def test_fold_model_predictions_are_independent_of_held_out_targets(validation):
    original_columns = generate_regression_columns()
    spec = TrainingSpec(target="y", features=["a", "b", "group"], model=ADDITIVE, validation=validation)

    def fit_last_split(columns):
        """Train on `columns`. Return the last split's predictions for all rows, and its test row mask."""
        context = prepare_training(DataSource.from_table(Table.from_arrays(columns)), spec, lambda _: None)
        result = fit_estimator(context)
        (block,) = result.blocks.shards
        return result.fold_models[-1].predict_expected_values(block)[0], block.get_fold_mask(
            context.splits[-1].test
        )

    expected, is_test = fit_last_split(original_columns)
    assert np.std(expected[is_test] - original_columns["signal"][is_test]) < 0.25
    modified_columns = original_columns | {
        "y": np.where(is_test, 50 * original_columns["a"] * original_columns["b"], original_columns["y"])
    }
    assert fit_last_split(modified_columns)[0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("target", "hessian_row_count"), [("y", 5_000), ("band", 5_000), ("band", 2_000)])
def test_training_on_remote_shards_matches_single_shard(target, hessian_row_count, monkeypatch):
    monkeypatch.setattr(hessian_sample, "_MIN_SAMPLE_ROWS", hessian_row_count)
    columns = generate_regression_columns(5_000)
    columns["band"] = np.array(["low", "mid", "top"])[np.digitize(columns["y"], [-0.5, 0.5])]
    source = DataSource.from_table(Table.from_arrays(columns), rows_per_shard=1_500)
    remote_source = replace(source, shards=make_remote_shards(source.shards.shards))
    expected, actual = (
        predict_expected_values(fit_additive_model(training_data, target=target), columns)
        for training_data in (columns, remote_source)
    )
    assert actual == pytest.approx(expected, abs=1e-3)  # each shard's pair scores are in single precision


def test_training_with_training_set_cache_disabled_equals_cached_fit(monkeypatch):
    columns = generate_regression_columns()
    options = {"weights": "w", "validation": {"kind": "holdout"}}
    expected = fit_additive_model(columns, **options)
    monkeypatch.setattr(training_set, "_MAX_CACHED_BYTES", 0)
    actual = fit_additive_model(columns, **options)
    assert any(len(term.axes) == 2 for term in actual.predictor.estimator.document.terms)
    assert actual.predictor.to_json() == expected.predictor.to_json()
    assert actual.record.metrics == expected.record.metrics


def test_training_metrics_equal_metrics_of_predictor_output():
    columns = generate_edge_case_data()
    trained_model = fit_table(
        columns, features=["temp", "shop", "when"], model=ADDITIVE | {"pairs": [["temp", "when"]]}
    )
    mse = np.mean((predict_expected_values(trained_model, columns) - columns["y"]) ** 2)
    assert trained_model.record.metrics.train["mse"] == pytest.approx(mse, rel=1e-9)


@pytest.mark.parametrize("row_count", [2, 3, 12])
def test_training_on_few_rows_bounds_predictions_by_twice_target_range(row_count):
    columns = generate_regression_columns(row_count)
    trained_model = fit_table(columns, features=["a", "b"], model=ADDITIVE, validation=None)
    predictions = predict_expected_values(trained_model, generate_regression_columns(50, seed=1))
    assert np.abs(predictions - columns["y"].mean()).max() <= 2 * np.ptp(columns["y"])


def test_training_on_separable_classes_converges_with_finite_scores():
    columns = generate_regression_columns()
    record = fit_additive_model(columns | {"y": columns["a"] > 0}, validation={"kind": "kfold"}).record
    assert record.converged
    assert record.metrics.validation["accuracy"] > 0.98


def test_training_without_varying_features_predicts_mean():
    columns = generate_regression_columns(50) | {"a": np.ones(50)}
    trained_model = fit_table(columns, features=["a"], model=ADDITIVE)
    assert predict_expected_values(trained_model, columns) == pytest.approx(np.full(50, columns["y"].mean()))


def test_training_reports_cost_of_each_iteration():
    updates, spec = [], TrainingSpec(target="y", features=["a"], model=ADDITIVE, validation={"kind": "none"})
    record = train_model(Table.from_arrays(generate_regression_columns()), spec, updates.append).record
    assert [update["cost"] for update in updates if "cost" in update] == record.history.cost[1:]
    assert record.history.cost[-1] == pytest.approx(record.metrics.train["mse"] / 2, rel=1e-5)


def test_training_over_memory_limit_raises_error_with_estimate():
    source = DataSource.from_table(Table.from_arrays(generate_regression_columns()))
    source = replace(source, shards=replace(source.shards, memory_limit_bytes=2**20))
    with pytest.raises(EngineError, match=r"needs about \d+ MB") as error_info:
        fit_additive_model(source)
    assert error_info.value.code == "memory_limit"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": [["a", "bb"]]}, "`model.pairs` names 'bb', which matches no column"),
        ({"pairs": [["a", "y"]]}, "'y', which is not a feature"),
        ({"pairs": [["a", "A"]]}, "pairs 'a' with itself"),
        ({"pairs": [["a"]]}, "at least 2 items"),
        ({"pairs": 101}, "less than or equal to 100"),
        ({"pairs": True}, "valid integer"),
        ({"select": "one_se"}, "`select` needs a search"),
        ({"family": "tweedie"}, "`power`"),
    ],
)
def test_spec_with_invalid_option_is_rejected_before_training(options, message):
    schema = Table.from_arrays(generate_regression_columns()).get_schema()
    with pytest.raises((EngineError, ValueError), match=message):
        validate_spec(TrainingSpec(target="y", model=ADDITIVE | options), schema)


@pytest.mark.parametrize(
    ("corrupt_estimator", "message"),
    [
        (lambda model: model["intercepts"].append(0.0), "`intercepts`"),
        (lambda model: model.update(family="binomial", link="logit"), "`family`"),
        (lambda model: model["axes"][0]["knots"].reverse(), "ascending `knots`"),
        (lambda model: model["axes"][0].update(variable=99), "`variable` is 99"),
        (lambda model: model["axes"][-1]["level_nodes"].append(10**9), "`level_nodes`"),
        (lambda model: model["terms"][0].update(axes=[99]), "`terms` must use each"),
        (lambda model: model["terms"].append(model["terms"][0]), "repeats a variable"),
        (lambda model: model["terms"][-1]["values"][0].pop(), "`values` and `std_errors`"),
        (lambda model: model["terms"][0]["weights"].insert(0, -1.0), "greater than or equal to 0"),
    ],
)
def test_import_of_inconsistent_file_is_rejected(corrupt_estimator, message):
    document = json.loads(get_predictor("additive").to_json())
    corrupt_estimator(document["estimator"])
    with pytest.raises(EngineError, match=message):
        Predictor.from_json(json.dumps(document))
