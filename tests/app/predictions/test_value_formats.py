"""Tests that a value is parsed identically in training, in requests, in batch jobs and in evaluations."""

import io
import itertools
from datetime import datetime, timedelta

import polars as pl
import pytest

from app.core.formatting import format_cells
from app.datasets.tables import Dataset
from app.ingest.columns.format_resolution import FormatResolver
from app.ingest.options import ReadOptions
from app.ingest.reader import read_file
from app.models.views import list_model_inputs
from app.predictions.input_values import parse_texts_individually, resolve_and_read_texts
from app.predictions.passthrough_columns import PassthroughColumns
from app.web.prediction_form import build_prediction_form
from engine.data.value_format import ValueFormat
from engine.features.inputs import Input
from engine.prediction.predictor import Predictor
from tests.support.api import assert_problem, make_unique_name, run_job, train_model, upload_dataset
from tests.support.format_predictions import EXACT_FIT, post_csv
from tests.support.serving import import_linear_model, predict_rows


def train_unpenalized_model(client, lines, **spec):
    """Train an unpenalized model of `y` on the CSV `lines` with the fields `spec`, and return its id."""
    return train_model(client, upload_dataset(client, "\n".join(lines)), "y", **EXACT_FIT | spec)["model_id"]


def run_batch_prediction(client, model, dataset, **options):
    """Score `dataset` with `model` in a batch job with `options`, and return the output as a frame."""
    job = run_job(client, "predict", model=model, dataset=dataset["id"], format="parquet", **options)
    assert job["status"] == "succeeded", job["error"]
    return pl.read_parquet(client.get(f"/jobs/{job['id']}/output").content)


def assert_online_and_batch_predictions(client, model, body, expected):
    """Assert that `model` predicts `expected` for the CSV `body`, both online and in a batch job."""
    assert post_csv(client, model, body).json()["predictions"] == pytest.approx(expected, abs=1e-6)
    output = run_batch_prediction(client, model, upload_dataset(client, body))
    assert output["prediction"].to_list() == pytest.approx(expected, abs=1e-6)


def test_predict_numerically_equal_category_codes_are_distinct_levels(client):
    lines = ["code,y", *["4.1,0", "4.10,10", "4.2,20", "5,30", "5.0,30"] * 12]
    model = train_unpenalized_model(client, lines, categorical=["code"])
    body = "code,n\n4.1,1.5\n4.10,2\n4.20,3\n5.00,4\n"
    assert_online_and_batch_predictions(client, model, body, [0, 10, 20, 30])
    output = run_batch_prediction(client, model, upload_dataset(client, body), keep=["code", "n"])
    assert output["code"].to_list() == ["4.1", "4.10", "4.20", "5.00"]
    assert output["n"].to_list() == [1.5, 2, 3, 4]
    assert predict_rows(client, model, [{"code": 4.2}, {"code": 5}])["predictions"] == pytest.approx([20, 30])
    for cell in (4.1, "4.100"):
        response = client.post(f"/models/{model}/predict", json={"rows": [{"code": cell}]})
        assert_problem(response, 422, "invalid_value", "'4.1', '4.10'")


@pytest.mark.parametrize("decimal_mark", ".,")
def test_train_category_code_with_trailing_zero_preserves_level_name(client, decimal_mark):
    lines = ["code;y", *[f"4{decimal_mark}10;10", f"4{decimal_mark}2;20", "5;30"] * 12]
    model_id = train_unpenalized_model(client, lines, categorical=["code"], reference={"code": 4.1})
    (category,) = Predictor.from_json(client.get(f"/models/{model_id}/export").content).encoder.categories
    assert (category.levels, category.reference) == (["4.10", "4.2", "5"], 0)
    response = predict_rows(client, model_id, [{"code": "4.10"}, {"code": 4.1}, {"code": "4.20"}])
    assert (response["predictions"], response["warnings"]) == (pytest.approx([10, 10, 20]), [])


