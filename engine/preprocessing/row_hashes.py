"""64-bit hashes of rows. They depend only on the values, so they are equal in every shard and process."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numba import types
from numpy.typing import NDArray

from engine.core.arrays import Floats
from engine.core.jit import cached_njit
from engine.data.levels import format_level
from engine.data.table import Column, Table

Hashes = NDArray[np.uint64]


def hash_rows(table: Table, names: Sequence[str]) -> Hashes:
    """Return the hash of each row's values in the columns `names`. Missing values are equal."""
    hashes = np.zeros(table.row_count, np.uint64)
    for name in names:
        _update_row_hashes(hashes, np.ascontiguousarray(_to_comparable_floats(table[name])))
    return hashes


def _to_comparable_floats(column: Column) -> Floats:
    """Return `column` as floats that are equal across shards for equal values.

    A level becomes a 48-bit digest of its name, because level codes differ between shards.
    """
    if not column.is_coded:
        return column.values
    digests = (
        int.from_bytes(blake2b(format_level(level).encode(), digest_size=6).digest())
        for level in column.levels
    )
    row_digests: Floats = np.array([*digests, np.nan])[column.values]
    return row_digests


@cached_njit((types.uint64[::1], types.Array(types.float64, 1, "C", readonly=True)))
def _update_row_hashes(hashes: Hashes, values: Floats) -> None:
    """Update each of `hashes` in place with its row's entry of `values`, using SplitMix64's mixing step."""
    for row_index in range(len(values)):
        # NaN has many bit patterns, and zero has two.
        value = values[row_index] + 0.0 if values[row_index] == values[row_index] else np.nan
        state = (hashes[row_index] ^ np.float64(value).view(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        hashes[row_index] = state ^ (state >> np.uint64(31))
