"""Text columns through the service: upload, defaults, pages and exports."""

import polars as pl

from tests.support.api import assert_problem, make_unique_name, train_model, upload_dataset
from tests.support.documents import generate_reviews


def upload_reviews(client, column_names):
    """Upload the columns `column_names` of 200 generated reviews, and return the dataset."""
    columns = generate_reviews(200)
    return upload_dataset(
        client, pl.DataFrame({name: columns[name].tolist() for name in column_names}).write_csv()
    )


def test_model_with_only_text_feature_renders_pages_and_exports_only_json(client):
    dataset = upload_reviews(client, ["review", "liked"])
    profile = client.get(f"/datasets/{dataset['id']}/profile").json()
    assert [column["prose"] for column in profile["columns"]] == [True, False]
    path = f"/models/{train_model(client, dataset, 'liked')['model_id']}"
    assert [(column["is_text"], column["typical"]) for column in client.get(path).json()["inputs"]] == [
        (True, None)
    ]
    (axis,) = client.get(f"{path}/terms").json()["terms"][0]["axes"]
    assert "not great" in axis["levels"] and len(axis["idf"]) == len(axis["levels"])
    assert "review:not great" in client.get(f"{path}/report").raise_for_status().text
    assert "<textarea data-path" in client.get(client.base_url.join(path)).raise_for_status().text
    evaluation = client.post(f"{path}/evaluate", json={"dataset": dataset["id"]}).raise_for_status().json()
    assert evaluation["metrics"]["auc"] > 0.95
    for file_format in ("sql", "xlsx", "onnx"):
        response = client.get(f"{path}/export", params={"format": file_format})
        assert_problem(response, 422, "not_exportable", "the words of 'review'")
    imported_model = client.post("/models/import", content=client.get(f"{path}/export").content).json()
    request_kwargs = {"content": 'review\n"Not,\nawful!"\n', "headers": {"Content-Type": "text/csv"}}
    assert client.post(f"/models/{imported_model['id']}/predict", **request_kwargs).json()["predictions"] == [
        "true"
    ]
    response = client.post(
        "/jobs/train", json={"dataset": dataset["id"], "target": "liked", "model": {"kind": "tree"}}
    )
    assert_problem(response, 422, "no_features", "only `linear`")


def test_train_with_live_model_inherits_text_columns(client):
    dataset = upload_reviews(client, ["review", "price", "rating"])
    for live_text_columns in ([], ["review"]):
        name = make_unique_name()
        version = train_model(client, dataset, "rating", name=name, text=live_text_columns)["version"]
        client.put(f"/models/{name}/aliases/live", json={"version": version}).raise_for_status()
        model_id = train_model(client, dataset, "rating", name=name)["model_id"]
        assert client.get(f"/models/{model_id}").json()["spec"]["text"] == live_text_columns
