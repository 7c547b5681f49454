"""The fields of the model file that every estimator with a family has."""

from typing import Any

from pydantic import Field

from engine.core.base_schema import Document
from engine.glm.families import make_family
from engine.glm.family import Family


class FamilyDocument(Document):
    """The base of an `estimator` section whose scores are on the link scale of a family."""

    kind: str
    family: str
    link: str
    power: float | None = None
    alpha: float | None = None
    quantile: float | None = Field(None, exclude_if=lambda quantile: quantile is None)
    proportions: bool = Field(False, exclude_if=lambda proportions: not proportions)
    """Whether a binomial model predicts a proportion instead of a class."""

    def build_family(self) -> Family:
        """Return the family. Raise `EngineError` if the fields are not a valid combination."""
        return make_family(self.family, self.link, self.power, self.alpha, self.quantile, self.proportions)


def serialize_family(family: Family) -> dict[str, Any]:
    """Return the fields of `FamilyDocument` that describe `family`."""
    fields = {"family": family.name, "link": family.link.name, "proportions": family.is_proportion}
    return fields | ({family.parameter_name: family.parameter} if family.parameter_name else {})
