"""Training, prediction and comparison of models with text columns."""

import csv
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import ElasticNet, LogisticRegression, LogisticRegressionCV, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.experiments.comparison import compare_candidates
from engine.experiments.curves import compute_curve
from engine.experiments.spec import CompareSpec, CurveSpec
from engine.features.inputs import InputBatch
from engine.prediction.predictor import Predictor
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.released_defaults import _RELEASED_FIELDS
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.documents import generate_documents, generate_reviews
from tests.support.shards import make_remote_shards

REVIEWS = generate_reviews(400)


def build_table(target, features=("review", "price", "shop")):
    """Return the `features` of `REVIEWS`, and its column `target` as `y`."""
    return Table.from_arrays({name: REVIEWS[name] for name in features} | {"y": REVIEWS[target]})


def train_with_options(source, **options):
    """Train a model of `y` on `source`, with the spec's fields in `options`."""
    return train_model(source, TrainingSpec.model_validate({"target": "y"} | options))


def find_text_messages(record):
    """Return the messages of the `text_column` diagnostics of `record`."""
    return [diagnostic.message for diagnostic in record.diagnostics if diagnostic.code == "text_column"]


@pytest.mark.parametrize(
    ("target", "penalty", "reference_model"),
    [
        ("rating", "ridge", Ridge(alpha=400 * 1e-3, tol=1e-12)),
        ("rating", "elastic_net", ElasticNet(alpha=1e-3, tol=1e-12, max_iter=100_000)),
        ("liked", "ridge", LogisticRegression(alpha=400 * 1e-3, tol=1e-10, max_iter=5_000)),
        ("grade", "ridge", LogisticRegression(alpha=400 * 1e-3, tol=1e-10, max_iter=5_000)),
    ],
)
def test_text_fit_with_fixed_lambda_matches_scikit_learn(target, penalty, reference_model):
    table = build_table(target, ["review"])
    model = {"penalty": penalty, "lambda": 1e-3}
    predictor = train_with_options(table, text=["review"], model=model, validation={"kind": "none"}).predictor
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True, token_pattern=r"\w+")
    pipeline = make_pipeline(vectorizer, reference_model).fit(REVIEWS["review"], REVIEWS[target])
    predictions = predictor.predict(table)
    if target == "rating":
        assert_allclose(predictions.values, pipeline.predict(REVIEWS["review"]), atol=1e-4)
    else:
        assert_allclose(predictions.probabilities, pipeline.predict_proba(REVIEWS["review"]), atol=1e-4)


@pytest.mark.parametrize("target", ["rating", "liked", "grade"])
def test_text_column_with_default_spec_supports_search_explanation_and_export(target):
    table = build_table(target)
    trained_model = train_with_options(table)
    record, predictor = trained_model.record, Predictor.from_json(trained_model.predictor.to_json())
    assert (record.spec.text, record.spec.model.penalty) == (["review"], "ridge") and record.search
    assert record.converged and "is used as text" in find_text_messages(record)[0]
    assert next(iter(record.importances)) == "review" and "review" not in record.scored.inputs
    assert {"review:great", "review:not great"} <= {coefficient.term for coefficient in record.theta}
    assert record.metrics.baseline_margin > 3
    assert train_model(table, record.spec).predictor.to_json() == predictor.to_json()

    predictions = predictor.predict(table, explain=True)
    contributions = predictions.contributions
    assert_array_equal(predictions.expected, trained_model.predictor.predict(table).expected)
    assert_allclose(
        contributions.baseline + contributions.values.sum(axis=1), contributions.scores, atol=1e-9
    )
    assert_allclose(contributions.values.mean(axis=0), 0, atol=1e-6)
    row = InputBatch(1, [[REVIEWS[name][5]] for name in ("review", "price", "shop")])
    assert_array_equal(predictor.predict(row).expected, predictions.expected[5:6])

    texts = ["the NOT Awful", None, "völlig unbekannt"]
    predictions = predictor.predict(InputBatch(3, [texts, [10.0] * 3, ["west"] * 3]), explain=True)
    words, scores = predictions.contributions.words["review"], predictions.contributions.scores
    assert next(iter(words[0])) == "not awful" and words[1:] == [{}, {}]
    assert_allclose(np.sum(list(words[0].values()), axis=0), scores[0] - scores[1])
    warnings = [(issue.code, issue.row_indices.tolist()) for issue in predictions.warnings]
    assert warnings == [("imputed", [1]), ("unseen_category", [2])]


