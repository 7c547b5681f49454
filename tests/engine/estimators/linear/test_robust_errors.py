"""Tests of robust and clustered standard errors, with statsmodels as the reference."""

import numpy as np
import pytest
import statsmodels.api as sm
from pydantic import ValidationError
from scipy import stats

from engine.core.errors import EngineError
from engine.data.table import Table
from engine.estimators.linear import sandwich
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.training import TrainingSpec
from tests.support.linear import NO_VALIDATION, fit_record
from tests.support.shards import train_on_remote_shards

FEATURES = ["a", "b", "region"]
CLUSTERED = {"kind": "cluster", "column": "household"}
COVARIANCES = {"HC1": {"kind": "hc1"}, "HC3": {"kind": "hc3"}, "cluster": CLUSTERED}
GLM_CASES = {
    "poisson": ({"family": "poisson"}, sm.families.Poisson()),
    "logit": ({"family": "binomial"}, sm.families.Binomial()),
    "probit": ({"family": "binomial", "link": "probit"}, sm.families.Binomial(sm.families.links.Probit())),
    "gamma": ({"family": "gamma"}, sm.families.Gamma(sm.families.links.Log())),
}


def generate_clustered_columns(family="gaussian", row_count=500, household_count=50):
    """Return `row_count` rows with a target `y` of `family`, correlated within each `household`."""
    rng = np.random.default_rng(0)
    household = rng.permutation(row_count) % household_count
    a = rng.normal(size=row_count) + rng.normal(size=household_count)[household]
    b, region = rng.uniform(100, 110, row_count), rng.choice(["east", "north", "west"], row_count)
    signal = 0.3 * a + 0.4 * (region == "west") + 0.5 * rng.normal(size=household_count)[household]
    targets = {
        "gaussian": signal + np.exp(a / 3) * rng.normal(size=row_count),
        "poisson": rng.poisson(np.exp(signal)),
        "binomial": signal + rng.logistic(size=row_count) > 0,
        "gamma": rng.gamma(2, np.exp(signal)),
        "multinomial": np.digitize(signal + rng.logistic(size=row_count), [-0.5, 1]),
    }
    weights = rng.uniform(0.5, 2, row_count)
    return {
        "a": a,
        "b": b,
        "region": region,
        "household": household,
        "w": weights,
        "y": targets[family] * 1.0,
    }


def build_design_matrix(columns):
    """Return the design matrix of `FEATURES` in `columns`, with an intercept."""
    indicators = [columns["region"] == level for level in ("north", "west")]
    return np.column_stack([np.ones(len(columns["y"])), columns["a"], columns["b"], *indicators])


def build_statsmodels_options(columns, cov_type):
    """Return the arguments of a statsmodels `fit` for `cov_type` on `columns`."""
    cluster_options = {"cov_kwds": {"groups": columns["household"]}} if cov_type == "cluster" else {}
    return {"cov_type": cov_type, "use_t": True, **cluster_options}


def get_coefficient_field(record, name):
    """Return the field `name` of each coefficient of `record`, with NaN for null."""
    return np.array([getattr(coefficient, name) for coefficient in record.theta], np.float64)


def list_diagnostic_codes(record):
    """Return the codes of the diagnostics of `record`."""
    return [diagnostic.code for diagnostic in record.diagnostics]


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("cov_type", COVARIANCES)
def test_covariance_of_least_squares_matches_statsmodels(cov_type, weights):
    columns = generate_clustered_columns()
    record = fit_record(
        columns, features=FEATURES, weights=weights, model={"covariance": COVARIANCES[cov_type]}
    )
    reference_model = sm.WLS(columns["y"], build_design_matrix(columns), columns["w"] if weights else 1.0)
    expected = reference_model.fit(**build_statsmodels_options(columns, cov_type))
    assert get_coefficient_field(record, "std_error") == pytest.approx(expected.bse, rel=1e-6)
    assert get_coefficient_field(record, "p_value") == pytest.approx(expected.pvalues, rel=1e-6)
    assert get_coefficient_field(record, "ci_low") == pytest.approx(expected.conf_int()[:, 0], rel=1e-6)


