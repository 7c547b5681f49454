"""The defaults of release 0.1.0, with which a spec resolved by that release trains the same model."""

from typing import Any

# A resolved spec lists every field of the release that wrote it, which a user's request does not.
_RELEASED_FIELDS = frozenset(
    {
        *("target", "features", "exclude", "filter", "categorical", "reference", "min_level_rows", "derive"),
        *("basis", "interactions", "target_transform", "clip", "weights", "offset", "exposure", "model"),
        *("validation", "refit", "metric", "seed"),
    }
)
# For each top-level field added since 0.1.0, the value that restores that release's behaviour.
_RELEASED_DEFAULTS: dict[str, Any] = {
    "text": [],
    "input_types": {},
    "default_positive_class": None,
    "group_duplicates": False,
    "cluster_by_group": False,
    "cross_validate_baseline": False,
    "exclude_unconverged": False,
    "shrink_separated": False,
    "stabilize_contributions": False,
    "intervals": "unscaled",
    "metric_baseline": "mean",
    "shrink_dates": False,
    "detect_codes": False,
    "distinct_names": False,
}


def add_released_defaults(spec: Any) -> Any:
    """Return the raw `spec`, if it is resolved, with its missing fields set to release 0.1.0's behaviour.

    A resolved spec is a dict with every field of release 0.1.0 and non-null `features`. Any other input is
    returned unchanged.
    """
    if isinstance(spec, dict) and spec.keys() >= _RELEASED_FIELDS and spec["features"] is not None:
        return _RELEASED_DEFAULTS | spec
    return spec
