"""Sharded data. Solvers use only sums over shards, so they run in memory, streamed or on a cluster."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import call
from typing import Any, Protocol

from engine.core.errors import EngineError
from engine.core.parallel import map_in_threads
from engine.data.table import Schema, Table

ROWS_PER_SHARD = 32_768
# The fraction of a job's memory limit available for data. The remainder is for the solver's arrays.
MAX_DATA_MEMORY_FRACTION = 0.5
# Peak memory while a shard is loaded and processed, as a multiple of its size.
_WORKING_COPIES = 3

# Runs zero-argument functions on other machines, and yields their results in order.
ClusterExecutor = Callable[[Sequence[Callable[[], Any]]], Iterator[Any]]


class Shards[Shard](Protocol):
    """A sequence of shards in row order: in memory, in Parquet row groups, or on a cluster.

    A function passed to `map_shards` or `derive_shards` may run in another thread or process, and more than
    once. It must be pure and picklable, and capture nothing that grows with the row count. A shard may be
    empty.
    """

    @property
    def memory_limit_bytes(self) -> float:
        """The memory limit, in bytes, of the job that reads these shards."""

    def map_shards[Result](self, function: Callable[[Shard], Result]) -> Iterator[Result]:
        """Run one pass over the data, yielding `function(shard)` in shard order."""

    def derive_shards[Result](
        self, function: Callable[..., Result], *shard_arguments: Sequence[Any]
    ) -> Shards[Result]:
        """Return new shards, of which shard i is `function(shard, shard_arguments[0][i], ...)`."""

    def copy_with_added_bytes(self, added_bytes: float) -> Shards[Shard]:
        """Return a copy of these shards whose estimated size is larger by `added_bytes`.

        `added_bytes` is what the next `derive_shards` will allocate. If the total exceeds the memory budget,
        the derived shards are recomputed on each pass instead of cached.
        """

    def materialize_shards(self) -> Shards[Shard]:
        """Return the same shards, loaded into this process's memory."""


@dataclass(frozen=True)
class MemoryShards[Shard]:
    """`Shards` stored in this process's memory. `derive_shards` is eager."""

    shards: Sequence[Shard]
    size_bytes: float = 0  # including the shards that these were derived from
    memory_limit_bytes: float = math.inf

    def map_shards[Result](self, function: Callable[[Shard], Result]) -> Iterator[Result]:
        """Yield `function(shard)` in shard order, computed in the thread pool."""
        return map_in_threads(function, self.shards)

    def derive_shards[Result](
        self, function: Callable[..., Result], *shard_arguments: Sequence[Any]
    ) -> Shards[Result]:
        """Apply `function` to each shard and its `shard_arguments` immediately, and store the results."""
        arguments = list(zip(self.shards, *shard_arguments, strict=False))
        results = list(map_in_threads(lambda args: function(*args), arguments))
        return MemoryShards(results, self.size_bytes, self.memory_limit_bytes)

    def copy_with_added_bytes(self, added_bytes: float) -> Shards[Shard]:
        """Return a copy with `added_bytes` added to `size_bytes`, or `StreamedShards` if over the budget.

        The budget is `MAX_DATA_MEMORY_FRACTION` of `memory_limit_bytes`.
        """
        if self.size_bytes + added_bytes <= MAX_DATA_MEMORY_FRACTION * self.memory_limit_bytes:
            return replace(self, size_bytes=self.size_bytes + added_bytes)
        return StreamedShards(
            [partial(get_shard, shard) for shard in self.shards], added_bytes, self.memory_limit_bytes
        )

    def materialize_shards(self) -> Shards[Shard]:
        """Return these shards, which are already in memory."""
        return self


