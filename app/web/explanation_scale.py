"""Describes the scale of a model's explanations, for the waterfall that static/predict.js renders."""

from dataclasses import dataclass

import numpy as np

from app.core.formatting import format_count, format_names
from engine.estimators.base import HasTermViews
from engine.features.inputs import InputBatch, convert_to_table
from engine.prediction.effects import build_typical_row
from engine.prediction.predictor import Predictor

_MAX_LISTED_INTERACTIONS = 5
_TRANSFORM_TEMPLATES = {None: "{}", "log": "log({})", "log1p": "log(1 + {})"}
_REGRESSION_LINK_TEMPLATES = {"identity": "{}", "inverse": "1 / {}", "logit": "log-odds of {}"}
_CLASS_LINK_NAMES = {
    "identity": "probability",
    "log": "log probability",
    "logit": "log-odds",
    "softmax": "log-odds",
    "cloglog": "complementary log-log",
}


@dataclass(frozen=True)
class ExplanationScale:
    """How to read a model's baseline, contributions and score."""

    name: str
    """Such as `log(price in $)`. For a classifier it is such as `log-odds`, and the page adds the class."""
    is_identity: bool
    """Whether the score is in the units of the prediction, or is a classifier's probability."""
    is_relative: bool
    """Whether only the differences between the classes' scores have a meaning."""
    has_classes: bool
    positive_index: int | None
    """The index of the class that a single score is for. None for regression, or with a score per class."""
    interacting_inputs: list[str]
    """The inputs whose contributions include a fraction of a term of several inputs."""
    interaction_note: str
    """How interactions are attributed to inputs. Empty if the model can have none."""


def build_explanation_scale(predictor: Predictor) -> ExplanationScale:
    """Return the metadata that the UI needs to label the per-input contributions of `predictor`.

    It includes the name of the score's scale, the positive class, and the inputs that interact.
    """
    target_encoding, family = predictor.target_encoding, predictor.estimator.family
    link_name = family.link.name if family else "identity"
    if target_encoding.classes:
        scale_name = _CLASS_LINK_NAMES.get(link_name, link_name)
    else:
        unit = target_encoding.spelling and target_encoding.spelling.unit
        scale_name = f"{target_encoding.target} in {unit}" if unit else target_encoding.target
        scale_name = _TRANSFORM_TEMPLATES[target_encoding.transform].format(scale_name)
        scale_name = _REGRESSION_LINK_TEMPLATES.get(link_name, link_name + "({})").format(scale_name)
    if isinstance(predictor.bound_estimator, HasTermViews):
        interactions = _list_interactions(predictor)
        note = _format_interaction_note(interactions)
    else:
        interactions = []
        note = "Each split counts for its input, so an interaction counts mostly for the input split last."
    return ExplanationScale(
        scale_name,
        is_identity=link_name == "identity" and target_encoding.transform is None,
        is_relative=link_name == "softmax",
        has_classes=bool(target_encoding.classes),
        positive_index=target_encoding.positive,
        interacting_inputs=sorted({input_name for names in interactions for input_name in names}),
        interaction_note=note,
    )


@np.errstate(all="ignore")
def _list_interactions(predictor: Predictor) -> list[tuple[str, ...]]:
    """Return the distinct sets of two or more inputs on which one term of `predictor` depends."""
    encoder, typical_row = predictor.encoder, build_typical_row(predictor)
    table = convert_to_table(InputBatch(1, [[value] for value in typical_row.values()]), predictor.inputs)
    values = encoder.read_variables(encoder.derivations.add_to_table(table))
    components = predictor.bound_estimator.compute_contributions(values, {}, 1).components
    input_sets = {
        tuple(sorted(encoder.derivations.find_dependencies(columns) & typical_row.keys()))
        for columns, _ in components
    }
    return sorted(names for names in input_sets if len(names) > 1)


def _format_interaction_note(interactions: list[tuple[str, ...]]) -> str:
    """Return the footnote that lists `interactions`, each a tuple of input names, or "" if there are none."""
    if not interactions:
        return ""
    labels = [" × ".join(names) for names in interactions[:_MAX_LISTED_INTERACTIONS]]
    if omitted_count := len(interactions) - len(labels):
        labels.append(format_count(omitted_count, "other"))
    return (
        f"† Includes an equal fraction of each joint term ({format_names(labels)}), "
        "so it also depends on that term's other inputs."
    )
