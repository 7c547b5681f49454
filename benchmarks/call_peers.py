"""FastAPI peer servers for explanations, prediction intervals, CSV bodies and tensor requests.

As in `serving_peers`, the routes are async and unauthenticated. They also skip request validation, and
serialise responses with orjson.
"""

import io
import sys

import numpy as np
import orjson

from benchmarks.serving_peers import CATEGORIES, NUMBERS, RIDGE_LAMBDA, build_encoder, fit_pipeline

FEATURES = NUMBERS + CATEGORIES
TREE_DEPTH = 12


def fit_tree_pipeline(table):
    """Fit a scikit-learn encoder and regression tree to the `amount` column of `table`."""
    from sklearn.pipeline import make_pipeline
    from sklearn.tree import DecisionTreeRegressor

    tree = DecisionTreeRegressor(max_depth=TREE_DEPTH, random_state=0)
    return make_pipeline(build_encoder(NUMBERS, CATEGORIES), tree).fit(table[FEATURES], table["amount"])


def build_handlers(table):
    """Fit the peer models on `table`. Return, by route name, a function from request body to response."""
    import pandas as pd
    import shap
    import statsmodels.api as sm
    from scipy.stats import poisson
    from sklearn.linear_model import PoissonRegressor

    logistic_pipeline, tree_pipeline = fit_pipeline(NUMBERS, CATEGORIES, table), fit_tree_pipeline(table)
    encoder = logistic_pipeline[0]
    terms = encoder.transform(table[FEATURES])
    term_inputs = [name.split("__")[1].split("_")[0] for name in encoder.get_feature_names_out()]
    term_to_input = np.equal.outer(term_inputs, FEATURES) * 1.0
    linear_shap = shap.LinearExplainer(logistic_pipeline[1], (terms.mean(axis=0), np.cov(terms.T)))
    tree_shap = shap.TreeExplainer(tree_pipeline[1])
    # The first category's indicators span the intercept, so every other category drops its first level.
    independent_indices = np.flatnonzero(
        [
            name not in CATEGORIES[1:] or term_inputs[index - 1] == name
            for index, name in enumerate(term_inputs)
        ]
    )
    least_squares = sm.OLS(table["amount"].to_numpy(), terms[:, independent_indices]).fit()
    poisson_model = PoissonRegressor(alpha=RIDGE_LAMBDA).fit(terms, table["visits"])

    def encode_rows(body):
        """Parse the `rows` of the JSON `body` into a design matrix."""
        return encoder.transform(pd.DataFrame(orjson.loads(body)["rows"]))

    def classify_rows(design_matrix):
        """Return the logistic model's labels and probabilities for each row of `design_matrix`."""
        probabilities = logistic_pipeline[1].predict_proba(design_matrix)
        labels = logistic_pipeline.classes_[probabilities.argmax(axis=1)]
        return {"predictions": labels.tolist(), "probabilities": probabilities}

    def format_explanations(shap_values):
        """Sum `shap_values`, shape (rows, terms), by feature. Return `explanations`, one dict per row."""
        return {
            "explanations": [
                dict(zip(FEATURES, row, strict=True)) for row in (shap_values @ term_to_input).tolist()
            ]
        }

    def explain_logistic_model(body):
        """Return the logistic model's predictions and SHAP contributions for the rows of the JSON `body`."""
        design_matrix = encode_rows(body)
        return classify_rows(design_matrix) | format_explanations(linear_shap.shap_values(design_matrix))

    def explain_tree(body):
        """Return the tree's predictions and SHAP contributions for the rows of the JSON `body`.

        SHAP's `approximate=True` attributes to each split on a row's decision path, as Fitwell does. The
        response omits the paths.
        """
        design_matrix = encode_rows(body)
        shap_values = tree_shap.shap_values(design_matrix, approximate=True, check_additivity=False)
        return {"predictions": tree_pipeline[1].predict(design_matrix)} | format_explanations(shap_values)

    def predict_linear_interval(body):
        """Return statsmodels' OLS predictions and 90% prediction intervals for the JSON `body`'s rows."""
        prediction = least_squares.get_prediction(encode_rows(body)[:, independent_indices])
        return {
            "predictions": prediction.predicted_mean,
            "intervals": prediction.conf_int(obs=True, alpha=0.1).tolist(),
        }

    def predict_poisson_interval(body):
        """Return the Poisson means and central 90% intervals for the rows of the JSON `body`."""
        means = poisson_model.predict(encode_rows(body))
        return {"predictions": means, "intervals": np.column_stack(poisson.interval(0.9, means))}

    def classify_tensors(body):
        """Classify the rows of an Open Inference Protocol request `body`."""
        columns = {tensor["name"]: tensor["data"] for tensor in orjson.loads(body)["inputs"]}
        return classify_rows(encoder.transform(pd.DataFrame(columns)))

    return {
        "logistic": lambda body: classify_rows(encode_rows(body)),
        "logistic-explained": explain_logistic_model,
        "tree": lambda body: {"predictions": tree_pipeline[1].predict(encode_rows(body))},
        "tree-explained": explain_tree,
        "linear-interval": predict_linear_interval,
        "poisson-interval": predict_poisson_interval,
        "csv": lambda body: classify_rows(encoder.transform(pd.read_csv(io.BytesIO(body)))),
        "columns": lambda body: classify_rows(encoder.transform(pd.DataFrame(orjson.loads(body)["columns"]))),
        "tensors": classify_tensors,
    }


def serve_peers(training_file, port):
    """Fit the peer models on `training_file`, and serve each handler at POST /{name} on loopback `port`."""
    import pandas as pd
    import uvicorn
    from fastapi import FastAPI, Request, Response

    handlers, api = (
        build_handlers(pd.read_parquet(training_file)),
        FastAPI(telemetry={"auto_configure": False}),
    )

    @api.post("/{handler_name}")
    async def handle_request(handler_name: str, request: Request):
        """Run the handler named `handler_name` on the request body, and return its result as JSON."""
        response_document = handlers[handler_name](await request.body())
        return Response(orjson.dumps(response_document, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY))

    uvicorn.run(api, host="127.0.0.1", port=int(port), log_level="warning", timeout_keep_alive=600)


if __name__ == "__main__":
    serve_peers(*sys.argv[1:])
