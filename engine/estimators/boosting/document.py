"""A boosted model's section of the model file, and its validation against the other sections."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from engine.core.arrays import Floats
from engine.core.base_schema import Document
from engine.estimators.additive.document import AdditiveDocument
from engine.estimators.boosting.ensemble import Ensemble, LevelEncoding
from engine.estimators.family_document import FamilyDocument, serialize_family
from engine.features.encoder import Encoder
from engine.glm.family import Family
from engine.spec.boosting import MAX_DEPTH

# Bounded so that no sum of values overflows, and every integer fits in an int64.
Score = Annotated[float, Field(ge=-1e200, le=1e200)]
Count = Annotated[int, Field(ge=0, le=2**53)]


class LevelEncodingDocument(Document):
    """A numeric feature that is looked up by a category's level."""

    category: Count
    """An index into `encoder.categories`."""
    values: list[float]
    """One value for each level, then one for a missing or unseen level."""


class BoostedTreeDocument(Document):
    """A symmetric tree. Bit i of a row's leaf index is 1 if the row goes right at `splits[i]`."""

    splits: list[Count]
    """Indices into the model's `splits`."""
    values: list[list[Score]]
    """For each output, each leaf's value."""
    rows: list[Count]
    """Each leaf's number of training rows. They affect explanations only."""


class BoostingDocument(FamilyDocument):
    """A boosted model's `estimator` section of the model file."""

    kind: Literal["boosting"]
    intercept: list[Score]
    """One value for each output."""
    depth: int = Field(ge=1, le=MAX_DEPTH)
    encodings: list[LevelEncodingDocument]
    splits: list[tuple[Count, float, bool]]
    """A feature, the threshold above which a row goes right, and whether a missing value goes right.

    The features are `encoder.numbers`, followed by `encodings`.
    """
    trees: list[BoostedTreeDocument]
    start: AdditiveDocument | None = None
    """The additive model to whose score the trees add."""
    start_weight: float = Field(1.0, gt=0, le=1)
    """The factor on the score of `start`."""

    @classmethod
    def from_arrays(
        cls,
        family: Family,
        intercept: Floats,
        ensemble: Ensemble,
        start_document: AdditiveDocument | None,
        start_weight: float,
    ) -> Self:
        """Serialise a boosted model of `family`, with `intercept` of shape (outputs,) and `ensemble`.

        `start_document` is the additive model that boosting started from, if any, and `start_weight`
        multiplies its score.
        """
        split_fields = (ensemble.split_features, ensemble.split_thresholds, ensemble.split_missing_right)
        tree_fields = (ensemble.tree_splits, ensemble.leaf_values.swapaxes(0, 1), ensemble.leaf_row_counts)
        return cls.model_validate(
            {
                "kind": "boosting",
                **serialize_family(family),
                "intercept": intercept.tolist(),
                "start": start_document,
                "start_weight": start_weight,
                "depth": ensemble.tree_splits.shape[1],
                "encodings": [
                    {"category": encoding.category, "values": encoding.values.tolist()}
                    for encoding in ensemble.encodings
                ],
                "splits": list(zip(*(field.tolist() for field in split_fields), strict=True)),
                "trees": [
                    {"splits": splits, "values": values, "rows": row_counts}
                    for splits, values, row_counts in zip(
                        *(field.tolist() for field in tree_fields), strict=True
                    )
                ],
            }
        )

    def to_ensemble(self, encoder: Encoder, output_count: int) -> Ensemble:
        """Return the trees as arrays. Raise `ValueError` if they don't match `encoder` and `output_count`."""
        leaf_count = 1 << self.depth
        if len(self.intercept) != output_count:
            raise ValueError(
                f"`intercept` must have {output_count} value(s), but has {len(self.intercept):,}"
            )
        self._validate_feature_indices(encoder)
        for index, tree in enumerate(self.trees):
            if len(tree.splits) != self.depth or max(tree.splits) >= len(self.splits):
                raise ValueError(
                    f"`trees[{index}].splits` must be {self.depth} indices below {len(self.splits):,}"
                )
            if [len(leaf_values) for leaf_values in tree.values] != [leaf_count] * output_count:
                raise ValueError(
                    f"`trees[{index}].values` must be {output_count} list(s) of {leaf_count} values"
                )
            if len(tree.rows) != leaf_count:
                raise ValueError(f"`trees[{index}].rows` must have {leaf_count} values")
        leaf_values = np.array([tree.values for tree in self.trees]).reshape(-1, output_count, leaf_count)
        return Ensemble(
            [LevelEncoding(encoding.category, np.array(encoding.values)) for encoding in self.encodings],
            np.array([feature for feature, _, _ in self.splits], np.intp),
            np.array([threshold for _, threshold, _ in self.splits], np.float64),
            np.array([is_missing_right for _, _, is_missing_right in self.splits], np.bool_),
            np.array([tree.splits for tree in self.trees], np.intp).reshape(-1, self.depth),
            np.ascontiguousarray(leaf_values.swapaxes(0, 1)),
            np.array([tree.rows for tree in self.trees], np.int64).reshape(-1, leaf_count),
        )

    def _validate_feature_indices(self, encoder: Encoder) -> None:
        """Raise `ValueError` if `encodings` or `splits` names a variable or level that `encoder` lacks."""
        categories = encoder.categories
        for index, encoding in enumerate(self.encodings):
            if encoding.category >= len(categories):
                raise ValueError(f"`encodings[{index}].category` must be below {len(categories):,}")
            if len(encoding.values) != (value_count := len(categories[encoding.category].levels) + 1):
                raise ValueError(f"`encodings[{index}].values` must have {value_count:,} values")
        feature_count = len(encoder.numbers) + len(self.encodings)
        if any(feature >= feature_count for feature, _, _ in self.splits):
            raise ValueError(f"the feature of each of `splits` must be below {feature_count:,}")
