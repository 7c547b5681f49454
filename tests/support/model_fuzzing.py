"""Fuzzer for model import: a mutated file must be either rejected or usable by every operation."""

import json
import random

from app.core.errors import ServiceError
from app.models.loaded_model import LoadedModel
from app.models.views import list_coefficients, list_model_inputs
from app.predictions.schemas import PredictOptions
from app.predictions.service import RawPredictRequest, run_prediction
from engine.core.errors import EngineError
from engine.export.sql.query import export_sql
from engine.glm.families import FAMILIES
from engine.glm.links import LINKS
from tests.support.feature_tables import SPECS, get_predictor
from tests.support.mutation import EDGE_VALUES, mutate_document, run_cases

_EDGE_VALUES = [
    *EDGE_VALUES,
    *EDGE_VALUES,
    *FAMILIES,
    *LINKS,
    "number",
    "category",
    "boolean",
    "datetime",
    "hour",
    "tree",
    "log",
]


def _find_unexpected_nulls(response):
    """Return the outputs in `response` that contain null (a serialized NaN) in rows with no error."""
    output_lists = [
        response.get(name) for name in ("predictions", "probabilities", "intervals", "explanations")
    ]
    failed_row_indices = {error["row"] for error in response["errors"]}
    return [
        output
        for outputs in output_lists
        for row_index, output in enumerate(outputs or ())
        if row_index not in failed_row_indices and _has_null(output)
    ]


def _has_null(value):
    """Return whether the JSON `value` is None or contains None at any depth."""
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(_has_null, children))


def exercise_model_file(model_json, dialect="postgres"):
    """Load `model_json`, then serialise it, predict with it and export it as SQL in `dialect`.

    An error during loading propagates. A service or engine error after loading raises AssertionError.
    """
    model = LoadedModel("mdl_0", None, None, model_json)
    try:
        _run_model_operations(model, dialect)
    except (ServiceError, EngineError) as error:
        raise AssertionError(f"A loaded model failed with {error.code}: {error.detail}") from error


def _run_model_operations(model, dialect):
    """Assert that `model` round-trips through JSON and predicts typical and all-null rows without NaN.

    Also list its coefficients, and export it as SQL unless `dialect` is None. Only the export error
    `not_exportable` is suppressed.
    """
    predictor = model.predictor
    assert LoadedModel("mdl_0", None, None, predictor.to_json()).predictor.to_json() == predictor.to_json()
    list_coefficients(predictor)
    if predictor.estimator.kind == "tree":
        predictor.bound_estimator.build_tree_view(2)
    typical_row = {
        model_input.name: "2024-01-02" if model_input.type == "datetime" else model_input.typical
        for model_input in list_model_inputs(predictor)
    }
    for rows in ([typical_row], [typical_row, dict.fromkeys(typical_row)]):
        for options in ({}, {"explain": True}, *([{"interval": 0.9}] if predictor.has_intervals else [])):
            request = RawPredictRequest(
                json.dumps({"rows": rows}).encode(), "json", PredictOptions(on_error="null", **options)
            )
            response = json.loads(run_prediction(model, request, False).body)
            assert len(response["predictions"]) == len(rows)
            assert not _find_unexpected_nulls(response)
    if dialect:
        try:
            export_sql(predictor, dialect, "input")
        except EngineError as error:
            if error.code != "not_exportable":  # a documented limit of SQL
                raise


def fuzz_model_import(case_count, seed, kinds=tuple(SPECS)):
    """Import and use `case_count` randomly mutated model files, and return a `FuzzReport`.

    `kinds` are the keys in `SPECS` of the models to mutate.
    """
    files, rng = [get_predictor(kind).to_json() for kind in kinds], random.Random(seed)

    def generate_case():
        """Return a mutated model file and a SQL dialect or None."""
        document = json.loads(rng.choice(files))
        for _ in range(rng.choice([1, 1, 2])):
            mutate_document(document, rng, _EDGE_VALUES)
        return json.dumps(document).encode(), rng.choice(["sqlite", "postgres", "duckdb", *[None] * 9])

    return run_cases((generate_case() for _ in range(case_count)), lambda case: exercise_model_file(*case))
