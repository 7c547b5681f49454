"""The reason codes and contributions of a batch job with `explain`, for every model kind."""

import io

import numpy as np
import polars as pl
import pytest

from app.predictions.batch_explanations import build_explanation_columns, list_explanation_names
from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support import api
from tests.support.documents import generate_reviews


@pytest.mark.parametrize("target", ["rating", "grade"])
@pytest.mark.parametrize("kind", ["linear", "tree", "additive", "boosting"])
def test_explanation_columns_for_each_model_kind_rank_inputs_and_sum_to_score(kind, target):
    columns, rng = generate_reviews(150), np.random.default_rng(0)
    inputs = {
        "signal": columns["rating"] + rng.normal(0, 0.3, 150),
        "price": columns["price"],
        "shop": columns["shop"],
    }
    table = Table.from_arrays(inputs | {"y": columns[target]})
    spec = TrainingSpec.model_validate({"target": "y", "model": {"kind": kind}, "validation": {"folds": 2}})
    predictor = train_model(table, spec).predictor
    predictions = predictor.predict(table, explain=True)
    names = list_explanation_names(predictor, 5)
    frame = pl.DataFrame(dict(zip(names, build_explanation_columns(predictions, 5), strict=True)))
    assert ("path" in names) == (kind == "tree") and "reason_3" in names and "reason_4" not in names
    assert frame["reason_1"].mode().to_list() == ["signal"]
    scores = predictions.contributions.scores
    for row, score in zip(
        frame.to_dicts(), scores if target == "rating" else scores.max(axis=1), strict=True
    ):
        contributions = {name: row[f"contribution_{name}"] for name in inputs}
        assert row["baseline"] + sum(contributions.values()) == pytest.approx(score, abs=1e-9)
        expected = [
            pair if pair[1] else (None, None)
            for pair in sorted(contributions.items(), key=lambda pair: -abs(pair[1]))
        ]
        assert [(row[f"reason_{rank}"], row[f"reason_{rank}_contribution"]) for rank in (1, 2, 3)] == expected


def test_batch_explain_text_model_matches_online_explanations(client):
    frame = pl.DataFrame({name: list(values) for name, values in generate_reviews(200).items()})
    frame = frame.select("review", "price", "shop", "grade")
    model_id = api.train_model(client, api.upload_dataset(client, frame.write_csv()), "grade")["model_id"]
    prediction_frame = frame.head(20).with_columns(pl.Series("shop", ["east", *["west"] * 19]))
    options = {"explain": True, "strict": True, "on_error": "null"}
    dataset_id = api.upload_dataset(client, prediction_frame.write_csv())["id"]
    job = api.run_job(client, "predict", model=model_id, dataset=dataset_id, prefix="m_", **options)
    output = pl.read_csv(io.BytesIO(client.get(f"/jobs/{job['id']}/output").content))
    assert output.columns == job["result"]["columns"]
    failed_row, *scored_rows = output.to_dicts()
    assert [name for name, value in failed_row.items() if value] == ["m_errors"]
    online_response = client.post(
        f"/models/{model_id}/predict", json={"rows": prediction_frame.to_dicts()}, params=options
    ).json()
    for row, explanation in zip(scored_rows, online_response["explanations"][1:], strict=True):
        class_index = online_response["classes"].index(row["m_prediction"])
        assert row["m_contribution_review"] == explanation["contributions"]["review"][class_index]
        assert set(row["m_words_review"].split("; ")) == {
            f"{word}: {values[class_index]:+.3g}" for word, values in explanation["words"]["review"].items()
        }
