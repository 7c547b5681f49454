"""Schema migrations, on both databases."""

from importlib.resources import files

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

import app.server.runner  # noqa: F401  (declares every table)
from app.core.database import Base
from app.core.errors import ServiceError
from app.maintenance.migrations import list_revisions, migrate_database
from tests.support.server import Server


def test_migrations_on_empty_database_produce_the_declared_schema(resources):
    with resources.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
    assert {"datasets", "jobs", "models"} <= Base.metadata.tables.keys()


def test_list_revisions_from_file_names_equals_alembic_history():
    scripts = ScriptDirectory(str(files("migrations"))).walk_revisions()
    assert list_revisions() == [script.revision for script in scripts][::-1]


def test_migrate_in_concurrent_processes_succeeds(database_url, tmp_path):
    server = Server(tmp_path, database_url=database_url)
    exit_codes = [process.wait(120) for process in [server.spawn("migrate") for _ in range(3)]]
    assert exit_codes == [0, 0, 0], server.read_log()


def test_migrate_with_unknown_revision_raises_service_error(resources):
    with resources.database.begin_write() as session:
        session.execute(sa.text("UPDATE alembic_version SET version_num = 'later'"))
    with pytest.raises(ServiceError, match="later release"):
        migrate_database(resources.database)
