"""The scheduler that computes many requested sums over rows in one data pass.

A fit is a coroutine that yields requests and receives their sums, so the fits of all folds and of several λ
can share passes.
"""

from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import numpy as np

from engine.core.arrays import Floats
from engine.core.parallel import limit_blas_threads, map_in_threads
from engine.data.shards import Shards
from engine.solvers.newton.pass_requests import PassRequest
from engine.solvers.newton.prepared_shard import PreparedShard
from engine.solvers.sparse_operator import LANE_COUNT

_MIN_VALUES_FOR_THREADS = 500_000  # values read, over all requests of a pass
_MIN_ROWS_FOR_SPLIT = 4_000


# The response to a deferred request is None.
type FitCoroutine[Result] = Generator[Sequence[PassRequest], Sequence[Floats | None], Result]


def await_request(request: PassRequest) -> FitCoroutine[Floats]:
    """Yield `request` to the scheduler until it is computed, and return its sum over all shards."""
    while (request_sum := (yield [request])[0]) is None:
        pass
    return request_sum


def gather_coroutines[Result](coroutines: Sequence[FitCoroutine[Result]]) -> FitCoroutine[list[Result]]:
    """Run `coroutines` concurrently, merging their requests into shared passes. Return their results."""
    results: dict[int, Result] = {}
    responses: dict[int, Any] = dict.fromkeys(range(len(coroutines)))
    while True:
        pending_requests = {}
        for index, response in responses.items():
            try:
                pending_requests[index] = coroutines[index].send(response)
            except StopIteration as stop:
                results[index] = stop.value
        if not pending_requests:
            return [results[index] for index in range(len(coroutines))]
        all_responses = iter(
            (yield [request for requests in pending_requests.values() for request in requests])
        )
        responses = {
            index: [next(all_responses) for _ in requests] for index, requests in pending_requests.items()
        }


@limit_blas_threads()
def run_coroutine[Result](shards: Shards[PreparedShard], coroutine: FitCoroutine[Result]) -> Result:
    """Run `coroutine` to completion, with one pass over `shards` per yield, and return its result.

    Each yielded request receives its sum over `shards`, or None if it is deferred to a later pass.
    """
    responses: Any = None
    while True:
        try:
            requests = coroutine.send(responses)
        except StopIteration as stop:
            result: Result = stop.value
            return result
        indices = [index for index, request in enumerate(requests) if not request.is_deferrable] or list(
            range(len(requests))
        )
        responses = [None] * len(requests)
        for sums in filter(
            None, shards.map_shards(partial(_compute_shard_sums, [requests[index] for index in indices]))
        ):
            for index, shard_sum in zip(indices, sums, strict=True):
                responses[index] = shard_sum if responses[index] is None else responses[index] + shard_sum


def _compute_shard_sums(requests: Sequence[PassRequest], shard: PreparedShard) -> list[Floats]:
    """Return the contribution of `shard` to each of `requests`, or an empty list if `shard` has no rows.

    A large single shard is divided between two threads, by rows or else by requests.
    """
    if not shard.block.design.row_count:
        return []
    design, middle_index = shard.block.design, len(requests) // 2
    value_count = design.row_count * (len(design.dense) + len(design.coded))
    value_count += sum(len(terms.values) for terms in design.sparse)
    value_count *= len(requests) * shard.count_vectors(requests[0].theta)
    if not shard.is_only_shard or value_count <= _MIN_VALUES_FOR_THREADS:
        return _compute_sums_serially(shard, requests)
    if design.row_count > max(_MIN_ROWS_FOR_SPLIT, shard.matrix.column_count):
        first_sums, second_sums = map_in_threads(
            partial(_compute_sums_serially, requests=requests), shard.halves
        )
        return [first_sum + second_sum for first_sum, second_sum in zip(first_sums, second_sums, strict=True)]
    if middle_index and not (design.sparse and len(requests) <= LANE_COUNT):  # those cost the same as one
        sums_by_half = map_in_threads(
            partial(_compute_sums_serially, shard), [requests[:middle_index], requests[middle_index:]]
        )
        return [request_sum for half_sums in sums_by_half for request_sum in half_sums]
    return _compute_sums_serially(shard, requests)


def _compute_sums_serially(shard: PreparedShard, requests: Sequence[PassRequest]) -> list[Floats]:
    """Return the contribution of `shard` to each request on this thread, batching requests by type."""
    # A trial step may overflow. Its cost is then not finite, and the line search shortens it.
    with np.errstate(over="ignore", invalid="ignore"):
        sums_by_type = {
            request_type: iter(
                request_type.compute_sums(
                    shard, [request for request in requests if type(request) is request_type]
                )
            )
            for request_type in {type(request) for request in requests}
        }
    return [next(sums_by_type[type(request)]) for request in requests]
