"""The `Estimator` of boosted trees."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np

from engine.core.arrays import Floats
from engine.data.target import TargetEncoding
from engine.estimators.additive.estimator import AdditiveEstimator, BoundAdditiveEstimator
from engine.estimators.base import RowPredictor, ScoreDecomposition, validate_family
from engine.estimators.boosting.document import BoostingDocument
from engine.estimators.boosting.ensemble import Ensemble
from engine.features.encoder import Encoder, VariableValues
from engine.glm.families import make_family
from engine.glm.family import Family


@dataclass(frozen=True, eq=False)
class BoostingEstimator:
    """Implements `Estimator`. The raw score is `intercept` + `start_weight`·`start` + trees + offsets."""

    family: Family
    intercept: Floats  # (outputs,)
    ensemble: Ensemble
    start: AdditiveEstimator | None = None
    start_weight: float = 1.0

    kind = "boosting"

    def bind_encoder(self, encoder: Encoder, target_encoding: TargetEncoding) -> BoundBoostingEstimator:
        """Return the predictor of the trees and any additive model, for `encoder` and `target_encoding`."""
        # With the identity link, the additive model's row predictor returns its score.
        start_predictor = (
            BoundAdditiveEstimator(self.start.document, make_family("gaussian"), encoder, target_encoding)
            if self.start
            else None
        )
        return BoundBoostingEstimator(
            self.family, self.intercept, self.ensemble, start_predictor, self.start_weight, encoder
        )

    def shift_intercept(self, shift: float) -> Self:
        """Return a copy with `shift` added to each output's intercept."""
        return replace(self, intercept=self.intercept + shift)

    def to_document(self) -> BoostingDocument:
        """Serialise the family, intercept, trees and any initial additive model."""
        start_document = self.start.to_document() if self.start else None
        return BoostingDocument.from_arrays(
            self.family, self.intercept, self.ensemble, start_document, self.start_weight
        )

    @classmethod
    def from_document(
        cls, document: BoostingDocument, encoder: Encoder, target_encoding: TargetEncoding
    ) -> Self:
        """Build the estimator from `document`, validating it against `encoder` and `target_encoding`."""
        family = document.build_family()
        ensemble = document.to_ensemble(encoder, validate_family(family, target_encoding))
        start_estimator = (
            AdditiveEstimator.from_document(document.start, encoder, target_encoding)
            if document.start
            else None
        )
        if start_estimator and start_estimator.family != family:
            raise ValueError("`start` must have the model's `family`, `link` and family parameters")
        return cls(family, np.array(document.intercept), ensemble, start_estimator, document.start_weight)


@dataclass(frozen=True, eq=False)
class BoundBoostingEstimator:
    """Implements `BoundEstimator`."""

    family: Family
    intercept: Floats
    ensemble: Ensemble
    start: BoundAdditiveEstimator | None
    start_weight: float
    encoder: Encoder

    def predict_raw(self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int) -> Floats:
        """Return the link-scale scores of the `row_count` rows in `values`: shape (rows[, classes]).

        A score is the sum of the intercept, the trees, `offsets` and the weighted additive model, if any.
        """
        scores = self.ensemble.compute_scores(values, row_count) + self.intercept[:, None]
        scores = sum(offsets.values(), scores)
        scores = np.ascontiguousarray(scores.T) if self.family.has_score_per_class else scores[0]
        if self.start:
            scores += self.start_weight * self.start.predict_raw(values, {}, row_count)
        return scores

    def compute_contributions(
        self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int
    ) -> ScoreDecomposition:
        """Decompose the scores of the `row_count` rows in `values` by variable, and by each of `offsets`.

        Each split contributes the change in node mean to its variable, and any additive model contributes its
        weighted terms. The baseline is the mean training score.
        """
        mean_score, contributions = self.ensemble.compute_contributions(values, row_count)
        output_selector = slice(None) if self.family.has_score_per_class else 0
        variables = (*self.encoder.numbers, *self.encoder.categories)
        start_decomposition = (
            self.start.compute_contributions(values, {}, row_count)
            if self.start
            else ScoreDecomposition(np.zeros(()), ())
        )
        components = chain(
            (
                (column_names, self.start_weight * component)
                for column_names, component in start_decomposition.components
            ),
            (
                ((variable.column,), contribution[output_selector])
                for variable, contribution in zip(variables, contributions, strict=True)
            ),
            (((name,), offset) for name, offset in offsets.items()),
        )
        return ScoreDecomposition(
            np.array(
                self.start_weight * start_decomposition.baseline
                + (self.intercept + mean_score)[output_selector]
            ),
            components,
        )

    def get_row_predictor(self) -> RowPredictor:
        """Return the function that predicts a single row. Every boosted model has one."""
        return self._predict_row

    def _predict_row(self, values: VariableValues) -> float | Floats:
        """Return one row's expected value, or its class probabilities with shape (1, classes)."""
        scores = self.ensemble.compute_row_scores(values) + self.intercept
        if self.start and (predict_start := self.start.get_row_predictor()):
            scores += self.start_weight * np.asarray(predict_start(values)).ravel()
        if self.family.has_score_per_class:
            return self.family.compute_mean(scores[None])
        return float(self.family.link.inverse(scores.item()))
