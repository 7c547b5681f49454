"""Tests of the disk cache for downloaded shards."""

import resource
from collections import Counter
from functools import partial

import numpy as np
import pytest

from app.datasets.shard_cache import open_shard_cache
from engine.data.table import Table

SHARD_BYTES = 80_000


@pytest.fixture
def download_counter(tmp_path):
    """Return a function that reads four shards three times through a cache and counts their downloads."""

    def count_shard_downloads():
        """Read every shard three times and return the download count per shard."""
        download_counts = Counter()

        def download_shard(key):
            """Count a download and return a shard filled with `key`."""
            download_counts[key] += 1
            return Table.from_arrays({"x": np.full(SHARD_BYTES // 8, key)})

        with open_shard_cache(tmp_path) as cache:
            for key in [0, 1, 2, 3] * 3:
                assert set(cache.get_shard(key, partial(download_shard, key))["x"].values) == {key}
            assert not list(tmp_path.iterdir())
        return list(download_counts.values())

    return count_shard_downloads


def test_shard_cache_over_repeated_passes_downloads_each_shard_once(download_counter):
    assert download_counter() == [1, 1, 1, 1]


def test_shard_cache_after_partial_write_downloads_shard_again(download_counter):
    file_size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(2.5 * SHARD_BYTES), file_size_limits[1]))
    try:
        counts = download_counter()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits)
    assert counts == [1, 1, 3, 3]
