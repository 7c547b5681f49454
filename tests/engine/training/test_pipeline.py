"""Tests of `train_model`: reproducibility, agreement with scikit-learn, defaults and spec validation."""

import numpy as np
import pytest
from pydantic import ValidationError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error

from engine.core.base_schema import format_field_path
from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import ColumnInfo, Schema, Table
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


def make_columns(row_count=300, seed=0):
    """Return `row_count` rows by column: features, weights, fold ids and four kinds of target.

    The targets are `y` (numeric), `size` (positive), `churn` (binary) and `band` (three classes).
    """
    rng = np.random.default_rng(seed)
    a, b, noise = rng.normal(size=(3, row_count))
    color = rng.choice(["red", "green", "blue"], row_count)
    score = 1 + a - 0.5 * b + (color == "red")
    return {
        "a": a,
        "b": b,
        "color": color,
        "y": score + noise,
        "size": np.exp(score / 2 + noise / 2),
        "churn": np.where(score + 2 * noise > 1, "Yes", "No"),
        "band": np.array(["low", "mid", "top"])[np.digitize(score + 2 * noise, [0, 2])],
        "fold": np.arange(row_count) % 3,
        "w": rng.uniform(0.5, 2, row_count),
    }


def train_with_defaults(columns=None, **spec):
    """Train on `columns` (default: `make_columns()`) with the spec fields `spec`, and return the model.

    The default target is `y`, and the default features are `a` and `b`.
    """
    spec = {"target": "y", "features": ["a", "b"]} | spec
    return train_model(Table.from_arrays(columns or make_columns()), TrainingSpec.model_validate(spec))


def get_diagnostic_codes(trained_model):
    """Return the set of diagnostic codes in the record of `trained_model`."""
    return {diagnostic.code for diagnostic in trained_model.record.diagnostics}


SPECS = {
    "default": {},
    "lasso": {"model": {"penalty": "lasso", "select": "one_se"}, "weights": "w"},
    "elastic_net": {"model": {"penalty": "elastic_net", "r": [0.2, 0.9]}, "validation": {"kind": "holdout"}},
    "log": {"target": "size", "target_transform": "log", "model": {"penalty": "ridge"}},
    "logistic": {"target": "churn", "metric": "auc", "model": {"penalty": "ridge", "lambda": [0.01, 1]}},
    "multinomial": {"target": "band", "validation": {"kind": "time", "column": "w", "folds": 3}},
    "gamma": {"target": "size", "model": {"family": "gamma"}, "refit": False},
    "additive": {"target": "churn", "model": {"kind": "additive"}, "weights": "w"},
    "tree": {"target": "churn", "model": {"kind": "tree"}},
    "early_stopping": {"model": {"solver": {"kind": "minibatch", "early_stopping": {"patience": 3}}}},
}


@pytest.mark.parametrize("name", SPECS)
def test_retraining_with_resolved_spec_reproduces_model(name):
    original_model = train_with_defaults(features=["a", "b", "color"], **SPECS[name])
    retrained_model = train_model(
        Table.from_arrays(make_columns()),
        TrainingSpec.model_validate_json(original_model.record.spec.model_dump_json()),
    )
    assert retrained_model.record == original_model.record
    assert retrained_model.predictor.to_json() == original_model.predictor.to_json()


@pytest.mark.parametrize("name", [name for name in SPECS if name != "early_stopping"])
def test_training_on_sharded_source_matches_single_shard(name):
    spec = TrainingSpec.model_validate({"target": "y", "features": ["a", "b", "color"]} | SPECS[name])
    table = Table.from_arrays(make_columns(2500))
    unsharded_record, sharded_record = (
        train_model(DataSource.from_table(table, rows_per_shard=row_count), spec).record
        for row_count in (2500, 700)
    )
    assert [coefficient.value for coefficient in sharded_record.theta] == pytest.approx(
        [coefficient.value for coefficient in unsharded_record.theta], abs=1e-8
    )
    assert sharded_record.fold_scores == pytest.approx(unsharded_record.fold_scores, abs=1e-8)
    assert sharded_record.scored.predicted == pytest.approx(unsharded_record.scored.predicted, abs=1e-7)
    assert sharded_record.scored.inputs == unsharded_record.scored.inputs


@pytest.mark.parametrize(
    ("row_count", "expected_sizes"),
    [
        (32_768, [32_768]),
        (40_000, [16_384, 16_384, 7_232]),
        (90_001, [32_768, 16_384, 16_384, 12_232, 12_233]),
    ],
)
def test_source_from_table_halves_large_last_shards_and_preserves_rows(row_count, expected_sizes):
    source = DataSource.from_table(Table.from_arrays({"x": np.arange(row_count)}))
    columns = list(source.shards.map_shards(lambda shard: shard["x"].values))
    assert [len(column) for column in columns] == expected_sizes
    assert np.concatenate(columns).tolist() == list(range(row_count))


