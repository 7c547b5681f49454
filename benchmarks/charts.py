"""HTTP latency of every chart, page and report on small, tall and wide tables, and against matplotlib."""

import io
import statistics
import time
from functools import partial

import numpy as np
import polars as pl

from app.web.charts.registry import list_chart_kinds
from benchmarks import chart_peers
from benchmarks.datasets import compare_with_peer, upload_as_parquet
from benchmarks.harness import Measurement, generate_correlated_features, register_benchmark
from benchmarks.servers import create_http_caller, create_temporary_server
from tests.support.api import RENTALS, run_job, train_model, upload_dataset

_MAX_CHART_SECONDS = 1


def _generate_parquet(row_count, column_count):
    """Generate an in-memory Parquet file like the example dataset, with `column_count` numeric features."""
    rng = np.random.default_rng(0)
    features, weather = (
        generate_correlated_features(row_count, column_count, rng),
        rng.integers(0, 20, row_count),
    )
    seconds = np.linspace(1.6e9, 1.7e9, row_count).astype(np.int64)
    score = features[:, :10] @ np.linspace(1, -1, 10) + weather / 10 + np.sin(seconds * 2 * np.pi / 86_400)
    numeric_columns = dict(
        zip(["temp", "wind", *(f"x{j}" for j in range(2, column_count))], features.T, strict=True)
    )
    other_columns = {
        "datetime": pl.Series(seconds * 1000).cast(pl.Datetime("ms")),
        "weather": pl.Series([f"level {n}" for n in range(20)]).gather(weather),
        "workday": features[:, 0] + rng.logistic(size=row_count) > 0,
        "count": score + rng.normal(size=row_count),
    }
    pl.DataFrame(numeric_columns | other_columns).write_parquet(file := io.BytesIO())
    file.seek(0)
    return file


def _create_chart_sources(client, table_file):
    """Upload `table_file` with `client`, and create models and jobs that cover every chart kind.

    Return a (resource path, query options) pair for each resource whose charts can be requested.
    """
    dataset_id, feature_subset = upload_dataset(client, table_file)["id"], {"features": ["temp", "wind"]}
    specs = [
        {"target": "count", "model": {"penalty": "lasso"}},
        {"target": "count", "model": {"kind": "tree", "max_depth": 12, "prune": 0}, **feature_subset},
        {"target": "workday", **feature_subset},
    ]
    common_spec = {"dataset": dataset_id, "target": "count", **feature_subset}
    candidates = [{"label": penalty, "model": {"penalty": penalty}} for penalty in ("none", "ridge", "lasso")]
    jobs = [
        run_job(client, "compare", candidates=candidates, **common_spec),
        run_job(client, "curve", vary="degree", values=[1, 2, 3], **common_spec),
        run_job(client, "train", model={"solver": {"kind": "batch_gd"}}, **common_spec),
    ]
    return [
        *((f"/datasets/{dataset_id}", {"target": target}) for target in ("count", "workday")),
        *((f"/models/{train_model(client, dataset_id, **spec)['model_id']}", {}) for spec in specs),
        *((f"/jobs/{job['id']}", {}) for job in jobs),
    ]


def _measure_median_get_seconds(client, path, **options):
    """Return the median seconds of three GETs of `path` with the query `options`, after a warm-up.

    Return None if the server responds that there is no such chart or report.
    """
    response = client.get(path, params=options)
    if response.is_client_error and response.json()["code"] in ("plot_not_applicable", "report_not_found"):
        return None
    return statistics.median(_time_request(client, path, **options) for _ in range(3))


def _time_request(client, path, **options):
    """Return the duration in seconds of one successful GET of `path`."""
    start_time = time.perf_counter()
    client.get(path, params=options).raise_for_status()
    return time.perf_counter() - start_time


