"""Dataset- and model-level operations over HTTP, against equivalent scripts on a local Parquet file.

The scripts run in this process with their models in memory, so they have no request, queue or flush cost.
"""

from functools import partial

import numpy as np
import polars as pl

from benchmarks.call_peers import FEATURES, fit_tree_pipeline
from benchmarks.harness import (
    Measurement,
    SpeedComparison,
    generate_autoregressive_features,
    measure_median_seconds,
    measure_parallel_peer,
    register_benchmark,
)
from benchmarks.servers import create_http_caller, create_temporary_server
from benchmarks.serving_calls import generate_sales_table, run_server_with_models
from benchmarks.serving_peers import CATEGORIES, NUMBERS, build_encoder, fit_pipeline
from tests.support.api import run_job, upload_dataset

_PEER_NAME = "pandas + scikit-learn"


def compare_with_peer(workload, run_fitwell, peer_name, run_peer, run_count=9):
    """Time `run_count` calls each of `run_fitwell` and `run_peer`, and return their `SpeedComparison`.

    The target speedup is 2. `workload` and `peer_name` label the result.
    """
    seconds, peer_seconds = (
        measure_median_seconds(function, run_count)[0] for function in (run_fitwell, run_peer)
    )
    return SpeedComparison(workload, seconds, {peer_name: peer_seconds}, 2)


def upload_as_parquet(server, table):
    """Write `table` as a Parquet file and upload it. Return the dataset's id and the file's path."""
    table.write_parquet(file := server.directory / f"{table.height}-{table.width}.parquet", compression="lz4")
    return upload_dataset(server.client, file)["id"], file


def generate_mixed_table(row_count, numeric_column_count):
    """Generate correlated numeric columns of varied scale, 10% missing, and 5- and 500-level categories.

    The targets are `label` (binary) and `amount` (numeric).
    """
    rng = np.random.default_rng(0)
    features, signal = generate_autoregressive_features(row_count, numeric_column_count, rng)
    features[rng.random(features.shape) < 0.1] = np.nan
    low_cardinality_codes, high_cardinality_codes = (
        rng.integers(0, 5, row_count),
        rng.zipf(1.3, row_count) % 500,
    )
    signal = signal + low_cardinality_codes / 4
    other_columns = {
        "few": np.char.add("f", low_cardinality_codes.astype(str)),
        "many": np.char.add("m", high_cardinality_codes.astype(str)),
        "label": np.where(signal + rng.logistic(size=row_count) > 3, "yes", "no"),
        "amount": signal + rng.normal(size=row_count),
    }
    return pl.DataFrame(
        {f"x{j}": column for j, column in enumerate(features.T)} | other_columns, nan_to_null=True
    )


def _assert_job_succeeds(client, kind, **body):
    """Run a job of `kind` with the request `body`, and assert that it succeeds."""
    job = run_job(client, kind, **body)
    assert job["status"] == "succeeded", job["error"]


def _evaluate_pipeline(pipeline, target, file):
    """Compute scikit-learn's regression or classification metrics of `pipeline` on the Parquet `file`.

    They are regression metrics if the column name `target` is `amount`, and otherwise binary ones.
    """
    import pandas as pd
    from sklearn import metrics

    table = pd.read_parquet(file, columns=[*FEATURES, target])
    if target == "amount":
        predictions = pipeline.predict(table)
        metric_functions = metrics.mean_absolute_error, metrics.mean_squared_error, metrics.r2_score
        return [compute_metric(table[target], predictions) for compute_metric in metric_functions]
    actual, probabilities = (table[target] == "yes").to_numpy(), pipeline.predict_proba(table)[:, 1]
    confusion = metrics.confusion_matrix(actual, probabilities >= 0.5)
    return metrics.log_loss(actual, probabilities), metrics.roc_auc_score(actual, probabilities), confusion


def _write_predictions(pipeline, file, format):
    """Predict the rows of the Parquet `file` with `pipeline`, and write them in `format`.

    `format` is `csv` or `parquet`. The output file is named `output`, in the directory of `file`.
    """
    import pandas as pd

    table = pd.read_parquet(file, columns=["id", *FEATURES])
    output = table[["id"]].copy()
    if hasattr(pipeline, "classes_"):
        probabilities = pipeline.predict_proba(table)
        output["prediction"], output[list(pipeline.classes_)] = (
            pipeline.classes_[probabilities.argmax(axis=1)],
            probabilities,
        )
    else:
        output["prediction"] = pipeline.predict(table)
    getattr(output, f"to_{format}")(file.with_name("output"), index=False)


def _export_onnx(pipeline, table):
    """Serialise `pipeline` as ONNX, inferring its input types from the first row of `table`."""
    import skl2onnx

    sample_row = table[FEATURES][:1].astype(dict.fromkeys(CATEGORIES, object))
    return skl2onnx.to_onnx(pipeline, sample_row).SerializeToString()


