"""`fitwell train`, `compare`, `retrain` and `predict` against a real server."""

import io
import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from app.cli.commands import cli
from app.core.errors import ServiceError
from tests.support.api import RENTALS, make_unique_name, train_model, upload_dataset, wait_for_job
from tests.support.programs import allocate_port, wait_until
from tests.support.server import FITWELL, ROOT, build_environment


@pytest.fixture
def run_command(server):
    """Return a function that runs a `fitwell` command in this process against `server`."""

    def invoke_cli(*arguments, url=server.url):
        """Run the command with `arguments`, and return the `CliRunner` result."""
        environment = {"FITWELL_DATA_DIR": str(server.data_dir)}
        return CliRunner().invoke(cli, [*map(str, arguments), "--url", url], env=environment)

    return invoke_cli


@pytest.fixture
def run_train(run_command):
    """Return a function that runs `fitwell train` with extra options, by default on the rentals table."""
    return lambda *options, file=RENTALS, target="count", **keywords: run_command(
        "train", file, "--target", target, *options, **keywords
    )


def test_train_on_success_prints_metrics_top_terms_and_diagnostics(server, client):
    name = make_unique_name()
    options = "--target", "count", "--name", name, "--spec", '{"model": {"penalty": "none"}}'
    result = server.run_cli("train", RENTALS, *options, "--url", server.url)
    model = client.get(f"/models/{name}").json()
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["RMSE", *(f"{model['metrics'][split]['rmse']:.4g}" for split in ("validation", "train"))] in lines
    (temp_coefficient,) = (coefficient for coefficient in model["theta"] if coefficient["term"] == "temp")
    assert ["temp", f"{temp_coefficient['value']:.4g}", f"{temp_coefficient['std_error']:.4g}"] in [
        line[:3] for line in lines
    ]
    assert model["diagnostics"] and all(
        diagnostic["message"] in result.stdout for diagnostic in model["diagnostics"]
    )
    assert f"Linear regression of count, on {model['rows']} rows" in result.stdout
    assert result.stderr == ""  # no progress bar without a terminal


def test_train_with_rejected_promotion_exits_with_3(run_train, client, tmp_path):
    name, spec_path = make_unique_name(), tmp_path / "spec.json"
    spec_path.write_text('{"features": ["temp"]}')
    assert run_train("--name", name, "--spec", f"@{spec_path}").exit_code == 0
    rejected_result = run_train("--spec", json.dumps({"name": name, "promote": True}))
    assert rejected_result.exit_code == 3 and "needs inputs" in rejected_result.stderr
    promoted_result = run_train("--name", name, "--promote", "--spec", f"@{spec_path}", "--json")
    assert promoted_result.exit_code == 0
    assert (
        json.loads(promoted_result.stdout)["result"]["version"]
        == client.get(f"/models/{name}").json()["version"]
        == 3
    )


def test_train_with_failed_job_exits_with_1_and_prints_the_error(run_train):
    result = run_train("--spec", '{"filter": "count < 0"}')
    assert result.exit_code == 1 and "failed:" in result.output and "filter" in result.output


def test_train_with_invalid_request_or_url_raises_service_error(run_train, server):
    for result, expected_text in [
        (run_train(target="cuont"), "Did you mean 'count'"),
        (run_train("--read", "date_order=never"), "date_order"),
        (run_train(url=f"http://127.0.0.1:{allocate_port()}"), "Start `fitwell serve`"),
        (run_train(url="localhost:8000"), "such as http://"),
    ]:
        assert isinstance(result.exception, ServiceError) and expected_text in result.exception.detail


def test_train_without_key_file_raises_key_required_naming_data_dir_option(run_train, tmp_path):
    error = run_train("--data-dir", str(tmp_path)).exception
    assert error.code == "key_required" and "--data-dir" in error.detail


@pytest.mark.parametrize("spec", ["{", "[]", "@missing.json", '{"target": "temp"}'])
def test_train_with_invalid_spec_exits_with_2(run_train, spec):
    assert run_train("--spec", spec).exit_code == 2


def test_train_with_control_characters_in_data_omits_them_from_stdout(run_train, tmp_path):
    file = tmp_path / "ds_odd.csv"
    file.write_text(RENTALS.read_text().replace("rain", "\x1b]0;[red]rain\x07"))
    spec = '{"features": ["weather"], "reference": {"weather": "clear"}}'  # so that the level has a term
    output = run_train("--spec", spec, file=file).stdout
    assert "[red]rain" in output and not {"\x1b", "\x07"} & set(output)


