"""Tests of the `shapes` chart of an additive model."""

from datetime import UTC, datetime

import numpy as np
import pytest

from app.web.charts.registry import Options, build_figure
from app.web.charts.sources.model import ModelChartSource
from tests.support.feature_tables import fit_table


@pytest.mark.parametrize(("level_count", "has_omitted_levels"), [(24, False), (25, True)])
def test_shapes_overview_reports_omitted_levels_only_above_level_limit(level_count, has_omitted_levels):
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    codes = np.arange(300) % level_count
    columns = {"x": x, "shop": np.char.mod("s%d", codes), "y": x + codes + noise}
    trained_model = fit_table(columns, model={"kind": "additive", "pairs": 0})
    documents = trained_model.predictor.to_json(), trained_model.record.model_dump_json().encode()
    figure = build_figure(ModelChartSource("id", "title", datetime.now(UTC), *documents), "shapes", Options())
    assert ("its 24 most frequent levels" in figure.note) == has_omitted_levels