@dataclass(frozen=True)
class StreamedShards[Shard]:
    """`Shards` that are loaded on each pass and released after use. `derive_shards` is lazy."""

    loaders: Sequence[Callable[[], Shard]]
    size_bytes: float = 0  # the total size if materialized
    memory_limit_bytes: float = math.inf
    cluster: ClusterExecutor | None = None

    def map_shards[Result](self, function: Callable[[Shard], Result]) -> Iterator[Result]:
        """Load and process the shards on the cluster, or locally with concurrency bounded by memory."""
        calls = [partial(_load_and_apply, function, loader) for loader in self.loaders]
        if self.cluster:
            return self.cluster(calls)
        bytes_per_shard = _WORKING_COPIES * max(self.size_bytes, 1) / len(calls)
        return map_in_threads(
            call, calls, max_concurrency=MAX_DATA_MEMORY_FRACTION * self.memory_limit_bytes / bytes_per_shard
        )

    def derive_shards[Result](
        self, function: Callable[..., Result], *shard_arguments: Sequence[Any]
    ) -> Shards[Result]:
        """Return shards whose loaders also apply `function` with `shard_arguments`, on every pass."""
        loaders = [
            partial(_load_and_apply, function, *args)
            for args in zip(self.loaders, *shard_arguments, strict=True)
        ]
        return StreamedShards(loaders, self.size_bytes, self.memory_limit_bytes, self.cluster)

    def copy_with_added_bytes(self, added_bytes: float) -> Shards[Shard]:
        """Return a copy with `added_bytes` more `size_bytes`, which limits `map_shards`' concurrency."""
        return replace(self, size_bytes=self.size_bytes + added_bytes)

    def materialize_shards(self) -> Shards[Shard]:
        """Load every shard in the thread pool, and return the results as `MemoryShards`."""
        return MemoryShards(
            list(map_in_threads(call, self.loaders)), self.size_bytes, self.memory_limit_bytes
        )


@dataclass(frozen=True)
class DataSource:
    """The input of training: a dataset's schema and its shards."""

    schema: Schema
    shards: Shards[Table]
    # Set only for a streamed source: returns the same shards with only the named columns.
    select_columns: Callable[[Sequence[str]], Shards[Table]] | None = None

    @classmethod
    def from_table(
        cls, table: Table, schema: Schema | None = None, rows_per_shard: int = ROWS_PER_SHARD
    ) -> DataSource:
        """Split the in-memory `table` into shards of `rows_per_shard` rows, without copying.

        `schema` defaults to `table.get_schema()`.
        """
        shards = [
            table.take_rows(row_slice) for row_slice in list_shard_slices(table.row_count, rows_per_shard)
        ]
        return cls(schema or table.get_schema(), MemoryShards(shards))


def list_shard_slices(row_count: int, rows_per_shard: int) -> list[slice]:
    """Divide `row_count` rows into one or more shards of `rows_per_shard`, and halve the last two if large.

    Threads then finish a pass at about the same time, whereas three equal shards keep one of two threads idle
    for half of it. The result is independent of the thread count and the storage, so that rounding is too.
    """
    bounds = [*range(0, max(row_count, 1), rows_per_shard), row_count]
    last_ranges = pairwise(bounds[-3:] if len(bounds) > 2 else [])
    midpoints = [(start + stop) // 2 for start, stop in last_ranges if stop - start > ROWS_PER_SHARD // 2]
    return [slice(*row_range) for row_range in pairwise(sorted(bounds + midpoints))]


def sum_shards[Shard, Result](shards: Shards[Shard], function: Callable[[Shard], Result]) -> Result:
    """Sum `function(shard)` over `shards`, in shard order so that rounding is reproducible."""
    results: Iterator[Any] = shards.map_shards(function)
    result_sum: Result = sum(results, next(results))
    return result_sum


def require_memory(shards: Shards[Any], required_bytes: float, operation: str, hint: str) -> None:
    """Raise `memory_limit` if `required_bytes` exceeds `shards.memory_limit_bytes`.

    `operation` names the step that can't stream, and `hint` completes the message's "use fewer rows or ...".
    """
    if required_bytes > shards.memory_limit_bytes:
        required_mb, limit_mb = math.ceil(required_bytes / 2**20), shards.memory_limit_bytes / 2**20
        raise EngineError(
            "memory_limit",
            f"{operation} can't stream: it needs about {required_mb:,} MB of memory, and the job's limit is "
            f"{limit_mb:,.0f} MB. Increase FITWELL_JOB_MEMORY_MB, or use fewer rows or {hint}.",
        )


def get_shard[Shard](shard: Shard) -> Shard:
    """Return `shard` unchanged. Unlike a lambda, this function can be pickled."""
    return shard


def _load_and_apply[Result](function: Callable[..., Result], loader: Callable[[], Any], *args: Any) -> Result:
    """Load a shard with `loader`, and return `function(shard, *args)`."""
    return function(loader(), *args)
