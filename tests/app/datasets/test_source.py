"""Tests of a dataset's stored source file, and of POST /datasets/{ref}/reparse."""

import gzip

import pytest
from sqlalchemy import update

from app.core.file_ownership import list_files, register_file
from app.datasets.service import delete_dataset
from app.datasets.tables import Dataset
from app.maintenance import orphan_cleanup
from tests.support.api import assert_problem, make_unique_name, upload_dataset

TABLE = "zip;größe;depth\n1.10;2,5;-200\n1.1;3,5;4\n"


@pytest.mark.parametrize(
    "content", [TABLE.encode(), gzip.compress(TABLE.encode("utf-16"))], ids=["csv", "gzip"]
)
def test_reparse_before_and_after_parent_deletion_inherits_name_and_options(per_database_client, content):
    client, name = per_database_client, make_unique_name()
    parent = upload_dataset(client, content, name=name, missing="-200")
    response = client.post(f"/datasets/{name}/reparse?types=zip:category")
    assert response.status_code == 201
    assert client.get(f"/datasets/{name}").json()["id"] == response.json()["id"] != parent["id"]
    assert client.get(f"/datasets/{name}/rows").json()["items"] == [
        {"zip": "1.10", "größe": 2.5, "depth": None},
        {"zip": "1.1", "größe": 3.5, "depth": 4},
    ]
    client.delete(f"/datasets/{parent['id']}").raise_for_status()
    client.post(f"/datasets/{name}/reparse?missing=").raise_for_status()
    assert client.get(f"/datasets/{name}/rows").json()["items"][0] == {
        "zip": "1.10",
        "größe": 2.5,
        "depth": -200,
    }
    assert_problem(
        client.post(f"/datasets/{name}/reparse", json={"header": "false"}), 422, expected_detail="query"
    )


def test_source_file_after_upload_is_stored_counted_and_deleted_with_dataset(server):
    directory = server.data_dir / "store" / "datasets"
    initial_files = set(directory.glob("*"))
    dataset = upload_dataset(server.client, TABLE)
    files = set(directory.glob("*")) - initial_files
    assert TABLE.encode() in [file.read_bytes() for file in files]
    assert dataset["size_bytes"] == sum(file.stat().st_size for file in files)
    server.client.delete(f"/datasets/{dataset['id']}").raise_for_status()
    assert set(directory.glob("*")) == initial_files


def test_delete_orphans_deletes_source_file_only_if_unreferenced(resources, monkeypatch):
    monkeypatch.setattr(orphan_cleanup, "MIN_ORPHAN_AGE", -orphan_cleanup.MIN_ORPHAN_AGE)
    keys = {"key": "datasets/table", "source_key": "datasets/source"}
    register_file(resources, *keys.values())
    for key in keys.values():
        resources.store.objects.put(key, b"data")
    with resources.database.begin_write() as session:
        session.add(Dataset(id="ds_1", rows=1, group_rows=1, size_bytes=8, columns=[], notes=[], **keys))
    assert orphan_cleanup.delete_orphans(resources) == 0
    with resources.database.begin_write() as session:
        session.execute(update(Dataset).values(source_key=None))
    assert orphan_cleanup.delete_orphans(resources) == 1
    delete_dataset(resources, "ds_1")
    assert not list_files(resources.store)
