"""Response schemas of a dataset's profile. Datetimes are in Unix seconds."""

from typing import Literal

from pydantic import BaseModel, Field

from app.ingest.schemas import Note
from engine.data.table import ColumnType

Flag = Literal["leak", "identifier"]


class Histogram(BaseModel):
    """Bin edges and row counts of a number or datetime column."""

    edges: list[float] = Field(description="One more entry than `counts`. A bin includes its lower edge.")
    counts: list[int]


class LevelCount(BaseModel):
    """A level and its number of rows."""

    level: str
    count: int


class ColumnProfile(BaseModel):
    """Summary statistics of one column."""

    name: str
    type: ColumnType
    missing: int
    distinct: int
    distinct_is_exact: bool = Field(True, description="False for an estimate, within a few percent.")
    mean: float | None = None
    std: float | None = None
    minimum: float | None = None
    maximum: float | None = None
    quantiles: dict[str, float] = {}
    histogram: Histogram | None = None
    levels: list[LevelCount] = Field([], description="The most frequent levels of a category or boolean.")
    identifier: bool = Field(False, description="Whether the column appears to be a row identifier.")
    prose: bool = Field(False, description="Whether a linear model uses the column's words by default.")


class Correlation(BaseModel):
    """Pearson's r between number and boolean columns, over pairwise-complete rows. Null where undefined."""

    columns: list[str]
    values: list[list[float | None]]


class Association(BaseModel):
    """Strength of the relationship between one column and the target."""

    column: str
    score: float = Field(description="Fraction of target variance explained by this column (adjusted R²).")
    correlation: float | None = Field(description="Pearson's r, if both columns are numbers or booleans.")
    flags: list[Flag]


class Profile(BaseModel):
    """Column statistics, correlations and target associations of a dataset."""

    rows: int
    sampled_rows: int = Field(description="Number of rows used for quantiles, correlations and associations.")
    target: str | None
    columns: list[ColumnProfile]
    correlation: Correlation
    associations: list[Association] = Field(description="Strongest first. Empty without a target.")
    notes: list[Note]
