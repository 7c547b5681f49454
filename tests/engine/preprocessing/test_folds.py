"""Tests of fold assignment for each validation kind."""

import numpy as np
import pytest

from engine.core.errors import EngineError
from engine.data.table import Column
from engine.preprocessing.folds import assign_folds, rank_keys
from engine.spec.splits import Holdout, KFold, Predefined, TimeOrdered


def get_test_masks(assignment):
    """Return the row mask of each split's test set."""
    assert assignment.splits
    return [np.isin(assignment.fold_id, split.test) for split in assignment.splits]


def get_train_masks(assignment):
    """Return the row mask of each split's training set."""
    return [np.isin(assignment.fold_id, split.train) for split in assignment.splits]


def test_assign_folds_k_fold_is_balanced_and_deterministic_per_seed():
    assignment, same_seed_assignment, different_seed_assignment = (
        assign_folds(KFold(), 103, None, None, seed) for seed in (1, 1, 2)
    )
    assert sorted(row_mask.sum() for row_mask in get_test_masks(assignment)) == [20, 20, 21, 21, 21]
    np.testing.assert_array_equal(get_train_masks(assignment), np.logical_not(get_test_masks(assignment)))
    np.testing.assert_array_equal(assignment.fold_id, same_seed_assignment.fold_id)
    assert (assignment.fold_id != different_seed_assignment.fold_id).mean() > 0.5


@pytest.mark.parametrize("validation", [KFold(), Holdout()])
def test_assign_folds_with_classes_preserves_class_proportions(validation):
    classes = Column.from_values(np.random.default_rng(0).permutation(["a"] * 885 + ["b"] * 10 + ["c"] * 105))
    for row_mask in get_test_masks(assign_folds(validation, 1000, classes, None, 0)):
        assert np.bincount(classes.values[row_mask]).tolist() == [177, 2, 21]


@pytest.mark.parametrize("validation", [KFold(group="g"), Holdout(group="g")])
def test_assign_folds_with_grouped_validation_has_disjoint_train_and_test_groups(validation):
    rng = np.random.default_rng(0)
    groups = rng.integers(40, size=500)
    classes = Column.from_values(np.where(groups < 5, "rare", "common"))
    assignment = assign_folds(validation, 500, classes, Column.from_values(groups), 0)
    for train_mask, test_mask in zip(get_train_masks(assignment), get_test_masks(assignment), strict=True):
        assert len(set(groups[test_mask])) == 8
        assert not set(groups[train_mask]) & set(groups[test_mask])
        assert (groups[test_mask] < 5).any()


@pytest.mark.parametrize("time_values", [np.arange(60), np.arange(60) // 7, np.minimum(np.arange(60), 3)])
def test_assign_folds_time_ordered_trains_on_all_earlier_rows(time_values):
    time_values = np.random.default_rng(0).permutation(time_values)
    assignment = assign_folds(TimeOrdered(column="t", folds=3), 60, None, Column.from_values(time_values), 0)
    assert len(assignment.splits) == 3
    for train_mask, test_mask in zip(get_train_masks(assignment), get_test_masks(assignment), strict=True):
        np.testing.assert_array_equal(train_mask, time_values < time_values[test_mask].min())
    assert get_test_masks(assignment)[-1][time_values.argmax()]


def test_assign_folds_predefined_creates_one_fold_per_column_value():
    keys = Column.from_values([3, 7, 3, 9, 7, 9])
    k_fold_assignment = assign_folds(Predefined(column="f"), 6, None, keys, 0)
    assert [np.flatnonzero(row_mask).tolist() for row_mask in get_test_masks(k_fold_assignment)] == [
        [0, 2],
        [1, 4],
        [3, 5],
    ]
    holdout_assignment = assign_folds(Predefined(column="f", holdout="7.0"), 6, None, keys, 0)
    assert [np.flatnonzero(row_mask).tolist() for row_mask in get_test_masks(holdout_assignment)] == [[1, 4]]


@pytest.mark.parametrize(
    ("validation", "classes", "keys", "code", "message"),
    [
        (KFold(), ["a"] * 5 + ["b"] * 4 + ["odd"], None, "class_too_rare", "'odd' has 1 row,"),
        (KFold(group="g"), None, [1, 2] * 5, "too_few_groups", "'g' has 2"),
        (TimeOrdered(column="t"), None, [1, 2] * 5, "too_few_rows", "'t' has 2"),
        (Predefined(column="f"), None, [1] * 10, "invalid_folds", "has 1"),
        (Predefined(column="f", holdout="test"), None, ["a", "b"] * 5, "unknown_level", "'a', 'b'"),
    ],
)
def test_assign_folds_with_infeasible_validation_raises_error_with_expected_code(
    validation, classes, keys, code, message
):
    with pytest.raises(EngineError, match=message) as error:
        assign_folds(
            validation, 10, classes and Column.from_values(classes), keys and Column.from_values(keys), 0
        )
    assert error.value.code == code


@pytest.mark.parametrize("row_selection", [slice(None), np.arange(60) < 10])
def test_rank_keys_with_unused_levels_matches_numpy_unique(row_selection):
    codes = 2 * np.random.default_rng(0).integers(15, size=60, dtype=np.int32)
    distinct_codes, expected_ranks = np.unique(codes[row_selection], return_inverse=True)
    for keys in (Column("category", codes, tuple(map(str, range(40)))), Column.from_values(codes)):
        ranks, distinct_count = rank_keys(keys, row_selection)
        assert distinct_count == len(distinct_codes)
        np.testing.assert_array_equal(ranks[row_selection], expected_ranks)
