"""Example request bodies for /docs. They use the model `demand`, which the first training example creates."""

from fastapi.openapi.models import Example

_ROW = {
    "datetime": "2024-06-03 08:00",
    "workday": True,
    "weather": "clear",
    "temp": 21.5,
    "humidity": 60,
    "wind": 12,
}
_DATATYPES = {str: "BYTES", bool: "BOOL", float: "FP64", int: "INT64"}

PREDICT = {
    "rows": Example(summary="Rows", value={"rows": [_ROW]}),
    "columns": Example(summary="Columns", value={"columns": {name: [cell] for name, cell in _ROW.items()}}),
}
CSV = f"{','.join(_ROW)}\n{','.join(map(str, _ROW.values()))}\n"
INFERENCE = {
    "inputs": [
        {"name": name, "datatype": _DATATYPES[type(cell)], "shape": [1], "data": [cell]}
        for name, cell in _ROW.items()
    ]
}
MODEL_FILE = {
    "format": "fitwell.model",
    "version": 1,
    "encoder": {
        "coding": "reference",
        "inputs": [{"name": "celsius", "type": "number", "minimum": -40, "maximum": 60}],
        "features": ["celsius"],
        "numbers": [{"column": "celsius", "fill": 15, "minimum": -40, "maximum": 60}],
        "centres": [15],
    },
    "estimator": {"kind": "linear", "family": "gaussian", "link": "identity", "theta": [[32, 1.8]]},
    "outcome": {"target": "fahrenheit"},
}
