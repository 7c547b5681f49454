"""The accuracy suite: 15 public tables, read by the upload reader and split 75/25."""

import shutil
import tempfile
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

from app.datasets.loader import convert_to_table
from app.datasets.tables import Dataset
from app.ingest.options import ReadOptions
from app.ingest.reader import read_file
from engine.data.shards import DataSource
from engine.data.table import ColumnInfo, Schema, Table
from engine.spec.training import TrainingSpec

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
TEST_FRACTION = 0.25
_MAX_TABLE_BYTES = 1 << 30


@dataclass(frozen=True)
class SuiteTable:
    """A table's file under `DATA_DIRECTORY`, its target, and the identifiers and leaks to exclude."""

    name: str
    path: str
    target: str
    is_regression: bool
    exclude: tuple[str, ...] = ()

    def build_spec(self, **fields):
        """Return the training spec for this table, with the additional spec `fields`."""
        return TrainingSpec.model_validate({"target": self.target, "exclude": list(self.exclude)} | fields)


SUITE = (
    SuiteTable("bike", "bike/kaggle_train.csv", "count", True, ("casual", "registered")),
    SuiteTable("ames", "tables/ames_train.csv", "SalePrice", True, ("Id",)),
    SuiteTable("california", "tables/california_housing.csv", "median_house_value", True),
    SuiteTable("auto-mpg", "tables/auto-mpg.csv", "mpg", True, ("name",)),
    SuiteTable("seoul-bike", "tables/SeoulBikeData.csv", "Rented Bike Count", True),
    SuiteTable("wine", "tables/winequality-red.csv", "quality", True),
    SuiteTable("check-times", "extra/check_times.csv", "check_time", True),
    SuiteTable("cps1988", "extra/cps1988.csv", "wage", True),
    SuiteTable("adult", "tables/adult.csv", "class", False),
    SuiteTable("telco", "tables/telco_churn.csv", "Churn", False, ("customerID",)),
    SuiteTable("bank", "tables/bank.csv", "y", False),
    SuiteTable("titanic", "tables/titanic_train.csv", "Survived", False, ("PassengerId", "Name", "Ticket")),
    SuiteTable("orange-juice", "extra/orange_juice.csv", "Purchase", False),
    SuiteTable("nass-cds", "extra/nass_cds.csv", "dead", False),
    SuiteTable("nmes1988", "extra/nmes1988.csv", "health", False),
)


@dataclass(frozen=True)
class SuiteSplit:
    """The training and test rows of one table: as the engine's input, and as frames for peers."""

    train: DataSource
    test: Table
    train_frame: pl.DataFrame
    test_frame: pl.DataFrame


def load_split(suite_table, seed=0):
    """Randomly split `suite_table` by `seed` into training rows and `TEST_FRACTION` test rows.

    The two subsets preserve the file's row order.
    """
    frame, schema = read_upload(DATA_DIRECTORY / suite_table.path)
    is_test = np.random.default_rng(seed).permutation(frame.height) < round(TEST_FRACTION * frame.height)
    train_frame, test_frame = frame.filter(~is_test), frame.filter(is_test)
    # The file's column statistics include the test rows, so only types and formats are passed on.
    columns = {
        name: ColumnInfo(column_info.type, value_format=column_info.value_format)
        for name, column_info in schema.columns.items()
    }
    training_source = DataSource.from_table(
        convert_to_table(train_frame, schema), Schema(train_frame.height, columns)
    )
    return SuiteSplit(training_source, convert_to_table(test_frame, schema), train_frame, test_frame)


@cache
def read_upload(path):
    """Parse the file at `path` as an upload with default options. Return its frame and its schema."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory) / "table.parquet"
        # The reader writes beside its input and may delete it, so it is passed a copy.
        upload_path = Path(shutil.copyfile(path, Path(directory) / "upload"))
        write_result = read_file(upload_path, ReadOptions(), output_path, _MAX_TABLE_BYTES)
        frame = pl.read_parquet(output_path.read_bytes())
    return frame, Dataset(**asdict(write_result)).to_stored_dataset().schema
