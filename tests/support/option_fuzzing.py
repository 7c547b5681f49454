"""Trains seeded random combinations of model options, and checks the invariants of each resulting model.

`python -m tests.support.option_fuzzing FIRST_SEED LAST_SEED` prints each failure in that range.
"""

import json
import sqlite3
import sys
import traceback
from contextlib import closing
from datetime import UTC, datetime
from random import Random

import numpy as np
from pydantic import ValidationError

from app.web.charts.registry import build_figure
from app.web.charts.sources.model import ModelChartSource
from app.web.reports.model import build_model_report
from engine.core.errors import EngineError
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.experiments.comparison import compare_candidates
from engine.experiments.curves import compute_curve
from engine.experiments.spec import CompareSpec, CurveSpec, validate_compare_spec, validate_curve_spec
from engine.export.onnx.model import export_onnx
from engine.export.workbook.writer import export_workbook
from engine.features.inputs import InputBatch
from engine.prediction.effects import compute_effects
from engine.prediction.predictor import Predictor
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.results import TrainingRecord
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.onnx_runtime import run_onnx_model
from tests.support.rate_tables import predict_from_workbook
from tests.support.shards import make_remote_shards
from tests.support.sql_databases import Database

_NEW_ROW_COUNT = 24
_WORDS = ["the", "parcel", "was", "very", "late", "and", "not", "fresh", "größe", "tea", "with", "a", "box"]
_FAMILY_CASES = [
    ("number", {}),
    ("amount", {}),
    ("amount", {"family": "gamma"}),
    ("amount", {"family": "quantile", "quantile": 0.9}),
    ("number", {"family": "quantile"}),
    ("count", {"family": "poisson"}),
    ("count", {"family": "negative_binomial", "alpha": "auto"}),
    ("loss", {"family": "tweedie", "power": "auto"}),
    ("rate", {"family": "binomial"}),
    ("label", {}),
    ("label", {"positive_class": "no"}),
    ("label", {"family": "binomial", "link": "cloglog"}),
    ("grade", {}),
]
_VALIDATIONS = [
    {"kind": "none"},
    {"kind": "kfold", "folds": 3},
    {"kind": "kfold", "folds": 2, "group": "household"},
    {"kind": "holdout"},
    {"kind": "holdout", "group": "household"},
    {"kind": "time", "column": "day", "folds": 2},
    {"kind": "predefined", "column": "fold"},
]
_THRESHOLDS = [0.3, {"metric": "f1"}, {"cost": {"false_positive": 1, "false_negative": 5}}]
_COVARIANCES = ["classical", "hc1", "hc3", {"kind": "cluster", "column": "household"}]
_CURVES_BY_KIND = {
    "linear": [("lambda", [0.1, 0.01]), ("degree", [1, 2])],
    "additive": [],
    "boosting": [("max_depth", [1, 3])],
}
_VALIDATOR_BY_SPEC_CLASS = {
    TrainingSpec: validate_spec,
    CompareSpec: validate_compare_spec,
    CurveSpec: validate_curve_spec,
}


