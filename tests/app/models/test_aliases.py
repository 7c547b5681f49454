"""Tests of model references, aliases and their propagation between servers."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.api import assert_problem, make_unique_name, train_model, upload_dataset
from tests.support.programs import wait_until
from tests.support.serving import import_linear_model, predict_intercept, predict_rows


def import_versions(client, version_count):
    """Import `version_count` versions of a new model name, where version n has intercept n.

    Return the name and the list of model ids.
    """
    name = make_unique_name()
    return name, [import_linear_model(client, name, version)["id"] for version in range(1, version_count + 1)]


def put_alias(client, name, version, alias="live", **preconditions):
    """Set `alias` of `name` to `version`, with the body fields `preconditions`. Return the response."""
    return client.put(f"/models/{name}/aliases/{alias}", json={"version": version, **preconditions})


def test_model_reference_by_id_version_or_alias_resolves_to_expected_version(per_database_client):
    name, model_ids = import_versions(per_database_client, 3)
    assert put_alias(per_database_client, name, 3, "canary").json()["model_id"] == model_ids[2]
    refs = [name, f"{name}@live", f"{name}@2", model_ids[1], f"{name}@canary"]
    assert [predict_intercept(per_database_client, ref) for ref in refs] == [1, 1, 2, 2, 3]
    for ref, expected_detail in [
        (f"{name}@4", "no version 4"),
        (f"{name}@old", "no alias"),
        ("a@b@c", "not a model's"),
    ]:
        assert_problem(per_database_client.get(f"/models/{ref}"), 404, "model_not_found", expected_detail)
    first_page = per_database_client.get(f"/models/{name}/aliases", params={"limit": 1}).json()
    second_page = per_database_client.get(
        f"/models/{name}/aliases", params={"cursor": first_page["next_cursor"]}
    ).json()
    assert [alias_record["alias"] for alias_record in first_page["items"] + second_page["items"]] == [
        "canary",
        "live",
    ]


def test_alias_updates_and_rollbacks_apply_immediately_and_are_logged(per_database_client):
    name, _ = import_versions(per_database_client, 3)
    alias_path = f"/models/{name}/aliases/live"
    for version in (2, 3):
        put_alias(per_database_client, name, version).raise_for_status()
        assert predict_intercept(per_database_client, name) == version
    for version in (2, 1):
        assert per_database_client.post(f"{alias_path}/rollback").json()["version"] == version
        assert predict_intercept(per_database_client, name) == version
    assert_problem(per_database_client.post(f"{alias_path}/rollback"), 409, "nothing_to_roll_back")
    assert per_database_client.delete(alias_path).status_code == 204
    assert_problem(per_database_client.post(f"/models/{name}/predict", json={"rows": []}), 404)
    first_page = per_database_client.get(f"{alias_path}/history", params={"limit": 4}).json()
    second_page = per_database_client.get(
        f"{alias_path}/history", params={"cursor": first_page["next_cursor"]}
    ).json()
    assert [
        (alias_change["version"], alias_change["reason"])
        for alias_change in first_page["items"] + second_page["items"]
    ] == [
        *((None, "deleted"), (1, "rolled_back"), (2, "rolled_back")),
        *((3, "set"), (2, "set"), (1, "first_version")),
    ]


def test_concurrent_alias_updates_with_same_expected_version_succeed_exactly_once(per_database_client):
    name, _ = import_versions(per_database_client, 7)
    with ThreadPoolExecutor(6) as pool:
        responses = list(
            pool.map(
                lambda version: put_alias(per_database_client, name, version, expected_version=1), range(2, 8)
            )
        )
    assert sorted(response.status_code for response in responses) == [200] + [409] * 5
    assert [response.json()["version"] for response in responses if response.is_success] == [
        predict_intercept(per_database_client, name)
    ]


def test_model_deletion_rejects_aliased_model_and_does_not_reuse_version(per_database_client):
    name, model_ids = import_versions(per_database_client, 2)
    assert_problem(per_database_client.delete(f"/models/{model_ids[0]}"), 409, "model_in_use", f"{name}@live")
    assert predict_intercept(per_database_client, model_ids[1]) == 2
    assert per_database_client.delete(f"/models/{name}@2").status_code == 204
    assert_problem(per_database_client.post(f"/models/{model_ids[1]}/predict", json={"rows": []}), 404)
    assert import_linear_model(per_database_client, name, 0)["version"] == 3


def test_promotion_with_new_inputs_or_severe_diagnostics_is_rejected(client):
    name, _ = import_versions(client, 1)
    promotion = import_linear_model(client, name, 2, input_name="z", promote=True)["promotion"]
    assert not promotion["promoted"] and "z" in promotion["reason"]
    leaking_dataset = upload_dataset(
        client, "x,y\n" + "".join(f"{row % 37 / 7},{2 * (row % 37) / 7}\n" for row in range(200))
    )
    result = train_model(client, leaking_dataset, "y", name=name, promote=True)
    assert not result["promotion"]["promoted"] and "target_leak" in result["promotion"]["reason"]
    assert predict_intercept(client, name) == 1
    assert import_linear_model(client, name, 4, input_name="X", promote=True)["promotion"]["promoted"]
    assert predict_intercept(client, name) == 4


def test_alias_update_during_concurrent_predictions_returns_consistent_responses(per_database_server):
    client, stop_event = per_database_server.client, threading.Event()
    name, model_ids = import_versions(client, 2)

    def predict_until_stopped():
        """Request predictions on a new client until `stop_event` is set, and return the responses."""
        with httpx.Client(
            base_url=client.base_url, headers=client.headers, trust_env=False, timeout=60
        ) as thread_client:
            return [predict_rows(thread_client, name, [{"x": 0}]) for _ in iter(stop_event.is_set, True)]

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(predict_until_stopped) for _ in range(4)]
        try:
            for version in itertools.islice(itertools.cycle([2, 1]), 30):
                put_alias(client, name, version).raise_for_status()
                assert predict_intercept(client, name) == version
        finally:
            stop_event.set()
    distinct_responses = {
        (response["model_id"], response["version"], *response["predictions"])
        for future in futures
        for response in future.result()
    }
    assert distinct_responses == {(model_ids[0], 1, 1), (model_ids[1], 2, 2)}


def test_second_server_syncs_aliases_and_serves_cached_models_during_database_outage(start_server, postgres):
    url = postgres.create_database()
    first_client = start_server(database_url=url, workers=0).client
    preloaded_name, model_ids = import_versions(first_client, 2)
    second_client = start_server(database_url=url, workers=0).client
    new_name, _ = import_versions(first_client, 1)
    updated_alias_name, _ = import_versions(first_client, 2)
    assert predict_intercept(second_client, updated_alias_name) == 1
    put_alias(first_client, updated_alias_name, 2).raise_for_status()
    wait_until(lambda: predict_intercept(second_client, updated_alias_name) == 2)
    wait_until(
        lambda: "fitwell_cached_models 4.0" in second_client.get(second_client.base_url.join("/metrics")).text
    )

    postgres.stop()
    assert [
        predict_intercept(second_client, name) for name in (preloaded_name, new_name, updated_alias_name)
    ] == [
        1,
        1,
        2,
    ]
    assert_problem(
        second_client.post(f"/models/{model_ids[1]}/predict", json={"rows": []}), 503, "database_unavailable"
    )
    postgres.start()
    assert predict_intercept(second_client, model_ids[1]) == 2
