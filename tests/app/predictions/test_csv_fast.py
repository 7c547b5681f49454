"""Tests that the fast CSV parsers of a prediction request match the general reader."""

import codecs
import itertools
import json
import random

import pytest

from app.core.errors import ServiceError
from app.models.loaded_model import LoadedModel
from app.predictions import service
from app.predictions.csv_fast import MAX_SMALL_CSV_BYTES, parse_large_csv, parse_small_csv
from app.predictions.input_reader import get_input_reader
from app.predictions.schemas import PredictOptions
from app.predictions.service import RawPredictRequest
from tests.support.serving import (
    ROW,
    SIZE,
    get_sales_model,
)


@pytest.mark.slow
def test_small_csv_fast_path_matches_general_reader(client):
    """A byte order mark before the body forces the general reader."""
    model_json = client.get(f"/models/{get_sales_model(client, 'logistic')}/export").content
    model, rng = (
        LoadedModel("mdl_0", None, None, model_json.replace(b'size \\"m\\"', b"size")),
        random.Random(0),
    )
    edge_case_cells = [
        "",
        " ",
        "NA",
        " 3 ",
        "1e999",
        ".5",
        "007",
        "1_0",
        '"1,5"',
        '"plain"',
        "a;b",
        "é",
        "yes",
        "#",
        "٣",
    ]
    options, fast_path_count = PredictOptions(on_error="null"), 0
    for _ in range(60):
        header = ["size" if name == SIZE else name for name in ROW]
        rows = [
            [rng.choice(edge_case_cells) if rng.random() < 0.3 else str(cell) for cell in ROW.values()]
            for _ in range(3)
        ]
        body = rng.choice(["\n", "\r\n"]).join(map(",".join, [header, *rows])).encode()
        fast_path_count += parse_small_csv(body, get_input_reader(model).names) is not None
        fast_response, general_reader_response = (
            json.loads(
                service.run_prediction(model, RawPredictRequest(prefix + body, "csv", options), True).body
            )
            for prefix in (b"", codecs.BOM_UTF8)
        )
        for error in (*fast_response["errors"], *general_reader_response["errors"]):
            del error["detail"]
        assert fast_response == general_reader_response, body
    assert fast_path_count > 50


def test_large_csv_fast_path_matches_general_reader(client):
    model_json = client.get(f"/models/{get_sales_model(client, 'logistic')}/export").content
    model = LoadedModel("mdl_0", None, None, model_json.replace(b'size \\"m\\"', b"size"))
    reader, options, fast_path_count = get_input_reader(model), PredictOptions(on_error="null"), 0
    header, typical_cells = [name.replace(SIZE, "size") for name in ROW], [str(cell) for cell in ROW.values()]
    edge_case_cells = [
        "",
        " ",
        "NA",
        " 3 ",
        "3\t",
        "1e999",
        "nan",
        "-inf",
        "+.5",
        "5.",
        "1e",
        "0x10",
        "1_0",
        '"2"',
        '"1,5"',
    ]
    lines = [
        ",".join([cell, *typical_cells[1:]])
        for cell in [*edge_case_cells, "007", "1.234", "٣", "Total", "1\0"]
    ]
    lines += [
        ",".join([*typical_cells[:2], cell, *typical_cells[3:]])
        for cell in (" plain ", '""', "é", "\udce9", 'a"b')
    ]
    lines += ["", ",,,,", "1,2", ",".join([*typical_cells, "1"])]

    def predict_csv(body):
        """Return the parsed response to the CSV `body`, or the error code if it is rejected."""
        try:
            return json.loads(
                service.run_prediction(model, RawPredictRequest(body, "csv", options), False).body
            )
        except ServiceError as error:
            return error.code

    for line, trailing_lines in itertools.product(lines, ([], [",".join(typical_cells)])):
        text = "\n".join([*map(",".join, [header, *[typical_cells] * 900]), line, *trailing_lines, ""])
        body = text.encode(errors="surrogateescape")
        assert len(body) > MAX_SMALL_CSV_BYTES
        if (frame := parse_large_csv(body, reader.names, reader.standard_number_names)) is not None:
            fast_path_count += frame["temp"].dtype.is_float()
            # A `sep=` line forces the general reader.
            assert predict_csv(body) == predict_csv(b"sep=,\n" + body), line
    assert fast_path_count > 10
