"""A database and its restored backup on one store: neither deletes the other's files."""

import copy
import os
import shutil
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from app.cli.commands import cli
from app.core.file_ownership import StoreStatus, claim_files, get_owner_id, get_store_status, list_files
from app.core.resources import open_resources
from app.core.settings import Settings
from app.datasets.service import delete_dataset
from app.maintenance.migrations import migrate_database
from app.maintenance.orphan_cleanup import run_cleanup_sweep
from app.maintenance.retention import prune_old_resources
from tests.app.maintenance.test_retention import add_dataset, put_file
from tests.support.api import run_job, train_model, upload_dataset, wait_for_job
from tests.support.postgres import Postgres
from tests.support.programs import allocate_port, wait_until

RELEASE_DIRECTORY = Path(__file__).parents[2] / "releases" / "0.1.0"
# Negative, so that every file and row is old enough regardless of clock resolution.
ANY_AGE = timedelta(seconds=-5)
TABLE = "x,y\n" + "".join(f"{index},{2 * index + index % 3}\n" for index in range(40))


@pytest.fixture(autouse=True)
def _disable_min_orphan_age(monkeypatch):
    """Make the cleanup sweep treat unreferenced files of any age as orphans."""
    monkeypatch.setattr("app.maintenance.orphan_cleanup.MIN_ORPHAN_AGE", ANY_AGE)


@pytest.fixture
def open_database(tmp_path_factory):
    """Yield a function that opens `Resources` and migrates the database, by default in a new `data_dir`."""
    with ExitStack() as stack:

        def open_migrated_resources(**settings):
            """Open `Resources` with `settings`, migrate the database, and return them. Teardown closes it."""
            resources = open_resources(Settings(**{"data_dir": tmp_path_factory.mktemp("data")} | settings))
            migrate_database(stack.enter_context(closing(resources.database)))
            return resources

        yield open_migrated_resources


@pytest.fixture
def restore_backup(request, tmp_path_factory):
    """Return a function that backs up a database as documented, and restores it as a new database."""

    def restore_database_copy(database_url):
        """Return the URL of a restored copy of `database_url`."""
        directory = tmp_path_factory.mktemp("backup")
        if database_url.startswith("sqlite"):
            with (
                closing(sqlite3.connect(sa.make_url(database_url).database)) as source,
                closing(sqlite3.connect(directory / "fitwell.db")) as destination,
            ):
                source.backup(destination)
            return f"sqlite:///{directory / 'fitwell.db'}"
        postgres = request.getfixturevalue("postgres")
        dump_command = [postgres.binaries / "pg_dump", "--format=custom", "--file", directory / "dump"]
        subprocess.run([*dump_command, database_url], check=True)
        return restore_dump(postgres, directory / "dump")

    return restore_database_copy


def restore_dump(postgres, dump_path):
    """Restore `dump_path` into a new database of `postgres`, and return its URL."""
    database_url = postgres.create_database()
    subprocess.run([postgres.binaries / "pg_restore", "--dbname", database_url, dump_path], check=True)
    return database_url


def list_stored_keys(resources):
    """Return the set of keys of the dataset and job output files in `resources.store`."""
    return set(list_files(resources.store))


def delete_old_rows_and_orphan_files(resources):
    """Delete all prunable rows and orphan files, regardless of age."""
    prune_old_resources(resources, ANY_AGE)
    run_cleanup_sweep(resources)


def download_job_output(server, job):
    """Download the output file of `job` as text."""
    return server.client.get(f"/jobs/{job['id']}/output").raise_for_status().text


