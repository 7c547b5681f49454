"""Tests of tree growth, against scikit-learn and exhaustive searches."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from engine.core.errors import EngineError
from engine.data.design_matrix import DesignMatrix
from engine.data.shards import DataSource, MemoryShards
from engine.data.table import Table
from engine.estimators.tree.grower import sort_columns
from engine.estimators.tree.splitter import MISSING_RANK, RANK_SHIFT, ROW_MASK
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model
from tests.support.trees import find_leaves, fit_tree, predict_expected_values


def make_numeric_data_and_reference(criterion, class_count, row_count=2_000, has_missing=False):
    """Return (features `x`, target `y`, dict of their columns, unfitted scikit-learn tree).

    The tree uses `criterion`. `y` has `class_count` classes, or is numeric if that is 0. With `has_missing`,
    `x` contains NaN.
    """
    rng = np.random.default_rng(class_count)
    # scikit-learn rounds to float32.
    x = rng.normal(size=(row_count, 5)).astype(np.float32).astype(np.float64)
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] / 2 + rng.normal(size=row_count) / 2
    if class_count:
        y = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count))
    if has_missing:
        x[(rng.random(x.shape) < 0.15) | ((x > 1) & (rng.random(x.shape) < 0.5))] = np.nan
    reference = (DecisionTreeClassifier if class_count else DecisionTreeRegressor)(
        criterion=criterion, random_state=0
    )
    return x, y, {f"x{j}": x[:, j] for j in range(5)} | {"y": y}, reference


def is_same_partition(actual, expected):
    """Return whether the leaf IDs `actual` and `expected` group the rows identically."""
    return len(set(actual)) == len(set(expected)) == len(set(zip(actual, expected, strict=True)))


CRITERIA = [("squared_error", 0), ("gini", 2), ("gini", 4), ("entropy", 2), ("entropy", 3)]


@pytest.mark.parametrize(("criterion", "class_count"), CRITERIA)
@pytest.mark.parametrize("scenario", ["default", "weights", "missing", "min_leaf"])
def test_tree_partition_matches_scikit_learn(criterion, class_count, scenario):
    x, y, columns, reference = make_numeric_data_and_reference(
        criterion, class_count, has_missing=scenario == "missing"
    )
    weights = np.random.default_rng(1).uniform(0.1, 3, len(y)) if scenario == "weights" else None
    min_leaf = 150 if scenario == "min_leaf" else 1
    reference.set_params(max_depth=3, min_samples_leaf=min_leaf).fit(x, y, sample_weight=weights)
    columns, spec = (columns, {}) if weights is None else (columns | {"w": weights}, {"weights": "w"})
    result = fit_tree(columns, spec, criterion=criterion, max_depth=3, min_leaf=min_leaf)
    assert is_same_partition(find_leaves(result, columns), reference.apply(x))


def test_regression_tree_predictions_and_importances_match_scikit_learn():
    x, y, columns, reference = make_numeric_data_and_reference("squared_error", 0)
    reference.set_params(max_depth=4, min_samples_leaf=20).fit(x, y)
    result = fit_tree(columns, max_depth=4, min_leaf=20)
    x_new = np.random.default_rng(5).normal(size=(3_000, 5))
    assert predict_expected_values(result, {f"x{j}": x_new[:, j] for j in range(5)}) == pytest.approx(
        reference.predict(x_new)
    )
    importances = [result.record.importances.get(f"x{j}", 0) for j in range(5)]
    assert importances == pytest.approx(reference.feature_importances_)


@pytest.mark.parametrize("criterion", ["error", "gini", "entropy"])
@pytest.mark.parametrize("values", [[0, 1], ["no", "yes"]])
def test_tree_with_zero_gain_root_split_fits_xor(criterion, values):
    a, b = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    columns = {"a": np.array(values)[a], "b": np.array(values)[b], "y": a ^ b}
    result = fit_tree(columns, criterion=criterion)
    # Each leaf predicts (positive count + prior) / (row count + 1).
    assert predict_expected_values(result, columns).tolist() == [0.25, 0.75, 0.75, 0.25]


def test_tree_on_play_tennis_classifies_every_row_correctly(public_data):
    frame = pd.read_csv(public_data / "tables" / "play_tennis.csv").rename(columns={"PlayTennis": "y"})
    columns = {name: values.to_numpy(object) for name, values in frame.items()}
    result = fit_tree(columns, criterion="error")
    assert ((predict_expected_values(result, columns) > 0.5) == (columns["y"] == "Yes")).all()


@pytest.mark.parametrize("seed", range(5))
def test_split_with_error_criterion_minimises_misclassifications(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=200).round(1)
    y = np.digitize(x + rng.normal(size=200), [-0.5, 1])

    def count_misclassified_rows(is_left):
        """Count the rows that differ from their child's majority class under the split `is_left`."""
        return sum(
            len(child_targets) - np.bincount(child_targets).max()
            for child_targets in (y[is_left], y[~is_left])
        )

    leaves = find_leaves(fit_tree({"x": x, "y": y}, criterion="error", max_depth=1), {"x": x})
    assert count_misclassified_rows(leaves == leaves[0]) == min(
        count_misclassified_rows(x <= threshold) for threshold in np.unique(x)[:-1]
    )