def test_text_search_scores_match_exact_fold_fits():
    documents, labels = generate_documents(600, mean_word_count=20, vocabulary_size=1_500)
    fold_ids = np.arange(600) % 3
    table = Table.from_arrays({"review": documents, "y": labels, "fold": fold_ids})
    search = train_with_options(table, validation={"kind": "predefined", "column": "fold"}).record.search
    terms = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit_transform(documents)
    assert len(search.candidates) == 13 and search.best != search.candidates[-1]
    for candidate in search.candidates[::4]:
        reference_model = LogisticRegression(alpha=400 * candidate.lambda_, tol=1e-10, max_iter=5_000)
        probabilities = reference_model.fit(terms[fold_ids > 0], labels[fold_ids > 0]).predict_proba(
            terms[fold_ids == 0]
        )
        expected_loss = -np.log(probabilities[np.arange(200), labels[fold_ids == 0].astype(int)]).mean()
        assert candidate.folds[0] == pytest.approx(expected_loss, rel=2e-3)


@pytest.mark.parametrize("memory_limit_bytes", [1e9, 1e4])
def test_text_fit_on_remote_shards_matches_in_memory_fit(memory_limit_bytes):
    table, options = build_table("liked"), {"text": ["review"], "model": {"penalty": "ridge", "lambda": 1e-3}}
    source = DataSource.from_table(table, rows_per_shard=150)
    remote_source = DataSource(source.schema, make_remote_shards(source.shards.shards, memory_limit_bytes))
    actual, expected = (
        train_with_options(training_source, **options).predictor for training_source in (remote_source, table)
    )
    assert_allclose(actual.predict(table).expected, expected.predict(table).expected, atol=1e-6)


def test_text_search_on_unequal_shards_matches_single_shard():
    table = build_table("liked")
    actual, expected = (
        train_with_options(source) for source in (DataSource.from_table(table, rows_per_shard=130), table)
    )
    for candidate, expected_candidate in zip(
        actual.record.search.candidates, expected.record.search.candidates, strict=True
    ):
        assert_allclose(candidate.folds, expected_candidate.folds, rtol=1e-4)
    assert_allclose(
        actual.predictor.predict(table).expected, expected.predictor.predict(table).expected, atol=1e-6
    )


def test_text_fit_with_weights_dates_and_exposure_has_calibrated_intervals():
    columns, rng = generate_reviews(1_200, seed=1), np.random.default_rng(0)
    years = rng.uniform(0.5, 2, 1_200)
    table = Table.from_arrays(
        {
            "review": columns["review"],
            "note": np.where(rng.random(1_200) < 0.5, None, columns["review"][::-1]),
            "day": np.datetime64("2024-01-01") + rng.integers(0, 90, 1_200),
            "years": years,
            "weight": rng.integers(1, 3, 1_200),
            "y": rng.gamma(20, years * np.exp(columns["rating"] / 2) / 20),
        }
    )
    options = {"exposure": "years", "weights": "weight", "model": {"family": "gamma", "link": "log"}}
    trained_model = train_with_options(table.take_rows(slice(800)), **options)
    assert trained_model.record.spec.text == ["review", "note"] and trained_model.record.converged
    test_table = table.take_rows(slice(800, None))
    lower_bounds, upper_bounds = trained_model.predictor.predict(test_table, interval=0.9).intervals.T
    assert (
        0.84
        < np.mean((lower_bounds <= test_table["y"].values) & (test_table["y"].values <= upper_bounds))
        < 0.96
    )


@pytest.mark.parametrize(
    "options",
    [
        {"model": {"kind": "tree"}},
        {"model": {"kind": "additive"}},
        {"model": {"kind": "boosting"}},
        {"model": {"penalty": "none"}},
        {"model": {"penalty": "ridge", "lambda": [0, 1]}},
        {"model": {"solver": {"kind": "sgd"}}},
        {"model": {"family": "quantile"}},
        {"model": {"covariance": {"kind": "hc1"}}},
        {"validation": {"kind": "none"}},
    ],
)
def test_text_column_with_unsupported_option_is_rejected_if_explicit_and_otherwise_ignored(options):
    schema = build_table("rating").get_schema()
    bound_spec = validate_spec(TrainingSpec.model_validate({"target": "y"} | options), schema)
    assert bound_spec.spec.text == [] and "are not used, because" in bound_spec.diagnostics[0].message
    with pytest.raises(EngineError, match="`text` can't be used, because"):
        validate_spec(TrainingSpec.model_validate({"target": "y", "text": ["review"]} | options), schema)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"text": ["price"]}, "a number column"),
        ({"text": ["reviews"]}, "`text`"),
        ({"text": ["y"]}, "is the target"),
        ({"text": ["review"], "exclude": ["review"]}, "both `text` and `exclude`"),
        ({"text": ["review"], "interactions": [["review", "price"]]}, "both `text` and `interactions`"),
    ],
)
def test_invalid_text_column_is_rejected(options, expected_message):
    with pytest.raises(EngineError, match=expected_message):
        validate_spec(TrainingSpec(target="y", **options), build_table("grade").get_schema())


