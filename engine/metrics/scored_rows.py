"""`ScoredRows`, the input of every metric."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.core.arrays import Floats, Integers, Mask
from engine.data.target import MAX_LOG_TARGET, TargetEncoding
from engine.glm.family import Family
from engine.glm.links import MIN_POSITIVE

Accumulator = NDArray[Any]

MIN_PROBABILITY = np.finfo(np.float64).eps
RANKED_SCORE_DECIMALS = 8


@dataclass(frozen=True)
class ScoredRows:
    """Predictions and observed targets, on the original scale. `TargetEncoding` documents the shapes."""

    target_encoding: TargetEncoding
    family: Family | None
    target: Floats
    predicted: Floats
    weights: Floats | None = None
    offset: Floats | None = None  # what the offset and the exposure add to each row's score
    thresholds: Floats | None = None  # (models, 1): each model's replacement for the encoding's threshold

    @cached_property
    def exposures(self) -> Floats | None:
        """exp(`offset`) if the offset multiplies the mean (under `cloglog`, the hazard), otherwise None."""
        is_multiplicative = self.target_encoding.transform or self.link_name in ("log", "cloglog")
        if self.offset is None or not is_multiplicative:
            return None
        return np.exp(np.clip(self.offset, -MAX_LOG_TARGET, MAX_LOG_TARGET))

    @property
    def exposure_weights(self) -> Floats:
        """`row_weights` times any `exposures`: each row's term in the denominator of a rate."""
        return self.row_weights if self.exposures is None else self.row_weights * self.exposures

    @property
    def ranked_probabilities(self) -> Floats:
        """The probabilities that the AUC ranks: at an offset of 0, unless `metric_baseline` is `mean`.

        With the offset included, a model with uninformative features would have the AUC of the exposure.
        """
        if self.offset is None or not self.family or self.target_encoding.metric_baseline == "mean":
            return self.predicted
        link = self.family.link
        scores = link.forward(np.clip(self.predicted, MIN_POSITIVE, 1 - MIN_PROBABILITY)) - self.offset
        # Rounding restores the ties between rows that differ only in their offsets.
        probabilities: Floats = link.inverse(scores.round(RANKED_SCORE_DECIMALS))
        return probabilities

    @property
    def link_name(self) -> str:
        """The name of the family's link, or `identity` if there is no family."""
        return self.family.link.name if self.family else "identity"

    @cached_property
    def row_weights(self) -> Floats:
        """`weights`, or ones if the rows are unweighted."""
        return np.ones(len(self.target)) if self.weights is None else self.weights

    @cached_property
    def _total_weight(self) -> float:
        """The sum of `weights`, or the row count if the rows are unweighted."""
        return len(self.target) if self.weights is None else float(self.weights.sum())

    @cached_property
    def actual_classes(self) -> Integers:
        """Each row's observed class, as an index into `target_encoding.classes`."""
        return self.target_encoding.to_class_indices(self.target)

    @property
    def predicted_classes(self) -> Integers:
        """Each row's predicted class, as an index into `target_encoding.classes`."""
        return self.target_encoding.predict_classes(self.predicted, self.thresholds)

    def take_rows(self, selector: Mask | Integers) -> ScoredRows:
        """Return the rows at the mask or indices `selector`. `self.predicted` must have no model axis."""
        return replace(
            self,
            target=self.target[selector],
            predicted=self.predicted[selector],
            weights=None if self.weights is None else self.weights[selector],
            offset=None if self.offset is None else self.offset[selector],
        )

    def compute_weighted_sums(self, *quantities: Floats) -> Accumulator:
        """Return the total weight, then the weighted sum of each of `quantities`, along the last axis."""
        accumulator = np.empty((*quantities[0].shape[:-1], 1 + len(quantities)))
        accumulator[..., 0] = self._total_weight
        for index, quantity in enumerate(quantities, 1):
            accumulator[..., index] = (
                np.add.reduce(quantity, -1)
                if self.weights is None
                else np.einsum("...i,i->...", quantity, self.weights)
            )
        return accumulator
