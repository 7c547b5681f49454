"""Tests of the flushing of an upload's scratch files during the parse."""

import asyncio
import errno

import pytest

from app.core.storage import Store
from app.datasets.upload import _sync_files_periodically


async def sync_scratch_files(directory, *paths):
    """Flush `paths` for a local store in `directory`, during a block that yields to the event loop once."""
    async with _sync_files_periodically(Store(str(directory), directory), *paths):
        await asyncio.sleep(0)


def test_periodic_sync_skips_absent_file_and_raises_other_io_error(tmp_path):
    (cyclic_link := tmp_path / "link").symlink_to("link")
    with pytest.raises(OSError, match="symbolic links") as error_info:
        asyncio.run(sync_scratch_files(tmp_path, tmp_path / "absent", cyclic_link))
    assert error_info.value.errno == errno.ELOOP
