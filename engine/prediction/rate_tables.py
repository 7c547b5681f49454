"""A model's `TermViews` with the statistics from its training: standard errors and each node's exposure."""

import numpy as np

from engine.estimators.base import HasTermViews
from engine.spec.results import TrainingRecord
from engine.spec.terms import TermViews


def build_rate_tables(estimator: HasTermViews, record: TrainingRecord | None) -> TermViews:
    """Return each term of `estimator` as a table, with the standard errors and exposures in `record`.

    `record` is None for an imported model, whose tables then have neither.
    """
    if record is None:
        return estimator.build_term_views()
    views, exposures_by_term = estimator.build_term_views(record.theta), record.term_exposures
    terms = [
        term.model_copy(update={"exposures": np.reshape(exposures, np.shape(term.values)).tolist()})
        if (exposures := exposures_by_term.get(term.name)) and len(exposures) == np.size(term.values)
        else term
        for term in views.terms
    ]
    return views.model_copy(update={"terms": terms})