def generate_columns(seed, row_count, missing_fraction):
    """Return `row_count` random rows as arrays by name, with one target column for each family.

    The other columns are features, or have a role such as exposure. `missing_fraction` is the fraction of
    missing feature values.
    """
    rng = np.random.default_rng(seed)
    age, power = rng.normal(40, 10, row_count), rng.gamma(2, 1, row_count)
    region = rng.choice(np.array(["city", "rural", "town"], object), row_count)
    is_praised = rng.random(row_count) < 0.5
    review = np.array(
        [
            " ".join([*rng.choice(_WORDS, 12), "great" if is_positive else "awful"])
            for is_positive in is_praised
        ],
        object,
    )
    score = np.sin(age / 8) / 2 - 0.2 * power + 0.5 * (region == "city") + 0.5 * is_praised
    years, trials = rng.uniform(0.5, 2, row_count), rng.integers(1, 9, row_count)
    event_counts = rng.poisson(years * np.exp(score) * rng.gamma(2, 0.5, row_count))
    latent_score = score + rng.logistic(0, 0.4, row_count)
    columns = {
        "number": score + rng.normal(0, 0.3, row_count),
        "amount": np.exp(score + rng.normal(0, 0.3, row_count)),
        "count": event_counts,
        "loss": rng.gamma(2.0 * event_counts, 10),
        "rate": rng.binomial(trials, 1 / (1 + np.exp(-score))) / trials,
        "label": np.where(latent_score > 0.2, "yes", "no"),
        "grade": np.array(["a", "b", "c"])[np.digitize(latent_score, [-0.3, 0.5])],
        "years": years,
        "trials": trials * (rng.random(row_count) >= missing_fraction),
        "household": rng.integers(0, 50, row_count),
        "day": np.arange(row_count) // 2,
        "date": np.datetime64("2024-01-01T00:00:00") + rng.integers(0, 400 * 86_400, row_count),
        "branch": rng.choice([17, 230, 231, 980, 4_100, 4_102, 7_000], row_count),
        "fold": rng.choice(["p", "q", "r"], row_count),
    }
    for values, missing_value in ((age, np.nan), (region, None), (review, None)):
        values[rng.random(row_count) < missing_fraction] = missing_value
    return columns | {"age": age, "power": power, "region": region, "review": review}


def generate_spec(rng):
    """Return the fields of a random training spec from `rng`. Conflicting options have a low probability."""
    target, family_options = rng.choice(_FAMILY_CASES)
    kind = rng.choice(["linear", "linear", "linear", "additive", "additive", "boosting", "boosting"])
    spec = {"target": target, "features": ["age", "power", "region"], "validation": rng.choice(_VALIDATIONS)}
    model = {"kind": kind} | family_options

    def add_option(section, name, values, probability, is_applicable=True):
        """With `probability`, set the spec field `section[name]` to a random element of `values`.

        Unless `is_applicable`, the probability is 0.01, so that conflicting options are occasionally tested.
        """
        if rng.random() < (probability if is_applicable else 0.01):
            section[name] = rng.choice(values)

    is_linear = kind == "linear"
    add_option(spec, "features", [[*spec["features"], name] for name in ("date", "branch")], 0.25)
    add_option(spec, "features", [[*spec["features"], "review"]], 0.3, is_linear)
    add_option(spec, "text", [["review"]], 0.5, "review" in spec["features"])
    add_option(spec, "weights", ["trials"], 0.8 if target == "rate" else 0.3)
    add_option(spec, "target_transform", ["log", "log1p"], 0.4, target == "amount")
    has_log_scale = target in ("count", "loss") or "target_transform" in spec or "link" in model
    add_option(spec, "exposure", ["years"], 0.5, has_log_scale)
    add_option(spec, "offset", ["years"], 0.1, target != "grade")
    add_option(spec, "clip", [[0.2, 0.9]], 0.1, target not in ("label", "grade"))
    add_option(spec, "refit", [False], 0.3, spec["validation"]["kind"] == "holdout")
    add_option(spec, "metric", ["pr_auc", "brier", "gini", "f1"], 0.4, target == "label")
    add_option(spec, "metric", ["gini", "mae"], 0.15, target not in ("label", "grade"))
    add_option(spec, "basis", [[{"kind": "spline", "columns": ["age"]}]], 0.3, is_linear)
    add_option(spec, "interactions", [[["age", "region"]], [["power", "region"]]], 0.25, is_linear)
    constraints = [{"age": "increasing"}, {"age": "decreasing", "power": "increasing"}]
    add_option(model, "monotone", constraints, 0.5, target != "grade")
    add_option(model, "threshold", _THRESHOLDS, 0.7, target == "label")
    if is_linear:
        add_option(model, "penalty", ["ridge", "lasso", "none"], 0.4)
        add_option(model, "lambda", [0.01, [0.1, 0.01]], 0.7, model.get("penalty") in ("ridge", "lasso"))
        add_option(model, "covariance", _COVARIANCES, 0.5, model.get("penalty", "none") == "none")
        add_option(model, "intercept", [False], 0.1)
    elif kind == "additive":
        add_option(model, "pairs", [0, [["age", "power"], ["age", "region"]]], 0.8)
    else:
        add_option(model, "rounds", [8], 0.8)
        add_option(model, "start", ["additive"], 0.3)
    return spec | {"model": model}


