"""Inference and model metadata for the Open Inference Protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from app.core.errors import ServiceError
from app.models.loaded_model import LoadedModel
from app.monitoring.observations import MAX_SMALL_REQUEST_ROWS, observe_request
from app.predictions.array_inputs import read_array_columns
from app.predictions.dispatch import EncodedResponse, check_request_size
from app.predictions.input_reader import get_input_reader
from app.predictions.kserve import tensors
from app.predictions.kserve.schemas import (
    Datatype,
    InferenceParameters,
    InferenceRequest,
    ModelMetadata,
    TensorMetadata,
)
from app.predictions.row_issues import count_by_code, format_issues_by_row
from app.predictions.schemas import ScoringOptions
from app.predictions.scoring import ScoringResult, get_label_type, score_rows

_INPUT_TYPES: dict[str, Datatype] = {
    "number": "FP64",
    "boolean": "BOOL",
    "category": "BYTES",
    "datetime": "BYTES",
}
_LABEL_TYPES: dict[type, Datatype] = {str: "BYTES", int: "INT64", float: "FP64"}
_DEFAULT_PARAMETERS = InferenceParameters()


@dataclass(slots=True)
class RawInferenceRequest:
    """An unparsed request body. `json_length` is the JSON's size in bytes, or None if all of it is JSON."""

    body: bytes
    json_length: int | None


def build_model_metadata(model: LoadedModel) -> ModelMetadata:
    """Describe `model`'s input and output tensors."""
    inputs = [
        TensorMetadata(name=column.name, datatype=_INPUT_TYPES[column.type], shape=[-1])
        for column in model.predictor.inputs
    ]
    outputs = [
        TensorMetadata(name=name, datatype=datatype, shape=[-1, *row_shape])
        for name, (datatype, row_shape) in _describe_outputs(model).items()
    ]
    versions = [str(model.version)] if model.version else []
    return ModelMetadata(name=model.name or model.id, versions=versions, inputs=inputs, outputs=outputs)


def run_inference(model: LoadedModel, raw_request: RawInferenceRequest, is_inline: bool) -> EncodedResponse:
    """Score the input tensors of `raw_request` with `model`, and return the encoded output tensors.

    `is_inline` is True on the event loop, where a lower size limit applies.
    """
    request, buffers = tensors.parse_request(raw_request.body, raw_request.json_length)
    parameters = request.parameters or _DEFAULT_PARAMETERS
    options = ScoringOptions.model_validate(parameters, from_attributes=True)
    available_outputs = _describe_outputs(model)
    is_binary_by_output = _select_outputs(request, parameters, list(available_outputs))
    row_count = tensors.count_rows(request.inputs)
    check_request_size(model, row_count, is_inline)

    reader = get_input_reader(model, options.interval)
    tensors_by_name = {
        tensor.name: (tensor, buffer) for tensor, buffer in zip(request.inputs, buffers, strict=True)
    }
    columns = {}
    for name, request_name in reader.match_names(tensors_by_name).items():
        tensor, buffer = tensors_by_name[request_name]
        cells = tensors.decode_tensor(tensor, buffer)
        columns[name] = (
            tensors.widen_to_shortest_decimals(cells, tensor.datatype)
            if name in model.categorical_names
            else cells
        )
    input_rows, input_issues = (
        read_array_columns(reader, columns, row_count)
        if row_count > MAX_SMALL_REQUEST_ROWS
        else reader.read_columns(columns, row_count)
    )
    scoring_result = score_rows(model.predictor, input_rows, input_issues, options)

    outputs, binary_outputs = [], []
    for name, is_binary in is_binary_by_output.items():
        datatype, output_values = _build_output_tensor(
            name, available_outputs[name][0], model.predictor.target_encoding.classes, scoring_result, options
        )
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": output_values.shape}
        if is_binary:
            binary_outputs.append(tensors.encode_tensor(output_values, datatype))
            output["parameters"] = {"binary_data_size": len(binary_outputs[-1])}
        else:
            output["data"] = output_values.ravel().tolist() if datatype == "BYTES" else output_values.ravel()
        outputs.append(output)
    warning_totals = count_by_code(scoring_result.warnings)
    optional_fields = {"model_version": model.version and str(model.version), "id": request.id}
    response_json = orjson.dumps(
        {
            "model_name": model.name or model.id,
            "parameters": {"model_id": model.id, **warning_totals},
            "outputs": outputs,
        }
        | {name: value for name, value in optional_fields.items() if value is not None},
        option=orjson.OPT_SERIALIZE_NUMPY,
    )
    return EncodedResponse(
        b"".join([response_json, *binary_outputs]),
        row_count,
        warning_totals,
        observe_request(
            model, input_rows, scoring_result.predictions, scoring_result.failed, len(raw_request.body)
        ),
        len(response_json) if binary_outputs else None,
    )


def _describe_outputs(model: LoadedModel) -> dict[str, tuple[Datatype, list[int]]]:
    """Return the datatype and per-row shape of each of `model`'s outputs, keyed by name."""
    classes = model.predictor.target_encoding.classes
    matrix_output = ("probabilities", len(classes)) if classes else ("intervals", 2)
    return {
        "predictions": (_LABEL_TYPES[get_label_type(classes)], []),
        matrix_output[0]: ("FP64", [matrix_output[1]]),
        "warnings": ("BYTES", []),
        "errors": ("BYTES", []),
    }


def _select_outputs(
    request: InferenceRequest, parameters: InferenceParameters, available_names: list[str]
) -> dict[str, bool]:
    """Map each output name of `request` to whether it is binary-encoded.

    If `request` names none, `parameters` selects the defaults. Raise a 422 for a name outside
    `available_names`, or for `intervals` without the parameter `interval`.
    """
    is_enabled_by_output = {
        "intervals": parameters.interval is not None,
        "errors": parameters.on_error == "null",
    }
    if not request.outputs:
        default_names = [
            name for name in available_names if is_enabled_by_output.get(name, name != "warnings")
        ]
        return dict.fromkeys(default_names, parameters.binary_data_output)
    is_binary_by_output = {}
    for output in request.outputs:
        if output.name not in available_names:
            detail = f"The model has no output {output.name[:100]!r}. It has {', '.join(available_names)}."
            raise ServiceError(422, "unknown_output", detail)
        if output.name == "intervals" and not is_enabled_by_output["intervals"]:
            detail = "The output `intervals` needs the parameter `interval`, such as 0.9."
            raise ServiceError(422, "invalid_request", detail)
        binary_override = output.parameters.binary_data if output.parameters else None
        is_binary_by_output[output.name] = (
            parameters.binary_data_output if binary_override is None else binary_override
        )
    return is_binary_by_output


def _build_output_tensor(
    name: str, datatype: Datatype, classes: Sequence[Any], result: ScoringResult, options: ScoringOptions
) -> tuple[Datatype, NDArray[Any]]:
    """Return the datatype and values of the output `name` of `result`.

    `classes` are the labels of a classifier. Failed rows are NaN or empty strings, so an INT64 `datatype`
    becomes FP64 if `options.on_error` is "null".
    """
    if name in ("warnings", "errors"):
        return datatype, np.array(
            [text or "" for text in format_issues_by_row(getattr(result, name), result.row_count)], object
        )
    if datatype == "INT64" and options.on_error == "null":
        datatype = "FP64"
    values = getattr(result.predictions, "values" if name == "predictions" else name)
    if name == "predictions" and classes:
        values = np.array(classes, tensors.DTYPES.get(datatype, object))[values]
    if result.failed is not None:
        values = values.copy()
        values[result.failed] = "" if datatype == "BYTES" else np.nan
    return datatype, values
