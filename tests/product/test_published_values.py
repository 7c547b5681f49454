"""Tests that reproduce published fits through the API, to the precision of the published values."""

import csv
import json
from decimal import Decimal

import numpy as np
import pytest

from tests.support.api import train_model, upload_dataset

INTERCEPT = "(intercept)"

STATISTICS = {"aic", "deviance", "null_deviance", "df_residual", "dispersion"}


@pytest.fixture(scope="module")
def published_values(public_data):
    """Return the published coefficients and statistics, keyed by data set."""
    return json.loads((public_data / "published.json").read_text())


@pytest.fixture
def model_factory(client, public_data):
    """Return a function that trains on a public data file without validation and returns the model."""

    def train_and_get_model(file, target, model, **spec):
        """Upload `file`, train on `target` without validation, and return the model's JSON.

        `model` is the model options and `spec` any other request fields. Assert that the fit converged.
        """
        dataset = upload_dataset(client, public_data / file)
        result = train_model(client, dataset, target, model=model, validation={"kind": "none"}, **spec)
        model_detail = client.get(f"/models/{result['model_id']}").raise_for_status().json()
        assert model_detail["converged"]
        return model_detail

    return train_and_get_model


def build_last_digit_approx(value):
    """Return `pytest.approx(value)` with a tolerance of half a unit in the last decimal digit of `value`."""
    return pytest.approx(value, abs=10.0 ** Decimal(repr(value)).as_tuple().exponent / 2)


def get_coefficient_field(model, field, terms):
    """Return `field` of each of `model`'s coefficients, in the order of `terms`."""
    coefficients_by_term = {coefficient["term"]: coefficient for coefficient in model["theta"]}
    assert len(coefficients_by_term) == len(terms)
    return [coefficients_by_term[INTERCEPT if term == "Intercept" else term][field] for term in terms]


def assert_matches_published(model, terms, published_fit):
    """Assert that `model`'s coefficients of `terms`, standard errors and statistics match `published_fit`."""
    assert get_coefficient_field(model, "value", terms) == [
        build_last_digit_approx(value) if abs(value) > 1e-12 else pytest.approx(0)
        for value in published_fit["coef"]
    ]
    assert get_coefficient_field(model, "std_error", terms) == [
        build_last_digit_approx(value) for value in published_fit["se"]
    ]
    for name in published_fit.keys() & STATISTICS:
        assert model["statistics"][name] == build_last_digit_approx(published_fit[name])


def test_logistic_fit_on_heart_disease_matches_published_values(model_factory, published_values):
    heart_reference = published_values["saheart"]
    terms = heart_reference["terms"]
    model = model_factory(
        heart_reference["file"], "chd", {}, features=[term.partition("=")[0] for term in terms[1:]]
    )
    assert_matches_published(model, terms, heart_reference["table_4_2"])
    coefficients, std_errors = np.array(
        [get_coefficient_field(model, field, terms) for field in ("value", "std_error")]
    )
    assert coefficients / std_errors == pytest.approx(heart_reference["table_4_2"]["z"], abs=0.005)
    assert_matches_published(model, terms, heart_reference["converged"])


def test_logistic_fit_on_admissions_matches_published_values(model_factory, published_values):
    admissions_reference = published_values["ucla_admissions"]
    model = model_factory(admissions_reference["file"], "admit", {}, categorical=["rank"])
    assert get_coefficient_field(model, "value", admissions_reference["terms"]) == [
        build_last_digit_approx(value) for value in admissions_reference["r"]["coef"]
    ]
    assert get_coefficient_field(model, "std_error", admissions_reference["terms"]) == [
        build_last_digit_approx(value) for value in admissions_reference["r"]["se"]
    ]
    for name in ("deviance", "null_deviance", "aic"):
        assert model["statistics"][name] == pytest.approx(
            admissions_reference["more_digits"][name], rel=1e-12
        )
    assert model["statistics"]["df_residual"] == admissions_reference["r"]["df_residual"]


