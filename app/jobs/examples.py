"""Example request bodies for /docs. They run in order on the sample table, uploaded as `rentals`."""

from fastapi.openapi.models import Example

_RENTALS = {"dataset": "rentals", "target": "count"}

TRAIN = {
    "lasso": Example(
        summary="Lasso with a λ search",
        value=_RENTALS | {"name": "demand", "model": {"penalty": "lasso"}},
    ),
    "poisson": Example(
        summary="Poisson regression with a derived column and a polynomial",
        value=_RENTALS
        | {
            "derive": {"hour": "hour(datetime)"},
            "features": ["hour", "workday", "weather", "temp"],
            "categorical": ["hour"],
            "basis": [{"kind": "polynomial", "columns": ["temp"], "degree": 2}],
            "model": {"family": "poisson"},
        },
    ),
    "descent": Example(
        summary="Logistic regression by mini-batch descent, stopped early",
        value=_RENTALS
        | {
            "derive": {"busy": "count > 200"},
            "target": "busy",
            "model": {"solver": {"kind": "minibatch", "early_stopping": {"patience": 10}}},
        },
    ),
    "additive": Example(summary="An additive model", value=_RENTALS | {"model": {"kind": "additive"}}),
    "tree": Example(summary="A pruned decision tree", value=_RENTALS | {"model": {"kind": "tree"}}),
    "boosting": Example(summary="Boosted trees", value=_RENTALS | {"model": {"kind": "boosting"}}),
}

COMPARE = {
    "candidates": Example(
        summary="Three candidates",
        value=_RENTALS
        | {
            "candidates": [
                {"label": "ridge", "model": {"penalty": "ridge"}},
                {"label": "poisson", "model": {"family": "poisson"}},
                {"label": "tree", "model": {"kind": "tree"}},
            ]
        },
    ),
    "automatic": Example(summary="Let Fitwell choose the candidates", value=_RENTALS),
}

CURVE = {
    "learning": Example(summary="Would more data help?", value=_RENTALS | {"vary": "training_size"}),
    "degree": Example(
        summary="Which polynomial degree?", value=_RENTALS | {"features": ["temp"], "vary": "degree"}
    ),
}

PREDICT = {"rentals": Example(summary="Every row", value={"model": "demand", "dataset": "rentals"})}

RETRAIN = {"promote": Example(summary="Retrain, and promote if it is no worse", value={"promote": True})}
