"""Tests of POST /models/{ref}/predict: body formats, options and row errors."""

import numpy as np
import pytest
import statsmodels.api as sm

from app.predictions.dispatch import INLINE_BYTES
from app.predictions.schemas import PredictResponse
from tests.support.api import assert_problem, make_unique_name, train_model, upload_dataset
from tests.support.serving import (
    ROW,
    SHOP,
    SIZE,
    SPECS,
    generate_sales,
    get_sales_model,
    import_linear_model,
    predict_rows,
)

CSV_HEADERS = {"Content-Type": "text/csv"}


def post_predict_request(client, kind, options=None, **request_arguments):
    """POST to the predict route of the shared sales model of `kind`, and return the response.

    `options` are query parameters, and `request_arguments` are passed to `client.post`.
    """
    return client.post(
        f"/models/{get_sales_model(client, kind)}/predict", params=options, **request_arguments
    )


def test_predict_probabilities_match_statsmodels(client):
    table, test_table = generate_sales(400, 1, with_missing=False), generate_sales(20, 2, with_missing=False)
    result = train_model(
        client,
        upload_dataset(client, table.write_csv()),
        "bought",
        features=["temp", "open"],
        model={"penalty": "none"},
    )

    def build_design_matrix(frame):
        """Return the intercept, `temp` and `open` columns of `frame`, shape (rows, 3)."""
        return sm.add_constant(frame.select("temp", "open").to_numpy().astype(float))

    expected = (
        sm.Logit((table["bought"] == "Yes").to_numpy(), build_design_matrix(table))
        .fit(disp=0)
        .predict(build_design_matrix(test_table))
    )
    response = predict_rows(client, result["model_id"], test_table.to_dicts())
    assert response["classes"] == ["No", "Yes"]
    np.testing.assert_allclose(response["probabilities"], np.c_[1 - expected, expected], atol=1e-8)
    assert response["predictions"] == np.where(expected >= 0.5, "Yes", "No").tolist()
    low_threshold_response = predict_rows(client, result["model_id"], test_table.to_dicts(), threshold=0.2)
    assert (
        low_threshold_response["predictions"]
        == np.where(expected >= 0.2, "Yes", "No").tolist()
        != response["predictions"]
    )


@pytest.mark.parametrize("kind", SPECS)
def test_predict_is_identical_across_batch_sizes_and_body_formats(client, kind):
    table = generate_sales(40, 3)
    rows = table.to_dicts()
    batch_response = post_predict_request(client, kind, json={"rows": rows}).json()
    PredictResponse.model_validate(batch_response)
    assert batch_response["warning_totals"] == {
        "imputed": table["temp"].null_count() + table[SHOP].null_count()
    }
    text_rows = [
        {f" {name.upper()}": cell if cell is None else str(cell) for name, cell in row.items()}
        for row in rows
    ]
    assert (
        post_predict_request(client, kind, json={"columns": table.to_dict(as_series=False)}).json()
        == batch_response
    )
    assert post_predict_request(client, kind, json={"rows": text_rows}).json() == batch_response
    assert (
        post_predict_request(client, kind, content=table.write_csv(), headers=CSV_HEADERS).json()
        == batch_response
    )
    for index, row in enumerate(rows[:12]):
        single_response = post_predict_request(client, kind, json={"rows": [row]}).json()
        for field in ("predictions", "probabilities"):
            assert single_response[field] == batch_response[field][index : index + 1]


def test_predict_single_row_fast_path_matches_batch(client):
    table = generate_sales(300, 4)
    train_result = train_model(
        client, upload_dataset(client, table.write_csv()), "bought", features=["temp", SIZE, SHOP, "open"]
    )
    rows = [*table.head(30).to_dicts(), ROW | {SHOP: " plain "}, ROW | {SHOP: ""}, ROW | {"temp": 1e6}]
    batch_response = predict_rows(client, train_result["model_id"], rows)
    for index, row in enumerate(rows):
        single_response = predict_rows(client, train_result["model_id"], [row])
        assert single_response["probabilities"] == [batch_response["probabilities"][index]]
        assert single_response["warnings"] == [
            warning | {"row": 0} for warning in batch_response["warnings"] if warning["row"] == index
        ]


