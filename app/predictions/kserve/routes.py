"""The /v2 routes. `ref` is any model reference, and `version` is a number or an alias."""

import zlib
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from app.core.errors import ServiceError
from app.core.settings import MEGABYTE
from app.models import examples
from app.models.cache import CacheDep
from app.models.references import Ref
from app.predictions.dispatch import CAN_YIELD_KEY, INLINE_BYTES, dispatch_request
from app.predictions.kserve import service
from app.predictions.kserve.schemas import (
    InferenceResponse,
    ModelMetadata,
    ModelReadiness,
    ServerLiveness,
    ServerMetadata,
    ServerReadiness,
    build_request_schema,
)
from app.predictions.kserve.tensors import HEADER_LENGTH, build_malformed_error

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

Version = Annotated[str, Path(description="A version's number, or an alias.", examples=["1"])]
JsonLength = Annotated[
    int | None,
    Header(alias=HEADER_LENGTH, ge=0, description="The JSON's length in bytes, if binary tensors follow it."),
]
_BINARY_MEDIA_TYPE = "application/octet-stream"
_INFER_ROUTE_OPTIONS: dict[str, Any] = {
    "response_model": InferenceResponse,
    "responses": {200: {"content": {_BINARY_MEDIA_TYPE: {}}}},
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": build_request_schema(), "example": examples.INFERENCE}
            },
        }
    },
}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


@router.get("")
async def get_server_metadata(request: Request) -> ServerMetadata:
    """Return the server's name, version and protocol extensions."""
    return ServerMetadata(version=request.app.version)


@router.get("/health/live")
async def is_server_live() -> ServerLiveness:
    """Report that the server is running."""
    return ServerLiveness()


@router.get("/health/ready")
async def is_server_ready() -> ServerReadiness:
    """Report that the server accepts requests."""
    return ServerReadiness()


@router.get("/models/{ref}")
async def get_model_metadata(ref: Ref, cache: CacheDep) -> ModelMetadata:
    """Return the model's input and output tensor names, datatypes and shapes."""
    return service.build_model_metadata(await cache.fetch_model(ref))


@router.get("/models/{ref}/versions/{version}")
async def get_version_metadata(ref: Ref, version: Version, cache: CacheDep) -> ModelMetadata:
    """Return the tensor metadata of one version of a model."""
    return await get_model_metadata(f"{ref}@{version}", cache)


@router.get("/models/{ref}/ready")
async def is_model_ready(ref: Ref, cache: CacheDep) -> ModelReadiness:
    """Report that the model is ready, loading it if it is not in memory."""
    model = await cache.fetch_model(ref)
    return ModelReadiness(name=model.name or model.id)


@router.get("/models/{ref}/versions/{version}/ready")
async def is_version_ready(ref: Ref, version: Version, cache: CacheDep) -> ModelReadiness:
    """Report that one version of a model is ready, loading it if it is not in memory."""
    return await is_model_ready(f"{ref}@{version}", cache)


@router.post("/models/{ref}/infer", name="infer", **_INFER_ROUTE_OPTIONS)
async def predict_tensors(
    ref: Ref, request: Request, cache: CacheDep, json_length: JsonLength = None
) -> Response:
    """Predict from one input tensor per column. Binary tensors and gzip or deflate bodies are supported."""
    body = await request.body()
    model = await cache.fetch_model(ref)
    if request.headers.get("content-encoding", "identity") != "identity":
        limit_mb = request.app.state.resources.settings.max_request_mb
        body = await run_in_threadpool(_decompress_body, body, limit_mb)
    raw_request, is_small = service.RawInferenceRequest(body, json_length), len(body) <= INLINE_BYTES
    state = request.app.state
    response = await dispatch_request(
        state.prediction_pool,
        state.traffic_recorder,
        service.run_inference,
        model,
        raw_request,
        is_small,
        request.scope[CAN_YIELD_KEY],
    )
    if response.json_length is None:
        return Response(response.body, media_type="application/json")
    return Response(
        response.body, headers={HEADER_LENGTH: str(response.json_length)}, media_type=_BINARY_MEDIA_TYPE
    )


@router.post("/models/{ref}/versions/{version}/infer", **_INFER_ROUTE_OPTIONS)
async def infer_with_version(
    ref: Ref, version: Version, request: Request, cache: CacheDep, json_length: JsonLength = None
) -> Response:
    """Predict with one version of a model."""
    return await predict_tensors(f"{ref}@{version}", request, cache, json_length)


def _decompress_body(body: bytes, limit_mb: int) -> bytes:
    """Decompress a gzip or zlib `body`. Raise 413 if it exceeds `limit_mb`, or 400 if it is malformed."""
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        decompressed_body = stream.decompress(body, limit_mb * MEGABYTE + 1)
    except zlib.error:
        raise build_malformed_error(
            "The body has a Content-Encoding, but is neither gzip nor deflate."
        ) from None
    if len(decompressed_body) > limit_mb * MEGABYTE:
        raise ServiceError(
            413, "body_too_large", f"The decompressed body is over {limit_mb} MB. Send fewer rows."
        )
    if not stream.eof or stream.unused_data:
        raise build_malformed_error("The compressed body is truncated or has trailing bytes.")
    return decompressed_body
