"""The options of `model.kind: boosting`, with their defaults and validation."""

from typing import Annotated, Final, Literal, Self

from pydantic import Field, model_validator

from engine.data.table import Schema
from engine.spec.base import DisplayLabels, Encoding, LearningTask, raise_invalid_spec, reject_provided_fields
from engine.spec.family import FamilySpec

MAX_DEPTH: Final = 8  # a leaf index is one byte
MAX_ROUNDS: Final = 10_000

Fraction = Annotated[float, Field(gt=0, le=1)]


class BoostingSpec(FamilySpec):
    """The options of gradient-boosted symmetric trees."""

    kind: Literal["boosting"]
    start: Literal["constant", "additive"] = "constant"
    """The model whose score the trees add to. `additive` is slower, but mostly interpretable."""
    start_weight: Fraction | Literal["auto"] = "auto"
    """The factor on an additive start's effects. `auto` blends trees from that start and from a constant."""
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] | Literal["auto"] = "auto"
    """The number of trees. `auto` stops when the loss on held-out rows no longer decreases."""
    depth: Annotated[int, Field(ge=1, le=MAX_DEPTH)] | Literal["auto"] = "auto"
    """The number of splits from a tree's root to each leaf. `auto` is from 6 to 8, by the row count."""
    learning_rate: Fraction | Literal["auto"] = "auto"
    """The factor on each tree's values. `auto` starts low and increases with each round."""
    l2: float = Field(3.0, ge=0, le=1e9)
    """The penalty that shrinks a node's value toward its parent's. For least squares it is in rows."""
    row_fraction: Fraction | Literal["auto"] = "auto"
    """The fraction of rows on which a tree's splits are chosen. `auto` is lower for a large table."""
    feature_fraction: Fraction = 0.5
    """The fraction of features from which each split is chosen."""

    encoding = Encoding(is_ordinal=True, allows_offset=True)
    labels = DisplayLabels(
        importance_note="The variation of each feature's contribution to the score across the rows.",
        history_validation_name="cost",
    )
    tunable_parameters = {"max_depth": "depth"}
    depth_limit = MAX_DEPTH
    is_nonparametric = True
    is_interpretable = False
    has_shrinkage_penalty = True

    @model_validator(mode="after")
    def _validate_select(self) -> Self:
        """Reject `select: one_se`, since no penalty is searched."""
        if self.select != "best":
            reject_provided_fields(self, ("select",), "needs a penalty search, and boosting has none")
        return self

    @model_validator(mode="after")
    def _validate_start_weight(self) -> Self:
        """Reject a numeric `start_weight` without `start: additive`, since it would have no effect."""
        if self.start_weight != "auto" and self.start != "additive":
            reject_provided_fields(self, ("start_weight",), "needs `start: additive`")
        return self

    @property
    def display_name(self) -> str:
        """The name "boosted trees", with the quantile if there is one."""
        return f"boosted {self.family_label} trees" if self.quantile else "boosted trees"

    @property
    def overfit_hint(self) -> str:
        """The advice of the `overfit` diagnostic: change `depth` or `l2`, or use `rounds: auto`."""
        rounds_hint = "" if self.rounds == "auto" else '`rounds: "auto"`, '
        return f"Use {rounds_hint}a smaller `depth`, a larger `l2`, or more rows."

    @property
    def step_name(self) -> str:
        """The name of one step in the training history: "round", which adds one tree."""
        return "round"

    @property
    def convergence_note(self) -> None:
        """The report text for a converged fit: None, because boosting stops before an optimum."""
        return None

    def resolve_defaults(self, task: LearningTask) -> Self:
        """Return a copy with the family and link for `task`. Raise `EngineError` for an unsupported link."""
        model = super().resolve_defaults(task)
        model._check_link()
        return model

    def validate_for_schema(self, schema: Schema) -> None:
        """Raise `EngineError` if boosting doesn't support the link. No option depends on `schema`."""
        self._check_link()

    def _check_link(self) -> None:
        """Raise `EngineError` if the link needs a positive score, which a sum of trees can't guarantee."""
        family = self.get_family()
        if family and family.loss_functions.requires_positive_scores:
            raise_invalid_spec(
                f"`link: {self.link}` needs a positive score for every row, which boosting can't guarantee. "
                "Use `link: log`."
            )
