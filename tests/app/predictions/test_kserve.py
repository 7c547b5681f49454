"""Tests of the Open Inference Protocol routes, mostly with Triton's client."""

import gzip
import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from app.core.errors import ServiceError
from app.predictions.kserve.tensors import HEADER_LENGTH, parse_request
from tests.support.api import assert_problem, make_unique_name, train_model, upload_dataset
from tests.support.serving import (
    FEATURES,
    SHOP,
    SIZE,
    generate_sales,
    get_sales_model,
    import_linear_model,
    predict_rows,
)
from tests.support.tensor_fuzzing import fuzz_inference


@pytest.fixture
def triton_client(server):
    """Yield a Triton HTTP client that is authenticated for the shared server."""
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as connection:
        connection.register_plugin(lambda request: request.headers.update(server.auth_headers))
        yield connection


def build_triton_inputs(arrays, use_binary_data=True):
    """Convert NumPy `arrays`, keyed by input name, to Triton inputs (JSON unless `use_binary_data`)."""
    return [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, use_binary_data
        )
        for name, array in arrays.items()
    ]


def extract_feature_arrays(table, shape=(-1,)):
    """Return `table`'s feature columns as arrays of `shape`, with empty strings for missing text."""
    table = table.with_columns(table[SHOP].fill_null(""))
    return {name: table[name].to_numpy().reshape(shape) for name in FEATURES}


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("use_binary_data", [True, False])
def test_infer_with_tritonclient_matches_predict_endpoint(client, triton_client, use_binary_data, shape):
    table, name = generate_sales(60, 9), get_sales_model(client, "logistic")
    expected = predict_rows(client, name, table.to_dicts())
    outputs = (
        None
        if use_binary_data
        else [
            triton.InferRequestedOutput(output_name, False)
            for output_name in ("predictions", "probabilities")
        ]
    )
    result = triton_client.infer(
        name,
        build_triton_inputs(extract_feature_arrays(table, shape), use_binary_data),
        outputs=outputs,
        request_id="r1",
    )
    assert result.as_numpy("probabilities").tolist() == expected["probabilities"]
    assert result.as_numpy("predictions").astype(str).tolist() == expected["predictions"]
    response = result.get_response()
    assert (response["model_name"], response["model_version"], response["id"]) == (name, "1", "r1")
    assert response["parameters"] == {"model_id": expected["model_id"], **expected["warning_totals"]}


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_infer_with_large_compressed_request_and_options_matches_predict_endpoint(
    client, triton_client, compression
):
    table, name = generate_sales(100, 10), get_sales_model(client, "tree")
    expected = predict_rows(client, name, table.to_dicts(), interval=0.9)
    arrays = {name: np.tile(array, 150) for name, array in extract_feature_arrays(table).items()}
    result = triton_client.infer(
        name,
        build_triton_inputs(arrays),
        parameters={"interval": 0.9},
        request_compression_algorithm=compression,
    )
    assert result.as_numpy("predictions").tolist() == expected["predictions"] * 150
    assert result.as_numpy("intervals").tolist() == expected["intervals"] * 150


def test_kserve_routes_with_tritonclient_return_health_metadata_and_versions(client, triton_client):
    name = make_unique_name()
    import_linear_model(client, name, 10), import_linear_model(client, name, 20)
    assert triton_client.is_server_live() and triton_client.is_server_ready()
    assert triton_client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert triton_client.is_model_ready(name) and triton_client.is_model_ready(name, "2")
    assert not triton_client.is_model_ready(name, "3") and not triton_client.is_model_ready("nobody")
    assert triton_client.get_model_metadata(name, "2")["versions"] == ["2"]
    for version, expected in (("", 11), ("2", 21), ("live", 11)):
        assert triton_client.infer(name, build_triton_inputs({"x": np.ones(1)}), version).as_numpy(
            "predictions"
        ) == [expected]
    metadata = triton_client.get_model_metadata(get_sales_model(client, "multinomial"))
    types = {tensor_metadata["name"]: tensor_metadata["datatype"] for tensor_metadata in metadata["inputs"]}
    assert types == {"temp": "FP64", SIZE: "FP64", SHOP: "BYTES", "open": "BOOL", "day": "BYTES"}
    assert metadata["outputs"][1] == {"name": "probabilities", "datatype": "FP64", "shape": [-1, 3]}


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_infer_with_each_numeric_datatype_returns_expected_predictions(client, triton_client, dtype):
    name = import_linear_model(client, make_unique_name(), 0.5)["name"]
    assert triton_client.infer(name, build_triton_inputs({"x": np.arange(3, dtype=dtype)})).as_numpy(
        "predictions"
    ).tolist() == [0.5, 1.5, 2.5]


@pytest.mark.parametrize("use_binary_data", [True, False])
def test_infer_with_float32_input_matches_category_levels_and_returns_int64_labels(
    client, triton_client, use_binary_data
):
    csv_text = "x,y\n" + "1.1,7\n2.2,9\n" * 20
    train_result = train_model(
        client,
        upload_dataset(client, csv_text),
        "y",
        categorical=["x"],
        model={"penalty": "ridge", "lambda": 0.1},
    )
    result = triton_client.infer(
        train_result["model_id"],
        build_triton_inputs({"x": np.float32([1.1, 2.2])}, use_binary_data),
        parameters={"strict": True},
    )
    assert result.as_numpy("predictions").dtype == np.int64
    assert result.as_numpy("predictions").tolist() == [7, 9]


