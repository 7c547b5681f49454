"""Generated tables with every kind of input, and a seeded simulation of drift tests on them."""

from dataclasses import replace

import numpy as np

from engine.data.table import Column, Table
from engine.formulas.operations import SECONDS_PER_DAY
from engine.monitoring.drift import compute_drift
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

NUMBER_NAMES = ["normal", "skewed", "uniform", "count", "sparse"]


def generate_table(row_count, rng, first_day=0):
    """Return `row_count` random rows of numbers, categories, a boolean, a date and two targets.

    The dates span 365 days if `first_day` is 0, and otherwise the 7 days from that day offset.
    """
    normal_values, skewed_values = rng.normal(size=row_count), rng.lognormal(size=row_count)
    poisson_counts, is_member = rng.poisson(2, row_count), rng.random(row_count) < 0.3
    region_codes, store_codes = rng.choice(4, row_count, p=[0.6, 0.3, 0.09, 0.01]), rng.zipf(1.5, row_count)
    days = first_day + rng.integers(0, 7 if first_day else 365, row_count)
    score = (
        normal_values
        + 0.3 * np.log(skewed_values)
        + 0.2 * poisson_counts
        + 0.5 * is_member
        + 0.3 * region_codes
        + days / 365
    )
    store_numbers, store_indices = np.unique(store_codes, return_inverse=True)
    table = Table.from_arrays(
        {
            "normal": normal_values,
            "skewed": skewed_values,
            "uniform": rng.random(row_count),
            "count": poisson_counts,
            "sparse": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "member": is_member,
            "amount": score + rng.normal(size=row_count),
            "bought": score + rng.logistic(size=row_count) > 1.2,
        }
    )
    return table.with_columns(
        {
            "region": Column("category", region_codes.astype(np.int32), ("north", "south", "east", "west")),
            "store": Column(
                "category", store_indices.astype(np.int32), tuple(f"s{n}" for n in store_numbers)
            ),
            "day": Column("datetime", 1.7e9 + days * SECONDS_PER_DAY),
        }
    )


def train_on_table(table, target="amount", **spec):
    """Train a model of `target` on `table`, by default on every input of `generate_table`."""
    features = [*NUMBER_NAMES, "member", "region", "store", "day"]
    return train_model(table, TrainingSpec.model_validate({"target": target, "features": features} | spec))


def measure_drift(trained_model, table):
    """Return the drift of the inputs and predictions of `table` from the training data of `trained_model`."""
    predictor, reference = trained_model.predictor, trained_model.reference
    count_vector = reference.count_rows(predictor.encoder, table, predictor.predict(table).expected)
    return compute_drift(reference, count_vector)


def shift_column(table, name, std_count):
    """Return `table` with `std_count` standard deviations added to the column `name`."""
    values = table[name].values
    return table.with_columns({name: replace(table[name], values=values + std_count * np.nanstd(values))})


def run_drift_trial(seed, training_row_count, traffic_row_counts, **spec):
    """Run one drift detection trial with `seed`, on a model of `spec` with `training_row_count` rows.

    Return whether unshifted rows raised a false alarm, for each of `traffic_row_counts`, and whether a shift
    of half a standard deviation in 1,000 rows flagged only the shifted input. With an odd `seed`, the tested
    rows have later dates than the training rows.
    """
    rng = np.random.default_rng(seed)
    trained_model = train_on_table(generate_table(training_row_count, rng), **spec)
    first_day = 365 * (seed % 2)
    is_false_alarm = {
        row_count: measure_drift(trained_model, generate_table(row_count, rng, first_day)).status == "drifted"
        for row_count in traffic_row_counts
    }
    shifted_name, std_count = NUMBER_NAMES[seed % len(NUMBER_NAMES)], rng.choice([-0.5, 0.5])
    shifted_table = shift_column(generate_table(1_000, rng, first_day), shifted_name, std_count)
    return is_false_alarm, measure_drift(trained_model, shifted_table).drifted_inputs == [shifted_name]
