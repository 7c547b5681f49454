"""Tests of the leaderboard that `fitwell compare` prints, and of the modules that printing imports."""

import subprocess
import sys

import pytest

from app.cli.model_summary import format_leaderboard
from engine.experiments.spec import CompareResult, Elimination, InterpretabilityCost, Standing
from tests.support.server import ROOT


@pytest.mark.parametrize(
    ("std_error", "is_significant", "expected_suffix"),
    [(0.1, True, ", which is more than noise"), (0.4, False, ", which is within noise"), (None, False, "")],
)
def test_leaderboard_with_boosting_ranked_first_reports_interpretability_cost(
    std_error, is_significant, expected_suffix
):
    result = CompareResult(
        metric="rmse",
        leaderboard=[Standing(label="boosting", score=2), Standing(label="additive", score=2.5)],
        best_label="boosting",
        best_interpretable_label="additive",
        interpretability_cost=InterpretabilityCost(
            difference=0.5, relative_difference=0.25, std_error=std_error, is_significant=is_significant
        ),
        dropped={"tree": Elimination(reference_label="additive", difference=1, std_error=0.1)},
    ).assign_model_ids({"boosting": "mdl_1", "additive": "mdl_2"})
    assert format_leaderboard(result.model_dump()).splitlines()[-2:] == [
        "Dropped after one fold: tree",
        f"Best interpretable: additive (mdl_2); its RMSE is worse by 0.5 (25%){expected_suffix}",
    ]


def test_cli_import_loads_neither_numpy_nor_model_specs():
    program = "import sys, app.cli.model_summary; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "app.cli.client_commands" in module_names
    assert not {"numpy", "engine.spec"}.intersection(module_names)
