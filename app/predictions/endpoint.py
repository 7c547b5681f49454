"""Raw ASGI handler for POST /models/{ref}/predict. FastAPI's overhead would exceed the prediction time."""

import io
import re
from functools import lru_cache
from urllib.parse import parse_qsl

from pydantic import ValidationError
from starlette.datastructures import State
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from app.core.problem_details import create_validation_error
from app.core.settings import MEGABYTE
from app.models.cache import ModelCache
from app.predictions.dispatch import CAN_YIELD_KEY, INLINE_BYTES, dispatch_request
from app.predictions.schemas import ARROW_MEDIA_TYPE, PredictOptions
from app.predictions.service import BodyFormat, RawPredictRequest, run_prediction

# CSV has more values per byte than JSON, and its text cells are slower to parse than JSON numbers.
# Arrow is never decoded in the API process, where corrupt data could crash the server.
_MAX_INLINE_BYTES = {"json": INLINE_BYTES, "csv": INLINE_BYTES // 4, "arrow": -1}
_BODY_FORMATS: dict[str, BodyFormat] = {"text/csv": "csv", ARROW_MEDIA_TYPE: "arrow"}
_QUALITY_PATTERN = re.compile(r";\s*q=([01](?:\.[0-9]*)?)")
_JSON_HEADER = (b"content-type", b"application/json")


async def handle_predict_request(state: State, ref: str, scope: Scope, receive: Receive, send: Send) -> None:
    """Read an ASGI request, predict with the model `ref` and send the JSON or Arrow response.

    `state` is the application state, with the model cache, process pool and traffic recorder.
    """
    options = _parse_options(scope["query_string"])
    body = await _read_body(receive)
    cache: ModelCache = state.model_cache
    model = cache.get_cached_model(ref) or await cache.fetch_model(ref)
    request_headers = dict(scope["headers"])
    body_format, is_arrow_accepted = _negotiate_formats(
        request_headers.get(b"content-type"), request_headers.get(b"accept")
    )
    request = RawPredictRequest(body, body_format, options, is_arrow_accepted)
    if not (is_small := len(body) <= _MAX_INLINE_BYTES[body_format]):
        request.max_decoded_bytes = state.resources.settings.max_request_mb * MEGABYTE
    response = await dispatch_request(
        state.prediction_pool,
        state.traffic_recorder,
        run_prediction,
        model,
        request,
        is_small,
        scope[CAN_YIELD_KEY],
    )
    headers = response.headers or [_JSON_HEADER]
    headers.append((b"content-length", b"%d" % len(response.body)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": response.body})


@lru_cache(maxsize=64)
def _parse_options(query: bytes) -> PredictOptions:
    """Parse the query string `query` into options, or raise 422."""
    try:
        return PredictOptions.model_validate(dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True)))
    except ValidationError as error:
        raise create_validation_error(error.errors()) from None


async def _read_body(receive: Receive) -> bytes:
    """Read the complete request body, or raise `ClientDisconnect`."""
    # Joining a list of chunks would need twice the memory, and `getvalue` makes no copy.
    buffer = io.BytesIO()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        buffer.write(message.get("body", b""))
        if not message.get("more_body"):
            return buffer.getvalue()


@lru_cache(maxsize=64)
def _negotiate_formats(content_type: bytes | None, accept: bytes | None) -> tuple[BodyFormat, bool]:
    """Return the body format that `content_type` names, and whether `accept` prefers Arrow to JSON.

    An unknown `content_type` is parsed as JSON, because `curl -d` sends a form type.
    """
    media_type = (content_type or b"").decode("latin-1").partition(";")[0].strip().lower()
    quality_by_type = {}
    for media_range in (accept or b"").decode("latin-1").lower().split(","):
        match = _QUALITY_PATTERN.search(media_range)
        quality_by_type[media_range.partition(";")[0].strip()] = float(match[1]) if match else 1.0
    arrow_quality = quality_by_type.get(ARROW_MEDIA_TYPE, 0)
    is_arrow_accepted = arrow_quality > 0 and arrow_quality >= quality_by_type.get("application/json", 0)
    return _BODY_FORMATS.get(media_type, "json"), is_arrow_accepted