def test_passthrough_number_columns_preserve_source_format(client):
    model = import_linear_model(client, make_unique_name(), 0)["id"]
    columns = {"x": ["1", "2"], "a": ["1.0", "2.0"], "b": ["1", "1.0"], "c": ["1", "1.1"], "d": ["1e3", "2"]}
    dataset = upload_dataset(client, pl.DataFrame(columns).write_csv())
    job = run_job(client, "predict", model=model, dataset=dataset["id"], keep=list(columns))
    output = pl.read_csv(client.get(f"/jobs/{job['id']}/output").content, infer_schema=False)
    assert output.select(list(columns)).to_dict(as_series=False) == columns
    output = run_batch_prediction(client, model, dataset, keep=list(columns))
    assert output.dtypes[:5] == [pl.Int64, pl.Float64, pl.String, pl.Float64, pl.String]


def test_passthrough_integer_column_is_not_read_from_source_text(resources, tmp_path):
    (tmp_path / "upload").write_text("id,x\n1,1.0\n20,2.0\n")
    write_result = read_file(tmp_path / "upload", ReadOptions(), tmp_path / "table", 1 << 20)
    resources.store.put_file("datasets/table.parquet", tmp_path / "table")
    dataset = Dataset(key="datasets/table.parquet", **vars(write_result)).to_stored_dataset()
    assert PassthroughColumns.from_dataset(resources.store, dataset, ["id", "x"], []).text_names == ["x"]


@pytest.mark.parametrize("row_count", [4, 4000])
@pytest.mark.parametrize(
    "footer", [["Total,{total},"], ["Total,{total},", "Source: sales office,,"], ["", "1,Without the port.,"]]
)
def test_predict_csv_with_footer_drops_footer_rows_and_warns(client, row_count, footer):
    model = import_linear_model(client, make_unique_name(), 0)["id"]
    lines = ["shop,x,note", *(f"shop {row},{row},open" for row in range(row_count)), *footer]
    body = "\n".join(lines).format(total=sum(range(row_count)))
    response = post_csv(client, model, body).json()
    assert response["predictions"] == list(range(upload_dataset(client, body)["rows"])) == [*range(row_count)]
    assert response["warning_totals"]["row_dropped"] == len(list(filter(None, footer)))
    assert_problem(
        post_csv(client, model, body, strict=True), 422, "malformed_csv", "a totals row or a footnote"
    )


@pytest.mark.parametrize("row_count", [4, 8000])
def test_predict_csv_units_row_is_dropped_only_if_numeric_input_has_unit(client, row_count):
    model = import_linear_model(client, make_unique_name(), 0)["id"]
    rows = [f"{row},{row}" for row in range(row_count)]
    response = post_csv(client, model, "\n".join(["x,code", "kg,", *rows])).json()
    assert response["predictions"] == list(range(row_count))
    assert response["warnings"][0] == {"row": 0, "column": None, "code": "row_dropped"}
    response = post_csv(client, model, "\n".join(["x,code", ",A", *rows])).json()
    assert response["predictions"][1:] == list(range(row_count))


def test_headerless_file_with_different_column_count_is_rejected(client):
    lines = [f"{row % 7 + 0.5},{row % 5 + 0.25},{row % 7 + 0.5 + 2 * (row % 5 + 0.25)}" for row in range(30)]
    dataset = upload_dataset(client, "\n".join(lines))
    last_column_model = train_model(client, dataset, "column_3", **EXACT_FIT)["model_id"]
    assert_online_and_batch_predictions(client, last_column_model, "1.5,2.25\n2.5,1.25\n", [6, 5])
    first_column_model = train_model(client, dataset, "column_1", features=["column_2"], **EXACT_FIT)[
        "model_id"
    ]
    for model, body in (
        (first_column_model, "1.5,2.25\n2.5,1.25\n"),
        (last_column_model, "7,1.5,2.25,6\n9,2.5,1.25,5\n"),
    ):
        assert_problem(post_csv(client, model, body), 422, "missing_input", "the training file had 3")
        request_body = {"model": model, "dataset": upload_dataset(client, body)["id"]}
        assert_problem(client.post("/jobs/predict", json=request_body), 422, "missing_input", "file had 3")
    assert post_csv(client, first_column_model, "column_2\n1.5\n").status_code == 200


