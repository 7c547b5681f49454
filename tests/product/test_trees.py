"""End-to-end tests of decision trees."""

from tests.support.api import RENTALS, run_job, train_model, upload_dataset


def test_tree_of_depth_2000_is_stored_exported_and_served(client):
    # With alternating classes, every best split separates a single row, which maximizes the depth.
    x_values = [row_index * 1.5 for row_index in range(2_001)]
    labels = [("even", "odd")[row_index % 2] for row_index in range(2_001)]
    dataset = upload_dataset(
        client, "x,y\n" + "".join(f"{x},{y}\n" for x, y in zip(x_values, labels, strict=True))
    )
    spec = {"features": ["x"], "model": {"kind": "tree", "prune": 0}, "validation": {"kind": "none"}}
    model_path = f"/models/{train_model(client, dataset, 'y', **spec)['model_id']}"

    tree = client.get(f"{model_path}/tree").json()
    assert (tree["depth"], len(tree["rules"])) == (2_000, 2_001)
    assert max(map(len, tree["rules"])) < 100
    assert (
        client.post(f"{model_path}/predict", json={"columns": {"x": x_values}}).json()["predictions"]
        == labels
    )
    explanation_response = client.post(
        f"{model_path}/predict?explain=true", json={"rows": [{"x": 0}, {"x": 3_000}]}
    ).json()
    assert max(len(explanation["path"]) for explanation in explanation_response["explanations"]) == 2_000

    imported_model = client.post("/models/import", json=client.get(f"{model_path}/export").json()).json()
    response = client.post(f"/models/{imported_model['id']}/predict", json={"columns": {"x": x_values}})
    assert response.json()["predictions"] == labels


def test_default_tree_on_adult_exceeds_85_percent_accuracy(client, public_data):
    dataset = upload_dataset(client, public_data / "tables" / "adult.csv")
    assert (
        train_model(client, dataset, "class", model={"kind": "tree"})["metrics"]["validation"]["accuracy"]
        > 0.85
    )


def test_curve_job_over_max_depth_returns_decreasing_training_error(client):
    dataset = upload_dataset(client, RENTALS)["id"]
    result = run_job(client, "curve", dataset=dataset, target="count", vary="max_depth", values=[1, 3])[
        "result"
    ]
    assert result["values"] == [1, 3]
    assert result["train"][1] < result["train"][0]
