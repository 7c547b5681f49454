"""Tests of dataset profiles, with pandas as the reference."""

import io
import operator

import numpy as np
import pandas as pd
import pytest

from app.core.process_pool import ProcessPool
from app.datasets import service
from app.datasets.profile.builder import build_profile
from app.datasets.tables import Dataset
from app.ingest.options import ReadOptions
from app.ingest.reader import read_file
from tests.support.api import assert_problem, upload_dataset


def fetch_profile(client, table, target=None):
    """Upload `table` (a DataFrame, or content for `upload_dataset`) and return its profile for `target`."""
    content = table
    if isinstance(table, pd.DataFrame):
        table.to_parquet(file := io.BytesIO())
        content = file.getvalue()
    url = f"/datasets/{upload_dataset(client, content)['id']}/profile"
    return client.get(url, params={"target": target} if target else {}).raise_for_status().json()


def get_flagged_columns(profile, flag):
    """Return the names of the columns whose association in `profile` has `flag`."""
    return {association["column"] for association in profile["associations"] if flag in association["flags"]}


@pytest.mark.parametrize(("file", "target"), [("kaggle_train.csv", "count"), ("hour.csv", "CNT")])
def test_profile_of_bike_data_ranks_and_flags_leaking_columns(client, public_data, file, target):
    profile = fetch_profile(client, public_data / "bike" / file, target)
    assert [association["column"] for association in profile["associations"][:2]] == ["registered", "casual"]
    assert get_flagged_columns(profile, "leak") == {"registered", "casual"}
    assert [note["code"] for note in profile["notes"]] == ["leak"]


def test_profile_of_titanic_flags_identifiers_and_no_leak(client, public_data):
    profile = fetch_profile(client, public_data / "tables" / "titanic_train.csv", "Survived")
    assert profile["associations"][0]["column"] == "Sex"
    assert (get_flagged_columns(profile, "identifier"), get_flagged_columns(profile, "leak")) == (
        {"PassengerId", "Name"},
        set(),
    )