def test_poisson_fit_on_dobson_trial_matches_published_values(model_factory, published_values):
    dobson_reference = published_values["dobson"]
    model = model_factory(
        dobson_reference["file"], "counts", {"family": "poisson"}, categorical=["outcome", "treatment"]
    )
    assert_matches_published(model, dobson_reference["terms"], dobson_reference["r"])
    precise_values = dobson_reference["more_digits"]
    assert get_coefficient_field(model, "value", dobson_reference["terms"])[:3] == pytest.approx(
        precise_values["first_three_coef"], rel=1e-9
    )
    assert model["statistics"]["aic"] == pytest.approx(precise_values["aic"], rel=1e-12)


def test_poisson_fit_on_warpbreaks_matches_published_values(model_factory, published_values):
    warpbreaks_reference = published_values["warpbreaks"]
    model = model_factory(
        warpbreaks_reference["file"], "breaks", {"family": "poisson"}, reference={"tension": "L"}
    )
    assert_matches_published(model, warpbreaks_reference["terms"], warpbreaks_reference)


def test_poisson_fit_with_exposure_on_insurance_matches_published_values(model_factory, published_values):
    insurance_reference = published_values["insurance"]
    model = model_factory(
        insurance_reference["file"],
        "Claims",
        {"family": "poisson"},
        features=["District", "Group", "Age"],
        categorical=["District"],
        reference={"Group": "<1l", "Age": "<25"},
        exposure="Holders",
    )
    dummy_coding_reference = insurance_reference["dummy_coding"]
    assert_matches_published(
        model,
        dummy_coding_reference["terms"],
        {"coef": dummy_coding_reference["coef"], "se": dummy_coding_reference["se"]},
    )
    for name in ("deviance", "null_deviance", "df_residual", "aic"):
        assert model["statistics"][name] == build_last_digit_approx(insurance_reference["r"][name])


@pytest.mark.parametrize("link", ["inverse", "log", "identity"])
def test_gamma_fit_on_clotting_times_matches_published_values(model_factory, published_values, link):
    """Compare to four significant digits, because the published fits are not fully converged."""
    clotting_reference = published_values["clotting"]
    model = model_factory(
        clotting_reference["file"], "lot1", {"family": "gamma", "link": link}, features=["log_u"]
    )
    published_fit = clotting_reference[f"gamma_{link}"]
    assert get_coefficient_field(model, "value", clotting_reference["terms"]) == pytest.approx(
        published_fit["coef"], rel=1e-4
    )
    assert get_coefficient_field(model, "std_error", clotting_reference["terms"]) == pytest.approx(
        published_fit["se"], rel=1e-4
    )
    assert published_fit.keys() & STATISTICS
    for name in published_fit.keys() & STATISTICS:
        assert model["statistics"][name] == pytest.approx(published_fit[name], rel=1e-4)


def test_degree_six_logistic_fit_on_microchips_matches_published_accuracy(
    model_factory, published_values, client, public_data
):
    microchip_reference = published_values["microchip"]
    ridge_options = {"penalty": "ridge", "lambda": 1 / 118, "standardize": False}
    basis = [{"kind": "polynomial", "columns": ["test1", "test2"], "degree": 6}]
    model = model_factory(microchip_reference["file"], "accepted", ridge_options, basis=basis)
    assert len(model["theta"]) == 28
    rows = list(csv.DictReader((public_data / microchip_reference["file"]).read_text().splitlines()))
    columns = {name: [float(row[name]) for row in rows] for name in ("test1", "test2")}
    response = (
        client.post(f"/models/{model['id']}/predict", json={"columns": columns}).raise_for_status().json()
    )
    is_correct = np.equal(response["predictions"], [int(row["accepted"]) for row in rows])
    assert 100 * is_correct.mean() == build_last_digit_approx(microchip_reference["train_accuracy_percent"])
    assert model["metrics"]["train"]["accuracy"] == pytest.approx(is_correct.mean())