def test_predict_in_process_pool_returns_same_predictions_and_errors_as_inline(client):
    rows = generate_sales(50, 5).to_dicts()
    large_response = post_predict_request(client, "logistic", json={"rows": rows * 100})
    assert len(large_response.request.content) > INLINE_BYTES
    assert (
        large_response.json()["probabilities"]
        == post_predict_request(client, "logistic", json={"rows": rows}).json()["probabilities"] * 100
    )
    assert len(large_response.json()["warnings"]) == 100 < large_response.json()["warning_totals"]["imputed"]
    error_response = post_predict_request(
        client, "logistic", json={"rows": [*rows * 100, ROW | {"temp": "warm"}]}
    )
    assert_problem(error_response, 422, "invalid_value", "Row 5000, column 'temp'")
    oversized_body = b'{"rows": [' + b"{}," * 1_000_000 + b"{}]}"
    assert_problem(post_predict_request(client, "logistic", content=oversized_body), 413, "too_many_rows")


def test_predict_with_localized_training_formats_matches_standard_formats(client):
    lines = ["Datum;Zeit;Preis;Offen;Tiefe;y"]
    for row in range(90):
        price, depth = 1000 + 37.5 * (row % 17), -200 if row % 9 == 0 else row % 7
        price_text = f"{price:,.2f} €".translate(str.maketrans(",.", ".,"))
        cells = [
            f"{1 + row % 28:02}/03/2024",
            f"{8 + row % 3}:00",
            price_text,
            "ja" if row % 4 else "nein",
            depth,
        ]
        lines.append(";".join(map(str, [*cells, round(price / 10) + 5 * (row % 3) + row % 4 + row % 5])))
    dataset = upload_dataset(client, "\n".join(lines), missing="-200")
    model = train_model(client, dataset, "y", model={"penalty": "ridge", "lambda": 0.01})["model_id"]

    standard_row = {"Datum": "2024-03-04 09:00", "Preis": 1234.5, "Offen": True, "Tiefe": None}
    localized_row = {
        "Datum": "04/03/2024",
        "Zeit": "9:00",
        "Preis": "1.234,50 €",
        "Offen": "JA",
        "Tiefe": -200,
    }
    expected = predict_rows(client, model, [standard_row])
    assert expected["warnings"] == [{"row": 0, "column": "Tiefe", "code": "imputed"}]
    assert predict_rows(client, model, [localized_row]) == expected
    body = "Datum;Zeit;Preis;Offen;Tiefe\n04/03/2024;9:00;1.234,50 €;ja;-200\n"
    assert client.post(f"/models/{model}/predict", content=body, headers=CSV_HEADERS).json() == expected
    row_without_time = localized_row | {"Zeit": None, "Tiefe": 1}
    response = predict_rows(
        client,
        model,
        [
            row_without_time,
            row_without_time | {"Zeit": "0:00"},
            row_without_time | {"Datum": standard_row["Datum"]},
        ],
    )
    imputed_cells = [
        (warning["row"], warning["column"])
        for warning in response["warnings"]
        if warning["code"] == "imputed"
    ]
    assert imputed_cells == [(0, "Zeit")]
    assert response["predictions"][0] == response["predictions"][1]
    strict_response = client.post(f"/models/{model}/predict?strict=true", json={"rows": [row_without_time]})
    assert_problem(strict_response, 422, "imputed", "'Zeit'")
    del localized_row["Zeit"]
    assert_problem(
        client.post(f"/models/{model}/predict", json={"rows": [localized_row]}), 422, "missing_input", "Zeit"
    )


