"""The fixed additions to the linear predictor: the offset and the log of the exposure."""

from collections.abc import Callable

import numpy as np

from engine.features.bases import Value


def compute_column_offsets(
    offset: str | None,
    exposure: str | None,
    read_column: Callable[[str], Value],
    log: Callable[[Value], Value] = np.log,
) -> dict[str, Value]:
    """Return the values of the column `offset`, and the `log` of the column `exposure`, by column name.

    `read_column` returns a column as an array or as SQL. One column may have both roles.
    """
    offsets = {} if offset is None else {offset: read_column(offset)}
    if exposure is not None:
        log_exposure = log(read_column(exposure))
        offsets[exposure] = offsets[exposure] + log_exposure if exposure in offsets else log_exposure
    return offsets
