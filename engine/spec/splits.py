"""The options of a spec's `validation` section, which splits the rows into training and held-out sets."""

from typing import Annotated, Literal

from pydantic import Field

from engine.core.base_schema import Document
from engine.spec.base import Label

MAX_FOLDS = 100

FoldCount = Annotated[int, Field(ge=2, le=MAX_FOLDS)]


class KFold(Document):
    """K-fold cross-validation on shuffled rows."""

    kind: Literal["kfold"] = "kfold"
    folds: FoldCount = 5
    group: str | None = None
    """Rows that share this column's value stay in one fold."""


class Holdout(Document):
    """Validation on one random `fraction` of the rows."""

    kind: Literal["holdout"] = "holdout"
    fraction: float = Field(0.2, gt=0, lt=1)
    group: str | None = None


class TimeOrdered(Document):
    """Expanding-window validation in the order of `column`: each window is scored on the rows after it."""

    kind: Literal["time"] = "time"
    column: str
    folds: int = Field(5, ge=1, le=MAX_FOLDS)


class Predefined(Document):
    """Validation on the folds given by the values of `column`."""

    kind: Literal["predefined"] = "predefined"
    column: str
    holdout: Label | None = None
    """Score only the rows with this value. By default each value is a fold."""


class NoValidation(Document):
    """No validation: the model is scored on its training rows only."""

    kind: Literal["none"] = "none"


Validation = KFold | Holdout | TimeOrdered | Predefined | NoValidation
