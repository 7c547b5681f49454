"""Tests that the array paths for large JSON requests and responses equal the paths for small ones."""

import json
import random

import pytest

from app.models.loaded_model import LoadedModel
from app.predictions import json_fast, json_response, service
from app.predictions.encoded_cells import EncodedCells
from app.predictions.input_reader import get_input_reader
from app.predictions.json_fast import MAX_SMALL_JSON_BYTES, parse_large_json
from tests.support.prediction_models import generate_typed_sales, load_sales_model, predict_body
from tests.support.serving import ROW, SHOP, SIZE

NUMBERS = [None, 0, -3, 2.5, -200, 1e-7, 1e22, 0.1 + 0.2, 5e-99, 123456789012345, 20240131]
TEXTS = ["", " ", "NA", "null", "1,5", "3", " plain ", "yes", "2024-02-03", "13/02/2024", "10:30", "e\u0301"]
DELIMITER_TEXTS = [
    'a"b',
    "\\",
    '\\"',
    "}, {",
    '": [',
    "]",
    "\n",
    "\x00\x01",
    "😀",
    "2024-02-03T10:00:00+02:00",
]
UNUSUAL_CELLS = [*NUMBERS, *TEXTS, *DELIMITER_TEXTS, True, False, 2**63 + 1, -(10**30), [1], {}]
LAYOUTS = [{}, {"separators": (",", ":")}, {"ensure_ascii": False}, {"indent": 1}, {"indent": "\t"}]
VALUE_FORMATS = [
    {},
    {"temp": {"missing": ["-200"], "decimal": ","}, SHOP: {"missing": ["plain"]}},
    {"day": {"time_column": "time", "date_order": "dmy"}},
]


def remove_key_quotes(json_text):
    """Return the bytes `json_text` without the quotes in the name `SIZE`, which the fast path rejects."""
    return json_text.replace(json.dumps(SIZE).encode(), b'"size m"')


def load_unquoted_model(kind, value_formats=None):
    """Return `load_sales_model(kind, value_formats)` with its input names passed to `remove_key_quotes`."""
    return LoadedModel(
        "mdl_0", None, None, remove_key_quotes(load_sales_model(kind, value_formats).model_json)
    )


def generate_body(rng):
    """Return a random JSON body of `rows` or `columns`, with unusual cells, keys and layout, from `rng`."""
    row_count, columns = rng.randint(1, 6), {}
    for name, typical_cell in rng.sample([*(ROW | {"time": "09:15", "ex}tra:": 1}).items()], 7):
        cells = rng.choice([[typical_cell], NUMBERS, UNUSUAL_CELLS, [None]])
        if name in ("temp", SIZE) and rng.random() < 0.8:
            cells = NUMBERS
        if rng.random() > 0.03:
            key = name.upper() if rng.random() < 0.1 else name
            columns[key] = [rng.choice([typical_cell, rng.choice(cells)]) for _ in range(row_count)]
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    document = rng.choice([{"rows": rows}, {"columns": columns}])
    return remove_key_quotes(json.dumps(document, **rng.choice(LAYOUTS)).encode())


def corrupt_body(body, rng):
    """Return `body` with a random token, possibly empty or invalid JSON, inserted or replacing one byte."""
    offset = rng.randrange(len(body))
    token = rng.choice([*(bytes([byte]) for byte in b'{}[]:,"\\ 0.e-+\n\r\xff'), b"", b"\\ud800", b"NaN"])
    return body[:offset] + token + body[offset + rng.randint(0, 1) :]


@pytest.mark.parametrize("seed", range(len(VALUE_FORMATS)))
def test_large_json_path_on_random_bodies_equals_general_parser(seed, monkeypatch):
    rng, model, fast_path_count = random.Random(seed), load_unquoted_model("linear", VALUE_FORMATS[seed]), 0
    monkeypatch.setattr(json_fast, "_CHUNK_BYTES", 400)
    for _ in range(100):
        body = generate_body(rng)
        body = corrupt_body(body, rng) if rng.random() < 0.4 else body
        if parse_large_json(body, get_input_reader(model)) is None:
            continue
        fast_path_count += 1
        options = {"on_error": rng.choice(["null", "null", "fail"]), "strict": rng.random() < 0.2}
        expected = predict_body(model, body, **options)
        with monkeypatch.context() as patch:
            patch.setattr(service, "MAX_SMALL_JSON_BYTES", 0)
            assert predict_body(model, body, **options) == expected, body
    assert fast_path_count > 20


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_large_json_path_on_large_body_equals_general_parser(layout, monkeypatch):
    model, frame = load_unquoted_model("logistic"), generate_typed_sales(5_000, 1)
    cells = frame.to_dicts() if layout == "rows" else frame.to_dict(as_series=False)
    body = remove_key_quotes(json.dumps({layout: cells}, default=str).encode())
    assert len(body) > MAX_SMALL_JSON_BYTES
    assert parse_large_json(body, get_input_reader(model)).row_count == 5_000
    actual = predict_body(model, body)
    monkeypatch.setattr(service, "MAX_SMALL_JSON_BYTES", len(body))
    assert actual == predict_body(model, body)
    assert actual["warning_totals"]["imputed"] > 0


