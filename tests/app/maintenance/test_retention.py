"""Pruning and the orphan sweep, on both databases and a real directory."""

import os
import time
from datetime import timedelta

from sqlalchemy import select, update
from typer.testing import CliRunner

from app.cli.commands import cli
from app.core.database import build_now_expression, generate_id
from app.core.file_ownership import StoredFile, register_file
from app.datasets.tables import Dataset
from app.jobs.tables import Job
from app.maintenance import retention
from app.maintenance.orphan_cleanup import run_cleanup_sweep
from app.maintenance.retention import PruneCounts, prune_old_resources
from app.models.serialized_model import SerializedModel
from app.models.service import publish_model
from app.models.tables import Change, Model
from engine.data.target import TargetEncoding

DAY_SECONDS = 86_400
FORTY_DAYS_AGO = build_now_expression(-40 * DAY_SECONDS)
MONTH = timedelta(days=30)


def put_file(resources, key, age_seconds=0, is_registered=True):
    """Store a placeholder file at `key`, last modified `age_seconds` ago, and return `key`.

    If `is_registered` is true, record the database as the file's owner.
    """
    if is_registered:
        register_file(resources, key)
    with resources.store.create_scratch_directory() as directory:
        (directory / "file").write_text("rows")
        resources.store.put_file(key, directory / "file")
    os.utime(resources.store.get_location(key), (time.time() - age_seconds,) * 2)
    return key


def insert_row(resources, row):
    """Insert the ORM object `row` into the database of `resources`, and return its id."""
    with resources.database.begin_write() as session:
        session.add(row)
    return row.id


def add_dataset(resources, name=None, created_at=FORTY_DAYS_AGO, file_age_seconds=0):
    """Insert a dataset row with `name` and `created_at`, and return its id.

    Also store a placeholder file for it, last modified `file_age_seconds` ago.
    """
    dataset_id = generate_id("ds")
    key = put_file(resources, f"datasets/{dataset_id}.parquet", file_age_seconds)
    column_values = {"rows": 1, "group_rows": 1, "size_bytes": 4, "columns": [], "notes": []}
    return insert_row(
        resources, Dataset(id=dataset_id, name=name, key=key, created_at=created_at, **column_values)
    )


def add_job(resources, dataset_id, ended_at=FORTY_DAYS_AGO, **fields):
    """Insert a `predict` job on `dataset_id` with the extra column values `fields`, and return its id.

    The job is queued if `ended_at` is None, and otherwise succeeded.
    """
    fields |= {"status": "queued" if ended_at is None else "succeeded", "kind": "predict", "plan": "{}"}
    return insert_row(
        resources,
        Job(
            id=generate_id("job"),
            dataset_id=dataset_id,
            created_at=FORTY_DAYS_AGO,
            ended_at=ended_at,
            **fields,
        ),
    )


def add_model(resources, dataset_id, name=None):
    """Store and promote a model of `dataset_id` under `name`, and return its id.

    The `created_at` of every model is set to 40 days ago.
    """
    with resources.database.begin_write() as session:
        serialized_model = SerializedModel(
            "linear", TargetEncoding(target="y"), {}, b'{"outcome": {"target": "y"}}'
        )
        model_id = publish_model(
            session, serialized_model, name=name, promote=True, dataset_id=dataset_id
        ).model_id
        session.execute(update(Model).values(created_at=FORTY_DAYS_AGO))
    return model_id


def list_ids_and_keys(resources):
    """Return the ids of all datasets, jobs and models, and the keys of all stored files."""
    with resources.database.begin_read() as session:
        ids = {
            resource_id
            for table in (Dataset, Job, Model)
            for resource_id in session.scalars(select(table.id))
        }
    return ids | {key for prefix in ("datasets", "outputs") for key, _ in resources.store.list_files(prefix)}


