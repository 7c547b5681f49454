"""Tests of `append`: parsing with the parent's formats, shared files, concurrency, and every reader."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from sqlalchemy import delete

from app.api.idempotency import IdempotencyKey
from app.core.resources import open_resources
from app.core.settings import Settings
from app.maintenance import orphan_cleanup
from app.maintenance.retention import prune_old_resources
from engine.data.shards import ROWS_PER_SHARD
from tests.support.api import assert_problem, make_unique_name, run_job, train_model, upload_dataset

GERMAN_TABLE = "day;price;zip;open\n25/12/2024;1.234,5;01234;ja\n26/12/2024;-200;A1;nein\n"


def append_rows(client, dataset_ref, content, **options):
    """Append `content` to `dataset_ref` (id or name) with query `options`, and return the new dataset."""
    response = client.post(f"/datasets/{dataset_ref}/append", content=content, params=options)
    assert response.status_code == 201, response.text
    return response.json()


def get_rows(client, dataset_ref, **parameters):
    """Return the page of rows of `dataset_ref` (id or name) that the query `parameters` select, as lists."""
    page = client.get(f"/datasets/{dataset_ref}/rows", params=parameters).raise_for_status().json()
    return [list(row.values()) for row in page["items"]]


def list_store_files(server):
    """Return the paths of the dataset files in the store of `server`."""
    return set((server.data_dir / "store" / "datasets").glob("*"))


@pytest.mark.parametrize(
    "content",
    [
        "ZIP;open;price;day\n00501;ja;2.500;02/03/2025\n7;nein;-200;03/03/2025\n",
        "day,price,zip,open\n2025-03-02,2500.0,00501,true\n2025-03-03,-200,7,false\n",
        '[{"day": "02/03/2025", "price": 2500, "zip": "00501", "open": true},'
        '{"day": "03/03/2025", "price": null, "zip": 7, "open": false}]',
    ],
    ids=["ambiguous values", "another locale", "json"],
)
def test_append_in_any_file_format_uses_parent_types_and_formats(client, content):
    parent = upload_dataset(client, GERMAN_TABLE, name=make_unique_name(), missing="-200", separator=";")
    child = append_rows(client, parent["name"], content)
    assert (child["name"], child["rows"], child["columns"][1]["missing"]) == (parent["name"], 4, 2)
    assert get_rows(client, parent["name"]) == [
        *get_rows(client, parent["id"]),
        ["2025-03-02T00:00:00", 2500, "00501", True],
        ["2025-03-03T00:00:00", None, "7", False],
    ]


@pytest.mark.parametrize(
    ("content", "expected_detail"),
    [
        ("day;price;zip\n01/01/2025;1;a\n", "lacks the dataset's 'open'"),
        ("day;price;zip;open;tax\n01/01/2025;1;a;ja;2\n", "has 'tax'"),
        ("day;price;zip;open\n01/01/2025;1;a;ja\n01/01/2025;free;a;ja\n", "'price' has 'free' on line 3. In"),
        ("day;price;zip;open\n01/01/2025;5%;a;ja\n", "'price' has '5%'"),
        ("day;price;zip;open\n17;1;a;ja\n", "'day' has '17'"),
        ("day;price;zip;open\n01/01/2025;1;a;maybe\n", "'open' has 'maybe'"),
    ],
)
def test_append_with_mismatched_column_changes_nothing(server, content, expected_detail):
    parent = upload_dataset(server.client, GERMAN_TABLE, name=make_unique_name())
    initial_files = list_store_files(server)
    response = server.client.post(f"/datasets/{parent['name']}/append", content=content)
    assert_problem(response, 422, "column_mismatch", expected_detail)
    assert server.client.get(f"/datasets/{parent['name']}").json() == parent
    assert list_store_files(server) == initial_files


def test_append_with_concurrent_and_retried_requests_adds_each_row_once(per_database_client):
    client = per_database_client
    parent = upload_dataset(client, "x,y\n0,0\n", name=make_unique_name())

    def send_append(value):
        """Append one row of `value`, with an idempotency key for that value. Return the dataset's id."""
        path, headers = f"/datasets/{parent['name']}/append", {"Idempotency-Key": f"{parent['id']}-{value}"}
        return client.post(path, content=f"x,y\n{value},0\n", headers=headers).raise_for_status().json()["id"]

    with ThreadPoolExecutor(6) as pool:
        dataset_ids = list(pool.map(send_append, [1, 1, 2, 2, 3, 3, 4, 4]))
    assert dataset_ids[::2] == dataset_ids[1::2]
    assert sorted(get_rows(client, parent["name"])) == [[value, 0] for value in range(5)]
    response = client.post(f"/datasets/{parent['id']}/append", content="x,y\n9,9\n")
    assert_problem(response, 409, "dataset_superseded", max(dataset_ids))


def test_append_retry_with_expired_idempotency_key_adds_no_row_or_file(start_server):
    server = start_server(workers=0)
    upload_dataset(server.client, "x,y\n0,0\n", name="sales")
    with closing(open_resources(Settings(data_dir=server.data_dir)).database) as database:
        for key, value in (("first", 1), ("first", 2), ("first", 1), ("second", 1)):
            response = server.client.post(
                "/datasets/sales/append", content=f"x,y\n{value},0\n", headers={"Idempotency-Key": key}
            )
            assert response.status_code == 201
            with database.begin_write() as session:
                session.execute(delete(IdempotencyKey))
    assert get_rows(server.client, "sales") == [[0, 0], [1, 0], [2, 0], [1, 0]]
    assert len(list_store_files(server)) == 8


