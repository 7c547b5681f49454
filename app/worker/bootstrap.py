"""The entry point of the job process. It chooses the kernel cache directory before any kernel is imported."""

import logging
from multiprocessing.connection import Connection

from app.core.imports import suspend_garbage_collection
from app.core.logging import configure_logging

log = logging.getLogger(__name__)


def serve_connection(connection: Connection) -> None:
    """Run the job process: import the engine, then compute the jobs received on `connection`.

    If the import fails, send the reason instead of `READY`.
    """
    settings, store = connection.recv()
    configure_logging(settings)
    try:
        with suspend_garbage_collection():
            from engine.core.kernel_cache import set_fallback_directory

            set_fallback_directory(settings.data_dir.resolve() / "kernels")
            from app.worker.child import run_jobs
    except Exception as error:
        log.exception("The job process could not load the engine")
        connection.send(f"loading the engine raised {type(error).__name__}")
        return
    run_jobs(connection, settings, store)