@pytest.mark.parametrize("seed", range(6))
def test_categorical_split_matches_exhaustive_subset_search(seed):
    rng = np.random.default_rng(seed)
    level_indices = rng.integers(7, size=300)
    y = rng.normal(size=7)[level_indices] + rng.normal(size=300)
    y = (y > np.median(y)) * 1.0 if seed % 2 else y
    columns = {"color": np.array([*"abcdef", None], dtype=object)[level_indices], "y": y}

    def compute_split_squared_error(is_left):
        """Return the total squared error of both children of the split `is_left`."""
        return sum(child_targets.var() * len(child_targets) for child_targets in (y[is_left], y[~is_left]))

    leaves = find_leaves(fit_tree(columns, max_depth=1), columns)
    subsets = (subset for subset_size in (1, 2, 3) for subset in combinations(range(7), subset_size))
    assert compute_split_squared_error(leaves == leaves[0]) == pytest.approx(
        min(compute_split_squared_error(np.isin(level_indices, subset)) for subset in subsets)
    )


def test_predict_unseen_or_missing_value_follows_larger_child():
    color = np.array(["red"] * 10 + ["blue"] * 30)
    categorical_result = fit_tree({"color": color, "y": (color == "red") * 5.0}, criterion="squared_error")
    assert predict_expected_values(
        categorical_result, {"color": np.array(["teal", None, "red"], dtype=object)}
    ).tolist() == [
        0,
        0,
        5,
    ]
    x = np.repeat([0.5, 2.5], [30, 10])
    numeric_result = fit_tree({"x": x, "y": x}, criterion="squared_error")
    assert predict_expected_values(numeric_result, {"x": [np.nan, 1.5, 1.51]}).tolist() == [0.5, 0.5, 2.5]


@pytest.mark.parametrize(
    "pair", [(1.0, np.nextafter(1.0, 2)), (1e308, 1.7e308), (-5e-324, 0.0), (3.0, np.nan)]
)
def test_split_threshold_separates_adjacent_or_extreme_floats(pair):
    columns = {"x": np.tile(pair, 20), "y": np.tile([1.0, 2.0], 20)}
    result = fit_tree(columns, {"features": ["x"]}, criterion="squared_error")
    assert predict_expected_values(result, columns).tolist() == columns["y"].tolist()


@pytest.mark.parametrize("origin", [0.0, -1.0, 1.7e9, -1e15, 1e300])
def test_sort_columns_nearly_equal_values_have_exact_ranks(origin):
    rng = np.random.default_rng(0)
    values = origin + rng.integers(-500, 500, 3_000) * np.spacing(origin)
    values[rng.integers(3_000, size=100)] = np.tile([np.nan, -np.nan, 0.0, -0.0], 25)
    for column in (values, values[~np.isnan(values)]):
        (entries,) = sort_columns(DesignMatrix(len(column), [column]))
        row_indices, ranks = entries & ROW_MASK, entries >> RANK_SHIFT
        expected_ranks = np.where(np.isnan(column), MISSING_RANK, np.unique(column, return_inverse=True)[1])
        assert sorted(row_indices) == list(range(len(column)))
        assert ranks.tolist() == sorted(expected_ranks) == expected_ranks[row_indices].tolist()


def make_mixed_columns(row_count=600):
    """Return a numeric and a categorical feature, both with missing values, and a numeric target `y`."""
    rng = np.random.default_rng(0)
    x = np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count).round(1))
    color = rng.choice(np.array([*"abcde", None], dtype=object), row_count)
    return {"x": x, "color": color, "y": np.nan_to_num(x) + (color == "a") + rng.normal(size=row_count)}


def test_find_leaves_single_row_matches_batch():
    columns = make_mixed_columns()
    result = fit_tree(columns)
    single_row_leaves = [
        find_leaves(result, {name: values[[row_index]] for name, values in columns.items()})[0]
        for row_index in range(100)
    ]
    assert single_row_leaves == find_leaves(result, columns)[:100].tolist()


@pytest.mark.parametrize("level_count", [64, 65, 100])
def test_find_leaves_with_many_levels_matches_scalar_traversal(level_count):
    rng = np.random.default_rng(0)
    codes = np.arange(3_000) % level_count
    columns = {"color": np.char.add("level_", codes.astype(str)), "y": rng.normal(size=level_count)[codes]}
    result = fit_tree(columns, max_depth=4)
    expected = [
        find_leaves(result, {name: values[[row_index]] for name, values in columns.items()})[0]
        for row_index in range(level_count)
    ]
    assert len(set(expected)) > 8
    assert find_leaves(result, columns)[:level_count].tolist() == expected


def test_tree_is_independent_of_shard_size():
    table, spec = (
        Table.from_arrays(make_mixed_columns()),
        TrainingSpec.model_validate({"target": "y", "model": {"kind": "tree"}}),
    )
    single_shard_result, multi_shard_result = (
        train_model(DataSource.from_table(table, rows_per_shard=shard_size), spec)
        for shard_size in (1_000, 37)
    )
    assert (
        single_shard_result.predictor.estimator.model_dump()
        == multi_shard_result.predictor.estimator.model_dump()
    )


def test_tree_over_memory_limit_raises_with_required_size():
    table = Table.from_arrays(make_mixed_columns())
    source = DataSource(table.get_schema(), MemoryShards([table], memory_limit_bytes=10_000))
    with pytest.raises(EngineError, match=r"A tree .* needs about 1 MB") as error:
        train_model(source, TrainingSpec.model_validate({"target": "y", "model": {"kind": "tree"}}))
    assert error.value.code == "memory_limit"
