"""Tests that data from earlier releases is fully readable. They also cover the manual's restore steps."""

import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from engine.spec.released_defaults import add_released_defaults
from tests.releases.record import ROW
from tests.support.api import RENTALS, assert_problem, train_model, upload_dataset

RELEASES_DIRECTORY = Path(__file__).parent


def assert_matches_recording(actual, recorded_value, location, tolerance=1e-12):
    """Assert recursively that `actual` equals `recorded_value`, allowing extra keys.

    `location` labels failures, and `tolerance` applies to floats.
    """
    if isinstance(recorded_value, dict):
        for name, value in recorded_value.items():
            assert_matches_recording(actual[name], value, f"{location}.{name}", tolerance)
    elif isinstance(recorded_value, list):
        for index, (actual_item, recorded_item) in enumerate(zip(actual, recorded_value, strict=True)):
            assert_matches_recording(actual_item, recorded_item, f"{location}[{index}]", tolerance)
    else:
        expected = (
            pytest.approx(recorded_value, rel=tolerance)
            if isinstance(recorded_value, float)
            else recorded_value
        )
        assert actual == expected, location


@pytest.mark.parametrize("backup", ["0.1.0/sqlite", "0.1.0/postgres"])
def test_backup_of_earlier_release_serves_recorded_responses(backup, request, start_server, tmp_path):
    data_dir, url = shutil.copytree(RELEASES_DIRECTORY / backup, tmp_path / "restored"), None
    if backup.endswith("postgres"):
        postgres = request.getfixturevalue("postgres")
        url = postgres.create_database()
        subprocess.run(
            [postgres.binaries / "pg_restore", "--dbname", url, data_dir / "postgres.dump"], check=True
        )
    recording, client = (
        json.loads((data_dir / "answers.json").read_text()),
        start_server(data_dir=data_dir, database_url=url).client,
    )
    assert not (data_dir / "local.key").exists()  # the database has a key from `keys create`
    client.headers["Authorization"] = f"Bearer {recording['key']}"

    for path, recorded_response in recording["reads"].items():
        assert_matches_recording(client.get(path).json(), recorded_response, path)
    for job_id, text in recording["outputs"].items():
        assert client.get(f"/jobs/{job_id}/output").text == text
    for name, recorded_response in recording["predictions"].items():
        assert_matches_recording(
            client.post(f"/models/{name}/predict", json={"rows": [ROW]}).json(), recorded_response, name
        )
        imported_model_id = client.post("/models/import", json=recording["exports"][name]).json()["id"]
        response = client.post(f"/models/{imported_model_id}/predict", json={"rows": [ROW]}).json()
        assert_matches_recording(response["predictions"], recorded_response["predictions"], name)
    assert train_model(client, "rentals", "count", name="lasso", features=["temp"])["version"] == 3
    assert_problem(client.post("/datasets/rentals/reparse"), 409, "no_source", "0.1.0")
    # The stored dataset has no source file, and must be scored like a new upload of the same rows.
    datasets = ["rentals", upload_dataset(client, "\n".join(RENTALS.read_text().splitlines()[:61]))["id"]]
    stored_evaluation, uploaded_evaluation = (
        client.post("/models/lasso@1/evaluate", json={"dataset": dataset_reference}).json()
        for dataset_reference in datasets
    )
    assert stored_evaluation["metrics"] == pytest.approx(uploaded_evaluation["metrics"])


def test_upgrade_without_api_keys_creates_local_key_and_preserves_predictions(start_server, tmp_path):
    data_dir = shutil.copytree(RELEASES_DIRECTORY / "0.1.0/sqlite", tmp_path / "restored")
    with closing(sqlite3.connect(data_dir / "fitwell.db")) as database, database:
        database.execute("DELETE FROM api_keys")  # the recording's last step created its only key
    server = start_server(data_dir=data_dir, workers=0)
    assert server.anonymous.get("/api/v1/datasets").status_code == 401
    recording = json.loads((data_dir / "answers.json").read_text())
    for name, recorded_response in recording["predictions"].items():
        response = server.client.post(f"/models/{name}/predict", json={"rows": [ROW]}).json()
        assert_matches_recording(response, recorded_response, name)


def test_training_specs_of_earlier_release_reproduce_recorded_models(start_server, tmp_path):
    data_dir = shutil.copytree(RELEASES_DIRECTORY / "0.1.0/sqlite", tmp_path / "restored")
    recording, client = (
        json.loads((data_dir / "answers.json").read_text()),
        start_server(data_dir=data_dir).client,
    )
    client.headers["Authorization"] = f"Bearer {recording['key']}"
    assert len(recording["exports"]) == 5
    for name, model_file in recording["exports"].items():
        recorded_model = recording["reads"][f"/models/{name}"]
        path = f"/models/{train_model(client, **recorded_model['spec'])['model_id']}"
        fields = ("spec", "inputs", "lambda", "theta", "statistics", "metrics", "importances")
        # A refit repeats the arithmetic, whose rounding depends on the BLAS and the CPU.
        assert_matches_recording(
            client.get(path).json(), {field: recorded_model[field] for field in fields}, name, 1e-7
        )
        assert_matches_recording(client.get(f"{path}/export").json(), model_file | {"version": 2}, name, 1e-7)


def test_changelog_documents_every_spec_field_with_changed_default():
    recording = json.loads((RELEASES_DIRECTORY / "0.1.0/sqlite/answers.json").read_text())
    spec = recording["reads"]["/models/lasso"]["spec"]
    added_fields = add_released_defaults(spec).keys() - spec.keys()
    assert added_fields
    changelog = (RELEASES_DIRECTORY.parents[1] / "CHANGELOG.md").read_text()
    assert [field for field in added_fields if not re.search(f'`"?{field}"?: ', changelog)] == []
