"""Execution of ONNX exports in onnxruntime."""

import os

import numpy as np


def run_onnx_model(model_bytes, columns):
    """Run the model `model_bytes` on the arrays in `columns`, and return its outputs by name."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_bytes, options)
    input_feed = {
        tensor.name: _convert_column(np.asarray(columns[tensor.name])) for tensor in session.get_inputs()
    }
    return dict(
        zip((tensor.name for tensor in session.get_outputs()), session.run(None, input_feed), strict=True)
    )


def _convert_column(values):
    """Convert the array `values` to an ONNX input: strings ("" if missing), Unix seconds or float64."""
    if values.dtype.kind in "OU":
        return np.array([text or "" for text in values], object)
    if values.dtype.kind == "M":
        return (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return values.astype(np.float64)
