"""Message schemas of the Open Inference Protocol. Unsupported fields are ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_TENSORS = 100_000

Datatype = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "FP32", "FP64", "BYTES"
]  # fmt: skip
Size = Annotated[int, Field(ge=0, lt=2**53, strict=True)]


class _Message(BaseModel):
    """Base class of the protocol's messages."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class TensorParameters(_Message):
    """Parameters of an input or output tensor."""

    binary_data_size: Size | None = None
    """The size in bytes of the tensor's binary data, which follows the JSON and replaces `data`."""


class InputTensor(_Message):
    """One column of values, named after a model input."""

    name: str
    datatype: Datatype
    shape: list[Size] = Field(min_length=1, max_length=2, fail_fast=True)
    """`[N]` or `[N, 1]`."""
    data: list[Any] | None = None
    """Flat or nested. NaN, null and empty text are missing values."""
    parameters: TensorParameters | None = None


class OutputParameters(_Message):
    """Encoding options for one requested output."""

    binary_data: bool | None = None
    classification: int = Field(0, ge=0, le=0)
    """Not supported: request the output `probabilities` instead."""


class RequestedOutput(_Message):
    """An output to include in the response."""

    name: str
    parameters: OutputParameters | None = None


class InferenceParameters(_Message):
    """The default output encoding, and the scoring options of `/models/{ref}/predict`."""

    binary_data_output: bool = False
    strict: bool = False
    on_error: Literal["fail", "null"] = "fail"
    interval: float | None = Field(None, gt=0, lt=1)
    threshold: float | None = Field(None, ge=0, le=1)


class InferenceRequest(_Message):
    """Input tensors, with optional parameters and requested outputs."""

    id: str | None = None
    parameters: InferenceParameters | None = None
    inputs: list[InputTensor] = Field(min_length=1, max_length=MAX_TENSORS, fail_fast=True)
    outputs: list[RequestedOutput] | None = Field(None, max_length=16, fail_fast=True)


class TensorMetadata(_Message):
    """A tensor's name, datatype and shape. In model metadata, -1 is the number of rows."""

    name: str
    datatype: Datatype
    shape: list[int]


class OutputTensor(TensorMetadata):
    """An output tensor. `data` is in row-major order, and is absent for a binary output."""

    data: list[float | str | None] | None = None
    parameters: TensorParameters | None = None


class InferenceResponse(_Message):
    """The output tensors and the model that produced them."""

    model_name: str
    model_version: str | None = None
    id: str | None = None
    parameters: dict[str, str | int]
    """`model_id`, and a count for each kind of warning, such as `imputed`."""
    outputs: list[OutputTensor]


class ModelMetadata(_Message):
    """A model's input and output tensors."""

    name: str
    versions: list[str]
    """The version that the reference currently resolves to."""
    platform: str = "fitwell"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelReadiness(_Message):
    """The result of a model readiness check."""

    name: str
    ready: bool = True


class ServerMetadata(_Message):
    """The server's name, version and supported protocol extensions."""

    name: str = "fitwell"
    version: str
    extensions: list[str] = ["binary_tensor_data"]


class ServerLiveness(_Message):
    """The result of a server liveness check."""

    live: bool = True


class ServerReadiness(_Message):
    """The result of a server readiness check."""

    ready: bool = True


def build_request_schema() -> dict[str, Any]:
    """Return the JSON schema of `InferenceRequest` with every `$ref` inlined.

    FastAPI doesn't parse this body, so it doesn't add the nested schemas to the OpenAPI components.
    """
    schema = InferenceRequest.model_json_schema()
    definitions = schema.pop("$defs")

    def inline_refs(node: Any) -> Any:
        """Copy the JSON schema `node`, replacing each `$ref` with its definition and dropping titles."""
        if isinstance(node, list):
            return [inline_refs(child) for child in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline_refs(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline_refs(child) for key, child in node.items() if key != "title"}

    return dict(inline_refs(schema))
