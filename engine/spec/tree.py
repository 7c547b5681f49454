"""The options of `model.kind: tree`, with their defaults and validation."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from engine.spec.base import (
    DisplayLabels,
    Encoding,
    LearningTask,
    ModelSpec,
    PenaltyStrength,
    PenaltyStrengths,
    fill_defaults,
    reject_provided_fields,
)


class TreeSpec(ModelSpec):
    """The options of a decision tree for classification or regression."""

    kind: Literal["tree"]
    criterion: Literal["error", "gini", "entropy", "squared_error"] | None = None
    """Default: `gini` for text or two values, `squared_error` for other numbers."""
    max_depth: int | None = Field(None, ge=1, le=1_000_000)
    min_leaf: int = Field(1, ge=1, le=1_000_000_000)
    prune: PenaltyStrength | PenaltyStrengths | Literal["auto"] | None = None
    """The cost-complexity penalty: a number (0 for none), a list to search, or `auto` (the default)."""

    encoding = Encoding(is_ordinal=True, allows_offset=False)
    labels = DisplayLabels(
        importance_note="The total improvement in fit from the splits on each feature.",
        no_history_note="A tree is not fitted by iterative optimisation, so it has no convergence history.",
        penalty_name="pruning penalty",
        search_title="The search for the pruning penalty",
        size_unit=("leaf", "leaves"),
    )
    tunable_parameters = {"lambda": "prune", "max_depth": "max_depth"}
    is_nonparametric = True

    @model_validator(mode="after")
    def _validate_select(self) -> Self:
        """Reject `select: one_se` when `prune` is a single number, since no search runs."""
        if not self.has_search and self.select != "best":
            reject_provided_fields(self, ("select",), "needs a search: `prune` as `auto` or a list")
        return self

    @model_validator(mode="after")
    def _reject_monotone(self) -> Self:
        """Reject `monotone`, which the tree grower doesn't enforce."""
        if self.monotone:
            raise ValueError("`monotone` needs a linear, additive or boosting model, and `kind` is `tree`")
        return self

    @property
    def overfit_hint(self) -> str:
        """The advice of the `overfit` diagnostic: change `prune`, `min_leaf` or `max_depth`."""
        return "Use a larger `prune` or `min_leaf`, a smaller `max_depth`, or more rows."

    @property
    def has_search(self) -> bool:
        """Whether several pruning penalties are cross-validated, because `prune` is not a single number."""
        return not isinstance(self.prune, float)

    @property
    def is_search_required(self) -> bool:
        """Whether `prune` explicitly requests a search."""
        return self.has_search and self.prune is not None

    @property
    def is_nested_by_depth(self) -> bool:
        """Whether a fit at a lower `max_depth` equals a truncated deeper fit, which requires `prune: 0`."""
        return self.prune == 0

    @property
    def display_name(self) -> str:
        """The name "decision tree"."""
        return "decision tree"

    def list_task_constraints(self) -> list[tuple[str, bool]]:
        """Return `[(description, is_classification)]` for an explicit `criterion`, or [] if it is unset."""
        if self.criterion is None:
            return []
        return [(f"the criterion `{self.criterion}`", self.criterion != "squared_error")]

    def resolve_defaults(self, task: LearningTask) -> Self:
        """Return a copy with the default `criterion` and `prune` for `task`.

        `prune` defaults to `auto` if `task` has validation rows, and otherwise to 0.
        """
        criterion = "gini" if task.is_classification else "squared_error"
        return fill_defaults(self, criterion=criterion, prune="auto" if task.is_validated else 0.0)

    def get_curve_overrides(self, varied_parameter: str) -> dict[str, Any]:
        """Return the options, by JSON key, to override when a curve job varies `varied_parameter`.

        For `lambda`, they set `prune: auto`. For `max_depth`, they set `prune: 0` if `prune` is unset.
        """
        if varied_parameter == "lambda":
            return {"prune": "auto"}
        return {"prune": 0, "select": None} if varied_parameter == "max_depth" and self.prune is None else {}