def test_predict_column_with_different_decimal_mark_infers_mark_or_rejects_mixture(client):
    weights = [900.5 + 25 * row for row in range(30)]
    texts = [f"{weight:,.2f}".translate(str.maketrans(",.", ".,")) for weight in weights]
    model = train_unpenalized_model(
        client,
        ["weight;y", *(f"{text};{2 * weight:.0f}" for text, weight in zip(texts, weights, strict=True))],
    )
    assert_online_and_batch_predictions(client, model, "weight,shop\n1.125,a\n1.5,b\n", [2.25, 3])
    assert_online_and_batch_predictions(client, model, "weight,shop\n1.125,a\n1.500,b\n", [2250, 3000])
    explicit_decimal_dataset = upload_dataset(client, "weight,shop\n1.125,a\n", decimal=".")
    native_number_dataset = upload_dataset(client, '[{"weight": 1.125}, {"weight": "NA"}]')
    for dataset in (explicit_decimal_dataset, native_number_dataset):
        assert run_batch_prediction(client, model, dataset)["prediction"][0] == pytest.approx(2.25, abs=1e-6)
    problem = assert_problem(
        post_csv(client, model, "weight;shop\n1.125;a\n1.5;a\n2,5;b\n"), 422, "invalid_value"
    )
    assert "decimal point" in problem["detail"]
    assert "decimal comma" in problem["detail"]


def test_predict_ambiguous_dates_with_different_separator_use_training_day_month_order(client):
    days = [datetime(2023, 1, 1) + timedelta(days=5 * row) for row in range(73)]
    lines = ["day,y", *(f"{day:%m/%d/%Y},{10 * day.month}" for day in days)]
    model = train_unpenalized_model(client, lines, derive={"m": "month(day)"}, features=["m"])
    assert_online_and_batch_predictions(client, model, "day,shop\n03.04.2023,a\n03.05.2023,b\n", [30, 30])
    assert_online_and_batch_predictions(client, model, "day,shop\n03.04.2023,a\n23.05.2023,b\n", [40, 50])


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [(["-07:00"], [8, 8, 3]), (["-07:00", "-08:00"], [8, 15, 10]), ([""], [8, 15, 10])],
)
def test_predict_hour_feature_uses_fixed_training_utc_offset_or_local_time(client, offsets, expected):
    lines = [
        f"2024-01-{1 + row % 9:02}T{row % 24:02}:00:00{offsets[row % len(offsets)]},{row % 24}"
        for row in range(72)
    ]
    model = train_unpenalized_model(client, ["t,y", *lines], derive={"h": "hour(t)"}, features=["h"])
    body = "t,shop\n2024-01-10T08:00:00,a\n2024-01-10T15:00:00Z,a\n10 Jan 2024 10:00 GMT,a\n"
    assert_online_and_batch_predictions(client, model, body, expected)


def test_predict_binary_numeric_input_accepts_boolean_text(client):
    model = train_unpenalized_model(client, ["member,y", *["0,5", "1,8"] * 15])
    assert_online_and_batch_predictions(client, model, "member,note\nTrue,a\nFalse,b\n1,c\n", [8, 5, 8])


def test_predict_percent_sign_absent_from_training_returns_ambiguity_error(client):
    model = train_unpenalized_model(client, ["rate,y", *(f"{row},{2 * row}" for row in range(0, 90, 3))])
    body = "rate,shop\n" + "30%,a\n" * 4
    assert_problem(post_csv(client, model, body), 422, "invalid_value", "30 or 0.3")
    dataset = upload_dataset(client, body)
    response = client.post("/jobs/predict", json={"model": model, "dataset": dataset["id"]})
    assert_problem(response, 422, "wrong_type", "30 or 0.3")
    reparsed_dataset = client.post(f"/datasets/{dataset['id']}/reparse?types=rate:number").json()
    assert run_batch_prediction(client, model, reparsed_dataset)["prediction"].to_list() == pytest.approx(
        [60] * 4
    )


