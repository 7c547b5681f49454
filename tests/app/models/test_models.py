"""Tests of the model routes: detail, list, export and import."""

import json
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sqlalchemy as sa

from app.core.database import Database
from tests.support.api import assert_problem, make_unique_name, run_job, train_model, upload_dataset
from tests.support.serving import (
    FEATURES,
    SHOP,
    SHOPS,
    SPECS,
    build_linear_model_file,
    generate_sales,
    get_sales_model,
    predict_rows,
)


def test_model_detail_of_trained_model_has_inputs_and_reproducible_spec(client):
    model = client.get(f"/models/{get_sales_model(client, 'poisson')}").json()
    inputs = {model_input["name"]: model_input for model_input in model["inputs"]}
    assert inputs.keys() == {*FEATURES, "hours"}
    assert inputs[SHOP]["levels"] == sorted(SHOPS)
    assert [name for name, model_input in inputs.items() if not model_input["nullable"]] == ["hours"]
    assert (model["aliases"], model["version"], model["converged"]) == (["live"], 1, True)
    retrain_result = train_model(client, **model["spec"] | {"name": make_unique_name()})
    assert client.get(f"/models/{retrain_result['model_id']}").json()["theta"] == model["theta"]


def test_search_and_tree_routes_return_404_for_linear_model_and_data_for_tuned_tree(client):
    linear_name, tree_name = get_sales_model(client, "linear"), get_sales_model(client, "tree")
    assert_problem(client.get(f"/models/{linear_name}/search"), 404, "no_search")
    assert_problem(client.get(f"/models/{linear_name}/tree"), 404, "not_a_tree")
    search = client.get(f"/models/{tree_name}/search").json()
    assert search["best"] in search["candidates"]
    stump = client.get(f"/models/{tree_name}/tree", params={"max_depth": 1}).json()
    assert (len(stump["nodes"]), len(stump["rules"])) == (3, 2)
    assert client.get(f"/models/{linear_name}/history").json().keys() == {
        "epoch",
        "cost",
        "validation",
        "best_epoch",
    }


def test_model_list_after_dataset_deletion_is_still_filtered_and_sorted(per_database_client):
    table, name = generate_sales(200, 11), make_unique_name()
    dataset_id = upload_dataset(per_database_client, table.write_csv())["id"]
    model_ids = [
        train_model(
            per_database_client,
            dataset_id,
            "amount",
            name=name,
            features=["temp"],
            model={"penalty": "ridge", "lambda": penalty_strength},
        )["model_id"]
        for penalty_strength in (10, 0.001, 1000, 1)
    ]
    initial_response = predict_rows(per_database_client, model_ids[0], [{"temp": 3}])
    assert per_database_client.delete(f"/datasets/{dataset_id}").status_code == 204
    assert predict_rows(per_database_client, model_ids[0], [{"temp": 3}]) == initial_response

    def list_model_indices(**query):
        """List the models that match `query` over two pages, and return each model's index in `model_ids`."""
        first_page = per_database_client.get("/models", params=query | {"limit": 3}).json()
        last_page = per_database_client.get(
            "/models", params=query | {"cursor": first_page["next_cursor"]}
        ).json()
        assert last_page["next_cursor"] is None
        return [model_ids.index(summary["id"]) for summary in first_page["items"] + last_page["items"]]

    assert list_model_indices(dataset=dataset_id) == list_model_indices(name=name) == [3, 2, 1, 0]
    assert (
        list_model_indices(dataset=dataset_id, sort="rmse")
        == list_model_indices(name=name, sort="r2")
        == [1, 3, 0, 2]
    )
    assert_problem(per_database_client.get("/models", params={"sort": "luck"}), 422, expected_detail="rmse")
    assert_problem(
        per_database_client.get("/models", params={"sort": "mae", "cursor": model_ids[0]}),
        422,
        expected_detail="cursor",
    )


@pytest.mark.parametrize("kind", SPECS)
def test_export_imported_on_another_server_returns_identical_predictions(client, _postgres_server, kind):
    name, postgres_client, rows = (
        get_sales_model(client, kind),
        _postgres_server.client,
        generate_sales(50, 12).to_dicts(),
    )
    response = postgres_client.post("/models/import", content=client.get(f"/models/{name}/export").content)
    assert response.status_code == 201, response.text
    imported_model = response.json()
    assert response.headers["location"] == f"/api/v1/models/{imported_model['id']}"
    options = {"explain": True} | ({} if imported_model["classes"] else {"interval": 0.9})
    null_id_and_version = {"model_id": None, "version": None}
    assert (
        predict_rows(postgres_client, imported_model["id"], rows, **options) | null_id_and_version
        == predict_rows(client, name, rows, **options) | null_id_and_version
    )

    def get_coefficients(model):
        """Return the coefficient values of `model` by (term, class)."""
        return {
            (coefficient["term"], coefficient.get("class")): coefficient["value"]
            for coefficient in model["theta"]
        }

    assert get_coefficients(imported_model) == get_coefficients(client.get(f"/models/{name}").json())
    assert_problem(postgres_client.get(f"/models/{imported_model['id']}/history"), 404, "no_record")