@pytest.mark.parametrize("cov_type", COVARIANCES)
@pytest.mark.parametrize(("options", "family"), GLM_CASES.values(), ids=GLM_CASES)
def test_covariance_of_glm_matches_statsmodels(options, family, cov_type):
    columns = generate_clustered_columns(options["family"])
    matrix, model = build_design_matrix(columns), options | {"covariance": COVARIANCES[cov_type]}
    record = fit_record(columns, features=FEATURES, model=model, **NO_VALIDATION)
    fit_options = build_statsmodels_options(columns, "cluster" if cov_type == "cluster" else "HC0")
    reference = sm.GLM(columns["y"], matrix, family).fit(tol=1e-12, tol_criterion="params", **fit_options)
    expected = reference.bse
    if cov_type == "HC1":
        expected = expected * np.sqrt(len(matrix) / reference.df_resid)
    elif cov_type == "HC3":
        working_target = matrix @ reference.params + reference.resid_working
        expected = sm.WLS(working_target, matrix, family.weights(reference.mu)).fit(cov_type="HC3").bse
    assert get_coefficient_field(record, "std_error") == pytest.approx(expected, rel=1e-6)


def test_clustered_errors_of_multinomial_match_statsmodels():
    columns = generate_clustered_columns("multinomial")
    record = fit_record(columns, features=FEATURES, model={"family": "multinomial", "covariance": CLUSTERED})
    reference = sm.MNLogit(columns["y"], build_design_matrix(columns)).fit(
        disp=False, **build_statsmodels_options(columns, "cluster")
    )
    std_errors = get_coefficient_field(record, "std_error")
    assert np.isnan(std_errors[:5]).all()
    assert std_errors[5:] == pytest.approx(reference.bse.T.ravel(), rel=1e-6)


@pytest.mark.parametrize("cov_type", COVARIANCES)
def test_covariance_over_remote_shards_in_several_passes_matches_in_memory_fit(cov_type, monkeypatch):
    columns = generate_clustered_columns("poisson")
    columns["household"] = np.char.add("h", columns["household"].astype(str))
    spec = {"features": FEATURES, "model": {"family": "poisson", "covariance": COVARIANCES[cov_type]}}
    expected = get_coefficient_field(fit_record(columns, **spec), "std_error")
    monkeypatch.setattr(sandwich, "_MAX_CLUSTER_SUM_VALUES", 100)
    record = train_on_remote_shards(columns, **spec).record
    assert get_coefficient_field(record, "std_error") == pytest.approx(expected, rel=1e-8)


def test_robust_errors_with_ill_conditioned_and_aliased_terms_match_centred_reference():
    columns = generate_clustered_columns()
    year = np.round(columns["b"]) + 1900
    columns |= {"year": year, "square": year**2, "cube": year**3, "copy": 2 * columns["a"]}
    record = fit_record(
        columns,
        features=["a", "copy", "year", "square", "cube"],
        model={"covariance": "hc3"},
        detect_codes=False,
    )
    matrix = np.column_stack([columns["a"], np.vander(year - 2005, 4)])
    expected = sm.OLS(columns["y"], matrix).fit(cov_type="HC3").bse
    std_errors = get_coefficient_field(record, "std_error")
    assert std_errors[[1, 5]] == pytest.approx(expected[:2], rel=1e-5)
    assert np.isnan(std_errors[2])


def test_default_covariance_with_forty_groups_is_clustered_with_t_tests():
    columns = generate_clustered_columns("poisson", household_count=40)
    record = fit_record(columns, model={"family": "poisson"}, validation={"group": "household"})
    assert record.spec.model.covariance.model_dump() == CLUSTERED
    assert record.statistics.clusters == 40
    t_values = get_coefficient_field(record, "value") / get_coefficient_field(record, "std_error")
    assert get_coefficient_field(record, "p_value") == pytest.approx(2 * stats.t.sf(np.abs(t_values), 39))
    assert fit_record(columns, **record.spec.model_dump()).theta == record.theta


