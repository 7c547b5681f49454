"""Array type aliases, and deduplication and counting for large arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
# Selects rows. A slice returns a view; indices or a mask return a copy.
RowSelector = slice | Integers | Mask
ALL_ROWS = slice(None)

# NumPy counts and searches in int64. Working in chunks keeps that temporary memory constant.
_CHUNK_LENGTH = 1 << 20


def iter_chunks(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield consecutive views of `values`, each of at most `_CHUNK_LENGTH` elements."""
    return (
        values[start_index : start_index + _CHUNK_LENGTH]
        for start_index in range(0, len(values), _CHUNK_LENGTH)
    )


def deduplicate_keys[Key: np.integer](keys: NDArray[Key]) -> NDArray[Key]:
    """Return the distinct `keys`, ascending. Sorting is several times faster than hashing in `np.unique`."""
    keys, is_new = np.sort(keys), np.ones(len(keys), np.bool_)
    is_new[1:] = keys[1:] != keys[:-1]
    return np.compress(is_new, keys)


def count_codes(codes: NDArray[Any], code_count: int | None = None) -> Integers:
    """Count the occurrences of each code, like `np.bincount`, but in chunks to bound memory.

    `code_count` is the length of the result (default: the maximum code plus 1).
    """
    code_count = code_count or int(codes.max()) + 1
    return sum(
        (np.bincount(chunk, minlength=code_count) for chunk in iter_chunks(codes)),
        np.zeros(code_count, np.intp),
    )
