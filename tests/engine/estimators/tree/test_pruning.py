"""Tests of cost-complexity pruning and its penalty search, with scikit-learn as the reference."""

import numpy as np
import pytest
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tests.support.trees import find_leaves, fit_tree, predict_expected_values

PREDEFINED_FOLDS = {"validation": {"kind": "predefined", "column": "fold"}}


def make_step_data(row_count=600):
    """Return a (`row_count`, 2) feature matrix, and a dict of its columns and the target `y`.

    `y` is a step function with four values, plus noise.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 2)).astype(np.float32).astype(np.float64)
    y = 2.0 * (x[:, 0] > 0) + (x[:, 1] > 0.5) + rng.normal(size=row_count) / 2
    return x, {"a": x[:, 0], "b": x[:, 1], "y": y}


@pytest.mark.parametrize("penalty", [1e-4, 7e-4, 2e-3, 0.01, 0.3, 5.0])
def test_pruned_regression_tree_matches_scikit_learn(penalty):
    x, columns = make_step_data()
    reference = DecisionTreeRegressor(ccp_alpha=penalty, min_samples_leaf=3, random_state=0).fit(
        x, columns["y"]
    )
    assert predict_expected_values(fit_tree(columns, prune=penalty, min_leaf=3), columns) == pytest.approx(
        reference.predict(x)
    )


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
def test_pruned_classification_tree_leaf_sizes_match_scikit_learn(criterion):
    x, columns = make_step_data()
    columns["y"] = columns["y"] > 1.5
    reference = DecisionTreeClassifier(criterion=criterion, ccp_alpha=0.004, min_samples_leaf=10)
    result = fit_tree(columns, criterion=criterion, prune=0.004, min_leaf=10)
    leaf_sizes = np.unique(find_leaves(result, columns), return_counts=True)[1]
    assert sorted(leaf_sizes) == sorted(
        np.unique(reference.fit(x, columns["y"]).apply(x), return_counts=True)[1]
    )


def test_prune_search_fold_scores_match_cross_val_score():
    x, columns = make_step_data()
    fold_ids = np.arange(len(x)) % 3
    search = fit_tree(
        columns | {"fold": fold_ids}, PREDEFINED_FOLDS, prune=[0.002, 0.02, 0.5], min_leaf=10
    ).record.search
    assert len(search.candidates) == 3
    for candidate in search.candidates:
        reference = DecisionTreeRegressor(ccp_alpha=candidate.lambda_, min_samples_leaf=10)
        scores = cross_val_score(
            reference, x, columns["y"], cv=PredefinedSplit(fold_ids), scoring="neg_mean_squared_error"
        )
        assert candidate.folds == pytest.approx(-scores)


def test_prune_search_with_default_grid_recovers_four_true_leaves():
    _, columns = make_step_data(2_000)
    result = fit_tree(columns, {"validation": None}, prune=None, select="one_se")
    assert len(set(find_leaves(result, columns))) == result.record.search.one_se.nonzero == 4
    assert len(result.record.search.candidates) <= 30
