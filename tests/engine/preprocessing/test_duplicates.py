"""Tests that duplicate rows share a fold, and that coincidental duplicates in discrete data don't."""

import numpy as np
import pandas as pd
import pytest

from engine.core.progress import ignore_progress
from engine.data.shards import DataSource
from engine.data.table import Table
from engine.experiments.comparison import compare_candidates
from engine.experiments.spec import CompareSpec
from engine.preprocessing import duplicates
from engine.preprocessing.context import prepare_training
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.shards import make_remote_shards


def make_noise_columns(row_count=200, is_classification=False):
    """Return independent columns: a float with missing values, an integer, a category and the target `y`."""
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(2, row_count))
    return {
        "x": np.where(x > 2, np.nan, x),
        "count": rng.integers(500, size=row_count),
        "shop": rng.choice(list("abcd"), row_count),
        "y": y > 1 if is_classification else y,
    }


def repeat_rows(columns, repeat_counts):
    """Return `columns` shuffled, with row i repeated `repeat_counts[i]` times."""
    indices = np.random.default_rng(2).permutation(np.repeat(np.arange(len(columns["y"])), repeat_counts))
    return {name: values[indices] for name, values in columns.items()}


def prepare_fold_assignment(columns, **spec):
    """Return the fold assignment for the target `y` of `columns`, a dict of arrays or a `DataSource`."""
    source = DataSource.from_table(Table.from_arrays(columns)) if isinstance(columns, dict) else columns
    return prepare_training(source, TrainingSpec(target="y", **spec), ignore_progress).fold_assignment


def assert_duplicates_grouped(columns, assignment):
    """Assert that the fold `assignment` counts the duplicate rows of `columns`, and puts them in one fold."""
    frame = pd.DataFrame(columns)
    assert assignment.duplicate_count == frame.duplicated().sum() > 0
    np.testing.assert_array_equal(frame.assign(fold=assignment.fold_id).duplicated(), frame.duplicated())


def test_train_model_on_repeated_noise_scores_no_better_than_baseline():
    columns = repeat_rows(make_noise_columns(), 4) | {"id": np.arange(800)}
    spec = TrainingSpec(target="y", model={"kind": "tree"})
    record = train_model(Table.from_arrays(columns), spec).record
    messages = {diagnostic.code: diagnostic.message for diagnostic in record.diagnostics}
    assert record.metrics.validation["r2"] < 0.02
    assert "600 of 800" in messages["duplicate_rows"] and "no_better_than_baseline" in messages

    ungrouped_spec = TrainingSpec.model_validate(record.spec.model_dump(exclude={"group_duplicates"}))
    assert train_model(Table.from_arrays(columns), ungrouped_spec).record.metrics.validation["r2"] > 0.9


@pytest.mark.parametrize("validation", [{"kind": "kfold"}, {"kind": "holdout"}])
@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.parametrize("counts", [2, 15, [2] + [1] * 199, np.arange(200) % 4 + 1], ids=list("abcd"))
def test_folds_repeated_rows_are_grouped_and_counted(validation, is_classification, counts):
    columns = repeat_rows(make_noise_columns(is_classification=is_classification), counts)
    assert_duplicates_grouped(columns, prepare_fold_assignment(columns, validation=validation))


def test_folds_oversampled_class_is_grouped_and_stratified():
    columns = make_noise_columns(is_classification=True)
    columns = repeat_rows(columns, np.where(columns["y"], 6, 1))
    assignment = prepare_fold_assignment(columns)
    assert_duplicates_grouped(columns, assignment)
    assert np.ptp(np.bincount(assignment.fold_id[columns["y"]])) <= 6


@pytest.mark.parametrize("column_count", [1, 20])
def test_folds_duplicate_rows_with_one_float_or_many_boolean_columns_share_fold(column_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(column_count, 150))
    columns = {f"x{index}": column > 0 if column_count > 1 else column for index, column in enumerate(values)}
    columns = repeat_rows(columns | {"y": rng.random(150) < 0.5}, 3)
    assert_duplicates_grouped(columns, prepare_fold_assignment(columns))


