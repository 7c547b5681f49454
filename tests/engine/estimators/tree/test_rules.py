"""Tests of `TreeFormatter`: node views, rules and path conditions."""

import re

import numpy as np
import pytest

from engine.estimators.tree.rules import MAX_NODES, TreeFormatter
from tests.support.trees import find_leaves, fit_tree, predict_expected_values


def build_formatter(result):
    """Return the `TreeFormatter` of the tree in the training `result`."""
    predictor = result.predictor
    return TreeFormatter(predictor.estimator, predictor.encoder, predictor.target_encoding)


def is_condition_satisfied(condition, row):
    """Return whether `row` satisfies the rule text `condition`, which is on `x` or `color`."""
    condition = condition.removeprefix("(").removesuffix(")")
    value = row[re.search("x|color", condition)[0]]
    if value is None or value != value:
        return condition.endswith("missing")
    comparison = condition.removesuffix(" or missing")
    if comparison.endswith(("is missing", "is present")):
        return comparison.endswith("present")
    if isinstance(value, str):
        return (value in re.findall(r"\b[A-Z]\d*", comparison)) != ("not in" in comparison)
    return eval(comparison, {"x": value})


@pytest.mark.parametrize("level_count", [5, 30])
def test_rules_each_row_matches_one_rule_with_same_prediction(level_count):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(600) < 0.15, np.nan, rng.normal(size=600).round(1))
    level_indices = rng.integers(level_count + 1, size=600)
    color = np.array([*(f"C{level}" for level in range(level_count)), None], dtype=object)[level_indices]
    columns = {
        "x": x,
        "color": color,
        "y": np.nan_to_num(x, nan=3) + level_indices % 3 + rng.normal(size=600),
    }
    result = fit_tree(columns, max_depth=5)
    formatter = build_formatter(result)
    rules = [
        re.fullmatch(r"if (.*) then (\S+) \(.*\)", rule).groups() for rule in formatter.build_view().rules
    ]
    for row_index, (expected_prediction, leaf) in enumerate(
        zip(predict_expected_values(result, columns), find_leaves(result, columns), strict=True)
    ):
        row = {"x": x[row_index], "color": color[row_index]}
        (matched_prediction,) = [
            prediction
            for conditions, prediction in rules
            if all(is_condition_satisfied(condition, row) for condition in conditions.split(" and "))
        ]
        assert float(matched_prediction) == pytest.approx(expected_prediction, rel=1e-5)
        assert {
            bool(is_condition_satisfied(condition, row)) for condition in formatter.format_path(leaf)
        } == {True}


def test_rules_use_original_column_and_level_names():
    sky = np.array(["rain", "sun", "sun", "sun"] * 3)
    view = build_formatter(fit_tree({"a=b": sky, "y": np.where(sky == "sun", "Play", "Stay")})).build_view()
    assert view.rules == [
        "if a=b is rain then Stay (0.19 / 0.81; 3 rows)",
        "if a=b is sun or missing then Play (0.97 / 0.03; 9 rows)",
    ]
    assert (view.nodes[0].feature, view.nodes[0].levels, view.nodes[0].missing) == ("a=b", ["rain"], "right")


def test_rule_text_of_rare_event_rates_has_enough_digits_to_distinguish_leaves():
    index = np.arange(6_000)
    columns = {"x": (index >= 3_000) * 1.0, "y": (index < 6) | (index >= 5_979)}
    rules = build_formatter(fit_tree(columns)).build_view().rules
    assert [re.search(r"\((.*);", rule)[1] for rule in rules] == ["0.9980 / 0.0020", "0.9930 / 0.0070"]


def test_rule_text_of_nearly_equal_predictions_has_enough_digits_to_distinguish_leaves():
    columns = {"x": np.tile([0.0, 1.0], 5), "y": np.tile([51.507351, 51.507362], 5)}
    rules = build_formatter(fit_tree(columns, criterion="squared_error")).build_view().rules
    assert [rule.split(" then ")[1] for rule in rules] == ["51.50735 (5 rows)", "51.50736 (5 rows)"]


def test_tree_view_with_target_transform_reports_predictions_on_original_scale():
    columns = {"x": np.tile([0.5, 1.5], 5), "y": np.tile([10.0, 1000.0], 5)}
    view = build_formatter(fit_tree(columns, {"target_transform": "log"})).build_view()
    assert [node.prediction for node in view.nodes[1:]] == pytest.approx([10, 1000])


def test_tree_view_over_node_limit_is_truncated_and_leaves_cover_all_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=8_000)
    formatter = build_formatter(fit_tree({"x": x, "y": x}))
    full_view, shallow_view = formatter.build_view(), formatter.build_view(max_depth=2)
    assert (full_view.leaves, full_view.truncated) == (8_000, True)
    assert MAX_NODES / 3 < len(full_view.nodes) <= MAX_NODES
    assert (len(shallow_view.nodes), len(shallow_view.rules)) == (7, 4)
    assert sum(node.rows for node in full_view.nodes if node.left is None) == 8_000
