"""Tests of GLM training: agreement with glum and scikit-learn, separation, and ill-conditioned data."""

import numpy as np
import pandas as pd
import pytest
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LogisticRegression

from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.glm.families import make_family
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.glm import FAMILIES_BY_ID, SyntheticData

STRENGTH = 0.01
NO_VALIDATION = {"kind": "none"}
LOGISTIC = make_family("binomial")
# glum has no probit, and no inverse link that constrains its scores to be positive.
GLUM_FAMILIES = {
    name: family
    for name, family in FAMILIES_BY_ID.items()
    if family.link.name not in ("probit", "inverse", "softmax")
    and not family.loss_functions.requires_positive_scores
}


def build_table(sample, **extra_columns):
    """Return the `SyntheticData` `sample` and `extra_columns` as a `Table`, and spec fields for its roles.

    Those fields name the weights and offset columns, if `sample` has them.
    """
    role_columns = {
        name: array for name in ("weights", "offset") if (array := getattr(sample, name)) is not None
    }
    columns = {f"x{index}": np.array(column) for index, column in enumerate(sample.x.T)}
    return Table.from_arrays(columns | role_columns | {"y": sample.y} | extra_columns), {
        name: name for name in role_columns
    }


def train_on_synthetic_data(sample, model=None, rows_per_shard=1_000, extra_columns=None, **spec):
    """Train a GLM on the `SyntheticData` `sample` plus `extra_columns`. Return the result and the table.

    The family is that of `sample`. `model` has further model options, and `spec` other spec fields.
    """
    table, role_fields = build_table(sample, **extra_columns or {})
    family = sample.family
    family_options = {"family": family.name, "link": family.link.name}
    family_options |= {family.parameter_name: family.parameter} if family.parameter_name else {}
    spec = TrainingSpec(target="y", model=family_options | (model or {}), **role_fields, **spec)
    return train_model(DataSource.from_table(table, rows_per_shard=rows_per_shard), spec), table


def standardise_features(sample):
    """Return `sample.x` standardised to weighted mean 0 and standard deviation 1, and the column scales."""
    centred_features = sample.x - np.average(sample.x, axis=0, weights=sample.weights)
    scales = np.sqrt(np.average(centred_features**2, axis=0, weights=sample.weights))
    return centred_features / scales, scales


def assert_elastic_net_matches_reference(sample, l1_ratio, expected_coefficients, expected_means):
    """Assert that an elastic net with `l1_ratio` on `sample` matches a reference fit and its objective.

    `expected_means` are the reference's predictions, and `expected_coefficients` are standardised.
    """
    model = {"penalty": "elastic_net", "lambda": STRENGTH, "l1_ratio": l1_ratio}
    result, table = train_on_synthetic_data(sample, model, validation=NO_VALIDATION)
    coefficients = np.array([row.value for row in result.record.theta]).reshape(-1, 1 + sample.x.shape[1])[
        :, 1:
    ]
    means = result.predictor.predict(table).expected

    def compute_objective(coefficients, means):
        """Return half the mean deviance of `means`, plus the elastic net penalty of `coefficients`."""
        penalty = l1_ratio * np.abs(coefficients).sum() + (1 - l1_ratio) / 2 * (coefficients**2).sum()
        return (
            np.average(sample.family.compute_deviance(sample.y, means), weights=sample.weights) / 2
            + STRENGTH * penalty
        )

    actual_cost = compute_objective(coefficients * standardise_features(sample)[1], means)
    assert means == pytest.approx(expected_means, abs=1e-5)
    assert actual_cost == pytest.approx(compute_objective(expected_coefficients, expected_means), rel=1e-7)
    assert result.record.history.cost[-1] == pytest.approx(actual_cost, rel=1e-10)


@pytest.mark.parametrize("family", GLUM_FAMILIES.values(), ids=GLUM_FAMILIES)
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_penalised_glm_matches_glum(family, l1_ratio):
    sample = SyntheticData.generate_sample(family, column_count=6, with_weights_and_offset=True)
    name = family.name.replace("_", ".") + (f" ({family.parameter})" if family.parameter_name else "")
    standardised_x = pd.DataFrame(standardise_features(sample)[0])
    reference = GeneralizedLinearRegressor(
        family=name, link=family.link.name, alpha=STRENGTH, l1_ratio=l1_ratio, gradient_tol=1e-8
    ).fit(standardised_x, sample.y, sample_weight=sample.weights, offset=sample.offset)
    assert_elastic_net_matches_reference(
        sample, l1_ratio, reference.coef_, reference.predict(standardised_x, offset=sample.offset)
    )


@pytest.mark.parametrize("name", ["binomial", "multinomial"])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_penalised_classifier_matches_scikit_learn(name, l1_ratio):
    sample = SyntheticData.generate_sample(make_family(name), column_count=6)
    standardised_x = standardise_features(sample)[0]
    reference = LogisticRegression(
        C=1 / (len(standardised_x) * STRENGTH),
        l1_ratio=l1_ratio,
        solver="saga",
        tol=1e-10,
        max_iter=10_000,
        random_state=0,
    ).fit(standardised_x, sample.y)
    probabilities = reference.predict_proba(standardised_x)
    assert_elastic_net_matches_reference(
        sample,
        l1_ratio,
        reference.coef_,
        probabilities if sample.family.has_score_per_class else probabilities[:, 1],
    )


