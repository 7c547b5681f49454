"""Fuzzer for the tensor decoder: every request must succeed or be rejected, in bounded time and memory."""

import json
import random
import struct

import numpy as np

from app.models.loaded_model import LoadedModel
from app.predictions.kserve.service import RawInferenceRequest, run_inference
from app.predictions.kserve.tensors import DTYPES
from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.mutation import EDGE_VALUES, mutate_document, run_cases

_EDGE_VALUES = [*EDGE_VALUES, "BYTES", *DTYPES]


def _train_mixed_input_model():
    """Return a small trained regression `LoadedModel` with number, category, boolean and datetime inputs."""
    rng = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + rng.integers(0, 9, 99)
    columns = {
        "x": rng.normal(size=99),
        "c": rng.choice(["a", "b"], 99),
        "b": rng.random(99) < 0.5,
        "d": days,
    }
    table = Table.from_arrays(columns | {"k": rng.integers(0, 3, 99), "y": rng.normal(size=99)})
    spec = TrainingSpec.model_validate({"target": "y", "categorical": ["k"], "model": {"penalty": "none"}})
    return LoadedModel("mdl_0", "fuzzed", 1, train_model(table, spec).predictor.to_json())


def _generate_valid_request(rng):
    """Return a valid inference request as (JSON document, binary data).

    `rng` chooses the options, and whether each input tensor is sent as JSON or as binary data.
    """
    columns = [
        ("x", "FP64", [0.5, -1.0]),
        ("c", "BYTES", ["a", "b"]),
        ("b", "BOOL", [True, False]),
        ("d", "BYTES", ["2024-01-02", "2024-01-03"]),
        ("k", "FP32", [1.0, 2.0]),
    ]
    inputs, binary_data = [], b""
    for name, datatype, cells in columns:
        inputs.append({"name": name, "datatype": datatype, "shape": rng.choice([[2], [2, 1]]), "data": cells})
        if rng.random() < 0.5:
            if datatype == "BYTES":
                tensor_bytes = b"".join(struct.pack("<I", len(cell)) + cell.encode() for cell in cells)
            else:
                tensor_bytes = np.array(cells, DTYPES[datatype]).tobytes()
            del inputs[-1]["data"]
            inputs[-1]["parameters"], binary_data = (
                {"binary_data_size": len(tensor_bytes)},
                binary_data + tensor_bytes,
            )
    options = {
        "on_error": rng.choice(["fail", "null"]),
        "interval": 0.9,
        "binary_data_output": rng.random() < 0.5,
    }
    return {
        "id": "r",
        "inputs": inputs,
        "parameters": options,
        "outputs": [{"name": "intervals"}],
    }, binary_data


def _generate_mutated_request(rng):
    """Return an inference request with its JSON, bytes and declared JSON length randomly mutated."""
    request, binary_data = _generate_valid_request(rng)
    for _ in range(rng.choice([0, 1, 1, 2])):
        mutate_document(request, rng, _EDGE_VALUES)
    if rng.random() < 0.05:
        request["inputs"] = [
            {"name": "x", "datatype": "FP64", "shape": [rng.choice(_EDGE_VALUES)], "data": []}
        ]
    json_header = json.dumps(request).encode()
    body = bytearray(json_header + binary_data)
    for _ in range(rng.choice([0, 0, 1, 3])):
        byte_index = rng.randrange(len(json_header) if binary_data and rng.random() < 0.8 else 0, len(body))
        body[byte_index : byte_index + 1] = rng.choice([rng.randbytes(1), b"\xff", b"\x7f"])
    return RawInferenceRequest(
        bytes(body), len(json_header) if rng.random() < 0.95 else rng.randrange(2 * len(body))
    )


def fuzz_inference(case_count, seed):
    """Run `case_count` mutated inference requests and return a `FuzzReport`."""
    model, rng = _train_mixed_input_model(), random.Random(seed)

    def run_case(request):
        """Run the inference `request`, and raise an error unless the response's JSON section parses."""
        response = run_inference(model, request, False)
        json.loads(response.body[: response.json_length])

    return run_cases((_generate_mutated_request(rng) for _ in range(case_count)), run_case)
