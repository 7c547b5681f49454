"""Builds the initial state of the dataset page's training form."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from app.datasets.profile.schemas import Profile
from engine.data.table import ColumnInfo
from engine.spec.defaults import MAX_CLASSES

_MAX_MODEL_NAME_LENGTH = 100
_FIELDS_WITH_CONTROLS = ("dataset", "target", "name", "exclude", "model")


@dataclass(frozen=True)
class Approach:
    """One radio button of the form: a job kind, and the fields that it sets in the spec's `model`."""

    label: str
    description: str
    job_kind: str
    model: dict[str, Any]


_ADDITIVE = Approach(
    "Additive model", "A readable curve for each column, and pairs.", "train", {"kind": "additive"}
)
_LINEAR = Approach("Regression", "Linear or logistic. It also reads free text.", "train", {"kind": "linear"})
APPROACHES = (
    _ADDITIVE,
    _LINEAR,
    Approach("Decision tree", "Rules that anyone can follow.", "train", {"kind": "tree"}),
    Approach("Boosted trees", "Often the most accurate, but not readable.", "train", {"kind": "boosting"}),
    Approach(
        "Lasso", "Sets the least useful coefficients to zero.", "train", _LINEAR.model | {"penalty": "lasso"}
    ),
    Approach(
        "Gradient descent",
        "Watch the cost fall, epoch by epoch.",
        "train",
        _LINEAR.model | {"solver": {"kind": "minibatch"}},
    ),
    Approach("Compare several", "Tries a range of models on the same folds.", "compare", {}),
)


@dataclass(frozen=True)
class TrainingForm:
    """The initial values of the form's controls. `extra_fields` are those of its JSON field."""

    approach: Approach
    model_name: str
    excluded_columns: list[str]
    extra_fields: dict[str, Any]


def build_default_form(dataset_name: str | None, profile: Profile, leak_columns: list[str]) -> TrainingForm:
    """Build the training form for the target of `profile`, with `leak_columns` excluded.

    The model is named after `dataset_name` and the target. It is additive, or linear if a feature is free
    text, which only linear models support.
    """
    words = re.findall(r"[a-z0-9]+", f"{dataset_name or ''} {profile.target}".lower())
    has_text_feature = any(column.prose and column.name != profile.target for column in profile.columns)
    model_name = "-".join(words)[:_MAX_MODEL_NAME_LENGTH]
    return TrainingForm(_LINEAR if has_text_feature else _ADDITIVE, model_name, leak_columns, {})


def build_retry_form(job_kind: str, body: Mapping[str, Any]) -> TrainingForm:
    """Build a training form prefilled from `body`, the request of an earlier `train` or `compare` job.

    `job_kind` is that job's kind. Fields that have no form control are put in the form's JSON field.
    """
    model = (_LINEAR.model if job_kind == "train" else {}) | body.get("model", {})
    matching_approaches = (
        approach
        for approach in APPROACHES
        if approach.job_kind == job_kind and approach.model.items() <= model.items()
    )
    approach = max(matching_approaches, key=lambda approach: len(approach.model))
    extra_fields = {name: value for name, value in body.items() if name not in _FIELDS_WITH_CONTROLS}
    if model_options := {name: value for name, value in model.items() if name not in approach.model}:
        extra_fields["model"] = model_options
    return TrainingForm(approach, body.get("name") or "", body.get("exclude", []), extra_fields)


def describe_invalid_target(column: ColumnInfo) -> str | None:
    """Return why `column` can't be a target, or None if its type and distinct count allow it."""
    if column.type == "datetime":
        return "a date"
    if column.distinct_count is not None and column.distinct_count < 2:
        return "constant"
    if column.type == "category" and (column.distinct_count or 0) > MAX_CLASSES:
        return f"over {MAX_CLASSES} classes"
    return None