def test_train_on_terminal_shows_progress_and_cancels_job_on_sigint(server, client):
    name, spec = make_unique_name(), {"model": {"solver": {"kind": "sgd", "max_epochs": 1_000_000, "tol": 0}}}
    master_fd, slave_fd = pty.openpty()
    command = [*FITWELL, "train", RENTALS, "--target", "count", "--name", name, "--spec", json.dumps(spec)]
    env = build_environment(url=server.url, data_dir=server.data_dir, TERM="xterm", COLUMNS=120)
    process = subprocess.Popen(
        command,
        env=env,
        cwd=ROOT,
        stderr=slave_fd,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(slave_fd)
    wait_until(lambda: b", cost " in os.read(master_fd, 1 << 16))
    process.send_signal(signal.SIGINT)
    with suppress(OSError):
        while os.read(master_fd, 1 << 16):
            pass
    os.close(master_fd)
    assert process.wait() == 130
    (job,) = client.get("/jobs", params={"name": name}).json()["items"]
    assert wait_for_job(client, job)["status"] == "cancelled"


def test_compare_with_candidates_prints_leaderboard_and_best_model_summary(run_command, client):
    name, candidates = make_unique_name(), [{"label": "wind", "features": ["wind"]}, {"label": "all"}]
    spec = json.dumps({"candidates": candidates})
    result = run_command("compare", RENTALS, "--target", "count", "--name", name, "--spec", spec)
    assert result.exit_code == 0, result.output
    first_words = [line.split()[0] for line in result.stdout.splitlines()[:4]]
    assert first_words[:2] == ["Candidate", "all"] and set(first_words[2:]) == {"wind", "baseline"}
    assert f"Model {name}@1 ({client.get(f'/models/{name}').json()['id']})" in result.stdout


def test_predict_with_file_matches_online_predictions_and_deletes_dataset_and_job(
    run_command, client, tmp_path
):
    model_id = train_model(client, upload_dataset(client), "count", features=["temp", "weather"])["model_id"]
    (input_path := tmp_path / "new.csv").write_text("id,temp,weather\n007,20,clear\n008,9,hail\n")
    expected = client.post(
        f"/models/{model_id}/predict", content=input_path.read_bytes(), headers={"Content-Type": "text/csv"}
    ).json()["predictions"]
    initial_listings = [client.get(path).json() for path in ("/datasets", "/jobs")]

    result = run_command("predict", model_id, input_path, "--keep", "id")
    output = pd.read_csv(io.StringIO(result.stdout), dtype={"id": str})
    assert (list(output["id"]), list(output["prediction"])) == (["007", "008"], expected)
    assert result.stderr == "fitwell: warning unseen_category: 1 in 2 rows\n"

    output_path = tmp_path / "output.parquet"
    run_command("predict", model_id, input_path, "--output", output_path, "--options", '{"interval": 0.9}')
    assert list(pd.read_parquet(output_path))[:3] == ["prediction", "interval_low", "interval_high"]

    input_path.write_text("temp\n20\n")
    assert run_command("predict", model_id, input_path).exception.code == "missing_input"
    assert [client.get(path).json() for path in ("/datasets", "/jobs")] == initial_listings


def test_retrain_with_append_deduplicates_file_and_exits_with_3_if_not_promoted(
    run_command, client, tmp_path
):
    name, rng = make_unique_name(), np.random.default_rng(0)

    def write_linear_csv(file_name, coefficient):
        """Write 300 rows of y = `coefficient` * x + Gaussian noise to `file_name`, and return its path."""
        x = rng.normal(size=300)
        pd.DataFrame({"x": x, "y": coefficient * x + rng.normal(size=300)}).to_csv(
            tmp_path / file_name, index=False
        )
        return tmp_path / file_name

    assert (
        run_command("train", write_linear_csv(f"{name}.csv", 3), "--target", "y", "--name", name).exit_code
        == 0
    )
    valid_path = write_linear_csv("valid.csv", 3)
    for _ in range(2):
        result = run_command("retrain", name, "--append", valid_path, "--promote")
        assert result.exit_code == 0 and "on 600 rows" in result.stdout, result.output
    result = run_command("retrain", name, "--append", write_linear_csv("inverted.csv", -3), "--promote")
    assert result.exit_code == 3 and "not promoted" in result.stderr
    assert (
        client.get(f"/models/{name}").json()["version"],
        client.get(f"/datasets/{name}").json()["rows"],
    ) == (3, 900)
