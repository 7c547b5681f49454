"""`FitResult`, the return type of every model kind's trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from engine.data.design_matrix import DesignMatrix, EncodedBlock, TrainingRows
from engine.data.shards import Shards
from engine.data.target import TargetEncoding
from engine.estimators.base import Estimator
from engine.features.encoder import Encoder
from engine.glm.family import Family
from engine.model_selection.baseline import FitNullIntercepts
from engine.model_selection.scoring import ModelSet
from engine.preprocessing.context import TrainingContext, encode_rows
from engine.spec.results import Coefficient, CoefficientPath, Diagnostic, History, Search, Statistics
from engine.spec.training import TrainingSpec


class RecordDetails(TypedDict, total=False):
    """The fields of `TrainingRecord` that only some model kinds set."""

    lambda_: float | None
    l1_ratio: float | None
    theta: list[Coefficient]
    statistics: Statistics
    path: CoefficientPath | None


@dataclass(frozen=True)
class Attribution:
    """The attribution of a fit's score to its features, estimated from a sample of rows."""

    importances: dict[str, float]  # by feature name, on any scale
    estimator: Estimator | None = None  # replaces the fit's, if its explanations depend on the sample
    diagnostics: Sequence[Diagnostic] = ()


@dataclass(frozen=True)
class FitResult:
    """The final fit and the validation fits of one spec, before they are evaluated."""

    spec: TrainingSpec  # with the choices that the trainer made
    encoder: Encoder
    estimator: Estimator
    blocks: Shards[EncodedBlock]  # all rows, encoded by `encoder`
    models: ModelSet  # the final fit, then each split's
    fold_models: Sequence[ModelSet]  # each split's fit separately
    # Both callables take a sample of encoded rows.
    compute_attribution: Callable[[DesignMatrix], Attribution]
    build_details: Callable[[DesignMatrix], RecordDetails] = field(default=lambda sample: RecordDetails())
    # The baseline needs it where there is an offset, and the model without features has no closed form.
    fit_null_intercepts: FitNullIntercepts | None = None
    # Returns the result with the `models` of a lower `max_depth`. Needed if `ModelSpec.is_nested_by_depth`.
    truncate_to_depth: Callable[[int], FitResult] | None = None
    converged: bool = True
    history: History = field(default_factory=History)
    search: Search | None = None
    diagnostics: Sequence[Diagnostic] = ()
    variant_encoders: Sequence[Encoder] = ()  # of the splits that chose other features than the final fit

    def encode_rows(self, target_encoding: TargetEncoding, rows: TrainingRows) -> EncodedBlock:
        """Encode the features of `rows` with this fit's encoders, and the target with `target_encoding`."""
        return encode_rows(self.encoder, target_encoding, rows, self.variant_encoders)

    @property
    def family(self) -> Family | None:
        """The estimator's exponential family, if it has one."""
        return self.estimator.family


Trainer = Callable[[TrainingContext], FitResult]
