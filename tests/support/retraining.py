"""Generated weekly tables, their corruptions, and one engine-level retraining with its assessment."""

import numpy as np

from engine.data.shards import DataSource
from engine.data.table import Table
from engine.promotion.assessment import LiveModel, NewRows, assess_candidate
from engine.training.pipeline import train_model


def generate_customers(rng, row_count, is_binary=True, noise_column_count=0):
    """Return `row_count` random customers as arrays by name, with `noise_column_count` irrelevant columns.

    The target `y` is a churn label (AUC about 0.8) if `is_binary`, and otherwise a number.
    """
    columns = {
        "tenure": rng.integers(1, 72, row_count).astype(float),
        "charge": rng.lognormal(4, 0.4, row_count).round(2),
        "balance": rng.normal(size=row_count).round(3),
        "plan": rng.choice(["basic", "plus", "pro"], row_count),
    }
    signal = (
        0.02 * columns["charge"]
        - 0.04 * columns["tenure"]
        + 0.6 * columns["balance"]
        - (columns["plan"] == "pro")
    )
    columns |= {f"noise_{index}": rng.normal(size=row_count) for index in range(noise_column_count)}
    target = signal + rng.logistic(size=row_count) - 0.5
    return columns | {"y": np.where(target > 0, "yes", "no") if is_binary else target}


def corrupt_columns(rng, columns, corruption):
    """Return `columns` with the data error `corruption`, or unchanged for any other value.

    "shuffled" permutes the target, "inverted" flips or negates it, and "cents" multiplies `charge` by 100.
    """
    target = columns["y"]
    match corruption:
        case "shuffled":
            return columns | {"y": rng.permutation(target)}
        case "inverted":
            return columns | {
                "y": np.where(target == "yes", "no", "yes") if target.dtype.kind == "U" else -target
            }
        case "cents":
            return columns | {"charge": 100 * columns["charge"]}
    return columns


def assess_retraining(old_columns, appended_segments, spec, candidate_spec=None, rows_per_shard=32_768):
    """Train `spec` on `old_columns`, and `candidate_spec` (default: `spec`) with `appended_segments` added.

    Return the promotion assessment, the retrained model and the model of `old_columns`.
    """
    segments, old_table = [old_columns, *appended_segments], Table.from_arrays(old_columns)
    table = Table.from_arrays(
        {name: np.concatenate([segment[name] for segment in segments]) for name in old_columns}
    )
    live_trained_model, source = (
        train_model(old_table, spec),
        DataSource.from_table(table, rows_per_shard=rows_per_shard),
    )
    segment_start_indices = np.cumsum([0, *(len(segment[spec.target]) for segment in segments[:-1])])
    new_rows = NewRows(np.arange(table.row_count) >= old_table.row_count, old_table, segment_start_indices)
    input_names = [model_input.name for model_input in live_trained_model.predictor.inputs]
    inputs = Table({name: table[name] for name in input_names}, table.row_count)
    live_model, assessments = (
        LiveModel(live_trained_model.predictor, live_trained_model.record, inputs.take_rows, new_rows),
        [],
    )
    candidate_model = train_model(
        source,
        candidate_spec or spec,
        on_fit=lambda _, *fit_arguments: assessments.append(
            assess_candidate(live_model, source, *fit_arguments)
        ),
    )
    return assessments[0], candidate_model, live_trained_model