def test_batch_workbook_percent_cell_is_parsed_in_training_format(client):
    file = io.BytesIO()
    pl.DataFrame({"rate": [0.3, 0.45], "shop": ["a", "b"]}).write_excel(file, column_formats={"rate": "0%"})
    dataset = upload_dataset(client, file.getvalue())
    model = train_unpenalized_model(client, ["rate,y", *(f"{row}%,{2 * row}" for row in range(0, 90, 3))])
    assert run_batch_prediction(client, model, dataset)["prediction"].to_list() == pytest.approx([60, 90])
    # A version 1 model was trained on the cells' stored fractions.
    version_1_model = import_linear_model(client, make_unique_name(), 0)["id"]
    renamed_column_file = io.BytesIO()
    pl.DataFrame({"x": [0.3, 0.45], "shop": ["a", "b"]}).write_excel(
        renamed_column_file, column_formats={"x": "0%"}
    )
    output = run_batch_prediction(
        client, version_1_model, upload_dataset(client, renamed_column_file.getvalue())
    )
    assert output["prediction"].to_list() == [0.3, 0.45]


def test_prediction_form_time_of_day_input_is_formatted_without_date(client):
    lines = ["at,y", *(f"{row % 24}:30,{row % 24 + row % 5}" for row in range(720))]
    model = train_unpenalized_model(client, lines)
    predictor = Predictor.from_json(client.get(f"/models/{model}/export").content)
    (field,) = build_prediction_form(predictor, list_model_inputs(predictor), []).primary_fields
    assert field.value == "12:00"
    assert len(predict_rows(client, model, [{"at": field.value}])["predictions"]) == 1
    assert format_cells([0, 84_600.0], "datetime") == ["00:00", "23:30"]
    assert format_cells([0, 2 * 86_400], "datetime") == ["1970-01-01", "1970-01-03"]


@pytest.mark.parametrize("header", [["y,a,b"], []])
def test_predict_training_csv_with_invalid_text_and_short_row_imputes_cells(client, header):
    lines = [f"{row + 0.5},{row % 7 + 0.25},{row % 5 + 0.75}" for row in range(40)]
    lines[3], lines[9] = "3.5,***,2.75", "9.5,2.25"
    body, (target, first_input, second_input) = (
        "\n".join([*header, *lines]),
        "yab" if header else ("column_1", "column_2", "column_3"),
    )
    dataset = upload_dataset(client, body)
    model = train_model(client, dataset, target, **EXACT_FIT)["model_id"]
    response = post_csv(client, model, body).json()
    assert [(warning["row"], warning["column"], warning["code"]) for warning in response["warnings"]] == [
        (3, first_input, "imputed"),
        (9, second_input, "imputed"),
    ]
    assert response["predictions"] == run_batch_prediction(client, model, dataset)["prediction"].to_list()
    assert post_csv(client, model, f"{first_input},{second_input}\ninf,1\n2,1\n").json()[
        "warning_totals"
    ] == {"imputed": 1}
    assert_problem(
        post_csv(client, model, f"{first_input},{second_input}\n***,1\n2,1\n"), 422, "invalid_value"
    )
    rows = [{first_input: "***", second_input: 1}, *[{first_input: 1, second_input: 1}] * 40]
    assert_problem(client.post(f"/models/{model}/predict", json={"rows": rows}), 422, "invalid_value")


@pytest.mark.parametrize("decimal_mark", ".,")
@pytest.mark.parametrize("has_thousands_separator", [False, True])
def test_parse_texts_individually_on_number_pairs_matches_polars_column_parser(
    decimal_mark, has_thousands_separator
):
    model_input = Input(name="x", type="number", spelling=ValueFormat(decimal_mark, has_thousands_separator))
    cells, compared_pair_count = ["1.125", "1,125", "2.5", "2,5", "1.234,5", "1,234.5", "7", "NA"], 0
    for texts in itertools.combinations(cells, 2):
        if (value_by_text := parse_texts_individually(model_input, set(texts))) is not None:
            series = pl.Series(texts)
            resolver = FormatResolver({"x": model_input.to_column_info()}, lambda _, series=series: [series])
            parsed_column = resolve_and_read_texts(model_input, series, resolver)
            assert (parsed_column.values.to_list(), parsed_column.collect_errors("error")) == (
                [value_by_text[text] for text in texts],
                [],
            )
            compared_pair_count += 1
    assert compared_pair_count > 15