def test_import_rejects_invalid_files_and_is_idempotent(per_database_client):
    name, valid_file = make_unique_name(), json.dumps(build_linear_model_file(1))
    for invalid_file in (
        valid_file[:-9],
        valid_file.replace("[[1, 1]]", "[[1]]"),
        valid_file.replace("[[1, 1]]", "[[1, NaN]]"),
        "[" * 9999,
        b"\x80",
    ):
        assert_problem(
            per_database_client.post("/models/import", content=invalid_file, params={"name": name}),
            422,
            "invalid_model",
        )
    for file_with_nul in (
        build_linear_model_file(1, "x\0"),
        build_linear_model_file(1) | {"outcome": {"target": "y\0"}},
    ):
        assert_problem(
            per_database_client.post("/models/import", json=file_with_nul), 422, "invalid_model", "U+0000"
        )
    idempotency_headers = {"Idempotency-Key": make_unique_name()}
    first_model, second_model = (
        per_database_client.post(
            "/models/import", content=valid_file, params={"name": name}, headers=idempotency_headers
        ).json()
        for _ in range(2)
    )
    assert (first_model["id"], first_model["version"]) == (second_model["id"], 1)


def run_sql(dialect, query, frame, request):
    """Load `frame` as the table "new rows" in a `dialect` database and return the result of `query`.

    `request` is pytest's fixture request, which starts Postgres only for that dialect.
    """
    if dialect == "duckdb":
        connection = duckdb.connect()
        connection.register("new rows", frame)
        return connection.execute(query).df()
    if dialect == "sqlite":
        connection = sqlite3.connect(":memory:")
        frame.to_sql("new rows", connection, index=False)
        return pd.read_sql(query, connection)
    engine = sa.create_engine(
        Database(request.getfixturevalue("postgres").create_database()).engine.url, poolclass=sa.NullPool
    )
    frame.to_sql("new rows", engine, index=False)
    with engine.connect() as connection:
        cursor = connection.connection.execute(query)
        return pd.DataFrame(cursor.fetchall(), columns=[column.name for column in cursor.description])


@pytest.mark.parametrize("dialect", ["sqlite", "postgres", "duckdb"])
@pytest.mark.parametrize("kind", ["poisson", "tree"])
def test_sql_export_in_each_dialect_matches_api_predictions(client, request, kind, dialect):
    name, table = get_sales_model(client, kind), generate_sales(200, 13)
    table = table.with_columns(table[SHOP].replace("plain", "it's new"), table["day"].scatter(5, None))
    expected = predict_rows(client, name, table.to_dicts())
    assert expected["warning_totals"].keys() == {"imputed", "unseen_category"}
    response = client.get(
        f"/models/{name}/export", params={"format": "sql", "dialect": dialect, "table": "new rows"}
    )
    frame = table.with_columns(pl.col("day").str.to_datetime()).to_pandas()
    result_frame = run_sql(dialect, response.raise_for_status().text, frame, request)
    np.testing.assert_allclose(result_frame["prediction"].astype(float), expected["predictions"], rtol=1e-9)


def test_export_with_sql_options_and_json_format_returns_422(client):
    response = client.get(f"/models/{get_sales_model(client, 'linear')}/export", params={"dialect": "sqlite"})
    assert_problem(response, 422, expected_detail="format=sql")


def test_models_from_comparison_have_candidate_labels(server):
    client, dataset = server.client, upload_dataset(server.client)["id"]
    candidates = [{"label": "only <wind>", "features": ["wind"]}]
    job = run_job(client, "compare", dataset=dataset, target="count", candidates=candidates)
    labels = {row["model_id"]: row["label"] for row in job["result"]["leaderboard"] if row["model_id"]}
    summaries = client.get("/models", params={"dataset": dataset}).json()["items"]
    assert {summary["id"]: summary["label"] for summary in summaries} == labels
    assert {model_id: client.get(f"/models/{model_id}").json()["label"] for model_id in labels} == labels
    assert "only &lt;wind&gt;" in server.root.get(f"/datasets/{dataset}").text
