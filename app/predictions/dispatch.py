"""Size limits for prediction requests, and their dispatch to the event loop or the process pool.

A small request runs inline on the event loop, because a thread handoff costs more than the prediction.
A large one runs in a pool process rather than a thread, because JSON parsing holds the GIL throughout.
"""

import asyncio
import gc
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from prometheus_client import Counter

from app.core.errors import ServiceError
from app.core.process_pool import ALLOCATOR_VARIABLES, PoolConfig, ProcessPool
from app.models.loaded_model import LoadedModel
from app.monitoring.observations import Observation
from app.monitoring.recorder import TrafficRecorder

MAX_ROWS = 1_000_000
MAX_INPUT_VALUES = 40_000_000
MAX_OUTPUT_VALUES = 5_000_000
# Limits for inline execution, which blocks the event loop: for milliseconds, or tens of them to explain a
# deep tree.
INLINE_BYTES = 512 * 1024
_MAX_INLINE_VALUES = 64_000
# The cost of one value of a slow explanation (see `LoadedModel`), relative to an input value.
_SLOW_CONTRIBUTION_COST = 8
# The key, in an ASGI scope, of whether the request may hold its concurrency slot while other requests run.
CAN_YIELD_KEY = "fitwell.can_yield"

_ROWS_COUNTER = Counter("fitwell_predictions", "Rows predicted over HTTP.", ["model"])
_WARNINGS_COUNTER = Counter(
    "fitwell_prediction_warnings", "Warnings given with predictions.", ["model", "code"]
)


@dataclass(slots=True)
class EncodedResponse:
    """A serialized response body, with the counts for the Prometheus metrics and for monitoring."""

    body: bytes
    row_count: int
    warning_totals: Mapping[str, int]
    observation: Observation
    json_length: int | None = None  # bytes of JSON, if binary tensors follow it
    headers: list[tuple[bytes, bytes]] | None = None  # None for a JSON body


def _import_prediction_service() -> None:
    """Preload the prediction modules in a new pool process."""
    import_module("app.predictions.service")


_CRASH_DETAIL = "The body crashed its parser twice, so it is probably corrupt. Write it again, or send JSON."
PREDICTION_POOL_CONFIG = PoolConfig(
    _import_prediction_service,
    2,
    "The request",
    ServiceError(422, "damaged_file", _CRASH_DETAIL),
    ALLOCATOR_VARIABLES,
)


class _InlineLimitError(Exception):
    """Raised when a small body has too many rows to process on the event loop."""


def check_request_size(model: LoadedModel, row_count: int, is_inline: bool, explain: bool = False) -> None:
    """Raise an error if a request of `row_count` rows exceeds the size limit for `model`.

    With `is_inline` (on the event loop), raise `_InlineLimitError`; otherwise raise a 413. With `explain`,
    the explanation values count towards the limit. Call it before any per-row work.
    """
    contribution_count = model.explanation_values_per_row if explain else 0
    if is_inline:
        if explain and model.has_slow_explanations:
            contribution_count *= _SLOW_CONTRIBUTION_COST
        if row_count > 1 and row_count * (model.values_per_row + contribution_count) > _MAX_INLINE_VALUES:
            raise _InlineLimitError
        return
    class_count = len(model.predictor.target_encoding.classes)
    max_row_count = min(
        MAX_ROWS,
        MAX_INPUT_VALUES // model.values_per_row,
        MAX_OUTPUT_VALUES // (1 + class_count + contribution_count),
    )
    if row_count > max_row_count:
        detail = (
            f"The request has {row_count:,} rows, and the limit is {max_row_count:,}. "
            "Split it, or use a batch job."
        )
        raise ServiceError(413, "too_many_rows", detail)


async def dispatch_request[Request](
    process_pool: ProcessPool,
    recorder: TrafficRecorder,
    handler: Callable[[LoadedModel, Request, bool], EncodedResponse],
    model: LoadedModel,
    request: Request,
    is_small: bool,
    can_yield: bool,
) -> EncodedResponse:
    """Return `handler(model, request, is_inline)`, and count its rows in `recorder` and in Prometheus.

    Try it inline if `is_small`. Otherwise, or if it raises `_InlineLimitError`, run it in `process_pool`.
    `handler` must pass `is_inline` to `check_request_size`. If `can_yield`, other requests run before and
    after an inline `handler`.
    """
    response = None
    if is_small:
        # Yielding before and after makes the handlers of concurrent requests run consecutively, with their
        # code in the CPU cache. That saves a sixth of a one-row request's CPU time.
        if can_yield:
            await asyncio.sleep(0)
        with suppress(_InlineLimitError):
            response = handler(model, request, True)
        if can_yield:
            await asyncio.sleep(0)
    if response is None:
        response = await process_pool.run_task_async(_run_without_gc, handler, model, request)
    recorder.record_observation(model, response.observation)
    _get_rows_counter(model.name).inc(response.row_count)
    for code, warning_count in response.warning_totals.items():
        _WARNINGS_COUNTER.labels(model.name or "", code).inc(warning_count)
    return response


def _run_without_gc[Request](
    handler: Callable[[LoadedModel, Request, bool], EncodedResponse], model: LoadedModel, request: Request
) -> EncodedResponse:
    """Return `handler(model, request, False)`, run with the garbage collector disabled.

    The collector would repeatedly scan the many lists of a large request.
    """
    gc.disable()
    try:
        return handler(model, request, False)
    finally:
        gc.enable()


@cache
def _get_rows_counter(model_name: str | None) -> Counter:
    """Return the Prometheus counter of predicted rows for `model_name`, cached to avoid the label lookup."""
    return _ROWS_COUNTER.labels(model_name or "")
