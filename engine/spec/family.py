"""The options of every model kind that fits a score on the link scale of an exponential family."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from engine.core.base_schema import build_enum_schema, build_enum_validator
from engine.core.errors import EngineError
from engine.glm.families import FAMILIES, make_family
from engine.glm.family import Family
from engine.glm.links import LINKS
from engine.spec.base import LearningTask, ModelSpec, Positive, fill_defaults, raise_invalid_spec

_FAMILY_NAMES = ("auto", *FAMILIES)
_FAMILY_FIELDS = {"family", "link", "power", "alpha", "quantile", "proportions"}
# The values from which an `auto` parameter is estimated.
_INITIAL_POWER, _INITIAL_ALPHA = 1.5, 1.0
_DEFAULT_QUANTILE = 0.5


class FamilySpec(ModelSpec):
    """A model's family, link and family parameter."""

    family: Annotated[str, build_enum_validator(_FAMILY_NAMES), build_enum_schema(_FAMILY_NAMES)] = "auto"
    """`auto`: binomial for two values, multinomial for other text, gaussian for other numbers."""
    link: Annotated[str, build_enum_validator(LINKS), build_enum_schema(LINKS)] | None = None
    power: float | Literal["auto"] | None = None
    """The Tweedie variance power. `auto` estimates it, between 1 and 2."""
    alpha: Positive | Literal["auto"] | None = None
    """The negative binomial's α: its variance is μ + αμ². `auto` estimates it."""
    quantile: float | None = Field(None, ge=1e-4, le=1 - 1e-4)
    """For the family `quantile`: the probability that the target is at most the prediction. Default 0.5."""
    proportions: bool | None = None
    """Whether a binomial target is a fraction of `weights` trials. Default: if it has over two values."""

    @property
    def has_estimated_parameter(self) -> bool:
        """Whether the Tweedie `power` or the negative binomial `alpha` is `auto` (estimated in training)."""
        return "auto" in (self.power, self.alpha)

    @property
    def family_label(self) -> str:
        """The family's name in `display_name`, such as "negative binomial" or "0.9 quantile"."""
        return f"{self.quantile:g} quantile" if self.quantile else self.family.replace("_", " ")

    def get_family_options(self) -> dict[str, Any]:
        """Return the options that define the family, by JSON key."""
        return self.model_dump(include=_FAMILY_FIELDS)

    def get_family(self) -> Family | None:
        """Return the specified `Family`, or None while `family` is `auto`."""
        return None if self.family == "auto" else build_model_family(self)

    def list_task_constraints(self) -> list[tuple[str, bool]]:
        """Return `[(description, is_classification)]` for an explicit `family`, or [] if it is `auto`.

        Raise `invalid_spec` if `proportions` or `quantile` is set without a `family`.
        """
        family = self.get_family()
        if self.proportions and not family:
            raise_invalid_spec("`proportions` needs `family: binomial`.")
        if self.quantile and not family:
            raise_invalid_spec("`quantile` needs `family: quantile`.")
        return [(f"the family `{self.family}`", family.is_classification)] if family else []

    def resolve_defaults(self, task: LearningTask) -> Self:
        """Return a copy with the default family, link and quantile for `task`.

        Raise `EngineError` if the family is incompatible with `task` or with `monotone`.
        """
        model = self
        if model.family == "auto":
            class_family = "binomial" if task.target.distinct_count == 2 else "multinomial"
            model = model.model_copy(
                update={"family": class_family if task.is_classification else "gaussian"}
            )
        if model.family == "quantile":
            model = fill_defaults(model, quantile=_DEFAULT_QUANTILE)
        family = build_model_family(model)
        _check_family(task, family)
        if model.monotone and family.has_score_per_class:
            raise_invalid_spec(
                "`monotone` needs a number or two classes to predict, but the family is `multinomial`."
            )
        if model.monotone and family.link.name == "inverse":
            raise_invalid_spec("`monotone` can't hold where `link: inverse` changes sign. Use `link: log`.")
        return fill_defaults(model, link=family.link.name)


def build_model_family(model: FamilySpec) -> Family:
    """Build the `Family` that `model` specifies. `model.family` must not be `auto`.

    An `auto` parameter has its initial value: see `TrainingContext.family` for the estimate.
    """
    return make_family(
        model.family,
        None if model.link == "auto" else model.link,
        _INITIAL_POWER if model.power == "auto" else model.power,
        _INITIAL_ALPHA if model.alpha == "auto" else model.alpha,
        model.quantile or (_DEFAULT_QUANTILE if model.family == "quantile" else None),
        bool(model.proportions),
    )


def _check_family(task: LearningTask, family: Family) -> None:
    """Raise `EngineError` if `family` is incompatible with the target, offset or exposure of `task`."""
    target = task.target
    if family.name == "binomial" and family.is_classification and target.distinct_count != 2:
        raise EngineError(
            "wrong_target_type",
            f"The family `binomial` needs two classes, but {task.target_name!r} has {target.distinct_count} "
            "values. Use `multinomial`, or derive a binary target, or proportions from 0 to 1.",
        )
    if not family.is_classification and target.minimum is not None and target.maximum is not None:
        family.validate_target_range(target.minimum, target.maximum, task.target_name)
    if task.has_offset and family.name == "multinomial":
        raise_invalid_spec(
            "`offset` has no effect on a multinomial: it would shift all class scores equally."
        )
    if task.has_exposure and family.link.name not in ("log", "cloglog") and not task.has_target_transform:
        raise_invalid_spec(
            f"`exposure` multiplies the mean, so it needs a log link, but the link is `{family.link.name}`. "
            "For counts, set `model.family` to `poisson`."
        )
