"""The options of `model.kind: linear`, with their defaults and validation."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from engine.core.base_schema import Document
from engine.data.table import Schema
from engine.glm.family import NonsmoothFamily
from engine.spec.base import (
    DisplayLabels,
    Encoding,
    LearningTask,
    PenaltyStrength,
    PenaltyStrengths,
    Positive,
    Ratio,
    Ratios,
    fill_defaults,
    raise_invalid_spec,
    reject_provided_fields,
)
from engine.spec.family import FamilySpec, build_model_family

GRADIENT_DESCENT_SOLVERS = ("batch_gd", "sgd", "minibatch")
_IMPLIED_PENALTY_OPTIONS = {
    "none": {"lambda": 0},
    "ridge": {"l1_ratio": 0, "r": 1},
    "lasso": {"l1_ratio": 1, "r": 0},
}
_LEAST_SQUARES_SOLVERS = ("normal_equations", "coordinate_descent")
_CONVERGENCE_NOTES = {
    "normal_equations": "The normal equations give the optimum directly, without iteration",
    "coordinate_descent": "Coordinate descent reached the optimum",
    "newton": "Newton's method reached the optimum",
}


CovarianceKind = Literal["classical", "hc1", "hc3", "cluster"]


class Covariance(Document):
    """The estimator of the coefficients' standard errors."""

    kind: CovarianceKind
    column: str | None = None
    """For `cluster`: rows that share this column's value may be correlated. Default: `validation.group`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_kind_shorthand(cls, fields: Any) -> Any:
        """Expand `fields` to an object if it is a string, which names the `kind`."""
        return {"kind": fields} if isinstance(fields, str) else fields

    @model_validator(mode="after")
    def _validate_column(self) -> Self:
        """Reject `column` unless `kind` is `cluster`."""
        if self.kind != "cluster":
            reject_provided_fields(self, ("column",), "needs `kind: cluster`")
        return self


class EarlyStopping(Document):
    """The rules for stopping gradient descent on the holdout's metric."""

    patience: int | None = Field(None, ge=1)
    """Stop after this many epochs without a better validation metric, and keep the best epoch."""
    threshold: float | None = None
    """Stop when the validation metric reaches this value."""

    @model_validator(mode="after")
    def _require_stopping_criterion(self) -> Self:
        """Raise `ValueError` unless `patience` or `threshold` is set."""
        if self.patience is None and self.threshold is None:
            raise ValueError("set `patience`, `threshold` or both")
        return self


class SolverSpec(Document):
    """The solver of a linear model, and the options of the gradient descent solvers."""

    kind: Literal[
        "auto", "normal_equations", "coordinate_descent", "newton", "batch_gd", "sgd", "minibatch"
    ] = "auto"
    learning_rate: Positive | Literal["auto"] | None = None
    """The step size α. `auto`, the default, selects a rate, decay and momentum that converge."""
    schedule: Literal["constant", "inverse_time", "inverse_sqrt", "exponential", "cosine"] | None = None
    """The decay of a numeric `learning_rate` over the epochs. By default it is constant."""
    max_epochs: int | None = Field(None, ge=1, le=1_000_000)
    """Default 1,000."""
    tol: float | None = Field(None, ge=0)
    """Stop when the cost improves by less than this fraction. Default 1e-6; 0 runs every epoch."""
    batch_size: int | None = Field(None, ge=1, le=1_000_000_000)
    """Rows per step for `minibatch`. Default 64."""
    init: Literal["zeros", "random"] | None = None
    early_stopping: EarlyStopping | None = None

    @model_validator(mode="after")
    def _validate_options_for_kind(self) -> Self:
        """Reject options that have no effect with the given solver `kind` or `learning_rate`."""
        if self.kind not in GRADIENT_DESCENT_SOLVERS:
            options = ("learning_rate", "schedule", "max_epochs", "tol", "init", "early_stopping")
            reject_provided_fields(
                self, options, f"needs a solver with epochs ({', '.join(GRADIENT_DESCENT_SOLVERS)})"
            )
        if self.kind != "minibatch":
            reject_provided_fields(self, ("batch_size",), "is for the `minibatch` solver")
        if self.learning_rate in (None, "auto"):
            reject_provided_fields(self, ("schedule",), "needs a numeric `learning_rate`")
        return self