@register_benchmark("datasets: evaluation, batch jobs and exports", is_slow=True)
def benchmark_scoring():
    """Compare evaluation and batch prediction with scikit-learn, and export with skl2onnx."""
    training_frame = generate_sales_table(20_000, 0).to_pandas()
    pipelines = {
        "logistic": fit_pipeline(NUMBERS, CATEGORIES, training_frame),
        "tree": fit_tree_pipeline(training_frame),
    }
    with run_server_with_models() as (server, send_request):
        for row_count in (1_000, 500_000):
            dataset_id, file = upload_as_parquet(server, generate_sales_table(row_count, 2))
            for (name, pipeline), target in zip(pipelines.items(), ("y", "amount"), strict=True):
                run_fitwell = partial(
                    send_request, f"/api/v1/models/{name}/evaluate", f'{{"dataset": "{dataset_id}"}}'
                )
                run_peer = partial(_evaluate_pipeline, pipeline, target, file)
                yield compare_with_peer(
                    f"{name}: evaluate {row_count:,} rows", run_fitwell, _PEER_NAME, run_peer
                )
            for name, format in (("logistic", "csv"), ("logistic", "parquet"), ("tree", "parquet")):
                body = {"model": name, "dataset": dataset_id, "keep": ["id"], "format": format}
                run_fitwell = partial(_assert_job_succeeds, server.client, "predict", **body)
                run_peer = partial(_write_predictions, pipelines[name], file, format)
                yield compare_with_peer(
                    f"{name}: batch job of {row_count:,} rows to {format}", run_fitwell, _PEER_NAME, run_peer
                )
        yield from _compare_exports(send_request, pipelines, training_frame)


def _compare_exports(send_request, pipelines, table):
    """Yield the times of each model's exports through `send_request`, against skl2onnx on `pipelines`.

    `table` provides the input types. A JSON export converts nothing, so it has no peer.
    """
    for name, pipeline in pipelines.items():
        path = f"/api/v1/models/{name}/export?format="
        seconds, _ = measure_median_seconds(partial(send_request, f"{path}json"))
        yield Measurement(f"{name}: download the stored JSON", 1_000 * seconds, "ms")
        for export_format in ("onnx", "sql"):
            yield compare_with_peer(
                f"{name}: export as {export_format}",
                partial(send_request, path + export_format),
                "skl2onnx (to ONNX, one thread)",
                partial(_export_onnx, pipeline, table),
            )


def _describe_table(file):
    """Return pandas' `describe` and `corr` of the Parquet `file`, the baseline for a dataset profile."""
    import pandas as pd

    table = pd.read_parquet(file)
    return table.describe(include="all"), table.corr(numeric_only=True)


@register_benchmark("datasets: profiles", is_slow=True)
def benchmark_profiles():
    """Compare the dataset profile with pandas on four table shapes."""
    with create_temporary_server(workers=0) as server:
        send_request = create_http_caller(server.start().port)
        for row_count, numeric_column_count in ((1_000, 12), (50_000, 20), (500_000, 40), (3_000, 500)):
            dataset_id, file = upload_as_parquet(
                server, generate_mixed_table(row_count, numeric_column_count)
            )
            # Each request uses a different target, so that no profile comes from the cache.
            paths = (
                f"/api/v1/datasets/{dataset_id}/profile?target=x{j}" for j in range(numeric_column_count)
            )
            workload, run_fitwell = (
                f"profile, {row_count:,} × {numeric_column_count + 4}",
                lambda paths=paths: send_request(next(paths)),
            )
            yield compare_with_peer(
                workload, run_fitwell, "pandas describe + corr (one thread)", partial(_describe_table, file)
            )


def _cross_validate_sklearn_models(file):
    """Cross-validate and refit scikit-learn's OLS, tree, ridge and lasso on the Parquet `file`.

    The features are encoded once. There are 5 folds, except for `RidgeCV`, whose leave-one-out is faster.
    """
    import pandas as pd
    from sklearn.linear_model import LassoCV, LinearRegression, RidgeCV
    from sklearn.model_selection import cross_val_score
    from sklearn.tree import DecisionTreeRegressor

    table = pd.read_parquet(file, columns=[*FEATURES, "amount"])
    terms, target = build_encoder(NUMBERS, CATEGORIES).fit_transform(table), table["amount"]
    for model in (LinearRegression(), DecisionTreeRegressor(max_depth=8)):
        cross_val_score(model, terms, target, cv=5)
        model.fit(terms, target)
    RidgeCV(np.geomspace(1e-3, 1e6, 100)).fit(terms, target)
    LassoCV(cv=5).fit(terms, target)


@register_benchmark("datasets: comparisons", is_slow=True)
def benchmark_comparisons():
    """Compare a four-candidate `compare` job with the equivalent scikit-learn script."""
    models = [{"penalty": penalty} for penalty in ("none", "ridge", "lasso")]
    models.append({"kind": "tree", "max_depth": 8, "prune": 0})
    candidates = [{"label": str(index), "model": model} for index, model in enumerate(models)]
    with create_temporary_server() as server:
        server.start()
        for row_count in (1_000, 100_000):
            dataset_id, file = upload_as_parquet(server, generate_sales_table(row_count, 0))
            body = {"dataset": dataset_id, "target": "amount", "features": FEATURES, "candidates": candidates}
            run_fitwell = partial(
                _assert_job_succeeds, server.client, "compare", validation={"folds": 5}, **body
            )
            seconds, _ = measure_median_seconds(run_fitwell)
            peer_seconds, _ = measure_parallel_peer(_PEER_NAME, partial(_cross_validate_sklearn_models, file))
            yield SpeedComparison(f"compare four candidates, {row_count:,} × 15", seconds, peer_seconds, 2)
