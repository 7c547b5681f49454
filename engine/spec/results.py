"""Schemas of a model's training results: metrics, coefficients and diagnostics. Prediction uses none."""

from typing import Literal

from pydantic import Field

from engine.core.base_schema import Document
from engine.glm.family import Family
from engine.metrics.registry import MetricValues
from engine.spec.base import Label
from engine.spec.threshold import ThresholdCurve, ThresholdSearch
from engine.spec.training import TrainingSpec

Severity = Literal["severe", "warning", "info"]


class Diagnostic(Document):
    """A potential problem with the data or the fitted model."""

    code: str
    severity: Severity
    """A `severe` diagnostic prevents automatic promotion."""
    message: str
    columns: list[str] = []


class Coefficient(Document):
    """The coefficient of one term, with its inference statistics where the fit provides them."""

    term: str
    class_: Label | None = Field(None, alias="class", exclude_if=lambda label: label is None)
    value: float
    std_error: float | None = None
    p_value: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None


class Statistics(Document):
    """Goodness-of-fit statistics of a linear model, and the division of a boosted model's score."""

    aic: float | None = None
    deviance: float | None = None
    null_deviance: float | None = None
    df_residual: int | None = None
    dispersion: float | None = None
    clusters: int | None = Field(None, exclude_if=lambda cluster_count: cluster_count is None)
    """For clustered standard errors: the number of clusters, G. Tests have G − 1 degrees of freedom."""
    power: float | None = Field(None, exclude_if=lambda power: power is None)
    """The estimate for `model.power: auto`."""
    alpha: float | None = Field(None, exclude_if=lambda alpha: alpha is None)
    """The estimate for `model.alpha: auto`."""
    additive_fraction: float | None = Field(None, exclude_if=lambda fraction: fraction is None)
    """For boosting from an additive model: 1 − Var(score − that model's score) / Var(score)."""


class Metrics(Document):
    """A model's metrics on its training rows and on held-out rows, and the baseline's score."""

    train: MetricValues
    validation: MetricValues = {}
    baseline: MetricValues = {}
    """The spec's metric for predicting the training mean or class proportions, on the same folds."""
    baseline_margin: float | None = None
    """The held-out gain over that baseline, in paired standard errors."""
    holdout_margin: float | None = Field(None, exclude_if=lambda margin: margin is None)
    """The holdout's own margin, present if it was inconclusive and `baseline_margin` comes from 5 folds."""


class History(Document):
    """The training cost and validation metric at each recorded epoch or iteration."""

    epoch: list[int] = []
    cost: list[float] = []
    validation: list[float | None] = []
    best_epoch: int | None = None


class Candidate(Document):
    """One penalty evaluated by a search, with its held-out scores."""

    lambda_: float = Field(alias="lambda")
    """For a tree, the pruning penalty."""
    l1_ratio: float | None = None
    mean: float | None
    std_error: float | None
    folds: list[float | None]
    nonzero: int
    """The number of nonzero terms; for a tree, the number of leaves."""


class Search(Document):
    """The result of a penalty search: every candidate, the best, and the one-standard-error choice."""

    metric: str
    candidates: list[Candidate]
    best: Candidate
    one_se: Candidate


class CoefficientPath(Document):
    """Standardised coefficients (θ times the term's SD) at each searched λ, for the largest terms."""

    lambdas: list[float]
    terms: dict[str, list[float]]


class ScoredRowsDocument(Document):
    """A sample of at most 2,000 scored rows, stored so that charts work after the dataset is deleted."""

    held_out: bool
    """Whether each prediction comes from a fit that was not trained on the row."""
    actual: list[float]
    """For classification, the index in the model's `classes`."""
    predicted: list[float]
    probabilities: list[list[float]] = []
    ranked_probabilities: list[float] = []
    """The positive class's probabilities without the offset and exposure, if `auc` ranks by those."""
    weights: list[float] = []
    """Empty if the spec has no `weights`."""
    exposures: list[float] = []
    """For a regression, the factor by which the exposure and offset multiply the prediction, if they do."""
    offsets: list[float] = []
    """The amount that the offset adds to the prediction. Empty unless the link is the identity."""
    inputs: dict[str, list[float | str | None]] = {}
    """The raw values of the most important inputs. A datetime is in seconds since 1970."""


class TrainingRecord(Document):
    """The resolved spec of a trained model, with its coefficients, metrics and diagnostics."""

    spec: TrainingSpec
    """With every default resolved: training it again gives the same model."""
    rows: int
    lambda_: float | None = Field(None, alias="lambda")
    l1_ratio: float | None = None
    converged: bool = True
    theta: list[Coefficient] = []
    statistics: Statistics = Statistics()
    metrics: Metrics
    fold_scores: list[float | None] = []
    """The spec's metric on each fold."""
    importances: dict[str, float] = {}
    """Each feature's importance as a fraction of the total, in descending order."""
    diagnostics: list[Diagnostic] = []
    history: History = History()
    search: Search | None = None
    threshold_search: ThresholdSearch | None = None
    threshold_curve: ThresholdCurve | None = None
    path: CoefficientPath | None = None
    term_exposures: dict[str, list[float]] = {}
    """By term name, `TermView.exposures` in row-major order."""
    scored: ScoredRowsDocument

    def build_family(self) -> Family | None:
        """Return the family of `spec`, with the estimate in `statistics` for an `auto` parameter."""
        family, estimate = self.spec.model.get_family(), self.statistics.power or self.statistics.alpha
        return family.replace_parameter(estimate) if family and estimate else family


class TreeNode(Document):
    """One node of a decision tree, with its prediction and, unless it is a leaf, its split."""

    id: int
    parent: int | None
    depth: int
    rows: int
    """The number of training rows in the node."""
    condition: str | None
    """The condition on the branch from the parent to this node."""
    prediction: int | float | str
    probabilities: list[float] | None = None
    """In the order of the model's `classes`."""
    feature: str | None = None
    threshold: float | None = None
    """A number goes left if it is at most this. Null if the split only tests for a missing value."""
    levels: list[str] | None = None
    """The levels that go left."""
    missing: Literal["left", "right"] | None = None
    """The branch taken by a missing value or an unseen level."""
    left: int | None = None
    right: int | None = None


class TreeView(Document):
    """A decision tree as a list of nodes and as rules."""

    depth: int
    leaves: int
    truncated: bool
    """Whether deeper nodes are omitted, because of `max_depth` or the limit of 5,000 nodes."""
    nodes: list[TreeNode]
    rules: list[str]
    """One rule for each returned node without returned children, from left to right."""