@pytest.mark.parametrize("row_count", [2_000, 250_000])
def test_profile_statistics_match_pandas(client, row_count):
    """The larger `row_count` spans several row groups, and exceeds the sampling and exact counting limits."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    frame = pd.DataFrame(
        {"x": 1e9 + x, "with_missing": np.where(x > 1, np.nan, x + rng.normal(size=row_count))}
    )
    frame = frame.assign(
        die=rng.integers(1, 7, row_count), tag=rng.choice(["a", "b", "c"], row_count, p=[0.2, 0.7, 0.1])
    )
    profile = fetch_profile(client, frame)
    is_fully_sampled = profile["sampled_rows"] == row_count
    assert is_fully_sampled == (row_count == 2_000)
    assert [column["name"] for column in profile["columns"]] == list(frame)
    *numeric_columns, tag_column = profile["columns"]
    for column in numeric_columns:
        values = frame[column["name"]].dropna()
        assert (column["missing"], column["minimum"], column["maximum"]) == (
            row_count - len(values),
            min(values),
            max(values),
        )
        assert (column["mean"], column["std"]) == pytest.approx((values.mean(), values.std()), rel=1e-7)
        assert column["distinct"] == pytest.approx(
            values.nunique(), rel=0 if column["distinct_is_exact"] else 0.02
        )
        assert column["histogram"]["counts"] == np.histogram(values, column["histogram"]["edges"])[0].tolist()
        assert sum(column["histogram"]["counts"]) == len(values)
        assert column["quantiles"]["0.25"] == pytest.approx(
            values.quantile(0.25), rel=0, abs=1e-6 if is_fully_sampled else 0.02
        )
    assert [tuple(level.values()) for level in tag_column["levels"]] == list(
        frame["tag"].value_counts().items()
    )
    np.testing.assert_allclose(
        profile["correlation"]["values"],
        frame.corr(numeric_only=True),
        atol=1e-6 if is_fully_sampled else 0.02,
    )


@pytest.mark.parametrize("is_classification", [False, True])
def test_profile_ranks_nonlinear_and_categorical_features_above_noise(client, is_classification):
    rng = np.random.default_rng(1)
    nonlinear_feature, group = rng.uniform(-1, 1, 3_000), rng.integers(0, 3, 3_000)
    y = 4 * nonlinear_feature**2 + (group == 1) + 0.5 * rng.normal(size=3_000)
    frame = pd.DataFrame(
        {"noise": rng.normal(size=3_000), "many": [f"k{n}" for n in rng.integers(0, 500, 3_000)]}
    )
    frame = frame.assign(group=np.array(["p", "q", "r"])[group], curve=nonlinear_feature)
    profile = fetch_profile(
        client, frame.assign(y=pd.qcut(y, 3, ["low", "mid", "high"]) if is_classification else y), "y"
    )
    scores = {association["column"]: association["score"] for association in profile["associations"]}
    assert list(scores)[:2] == ["curve", "group"]
    assert max(scores["noise"], scores["many"]) < 0.03
    assert not get_flagged_columns(profile, "leak")
    if not is_classification:
        assert scores["curve"] == pytest.approx(np.var(4 * nonlinear_feature**2) / np.var(y), abs=0.02)


def test_profile_flags_log_of_target_and_its_multiplicands_as_leaks(client):
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(
        {"price": rng.uniform(1, 9, 200), "units": rng.integers(1, 9, 200), "z": rng.random(200)}
    )
    frame["y"] = frame["price"] * frame["units"]
    assert get_flagged_columns(fetch_profile(client, frame.assign(log=np.log(frame["y"])), "y"), "leak") == {
        "price",
        "units",
        "log",
    }


@pytest.mark.parametrize("target", ["empty", "same", "huge", "tag"])
def test_profile_of_degenerate_columns_returns_strict_json(client, target):
    profile = fetch_profile(
        client, "empty,same,huge,tag\n,1,1.7e308,a\n,1,-1.7e308,a\n,1,0,\n,1,5,a\n", target
    )
    assert [column["distinct"] for column in profile["columns"]] == [0, 1, 4, 1]
    assert [association["score"] for association in profile["associations"]] == [0, 0, 0]
    assert profile["columns"][2]["quantiles"]["0.5"] == 2.5


def test_profile_with_unknown_target_returns_422_with_suggestion(client):
    response = client.get(f"/datasets/{upload_dataset(client)['id']}/profile?target=cuont")
    assert_problem(response, 422, "unknown_column", "'count'")


@pytest.fixture
def stored_dataset(resources, tmp_path):
    """Store a table with the columns `id`, `x`, `copy` and `y` in `resources`, and return its descriptor."""
    csv_rows = "".join(f"{row},{row % 7},{row * row % 101},{row * row % 101}\n" for row in range(200))
    (tmp_path / "upload").write_text(f"id,x,copy,y\n{csv_rows}")
    result = read_file(tmp_path / "upload", ReadOptions(), tmp_path / "table", 1 << 20)
    resources.store.put_file("datasets/table.parquet", tmp_path / "table")
    return Dataset(id="ds_0", key="datasets/table.parquet", **vars(result)).to_stored_dataset()


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_profile_of_column_subset_ranks_and_flags_all_columns(resources, stored_dataset):
    full_profile = build_profile(resources.store, stored_dataset, "y", ["id", "x", "copy", "y"])
    subset_profile = build_profile(resources.store, stored_dataset, "y", ["x"])
    assert (
        subset_profile.columns == full_profile.columns[1:2]
        and subset_profile.associations == full_profile.associations
    )
    assert get_flagged_columns(subset_profile.model_dump(), "identifier") == {"id"}
    assert get_flagged_columns(subset_profile.model_dump(), "leak") == {"copy"}


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_profile_cache_over_entry_limit_evicts_oldest_profile(resources, stored_dataset, monkeypatch):
    monkeypatch.setattr(service, "_MAX_CACHED_PROFILE_ENTRIES", 14)  # a profile has 7 entries
    monkeypatch.setattr(service, "_profile_cache", {})
    monkeypatch.setattr(ProcessPool, "run_short_task", staticmethod(operator.call))  # start no process
    for target in ("x", "copy", "y"):
        service.get_profile(resources, stored_dataset, target)
    assert [profile.target for profile in service._profile_cache.values()] == ["copy", "y"]