def test_delete_dataset_with_shared_files_removes_only_unreferenced_files(per_database_server):
    client, initial_files = per_database_server.client, list_store_files(per_database_server)
    parent = upload_dataset(client, "x,y\n0,0\n", name=(name := make_unique_name()))
    child, grandchild = (append_rows(client, name, f"x,y\n{value},0\n") for value in (1, 2))
    for dataset, expected_file_count in ((parent, 6), (grandchild, 4)):
        client.delete(f"/datasets/{dataset['id']}").raise_for_status()
        assert len(list_store_files(per_database_server) - initial_files) == expected_file_count
    append_rows(client, name, "x,y\n3,0\n")
    client.delete(f"/datasets/{child['id']}").raise_for_status()
    assert get_rows(client, name) == [[0, 0], [1, 0], [3, 0]]
    client.delete(f"/datasets/{name}").raise_for_status()
    assert list_store_files(per_database_server) == initial_files


def test_appended_dataset_outputs_equal_those_of_same_rows_uploaded_at_once(client):
    rng, row_count = np.random.default_rng(0), ROWS_PER_SHARD + 300
    frame = pd.DataFrame(
        {"x": rng.normal(size=row_count).round(3), "shop": rng.choice(["a", "b"], row_count)}
    )
    frame["y"] = (frame.x + (frame.shop == "a") + rng.normal(size=row_count)).round(3)
    uploaded_id = upload_dataset(client, frame.to_csv(index=False))["id"]
    appended_id = upload_dataset(client, frame[:100].to_csv(index=False))["id"]
    for content in (frame[100:-100].iloc[:, ::-1].to_parquet(index=False), frame[-100:].to_csv(index=False)):
        appended_id = append_rows(client, appended_id, content)["id"]

    def read_dataset_outputs(dataset_id):
        """Train on `dataset_id`; return its metrics, batch output, evaluation, chart, profile and rows."""
        result = train_model(client, dataset_id, "y")
        job = run_job(client, "predict", model=result["model_id"], dataset=dataset_id, keep=["x"])
        evaluation = client.post(f"/models/{result['model_id']}/evaluate", json={"dataset": dataset_id})
        chart = client.get(f"/datasets/{dataset_id}/plots/scatter?column=x&target=y&format=json")
        return [
            result["metrics"],
            pd.read_csv(io.BytesIO(client.get(f"/jobs/{job['id']}/output").content)).to_json(),
            evaluation.json()["metrics"],
            chart.raise_for_status().json(),
            client.get(f"/datasets/{dataset_id}/profile?target=y").raise_for_status().json(),
            [get_rows(client, dataset_id, cursor=cursor) for cursor in (90, row_count - 110, row_count)],
        ]

    assert read_dataset_outputs(appended_id) == read_dataset_outputs(uploaded_id)


def test_source_text_and_reparse_after_append_include_appended_files(client):
    dataset = upload_dataset(client, "code,y\n1.10,1\n1.1,2\n", name=make_unique_name())
    for content in ("y,code\n3,2.50\n", "code;y\n3,5;4\n"):
        append_rows(client, dataset["name"], content)
    model_id = train_model(client, dataset["name"], "y")["model_id"]
    job = run_job(client, "predict", model=model_id, dataset=dataset["name"], keep=["code"])
    output = pd.read_csv(io.BytesIO(client.get(f"/jobs/{job['id']}/output").content), dtype=str)
    assert output.code.tolist() == ["1.10", "1.1", "2.50", "3.5"]
    client.post(f"/datasets/{dataset['name']}/reparse?types=code:category&missing=2").raise_for_status()
    assert get_rows(client, dataset["name"]) == [["1.10", 1], ["1.1", None], ["2.50", 3], ["3,5", 4]]
    segments = client.get(f"/datasets/{dataset['name']}/segments").json()["items"]
    assert [(segment["first_row"], segment["rows"]) for segment in segments] == [(3, 1), (2, 1)]


def test_prune_and_orphan_cleanup_of_parent_retain_shared_files(start_server, monkeypatch):
    monkeypatch.setattr(orphan_cleanup, "MIN_ORPHAN_AGE", -orphan_cleanup.MIN_ORPHAN_AGE)
    server = start_server(workers=0)
    upload_dataset(server.client, "x,y\n0,0\n", name="sales")
    for value in (1, 2):
        append_rows(server.client, "sales", f"x,y\n{value},0\n")
    resources = open_resources(Settings(data_dir=server.data_dir))
    with closing(resources.database):
        assert prune_old_resources(resources, timedelta(0)).datasets == 2
        assert orphan_cleanup.delete_orphans(resources) == 0
        assert get_rows(server.client, "sales") == [[0, 0], [1, 0], [2, 0]]
        upload_dataset(server.client, "x,y\n3,0\n", name="sales")
        assert prune_old_resources(resources, timedelta(0)).datasets == 1
    assert len(list_store_files(server)) == 2


def test_append_json_with_unknown_key_is_rejected_before_later_records_are_parsed(client):
    dataset = upload_dataset(client, "x\n1\n2\n")
    content = b"[" + b'{"other": 1},' * 700_000 + b"invalid]"
    assert_problem(client.post(f"/datasets/{dataset['id']}/append", content=content), 422, "column_mismatch")


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"page": 1, "rows": [{"x": row} for row in range(3_000)]}),
        "\n".join(json.dumps({"tags": [{"id": 1}], "x": row}) for row in range(3_000)),
    ],
    ids=["records after a scalar key", "lines that begin with a list"],
)
def test_append_json_whose_first_object_is_not_the_first_record_adds_all_rows(client, content):
    assert append_rows(client, upload_dataset(client, content)["id"], content)["rows"] == 6_000