def make_independent_rows(scenario):
    """Return 2,000 independent rows by column, many of which are duplicates by coincidence.

    `scenario` names the distribution of the columns, such as "counts" or "zero_inflated".
    """
    rng = np.random.default_rng(3)
    a, b, c = rng.integers(6, size=(3, 2000))
    store, noise = rng.integers(300, size=2000), rng.logistic(size=2000)
    one_hot = {f"x{index}": column for index, column in enumerate(np.hstack(np.eye(6)[[a, b, c]]).T)}
    is_active = rng.random(2000) < 0.6
    return {
        "classes": {"a": a, "b": b, "c": c, "y": a - b + noise > 0},
        "counts": {"a": a, "b": b, "y": rng.poisson(1 + a)},
        "exact": {"a": a, "b": b, "c": c, "y": (a + b + c) % 2},
        "one_hot": one_hot | {"y": 2 * (a - b) + noise > 0},
        "store_attributes": {"area": rng.random(300)[store], "y": rng.normal(size=300)[store] + noise > 0},
        "zero_inflated": {"x": rng.random(2000) * is_active, "y": noise * is_active},
    }[scenario]


@pytest.mark.parametrize(
    "name", ["classes", "counts", "exact", "one_hot", "store_attributes", "zero_inflated"]
)
def test_folds_coincidental_duplicates_are_not_grouped(name):
    columns = make_independent_rows(name)
    assert pd.DataFrame(columns).duplicated().mean() > 0.3
    np.testing.assert_array_equal(
        prepare_fold_assignment(columns).fold_id,
        prepare_fold_assignment(columns, group_duplicates=False).fold_id,
    )


def test_folds_split_duplicates_across_two_folds_if_they_are_the_only_rows_of_a_class():
    columns = make_noise_columns() | {"y": np.array(["rare"] + ["a", "b"] * 99 + ["a"])}
    columns = repeat_rows(columns, 2)
    assignment = prepare_fold_assignment(columns)
    assert assignment.duplicate_count == 199
    assert len(set(assignment.fold_id[columns["y"] == "rare"])) == 2


@pytest.mark.parametrize("max_screened_rows", [duplicates.MAX_SCREENED_ROWS, 100])
def test_folds_of_streamed_shards_with_different_level_codes_match_one_shard(max_screened_rows, monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_SCREENED_ROWS", max_screened_rows)
    columns = repeat_rows(make_noise_columns(), 3)
    tables = [
        Table.from_arrays({name: values[start_index : start_index + 7] for name, values in columns.items()})
        for start_index in range(0, 600, 7)
    ]

    def select_columns(names):
        """Return the shards with only the columns `names`."""
        return make_remote_shards(
            [Table({name: table[name] for name in names}, table.row_count) for table in tables]
        )

    assignment = prepare_fold_assignment(
        DataSource(Table.from_arrays(columns).get_schema(), select_columns(columns), select_columns)
    )
    assert_duplicates_grouped(columns, assignment)
    np.testing.assert_array_equal(assignment.fold_id, prepare_fold_assignment(columns).fold_id)


def test_comparison_candidates_with_different_duplicates_share_folds():
    columns = repeat_rows(make_noise_columns(), 3) | {"loaded_at": np.random.default_rng(0).random(600)}
    candidates = [{"label": "all"}, {"label": "tree", "exclude": ["loaded_at"], "model": {"kind": "tree"}}]
    models = compare_candidates(
        Table.from_arrays(columns), CompareSpec(target="y", candidates=candidates)
    ).models
    assert models["all"].record.metrics.baseline == models["tree"].record.metrics.baseline
    assert models["tree"].record.metrics.validation["r2"] < 0.02
