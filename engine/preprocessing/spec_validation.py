"""Validation of a training spec against a dataset's schema, without reading any rows."""

from collections.abc import Callable

from engine.core.errors import EngineError
from engine.data.table import ColumnInfo, Schema
from engine.preprocessing.column_binding import BoundSpec, bind_spec
from engine.preprocessing.monotone_validation import check_monotone_columns
from engine.spec.defaults import check_target_type, resolve_spec, resolve_validation
from engine.spec.training import TrainingSpec


def validate_spec(spec: TrainingSpec, schema: Schema) -> BoundSpec:
    """Validate `spec` and bind it to `schema`. Checks that need the rows are deferred to training.

    Return the spec with resolved column names and formulas, or raise `EngineError` if it is invalid.
    """
    bound_spec = bind_spec(spec, schema)
    spec = bound_spec.spec
    target = bound_spec.schema.columns[spec.target]
    row_count = schema.row_count - (target.missing_count or 0)
    if row_count == 0:
        raise EngineError("no_rows", f"No row has a value for the target {spec.target!r}.")
    check_target_type(spec, target)
    resolve_validation(spec, row_count)
    spec.model.validate_for_schema(bound_spec.schema)
    spec.model.validate_for_features(bound_spec.features, bound_spec.schema.columns)
    check_monotone_columns(bound_spec)
    # A filter or zero weights drop rows, which may remove a class or the target's extreme values.
    min_weight = bound_spec.schema.columns[spec.weights].minimum if spec.weights else 1
    is_every_row_used = not spec.filter and (min_weight or 0) > 0
    if spec.target in schema.columns and target.distinct_count is not None and is_every_row_used:
        resolve_spec(spec, target, row_count)
    if not spec.filter and target.missing_count == 0:
        # Zero-weight rows may have missing values in the other role columns, but never in `weights`.
        role_spec = spec if is_every_row_used else TrainingSpec(target=spec.target, weights=spec.weights)
        check_role_columns(role_spec, lambda name: schema.columns.get(name, ColumnInfo("number")))
    return bound_spec


def get_fold_column(spec: TrainingSpec) -> str | None:
    """Return the group, time or predefined-fold column of `spec.validation`, or None."""
    return getattr(spec.validation, "group", None) or getattr(spec.validation, "column", None)


def check_role_columns(spec: TrainingSpec, get_column_info: Callable[[str], ColumnInfo]) -> None:
    """Raise `EngineError` for negative weights, a non-positive exposure or a missing value in a role column.

    The role columns of `spec` are the weights, offset, exposure, validation and cluster columns.
    `get_column_info` returns a column's statistics over the training rows.
    """
    roles = {"weights": spec.weights, "offset": spec.offset, "exposure": spec.exposure}
    for role, name in (
        roles | {"validation": get_fold_column(spec), "covariance": spec.cluster_column}
    ).items():
        if name is None:
            continue
        column_info = get_column_info(name)
        if column_info.missing_count:
            raise EngineError(
                "missing_value",
                f"{name!r} has missing values, and a column used for `{role}` is never imputed. "
                "Fill in those values, or exclude them with `filter`.",
            )
        minimum = column_info.minimum
        if minimum is not None and {"weights": minimum < 0, "exposure": minimum <= 0}.get(role):
            raise EngineError(
                "invalid_exposure" if role == "exposure" else "invalid_weights",
                f"{name!r} has a minimum of {minimum:g}, but `{role}` must be "
                f"{'positive' if role == 'exposure' else '0 or more'}. Exclude those rows with `filter`.",
            )
