"""Fits a constant prediction to each training set."""

from dataclasses import dataclass

import numpy as np
from engine.estimators.constant.estimator import ConstantEstimator

from engine.core.arrays import ALL_ROWS
from engine.data.design_matrix import EncodedBlock
from engine.data.shards import get_shard
from engine.estimators.fit_result import Attribution, FitResult
from engine.features.encoder import ORDINAL_CODING
from engine.preprocessing.encoder_fit import build_encoder


@dataclass(frozen=True)
class ConstantModels:
    """Implements `ModelSet` for several constants."""

    means: np.ndarray  # (models,), or (models, classes)

    def __len__(self):
        """Return the number of models."""
        return len(self.means)

    def predict_expected_values(self, block, row_selector=ALL_ROWS):
        """Return each model's constant for the rows `row_selector` of `block`.

        The shape is (models, rows), or (models, rows, classes) with one probability per class.
        """
        return np.repeat(self.means[:, None], len(block.target[row_selector]), axis=1)


def compute_target_mean(block, target_encoding):
    """Return the weighted mean target of `block`: shape (), or class proportions of shape (classes,)."""
    target = (
        np.eye(len(target_encoding.classes))[block.target.astype(int)]
        if target_encoding.is_per_class
        else block.target
    )
    return np.average(target, axis=0, weights=block.weights)


def fit_constant_model(context):
    """Return a `FitResult` of models that predict the weighted mean target of their training rows.

    One is fitted to `context.final_fit_fold_ids`, and one to the training folds of each validation split.
    """
    encoder = build_encoder(context.feature_statistics, ORDINAL_CODING)
    blocks = context.encode_shards(encoder)
    all_rows = EncodedBlock.from_blocks(list(blocks.map_shards(get_shard)))
    training_sets = [context.final_fit_fold_ids, *(split.train for split in context.splits)]
    training_blocks = [
        all_rows.take_rows(np.flatnonzero(all_rows.get_fold_mask(fold_ids))) for fold_ids in training_sets
    ]
    means = np.array([compute_target_mean(block, context.target_encoding) for block in training_blocks])
    return FitResult(
        spec=context.spec,
        encoder=encoder,
        estimator=ConstantEstimator(value=means[0].tolist()),
        blocks=blocks,
        models=ConstantModels(means),
        fold_models=[ConstantModels(mean[None]) for mean in means[1:]],
        compute_attribution=lambda sample: Attribution({}),
    )
