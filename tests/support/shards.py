"""Streamed shards whose functions and results are pickled, to simulate a cluster."""

import math
import pickle
from functools import partial

from engine.data.shards import DataSource, StreamedShards, get_shard
from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


def _round_trip_pickle(value):
    """Return a copy of `value` made by pickling and unpickling it."""
    return pickle.loads(pickle.dumps(value))


def _run_pickled_calls(calls):
    """Run `calls` locally, pickling each call and its result as a cluster would."""
    return (_round_trip_pickle(_round_trip_pickle(call)()) for call in calls)


def make_remote_shards(shards, memory_limit_bytes=math.inf):
    """Return `shards` as `StreamedShards` with `memory_limit_bytes`, on a simulated cluster.

    Each call runs in this process, but is pickled with its result as on a real cluster.
    """
    return StreamedShards(
        [partial(get_shard, shard) for shard in shards],
        memory_limit_bytes=memory_limit_bytes,
        cluster=_run_pickled_calls,
    )


def train_on_remote_shards(columns, **spec):
    """Train on `columns` in two shards on a simulated cluster, with target `y` and the fields `spec`."""
    source = DataSource.from_table(Table.from_arrays(columns), rows_per_shard=2 * len(columns["y"]) // 3)
    remote_source = DataSource(source.schema, make_remote_shards(source.shards.shards))
    return train_model(remote_source, TrainingSpec.model_validate({"target": "y"} | spec))
