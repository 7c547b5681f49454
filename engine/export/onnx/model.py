"""Assembly of a model's ONNX file: one input for each raw column, then `prediction` and `probabilities`."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_

import numpy as np
from onnx import helper

from engine.core.errors import EngineError
from engine.export.graph.estimators import translate_predictor
from engine.export.onnx.inputs import describe_input, read_input
from engine.export.onnx.lowering import lower_to_onnx
from engine.export.onnx.tensors import (
    Tensor,
    apply_operator,
    build_model,
    is_missing,
    select_where,
    stack_columns,
    wrap_constant,
)
from engine.prediction.predictor import Predictor


def export_onnx(
    predictor: Predictor, prefix: str = "", date_sentinels: Mapping[str, Sequence[float]] | None = None
) -> bytes:
    """Return `predictor` as a serialised ONNX model. `prefix` is prepended to each output name.

    `date_sentinels` maps an input name to the dates, in seconds since 1970, that denote a missing value. In a
    row for which the service reports an error, numbers are NaN and a text class is the empty string. Raise
    `EngineError` if the model has text features, or an input has the name of an output.
    """
    predictor.encoder.require_no_text("ONNX")
    classes = predictor.target_encoding.classes
    prediction_name, probabilities_name = f"{prefix}prediction", f"{prefix}probabilities"
    raw_inputs, values, unreadable_flags = [], {}, []
    for model_input in predictor.inputs:
        name = model_input.name
        if name in (prediction_name, probabilities_name):
            detail = f"The input {name!r} has the name of an output. Set `prefix`, as in `prefix=model_`."
            raise EngineError("not_exportable", detail)
        raw_inputs.append(Tensor(None, is_text=model_input.type == "category", input_name=name))
        values[name], is_unreadable = read_input(
            model_input, raw_inputs[-1], predictor.encoder, (date_sentinels or {}).get(name, ())
        )
        unreadable_flags.append(is_unreadable)
    row_shape = apply_operator("Shape", raw_inputs[0]) if raw_inputs else wrap_constant(np.array([1]))

    graph = translate_predictor(predictor)
    prediction, *probabilities = lower_to_onnx([graph.prediction, *graph.probabilities], values, row_shape)
    is_failed = reduce(or_, unreadable_flags, is_missing(prediction))
    prediction = select_where(is_failed, "" if prediction.is_text else math.nan, prediction)
    outputs: dict[str, tuple[Tensor, list[int]]] = {prediction_name: (prediction, [])}
    if probabilities:
        columns = [select_where(is_failed, math.nan, probability) for probability in probabilities]
        outputs[probabilities_name] = stack_columns(columns, row_shape), [len(classes)]
    model = build_model(raw_inputs, outputs)
    for declaration, model_input in zip(model.graph.input, predictor.inputs, strict=True):
        declaration.doc_string = describe_input(model_input)
    helper.set_model_props(model, {"classes": json.dumps(classes)})
    model_bytes: bytes = model.SerializeToString()
    return model_bytes
