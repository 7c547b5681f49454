"""Baseline prediction servers: scikit-learn, onnxruntime, LightGBM or EBM behind FastAPI.

All use the fastest conventional setup: an async route, a response model, uvloop, httptools and no access
log. None authenticates, counts requests or reports input warnings.
"""

import sys

import numpy as np

NUMBERS = [f"x{index}" for index in range(12)]
CATEGORIES = ["c0", "c1", "c2"]
RIDGE_LAMBDA = 0.001


def build_encoder(numeric_columns, categorical_columns):
    """Return a transformer that standardizes `numeric_columns` and one-hot encodes `categorical_columns`.

    As in Fitwell, a category with two levels has one term.
    """
    from sklearn.compose import make_column_transformer
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    return make_column_transformer(
        (StandardScaler(), numeric_columns),
        (OneHotEncoder(drop="if_binary", handle_unknown="ignore", sparse_output=False), categorical_columns),
    )


def fit_pipeline(numeric_columns, categorical_columns, table):
    """Return a scikit-learn logistic ridge pipeline fitted to the column `y` of `table`.

    `numeric_columns` are the columns to standardise, and `categorical_columns` those to one-hot encode.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    model = LogisticRegression(alpha=RIDGE_LAMBDA * len(table), tol=1e-8, max_iter=1000)
    return make_pipeline(build_encoder(numeric_columns, categorical_columns), model).fit(
        table[numeric_columns + categorical_columns], table["y"]
    )


def _list_feature_names(table):
    """Return the names of the numeric columns of `table`, and of its other columns except the target `y`."""
    features = table.drop(columns="y")
    return list(features.select_dtypes("number")), list(features.select_dtypes(exclude="number"))


def build_pandas_peer(table):
    """Fit a scikit-learn logistic pipeline on `table`, to be called with a pandas frame.

    Return the request row type, and a function from rows to (labels, probabilities).
    """
    import pandas as pd

    pipeline = fit_pipeline(*_list_feature_names(table), table)

    def predict_rows(rows):
        """Return the predicted labels and the class probabilities of `rows`."""
        probabilities = pipeline.predict_proba(pd.DataFrame(rows))
        return pipeline.classes_[probabilities.argmax(axis=1)], probabilities

    return dict, predict_rows


def build_onnxruntime_peer(table):
    """Fit a scikit-learn logistic pipeline on `table`, and convert it for onnxruntime.

    Return the request row type, and a function from rows to (labels, probabilities). The graph has one
    numeric and one string input tensor, which is faster than one tensor per column.
    """
    from operator import attrgetter

    import onnxruntime
    import skl2onnx
    from pydantic import create_model
    from skl2onnx.common import data_types

    number_names, category_names = _list_feature_names(table)
    column_indices = list(range(len(number_names) + len(category_names)))
    pipeline = fit_pipeline(
        column_indices[: len(number_names)],
        column_indices[len(number_names) :],
        table[[*number_names, *category_names, "y"]].set_axis([*column_indices, "y"], axis="columns"),
    )
    input_types = [
        ("numbers", data_types.FloatTensorType([None, len(number_names)])),
        ("categories", data_types.StringTensorType([None, len(category_names)])),
    ]
    graph = skl2onnx.convert_sklearn(pipeline, initial_types=input_types, options={"zipmap": False})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    get_numbers, get_categories = attrgetter(*number_names), attrgetter(*category_names)

    def predict_rows(rows):
        """Return the predicted labels and the class probabilities of `rows`."""
        numeric_values = np.array([get_numbers(row) for row in rows], np.float32)
        category_values = np.array([get_categories(row) for row in rows], object)
        return session.run(None, {"numbers": numeric_values, "categories": category_values})

    return create_model(
        "Row", **dict.fromkeys(number_names, float), **dict.fromkeys(category_names, str)
    ), predict_rows


def _fit_on_level_codes(model, table, **fit_options):
    """Fit `model` on `table` as a float matrix with level codes. Return the function that encodes rows.

    A float matrix is several times faster to predict than a one-row frame.
    """
    codes_by_column = {
        name: {level: code for code, level in enumerate(table[name].unique())} for name in CATEGORIES
    }

    def encode_rows(rows):
        """Convert the dicts `rows` to a float matrix: the numeric columns, then the categories' codes."""
        return np.array(
            [
                [*map(row.get, NUMBERS), *(codes[row[name]] for name, codes in codes_by_column.items())]
                for row in rows
            ]
        )

    model.fit(encode_rows(table.to_dict("records")), table["y"], **fit_options)
    return encode_rows


def build_lightgbm_peer(table):
    """Fit default LightGBM on `table`, to be called through its booster, which skips input validation.

    Return the request row type, and a function from rows to (labels, probabilities).
    """
    from lightgbm import LGBMClassifier

    model = LGBMClassifier(verbose=-1)
    category_indices = list(range(len(NUMBERS), len(NUMBERS) + len(CATEGORIES)))
    encode_rows = _fit_on_level_codes(model, table, categorical_feature=category_indices)

    def predict_rows(rows):
        """Return the predicted labels and the class probabilities of `rows`."""
        probabilities = model.booster_.predict(encode_rows(rows), num_threads=1)
        return model.classes_[(probabilities > 0.5).astype(int)], np.column_stack(
            [1 - probabilities, probabilities]
        )

    return dict, predict_rows


def build_ebm_peer(table):
    """Fit an explainable boosting machine on `table`, with one bag: prediction time is independent of bags.

    Return the request row type, and a function from rows to (labels, probabilities).
    """
    from interpret.glassbox import ExplainableBoostingClassifier

    feature_types = ["continuous"] * len(NUMBERS) + ["nominal"] * len(CATEGORIES)
    model = ExplainableBoostingClassifier(feature_types=feature_types, outer_bags=1, max_rounds=20, n_jobs=1)
    encode_rows = _fit_on_level_codes(model, table)

    def predict_rows(rows):
        """Return the predicted labels and the class probabilities of `rows`."""
        probabilities = model.predict_proba(encode_rows(rows))
        return model.classes_[probabilities.argmax(axis=1)], probabilities

    return dict, predict_rows


PEER_BY_KIND = {"additive": "FastAPI + EBM", "boosting": "FastAPI + LightGBM"}
LOGISTIC_PEERS = {
    "FastAPI + pydantic + onnxruntime": build_onnxruntime_peer,
    "FastAPI + pandas + scikit-learn": build_pandas_peer,
}
PEERS = LOGISTIC_PEERS | {"FastAPI + EBM": build_ebm_peer, "FastAPI + LightGBM": build_lightgbm_peer}


def serve_peer(peer, training_file, port):
    """Fit the peer named `peer` on the Parquet `training_file` and serve POST /predict on `port`."""
    import pandas as pd
    import uvicorn
    from fastapi import FastAPI
    from pydantic import BaseModel

    row_type, predict_rows = PEERS[peer](pd.read_parquet(training_file))
    api = FastAPI(telemetry={"auto_configure": False})

    class PredictRequest(BaseModel):
        rows: list[row_type]

    class PredictResponse(BaseModel):
        predictions: list[str]
        probabilities: list[list[float]]

    @api.post("/predict")
    async def handle_predict_request(request: PredictRequest) -> PredictResponse:
        """Return the labels and probabilities of `request.rows`."""
        labels, probabilities = predict_rows(request.rows)
        return PredictResponse(predictions=labels.tolist(), probabilities=probabilities.tolist())

    uvicorn.run(api, host="127.0.0.1", port=int(port), access_log=False, log_level="warning")


if __name__ == "__main__":
    serve_peer(*sys.argv[1:])
