"""A new model kind needs only its own files, a registry entry and a member of the spec union.

The server runs from a copy of the source tree to which `tests/support/constant_kind` has been added.
"""

import shutil

import numpy as np
import polars as pl
import pytest

from tests.support.api import assert_problem, run_job, train_model, upload_dataset
from tests.support.server import ROOT, Server

CONSTANT_KIND_DIRECTORY = ROOT / "tests" / "support" / "constant_kind"
MODEL_SECTION = {"kind": "constant"}
ROWS = [{"x": 0.5, "group": "a"}, {"x": None, "group": "b"}]

_rng = np.random.default_rng(0)
TABLE = pl.DataFrame(
    {
        "x": _rng.normal(size=200),
        "group": _rng.choice(["a", "b"], 200),
        "binary": _rng.choice(["no", "yes"], 200, p=[0.3, 0.7]),
        "multiclass": _rng.choice(["high", "low", "mid"], 200, p=[0.2, 0.5, 0.3]),
    }
).with_columns(numeric=10 + 3 * pl.col("x") + _rng.normal(size=200))
# For each target: the score and the prediction that every row must get.
EXPECTED = {
    "numeric": (TABLE["numeric"].mean(), TABLE["numeric"].mean()),
    "binary": ((TABLE["binary"] == "yes").mean(), "yes"),
    "multiclass": ([(TABLE["multiclass"] == label).mean() for label in ("high", "low", "mid")], "low"),
}


def add_list_member(path, import_line, marker, member):
    """Add `import_line` to the module at `path`, and insert `member` after the only `marker` in it."""
    source = path.read_text()
    assert source.count(marker) == 1, f"{path} must contain {marker!r} exactly once"
    source = source.replace("\nfrom engine.", f"\n{import_line}\nfrom engine.", 1)
    path.write_text(source.replace(marker, marker + member))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Yield the HTTP client of a server whose source code is patched to add the `constant` model kind."""
    source_directory = tmp_path_factory.mktemp("source")
    for package in ("app", "engine", "migrations"):
        # `copytree` includes `__pycache__` and preserves modification times, so Numba's cache stays valid.
        shutil.copytree(ROOT / package, source_directory / package, ignore=shutil.ignore_patterns("*.tmp.*"))
    engine_directory = source_directory / "engine"
    shutil.copy(CONSTANT_KIND_DIRECTORY / "spec.py", engine_directory / "spec" / "constant.py")
    shutil.copytree(CONSTANT_KIND_DIRECTORY / "package", engine_directory / "estimators" / "constant")
    add_list_member(
        engine_directory / "estimators" / "registry.py",
        "from engine.estimators.constant.kind import CONSTANT_KIND",
        marker="LINEAR_KIND,",
        member=" CONSTANT_KIND,",
    )
    add_list_member(
        engine_directory / "spec" / "training.py",
        "from engine.spec.constant import ConstantSpec",
        marker="LinearSpec |",
        member=" ConstantSpec |",
    )
    # PYTHONSAFEPATH keeps the working directory, which is the original source tree, off `sys.path`.
    server = Server(tmp_path_factory.mktemp("server"), PYTHONPATH=source_directory, PYTHONSAFEPATH=1)
    try:
        yield server.start().client
    finally:
        server.close()


@pytest.fixture(scope="module")
def base_spec(client):
    """Return the request fields that select the uploaded table and its features."""
    return {"dataset": upload_dataset(client, TABLE.write_csv())["id"], "features": ["x", "group"]}


@pytest.fixture(scope="module", params=EXPECTED)
def target(request):
    """Return the name of a target column, parametrized over `EXPECTED`."""
    return request.param


@pytest.fixture(scope="module")
def model_path(client, base_spec, target):
    """Train a constant model of `target`, and return its URL path."""
    train_model(client, target=target, name=target, model=MODEL_SECTION, **base_spec)
    return f"/models/{target}"


def request_predictions(client, model_path, rows, **query):
    """POST `rows` to the model's prediction endpoint with the `query` parameters, and return the JSON."""
    return client.post(f"{model_path}/predict", json={"rows": rows}, params=query).raise_for_status().json()


def test_trained_constant_kind_matches_baseline_score(client, model_path):
    model = client.get(model_path).raise_for_status().json()
    metric = model["spec"]["metric"]
    assert (model["kind"], model["spec"]["model"]["kind"], model["theta"]) == ("constant", "constant", [])
    assert model["metrics"]["validation"][metric] == pytest.approx(model["metrics"]["baseline"][metric])


@pytest.mark.parametrize("row_count", [1, 2])
def test_predict_with_constant_kind_returns_fitted_constant(client, model_path, target, row_count):
    _, expected_prediction = EXPECTED[target]
    response = request_predictions(client, model_path, ROWS[:row_count])
    assert response["predictions"] == pytest.approx([expected_prediction] * row_count)


def test_explanation_of_constant_kind_attributes_the_score_to_the_baseline(client, model_path, target):
    expected_score, _ = EXPECTED[target]
    first_explanation, second_explanation = request_predictions(client, model_path, ROWS, explain=True)[
        "explanations"
    ]
    assert first_explanation == second_explanation
    assert first_explanation["baseline"] == first_explanation["score"] == pytest.approx(expected_score)
    assert first_explanation["contributions"] == dict.fromkeys(
        ["x", "group"], np.zeros_like(expected_score).tolist()
    )


def test_exported_and_imported_constant_kind_predicts_identically(client, model_path):
    model_file = client.get(f"{model_path}/export").raise_for_status().json()
    imported_model = client.post("/models/import", json=model_file).raise_for_status().json()
    imported_path = f"/models/{imported_model['id']}"
    expected, actual = (request_predictions(client, path, ROWS) for path in (model_path, imported_path))
    assert imported_model["kind"] == "constant"
    assert actual["predictions"] == expected["predictions"]
    assert actual["probabilities"] == expected["probabilities"]
    assert client.get(f"{imported_path}/export").json() == model_file


def test_import_of_inconsistent_constant_kind_is_rejected(client, model_path):
    model_file = client.get(f"{model_path}/export").raise_for_status().json()
    model_file["estimator"]["value"] = [0.5] * 7
    assert_problem(client.post("/models/import", json=model_file), 422, "invalid_model", "shape (7,)")


def test_report_of_constant_kind_uses_display_labels_and_omits_inapplicable_tables(client, model_path):
    report = client.get(f"{model_path}/report").raise_for_status().text
    assert "Constant prediction" in report
    assert "This model is not fitted iteratively" in report
    assert "<svg" in report or "image/svg" in report
    assert "Coefficients" not in report and "Rules" not in report


def test_optional_capabilities_absent_from_constant_kind_return_errors(client, base_spec, model_path, target):
    assert_problem(client.get(f"{model_path}/tree"), 404, "not_a_tree", "`constant`")
    assert_problem(client.get(f"{model_path}/export?format=sql"), 422, "not_exportable", "`constant`")
    curve_spec = {**base_spec, "target": target, "model": MODEL_SECTION, "vary": "lambda"}
    assert_problem(
        client.post("/jobs/curve", json=curve_spec), 422, expected_detail="`vary: lambda` needs `model.kind"
    )


def test_comparison_score_of_constant_kind_equals_baseline(client, base_spec):
    candidates = [{"label": "constant", "model": MODEL_SECTION}]
    result = run_job(client, "compare", target="numeric", candidates=candidates, **base_spec)["result"]
    scores = {
        leaderboard_entry["label"]: leaderboard_entry["score"] for leaderboard_entry in result["leaderboard"]
    }
    assert scores["constant"] == pytest.approx(scores["baseline"])