@pytest.mark.parametrize(
    ("database_url", "store_kind"),
    [
        ("sqlite", "directory"),
        ("postgres", "directory"),
        ("sqlite", "s3"),
    ],
    indirect=["database_url"],
)
@pytest.mark.slow
def test_deletion_on_restored_server_preserves_files_of_original_server(
    database_url, store_kind, restore_backup, open_database, start_server, tmp_path, request, monkeypatch
):
    storage_url = str(tmp_path / "store")
    if store_kind == "s3":
        bucket = request.getfixturevalue("bucket")
        storage_url = bucket.url
        for name, value in bucket.variables.items():
            monkeypatch.setenv(name, value)
    original_server = start_server(database_url=database_url, storage_url=storage_url, workers=0)
    dataset_ids = [upload_dataset(original_server.client, TABLE)["id"] for _ in range(2)]
    batch_request = {"model": "line", "dataset": dataset_ids[0]}
    with original_server.run_worker():
        train_model(original_server.client, dataset_ids[0], "y", name="line")
        finished_job = run_job(original_server.client, "predict", **batch_request)
    expected_output = download_job_output(original_server, finished_job)
    queued_job = original_server.client.post("/jobs/predict", json=batch_request).json()
    assert queued_job["status"] == "queued"

    restored_url = restore_backup(database_url)
    dataset_ids.append(upload_dataset(original_server.client, TABLE)["id"])
    # A server's first sweep is a minute after its start, so this process sweeps each database instead.
    original_resources = open_database(database_url=database_url, storage_url=storage_url)
    restored_resources = open_database(database_url=restored_url, storage_url=storage_url)
    with original_server.run_worker():
        assert wait_for_job(original_server.client, queued_job)["status"] == "succeeded"
        original_keys = list_stored_keys(original_resources)
        restored_server = start_server(database_url=restored_url, storage_url=storage_url)
        assert wait_for_job(restored_server.client, queued_job)["status"] == "succeeded"
        restored_dataset_id = upload_dataset(restored_server.client, TABLE)["id"]

        assert (run_cleanup_sweep(original_resources), run_cleanup_sweep(restored_resources)) == (0, 0)
        assert len(list_stored_keys(original_resources) - original_keys) == 3  # table, source, output
        assert download_job_output(restored_server, queued_job) == expected_output
        for path in (
            f"/jobs/{queued_job['id']}",
            f"/datasets/{dataset_ids[1]}",
            f"/datasets/{restored_dataset_id}",
        ):
            restored_server.client.delete(path).raise_for_status()
        assert (
            restored_server.run_cli("prune", "--older-than", "0s").stdout
            == "Deleted 2 jobs, 0 models, 0 datasets.\n"
        )
        restored_server.client.delete(f"/datasets/{dataset_ids[0]}").raise_for_status()
        assert (run_cleanup_sweep(original_resources), run_cleanup_sweep(restored_resources)) == (0, 0)

        assert list_stored_keys(original_resources) == original_keys
        for dataset_id in dataset_ids:
            train_model(original_server.client, dataset_id, "y")
    assert (
        download_job_output(original_server, finished_job)
        == download_job_output(original_server, queued_job)
        == expected_output
    )
    wait_until(lambda: restored_server.read_log().count("fitwell store claim") == 1)
    assert "fitwell store claim" not in original_server.read_log()
    original_server.client.delete(f"/datasets/{dataset_ids[1]}").raise_for_status()
    assert len(list_stored_keys(original_resources)) == len(original_keys) - 2  # the table and its source


def test_sweep_of_upload_pending_at_backup_deletes_file_only_from_original_database(
    resources, database_url, restore_backup, open_database
):
    key = put_file(resources, "datasets/uncommitted.parquet")
    restored_resources = open_database(
        database_url=restore_backup(database_url), storage_url=resources.store.url
    )
    assert run_cleanup_sweep(restored_resources) == 0
    assert list_stored_keys(resources) == {key}
    assert run_cleanup_sweep(open_database(database_url=database_url, storage_url=resources.store.url)) == 1


def test_claim_files_on_restored_database_transfers_file_ownership(
    resources, database_url, restore_backup, open_database
):
    shared_dataset_id = add_dataset(resources)
    restored_resources = open_database(
        database_url=restore_backup(database_url), storage_url=resources.store.url
    )
    later_key = f"datasets/{add_dataset(resources)}.parquet"
    assert get_store_status(restored_resources) == StoreStatus(
        owned_count=0, claimable_count=1, unknown_count=1
    )

    claim_files(restored_resources)
    assert get_store_status(restored_resources) == StoreStatus(
        owned_count=1, claimable_count=0, unknown_count=1
    )
    delete_old_rows_and_orphan_files(resources)
    assert len(list_stored_keys(resources)) == 2
    delete_dataset(restored_resources, shared_dataset_id)
    run_cleanup_sweep(restored_resources)
    assert list_stored_keys(resources) == {later_key}

    claim_files(restored_resources, include_unknown=True)
    key_after_claim = f"datasets/{add_dataset(resources)}.parquet"
    assert run_cleanup_sweep(restored_resources) == 1
    assert list_stored_keys(resources) == {key_after_claim}


def test_prune_in_copied_data_directory_deletes_only_from_copied_store(open_database, tmp_path):
    original_resources = open_database(data_dir=tmp_path / "original")
    key = f"datasets/{add_dataset(original_resources)}.parquet"
    original_resources.database.close()
    copied_directory, configured_directory, linked_directory = (
        shutil.copytree(tmp_path / "original", tmp_path / name) for name in ("copied", "configured", "linked")
    )
    shutil.rmtree(linked_directory / "store")
    (linked_directory / "store").symlink_to(original_resources.store.directory)
    delete_old_rows_and_orphan_files(open_database(data_dir=copied_directory))
    delete_old_rows_and_orphan_files(
        open_database(data_dir=configured_directory, storage_url=original_resources.store.url)
    )
    delete_old_rows_and_orphan_files(open_database(data_dir=linked_directory))
    assert not (copied_directory / "store" / key).exists()
    assert list_stored_keys(original_resources) == {key}


