"""Configuration of the process pool that parses uploads, computes profiles and reads pages of rows."""

import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.core.errors import ServiceError
from app.core.process_pool import ALLOCATOR_VARIABLES, PoolConfig, ProcessPool

_MAX_SHORT_TASK_FILE_BYTES = 16 << 20


def _configure_polars_allocator() -> None:
    """Make polars' allocator, jemalloc, reuse freed pages. Call it before polars is imported.

    By default it has four arenas per core, each of which releases its free pages within half a second, so
    long and consecutive uploads spend a tenth of their CPU time in page faults. `default_environment` can't
    set this, because the API's own import of polars has already defined the variable.
    """
    arena_count = max((os.process_cpu_count() or 1) // 2, 1)
    os.environ["_RJEM_MALLOC_CONF"] = f"dirty_decay_ms:5000,narenas:{arena_count}"


def _warm_up_parser() -> None:
    """Parse a small table to compile the regular expressions and start threads before the first upload."""
    _configure_polars_allocator()
    # Deferred imports: CLI commands that parse no table also import this module.
    from app.datasets.example_data import generate_rentals_csv
    from app.ingest.options import ReadOptions
    from app.ingest.reader import read_file

    with suppress(OSError), tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "sample"
        path.write_text(generate_rentals_csv())
        read_file(path, ReadOptions(), path.with_name("table"), 1 << 30)


def select_task_runner(pool: ProcessPool, path: Path) -> Callable[..., Awaitable[Any]]:
    """Return the async method of `pool` that should run the task of parsing the file at `path`.

    That is `run_short_task_async` for up to `_MAX_SHORT_TASK_FILE_BYTES`, and `run_task_async` otherwise.
    """
    is_small = path.stat().st_size <= _MAX_SHORT_TASK_FILE_BYTES
    return pool.run_short_task_async if is_small else pool.run_task_async


_CRASH_DETAIL = "The parser process crashed. The file is corrupt, or needs more memory than is available."
PARSER_POOL = PoolConfig(
    _warm_up_parser,
    2,
    "Reading the table",
    ServiceError(422, "damaged_file", _CRASH_DETAIL),
    ALLOCATOR_VARIABLES,
)
