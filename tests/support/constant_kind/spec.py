"""The options of `model.kind: constant`. A test copies this file to `engine/spec/constant.py`."""

from typing import Literal

from engine.spec.base import DisplayLabels, Encoding, ModelSpec


class ConstantSpec(ModelSpec):
    """Predicts the training mean, or the class proportions, for every row."""

    kind: Literal["constant"]

    encoding = Encoding(is_ordinal=True, allows_offset=False)
    labels = DisplayLabels(importance_note="No feature changes the prediction.")

    @property
    def display_name(self):
        """The name of this model kind in pages and reports."""
        return "constant prediction"
