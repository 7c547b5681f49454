"""Benchmarks of a logistic ridge search on text against scikit-learn's TF-IDF pipeline."""

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import make_pipeline

from benchmarks.harness import Measurement, SpeedComparison, measure_median_seconds, register_benchmark
from benchmarks.objectives import Objective, build_excess_measurement, get_peer_theta, get_theta
from engine.data.table import Table
from engine.features.text import MAX_TEXT_TERMS
from engine.solvers.sparse_operator import SparseOperator
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.documents import generate_documents

HELD_OUT_ROW_COUNT = 10_000
FOLD_COUNT = 5
RUN_COUNT = 3


def build_tfidf_pipeline(fold_ids, lambdas):
    """Return a scikit-learn TF-IDF and logistic ridge pipeline with Fitwell's vocabulary options.

    It searches the penalty strengths `lambdas`, on the folds that `fold_ids` (one per row) defines.
    """
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, max_features=MAX_TEXT_TERMS, sublinear_tf=True)
    classifier = LogisticRegressionCV(
        alphas=np.multiply(lambdas, np.count_nonzero(fold_ids)),  # its loss is a sum over the training rows
        l1_ratios=(0,),
        cv=PredefinedSplit(fold_ids),
        scoring="neg_log_loss",
        n_jobs=-1,
    )
    return make_pipeline(vectorizer, classifier)


def compute_relative_excess(trained_model, columns):
    """Return the objective of `trained_model` on `columns` divided by scikit-learn's, minus 1.

    The two use Fitwell's selected λ and its TF-IDF matrix. The scikit-learn pipeline's vocabulary differs,
    because Fitwell fits its vocabulary on a sample.
    """
    design = trained_model.predictor.encoder.encode_table(Table.from_arrays(columns))
    matrix, target = SparseOperator(design.sparse[0], 1).build_matrix(), columns["label"].astype(float)
    selected_lambda = trained_model.record.search.best.lambda_
    peer = LogisticRegression(alpha=selected_lambda * len(target)).fit(matrix, target)
    return Objective("binomial", target, selected_lambda, 0).compute_relative_excess_of_theta(
        matrix, get_theta(trained_model), get_peer_theta(peer)
    )


def compare_text_search(row_count):
    """Yield the speedup, relative excess objective and held-out log loss ratio against scikit-learn.

    The workload is a logistic ridge search on `row_count` documents.
    """
    documents, labels = generate_documents(row_count + HELD_OUT_ROW_COUNT)
    fold_ids = np.arange(row_count) % FOLD_COUNT
    spec = TrainingSpec.model_validate(
        {
            "target": "label",
            "validation": {"kind": "predefined", "column": "fold"},
        }
    )
    columns = {"review": documents[:row_count], "label": labels[:row_count], "fold": fold_ids}

    seconds, trained_model = measure_median_seconds(
        lambda: train_model(Table.from_arrays(columns), spec), RUN_COUNT
    )
    lambdas = [candidate.lambda_ for candidate in trained_model.record.search.candidates]
    peer_pipeline = build_tfidf_pipeline(fold_ids, lambdas)
    peer_seconds, _ = measure_median_seconds(
        lambda: peer_pipeline.fit(documents[:row_count], labels[:row_count]), RUN_COUNT
    )
    predictions = trained_model.predictor.predict(Table.from_arrays({"review": documents[row_count:]}))
    loss = log_loss(labels[row_count:], predictions.probabilities)
    peer_loss = log_loss(labels[row_count:], peer_pipeline.predict_proba(documents[row_count:]))
    workload = f"text, logistic ridge, {len(lambdas)} λ × {FOLD_COUNT} folds, {row_count:,} documents"
    yield SpeedComparison(
        workload, seconds, {"scikit-learn (the vectoriser has one thread)": peer_seconds}, 3
    )
    yield build_excess_measurement(workload, [compute_relative_excess(trained_model, columns)])
    yield Measurement(f"{workload}, held-out log loss", loss / peer_loss, "× scikit-learn's", max_value=1.01)


@register_benchmark("text")
def benchmark_text_search():
    """Compare the time and log loss of a ridge search with scikit-learn's, on 100,000 documents."""
    yield from compare_text_search(100_000)