def test_predict_numerically_equal_category_values_map_to_one_level(client):
    table = "code,y\n" + "".join(
        f"{code},{y + row % 2}\n" for row in range(9) for code, y in (("3", 10), ("1", 30), ("x", 50))
    )
    model = train_model(
        client, upload_dataset(client, table, types="code:category"), "y", model={"penalty": "none"}
    )["model_id"]
    response = predict_rows(client, model, [{"code": code} for code in (3, 3.0, "3", "3.0", 1, True)])
    assert response["predictions"][:5] == pytest.approx([10 + 4 / 9] * 4 + [30 + 4 / 9])
    assert response["warnings"] == [{"row": 5, "column": "code", "code": "unseen_category"}]


@pytest.mark.parametrize(("column", "is_null_accepted"), [("temp", True), ("hours", False)])
def test_predict_absent_input_error_suggests_null_only_for_nullable_input(client, column, is_null_accepted):
    row = ROW | {"hours": 2, column: None}
    assert post_predict_request(client, "poisson", json={"rows": [row]}).is_success == is_null_accepted
    del row[column]
    detail = post_predict_request(client, "poisson", json={"rows": [row]}).json()["detail"]
    assert ("Send null" in detail) == is_null_accepted


@pytest.mark.parametrize(
    ("column", "cell", "code"),
    [
        ("temp", None, "imputed"),
        ("temp", "NA", "imputed"),
        (SHOP, "new", "unseen_category"),
        (SIZE, 7.1, "out_of_range"),
    ],
)
def test_predict_with_missing_unseen_or_out_of_range_value_warns_or_fails_if_strict(
    client, column, cell, code
):
    rows = [ROW | {SIZE: 7}, ROW | {column: cell}]
    response = post_predict_request(client, "linear", json={"rows": rows}).json()
    assert response["warnings"] == [{"row": 1, "column": column, "code": code}]
    assert None not in response["predictions"]
    assert_problem(
        post_predict_request(client, "linear", {"strict": True}, json={"rows": rows}),
        422,
        code,
        f"Row 1, column {column!r}",
    )


@pytest.mark.parametrize(
    ("column", "cell", "code"),
    [
        ("temp", ..., "missing_input"),
        ("hours", None, "missing_value"),
        ("hours", 0, "invalid_exposure"),
        *(("temp", cell, "invalid_value") for cell in ("warm", "inf", "1e999", True, [1], {"a": 1})),
        (SHOP, ["plain"], "invalid_value"),
        ("open", 2, "invalid_value"),
        ("day", "someday", "invalid_value"),
        ("day", 1706954400, "invalid_value"),
    ],
)
def test_predict_with_invalid_cell_returns_422_or_null_for_invalid_row_only(client, column, cell, code):
    valid_row = ROW | {"hours": 2}
    invalid_row = {name: value for name, value in (valid_row | {column: cell}).items() if value is not ...}
    assert_problem(
        post_predict_request(client, "poisson", json={"rows": [valid_row, invalid_row]}),
        422,
        code,
        f"Row 1, column {column!r}",
    )
    options = {"on_error": "null", "interval": 0.9, "explain": True}
    response = post_predict_request(
        client, "poisson", options, json={"rows": [valid_row, invalid_row, valid_row]}
    ).json()
    single_response = post_predict_request(client, "poisson", options, json={"rows": [valid_row]}).json()
    for field in ("predictions", "intervals", "explanations"):
        assert response[field] == [*single_response[field], None, *single_response[field]]
    assert [(error["row"], error["column"], error["code"]) for error in response["errors"]] == [
        (1, column, code)
    ]
    assert response["warnings"] == []


def test_predict_with_overflow_reports_not_finite_error(client):
    error_response = post_predict_request(
        client, "linear", json={"rows": [ROW | {"temp": 1.7e308, SIZE: 1.7e308}]}
    )
    assert_problem(error_response, 422, "not_finite", "Row 0")
    rows = [ROW | {"temp": 1.7e308, SIZE: 1.7e308}, ROW]
    response = predict_rows(client, get_sales_model(client, "linear"), rows, interval=0.9, on_error="null")
    assert [(error["row"], error["code"]) for error in response["errors"]] == [(0, "not_finite")]
    assert [interval is None for interval in response["intervals"]] == [True, False]
    assert [prediction is None for prediction in response["predictions"]] == [True, False]


