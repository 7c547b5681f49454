"""The resources shared within a process: settings, database, file store and process pools."""

from dataclasses import dataclass

from app.core.database import Database
from app.core.process_pool import ProcessPools
from app.core.settings import Settings
from app.core.storage import Store

SQLITE_FILE = "fitwell.db"
STORE_DIRECTORY = "store"


@dataclass(frozen=True)
class Resources:
    """The settings, database, file store and process pools of one process."""

    settings: Settings
    database: Database
    store: Store
    pools: ProcessPools


def open_resources(settings: Settings) -> Resources:
    """Create the data directories and build `Resources`, without connecting or migrating."""
    data_dir = settings.data_dir.resolve()
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    database_url = settings.database_url
    database = Database(
        database_url.get_secret_value() if database_url else f"sqlite:///{data_dir / SQLITE_FILE}"
    )
    store = Store(settings.storage_url or str(data_dir / STORE_DIRECTORY), data_dir / "scratch")
    if store.directory is not None:
        store.directory.mkdir(parents=True, exist_ok=True)  # so that an invalid path fails at startup
    return Resources(settings, database, store, ProcessPools(settings))
