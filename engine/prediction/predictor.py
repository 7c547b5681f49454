"""`Predictor`, which computes a fitted model's predictions. It imports NumPy, but no training code."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.core.arrays import Floats, Integers
from engine.core.errors import EngineError
from engine.data.table import Table
from engine.data.target import TargetEncoding
from engine.estimators.base import BoundEstimator, Estimator, RowPredictor
from engine.features.encoder import Encoder, VariableValues
from engine.features.input_checks import (
    RowIssue,
    build_row_issues,
    collect_warnings,
    compute_row_offsets,
    get_expected_ranges,
)
from engine.features.inputs import Input, InputBatch, convert_to_table
from engine.features.single_row import RowReader
from engine.prediction import intervals, model_file
from engine.prediction.contributions import Contributions, sum_contributions_by_input
from engine.prediction.interval_model import IntervalModel

_OVERFLOW_MESSAGE = "The prediction overflows. Check the row for an extreme value."
_CLASS_INDEX_ARRAYS = (np.array([0]), np.array([1]))


@dataclass(slots=True)
class Predictions:
    """The predictions for a batch of rows, with their row issues and any requested extras."""

    values: Floats | Integers  # numbers, or indices into `TargetEncoding.classes`
    expected: Floats  # on the fitted scale: see `TargetEncoding`
    probabilities: Floats | None = None
    intervals: Floats | None = None  # (rows, 2)
    warnings: Sequence[RowIssue] = ()
    errors: Sequence[RowIssue] = ()  # rows whose predictions are invalid
    contributions: Contributions | None = None
    paths: list[list[str]] | None = None
    table: Table | None = None  # the inputs; None on the single-row fast path


@dataclass(frozen=True)
class Predictor:
    """A fitted model: its feature encoder, estimator, target encoding and interval model."""

    encoder: Encoder
    estimator: Estimator
    target_encoding: TargetEncoding
    interval_model: IntervalModel | None = None

    @classmethod
    def from_json(cls, text: bytes | str) -> Predictor:
        """Load a predictor from the model file `text`. Raise `EngineError` if the file is invalid."""
        return cls(*model_file.parse_model(text))

    def to_json(self) -> bytes:
        """Serialise this predictor as a model file."""
        return model_file.serialize_model(
            self.encoder, self.estimator, self.target_encoding, self.interval_model
        )

    @property
    def inputs(self) -> list[Input]:
        """The raw columns that the model reads."""
        return self.encoder.inputs

    @cached_property
    def weight_input(self) -> Input | None:
        """The optional weight column that scales intervals; None if absent or already a model column."""
        weights = self.interval_model.weights if self.interval_model else None
        names = {*self.encoder.derive, *(model_input.name for model_input in self.inputs)}
        return None if weights is None or weights.name in names else weights

    @property
    def has_intervals(self) -> bool:
        """Whether the model can compute prediction intervals."""
        return bool(self.interval_model or self._is_count_model or self.target_encoding.residual_quantiles)

    def predict(
        self,
        input_rows: Table | InputBatch,
        *,
        explain: bool = False,
        interval: float | None = None,
        threshold: float | None = None,
    ) -> Predictions:
        """Predict each row of `input_rows`.

        `explain` adds contributions, `interval` adds prediction intervals with that coverage, and `threshold`
        overrides a binary classifier's decision threshold. `input_rows` may have `weight_input`, which in an
        `InputBatch` follows the other inputs. Raise `EngineError` if an option is invalid, or an input column
        is absent or has the wrong type.
        """
        if interval is not None or threshold is not None:
            self.check_options(interval, threshold)
        if input_rows.row_count == 1 and type(input_rows) is InputBatch and not explain and interval is None:
            predictions = self._predict_row(input_rows, threshold)
            if predictions is not None:
                return predictions
        inputs = self.inputs
        if self.weight_input and type(input_rows) is InputBatch and len(input_rows.columns) > len(inputs):
            inputs = [*inputs, self.weight_input]
        return self._predict_table(convert_to_table(input_rows, inputs), explain, interval, threshold)

    @np.errstate(all="ignore")
    def compute_offsets(self, table: Table) -> Floats | None:
        """Return offset + log(exposure) for each row of `table`, or None if the model has neither."""
        if self.encoder.offset is None and self.encoder.exposure is None:
            return None
        offsets, _ = compute_row_offsets(self.encoder, self.encoder.derivations.add_to_table(table))
        total_offset: Floats = np.sum([*offsets.values()], axis=0)
        return total_offset

    @cached_property
    def rate_predictor(self) -> Predictor:
        """A predictor of the rate per unit of exposure: this model without offset, exposure and `clip`."""
        if self.encoder.offset is None and self.encoder.exposure is None:
            return self
        return Predictor(
            self.encoder.model_copy(update={"offset": None, "exposure": None}),
            self.estimator,
            self.target_encoding.model_copy(update={"low": None, "high": None}),
        )

    def check_options(self, interval: float | None, threshold: float | None) -> None:
        """Raise `EngineError` if `interval` or `threshold` is invalid for this model."""
        error_message = None
        if threshold is not None and self.target_encoding.positive is None:
            error_message = "`threshold` is for a model with two classes."
        elif interval is not None and self.target_encoding.classes:
            error_message = (
                "`interval` is for a model that predicts numbers. A classifier returns probabilities."
            )
        elif interval is not None and not 0 < interval < 1:
            error_message = f"`interval` must be between 0 and 1, like 0.9, but is {interval:g}."
        elif interval is not None and not self.has_intervals:
            error_message = (
                "`interval` needs held-out residuals, and this model has none. Train it with validation."
            )
        if error_message:
            raise EngineError("invalid_option", error_message)

    @cached_property
    def bound_estimator(self) -> BoundEstimator:
        """The estimator bound to this encoder and target encoding, with its cached lookup tables."""
        return self.estimator.bind_encoder(self.encoder, self.target_encoding)

    def _predict_row(self, row: InputBatch, threshold: float | None) -> Predictions | None:
        """Predict one `row` on the fast path. Return None if the row or the model needs `_predict_table`.

        `threshold` overrides a binary classifier's decision threshold.
        """
        if self._fast_path is None:
            return None
        reader, predict_row = self._fast_path
        variable_values = reader.read_row(row.columns)
        expected_values = None if variable_values is None else predict_row(variable_values)
        if not isinstance(expected_values, float):
            return None if expected_values is None else self._build_predictions(expected_values, threshold)
        target_encoding = self.target_encoding
        if target_encoding.positive is None:
            if expected_values >= self._overflow_threshold:
                return None
            return self._build_predictions(np.array([expected_values]), threshold)
        is_positive = expected_values >= (target_encoding.threshold if threshold is None else threshold)
        probabilities = np.array(
            [
                [1 - expected_values, expected_values]
                if target_encoding.positive
                else [expected_values, 1 - expected_values]
            ]
        )
        return Predictions(
            _CLASS_INDEX_ARRAYS[is_positive == target_encoding.positive],
            probabilities[:, target_encoding.positive],
            probabilities,
        )

    @np.errstate(all="ignore")
    def _predict_table(
        self, table: Table, explain: bool, interval: float | None, threshold: float | None
    ) -> Predictions:
        """Predict every row of `table` on the vectorised path, which also reports warnings and errors.

        `explain` adds contributions, `interval` adds prediction intervals with that coverage, and `threshold`
        overrides a binary classifier's decision threshold.
        """
        encoder, estimator, row_count = self.encoder, self.bound_estimator, table.row_count
        table = encoder.derivations.add_to_table(table)
        variable_values = encoder.read_variables(table)
        offsets, errors = compute_row_offsets(encoder, table)
        expected_values = scores = estimator.predict_raw(variable_values, offsets, row_count)
        if family := self.estimator.family:
            errors += _find_overflow_errors(scores, errors)
            expected_values = family.compute_mean(
                np.nan_to_num(scores, posinf=0, neginf=0) if errors else scores
            )
        if self._overflow_threshold < np.inf:
            errors += _find_overflow_errors(
                np.where(expected_values < self._overflow_threshold, 0.0, np.inf), errors
            )
        predictions = self._build_predictions(expected_values, threshold)
        predictions.table = table
        predictions.warnings, predictions.errors = (
            collect_warnings(encoder, self._expected_ranges, table, variable_values),
            errors,
        )
        if explain:
            decomposition = estimator.compute_contributions(variable_values, offsets, row_count)
            predictions.contributions = sum_contributions_by_input(encoder, decomposition, scores)
            predictions.paths = decomposition.paths
        if interval is not None:
            weights, weight_errors = intervals.read_weights(self.interval_model, table)
            predictions.intervals = self._compute_intervals(
                variable_values, expected_values, weights, interval
            )
            predictions.errors = [*errors, *weight_errors]
        return predictions

    def _build_predictions(self, expected_values: Floats, threshold: float | None) -> Predictions:
        """Convert `expected_values` to original-scale values, or to classes and probabilities.

        `threshold` overrides a binary classifier's decision threshold.
        """
        target_encoding = self.target_encoding
        if not target_encoding.classes:
            return Predictions(target_encoding.compute_predictions(expected_values), expected_values)
        return Predictions(
            target_encoding.predict_classes(expected_values, threshold),
            expected_values,
            target_encoding.compute_probabilities(expected_values),
        )

    def _compute_intervals(
        self, values: VariableValues, expected_values: Floats, weights: Floats | None, level: float
    ) -> Floats:
        """Return prediction intervals of coverage `level` on the original scale, shape (rows, 2).

        `values` are the rows' variables, `expected_values` their fitted means and `weights` their observation
        weights.
        """
        target_encoding = self.target_encoding
        family = self.estimator.family
        if model := self.interval_model:
            inputs = intervals.build_scale_inputs(model, self.encoder, values, expected_values, weights)
            bounds = model.compute_bounds(family, inputs, level)
            return target_encoding.clip_values(target_encoding.to_original_scale(bounds))
        if family and family.is_count:
            variance = target_encoding.dispersion * family.compute_variance(expected_values)
            return target_encoding.clip_values(
                intervals.compute_count_intervals(expected_values, variance, level)
            )
        return target_encoding.clip_values(
            intervals.compute_residual_intervals(target_encoding, family, expected_values, level)
        )

    @property
    def _is_count_model(self) -> bool:
        """Whether the estimator's family is a count distribution."""
        family = self.estimator.family
        return family is not None and family.is_count

    @cached_property
    def _overflow_threshold(self) -> float:
        """The fitted mean at or above which a prediction is a `not_finite` error."""
        family = self.estimator.family
        return self.target_encoding.get_overflow_threshold(family.link.max_mean if family else np.inf)

    @cached_property
    def _fast_path(self) -> tuple[RowReader, RowPredictor] | None:
        """The `RowReader` and `RowPredictor` for single-row prediction, or None if either is unavailable."""
        reader, predict_row = RowReader.from_encoder(self.encoder), self.bound_estimator.get_row_predictor()
        return (reader, predict_row) if reader and predict_row else None

    @cached_property
    def _expected_ranges(self) -> list[tuple[float, float]]:
        """The range of each input outside which a value gets an `out_of_range` warning."""
        return get_expected_ranges(self.encoder)


def _find_overflow_errors(scores: Floats, existing_errors: Sequence[RowIssue]) -> list[RowIssue]:
    """Return a `not_finite` error for the rows with non-finite `scores` that are not in `existing_errors`."""
    overflow_mask = np.asarray(~np.isfinite(scores).all(axis=tuple(range(1, scores.ndim))))
    for error in existing_errors:
        overflow_mask[error.row_indices] = False
    return build_row_issues("not_finite", None, overflow_mask, _OVERFLOW_MESSAGE)