class LinearSpec(FamilySpec):
    """The options of a generalised linear model: its family, link, penalty and solver."""

    kind: Literal["linear"] = "linear"
    dispersion: Literal["pearson"] | None = None
    """Estimate the dispersion from the residuals, as R's quasi-families do."""
    covariance: Covariance | None = None
    """Default: `cluster` under a `validation.group` of 40 or more groups, otherwise `classical`."""
    intercept: bool = True
    standardize: bool = True
    """Apply the penalty to terms scaled to SD 1. θ is reported in the data's units either way."""
    penalty: Literal["auto", "none", "ridge", "lasso", "elastic_net"] = "auto"
    """`auto` is no penalty, or a cross-validated ridge if an unpenalised fit would be unreliable."""
    lambda_: PenaltyStrength | PenaltyStrengths | Literal["auto"] | None = Field(None, alias="lambda")
    """A number, a list to search, or `auto` (the default with a penalty) to search a grid."""
    lambda_count: int | None = Field(None, ge=5, le=100)
    """The number of values in the grid of `lambda: auto`. Default: 100, or 16 with text."""
    l1_ratio: Ratio | Ratios | None = None
    """The elastic net's weight on the L1 part (1 is lasso), or a list to search. Default 0.5."""
    r: Ratio | Ratios | None = None
    """Instead of `l1_ratio`: the weight on the L2 part (1 is ridge)."""
    solver: SolverSpec = SolverSpec()

    encoding = Encoding(is_ordinal=False, allows_offset=True)
    labels = DisplayLabels(
        importance_note="The variation of each feature's contribution to the score across the rows.",
        penalty_name="λ",
        search_title="The search for λ",
        size_unit=("term", "terms"),
    )
    tunable_parameters = {"lambda": "lambda_"}
    has_shrinkage_penalty = True

    @model_validator(mode="before")
    @classmethod
    def _drop_implied_options(cls, fields: Any) -> Any:
        """Return `fields` without any option that `penalty` implies, such as `l1_ratio: 1` for lasso."""
        if not isinstance(fields, dict):
            return fields
        implied_options = _IMPLIED_PENALTY_OPTIONS.get(str(fields.get("penalty")), {})
        return {name: value for name, value in fields.items() if (name, value) not in implied_options.items()}

    @model_validator(mode="after")
    def _validate_options_for_penalty(self) -> Self:
        """Reject an option of the penalty or its search that conflicts with `penalty` or another option."""
        if self.l1_ratio is not None and self.r is not None:
            raise ValueError("set `l1_ratio` or `r`, not both: r = 1 - l1_ratio")
        if self.penalty != "elastic_net":
            reject_provided_fields(self, ("l1_ratio", "r"), "needs `penalty: elastic_net`")
        if self.lambda_ not in (None, "auto"):
            reject_provided_fields(self, ("lambda_count",), "needs `lambda: auto`")
        if self.penalty in ("auto", "none"):
            reject_provided_fields(
                self, ("lambda_", "lambda_count"), "needs a `penalty`: ridge, lasso or elastic_net"
            )
        elif self.has_robust_errors and self.lambda_ != 0:
            raise ValueError(
                "`covariance` changes only standard errors, which a penalised fit doesn't report"
            )
        if self.penalty != "auto" and not self.has_search and self.select != "best":
            reject_provided_fields(
                self, ("select",), "needs a search: a penalty whose `lambda` is `auto` or a list"
            )
        return self

    @model_validator(mode="after")
    def _validate_monotone_solver(self) -> Self:
        """Reject `monotone` with a gradient descent solver."""
        if self.monotone and self.solver.kind in GRADIENT_DESCENT_SOLVERS:
            raise ValueError(f"`monotone` needs an exact solver, not `{self.solver.kind}`. Use `auto`")
        return self

    @property
    def has_search(self) -> bool:
        """Whether an explicit penalty has several values of `lambda`, `l1_ratio` or `r` to compare."""
        if self.penalty in ("auto", "none"):
            return False
        return not isinstance(self.lambda_, float) or isinstance(self.l1_ratio or self.r, list)

    @property
    def is_search_possible(self) -> bool:
        """Whether several penalties are cross-validated (`has_search`), or may be under `penalty: auto`."""
        return self.has_search or self.penalty == "auto"

    @property
    def has_early_stopping(self) -> bool:
        """Whether `solver.early_stopping` is set."""
        return self.solver.early_stopping is not None

    @property
    def has_intercept(self) -> bool:
        """Whether the model fits a constant term: the option `intercept`."""
        return self.intercept

    @property
    def has_robust_errors(self) -> bool:
        """Whether `covariance` is set to a kind other than `classical`."""
        return self.covariance is not None and self.covariance.kind != "classical"

    @property
    def supports_shrinkage(self) -> bool:
        """Whether the model has an intercept and an exact solver, which the priors need."""
        return self.intercept and self.solver.kind not in GRADIENT_DESCENT_SOLVERS

    @property
    def has_fixed_objective(self) -> bool:
        """Whether `penalty` is `none` or `lambda` is one number."""
        return self.penalty == "none" or isinstance(self.lambda_, float)

    @property
    def display_name(self) -> str:
        """The conventional name of the regression, from its family, link and penalty."""
        common_names = {"gaussian": "linear", "binomial": "logistic"}
        family = common_names.get(self.family, self.family_label)
        if self.family in common_names and self.link not in (None, "identity", "logit"):
            family = f"{self.family} ({self.link} link)"
        penalty = self.penalty.replace("_", " ")
        if penalty in ("none", "auto"):
            return f"{family} regression"
        return f"{penalty} regression" if family == "linear" else f"{penalty} {family} regression"

    @property
    def overfit_hint(self) -> str:
        """The advice of the `overfit` diagnostic: add a penalty, or increase `lambda`."""
        hint = "a larger `lambda`" if self.lambda_ else "a `penalty`"
        return f"Use {hint}, fewer terms, or more rows."

    @property
    def step_name(self) -> str:
        """The name of one step in the training history: "epoch" for gradient descent, else "iteration"."""
        return "epoch" if self.solver.kind in GRADIENT_DESCENT_SOLVERS else "iteration"

    @property
    def convergence_note(self) -> str | None:
        """The report text for a converged fit by `solver.kind`; None for gradient descent and `auto`."""
        return _CONVERGENCE_NOTES.get(self.solver.kind)

    def list_task_constraints(self) -> list[tuple[str, bool]]:
        """Return `(description, is_classification)` for an explicit family and a least squares solver."""
        constraints = super().list_task_constraints()
        if self.solver.kind in _LEAST_SQUARES_SOLVERS:
            constraints.append((f"the solver `{self.solver.kind}`", False))
        return constraints

    @property
    def has_l1_penalty(self) -> bool:
        """Whether `penalty` is `lasso` or `elastic_net`."""
        return self.penalty in ("lasso", "elastic_net")

    def find_text_conflict(self, is_validated: bool, is_default: bool) -> str | None:
        """Return why these options prevent text columns, as a clause for a message, or None if they don't.

        `is_validated` is whether there are held-out rows, and `is_default` whether the spec omits `text`.
        """
        lambdas = self.lambda_ if isinstance(self.lambda_, list) else [self.lambda_]
        has_conflict_by_reason = {
            "text terms need a positive penalty, but `penalty` is `none` or `lambda` has a 0": (
                self.penalty == "none" or 0 in lambdas
            ),
            f"text terms need the solver `newton` or `auto`, not `{self.solver.kind}`": (
                self.solver.kind not in ("auto", "newton")
            ),
            "text terms need a penalty, and `dispersion` and `covariance` are for an unpenalised fit": (
                self.dispersion or self.covariance
            ),
            "the solver of the family `quantile` doesn't support so many terms": self.family == "quantile",
            "text terms would overfit the likelihood that estimates an `auto` `power` or `alpha`": (
                self.has_estimated_parameter
            ),
            "text terms need a search for λ or a number in `lambda`, but `validation.kind` is `none`": (
                self.is_search_possible and not is_validated
            ),
            f"text terms need an intercept under `link: {self.link}`": (
                not self.intercept and self.link in ("identity", "inverse") and self.family != "gaussian"
            ),
            # An explicit λ or solver was chosen for the other terms.
            "`lambda` or `solver` is set and `text` doesn't name the column": is_default
            and (self.lambda_ not in (None, "auto") or self.solver.kind != "auto"),
        }
        return next((reason for reason, has_conflict in has_conflict_by_reason.items() if has_conflict), None)

    def resolve_text_defaults(self) -> Self:
        """Return the spec with `penalty: auto` replaced by `ridge`."""
        return self.model_copy(update={"penalty": "ridge"}) if self.penalty == "auto" else self

    def replace_early_stopping(self, epoch_count: int) -> Self:
        """Return a copy whose solver has `max_epochs` of `epoch_count`, and no early stopping."""
        solver = self.solver.model_copy(update={"early_stopping": None, "max_epochs": epoch_count})
        return self.model_copy(update={"solver": solver})

    def resolve_defaults(self, task: LearningTask) -> Self:
        """Return a copy with the family, link, penalty and solver defaults for `task`.

        An `auto` penalty or solver may remain, since the trainer chooses it from the encoded terms. Raise
        `EngineError` if the options conflict with each other or with `task`.
        """
        model = super().resolve_defaults(task)
        model._check_family_options()
        if model.penalty == "auto" and (model.solver.kind != "auto" or not task.is_validated):
            model = model.model_copy(update={"penalty": "none"})
        if model.penalty not in ("auto", "none"):
            model = fill_defaults(model, lambda_="auto")
            if model.dispersion:
                raise_invalid_spec(
                    "`dispersion` changes only standard errors, which a penalised fit doesn't report."
                )
        if model.r is not None:
            l1_ratio = [1 - r for r in model.r] if isinstance(model.r, list) else 1 - model.r
            model = model.model_copy(update={"l1_ratio": l1_ratio, "r": None})
        if model.penalty == "elastic_net":
            model = fill_defaults(model, l1_ratio=0.5)
        return model.model_copy(update={"solver": _resolve_solver(model)})

    def _check_family_options(self) -> None:
        """Raise `EngineError` if the family doesn't support `solver`, `dispersion` or `covariance`."""
        family = self.get_family()
        is_nonsmooth = isinstance(family, NonsmoothFamily)
        if is_nonsmooth and self.solver.kind not in ("auto", "newton"):
            raise_invalid_spec(
                f"The solver `{self.solver.kind}` needs a differentiable loss, which the family "
                f"`{self.family}` doesn't have. Use `newton` or `auto`."
            )
        if is_nonsmooth and self.dispersion:
            raise_invalid_spec(f"The family `{self.family}` has no `dispersion`. Remove that option.")
        if (
            family
            and (is_nonsmooth or family.has_score_per_class)
            and self.covariance == Covariance(kind="hc3")
        ):
            raise_invalid_spec(
                f"`covariance.kind: hc3` needs each row's leverage, which the family `{self.family}` doesn't "
                "define. Use `hc1`."
            )

    def validate_for_schema(self, schema: Schema) -> None:
        """Raise `invalid_spec` if an option conflicts with the family or penalty. `schema` is unused."""
        self._check_family_options()
        solver_kind = self.solver.kind
        if solver_kind in _LEAST_SQUARES_SOLVERS and self.has_l1_penalty != (
            solver_kind == "coordinate_descent"
        ):
            penalty = "none" if self.penalty == "auto" else self.penalty
            raise_invalid_spec(
                f"The solver `{solver_kind}` can't fit the penalty `{penalty}`: `normal_equations` is "
                "for none and ridge, `coordinate_descent` for lasso and elastic net. `auto` fits any."
            )

    def validate_for_curve(self, varied_parameter: str) -> None:
        """Raise `ValueError` if `varied_parameter` is `lambda` and `penalty` is `none`."""
        if varied_parameter == "lambda" and self.penalty == "none":
            raise ValueError("`vary: lambda` needs a `penalty`: ridge, lasso or elastic_net")

    def get_curve_overrides(self, varied_parameter: str) -> dict[str, Any]:
        """Return the options, by JSON key, to override when a curve job varies `varied_parameter`.

        For `lambda`, they set `lambda: auto`, clear `covariance` and replace `penalty: auto` with `ridge`.
        Otherwise they replace `penalty: auto` with `none`.
        """
        if varied_parameter == "lambda":
            return {"penalty": self.penalty.replace("auto", "ridge"), "lambda": "auto", "covariance": None}
        return {"penalty": "none", "select": None} if self.penalty == "auto" else {}


def _resolve_solver(model: LinearSpec) -> SolverSpec:
    """Return `model.solver` with its defaults. Raise `EngineError` if it doesn't support the family."""
    solver = model.solver
    if solver.kind in _LEAST_SQUARES_SOLVERS and not build_model_family(model).is_least_squares:
        raise_invalid_spec(f"The solver `{solver.kind}` is for least squares. Use `newton` or `auto`.")
    if solver.kind in GRADIENT_DESCENT_SOLVERS:
        solver = fill_defaults(solver, learning_rate="auto", max_epochs=1000, tol=1e-6, init="zeros")
    if solver.kind == "minibatch":
        solver = fill_defaults(solver, batch_size=64)
    return solver
