"""Scoring shared by all prediction interfaces. It is the only implementation of `strict` and `on_error`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.models.loaded_model import count_explanation_values, estimate_values_per_row
from app.predictions.row_issues import build_row_error, exclude_rows
from app.predictions.schemas import ScoringOptions
from engine.core.arrays import Mask
from engine.data.table import Table
from engine.features.input_checks import RowIssue
from engine.features.inputs import InputBatch
from engine.prediction.predictor import Predictions, Predictor
from engine.spec.base import Label

_MAX_VALUES_PER_CHUNK = 4_000_000
_MAX_ROWS_AS_LIST = 8


@dataclass(slots=True)
class ScoringResult:
    """Predictions with their per-row warnings and errors."""

    predictions: Predictions  # undefined in failed rows
    warnings: Sequence[RowIssue] = ()
    errors: Sequence[RowIssue] = ()
    failed: Mask | None = None  # None if no row failed

    @property
    def row_count(self) -> int:
        """The number of scored rows, including failed rows."""
        return len(self.predictions.values)

    def nullify_failed_rows(self, values: list[Any]) -> list[Any]:
        """Set the failed rows of `values` to None in place, and return it."""
        if self.failed is not None:
            for row_index in np.flatnonzero(self.failed).tolist():
                values[row_index] = None
        return values

    def serialize_numbers(self, values: NDArray[Any]) -> NDArray[Any] | list[Any]:
        """Return the per-row `values` in a form that orjson serializes, with None in failed rows.

        The result is an array if there are many rows and none failed, because that is faster. Otherwise it is
        a list.
        """
        should_use_array = self.failed is None and len(values) > _MAX_ROWS_AS_LIST
        return np.ascontiguousarray(values) if should_use_array else self.nullify_failed_rows(values.tolist())

    def serialize_predictions(self, classes: Sequence[Any]) -> NDArray[Any] | list[Any]:
        """Prepare the predictions for orjson: labels from `classes`, or numbers if `classes` is empty."""
        values = self.predictions.values
        if not classes:
            return self.serialize_numbers(values)
        if len(values) > _MAX_ROWS_AS_LIST:
            return self.nullify_failed_rows(np.array(classes, object)[values.astype(np.intp)].tolist())
        return self.nullify_failed_rows([classes[class_index] for class_index in values.tolist()])


def score_rows(
    predictor: Predictor,
    input_rows: Table | InputBatch,
    input_issues: Sequence[RowIssue],
    options: ScoringOptions,
    *,
    explain: bool = False,
    first_row: int = 0,
) -> ScoringResult:
    """Predict `input_rows`, and classify row issues as warnings or errors according to `options`.

    `input_issues` come from the input reader; all except `imputed` are errors. With `on_error="fail"`, raise
    422 for the first invalid row, whose index is offset by `first_row`. `explain` adds each input's
    contribution to the predictions.
    """
    predictions = predictor.predict(
        input_rows, explain=explain, interval=options.interval, threshold=options.threshold
    )
    if not (input_issues or predictions.errors or predictions.warnings):
        return ScoringResult(predictions)

    input_errors = [issue for issue in input_issues if issue.code != "imputed"]
    warnings = [issue for issue in input_issues if issue.code == "imputed"] + [*predictions.warnings]
    if options.strict:
        warnings = [
            replace(issue, detail=f"{issue.detail} With `strict`, this is an error.") for issue in warnings
        ]
    # Each stage reports only rows that passed the earlier stages, so an invalid cell is not also `imputed`.
    errors: list[RowIssue] = []
    failed_mask = np.zeros(len(predictions.values), dtype=np.bool_)
    for stage_issues in (input_errors, predictions.errors, warnings if options.strict else ()):
        for issue in exclude_rows(stage_issues, failed_mask):
            errors.append(issue)
            failed_mask[issue.row_indices] = True
    if not errors:
        return ScoringResult(predictions, warnings)
    if options.on_error == "fail":
        raise build_row_error(errors, first_row)
    return ScoringResult(predictions, exclude_rows(warnings, failed_mask), errors, failed_mask)


def compute_chunk_row_count(predictor: Predictor, explain: bool = False) -> int:
    """Return the number of rows to score at once with `predictor`, which is at least 256.

    A chunk has about `_MAX_VALUES_PER_CHUNK` intermediate values, including the explanations if `explain`.
    """
    value_count = estimate_values_per_row(predictor) + (count_explanation_values(predictor) if explain else 0)
    return max(_MAX_VALUES_PER_CHUNK // value_count, 256)


def get_label_type(classes: Sequence[Label]) -> type:
    """Return the type (int, float or str) that can represent all `classes`; float for regression."""
    label_types = set(map(type, classes))
    if label_types == {int} and all(abs(int(label)) < 2**53 for label in classes):
        return int
    return str if str in label_types else float
