"""Request and result schemas of comparisons and curves, and their validation at submission."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from engine.core.base_schema import Document, format_field_path
from engine.core.errors import EngineError
from engine.data.table import Schema
from engine.estimators.registry import MODEL_KINDS
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.base import PenaltyStrength, Selection
from engine.spec.family import FamilySpec
from engine.spec.results import Diagnostic
from engine.spec.splits import NoValidation
from engine.spec.training import TrainingSpec

MAX_CANDIDATES = 50
MAX_CURVE_VALUES = 100
BASELINE_LABEL = "baseline"
# These fields determine the rows, the folds and the score, so they are the same for every candidate.
_SHARED_FIELDS = (
    "target",
    "default_positive_class",
    "filter",
    "weights",
    "validation",
    "group_duplicates",
    "metric",
    "seed",
)

Vary = Literal["training_size", "degree", "max_depth", "lambda"]
Verdict = Literal["underfit", "overfit", "more_data_would_help", "good_fit"]


def apply_overrides(spec: TrainingSpec, overrides: Mapping[str, Any]) -> TrainingSpec:
    """Return a validated `TrainingSpec` with the fields of `spec` replaced by `overrides`.

    `model_overrides`, `derive` and `reference` are merged by key. Changing `model.kind` resets the
    kind-specific options. The family is inherited if both kinds have one. Raise `EngineError` if the result
    is invalid.
    """
    fields = spec.model_dump(include=set(TrainingSpec.model_fields))
    model_overrides = overrides.get("model")
    if isinstance(model_overrides, dict) and model_overrides.get("kind", spec.model.kind) != spec.model.kind:
        fields["model"] = spec.model.model_dump(include={"positive_class", "threshold", "monotone"})
        kind = MODEL_KINDS.get(str(model_overrides["kind"]))
        has_family = kind is not None and issubclass(kind.spec_class, FamilySpec)
        if has_family and isinstance(spec.model, FamilySpec) and "family" not in model_overrides:
            fields["model"] |= spec.model.get_family_options()
        fields |= {"basis": [], "interactions": [], "reference": {}}  # a tree supports none of these
        fields["text"] = spec.text and []
    for name, value in overrides.items():
        is_merged = name in ("model", "derive", "reference") and isinstance(value, dict)
        fields[name] = fields[name] | value if is_merged else value
    try:
        new_spec = TrainingSpec.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        location, message = (
            format_field_path(first_error["loc"]),
            first_error["msg"].removeprefix("Value error, "),
        )
        raise EngineError("invalid_spec", f"{location}: {message}" if location else message) from None
    if spec.cluster_column not in (None, new_spec.cluster_column) and new_spec.features is None:
        # Without its role, the column would become a default feature.
        return new_spec.model_copy(update={"exclude": [*new_spec.exclude, spec.cluster_column]})
    return new_spec


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    """Re-raise any `EngineError` from the block with `prefix` prepended to its detail."""
    try:
        yield
    except EngineError as error:
        raise EngineError(error.code, f"{prefix}: {error.detail}") from None


class CandidateSpec(Document):
    """A label, and any fields of a training spec that differ from the shared ones."""

    model_config = ConfigDict(extra="allow")
    label: str = Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]+$")


class CompareSpec(TrainingSpec):
    """A comparison job: the shared training spec, and the candidates that vary it."""

    candidates: Annotated[list[CandidateSpec], Field(min_length=1, max_length=MAX_CANDIDATES)] | None = None
    """If omitted, candidates are generated automatically."""
    interpretable_only: bool = False
    """Compare only interpretable model kinds, which excludes boosting."""

    def build_shared_spec(self) -> TrainingSpec:
        """Return the shared fields as a `TrainingSpec`, without `candidates`."""
        return apply_overrides(self, {})

    def build_candidate_specs(self) -> dict[str, TrainingSpec]:
        """Return each candidate's full spec by label. Raise `EngineError` if a candidate is invalid."""
        specs: dict[str, TrainingSpec] = {}
        for candidate in self.candidates or ():
            with _prefix_errors(f"Candidate {candidate.label!r}"):
                if candidate.label in (*specs, BASELINE_LABEL):
                    raise EngineError(
                        "duplicate_label", "`label` is a duplicate or reserved; choose another."
                    )
                specs[candidate.label] = apply_overrides(self, candidate.model_extra or {})
                self._check_shared_fields(specs[candidate.label])
                if self.interpretable_only and not (model := specs[candidate.label].model).is_interpretable:
                    raise EngineError(
                        "invalid_spec",
                        f"`model.kind: {model.kind}` is not interpretable. Remove the candidate, or "
                        "`interpretable_only`.",
                    )
        return specs

    def _check_shared_fields(self, candidate: TrainingSpec) -> None:
        """Raise `EngineError` if `candidate` changes a field that determines the rows, folds or score."""
        differing_fields = [
            name for name in _SHARED_FIELDS if getattr(candidate, name) != getattr(self, name)
        ]
        differing_fields += [
            f"derive.{name}" for name in self.derive if candidate.derive.get(name) != self.derive[name]
        ]
        differing_fields += ["model.positive_class"] * (
            candidate.model.positive_class != self.model.positive_class
        )
        if differing_fields:
            raise EngineError(
                "not_comparable",
                f"`{differing_fields[0]}` must be the same for every candidate; "
                "set it once, at the top level of the spec.",
            )


