"""Record this release's stored data for later compatibility tests: `python -m tests.releases.record`."""

import json
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from tests.support.api import RENTALS, run_job, train_model, upload_dataset
from tests.support.postgres import Postgres
from tests.support.server import Server

ROW = {"datetime": "2024-05-01 09:00", "workday": True, "weather": "rain", "temp": 14.5, "wind": None}
_SPECS = {
    "lasso": {
        "features": ["datetime", "weather"],
        "derive": {"chill": "temp - sqrt(wind)"},
        "basis": [{"kind": "spline", "columns": ["chill"], "knots": 3}],
        "target_transform": "log1p",
        "model": {"penalty": "lasso", "lambda": [0.1, 0.001]},
    },
    "poisson": {"features": ["temp"], "interactions": [["temp", "weather"]], "model": {"family": "poisson"}},
    "logistic": {"target": "workday", "features": ["temp", "wind"]},
    "multinomial": {"target": "weather", "features": ["temp"], "model": {"penalty": "ridge", "lambda": 0.1}},
    "tree": {"features": ["temp", "weather"], "model": {"kind": "tree", "max_depth": 3, "prune": 0}},
}


def _populate_server(server):
    """Create each type of resource on `server`, and return the responses that later releases must match.

    The result also has a new API key, under `key`.
    """
    client = server.client
    upload_dataset(client, "".join(RENTALS.read_text().splitlines(keepends=True)[:61]), name="rentals")
    for name, spec in _SPECS.items():
        train_model(client, "rentals", **{"target": "count", "name": name} | spec)
    train_model(client, "rentals", "count", name="lasso", features=["temp"])
    client.put("/models/lasso/aliases/canary", json={"version": 2}).raise_for_status()
    shared_spec = {"dataset": "rentals", "target": "count", "features": ["temp"]}
    run_job(client, "compare", **shared_spec, candidates=[{"label": "plain"}])
    run_job(client, "curve", **shared_spec, vary="degree", values=[1, 2])
    run_job(client, "train", **shared_spec, filter="temp > 99")
    batch_job = run_job(client, "predict", model="tree", dataset="rentals")
    paths = [
        "/datasets",
        "/datasets/rentals/rows?limit=3",
        "/jobs",
        "/models/lasso/search",
        "/models/tree/tree",
    ]
    paths += [f"/models/{name}" for name in (*_SPECS, "lasso@canary")]
    paths += ["/models/logistic/history", "/models/lasso/aliases/canary/history"]
    return {
        "reads": {path: client.get(path).raise_for_status().json() for path in paths},
        "predictions": {
            name: client.post(f"/models/{name}/predict", json={"rows": [ROW]}).raise_for_status().json()
            for name in _SPECS
        },
        "exports": {name: client.get(f"/models/{name}/export").json() for name in _SPECS},
        "outputs": {batch_job["id"]: client.get(f"/jobs/{batch_job['id']}/output").text},
        # The key is valid only for copies of this database, which tests serve on loopback.
        "key": server.run_cli("keys", "create", "--scope", "write").stdout.strip(),
    }


def _record_release(output_directory, postgres):
    """Run a server, and write its database backup, store and API responses to `output_directory`.

    `postgres` is the `Postgres` server to use, or None for SQLite.
    """
    output_directory.mkdir(parents=True)
    url = postgres and postgres.create_database()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        closing(Server(Path(temporary_directory), database_url=url)) as server,
    ):
        (output_directory / "answers.json").write_text(json.dumps(_populate_server(server.start())))
        server.stop()
        shutil.copytree(server.data_dir / "store", output_directory / "store")
        if postgres:
            dump_command = [postgres.binaries / "pg_dump", "--format=custom", "--no-owner", url]
            subprocess.run([*dump_command, f"--file={output_directory / 'postgres.dump'}"], check=True)
        else:
            with closing(sqlite3.connect(server.data_dir / "fitwell.db")) as database:
                database.execute("VACUUM INTO ?", [str(output_directory / "fitwell.db")])


if __name__ == "__main__":
    release_directory, postgres = Path(__file__).with_name(version("fitwell")), Postgres()
    try:
        _record_release(release_directory / "sqlite", None)
        _record_release(release_directory / "postgres", postgres)
    finally:
        postgres.remove()
