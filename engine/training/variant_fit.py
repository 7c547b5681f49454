"""Fitting with features that are selected per training set: short date parts, and codes.

The training sets usually share one fit. Otherwise each variant is fitted, and each split is scored
with the variant selected on its training rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from engine.core.arrays import ALL_ROWS, Floats, Integers
from engine.data.column_names import format_names
from engine.data.design_matrix import EncodedBlock, FoldIds
from engine.estimators.fit_result import FitResult, Trainer
from engine.model_selection.scoring import ModelSet, get_held_out_smearing
from engine.preprocessing.context import TrainingContext
from engine.preprocessing.date_spans import find_short_date_parts
from engine.preprocessing.feature_variants import FeatureVariant, apply_variant
from engine.spec.results import Diagnostic
from engine.training.code_detection import detect_codes


@dataclass(frozen=True)
class _VariantModels:
    """Implements `ModelSet` for models of several variants, where model i is from `variant_indices[i]`."""

    models_by_variant: Mapping[int, ModelSet]  # variant 0 reads `design`, and the others `variant_designs`
    variant_indices: Sequence[int]

    def __len__(self) -> int:
        """Return the number of models, one for each of `variant_indices`."""
        return len(self.variant_indices)

    @property
    def log_smearing(self) -> Floats | None:
        """Each model's log smearing (retransformation bias) correction, or None if none was estimated."""
        smearing_by_model = [
            smearing[index]
            for index, variant in enumerate(self.variant_indices)
            if (smearing := get_held_out_smearing(self.models_by_variant[variant])) is not None
        ]
        return np.array(smearing_by_model) if smearing_by_model else None

    def predict_expected_values(
        self, block: EncodedBlock, row_selector: slice | Integers = ALL_ROWS
    ) -> Floats:
        """Return each model's means for `row_selector` of `block`, shape (models, rows, ...).

        Each model reads the design matrix of its feature encoding (variant).
        """
        designs = [block.design, *block.variant_designs]
        means_by_variant = {
            variant: models.predict_expected_values(replace(block, design=designs[variant]), row_selector)
            for variant, models in self.models_by_variant.items()
        }
        return np.array(
            [means_by_variant[variant][index] for index, variant in enumerate(self.variant_indices)]
        )


def fit_with_variants(context: TrainingContext, trainer: Trainer) -> FitResult:
    """Fit `context` with `trainer`, choosing the feature encoding separately for each training set.

    The choice, a `FeatureVariant`, lists the date parts that span too few cycles and the integer columns that
    are categorical codes.
    """

    @cache
    def fit_variant(variant: FeatureVariant) -> FitResult:
        """Fit all training sets with the feature encoding `variant`, and add its diagnostics."""
        result = trainer(apply_variant(context, variant))
        return replace(
            result,
            diagnostics=[*result.diagnostics, *_generate_variant_diagnostics(context, variant, result)],
        )

    def fit_training_sets(variant_by_set: Mapping[FoldIds, FeatureVariant]) -> FitResult:
        """Return one result in which each training set's model uses its encoding in `variant_by_set`."""
        variant_by_model = [
            variant_by_set[context.final_fit_fold_ids],
            *(variant_by_set[split.train] for split in context.splits),
        ]
        variants = list(dict.fromkeys(variant_by_model))
        return _merge_variant_fits(
            context, [*map(fit_variant, variants)], [*map(variants.index, variant_by_model)]
        )

    date_parts_by_set = find_short_date_parts(context)
    # A nonparametric model reproduces its training rows, so its residuals would hide the codes' effects.
    pilot_fit = (
        None
        if context.spec.model.is_nonparametric
        else fit_training_sets(
            {fold_ids: FeatureVariant(date_parts) for fold_ids, date_parts in date_parts_by_set.items()}
        )
    )
    codes_by_set = detect_codes(context, pilot_fit)
    if pilot_fit and not any(codes_by_set.values()):
        return pilot_fit
    return fit_training_sets(
        {
            fold_ids: FeatureVariant(date_parts, codes_by_set[fold_ids])
            for fold_ids, date_parts in date_parts_by_set.items()
        }
    )


def _merge_variant_fits(
    context: TrainingContext, fits: Sequence[FitResult], variant_indices: Sequence[int]
) -> FitResult:
    """Merge `fits`, one for each feature encoding, into one result whose model 0 is that of `fits[0]`.

    The model of split i is taken from `fits[variant_indices[1 + i]]`.
    """
    final_fit, *fold_only_fits = fits
    if not fold_only_fits:
        return final_fit

    def truncate_to_depth(depth: int) -> FitResult:
        """Truncate the trees of each of `fits` to `depth`, and return the merged result."""
        truncated_fits = [fit.truncate_to_depth(depth) for fit in fits if fit.truncate_to_depth]
        return _merge_variant_fits(context, truncated_fits, variant_indices)

    variant_encoders = [fit.encoder for fit in fold_only_fits]
    return replace(
        final_fit,
        variant_encoders=variant_encoders,
        blocks=context.encode_shards(final_fit.encoder, variant_encoders),
        models=_VariantModels({variant: fit.models for variant, fit in enumerate(fits)}, variant_indices),
        fold_models=[
            _VariantModels({variant: fits[variant].fold_models[split_index]}, [variant])
            for split_index, variant in enumerate(variant_indices[1:])
        ],
        truncate_to_depth=truncate_to_depth if final_fit.truncate_to_depth else None,
    )


def _generate_variant_diagnostics(
    context: TrainingContext, variant: FeatureVariant, fit: FitResult
) -> Iterator[Diagnostic]:
    """Yield the diagnostics `short_date_range` and `code_column` for `fit`, where they apply.

    `variant` lists the date parts that span too few cycles, and the integer columns fitted as categories.
    """
    is_ordinal, statistics = context.spec.model.encoding.is_ordinal, context.feature_statistics
    if variant.short_date_parts:
        variables = [
            variable
            for variable in (*statistics.numbers, *statistics.categories)
            if variable.key in variant.short_date_parts
        ]
        variable_names = [variable.name for variable in variables]
        detail = (
            "one cycle of {}, so those features are omitted: the trend makes the same splits"
            if is_ordinal
            else "two cycles, too few to separate a trend from a cycle, so the terms of {} are shrunk "
            "towards 0 by empirical Bayes, and have no standard errors"
        )
        yield Diagnostic(
            code="short_date_range",
            severity="info",
            message=f"The dates span less than {detail.format(format_names(variable_names))}. "
            "To fit them without shrinkage, set `shrink_dates: false`.",
            columns=list(dict.fromkeys(variable.column for variable in variables)),
        )
    if variant.codes:
        categories = [category for category in fit.encoder.categories if category.column in variant.codes]
        names, pooled_count = (
            [category.column for category in categories],
            sum(len(category.pooled) for category in categories),
        )
        yield Diagnostic(
            code="code_column",
            severity="info",
            message=f"The integers in {format_names(names)} fit significantly better "
            "as levels than as a curve, so they are treated as categories"
            f"{'' if is_ordinal else ' with shrunk levels'}. "
            + f"The {pooled_count:,} rarest values are pooled as (other). " * bool(pooled_count)
            + "To fit them as numbers, set `detect_codes: false`.",
            columns=names,
        )