def test_sqlite_owner_id_is_unchanged_by_rename_and_differs_in_copy(open_database, tmp_path):
    def read_owner_id(data_dir):
        """Return the id under which the database in `data_dir` owns files in the shared store."""
        resources = open_database(data_dir=data_dir, storage_url=str(tmp_path / "shared"))
        with closing(resources.database):
            return get_owner_id(resources)

    owner_id = read_owner_id(tmp_path / "data")
    renamed_directory = (tmp_path / "data").rename(tmp_path / "renamed")
    assert read_owner_id(renamed_directory) == owner_id
    assert read_owner_id(shutil.copytree(renamed_directory, tmp_path / "data")) != owner_id


def test_postgres_owner_id_is_unchanged_by_restart_and_differs_in_physical_copy(open_database, request):
    original_postgres = Postgres()
    request.addfinalizer(original_postgres.remove)
    database_url = original_postgres.create_database()
    resources = open_database(database_url=database_url)
    owner_id = get_owner_id(resources)

    def read_owner_id_of_copy(directory, port):
        """Run Postgres on `port` from the copy in `directory`, and return the database's file owner id."""
        server = copy.copy(original_postgres)
        server.port, server._process_options = (
            port,
            original_postgres._process_options | {"cwd": original_postgres._directory / directory},
        )
        server.start()
        try:
            url = sa.make_url(database_url).set(port=port).render_as_string()
            return get_owner_id(open_database(database_url=url, storage_url=resources.store.url))
        finally:
            server.stop()

    backup_command = [
        original_postgres.binaries / "pg_basebackup",
        "--checkpoint=fast",
        "--no-sync",
        "-D",
        "hot/data",
    ]
    environment = {"PATH": os.environ["PATH"]}
    subprocess.run(
        [*backup_command, "-d", database_url],
        check=True,
        env=environment,
        **original_postgres._process_options,
    )
    original_postgres.stop()
    subprocess.run(
        ["sh", "-c", "mkdir cold && cp -a data cold"], check=True, **original_postgres._process_options
    )
    assert read_owner_id_of_copy("hot", original_postgres.port) != owner_id
    assert read_owner_id_of_copy("cold", allocate_port()) != owner_id
    original_postgres.start()
    assert get_owner_id(resources) == owner_id


@pytest.mark.parametrize("database_kind", ["sqlite", "postgres"])
def test_restored_0_1_0_database_migrated_before_original_deletes_no_files(
    database_kind, open_database, restore_backup, request, tmp_path
):
    data_dir = shutil.copytree(RELEASE_DIRECTORY / database_kind, tmp_path / "original")
    database_url = f"sqlite:///{data_dir / 'fitwell.db'}"
    if database_kind == "postgres":
        database_url = restore_dump(request.getfixturevalue("postgres"), data_dir / "postgres.dump")
    restored_resources = open_database(
        database_url=restore_backup(database_url), storage_url=str(data_dir / "store")
    )
    put_file(restored_resources, "datasets/stored-by-0.1.0-after-the-backup.parquet", is_registered=False)
    keys = list_stored_keys(restored_resources)
    delete_dataset(restored_resources, "rentals")
    delete_old_rows_and_orphan_files(restored_resources)
    assert list_stored_keys(restored_resources) == keys
    # A 0.1.0 server skips its sweep if the store has a marker file that it didn't write.
    assert len(list(restored_resources.store.list_files("databases"))) == 2

    original_resources = open_database(data_dir=data_dir, database_url=database_url)
    if database_kind == "postgres":
        assert get_store_status(original_resources) == StoreStatus(
            owned_count=0, claimable_count=2, unknown_count=1
        )
        claim_files(original_resources)
    assert get_store_status(original_resources) == StoreStatus(
        owned_count=2, claimable_count=0, unknown_count=1
    )


def test_store_commands_on_restored_database_count_and_claim_files(
    resources, database_url, restore_backup, tmp_path, monkeypatch
):
    # `configure_logging` would replace pytest's log handlers.
    monkeypatch.setattr("app.core.logging.configure_logging", lambda settings: None)
    add_dataset(resources)
    environment = {
        "FITWELL_DATABASE_URL": restore_backup(database_url),
        "FITWELL_STORAGE_URL": resources.store.url,
        "FITWELL_DATA_DIR": str(tmp_path / "restored"),
    }
    add_dataset(resources)

    def run_store_command(*arguments):
        """Run `fitwell store` with `arguments`, and return its file count lines, such as "Owned: 1"."""
        result = CliRunner().invoke(cli, ["store", *arguments], env=environment)
        assert result.exit_code == 0, result.output
        return [line.partition(" (")[0] for line in result.stdout.splitlines()[1:]]

    assert run_store_command("status") == ["Owned: 0", "Claimable: 1", "Unknown: 1"]
    assert run_store_command("claim") == ["Owned: 1", "Claimable: 0", "Unknown: 1"]
    assert run_store_command("claim", "--include-unknown") == ["Owned: 2", "Claimable: 0", "Unknown: 0"]
