"""Models whose prediction is the value of one formula, for export tests."""

from dataclasses import replace

import numpy as np

from engine.data.table import Table
from engine.features.inputs import Input
from engine.formulas.compiler import Formula
from engine.prediction.predictor import Predictor
from tests.support.feature_tables import fit_table

FORMULAS = [
    *(
        f"{name}(a)"
        for name in ("log", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "floor", "ceil", "round")
    ),
    *(
        f"a {operator} b"
        for operator in ("+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", "and", "or")
    ),
    *(f"{date_part}(d)" for date_part in ("year", "quarter", "month", "week", "day", "dayofyear", "weekday")),
    *(f"{date_part}(d)" for date_part in ("hour", "minute", "second", "trend")),
    "-a + min(a, b, 1) - max(a, b)",
    "clip(a, -1, b) + 1 / 2",
    "not a or is_missing(t)",
    "coalesce(a, b, 7) if t != 'x' else b in [0, 2.5]",
    "d + b - '2020-02-29'",
    "cut(a, [-1, 0], ['x', 'y', '3']) == coalesce(t, 'y')",
    "where(a > 0, t, null) in ['3', 'x']",
]


def generate_formula_data():
    """Return edge-case arrays for `FORMULAS`: the numbers `a` and `b`, the date `d` and the text `t`."""
    values = [np.nan, -800, -2, -1, -0.5, 0, 1e-20, 0.5, 1, 2.5, 800]
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    dates = ["NaT", "1969-12-31T23:59:59", "1900-03-01", "2020-12-31T12:30:15", "2021-01-03", "2024-12-30"]
    texts = np.array([None, "x", "y", "3.00", "3."], object)
    return {"a": a, "b": b, "d": np.resize(np.array(dates, "M8[s]"), len(a)), "t": np.resize(texts, len(a))}


def iter_formula_predictors(columns, formulas=FORMULAS):
    """Yield (formula, predictor that outputs its value, expected predictions for `columns`) per formula.

    Where one of `formulas` evaluates to missing, the prediction is the training mean, 4/3.
    """
    table, base_predictor = (
        Table.from_arrays(columns),
        fit_table({"z": [0.0, 1, 3], "y": [0.0, 1, 3]}).predictor,
    )
    estimator = replace(base_predictor.estimator, theta=np.array([[0.0], [1.0]]))
    for text in formulas:
        formula = Formula.from_text(text, table.get_schema().columns)
        inputs = [
            Input(name=name, type=column_info.type) for name, column_info in formula.dependencies.items()
        ]
        fields = base_predictor.encoder.model_dump() | {"inputs": inputs, "derive": {"z": f"({text}) + 0"}}
        encoder = type(base_predictor.encoder).model_validate(fields)
        expected = np.nan_to_num(formula.evaluate_rows(table.columns, table.row_count).to_floats(), nan=4 / 3)
        yield text, Predictor(encoder, estimator, base_predictor.target_encoding), expected