class Failure(Document):
    """The error that a candidate failed with."""

    code: str
    detail: str


class Elimination(Document):
    """The result on one fold, after which an automatic candidate was dropped."""

    reference_label: str
    """The interpretable candidate that scored better."""
    difference: float
    """How much worse its score was on that fold, in the metric's units."""
    std_error: float
    """The paired standard error of `difference`."""


class InterpretabilityCost(Document):
    """The score difference between the best interpretable candidate and the best candidate."""

    difference: float
    """How much worse its score is, in the metric's units. 0 if it is the best."""
    relative_difference: float | None
    """`difference` as a fraction of the best score."""
    std_error: float | None
    """The paired standard error of `difference`. Null if too few rows or groups are held out."""
    is_significant: bool
    """Whether `difference` is statistically significant: over two standard errors."""


class Standing(Document):
    """One entry of a leaderboard: a candidate or the baseline."""

    label: str
    model_id: str | None = None
    """Null for the baseline, and for a candidate that failed."""
    score: float | None = None
    """The metric's mean over the folds."""
    std_error: float | None = None
    error: Failure | None = None


class CompareResult(Document):
    """The result of a comparison: the ranked candidates, and the best candidate's diagnostics."""

    metric: str
    leaderboard: list[Standing]
    """Sorted from the best score, including the baseline. Failed candidates are last."""
    best_label: str
    """The label of the best candidate, even if the baseline scores better."""
    best_model_id: str | None = None
    best_interpretable_label: str | None = None
    """The simplest interpretable candidate within one paired standard error of the best interpretable one."""
    best_interpretable_model_id: str | None = None
    interpretability_cost: InterpretabilityCost | None = None
    dropped: dict[str, Elimination] = {}
    """By label, the automatic candidates that scored significantly worse on one fold; not ranked."""
    diagnostics: list[Diagnostic] = []

    def assign_model_ids(self, model_ids: Mapping[str, str]) -> Self:
        """Return a copy of this result with the ids of the stored models, from `model_ids` by label."""
        leaderboard = [
            entry.model_copy(update={"model_id": model_ids.get(entry.label)}) for entry in self.leaderboard
        ]
        return self.model_copy(
            update={
                "leaderboard": leaderboard,
                "best_model_id": model_ids[self.best_label],
                "best_interpretable_model_id": model_ids.get(self.best_interpretable_label or ""),
            }
        )