@pytest.mark.parametrize("family", FAMILIES_BY_ID.values(), ids=FAMILIES_BY_ID)
def test_lambda_search_is_independent_of_shard_size(family):
    sample, model = (
        SyntheticData.generate_sample(family, with_weights_and_offset=True),
        {"penalty": "lasso", "lambda": [0.1, 0.03, 0.01, 0.003]},
    )
    single_shard_record, multi_shard_record = (
        train_on_synthetic_data(sample, model, rows_per_shard, validation={"folds": 2})[0].record
        for rows_per_shard in (300, 170)
    )
    assert [row.value for row in multi_shard_record.theta] == pytest.approx(
        [row.value for row in single_shard_record.theta], abs=1e-10
    )
    assert len(single_shard_record.search.candidates) == len(model["lambda"])
    for expected, actual in zip(
        single_shard_record.search.candidates, multi_shard_record.search.candidates, strict=True
    ):
        assert actual.folds == pytest.approx(expected.folds, abs=1e-10)


def get_diagnostics_by_code(record):
    """Return the diagnostics of `record`, keyed by code."""
    return {diagnostic.code: diagnostic for diagnostic in record.diagnostics}


def make_separated_sample():
    """Return logistic data and an extra column `kind`, whose level `c` has only positive targets."""
    sample = SyntheticData.generate_sample(LOGISTIC)
    levels = np.array(["a", "b", "c"])[np.arange(300) % 3]
    sample.y[levels == "c"] = 1
    return sample, {"kind": levels.tolist()}


def test_unpenalised_fit_with_separating_level_reports_severe_separation():
    sample, extra_columns = make_separated_sample()
    record = train_on_synthetic_data(sample, {"penalty": "none"}, extra_columns=extra_columns)[0].record
    diagnostic = get_diagnostics_by_code(record)["separation"]
    assert (diagnostic.severity, diagnostic.columns, record.converged) == ("severe", ["kind"], False)
    assert [row.term for row in record.theta if row.std_error is None] == ["kind=c"]


def test_auto_penalty_with_separated_classes_selects_ridge():
    sample = SyntheticData.generate_sample(LOGISTIC)
    sample.y[:] = sample.x[:, 0] > np.median(sample.x[:, 0])
    record = train_on_synthetic_data(sample)[0].record
    assert {"auto_penalty", "separation"} <= get_diagnostics_by_code(record).keys()
    assert record.converged
    assert record.lambda_ > 0


@pytest.mark.parametrize("name", ["binomial", "multinomial", "poisson"])
def test_separation_check_with_many_levels_reports_only_separated_level(name):
    sample, level = (
        SyntheticData.generate_sample(make_family(name), row_count=2_020, column_count=1),
        np.arange(2_020) % 101,
    )
    sample.y[:303] = np.minimum(np.arange(303) // 101, sample.y.max())  # every level has every class
    extra_columns = {"kind": np.char.mod("k%03d", level)}
    spec = {"extra_columns": extra_columns, "validation": {"kind": "holdout"}}
    assert "separation" not in get_diagnostics_by_code(train_on_synthetic_data(sample, **spec)[0].record)
    sample.y[level == 7] = 0
    for model in ({"penalty": "none"}, {}):
        diagnostic = get_diagnostics_by_code(train_on_synthetic_data(sample, model, **spec)[0].record)[
            "separation"
        ]
        assert diagnostic.message.startswith("The terms 'kind=k007' predict")


def test_separated_fold_fit_does_not_leak_validation_rows():
    sample = SyntheticData.generate_sample(LOGISTIC, row_count=40, column_count=30)
    sample.y[:] = np.arange(40) % 2
    record = train_on_synthetic_data(sample, {"penalty": "none"})[0].record
    assert record.metrics.train["accuracy"] == 1
    assert record.metrics.validation["accuracy"] < 0.75


def test_train_with_single_row_class_raises_error_with_class_label():
    sample = SyntheticData.generate_sample(make_family("multinomial"))
    sample.y[0] = 7
    with pytest.raises(EngineError, match="7"):
        train_on_synthetic_data(sample)


@pytest.mark.parametrize(("name", "value"), [("poisson", -1), ("gamma", 0)])
def test_train_with_target_outside_family_support_raises_error_with_value(name, value):
    sample = SyntheticData.generate_sample(make_family(name))
    sample.y[5] = value
    with pytest.raises(EngineError, match=f"`y` contains {value}, but the {name} family"):
        train_on_synthetic_data(sample)


@pytest.mark.parametrize("name", ["binomial", "poisson", "multinomial"])
@pytest.mark.parametrize(
    "model", [{}, {"penalty": "lasso", "lambda": STRENGTH}], ids=["unpenalised", "lasso"]
)
def test_glm_on_unix_timestamps_matches_fit_on_hours(name, model):
    sample = SyntheticData.generate_sample(make_family(name))
    hours_result, table = train_on_synthetic_data(sample, model)
    sample.x[:, 0] = 1.7e9 + 3_600 * sample.x[:, 0]
    seconds_result, timestamp_table = train_on_synthetic_data(sample, model)
    assert seconds_result.record.converged
    expected = hours_result.predictor.predict(table).expected
    assert seconds_result.predictor.predict(timestamp_table).expected == pytest.approx(expected, abs=1e-8)
    assert seconds_result.record.fold_scores == pytest.approx(hours_result.record.fold_scores, abs=1e-8)


def test_auto_penalty_over_unpenalised_parameter_limit_selects_ridge(monkeypatch):
    monkeypatch.setattr("engine.estimators.linear.trainer.MAX_UNPENALISED_PARAMETERS", 11)
    record = train_on_synthetic_data(
        SyntheticData.generate_sample(make_family("multinomial")), validation={"kind": "holdout"}
    )[0].record
    assert "auto_penalty" in get_diagnostics_by_code(record)
