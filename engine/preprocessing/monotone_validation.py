"""Checks that a spec's `model.monotone` constraints are satisfiable for every input."""

from collections.abc import Iterator

from engine.preprocessing.column_binding import BoundSpec
from engine.spec.base import raise_invalid_spec


def check_monotone_columns(bound_spec: BoundSpec) -> None:
    """Raise `invalid_spec` if `bound_spec` can't enforce monotonicity in a column of `model.monotone`."""
    for name in bound_spec.spec.model.monotone:
        for conflict in _iter_monotone_conflicts(bound_spec, name):
            raise_invalid_spec(f"`model.monotone` names {name!r}, {conflict}")


def _iter_monotone_conflicts(bound_spec: BoundSpec, name: str) -> Iterator[str]:
    """Yield each reason why `bound_spec` can't be constrained in the numeric column `name`, with a hint."""
    spec, columns = bound_spec.spec, bound_spec.schema.columns
    if name not in bound_spec.features:
        yield "which is not a feature. Add it to `features`, or remove the constraint."
    if name in bound_spec.offset_columns:
        yield "which is also the offset or exposure. Remove it from `features`."
    paired_columns = [column for pair in spec.interactions for column in pair]
    dependents = bound_spec.derived_columns.find_dependents(name) - {name}
    for column in (*bound_spec.features, *paired_columns, *bound_spec.offset_columns):
        if column in dependents:
            yield f"but the model also reads it through {column!r}. Exclude one of them."
    for basis in spec.basis:
        if name in basis.columns and basis.kind not in ("spline", "sigmoid"):
            yield f"but its `{basis.kind}` basis can't be constrained. Use a `spline` or `sigmoid` basis."
    cofactors = [pair[pair[0] == name] for pair in spec.interactions if name in pair]
    for cofactor in cofactors:
        if columns[cofactor].type == "number" and cofactor not in spec.categorical:
            yield (
                f"but its product with the number {cofactor!r} changes direction at some value of that "
                "number. Remove the interaction, or use `model.kind: additive` with `pairs`."
            )
    if len(cofactors) > 1:
        yield f"which is in {len(cofactors)} `interactions`. Keep one, or use `model.kind: additive`."
