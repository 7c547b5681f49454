"""Prediction from the constant cells of an exported workbook, by its instructions and without the engine."""

import io
from collections import defaultdict
from datetime import datetime
from itertools import product

import numpy as np
import openpyxl
from scipy.special import expit, ndtr, softmax

_INVERSE_LINKS = {
    "identity": np.positive,
    "log": np.exp,
    "inverse": np.reciprocal,
    "logit": expit,
    "cloglog": lambda score: -np.expm1(-np.exp(score)),
    "probit": ndtr,
    "softmax": softmax,
}
_DATE_PARTS = {
    "trend": lambda date: 1970 + (date - datetime(1970, 1, 1)).total_seconds() / 86_400 / 365.2425,
    "hour": lambda date: date.hour,
    "weekday": datetime.isoweekday,
    "month": lambda date: date.month,
}


def predict_from_workbook(content, rows):
    """Compute predictions for the dicts `rows` from the rate tables in the .xlsx bytes `content`.

    Return a number or class probabilities for each row. The engine is not used, so this is an independent
    reference.
    """
    workbook = openpyxl.load_workbook(io.BytesIO(content))
    model_rows = [[value for value in row if value is not None] for row in workbook["Model"].values]
    first_term_index = model_rows.index(["Term", "Sheet", "First axis", "Second axis"]) + 1
    settings = {row[0]: row[1:] for row in model_rows[:first_term_index] if row}
    rows_by_axis = defaultdict(list)
    for axis_number, *axis_row in list(workbook["Axes"].values)[1:]:
        rows_by_axis[axis_number].append(axis_row)
    scores = np.tile(np.array(settings["Intercept"], float), (len(rows), 1))
    for _, sheet_name, *axis_numbers in model_rows[first_term_index:]:
        header, *cells = workbook[sheet_name].values
        values_by_labels = defaultdict(list)  # one value for each class
        for cell in cells:
            value_index = header.index("Value")
            values_by_labels[cell[value_index - len(axis_numbers) : value_index]].append(cell[value_index])
        for row, score in zip(rows, scores, strict=True):
            for grid_corner in product(
                *(_compute_label_weights(rows_by_axis[axis_number], row) for axis_number in axis_numbers)
            ):
                labels, weights = zip(*grid_corner, strict=True)
                score += np.prod(weights) * np.array(values_by_labels[labels])
    for label, transform in (("Offset", np.positive), ("Exposure", np.log)):
        for name in settings.get(label, ()):
            scores += transform([[row[name]] for row in rows])
    means = np.squeeze([_INVERSE_LINKS[settings["Link"][0]](score) for score in scores])
    for transform_name in settings.get("Target transform", ()):
        means = np.exp(means + settings["Log smearing"][0]) - (transform_name == "log1p")
    return means.clip(
        *settings.get("Minimum prediction", [None]), *settings.get("Maximum prediction", [None])
    )


def _compute_label_weights(axis_rows, row):
    """Return the (axis label, interpolation weight) pairs that locate `row` on one rate table axis.

    `axis_rows` are that axis's rows in the sheet `Axes`. A category has one pair, and a number one for
    each of two knots.
    """
    variable, *_, extrapolation = axis_rows[0]
    if variable in row:
        value = row[variable]
    else:
        date_part, _, column = variable.removesuffix(")").partition("(")
        value = row[column] and _DATE_PARTS[date_part](row[column])
    label_by_key = {key: label for _, key, _, label, _ in axis_rows}
    if value is None or not extrapolation:
        key = value if value is None or isinstance(value, str) else str(value).lower().removesuffix(".0")
        return [(label_by_key.get(key, "(unseen)"), 1)]
    knots = list(label_by_key)[:-1]
    knot_index = np.clip(np.searchsorted(knots, value) - 1, 0, len(knots) - 2)
    fraction = (value - knots[knot_index]) / (knots[knot_index + 1] - knots[knot_index])
    fraction = np.clip(fraction, 0, 1) if extrapolation == "constant" else fraction
    return [(knots[knot_index], 1 - fraction), (knots[knot_index + 1], fraction)]