def check_random_job(seed):
    """Run the random training, comparison or curve job for `seed`, and assert its models' invariants.

    Return the trained models, or None if the spec is rejected as invalid.
    """
    rng = Random(seed)
    fields, missing_fraction = generate_spec(rng), rng.choice([0, 0.06])
    table = Table.from_arrays(generate_columns(seed, rng.choice([60, 120, 300]), missing_fraction))
    source = DataSource.from_table(table)
    if rng.random() < 0.3:
        source = DataSource.from_table(table, rows_per_shard=2 * table.row_count // 3)
        source = DataSource(source.schema, make_remote_shards(source.shards.shards))
    try:
        spec = _build_job_spec(rng, source.schema, fields)
    except EngineError, ValidationError:
        return None
    try:
        trained_models = _run_job(source, spec)
    except EngineError as error:
        if error.code not in ("invalid_spec", "invalid_target"):  # these can need the target's statistics
            raise
        return None
    new_columns = generate_columns([seed, 1], _NEW_ROW_COUNT, 0.1)
    new_columns["region"][-1], new_columns["age"][-2], new_columns["power"][-3] = "island", 95, 12
    for trained_model in trained_models:
        record = TrainingRecord.model_validate_json(trained_model.record.model_dump_json())
        validate_spec(record.spec, source.schema)  # retraining submits it
        _check_predictions(trained_model.predictor, new_columns)
        _check_monotonicity(trained_model, new_columns)
        _check_exports(trained_model, new_columns)
        _check_report(trained_model)
        assert trained_model.reference
    return trained_models


def _build_job_spec(rng, schema, fields):
    """Return a training, comparison or curve spec (chosen by `rng`) with `fields`, validated on `schema`."""
    spec_class = rng.choices(list(_VALIDATOR_BY_SPEC_CLASS), [10, 1, 2])[0]
    if spec_class is CurveSpec:
        varied_parameter, values = rng.choice(
            [("training_size", [0.6, 1]), *_CURVES_BY_KIND[fields["model"]["kind"]]]
        )
        fields = fields | {"vary": varied_parameter, "values": values}
    spec = spec_class.model_validate(fields)
    _VALIDATOR_BY_SPEC_CLASS[spec_class](spec, schema)
    return spec


def _run_job(source, spec):
    """Run the training, comparison or curve `spec` on `source`, and return its trained models.

    A curve returns no models. Assert that a curve has a validation score and that no candidate failed.
    """
    if isinstance(spec, CurveSpec):
        curve = compute_curve(source, spec)
        assert any(score is not None for score in curve.validation), curve.diagnostics
        return []
    if isinstance(spec, CompareSpec):
        comparison = compare_candidates(source, spec)
        errors = {
            leaderboard_entry.label: leaderboard_entry.error
            for leaderboard_entry in comparison.result.leaderboard
            if leaderboard_entry.error
        }
        assert not errors, errors
        return list(comparison.models.values())
    return [train_model(source, spec)]


def _check_predictions(predictor, columns):
    """Assert that the predictions of `predictor` for `columns` are finite and self-consistent.

    Contributions must sum to the score, and a JSON round trip and single-row requests must reproduce the
    values.
    """
    table, classes = Table.from_arrays(columns), predictor.target_encoding.classes
    interval = 0.8 if predictor.has_intervals and not classes else None
    predictions = predictor.predict(table, explain=True, interval=interval)
    assert np.isfinite(predictions.expected).all()
    contributions = predictions.contributions
    np.testing.assert_allclose(
        contributions.baseline + contributions.values.sum(axis=1), contributions.scores, atol=1e-9
    )
    loaded_predictor = Predictor.from_json(predictor.to_json())
    loaded_predictions = loaded_predictor.predict(table, interval=interval)
    np.testing.assert_allclose(loaded_predictions.expected, predictions.expected, rtol=1e-12, atol=1e-14)
    if interval:
        assert (predictions.intervals[:, 0] <= predictions.intervals[:, 1]).all()
        np.testing.assert_allclose(loaded_predictions.intervals, predictions.intervals, rtol=1e-9, atol=1e-12)
    seconds = (columns["date"] - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    for row_index, row in enumerate(_convert_to_row_dicts(columns | {"date": seconds})[:4]):
        batch = InputBatch(1, [[row[column.name]] for column in predictor.inputs])
        np.testing.assert_allclose(
            loaded_predictor.predict(batch).values[0], predictions.values[row_index], rtol=1e-9, atol=1e-12
        )
    compute_effects(predictor, point_count=5)


def _check_monotonicity(trained_model, columns):
    """Assert that `trained_model` satisfies its monotone constraints on a grid, for each row of `columns`."""
    grid = np.concatenate([np.linspace(-20, 10, 20), np.linspace(11, 150, 60)])
    repeated_columns = {name: np.repeat(values, len(grid)) for name, values in columns.items()}
    for name, sign in trained_model.record.spec.model.monotone_signs.items():
        table = Table.from_arrays(repeated_columns | {name: np.tile(grid, _NEW_ROW_COUNT)})
        scores = trained_model.predictor.predict(table, explain=True).contributions.scores
        min_step = (sign * np.diff(scores.reshape(_NEW_ROW_COUNT, -1))).min()
        assert min_step >= -1e-9, f"{name} violates its constraint by {min_step}"


def _check_exports(trained_model, columns):
    """Assert that the SQL, ONNX and workbook exports of `trained_model` match its predictions of `columns`.

    Models with text columns are skipped. The workbook is compared only for a linear or additive model
    without a basis.
    """
    predictor, spec = trained_model.predictor, trained_model.record.spec
    if spec.text:
        return
    predictions, classes = predictor.predict(Table.from_arrays(columns)), predictor.target_encoding.classes
    with closing(sqlite3.connect(":memory:")) as connection:
        database = Database("sqlite", connection)
        database.load_table(columns)
        sql_outputs = database.run_exported_query(predictor)
    for outputs in (sql_outputs, run_onnx_model(export_onnx(predictor), columns)):
        if classes:
            assert list(outputs["prediction"]) == [classes[index] for index in predictions.values]
        else:
            np.testing.assert_allclose(outputs["prediction"], predictions.values, rtol=1e-9, atol=1e-12)
    if spec.model.kind in ("linear", "additive"):
        content = export_workbook(predictor, trained_model.record)
        if not spec.basis:  # the sheet of a basis only samples its curve
            np.testing.assert_allclose(
                predict_from_workbook(content, _convert_to_row_dicts(columns)),
                predictions.expected if classes else predictions.values,
                rtol=1e-8,
                atol=1e-11,
            )


def _check_report(trained_model):
    """Assert that each chart in the report of `trained_model` can be built."""
    documents = trained_model.predictor.to_json(), trained_model.record.model_dump_json().encode()
    source = ModelChartSource("id", "title", datetime.now(UTC), *documents)
    charts = [chart for section in build_model_report(source).sections for chart in section.charts]
    assert charts
    for chart in charts:
        assert build_figure(source, chart.kind, chart.options).to_vega_lite(chart.options.width)


def _convert_to_row_dicts(columns):
    """Return the arrays in `columns` as one dict for each row, with None for a missing value."""
    column_lists = [
        [None if value != value else value for value in values.tolist()] for values in columns.values()
    ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*column_lists, strict=True)]


def print_seed_outcomes(first_seed, last_seed):
    """Print the outcome of each seed from `first_seed` to `last_seed`, with its spec if it fails."""
    for seed in range(first_seed, last_seed + 1):
        try:
            print(seed, "refused" if check_random_job(seed) is None else "passed", flush=True)
        except Exception:
            spec_json = json.dumps(generate_spec(Random(seed)))
            print(seed, "FAILED", spec_json, traceback.format_exc(limit=-3), flush=True)


if __name__ == "__main__":
    print_seed_outcomes(*map(int, sys.argv[1:]))