@pytest.mark.parametrize("failed_indices", [[], [0, 3, 4, 19]])
@pytest.mark.parametrize("kind", ["linear", "text", "class tree"])
def test_json_explanations_in_several_chunks_equal_predictor_contributions(kind, failed_indices, monkeypatch):
    model, rows = load_sales_model(kind), generate_typed_sales(20, 1).to_dicts()
    rows = json.loads(json.dumps(rows, default=str))
    predictions = model.predictor.predict(get_input_reader(model).read_rows(rows)[0], explain=True)
    contributions, expected = predictions.contributions, []
    for index, values in enumerate(contributions.values.tolist()):
        explanation = {
            "baseline": contributions.baseline.tolist(),
            "contributions": dict(zip(contributions.inputs, values, strict=True)),
            "score": contributions.scores[index].tolist(),
        }
        if predictions.paths:
            explanation["path"] = predictions.paths[index]
        if contributions.words:
            explanation["words"] = {name: words[index] for name, words in contributions.words.items()}
        expected.append(explanation)
    for index in failed_indices:
        rows[index]["temp"], expected[index] = "warm", None
    monkeypatch.setattr(json_response, "_NUMBERS_PER_CHUNK", 50)
    response = predict_body(model, json.dumps({"rows": rows}).encode(), explain=True, on_error="null")
    assert response["explanations"] == expected


@pytest.mark.parametrize("text", ["plain", "a]}", '}, {"', "a}, {", "a], ", '], "'])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_large_json_path_with_delimiters_in_text_equals_general_parser(layout, text, monkeypatch):
    model, rows = load_unquoted_model("linear"), [ROW | {"temp": index, SHOP: text} for index in range(30)]
    cells = rows if layout == "rows" else {name: [row[name] for row in rows] for name in ROW}
    body = remove_key_quotes(json.dumps({layout: cells}).encode())
    expected = predict_body(model, body)
    monkeypatch.setattr(service, "MAX_SMALL_JSON_BYTES", 0)
    for chunk_bytes in range(200, 400, 25):
        monkeypatch.setattr(json_fast, "_CHUNK_BYTES", chunk_bytes)
        assert predict_body(model, body) == expected
    assert len(expected["predictions"]) == 30


@pytest.mark.parametrize("last_cell", ["Ann's", "unseen", None, 7, True])
def test_large_json_path_with_unusual_level_in_last_chunk_equals_general_parser(last_cell, monkeypatch):
    model, rows = load_unquoted_model("linear"), [*[ROW] * 1_000, ROW | {SHOP: last_cell}]
    body = remove_key_quotes(json.dumps({"rows": rows}).encode())
    assert parse_large_json(body, get_input_reader(model)).columns[SHOP][-2:] == [ROW[SHOP], last_cell]
    actual = predict_body(model, body)
    monkeypatch.setattr(service, "MAX_SMALL_JSON_BYTES", len(body))
    assert actual == predict_body(model, body)


def test_large_json_with_quote_in_key_is_predicted_by_general_parser():
    model, body = load_sales_model("linear"), json.dumps({"rows": [ROW] * 500}).encode()
    assert len(body) > MAX_SMALL_JSON_BYTES
    assert parse_large_json(body, get_input_reader(model)) is None
    assert len(predict_body(model, body)["predictions"]) == 500


@pytest.mark.parametrize("cells", [[1, True], [0.0, False], [1, 1.0], ["a", [1]]])
def test_encoded_cells_from_mixed_number_types_or_lists_is_none(cells):
    assert EncodedCells.from_cells(cells) is None


def test_large_json_path_on_truncated_body_defers_to_general_parser():
    reader = get_input_reader(load_sales_model("linear"))
    body = json.dumps({"rows": [{"temp": 1.5, "note": "a]}"}] * 2}).encode()
    assert parse_large_json(body, reader).row_count == 2
    assert {parse_large_json(body[:length], reader) for length in range(len(body))} == {None}


@pytest.mark.parametrize(
    ("extra_key_count", "is_reversed", "is_fast"), [(5, True, True), (100, False, True), (100, True, False)]
)
def test_large_json_path_on_wide_reordered_rows_defers_to_general_parser(
    extra_key_count, is_reversed, is_fast
):
    row = ROW | {f"extra_{index}": index for index in range(extra_key_count)}
    rows = [row, *[dict(reversed(row.items())) if is_reversed else row] * 500]
    body = remove_key_quotes(json.dumps({"rows": rows}).encode())
    assert (parse_large_json(body, get_input_reader(load_unquoted_model("linear"))) is not None) == is_fast


@pytest.mark.parametrize(("row_count", "is_fast"), [(2, False), (200, True)])
def test_large_json_path_on_many_short_columns_defers_to_general_parser(row_count, is_fast):
    row = ROW | {f"extra_{index}": 1 for index in range(2_000)}
    body = json.dumps({"columns": {name: [cell] * row_count for name, cell in row.items()}}).encode()
    assert (parse_large_json(body, get_input_reader(load_sales_model("linear"))) is not None) == is_fast


def test_large_json_path_with_missing_level_in_first_row_reuses_decoder():
    reader = get_input_reader(load_unquoted_model("linear"))
    json_fast._build_rows_decoder.cache_clear()
    for level in (ROW[SHOP], None):
        body = remove_key_quotes(json.dumps({"rows": [ROW | {SHOP: level}, ROW]}).encode())
        assert parse_large_json(body, reader).columns[SHOP] == [level, ROW[SHOP]]
    assert json_fast._build_rows_decoder.cache_info().misses == 1


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_large_json_path_with_non_ascii_keys_parses_rows(ensure_ascii):
    rows = [ROW | {"größe 😀": 1}] * 3
    body = remove_key_quotes(json.dumps({"rows": rows}, ensure_ascii=ensure_ascii).encode())
    assert "größe 😀" in parse_large_json(body, get_input_reader(load_unquoted_model("linear"))).row_keys