def test_predict_poisson_score_above_link_limit_reports_not_finite_error(client):
    # The score is about 0.06 * temp: 30, 420 and 6,000.
    rows = [ROW | {"hours": 2, "temp": temp} for temp in (500, 7e3, 1e5)]
    response = predict_rows(client, get_sales_model(client, "poisson"), rows, interval=0.9, on_error="null")
    assert [(error["row"], error["code"]) for error in response["errors"]] == [
        (1, "not_finite"),
        (2, "not_finite"),
    ]
    assert response["predictions"][1:] == response["intervals"][1:] == [None, None]
    np.testing.assert_allclose(response["intervals"][0], response["predictions"][0], rtol=1e-3)


@pytest.mark.parametrize(
    ("body", "status", "expected_detail"),
    [
        (b"", 400, "not JSON"),
        (b'{"rows": [{"x": NaN}]}', 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        (b"[]", 422, "not an object"),
        (b'{"x": 1}', 422, "x: unknown field"),
        (b'{"rows": [], "strict": true}', 422, "query string"),
        (b'{"rows": [], "columns": {}}', 422, "either"),
        (b'{"rows": [{"x": 1}, [1]]}', 422, "rows[1]"),
        (b'{"rows": [{"X": 1, "x ": 2}]}', 422, "column 'x'"),
        (b'{"columns": {"x": 1}}', 422, "must be a list"),
        (b'{"columns": {"z": [1]}}', 422, "column 'x'"),
        (b'{"columns": {}}', 422, "'x'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_predict_with_malformed_body_returns_4xx_with_error_detail(client, body, status, expected_detail):
    model = import_linear_model(client, make_unique_name(), 1)["id"]
    assert_problem(
        client.post(f"/models/{model}/predict", content=body), status, expected_detail=expected_detail
    )


def test_predict_with_unequal_column_lengths_returns_422(client):
    columns = {name: [cell] for name, cell in ROW.items()} | {SIZE: [1, 2]}
    assert_problem(
        post_predict_request(client, "linear", json={"columns": columns}), 422, expected_detail="has 2"
    )


@pytest.mark.parametrize("kind", SPECS)
def test_predict_with_zero_rows_returns_empty_predictions(client, kind):
    assert predict_rows(client, get_sales_model(client, kind), [], explain=True)["predictions"] == []


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        ("linear", "threshold", 0.5),
        ("logistic", "interval", 0.9),
        ("linear", "interval", 1),
        ("linear", "strcit", 1),
    ],
)
def test_predict_with_invalid_option_returns_422(client, kind, option, value):
    assert_problem(
        post_predict_request(client, kind, {option: value}, json={"rows": [ROW]}), 422, expected_detail=option
    )


@pytest.mark.parametrize("kind", SPECS)
def test_explanation_baseline_and_contributions_sum_to_score(client, kind):
    response = predict_rows(
        client, get_sales_model(client, kind), generate_sales(30, 6).to_dicts(), explain=True
    )
    PredictResponse.model_validate(response)
    scores = np.array([row_explanation["score"] for row_explanation in response["explanations"]])
    sums = [
        np.sum([row_explanation["baseline"], *row_explanation["contributions"].values()], axis=0)
        for row_explanation in response["explanations"]
    ]
    np.testing.assert_allclose(sums, scores, atol=1e-9)
    if kind == "logistic":
        np.testing.assert_allclose(1 / (1 + np.exp(-scores)), np.array(response["probabilities"])[:, 1])
    elif kind in ("multinomial", "boosting"):
        np.testing.assert_allclose(
            np.exp(scores) / np.exp(scores).sum(axis=1)[:, None], response["probabilities"]
        )
    else:
        np.testing.assert_allclose(
            np.exp(scores) if kind == "poisson" else scores,
            response["probabilities"] or response["predictions"],
        )
    assert {bool(explanation.get("path")) for explanation in response["explanations"]} == {"tree" in kind}


@pytest.mark.parametrize(("kind", "max_coverage"), [("linear", 0.93), ("tree", 0.93), ("poisson", 1)])
def test_prediction_intervals_on_test_rows_have_nominal_90_percent_coverage(client, kind, max_coverage):
    test_table = generate_sales(2000, 7)
    lower_bounds, upper_bounds = np.array(
        predict_rows(client, get_sales_model(client, kind), test_table.to_dicts(), interval=0.9)["intervals"]
    ).T
    y_true = test_table[SPECS[kind]["target"]].to_numpy()
    assert 0.87 <= np.mean((lower_bounds <= y_true) & (y_true <= upper_bounds)) <= max_coverage


def test_prometheus_metrics_count_rows_and_warnings_by_model(server):
    name = import_linear_model(server.client, make_unique_name(), 1)["name"]
    predict_rows(server.client, name, [{"x": 1}, {"x": None}, {"x": 2}])
    metrics = server.root.get("/metrics").text
    assert f'fitwell_predictions_total{{model="{name}"}} 3.0' in metrics
    assert f'fitwell_prediction_warnings_total{{code="imputed",model="{name}"}} 1.0' in metrics


def test_predict_with_blank_text_passes_missing_value_to_formula(client):
    spec = {
        "derive": {"unsaid": "is_missing(said)"},
        "features": ["unsaid"],
        "model": {"penalty": "none"},
    }
    dataset = upload_dataset(client, "said,y\n" + "a,1\nb,1\nc,1\n,5\n" * 9)
    model = train_model(client, dataset, "y", **spec)["model_id"]
    rows = [{"said": cell} for cell in ("a", None, "", " ")]
    assert predict_rows(client, model, rows)["predictions"] == pytest.approx([1, 5, 5, 5])


def test_predict_large_body_with_missing_input_in_first_row_fails_before_row_parsing(client):
    model = import_linear_model(client, make_unique_name(), 0)["id"]
    rows = [{"other": 1}] * (INLINE_BYTES // 8)
    response = client.post(f"/models/{model}/predict", json={"rows": [*rows, "not an object"]})
    assert_problem(response, 422, "missing_input", "Row 0, column 'x'")
    response = client.post(f"/models/{model}/predict?on_error=null", json={"rows": [*rows, {"x": 1}]})
    assert response.json()["error_totals"] == {"missing_input": len(rows)}


@pytest.mark.parametrize(
    ("body", "code", "expected_detail"),
    [
        (b'{"rows": [%b]}' % b",".join([b'{"x": 1}'] * 300_000), "malformed_csv", "application/json"),
        # The unclosed quote would be the error if any row were parsed.
        (b"a;b\n" + b"1;2\n" * 300_000 + b'3;"4\n', "missing_input", "Row 0"),
    ],
    ids=["one-line JSON", "wrong header"],
)
def test_predict_large_csv_with_invalid_first_line_is_rejected_before_parsing(
    client, body, code, expected_detail
):
    import_linear_model(client, name := make_unique_name(), 1)
    response = client.post(f"/models/{name}/predict", content=body, headers=CSV_HEADERS)
    assert_problem(response, 422, code, expected_detail)


def test_predict_large_json_with_unknown_first_key_is_rejected_before_parsing(client):
    import_linear_model(client, name := make_unique_name(), 1)
    truncated_body = b'{"inputs": [' + b"0," * INLINE_BYTES  # a syntax error if it were parsed
    response = client.post(f"/models/{name}/predict", content=truncated_body)
    assert_problem(response, 422, "invalid_request", "inputs: unknown field")