def test_fold_scores_and_baseline_with_weights_match_sklearn():
    columns = make_columns()
    features, y, weights = np.c_[columns["a"], columns["b"]], columns["y"], columns["w"]
    fold_mses, baseline_mses = [], []
    for test_mask in (columns["fold"] == fold_id for fold_id in range(3)):
        predictions = (
            LinearRegression()
            .fit(features[~test_mask], y[~test_mask], weights[~test_mask])
            .predict(features[test_mask])
        )
        fold_mses.append(mean_squared_error(y[test_mask], predictions, sample_weight=weights[test_mask]))
        mean = np.average(y[~test_mask], weights=weights[~test_mask])
        baseline_mses.append(np.average((y[test_mask] - mean) ** 2, weights=weights[test_mask]))
    record = train_with_defaults(weights="w", validation={"kind": "predefined", "column": "fold"}).record
    assert record.fold_scores == pytest.approx(fold_mses)
    assert record.metrics.validation["mse"] == pytest.approx(np.mean(fold_mses))
    assert record.metrics.baseline["mse"] == pytest.approx(np.mean(baseline_mses))


def test_training_without_refit_excludes_holdout_from_final_fit():
    columns = make_columns()
    features, test_mask = np.c_[columns["a"], columns["b"]], columns["fold"] == 2
    reference_model = LogisticRegression(C=np.inf, tol=1e-12).fit(
        features[~test_mask], columns["churn"][~test_mask]
    )
    validation = {"kind": "predefined", "column": "fold", "holdout": 2}
    record = train_with_defaults(target="churn", refit=False, validation=validation).record
    assert [coefficient.value for coefficient in record.theta] == pytest.approx(
        [*reference_model.intercept_, *reference_model.coef_[0]], abs=1e-6
    )
    loss = log_loss(columns["churn"][test_mask], reference_model.predict_proba(features[test_mask]))
    assert record.metrics.validation["log_loss"] == pytest.approx(loss, abs=1e-7)
    assert np.sum(record.metrics.validation["confusion"]) == len(record.scored.actual) == test_mask.sum()


@pytest.mark.parametrize(("metric", "is_smeared"), [("mse", True), ("mae", False)])
def test_log_target_smearing_applies_for_mse_but_not_mae(metric, is_smeared):
    columns = make_columns()
    features, log_target = np.c_[columns["a"], columns["b"]], np.log1p(columns["size"])

    def predict_reference(train_selection):
        """Fit scikit-learn to the log target, and return predictions for all rows on the original scale.

        `train_selection` is the mask or slice of the training rows. If `is_smeared`, apply the smearing
        correction: multiply by the mean exponentiated training residual.
        """
        scores = (
            LinearRegression().fit(features[train_selection], log_target[train_selection]).predict(features)
        )
        return np.exp(scores) * (np.exp(log_target - scores)[train_selection].mean() if is_smeared else 1) - 1

    validation = {"kind": "predefined", "column": "fold"}
    model = {"penalty": "ridge", "lambda": [0, 1e3]}
    trained_model = train_with_defaults(
        target="size", target_transform="log1p", metric=metric, validation=validation, model=model
    )
    np.testing.assert_allclose(
        trained_model.predictor.predict(Table.from_arrays(columns)).values, predict_reference(slice(None))
    )
    compute_error = mean_squared_error if is_smeared else mean_absolute_error
    errors = [
        compute_error(columns["size"][test_mask], predict_reference(~test_mask)[test_mask])
        for test_mask in (columns["fold"] == fold for fold in range(3))
    ]
    assert trained_model.record.fold_scores == pytest.approx(errors)
    assert trained_model.record.search.best.folds == pytest.approx(errors)


def test_elastic_net_r_1_equals_ridge_and_l1_ratio_1_equals_lasso():
    """The API option `r` is the L2 fraction of the penalty, and `l1_ratio` is the L1 fraction."""

    def fit_coefficients(**model):
        """Return the coefficients fitted with the model options `model` and `lambda` = 0.6."""
        return [
            coefficient.value
            for coefficient in train_with_defaults(model={"lambda": 0.6} | model).record.theta
        ]

    assert fit_coefficients(penalty="elastic_net", r=1) == pytest.approx(fit_coefficients(penalty="ridge"))
    assert fit_coefficients(penalty="elastic_net", l1_ratio=1) == pytest.approx(
        fit_coefficients(penalty="lasso")
    )
    assert fit_coefficients(penalty="lasso")[2] == 0 != fit_coefficients(penalty="ridge")[2]


