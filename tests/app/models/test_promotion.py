"""Tests that `promote: true` rejects a model whose target, task or classes differ from the live model's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.api import make_unique_name, run_job, train_model, upload_dataset
from tests.support.serving import build_linear_model_file

REGRESSION = {"target": "y"}
BINARY = {"target": "y", "classes": ["no", "yes"], "positive": 1}


def import_and_promote_model(client, name, target_encoding):
    """Import a version of `name` with `target_encoding` and `promote=true`; return the promotion decision."""
    model_file = build_linear_model_file(0) | {"outcome": target_encoding}
    if "classes" in target_encoding:
        model_file["estimator"] |= {"family": "binomial", "link": "logit"}
    response = client.post("/models/import", json=model_file, params={"name": name, "promote": True})
    assert response.status_code == 201, response.text
    return response.json()["promotion"]


def get_live_version(client, name):
    """Return the version number that `name`@live resolves to."""
    return client.get(f"/models/{name}").json()["version"]


@pytest.mark.parametrize(
    ("live_encoding", "new_encoding", "expected_reason"),
    [
        (REGRESSION, {"target": "z"}, "Its target is 'z', but the live version, 1, has 'y'."),
        (REGRESSION, BINARY, "Its task is classification, but the live version, 1, has regression."),
        (BINARY, REGRESSION, "Its task is regression, but the live version, 1, has classification."),
        (BINARY, BINARY | {"classes": [0, 1]}, "is [0, 1], but the live version, 1, has ['no', 'yes']."),
        (BINARY, BINARY | {"classes": ["yes", "no"]}, "Its list of classes is ['yes', 'no']"),
        (BINARY, BINARY | {"positive": 0}, "Its positive class is 'no', but the live version, 1, has 'yes'."),
    ],
)
def test_promotion_with_incompatible_target_encoding_is_rejected(
    client, live_encoding, new_encoding, expected_reason
):
    name = make_unique_name()
    import_and_promote_model(client, name, live_encoding)
    promotion = import_and_promote_model(client, name, new_encoding)
    assert not promotion["promoted"] and expected_reason in promotion["reason"]
    assert get_live_version(client, name) == 1


def test_promotion_with_different_threshold_and_target_letter_case_is_accepted(client):
    name = make_unique_name()
    import_and_promote_model(client, name, BINARY)
    assert import_and_promote_model(client, name, BINARY | {"target": "Y", "threshold": 0.3})["promoted"]
    assert get_live_version(client, name) == 2


def test_promotion_of_trained_model_with_different_target_is_rejected(client):
    name, dataset = make_unique_name(), upload_dataset(client)
    spec = {"name": name, "features": ["datetime"], "promote": True}
    train_model(client, dataset, "count", **spec)
    assert "Its target is 'temp'" in train_model(client, dataset, "temp", **spec)["promotion"]["reason"]
    assert get_live_version(client, name) == 1
    assert train_model(client, dataset, "count", **spec)["promotion"]["promoted"]


def test_promotion_over_release_0_1_0_model_requires_same_target(start_server, tmp_path):
    data_dir = shutil.copytree(Path(__file__).parents[2] / "releases/0.1.0/sqlite", tmp_path / "restored")
    recording = json.loads((data_dir / "answers.json").read_text())
    client = start_server(data_dir=data_dir, workers=0).client
    client.headers["Authorization"] = f"Bearer {recording['key']}"
    assert recording["exports"]
    for name, model_file in recording["exports"].items():
        assert "Its target is 'y'" in import_and_promote_model(client, name, REGRESSION)["reason"]
        response = client.post("/models/import", json=model_file, params={"name": name, "promote": True})
        assert response.json()["promotion"]["promoted"], response.text


def upload_orders(client, shops=("1", "2", "3"), flags=("0", "1"), labels=("nein", "ja")):
    """Upload 300 rows whose target `y` depends on `x`, `shop` and `flag`, and return the dataset's id.

    `shops`, `flags` and `labels` are the levels of `shop`, `flag` and `y`.
    """
    rng = np.random.default_rng(0)
    x, shop, flag = rng.normal(size=300), rng.integers(3, size=300), rng.integers(2, size=300)
    y = np.digitize(2 * x + 2 * (shop == 1) - flag + rng.logistic(size=300), [0, 2][: len(labels) - 1])
    columns = {"x": x, "shop": np.take(shops, shop), "flag": np.take(flags, flag), "y": np.take(labels, y)}
    return upload_dataset(client, pd.DataFrame(columns).to_csv(index=False))["id"]


@pytest.mark.parametrize(
    ("kind", "spec"),
    [("train", {}), ("compare", {"candidates": [{"label": "a"}, {"label": "b", "exclude": ["x"]}]})],
)
@pytest.mark.parametrize("flags", [[("0", "1"), ("false", "true")], [("false", "true"), ("0", "1")]])
def test_retraining_with_promotion_inherits_live_positive_class_and_input_types(client, kind, spec, flags):
    name, (live_flags, new_flags) = make_unique_name(), flags
    live_dataset = upload_orders(client, shops=("1", "2", "online"), flags=live_flags)
    train_model(client, live_dataset, "y", name=name, model={"positive_class": "nein"})
    request_body = {"rows": [{"x": 0.5, "shop": shop, "flag": True} for shop in ("1", "2")]}
    expected = client.post(f"/models/{name}/predict", json=request_body).raise_for_status().json()

    dataset = upload_orders(client, flags=new_flags)
    job = run_job(client, kind, dataset=dataset, target="y", name=name, promote=True, **spec)
    assert job["result"]["promotion"]["promoted"], job
    actual = client.post(f"/models/{name}/predict", json=request_body).json()
    assert actual["version"] == 2
    assert actual["probabilities"] == [pytest.approx(row) for row in expected["probabilities"]]


@pytest.mark.parametrize(
    ("labels", "spec", "expected_reason"),
    [
        (("nein", "ja"), {"model": {"positive_class": "ja"}}, "positive class"),
        (("nein", "ja"), {"default_positive_class": None}, "positive class"),
        (("nein", "ja"), {"input_types": {}}, "shop (as a number)"),
        (("nein", "ja"), {"derive": {"root": "sqrt(shop)"}}, "shop (as a number)"),
        (("a", "b"), {}, "list of classes"),
        (("nein", "ja", "offen"), {}, "list of classes"),
    ],
)
def test_retraining_with_incompatible_classes_or_input_types_is_not_promoted(
    client, labels, spec, expected_reason
):
    name, live_dataset = make_unique_name(), upload_orders(client, shops=("1", "2", "online"))
    train_model(client, live_dataset, "y", name=name, model={"positive_class": "nein"})
    result = train_model(client, upload_orders(client, labels=labels), "y", name=name, promote=True, **spec)
    assert expected_reason in result["promotion"]["reason"]


def test_retraining_without_override_inherits_live_categorical_columns(client):
    name, dataset = make_unique_name(), upload_orders(client)
    for spec in ({"categorical": ["shop"]}, {}, {"categorical": []}):
        train_model(client, dataset, "y", name=name, **spec)
    terms = [
        [coefficient["term"] for coefficient in client.get(f"/models/{name}@{version}").json()["theta"]]
        for version in (1, 2, 3)
    ]
    assert terms[0] == terms[1] and "shop" not in terms[1] and "shop" in terms[2]
