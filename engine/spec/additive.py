"""The options of `model.kind: additive`, with their validation."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.core.base_schema import build_enum_schema, build_enum_validator
from engine.data.column_names import NameMatcher
from engine.data.table import ColumnInfo
from engine.glm.links import LINKS
from engine.spec.base import DisplayLabels, Encoding, LearningTask, raise_invalid_spec, reject_provided_fields
from engine.spec.family import FamilySpec

MAX_PAIRS = 100
AUTO_PAIR_COUNT = 45
_LINK_NAMES = ("auto", *LINKS)

ColumnPair = Annotated[list[str], Field(min_length=2, max_length=2)]
PairsOption = (
    Literal["auto"]
    | Annotated[int, Field(ge=0, le=MAX_PAIRS, strict=True)]
    | Annotated[list[ColumnPair], Field(max_length=MAX_PAIRS)]
)


class AdditiveSpec(FamilySpec):
    """The options of an additive model: a shape for each feature, and a table for some pairs of them."""

    kind: Literal["additive"]
    link: Annotated[str, build_enum_validator(_LINK_NAMES), build_enum_schema(_LINK_NAMES)] | None = None
    """`auto`, the default with `family: auto`: the family's default link, or `log` where a non-negative
    gaussian target clearly needs it."""
    pairs: PairsOption = "auto"
    """The maximum number of pairs to select (`auto` is 45), or a list of the pairs of features."""

    encoding = Encoding(is_ordinal=True, allows_offset=True)
    labels = DisplayLabels(
        importance_note="The variation of each feature's contribution to the score across the rows."
    )

    @model_validator(mode="after")
    def _validate_select(self) -> Self:
        """Reject `select: one_se`, which needs a cross-validated search that additive models don't run."""
        if self.select != "best":
            reject_provided_fields(self, ("select",), "needs a search, and an additive model has none")
        return self

    @property
    def display_name(self) -> str:
        """The name "additive model", with the family unless it is auto, gaussian, binomial or multinomial."""
        if self.family in ("auto", "gaussian", "binomial", "multinomial"):
            return "additive model"
        return f"additive {self.family_label} model"

    @property
    def overfit_hint(self) -> str:
        """The advice of the `overfit` diagnostic: fewer `pairs`, fewer features or more rows."""
        return "Use fewer `pairs`, fewer features, or more rows."

    @property
    def supports_shrinkage(self) -> bool:
        """True: an additive model has a prior on every term."""
        return True

    @property
    def step_name(self) -> str:
        """The name of one step in the training history: "iteration"."""
        return "iteration"

    @property
    def convergence_note(self) -> str:
        """The report text for a converged fit: it is optimal for the selected smoothing."""
        return "Newton's method reached the optimum for the selected smoothing"

    def get_family_options(self) -> dict[str, Any]:
        """Return the family options by JSON key, with None for `link: auto`, which other models reject."""
        return super().get_family_options() | {"link": None if self.link == "auto" else self.link}

    def resolve_defaults(self, task: LearningTask) -> Self:
        """Return a copy with the family and link for `task`. The link stays `auto` if each fit chooses it."""
        is_link_auto = self.link == "auto" or (self.link is None and self.family == "auto")
        model = FamilySpec.resolve_defaults(
            self.model_copy(update={"link": None}) if is_link_auto else self, task
        )
        # An offset, a transform or a negative target excludes the log link.
        is_scale_fixed = task.has_offset or task.has_target_transform or (task.target.minimum or 0) < 0
        if is_link_auto and model.family == "gaussian" and not is_scale_fixed:
            return model.model_copy(update={"link": "auto"})
        return model

    def validate_for_features(self, features: Collection[str], columns: Mapping[str, ColumnInfo]) -> None:
        """Raise `invalid_spec` if one of `self.pairs` has a name outside `features`, or repeats a non-date.

        `columns` has each column's type, by name.
        """
        for pair in self.match_pairs(columns):
            if pair[0] == pair[1] and columns[pair[0]].type != "datetime":
                raise_invalid_spec(
                    f"`model.pairs` pairs {pair[0]!r} with itself. Only a date can be, for its parts."
                )
            for name in pair:
                if name not in features:
                    raise_invalid_spec(
                        f"`model.pairs` names {name!r}, which is not a feature. Add it to `features`, or "
                        "remove that pair."
                    )

    def match_pairs(self, columns: Collection[str]) -> list[tuple[str, str]]:
        """Return `self.pairs` with each name resolved to its exact entry in `columns`.

        Return [] if `self.pairs` is not a list. Raise `unknown_column` if a name matches none.
        """
        matcher = NameMatcher(columns)
        return [
            (
                matcher.require_match(first_name, "`model.pairs`"),
                matcher.require_match(second_name, "`model.pairs`"),
            )
            for first_name, second_name in (self.pairs if isinstance(self.pairs, list) else [])
        ]
