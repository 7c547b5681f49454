"""Shared fixtures. Most imports are local, so that the engine's tests don't load the service."""

from pathlib import Path

import pytest

from app.core.imports import suspend_garbage_collection

pytest.register_assert_rewrite("tests.support")

DATABASES = ["sqlite", "postgres"]
# A page takes Chromium about a CPU second, and the S3 server takes 15 seconds to start.
_SLOW_FIXTURES = {"browser", "bucket"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collect the tests without garbage collection, and exclude the imported modules from later scans."""
    with suspend_garbage_collection():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the `slow` marker to each of the tests `items` that uses one of `_SLOW_FIXTURES`."""
    for test_item in items:
        if _SLOW_FIXTURES.intersection(test_item.fixturenames):
            test_item.add_marker("slow")


@pytest.fixture(scope="session")
def public_data():
    """Return the path of ../shared/data, the public data sets. Skip the test if ../shared is absent."""
    shared_directory = Path(__file__).parents[2] / "shared"
    if not shared_directory.exists():
        pytest.skip("the public data sets need ../shared, which does not exist")
    return shared_directory / "data"


@pytest.fixture(scope="session")
def _postgres():
    """Yield one Postgres server per test process."""
    from tests.support.postgres import Postgres

    server = Postgres()
    yield server
    server.remove()


@pytest.fixture
def postgres(_postgres):
    """Yield this process's Postgres server. A test may stop it; it is restarted afterwards."""
    yield _postgres
    _postgres.ensure_running()


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """Yield an empty bucket on an S3 server that only this module uses."""
    from tests.support.bucket import Bucket

    bucket = Bucket(tmp_path_factory.mktemp("bucket"))
    yield bucket
    bucket.stop()


@pytest.fixture(params=DATABASES)
def database_url(request, tmp_path):
    """Return the URL of an empty database, parametrized over SQLite and Postgres."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").create_database()
    return f"sqlite:///{tmp_path / 'fitwell.db'}"


@pytest.fixture
def resources(database_url, tmp_path):
    """Yield a migrated database and an empty store, without a server."""
    from app.core.resources import open_resources
    from app.core.settings import Settings
    from app.maintenance.migrations import migrate_database

    resources = open_resources(Settings(data_dir=tmp_path / "data", database_url=database_url))
    migrate_database(resources.database)
    yield resources
    resources.database.close()


@pytest.fixture
def start_server(tmp_path):
    """Yield a function that starts a dedicated server with settings such as `database_url=…, workers=0`."""
    from tests.support.server import Server

    servers = []

    def start_new_server(**settings):
        """Start a `Server` with `settings` in a new directory, and return it."""
        servers.append(Server(tmp_path / f"server-{len(servers)}", **settings))
        return servers[-1].start()

    yield start_new_server
    for server in servers:
        server.close()


def _run_shared_server(directory, **settings):
    """Yield a started server in `directory`, and close it afterwards."""
    from tests.support.server import Server

    server = Server(directory, **settings)
    try:
        yield server.start()
    finally:
        server.close()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Yield the shared SQLite server, with one worker. Use unique names, create no key and don't stop it."""
    yield from _run_shared_server(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="session")
def _postgres_server(tmp_path_factory, _postgres):
    """Yield the shared Postgres-backed server."""
    yield from _run_shared_server(tmp_path_factory.mktemp("server"), database_url=_postgres.create_database())


@pytest.fixture(scope="session", params=DATABASES)
def per_database_server(request):
    """Return the shared server, parametrized over SQLite and Postgres."""
    return request.getfixturevalue("server" if request.param == "sqlite" else "_postgres_server")


@pytest.fixture(scope="session")
def client(server):
    """Return the shared SQLite server's /api/v1 client."""
    return server.client


@pytest.fixture(scope="session")
def per_database_client(per_database_server):
    """Return the shared server's /api/v1 client, parametrized over SQLite and Postgres."""
    return per_database_server.client
