"""Feature importances from a model's score contributions, for the kinds that use the ordinal coding."""

from collections import defaultdict

import numpy as np

from engine.core.arrays import Floats
from engine.data.design_matrix import NO_TERM, DesignMatrix
from engine.estimators.base import BoundEstimator
from engine.estimators.fit_result import Attribution
from engine.features.encoder import VariableValues


def decode_variable_values(design: DesignMatrix) -> VariableValues:
    """Return the numeric values and level indices from which the ordinal `design` was encoded."""
    level_indices = [np.where(group.codes == NO_TERM, group.width, group.codes) for group in design.coded]
    return VariableValues(design.dense, [], level_indices)


def compute_importances(estimator: BoundEstimator, sample: DesignMatrix) -> Attribution:
    """Return each column's importance: the standard deviation of its contribution over `sample`.

    Each interaction term of `estimator` is divided equally between its columns.
    """
    contributions: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(1))
    decomposition = estimator.compute_contributions(decode_variable_values(sample), {}, sample.row_count)
    for column_names, component in decomposition.components:
        for name in column_names:
            contributions[name] = contributions[name] + component / len(column_names)
    return Attribution(
        {name: float(np.sqrt(values.var(axis=-1).sum())) for name, values in contributions.items()}
    )
