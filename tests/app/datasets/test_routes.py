"""Tests of the /datasets routes against a running server."""

import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.api import RENTALS, assert_problem, make_unique_name, train_model, upload_dataset
from tests.support.fuzzing import generate_corrupt_file
from tests.support.programs import wait_until
from tests.support.server import Server

TABLE = "x,tag,ok,day\n1.5,a,yes,2024-01-31\n,b,no,2024-02-01 10:30:00\n3,,yes,\n"


@pytest.fixture(scope="module")
def idle_server(tmp_path_factory):
    """Start a server with no job workers, whose pool processes are its children."""
    server = Server(tmp_path_factory.mktemp("idle_server"), workers=0, max_upload_mb=5, use_fork_server=False)
    yield server.start()
    server.close()


def list_data_files(server):
    """Return the paths in the subdirectories of the server's store and scratch directories."""
    return {path for name in ("store", "scratch") for path in (server.data_dir / name).glob("*/*")}


def test_uploaded_dataset_can_be_fetched_listed_paginated_and_deleted(per_database_client):
    client, name = per_database_client, make_unique_name()
    older_dataset = upload_dataset(client, "x\n1\n", name=name)
    response = client.post("/datasets", content=TABLE, params={"name": name})
    dataset = response.json()
    assert response.headers["location"] == f"/api/v1/datasets/{dataset['id']}"
    assert (dataset["rows"], dataset["notes"]) == (3, [])
    expected_columns = [
        ("x", "number", 1),
        ("tag", "category", 1),
        ("ok", "boolean", 0),
        ("day", "datetime", 1),
    ]
    assert [tuple(column.values()) for column in dataset["columns"]] == expected_columns
    assert client.get(f"/datasets/{name}").json() == dataset
    assert client.get("/datasets", params={"name": name}).json()["items"] == [dataset, older_dataset]

    page = client.get(f"/datasets/{name}/rows?limit=2").json()
    assert page["items"][1] == {"x": None, "tag": "b", "ok": False, "day": "2024-02-01T10:30:00"}
    last_page = client.get(f"/datasets/{name}/rows?cursor={page['next_cursor']}").json()
    assert last_page == {"items": [{"x": 3, "tag": None, "ok": True, "day": None}], "next_cursor": None}

    assert client.delete(f"/datasets/{name}").status_code == 204
    assert client.get(f"/datasets/{name}").json() == older_dataset
    assert_problem(client.get(f"/datasets/{dataset['id']}/rows"), 404, "dataset_not_found")


def test_upload_multipart_form_supplies_file_and_options(client):
    content = b"x;y\n" + b"1,234;-9\n" * 300_000
    fields = {"name": make_unique_name(), "decimal": ",", "missing": "-9", "sheet": ""}
    dataset = client.post("/datasets", files={"file": ("any.xlsx", content)}, data=fields).json()
    assert (dataset["name"], dataset["rows"]) == (fields["name"], 300_000)
    assert client.get(f"/datasets/{dataset['id']}/rows?limit=1").json()["items"] == [{"x": 1.234, "y": None}]


def test_upload_with_repeated_idempotency_key_stores_one_file(idle_server):
    initial_files, headers = list_data_files(idle_server), {"Idempotency-Key": make_unique_name()}

    def post_dataset(content):
        """Upload `content` as a multipart form with the test's idempotency key, and return the response."""
        return idle_server.client.post("/datasets", files={"file": content}, headers=headers)

    with ThreadPoolExecutor(3) as pool:
        assert len({response.json()["id"] for response in pool.map(post_dataset, [TABLE.encode()] * 3)}) == 1
    assert_problem(post_dataset(b"x\n1\n"), 422, "idempotency_key_reused")
    assert len(list_data_files(idle_server) - initial_files) == 2  # the table and its source


def test_delete_dataset_with_pending_job_returns_409(idle_server):
    client, initial_files = idle_server.client, list_data_files(idle_server)
    dataset_id = upload_dataset(client)["id"]
    job = client.post("/jobs/train", json={"dataset": dataset_id, "target": "count"}).json()
    assert_problem(client.delete(f"/datasets/{dataset_id}"), 409, "dataset_in_use")
    assert client.get(f"/datasets/{dataset_id}/rows").status_code == 200
    client.post(f"/jobs/{job['id']}/cancel").raise_for_status()
    assert client.delete(f"/datasets/{dataset_id}").status_code == 204
    assert list_data_files(idle_server) == initial_files


def test_train_on_text_target_with_na_returns_422_unless_missing_option_is_set(idle_server):
    table = "x,y\n" + "".join(f"{row},{['cat', 'dog', 'NA'][row % 3]}\n" for row in range(60))

    def submit_job(**options):
        """Upload `table` with the query `options`, submit a training job for it, and return the response."""
        spec = {"dataset": upload_dataset(idle_server.client, table, **options)["id"], "target": "Y"}
        return idle_server.client.post("/jobs/train", json=spec)

    assert_problem(submit_job(), 422, "ambiguous_target", "'NA' on line 4")
    assert submit_job(missing="NA").status_code == submit_job(missing="").status_code == 202


FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
TRUNCATED_FORM = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nx\r\n1\r\n'


