"""Tests of the Compose file without a container engine: its commands run as ordinary processes."""

import json
import subprocess

import pytest

from tests.support.api import assert_problem, train_model, upload_dataset
from tests.support.programs import is_listening, require_program, wait_until
from tests.support.server import ROOT, Server, build_environment


def run_compose_config(**variables):
    """Run `docker-compose config` with the environment `variables` and return the completed process."""
    command = [require_program("docker-compose"), "--env-file", "/dev/null", "config", "--format", "json"]
    inherited_variables = {
        name: value for name, value in build_environment().items() if name != "POSTGRES_PASSWORD"
    }
    return subprocess.run(
        command, cwd=ROOT, env=inherited_variables | variables, capture_output=True, text=True
    )


def test_compose_config_without_postgres_password_fails():
    process = run_compose_config()
    assert process.returncode != 0
    assert "POSTGRES_PASSWORD" in process.stderr


def test_compose_dask_profile_mounts_store_read_only_and_publishes_no_port():
    default_services = json.loads(run_compose_config(POSTGRES_PASSWORD="test").stdout)["services"]
    services = json.loads(run_compose_config(POSTGRES_PASSWORD="test", COMPOSE_PROFILES="dask").stdout)[
        "services"
    ]
    assert services.keys() - default_services.keys() == {"dask-scheduler", "dask-worker"}
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    (worker_volume,), (dask_volume,) = (services[name]["volumes"] for name in ("worker", "dask-worker"))
    assert dask_volume == worker_volume | {"read_only": True}


@pytest.mark.slow
def test_compose_commands_serve_upload_training_and_prediction(postgres, tmp_path):
    services = json.loads(run_compose_config(POSTGRES_PASSWORD="test").stdout)["services"]
    assert services["api"]["ports"][0]["host_ip"] == "127.0.0.1"
    assert services["api"]["volumes"] == services["worker"]["volumes"]
    # New interpreters, so that a command fails if it relies on a module that only another command imports.
    server = Server(tmp_path, use_fork_server=False, database_url=postgres.create_database())
    try:
        for service in ("api", "worker"):
            server.spawn(*services[service]["command"][1:])
        wait_until(lambda: is_listening(server.port))
        key = server.run_cli("keys", "create", "--scope", "write").stdout.strip()
        assert_problem(server.client.get("/datasets"), 401)
        server.client.headers["Authorization"] = f"Bearer {key}"
        dataset = upload_dataset(server.client, "x,y\n" + "".join(f"{x},{3 * x + 4}\n" for x in range(20)))
        model_id = train_model(server.client, dataset, "y")["model_id"]
        response = server.client.post(f"/models/{model_id}/predict", json={"rows": [{"x": 2}]}).json()
        assert response["predictions"] == pytest.approx([10])
    finally:
        server.close()