@pytest.mark.parametrize("validation", ["kfold", "holdout"])
def test_search_with_one_se_rule_selects_strongest_penalty_within_one_standard_error(validation):
    record = train_with_defaults(
        model={"penalty": "lasso", "select": "one_se"}, validation={"kind": validation}
    ).record
    search = record.search
    assert len(search.candidates) == 100
    assert [candidate.nonzero for candidate in search.candidates[:2]] == [0, 1]
    assert search.best.mean == min(candidate.mean for candidate in search.candidates)
    lambdas_within_one_se = [
        candidate.lambda_
        for candidate in search.candidates
        if candidate.mean <= search.best.mean + search.best.std_error
    ]
    assert record.lambda_ == search.one_se.lambda_ == max(lambdas_within_one_se) > search.best.lambda_
    assert record.metrics.validation["mse"] == pytest.approx(search.one_se.mean)


def test_positive_class_set_to_first_label_negates_coefficients_and_preserves_probabilities():
    default_model, flipped_model = (
        train_with_defaults(target="churn", model={"positive_class": label}) for label in (None, "No")
    )
    assert default_model.record.spec.model.positive_class == "Yes"
    assert [coefficient.value for coefficient in flipped_model.record.theta] == pytest.approx(
        [-coefficient.value for coefficient in default_model.record.theta]
    )
    table = Table.from_arrays(make_columns())
    np.testing.assert_allclose(
        flipped_model.predictor.predict(table).probabilities,
        default_model.predictor.predict(table).probabilities,
    )


@pytest.mark.parametrize(
    ("row_count", "model", "kind"),
    [(9, {}, "none"), (10, {}, "kfold"), (50_000, {}, "holdout"), (50_000, {"penalty": "ridge"}, "kfold")],
)
def test_default_validation_depends_on_row_count_and_search(row_count, model, kind):
    trained_model = train_with_defaults(make_columns(row_count), model=model)
    assert trained_model.record.spec.validation.kind == kind
    assert ("not_validated" in get_diagnostic_codes(trained_model)) == (kind == "none")


def test_training_drops_and_counts_rows_with_missing_target_or_zero_weight():
    columns = make_columns()
    columns["y"][:7], columns["w"][5:10] = np.nan, 0
    trained_model = train_with_defaults(columns, weights="w", validation={"kind": "none"})
    prefiltered_model = train_with_defaults(
        {name: values[10:] for name, values in columns.items()}, weights="w", validation={"kind": "none"}
    )
    assert trained_model.record.theta == prefiltered_model.record.theta
    [dropped_rows_diagnostic] = [
        diagnostic for diagnostic in trained_model.record.diagnostics if diagnostic.code == "rows_dropped"
    ]
    assert "7 have no target, 3 have a weight of 0" in dropped_rows_diagnostic.message


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ({"target": "color", "model": {"family": "gaussian"}}, "'color' is text"),
        ({"target": "color", "model": {"solver": {"kind": "normal_equations"}}}, "'color' is text"),
        ({"target": "band", "model": {"family": "binomial"}}, "has 3 values"),
        ({"target": "band", "model": {"threshold": 0.3}}, "two classes"),
        ({"target": "churn", "model": {"positive_class": "Maybe"}}, "'No', 'Yes'"),
        ({"metric": "auc"}, "more than 100 different values.*the metric `auc`"),
        ({"features": ["a"], "exclude": ["a"]}, "`exclude` removes every column in `features`"),
        ({"model": {"family": "poisson", "penalty": "none"}, "metric": "f1"}, "predicting classes"),
        ({"target_transform": "log"}, "values above 0"),
        ({"metric": "rmsle"}, "0 or more"),
        ({"model": {"penalty": "lasso"}, "validation": {"kind": "none"}}, "A search needs"),
        ({"model": {"penalty": "lasso", "solver": {"kind": "normal_equations"}}}, "can't fit"),
        (
            {"model": {"solver": {"kind": "sgd", "early_stopping": {"patience": 2}}}, "validation": {}},
            "one holdout",
        ),
        ({"filter": "a > 2.3", "validation": {"folds": 50}}, "50 folds need"),
        ({"filter": "a > 100"}, "300 fail the filter"),
        ({"features": ["a"], "weights": "b"}, "0 or more"),
        ({"exposure": "w"}, "needs a log link"),
        ({"target": "fold", "filter": "fold == 1"}, "only one value"),
    ],
)
def test_training_with_spec_incompatible_with_data_raises_specific_error(spec, expected_message):
    with pytest.raises(EngineError, match=expected_message):
        train_with_defaults(**spec)


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ({"weights": "signed"}, "'signed' has a minimum of -1"),
        ({"offset": "with_missing"}, "missing values"),
        ({"weights": "positive", "model": {"family": "poisson"}}, "`y` contains -1"),
        ({"filter": "y > 0", "refit": False, "validation": {}}, "one holdout"),
        ({"filter": "y > 0", "model": {"solver": {"kind": "coordinate_descent"}}}, "can't fit"),
    ],
)
def test_spec_validation_with_incompatible_schema_raises_error(spec, expected_message):
    signed_column, positive_column = ColumnInfo("number", 0, 50, -1, 9), ColumnInfo("number", 0, 50, 1, 9)
    column_with_missing = ColumnInfo("number", 3, 47, 1, 9)
    schema = Schema(
        50,
        {
            "y": signed_column,
            "signed": signed_column,
            "positive": positive_column,
            "with_missing": column_with_missing,
        },
    )
    with pytest.raises(EngineError, match=expected_message):
        validate_spec(TrainingSpec.model_validate({"target": "y"} | spec), schema)
    validate_spec(
        TrainingSpec(target="y", weights="signed", offset="with_missing", filter="signed > 0"), schema
    )


