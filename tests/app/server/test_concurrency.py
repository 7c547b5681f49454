"""Concurrent clients on one server, on both databases."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.api import make_unique_name, train_model, upload_dataset

CLIENT_COUNT = 50


@pytest.mark.slow
def test_training_with_concurrent_clients_creates_one_correct_version_per_client(per_database_server):
    shared_name = make_unique_name()

    def train_model_and_predict_row(coefficient):
        """Train on y = `coefficient` * x, and return the model's version and its prediction at x = 10."""
        with httpx.Client(
            base_url=per_database_server.client.base_url,
            headers=per_database_server.auth_headers,
            timeout=120,
            verify=False,
            trust_env=False,
        ) as client:
            table = "x,y\n" + "".join(f"{x},{coefficient * x}\n" for x in range(20))
            result = train_model(client, upload_dataset(client, table), "y", name=shared_name)
            response = client.post(f"/models/{result['model_id']}/predict", json={"rows": [{"x": 10}]})
            return result["version"], response.raise_for_status().json()["predictions"][0]

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        versions, predictions = zip(
            *pool.map(train_model_and_predict_row, range(1, CLIENT_COUNT + 1)), strict=True
        )
    assert sorted(versions) == list(range(1, CLIENT_COUNT + 1))
    assert predictions == pytest.approx([10 * coefficient for coefficient in range(1, CLIENT_COUNT + 1)])
    assert "database is locked" not in per_database_server.read_log()
