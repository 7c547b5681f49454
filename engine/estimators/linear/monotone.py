"""The sign constraints on θ that make a linear model monotone. `build_encoder` chooses suitable terms."""

from collections.abc import Iterator, Mapping

import numpy as np

from engine.core.arrays import Floats
from engine.data.column_names import format_names
from engine.data.design_matrix import TermMetadata
from engine.features.encoder import Encoder
from engine.solvers.base import SolverResult
from engine.spec.results import Diagnostic


def compute_term_signs(encoder: Encoder, sign_by_column: Mapping[str, int]) -> Floats:
    """Return the required coefficient sign of each term of `encoder`, or 0 if it is unconstrained.

    A numeric term has the sign of its column in `sign_by_column`. A missing indicator is unconstrained.
    """
    terms = encoder.terms
    signs = [sum(sign_by_column.get(name, 0) for name in column_names) for column_names in terms.columns]
    # The only unscaled term of a number is its missing indicator, which has no order.
    return np.array(signs, np.float64) * terms.is_scaled


def report_active_constraints(terms: TermMetadata, fit: SolverResult) -> Iterator[Diagnostic]:
    """Yield the `monotone_active` diagnostic if a sign constraint of `fit` fixes any of `terms` at 0."""
    if fit.at_bound is None or not fit.at_bound.any():
        return
    term_indices = np.flatnonzero(fit.at_bound).tolist()
    yield Diagnostic(
        code="monotone_active",
        severity="info",
        message=f"The data favours the direction that `monotone` forbids for "
        f"{format_names([terms.names[index] for index in term_indices])}, so each such coefficient is 0, "
        "with no standard error. If that is unexpected, check the direction and `positive_class`.",
        columns=list(dict.fromkeys(name for index in term_indices for name in terms.columns[index])),
    )