class CurveSpec(TrainingSpec):
    """A curve job: a training spec, and the parameter or training size to vary."""

    vary: Vary
    values: Annotated[list[PenaltyStrength], Field(min_length=1, max_length=MAX_CURVE_VALUES)] | None = None
    """For `training_size`, fractions of the training rows (up to 1) or row counts."""
    select: Selection = "best"
    """Whether the result's `best` is the best score, or the simplest within one standard error of it."""

    @model_validator(mode="before")
    @classmethod
    def _fill_model_defaults(cls, fields: Any) -> Any:
        """Default `model.kind` to `tree` for `vary: max_depth`, and move `model.select` to `select`.

        `model.select` is not moved for a learning curve, or if `select` is set.
        """
        if not isinstance(fields, dict) or not isinstance(fields.get("model", {}), dict):
            return fields
        model = dict(fields.get("model", {}))
        if fields.get("vary") == "max_depth":
            model.setdefault("kind", "tree")
        if fields.get("vary") != "training_size" and model.get("select") and "select" not in fields:
            fields = fields | {"select": model.pop("select")}
        return fields | {"model": model}

    @model_validator(mode="after")
    def _validate_varied_parameter(self) -> Self:
        """Raise `ValueError` if the validation, the model or `values` is incompatible with `vary`."""
        if isinstance(self.validation, NoValidation):
            raise ValueError(
                "a curve needs validation: omit `validation`, or choose a kind other than `none`"
            )
        kinds = [
            name for name, kind in MODEL_KINDS.items() if self.vary in kind.spec_class.tunable_parameters
        ]
        if kinds and self.model.kind not in kinds:
            raise ValueError(f"`vary: {self.vary}` needs `model.kind: {' or '.join(kinds)}`")
        if self.vary == "degree" and "basis" in self.model.encoding.unsupported_fields:
            raise ValueError(f"`vary: degree` needs a linear model, but `model.kind` is {self.model.kind}")
        self.model.validate_for_curve(self.vary)
        for value in self.values or ():
            is_fraction = self.vary == "training_size" and 0 < value <= 1
            if self.vary != "lambda" and not is_fraction and not (value >= 1 and value.is_integer()):
                raise ValueError(f"`values` contains {value:.15g}, which is not a valid {self.vary}")
            if self.vary == "max_depth" and value > self.model.depth_limit:
                raise ValueError(
                    f"`values` contains {value:.15g}, but the maximum depth of "
                    f"`model.kind: {self.model.kind}` is {self.model.depth_limit}"
                )
        return self


class CurveResult(Document):
    """The result of a curve: training and held-out scores at each value, and a bias-variance verdict."""

    vary: Vary
    metric: str
    values: list[int] | list[float]
    """In ascending order. For `training_size`, the mean number of training rows per fold."""
    train: list[float | None]
    validation: list[float | None]
    """The metric's mean over the folds; null where the fit failed."""
    std_error: list[float | None]
    baseline: float | None
    best: int | float
    one_se: int | float
    """The simplest value, or the fewest rows, within one standard error of the best score."""
    verdict: Verdict
    explanation: str
    diagnostics: list[Diagnostic] = []


def validate_compare_spec(spec: CompareSpec, schema: Schema) -> list[str]:
    """Validate `spec` and its candidates against `schema`, and return the raw columns that they read.

    Raise `EngineError` if validation is disabled, or a spec is invalid.
    """
    if isinstance(spec.validation, NoValidation):
        raise EngineError(
            "validation_needed",
            "A comparison needs validation: omit `validation`, or choose a kind other than `none`.",
        )
    if spec.candidates is None:
        return list(validate_spec(spec.build_shared_spec(), schema).raw_columns)
    required_columns: set[str] = set()
    for label, candidate in spec.build_candidate_specs().items():
        with _prefix_errors(f"Candidate {label!r}"):
            required_columns.update(validate_spec(candidate, schema).raw_columns)
    return [name for name in schema.columns if name in required_columns]


def validate_curve_spec(spec: CurveSpec, schema: Schema) -> list[str]:
    """Validate `spec` against `schema`, and return the raw columns that it reads."""
    return list(validate_spec(apply_overrides(spec, {}), schema).raw_columns)