def test_default_covariance_with_few_groups_is_classical_with_diagnostic():
    columns = generate_clustered_columns(household_count=39)
    record = fit_record(columns, features=FEATURES, validation={"group": "household"})
    assert get_coefficient_field(record, "std_error") == pytest.approx(
        sm.OLS(columns["y"], build_design_matrix(columns)).fit().bse
    )
    assert "errors_not_clustered" in list_diagnostic_codes(record)
    assert "few_clusters" in list_diagnostic_codes(fit_record(columns, model={"covariance": CLUSTERED}))


def test_default_covariance_of_legacy_spec_without_covariance_fields_is_classical():
    columns = generate_clustered_columns()
    spec = fit_record(columns, features=FEATURES, validation={"group": "household"}).spec.model_dump()
    del spec["cluster_by_group"], spec["model"]["covariance"]
    expected = sm.OLS(columns["y"], build_design_matrix(columns)).fit().bse
    assert get_coefficient_field(fit_record(columns, **spec), "std_error") == pytest.approx(expected)


def test_clustered_errors_without_refit_count_only_training_groups():
    validation = {"kind": "holdout", "group": "household"}
    record = fit_record(generate_clustered_columns(household_count=100), validation=validation, refit=False)
    assert record.statistics.clusters == 80


def test_cluster_column_in_comparison_is_excluded_from_features():
    spec = {"target": "y", "interpretable_only": True, "model": {"covariance": CLUSTERED}}
    models = compare_candidates(
        Table.from_arrays(generate_clustered_columns()), CompareSpec.model_validate(spec)
    ).models
    assert models["plain"].record.statistics.clusters == 50
    assert {"ridge", "additive"} < models.keys()
    assert not any("household" in model.record.spec.features for model in models.values())


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [
        ({"covariance": "hc1", "penalty": "ridge"}, "a penalised fit doesn't report"),
        ({"covariance": {"kind": "cluster"}}, "needs a `column`"),
        ({"covariance": {"kind": "hc1", "column": "a"}}, "needs `kind: cluster`"),
        ({"covariance": {"kind": "cluster", "column": "absent"}}, "`model.covariance.column`"),
        ({"covariance": "hc3", "family": "quantile"}, "leverage"),
        ({"covariance": "hc3", "family": "multinomial"}, "leverage"),
    ],
)
def test_covariance_with_invalid_option_is_rejected_at_submission(model, expected_message):
    schema = Table.from_arrays(generate_clustered_columns("multinomial")).get_schema()
    with pytest.raises((EngineError, ValidationError), match=expected_message):
        validate_spec(TrainingSpec.model_validate({"target": "y", "model": model}), schema)


@pytest.mark.parametrize(
    ("second_value", "expected_message"), [(np.nan, "never imputed"), (1, "has one value")]
)
def test_cluster_column_with_missing_or_constant_values_is_rejected(second_value, expected_message):
    columns = generate_clustered_columns()
    columns["household"] = np.where(columns["a"] > 0, 1.0, second_value)
    with pytest.raises(EngineError, match=expected_message):
        fit_record(columns, model={"covariance": CLUSTERED})


def test_clustered_std_errors_with_active_monotone_constraint_match_fit_without_that_term():
    columns = generate_clustered_columns()
    record = fit_record(
        columns, features=FEATURES, model={"covariance": CLUSTERED, "monotone": {"a": "decreasing"}}
    )
    expected = sm.OLS(columns["y"], np.delete(build_design_matrix(columns), 1, axis=1)).fit(
        **build_statsmodels_options(columns, "cluster")
    )
    assert get_coefficient_field(record, "std_error") == pytest.approx(
        np.insert(expected.bse, 1, np.nan), nan_ok=True
    )