def test_validate_spec_with_legacy_fields_selects_no_text_columns():
    spec = TrainingSpec(target="y", features=["review", "price"])
    schema, released_fields = build_table("rating").get_schema(), spec.model_dump(include=_RELEASED_FIELDS)
    assert validate_spec(spec, schema).spec.text == ["review"]
    assert validate_spec(TrainingSpec.model_validate(released_fields), schema).spec.text == []


@pytest.mark.parametrize(
    "field_overrides", [{"idf": [1.0]}, {"column": "price"}, {"terms": ["a b"], "idf": [1.0], "means": [0.0]}]
)
def test_model_file_with_inconsistent_text_encoding_is_rejected(field_overrides):
    trained_model = train_with_options(
        build_table("rating"), text=["review"], model={"penalty": "ridge", "lambda": 1}
    )
    document = json.loads(trained_model.predictor.to_json())
    document["encoder"]["texts"][0] |= field_overrides
    with pytest.raises(EngineError, match="texts"):
        Predictor.from_json(json.dumps(document))


@pytest.mark.parametrize("features", [["review"], ["review", "shop"]])
def test_compare_with_text_column_adds_text_candidate_on_same_folds(features):
    spec = CompareSpec(target="y", interpretable_only=True)
    comparison = compare_candidates(build_table("liked", features), spec)
    assert comparison.result.best_label == "text" and ("additive" in comparison.models) == (len(features) > 1)
    assert not any(leaderboard_entry.error for leaderboard_entry in comparison.result.leaderboard)
    assert (
        len(
            {
                trained_model.record.metrics.baseline["log_loss"]
                for trained_model in comparison.models.values()
            }
        )
        == 1
    )


@pytest.mark.parametrize(("varied_parameter", "values"), [("training_size", [0.3, 1]), ("lambda", [1e-4, 1])])
def test_curve_with_text_column_outperforms_baseline(varied_parameter, values):
    curve = compute_curve(build_table("liked"), CurveSpec(target="y", vary=varied_parameter, values=values))
    assert min(curve.validation) < curve.baseline / 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_text_fit_auc_on_fine_foods_reviews_matches_or_exceeds_scikit_learn(public_data):
    def read_columns(split_name):
        """Return the columns of the file of `split_name`, by name."""
        with (public_data / "extra" / f"fine_foods_{split_name}.csv").open(encoding="utf-8") as file:
            return {name: np.array(cells, object) for name, *cells in zip(*csv.reader(file), strict=True)}

    train_columns, test_columns = read_columns("train"), read_columns("test")
    predictor = train_model(Table.from_arrays(train_columns), TrainingSpec(target="score")).predictor
    probabilities = predictor.predict(Table.from_arrays(test_columns)).probabilities
    reference_model = make_pipeline(TfidfVectorizer(), LogisticRegressionCV())
    reference_probabilities = reference_model.fit(
        train_columns["review"], train_columns["score"]
    ).predict_proba(test_columns["review"])
    assert roc_auc_score(test_columns["score"], probabilities[:, 1]) >= roc_auc_score(
        test_columns["score"], reference_probabilities[:, 1]
    )


def test_text_search_with_decreasing_loss_evaluates_smallest_lambdas():
    labels = np.array(["awful" in review for review in REVIEWS["review"]])
    search = train_with_options(Table.from_arrays({"review": REVIEWS["review"], "y": labels})).record.search
    scores = [candidate.mean for candidate in search.candidates]
    assert len(scores) == 16 and scores == sorted(scores, reverse=True)


def test_text_fit_satisfies_monotone_constraint():
    record = train_with_options(build_table("rating"), model={"monotone": {"price": "increasing"}}).record
    theta_by_term = {coefficient.term: coefficient.value for coefficient in record.theta}
    assert theta_by_term["price"] == 0 and theta_by_term["review:not awful"] > 0