def _measure_charts_and_pages(table_label, table_file):
    """Yield the latency in seconds of each chart, page and report of `table_file`, named by `table_label`.

    Each is the maximum over the datasets, models and jobs that `_create_chart_sources` creates.
    """
    with create_temporary_server() as server:
        client, max_seconds = server.start().client, {}

        def record_duration(workload, seconds):
            """Update the maximum duration of `workload`, unless `seconds` is None."""
            if seconds is not None:
                max_seconds[workload] = max(max_seconds.get(workload, 0), seconds)

        sources = _create_chart_sources(client, table_file)
        record_duration(
            "the first chart since the start", _time_request(client, f"{sources[0][0]}/plots/scatter")
        )
        for path, options in sources:
            resource_kind = path.split("/")[1]
            for kind in list_chart_kinds(resource_kind):
                for image_format in ("svg", "png"):
                    seconds = _measure_median_get_seconds(
                        client, f"{path}/plots/{kind}", format=image_format, **options
                    )
                    record_duration(f"{resource_kind} {kind} as {image_format}", seconds)
            # Timed once, because later requests would read the dataset's profile from the cache.
            record_duration(f"{resource_kind} page", _time_request(server.root, path, **options))
            if resource_kind != "datasets":
                record_duration(
                    f"{resource_kind} report", _measure_median_get_seconds(client, f"{path}/report")
                )
        for path in ("/", "/datasets", "/jobs", "/models"):
            record_duration("home and lists", _measure_median_get_seconds(server.root, path))
    for workload, seconds in max_seconds.items():
        limit_seconds = float("inf") if workload.endswith(("page", "report")) else _MAX_CHART_SECONDS
        yield Measurement(f"{table_label}, {workload}", seconds, "s", max_value=limit_seconds)


def _compare_with_peers(server, table):
    """Yield the latency of `server` for six charts and a report of `table`, relative to the peers'.

    The peers are matplotlib for the charts, and statsmodels with matplotlib for the report.
    """
    import statsmodels.api as sm

    (dataset_id, file), send_request = upload_as_parquet(server, table), create_http_caller(server.port)
    shape_label, features = f"{table.height:,} × {table.width}", ["temp", "wind", *table.columns[2:8]]
    features = [
        name for name in dict.fromkeys(features) if table[name].dtype.is_numeric() and name != "count"
    ]
    regression_path, classifier_path = (
        f"/api/v1/models/{train_model(server.client, dataset_id, target, features=features)['model_id']}"
        for target in ("count", "workday")
    )
    frame = table.select("count", *features).to_pandas()
    fit = sm.OLS(frame["count"], sm.add_constant(frame[features])).fit()
    actual_and_predicted, plots_path = (
        (frame["count"].to_numpy(), fit.fittedvalues.to_numpy()),
        f"/api/v1/datasets/{dataset_id}/plots",
    )
    charts = [
        (f"{plots_path}/histogram?column=count", chart_peers.plot_histogram, file),
        (f"{plots_path}/scatter?column=temp&target=count", chart_peers.plot_scatter, file),
        (f"{plots_path}/box?column=weather&target=count", chart_peers.plot_box, file),
        (f"{plots_path}/correlation?width=520", chart_peers.plot_correlation, file),
        (f"{regression_path}/plots/residuals?width=520", chart_peers.plot_residuals, *actual_and_predicted),
        (f"{classifier_path}/plots/roc?width=520", chart_peers.plot_roc, *actual_and_predicted),
    ]
    for path, plot_function, *plot_arguments in charts:
        for image_format in ("svg", "png"):
            run_fitwell, run_peer = (
                partial(send_request, f"{path}&format={image_format}"),
                partial(chart_peers.render_figure, image_format, plot_function, *plot_arguments),
            )
            yield compare_with_peer(
                f"{shape_label}, {plot_function.__name__.removeprefix('plot_')} as {image_format}",
                run_fitwell,
                "matplotlib (one thread)",
                run_peer,
            )
    chart_count = send_request(f"{regression_path}/report").count(b'class="marks"')
    run_fitwell, run_peer = (
        partial(send_request, f"{regression_path}/report"),
        partial(chart_peers.render_report, fit, chart_count),
    )
    yield compare_with_peer(
        f"{shape_label}, a report with {chart_count} charts",
        run_fitwell,
        "statsmodels + matplotlib (one thread)",
        run_peer,
    )


@register_benchmark("charts beside peers", is_slow=True)
def benchmark_charts_against_peers():
    """Compare chart latency with matplotlib on the example dataset and on 500,000 rows."""
    with create_temporary_server() as server:
        server.start()
        for table in (pl.read_csv(RENTALS), pl.read_parquet(_generate_parquet(500_000, 30))):
            yield from _compare_with_peers(server, table)


@register_benchmark("charts of a small table")
def benchmark_small_table():
    """Measure chart and page latency on the example dataset."""
    return _measure_charts_and_pages("360 × 7", RENTALS)


@register_benchmark("charts of a tall table", is_slow=True)
def benchmark_tall_table():
    """Measure chart and page latency on 1,000,000 rows."""
    return _measure_charts_and_pages("1,000,000 × 54", _generate_parquet(1_000_000, 50))


@register_benchmark("charts of a wide table")
def benchmark_wide_table():
    """Measure chart and page latency on 1,004 columns."""
    return _measure_charts_and_pages("5,000 × 1,004", _generate_parquet(5_000, 1_000))
