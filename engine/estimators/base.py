"""The interfaces of a fitted model. The API process imports their implementations, which use only NumPy."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

from engine.core.arrays import Floats
from engine.core.base_schema import Document
from engine.data.target import TargetEncoding
from engine.features.encoder import Encoder, VariableValues
from engine.glm.family import Family
from engine.spec.base import ModelSpec
from engine.spec.results import Coefficient, TreeView
from engine.spec.terms import TermViews

# Column names, and their contribution to the score: shape (rows,) or (classes, rows).
ScoreComponent = tuple[tuple[str, ...], Floats]
# Maps one row's Python numbers to its expected value: a float, or shape (1, classes) with `is_per_class`.
# It returns None for a row that needs the vectorised path, as when the score overflows.
RowPredictor = Callable[[VariableValues], float | Floats | None]
# One row's contribution by word or word pair, in descending magnitude. With a score per class, it is a list.
WordContributions = dict[str, Any]
MAX_EXPLAINED_WORDS = 10


@dataclass(frozen=True)
class ScoreDecomposition:
    """Each row's raw score, as `baseline` plus the sum of `components`."""

    baseline: Floats  # shape () or (classes,)
    components: Iterable[ScoreComponent]  # consumed once, so it may be a generator
    paths: list[list[str]] | None = None  # for each row, the split conditions from the root to its leaf
    words: Mapping[str, Sequence[WordContributions]] = field(default_factory=dict)  # by text column, then row


class BoundEstimator(Protocol):
    """An estimator with the lookup tables for one encoder and target encoding. A `Predictor` caches one."""

    def predict_raw(self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int) -> Floats:
        """Return the raw scores: (row_count,), or (row_count, classes) with `TargetEncoding.is_per_class`.

        `offsets` maps each offset or exposure column to its addend, shape (row_count,). Scores are on the
        link scale of `Estimator.family`. Without a family they are the expected values, and are finite.
        """

    def compute_contributions(
        self, values: VariableValues, offsets: Mapping[str, Floats], row_count: int
    ) -> ScoreDecomposition:
        """Decompose the raw scores of the `row_count` rows in `values` into a baseline and contributions.

        The components, which include `offsets`, sum with the baseline to the result of `predict_raw`.
        """

    def get_row_predictor(self) -> RowPredictor | None:
        """Return the fast path for one row without missing values or offsets, or None if there is none."""


class Estimator(Protocol):
    """The fitted parameters of one model."""

    @property
    def kind(self) -> str:
        """The model kind's name, such as `linear`, which is its key in `MODEL_KINDS`."""

    @property
    def family(self) -> Family | None:
        """The family whose inverse link maps raw scores to expected values, or None for the identity."""

    def bind_encoder(self, encoder: Encoder, target_encoding: TargetEncoding) -> BoundEstimator:
        """Return the object that predicts the target from the `VariableValues` that `encoder` produces."""

    def to_document(self) -> Document:
        """Return the model file's `estimator` section, an instance of `ModelKind.document_class`."""

    @classmethod
    def from_document(cls, document: Any, encoder: Encoder, target_encoding: TargetEncoding) -> Self:
        """Build the estimator from an untrusted instance of `ModelKind.document_class`.

        Raise `ValueError` unless its shapes, indices and values match `encoder` and `target_encoding`.
        """


@runtime_checkable
class HasAdjustableIntercept(Protocol):
    """An `Estimator` whose intercept can be changed after the fit."""

    def shift_intercept(self, shift: float) -> Estimator:
        """Return a copy of the estimator with `shift` added to its intercept, and so to every raw score."""


@runtime_checkable
class HasCoefficients(Protocol):
    """A `BoundEstimator` with one coefficient per encoder term and output."""

    def list_coefficients(self) -> list[Coefficient]:
        """Return each output's intercept and coefficients, in the data's units, without standard errors."""


@runtime_checkable
class HasTermViews(Protocol):
    """A `BoundEstimator` whose score is a sum of tables of one or two variables."""

    def build_term_views(self, coefficients: Sequence[Coefficient] = ()) -> TermViews:
        """Return each output's intercept, and each term's table of values by knot or level.

        `coefficients` are the fitted coefficients in the training record (its field `theta`).
        """


@runtime_checkable
class HasStabilizedFit(Protocol):
    """A `BoundEstimator` in which the effects of nearly collinear features may cancel."""

    def build_stabilized_estimator(self) -> Estimator:
        """Return an estimator without the mutually cancelling effects of nearly collinear features.

        It is for explanations only, because its predictions differ from those of the fitted model.
        """


@runtime_checkable
class HasTreeStructure(Protocol):
    """A `BoundEstimator` that is a single decision tree."""

    def get_depth(self) -> int:
        """Return the number of splits on the longest path from the root."""

    def is_leaf(self, node: int) -> bool:
        """Return whether the node whose `TreeNode.id` is `node` has no children."""

    def build_tree_view(self, max_depth: int | None = None) -> TreeView:
        """Return the tree's nodes and decision rules down to `max_depth`.

        The default is the greatest depth that the view's limit on the node count allows.
        """


@dataclass(frozen=True)
class WarmupSpec:
    """A small training run that makes Numba compile some of a kind's kernels before the first job."""

    name: str  # unique among all kinds
    model: Mapping[str, Any]  # the spec's `model` section; the features are x0, x1, ... and `group`
    is_classification: bool = False
    is_low_priority: bool = False  # if so, it runs after every kind's other specs
    has_text: bool = False
    row_count: int = 60
    numeric_feature_count: int = 2


@dataclass(frozen=True)
class ModelKind:
    """A model kind's entry in `engine.estimators.registry`."""

    name: str  # the value of `kind` in its spec, estimator and document
    spec_class: type[ModelSpec]
    estimator_class: type[Estimator]
    document_class: type[Document]  # the schema of the model file's `estimator` section
    # "module:function" of a `Trainer`. It is a string because trainers import Numba, and the API must not.
    trainer_path: str
    warmup_specs: Sequence[WarmupSpec] = ()


def validate_family(family: Family, target_encoding: TargetEncoding) -> int:
    """Return the number of outputs. Raise `ValueError` unless `family` matches `target_encoding`."""
    classes, is_per_class = target_encoding.classes, target_encoding.is_per_class
    if (family.is_classification, family.has_score_per_class) != (bool(classes), is_per_class):
        raise ValueError(
            f"`family` is {family.name}, which is incompatible with a target of {len(classes):,} classes"
        )
    if family.quantile != target_encoding.quantile:
        raise ValueError(
            f"the estimator's `quantile` is {family.quantile}, but the target's is {target_encoding.quantile}"
        )
    return len(classes) if is_per_class else 1
