"""Helpers that run the training pipeline on arrays and on the public data files."""

import numpy as np
import pandas as pd

from engine.data.table import Table
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model

NO_VALIDATION = {"validation": {"kind": "none"}}


def read_columns(path):
    """Read the CSV file at `path` into NumPy arrays, by column name."""
    frame = pd.read_csv(path, skipinitialspace=True)
    return {name: column.to_numpy() for name, column in frame.items()}


def make_numbered_columns(x, **extra_columns):
    """Return the columns of `x` named x0, x1, ..., together with `extra_columns`."""
    return {f"x{index}": column for index, column in enumerate(x.T)} | extra_columns


def fit_record(columns, **spec):
    """Train on `columns` with the fields `spec` (default target: `y`), and return the training record."""
    return train_model(Table.from_arrays(columns), TrainingSpec.model_validate({"target": "y"} | spec)).record


def get_theta(record):
    """Return the coefficients of `record` as an array."""
    return np.array([coefficient.value for coefficient in record.theta])