@pytest.mark.parametrize(
    ("model", "implied_options"),
    [
        ({"penalty": "lasso", "lambda": 0.1}, {"l1_ratio": 1, "threshold": 0.5, "select": "best"}),
        ({"penalty": "ridge", "lambda": 0.1}, {"r": 1}),
        ({"penalty": "none"}, {"lambda": 0, "select": "best"}),
        ({"kind": "tree", "prune": 0.1}, {"threshold": 0.5, "select": "best"}),
    ],
)
def test_training_with_options_set_to_their_defaults_returns_same_record(model, implied_options):
    assert (
        train_with_defaults(model=model | implied_options).record == train_with_defaults(model=model).record
    )


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"model": {"penalty": "lasso", "lambda": -1}}, "model.lambda"),
        ({"validation": {"kind": "predefined", "column": "a", "time": 1}}, "validation.time"),
        ({"basis": [{"kind": "spline", "columns": ["a"], "degree": 2}]}, "basis[0].degree"),
    ],
)
def test_spec_validation_error_reports_json_field_path(spec, path):
    with pytest.raises(ValidationError) as error_info:
        TrainingSpec.model_validate({"target": "y"} | spec)
    assert {format_field_path(error["loc"]) for error in error_info.value.errors()} == {path}


def test_search_with_tied_auc_selects_penalty_with_training_loss_no_higher_than_log_loss_search():
    spec = {"target": "churn", "features": ["a"], "model": {"penalty": "lasso"}}
    auc_record, log_loss_record = (
        train_with_defaults(**spec, metric="auc").record,
        train_with_defaults(**spec).record,
    )
    assert auc_record.metrics.train["log_loss"] <= log_loss_record.metrics.train["log_loss"]


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [
        ({"lambda": 1}, "needs a `penalty`"),
        ({"lambda_count": 20}, "`lambda_count` needs a `penalty`"),
        ({"penalty": "ridge", "lambda": 1, "lambda_count": 20}, "needs `lambda: auto`"),
        ({"penalty": "lasso", "l1_ratio": 0.5}, "elastic_net"),
        ({"penalty": "elastic_net", "l1_ratio": 0.5, "r": 0.5}, "not both"),
        ({"penalty": "ridge", "lambda": 1, "select": "one_se"}, "needs a search"),
        ({"solver": {"learning_rate": 0.1}}, "needs a solver with epochs"),
        ({"solver": {"kind": "sgd", "batch_size": 8}}, "minibatch"),
        ({"kind": "tree", "penalty": "ridge"}, "Extra inputs"),
    ],
)
def test_model_spec_with_incompatible_options_raises_error(model, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        TrainingSpec.model_validate({"target": "y", "model": model})


@pytest.mark.parametrize("scale", [1e-310, 1e-200, 1e200, 1e305])
@pytest.mark.parametrize("model", [{}, {"family": "gamma"}, {"kind": "tree"}], ids=str)
def test_training_with_target_magnitude_out_of_range_raises_error(model, scale):
    table = Table.from_arrays({"x": np.cos(np.arange(30.0)), "y": scale * np.arange(1.0, 31)})
    with pytest.raises(EngineError, match=r"largest absolute value of the target 'y' .* must be between"):
        train_model(table, TrainingSpec.model_validate({"target": "y", "model": model}))


def test_coefficient_path_with_many_rare_levels_includes_all_nonzero_terms():
    rng = np.random.default_rng(0)
    x, shop = rng.normal(size=400), np.char.mod("shop %d", np.arange(400) % 80)
    table = Table.from_arrays({"x": x, "shop": shop, "y": 0.3 * x + rng.normal(size=400)})
    record = train_model(
        table, TrainingSpec.model_validate({"target": "y", "model": {"penalty": "lasso"}})
    ).record
    nonzero_terms = {coefficient.term for coefficient in record.theta[1:] if coefficient.value}
    assert "x" in nonzero_terms
    assert nonzero_terms <= record.path.terms.keys()