@pytest.mark.parametrize(
    ("request_kwargs", "status", "code"),
    [
        ({"content": b""}, 422, "empty_file"),
        ({"content": b"x,y\n1,2\n1,2,3\n4,5\n"}, 422, "malformed_csv"),
        ({"content": b"1\n" * (3 << 20)}, 413, "body_too_large"),
        ({"content": [b"1\n" * (1 << 19)] * 6}, 413, "body_too_large"),
        ({"content": TRUNCATED_FORM, "headers": FORM_HEADERS}, 422, "malformed_form"),
        ({"content": TABLE, "headers": FORM_HEADERS}, 422, "malformed_form"),
        ({"files": {"table": b"x\n1\n"}}, 422, "malformed_form"),
        ({"content": TABLE, "params": {"seperator": ";"}}, 422, "invalid_request"),
        ({"content": TABLE, "params": {"encoding": "zlib"}}, 422, "invalid_request"),
        ({"content": TABLE, "params": {"name": "a/b"}}, 422, "invalid_request"),
        ({"content": TABLE, "params": {"types": "z:number"}}, 422, "unknown_column"),
    ],
)
def test_upload_with_invalid_request_stores_no_file_or_dataset(idle_server, request_kwargs, status, code):
    initial_state = list_data_files(idle_server), idle_server.client.get("/datasets").json()
    assert_problem(idle_server.client.post("/datasets", **request_kwargs), status, code)
    assert (list_data_files(idle_server), idle_server.client.get("/datasets").json()) == initial_state


def test_upload_with_client_disconnect_stores_no_file_or_dataset(idle_server):
    initial_state = list_data_files(idle_server), idle_server.client.get("/datasets").json()
    with socket.create_connection(("127.0.0.1", idle_server.port)) as connection:
        request_head = b"POST /api/v1/datasets HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n"
        connection.sendall(request_head + f"Authorization: Bearer {idle_server.key}\r\n\r\nx\n1\n".encode())
        wait_until(lambda: list_data_files(idle_server) != initial_state[0])
    wait_until(lambda: list_data_files(idle_server) == initial_state[0])
    assert idle_server.client.get("/datasets").json() == initial_state[1]


def list_pool_processes(server):
    """Start the parser pool with an upload, and return the server's child processes."""
    upload_dataset(server.client, TABLE)
    return psutil.Process(server.process.pid).children()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.parametrize("writer", ["api", "pool_process"])
def test_upload_with_full_disk_returns_507_and_stores_no_file(idle_server, writer):
    """RLIMIT_FSIZE simulates a full disk, because mounting a small file system requires root."""
    pids = (
        [idle_server.process.pid]
        if writer == "api"
        else [process.pid for process in list_pool_processes(idle_server)]
    )
    content = "x\n" + "".join(f"{row**0.5}\n" for row in range(100_000))
    initial_files, original_limits = list_data_files(idle_server), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (300_000, original_limits[1]))
        assert_problem(idle_server.client.post("/datasets", content=content), 507, "storage_full")
    finally:
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, original_limits)
    assert list_data_files(idle_server) == initial_files
    assert upload_dataset(idle_server.client, content)["rows"] == 100_000


def test_parser_pool_replaces_killed_process(idle_server):
    for process in list_pool_processes(idle_server):
        process.kill()
        wait_until(
            lambda process=process: process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        )
    assert upload_dataset(idle_server.client, RENTALS)["rows"] == 360


@pytest.mark.slow
def test_upload_of_corrupt_files_never_returns_server_error(idle_server):
    statuses = set()
    for seed in range(120):
        content, options = generate_corrupt_file(seed)
        statuses.add(idle_server.client.post("/datasets", content=content, params=options).status_code)
    assert {201, 422} <= statuses <= {201, 413, 422}


def test_predict_with_localized_inputs_equals_prediction_for_canonical_inputs(client):
    csv_lines = [
        f"{day}.03.2024;1.{day * day % 7}00,5;{'ja' if day % 3 else 'nein'};{day * 7 % 11}"
        for day in range(1, 31)
    ]
    dataset = upload_dataset(client, "\n".join(["Tag;Preis;Aktion;y", *csv_lines]))
    url = f"/models/{train_model(client, dataset, 'y')['model_id']}/predict"
    canonical_response = client.post(
        url, json={"rows": [{"Tag": "2024-03-02", "Preis": 1200.5, "Aktion": True}]}
    )
    localized_response = client.post(
        url, json={"rows": [{"tag": "02.03.2024", " PREIS": "1.200,5", "Aktion": "Ja"}]}
    )
    csv_response = client.post(
        url, content="Tag;Preis;Aktion\n2.3.2024;1.200,5;JA\n", headers={"Content-Type": "text/csv"}
    )
    assert localized_response.json()["predictions"] == pytest.approx(
        canonical_response.json()["predictions"], rel=1e-12
    )
    assert csv_response.json()["predictions"] == pytest.approx(
        canonical_response.json()["predictions"], rel=1e-12
    )


def test_predict_decomposed_unicode_is_normalized_and_totals_row_is_dropped(client):
    decomposed_text = "Zu\u0308rich"
    csv_rows = "".join(
        f"{[decomposed_text, 'Oslo'][row % 2]},{row % 7},{row * 7 % 11}\n" for row in range(30)
    )
    dataset = upload_dataset(client, f"city,x,y\n{csv_rows}")
    url = f"/models/{train_model(client, dataset, 'y')['model_id']}/predict"

    def post_csv(body):
        """POST the CSV rows in `body`, under the header `city,x`, for prediction. Return the response."""
        return client.post(url, content=f"city,x\n{body}", headers={"Content-Type": "text/csv"})

    for row_count in (1, 50):
        assert (
            client.post(url, json={"rows": [{"city": decomposed_text, "x": 1}] * row_count}).json()[
                "warnings"
            ]
            == []
        )
    assert post_csv(f"{decomposed_text},1").json()["warnings"] == []
    response_body = post_csv("Oslo,1\nOslo,2\nTotal,3").json()
    assert (len(response_body["predictions"]), response_body["warning_totals"]["row_dropped"]) == (2, 1)