def test_prune_with_mixed_resources_deletes_only_old_unreferenced_resources(resources, monkeypatch):
    monkeypatch.setattr(retention, "_BATCH_SIZE", 2)
    superseded_dataset_id, unnamed_dataset_id, old_model_dataset_id = (
        add_dataset(resources, "sales"),
        add_dataset(resources),
        add_dataset(resources),
    )
    output_key = put_file(resources, "outputs/old.csv")
    expected_deleted = {superseded_dataset_id, unnamed_dataset_id, old_model_dataset_id, output_key}
    expected_deleted |= {
        f"datasets/{resource_id}.parquet"
        for resource_id in (superseded_dataset_id, unnamed_dataset_id, old_model_dataset_id)
    }
    expected_deleted |= {
        add_job(resources, unnamed_dataset_id, output_key=output_key),
        add_model(resources, old_model_dataset_id),
    }
    expected_deleted.add(add_model(resources, old_model_dataset_id, "demand"))

    # Version 2 replaced version 1 forty days ago, and is itself replaced today.
    add_model(resources, add_dataset(resources), "demand")
    with resources.database.begin_write() as session:
        session.execute(update(Change).values(changed_at=FORTY_DAYS_AGO))
    add_model(resources, add_dataset(resources), "demand")
    add_dataset(resources, "sales")
    add_dataset(resources, created_at=build_now_expression())
    add_job(
        resources,
        add_dataset(resources),
        ended_at=build_now_expression(),
        output_key=put_file(resources, "outputs/new.csv"),
    )
    job_input_dataset_id = add_dataset(resources)
    add_job(
        resources,
        job_input_dataset_id,
        ended_at=None,
        needed_dataset_id=job_input_dataset_id,
        needed_model_id=add_model(resources, None),
    )

    initial_ids_and_keys = list_ids_and_keys(resources)
    assert prune_old_resources(resources, MONTH, dry_run=True) == PruneCounts(jobs=1, models=2, datasets=3)
    assert list_ids_and_keys(resources) == initial_ids_and_keys
    assert prune_old_resources(resources, MONTH) == PruneCounts(jobs=1, models=2, datasets=3)
    assert list_ids_and_keys(resources) == initial_ids_and_keys - expected_deleted
    assert prune_old_resources(resources, MONTH) == PruneCounts(0, 0, 0)


def test_prune_command_with_old_resources_prints_deleted_counts(resources, database_url, monkeypatch):
    # `configure_logging` would replace pytest's log handlers.
    monkeypatch.setattr("app.core.logging.configure_logging", lambda settings: None)
    add_job(resources, add_dataset(resources))
    arguments = ["prune", "--older-than", "30d", "--data-dir", str(resources.settings.data_dir)]
    result = CliRunner().invoke(cli, arguments, env={"FITWELL_DATABASE_URL": database_url})
    assert result.output == "Deleted 1 jobs, 0 models, 1 datasets.\n"
    assert list_ids_and_keys(resources) == set()


def test_sweep_with_records_of_missing_files_deletes_only_expired_records(resources):
    register_file(resources, "datasets/never-stored.parquet")
    stored_key = put_file(resources, "outputs/of-a-long-job.csv")
    with resources.database.begin_write() as session:
        session.execute(update(StoredFile).values(created_at=FORTY_DAYS_AGO))
        session.add(
            StoredFile(
                key="outputs/of-a-running-job.csv", owner_id="", created_at=build_now_expression(-5 * 3600)
            )
        )
    assert run_cleanup_sweep(resources) == 0
    with resources.database.begin_read() as session:
        assert set(session.scalars(select(StoredFile.key))) == {stored_key, "outputs/of-a-running-job.csv"}


def test_sweep_after_crash_deletes_only_owned_orphan_files_and_stale_scratch_directories(resources):
    put_file(resources, "datasets/of-another-database.parquet", age_seconds=DAY_SECONDS, is_registered=False)
    put_file(resources, "datasets/outlived-the-only-row.parquet", age_seconds=DAY_SECONDS)
    assert run_cleanup_sweep(resources) == 1
    add_job(
        resources,
        add_dataset(resources, file_age_seconds=DAY_SECONDS),
        output_key=put_file(resources, "outputs/named.csv", age_seconds=DAY_SECONDS),
    )
    put_file(resources, "datasets/about-to-commit.parquet")
    expected_ids_and_keys = list_ids_and_keys(resources)
    put_file(resources, "datasets/orphan.parquet", age_seconds=DAY_SECONDS)
    put_file(resources, "outputs/orphan.csv", age_seconds=DAY_SECONDS)
    scratch_directory = resources.store.scratch_dir
    for name, age_seconds in (("abandoned", 2 * DAY_SECONDS), ("in-use", 0)):
        (scratch_directory / name).mkdir()
        (scratch_directory / name / "part").touch()
        os.utime(scratch_directory / name / "part", (time.time() - age_seconds,) * 2)
        os.utime(scratch_directory / name, (time.time() - 2 * DAY_SECONDS,) * 2)
    assert run_cleanup_sweep(resources) == 2
    assert list_ids_and_keys(resources) == expected_ids_and_keys
    assert [directory.name for directory in scratch_directory.iterdir()] == ["in-use"]
