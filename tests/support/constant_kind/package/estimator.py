"""The `Estimator` of a constant prediction."""

from typing import Literal

import numpy as np

from engine.core.base_schema import Document
from engine.estimators.base import ScoreDecomposition


class ConstantEstimator(Document):
    """A constant prediction. It also implements `BoundEstimator` and is the model file's section."""

    kind: Literal["constant"] = "constant"
    value: float | list[float]
    """The mean, the positive class's probability, or each class's probability."""

    @property
    def family(self):
        """None, because a constant prediction has no GLM family."""
        return None

    def bind_encoder(self, encoder, target_encoding):
        """Return `self`, because prediction needs no lookup tables."""
        return self

    def to_document(self):
        """Return `self` as the model file's `estimator` section."""
        return self

    @classmethod
    def from_document(cls, document, encoder, target_encoding):
        """Return `document`. Raise ValueError if its value has the wrong shape for `target_encoding`."""
        expected_shape = (len(target_encoding.classes),) if target_encoding.is_per_class else ()
        if np.shape(document.value) != expected_shape:
            raise ValueError(f"`value` has shape {np.shape(document.value)}, but must have {expected_shape}")
        return document

    def predict_raw(self, values, offsets, row_count):
        """Return `self.value` repeated `row_count` times: shape (rows,) or (rows, classes).

        The encoded features `values` and the `offsets` are ignored.
        """
        return np.full((row_count, *np.shape(self.value)), self.value)

    def compute_contributions(self, values, offsets, row_count):
        """Return a `ScoreDecomposition` with `self.value` as the baseline and no per-input components."""
        return ScoreDecomposition(baseline=np.array(self.value), components=[])

    def get_row_predictor(self):
        """Return None, because this model kind has no single-row fast path."""