def test_infer_with_invalid_row_raises_or_returns_row_error(client, triton_client):
    name = import_linear_model(client, make_unique_name(), 1)["name"]
    inputs = build_triton_inputs({"x": np.array([1, np.inf, np.nan])})
    with pytest.raises(InferenceServerException, match="Row 1, column 'x'"):
        triton_client.infer(name, inputs)
    with pytest.raises(InferenceServerException, match="no model 'nobody'"):
        triton_client.infer("nobody", inputs)
    outputs = [
        triton.InferRequestedOutput(output_name) for output_name in ("predictions", "warnings", "errors")
    ]
    result = triton_client.infer(name, inputs, outputs=outputs, parameters={"on_error": "null"})
    np.testing.assert_equal(result.as_numpy("predictions"), [2, np.nan, 2])
    assert result.as_numpy("warnings").tolist() == [b"", b"", b"imputed: x"]
    assert result.as_numpy("errors").tolist() == [b"", b"invalid_value: x", b""]


def build_tensor(datatype="FP64", shape=(1,), size_bytes=None, **fields):
    """Return the JSON of an input tensor named "x". `size_bytes` is its `binary_data_size`."""
    size_fields = {} if size_bytes is None else {"parameters": {"binary_data_size": size_bytes}}
    return {"name": "x", "datatype": datatype, "shape": shape, **size_fields, **fields}


@pytest.mark.parametrize(
    ("inputs", "binary_data", "expected_detail"),
    [
        ([build_tensor(size_bytes=8)], bytes(7), "add up to"),
        ([build_tensor(size_bytes=8)], bytes(9), "add up to"),
        ([build_tensor(size_bytes=4)], bytes(4), "need 8"),
        ([build_tensor(size_bytes=-8)], b"", "binary_data_size"),
        ([build_tensor(shape=[10**15], size_bytes=8)], bytes(8), "rows"),
        ([build_tensor(shape=[900_000], name="other", data=[1])], b"", "'x'"),
        ([build_tensor(shape=[1, 2], data=[1, 2])], b"", "one input per column"),
        ([build_tensor(shape=[2], data=[1])], b"", "has 1 values"),
        ([build_tensor(shape=[], data=[1])], b"", "shape"),
        ([build_tensor(data=[10**400])], b"", "is not a number"),
        ([build_tensor(data=[1], size_bytes=8)], bytes(8), "either"),
        ([build_tensor(data=[1]), build_tensor(data=[2])], b"", "twice"),
        ([build_tensor("BYTES", size_bytes=5)], b"\xff\xff\xff\xffa", "is truncated in row 0"),
        ([build_tensor("BYTES", size_bytes=5)], b"\1\0\0\0\xff", "UTF-8"),
        ([build_tensor("BYTES", size_bytes=6)], b"\1\0\0\00012", "trailing bytes"),
        ([build_tensor("BF16", size_bytes=2)], bytes(2), "datatype"),
    ],
)
def test_infer_with_malformed_tensor_returns_4xx_with_error_detail(
    server, inputs, binary_data, expected_detail
):
    name = import_linear_model(server.client, make_unique_name(), 1)["name"]
    json_header = json.dumps({"inputs": inputs}).encode()
    response = server.root.post(
        f"/v2/models/{name}/infer",
        content=json_header + binary_data,
        headers={HEADER_LENGTH: str(len(json_header))},
    )
    assert response.status_code in (400, 413, 422)
    assert expected_detail in response.json()["error"]


def test_infer_accepts_nested_data_and_rejects_oversized_or_truncated_gzip(server):
    path = f"/v2/models/{import_linear_model(server.client, make_unique_name(), 1)['name']}/infer"
    result = server.root.post(path, json={"inputs": [build_tensor(shape=[2, 1], data=[[1], [2]])]}).json()
    assert result["outputs"] == [{"name": "predictions", "datatype": "FP64", "shape": [2], "data": [2, 3]}]
    oversized_gzip = gzip.compress(bytes(65 << 20), 1)
    assert_problem(server.root.post(path, content=oversized_gzip, headers={"Content-Encoding": "gzip"}), 413)
    assert_problem(
        server.root.post(path, content=oversized_gzip[:99], headers={"Content-Encoding": "gzip"}), 400
    )


@pytest.mark.slow
def test_infer_with_mutated_requests_does_not_crash_and_bounds_memory():
    report = fuzz_inference(case_count=1500, seed=0)
    assert report.crashes == []
    assert min(report.accepted_count, report.rejected_count) > 100
    assert report.peak_bytes < 5 << 20


@pytest.mark.parametrize(
    ("prefix", "field_path"),
    [(b'{"rows":', "inputs"), (b'{"inputs": [{"name": "x", "shape":', "inputs[0].datatype")],
)
def test_parse_request_large_body_without_required_key_is_rejected_before_parsing(prefix, field_path):
    padding = b" " * (1 << 20)
    with pytest.raises(ServiceError) as error_info:
        parse_request(prefix + b"invalid JSON" + padding, None)
    assert (error_info.value.status, error_info.value.detail) == (
        422,
        f"{field_path}: this field is required.",
    )
    body = padding + b'{"inputs": [{"name": "x", "datatype": "FP64", "shape": [1], "data": [2]}]}'
    assert parse_request(body, None)[0].inputs[0].data == [2]
