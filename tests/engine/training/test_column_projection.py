"""Tests that each pass over a streamed source reads only the columns that it needs."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

from engine.data.shards import DataSource, StreamedShards
from engine.data.table import Table
from engine.experiments.comparison import compare_candidates
from engine.experiments.curves import compute_curve
from engine.experiments.spec import CompareSpec, CurveSpec
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

SPEC = {
    "target": "y",
    "derive": {"y": "2 * amount", "root": "sqrt(x + 1)"},
    "filter": "selector > -1",
    "features": ["x", "z", "root"],
    "weights": "weight",
    "validation": {"group": "customer", "folds": 3},
}


def make_memory_and_streamed_sources():
    """Return an in-memory source, a streamed source of the same data, and its read count per column."""
    rng, read_counts = np.random.default_rng(0), Counter()
    x, z, filter_values, noise = rng.normal(size=(4, 600))
    columns = {
        "x": x,
        "z": z,
        "selector": filter_values,
        "amount": x + 3 * z * z + noise,
        "weight": rng.uniform(1, 2, 600),
    }
    in_memory_source = DataSource.from_table(
        Table.from_arrays(columns | {"customer": np.char.mod("c%d", np.arange(600) % 90)}), None, 300
    )

    def read_shard(shard, names):
        """Return the columns `names` of `shard`, counting the reads of the first shard only."""
        read_counts.update(names if shard is in_memory_source.shards.shards[0] else ())
        return Table({name: shard[name] for name in names}, shard.row_count)

    def project_columns(names):
        """Return streamed shards that read only the columns `names`."""
        return StreamedShards([partial(read_shard, shard, names) for shard in in_memory_source.shards.shards])

    return (
        in_memory_source,
        DataSource(
            in_memory_source.schema, project_columns(list(in_memory_source.schema.columns)), project_columns
        ),
        read_counts,
    )


def test_training_on_streamed_source_reads_group_column_once_and_matches_in_memory():
    (in_memory_source, streamed_source, read_counts), spec = (
        make_memory_and_streamed_sources(),
        TrainingSpec(**SPEC, model={"penalty": "lasso"}),
    )
    assert train_model(streamed_source, spec).record == train_model(in_memory_source, spec).record
    assert read_counts["customer"] == 1
    # Three passes read no features: the row summary, the search's fold weights and the baseline.
    assert read_counts["z"] == read_counts["amount"] - 3


@pytest.mark.parametrize(
    "run_job",
    [
        lambda source: compute_curve(source, CurveSpec(**SPEC, vary="training_size", values=[0.5, 1])),
        lambda source: compare_candidates(source, CompareSpec(**SPEC)).result,
    ],
    ids=["curve", "comparison"],
)
def test_curve_and_comparison_on_streamed_source_match_in_memory(run_job):
    in_memory_source, streamed_source, _ = make_memory_and_streamed_sources()
    assert run_job(streamed_source) == run_job(in_memory_source)
