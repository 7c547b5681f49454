"""The columns of a batch job's output and of an Arrow response."""

import polars as pl

from app.predictions.batch_explanations import build_explanation_columns, list_explanation_names
from app.predictions.row_issues import format_issues_by_row
from app.predictions.schemas import PredictOptions
from app.predictions.scoring import ScoringResult, get_label_type
from engine.data.target import TargetEncoding
from engine.prediction.predictor import Predictor

DEFAULT_REASON_COUNT = 3

_LABEL_TYPES = {str: pl.String(), int: pl.Int64(), float: pl.Float64()}


def list_output_names(
    predictor: Predictor, options: PredictOptions, reason_count: int, prefix: str = ""
) -> list[str]:
    """Return the names, each with `prefix`, of `predictor`'s output columns under `options`.

    With `options.explain`, there are columns for up to `reason_count` of the largest contributing inputs.
    """
    names = [
        "prediction",
        *(f"probability_{label}" for label in predictor.target_encoding.classes),
        *(("interval_low", "interval_high") if options.interval else ()),
        *(list_explanation_names(predictor, reason_count) if options.explain else ()),
        "warnings",
        *(("errors",) if options.on_error == "null" else ()),
    ]
    return [prefix + name for name in names]


def build_output_columns(
    target_encoding: TargetEncoding, options: PredictOptions, reason_count: int, result: ScoringResult
) -> list[pl.Series]:
    """Convert `result` to the columns that `list_output_names` names for `options` and `reason_count`.

    `target_encoding` has the class labels. Failed rows get null predictions.
    """
    predictions = result.predictions
    output_columns = [pl.Series(predictions.values)]
    if target_encoding.classes:
        labels = pl.Series(
            target_encoding.classes, dtype=_LABEL_TYPES[get_label_type(target_encoding.classes)], strict=False
        )
        output_columns = [labels.gather(predictions.values)]
    for matrix in (predictions.probabilities, predictions.intervals):
        if matrix is not None:
            output_columns += [pl.Series(column) for column in matrix.T]
    if options.explain:
        output_columns += build_explanation_columns(predictions, reason_count)
    if result.failed is not None:
        failed_mask = pl.Series(result.failed)
        output_columns = [column.set(failed_mask, None) for column in output_columns]
    issue_lists = [result.warnings, result.errors] if options.on_error == "null" else [result.warnings]
    return output_columns + [
        pl.Series(format_issues_by_row(row_issues, result.row_count), dtype=pl.String)
        if row_issues
        else pl.Series(dtype=pl.String).clear(result.row_count)
        for row_issues in issue_lists
    ]
