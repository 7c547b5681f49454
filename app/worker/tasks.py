"""The computation of each job kind, which runs in the worker's child process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

from app.core.settings import Settings
from app.core.storage import Store
from app.datasets import loader
from app.datasets.prose_columns import mark_prose_columns
from app.datasets.source import read_numeric_label_columns
from app.datasets.stored_dataset import StoredDataset
from app.jobs.handlers import JOB_HANDLERS, JobOutput
from app.jobs.schemas import CompareRequest, CurveRequest, TrainPlan
from app.models.loaded_model import parse_model_once
from app.predictions.batch import BatchPlan, run_batch
from app.worker import dask_cluster, limits
from app.worker.messages import Task
from app.worker.model_outputs import ModelOutputs
from engine.core.progress import ProgressCallback
from engine.data.column_names import NameMatcher
from engine.data.shards import DataSource
from engine.data.table import Schema
from engine.experiments.comparison import compare_candidates
from engine.experiments.curves import compute_curve
from engine.experiments.spec import apply_overrides, validate_compare_spec, validate_curve_spec
from engine.preprocessing.spec_validation import validate_spec
from engine.spec.training import TrainingSpec
from engine.training.pipeline import train_model


@dataclass(frozen=True)
class JobContext:
    """The settings and file store available to jobs in the child process."""

    settings: Settings
    store: Store


def compute_output(task: Task, context: JobContext, on_progress: ProgressCallback) -> JobOutput:
    """Run the compute function of the job kind of `task` on its stored request, and return the output."""
    handler = JOB_HANDLERS[task.claim.kind]
    on_progress({"stage": "reading"})
    run_task: Callable[[Any, Task, JobContext, ProgressCallback], JobOutput] = resolve_name(
        handler.compute_path
    )
    return run_task(handler.plan_type.model_validate_json(task.claim.plan), task, context, on_progress)


@contextmanager
def open_source(
    dataset: StoredDataset,
    categorical_names: Iterable[str],
    select_columns: Callable[[Schema], Sequence[str]],
    context: JobContext,
) -> Iterator[DataSource]:
    """Yield the row source for a fit on `dataset`, using the Dask cluster if one is configured.

    `select_columns` returns the columns to read for a schema, and is called again if estimating distinct
    counts changes the schema. A number column in `categorical_names` is read as text if it has distinct codes
    that are equal as numbers, such as `01` and `1`.
    """
    name_matcher = NameMatcher(dataset.schema.columns)
    categorical_columns = [
        match for match in dict.fromkeys(map(name_matcher.find_match, categorical_names)) if match
    ]
    dataset, code_columns = read_numeric_label_columns(context.store, dataset, categorical_columns)
    memory_limit_bytes = limits.get_memory_limit_bytes(context.settings)
    dataset = mark_prose_columns(context.store, dataset, memory_limit_bytes)
    with dask_cluster.connect_cluster(context.settings.dask_address) as cluster:
        columns = select_columns(dataset.schema)
        if (
            updated_dataset := loader.estimate_distinct_counts(context.store, dataset, columns, cluster)
        ) != dataset:
            columns = select_columns(updated_dataset.schema)
        with loader.open_source(
            context.store, updated_dataset, columns, memory_limit_bytes, cluster, code_columns
        ) as row_source:
            yield row_source


def run_train_job(
    request: TrainPlan, task: Task, context: JobContext, on_progress: ProgressCallback
) -> JobOutput:
    """Train the model in `request` on `task.dataset`, and return it serialized, with the job's summary."""
    spec = apply_overrides(request, {})
    with open_source(
        task.dataset,
        _list_categorical_columns(spec),
        lambda schema: validate_spec(spec, schema).raw_columns,
        context,
    ) as row_source:
        outputs = ModelOutputs(context.store, task, row_source)
        trained_model = train_model(row_source, spec, on_progress, outputs.record_fit)
    summary = {
        "metrics": trained_model.record.metrics,
        "diagnostics": outputs.list_diagnostics(trained_model),
        "rows": trained_model.record.rows,
        "excluded_rows": task.training_inputs.excluded_row_count,
    }
    return JobOutput(summary, {"model": outputs.serialize_model(trained_model, request.requested_spec)})


def run_compare_job(
    request: CompareRequest, task: Task, context: JobContext, on_progress: ProgressCallback
) -> JobOutput:
    """Train and rank the candidates in `request`, and return the leaderboard and the models by label."""
    # The candidates share one table, so a column is text only if it is categorical for all of them.
    specs = [*request.build_candidate_specs().values()] or [request]
    categorical_names = [
        name
        for name in _list_categorical_columns(specs[0])
        if all(name in _list_categorical_columns(spec) for spec in specs)
    ]
    with open_source(
        task.dataset, categorical_names, partial(validate_compare_spec, request), context
    ) as row_source:
        outputs = ModelOutputs(context.store, task, row_source)
        comparison = compare_candidates(row_source, request, on_progress, outputs.record_fit)
    diagnostics = outputs.list_diagnostics(comparison.models[comparison.result.best_label])
    return JobOutput(
        comparison.result.model_copy(update={"diagnostics": diagnostics}),
        {label: outputs.serialize_model(trained_model) for label, trained_model in comparison.models.items()},
    )


def run_curve_job(
    request: CurveRequest, task: Task, context: JobContext, on_progress: ProgressCallback
) -> JobOutput:
    """Compute the learning or validation curve in `request` on `task.dataset`, and return it."""
    with open_source(
        task.dataset, _list_categorical_columns(request), partial(validate_curve_spec, request), context
    ) as row_source:
        return JobOutput(compute_curve(row_source, request, on_progress))


def run_predict_job(
    plan: BatchPlan, task: Task, context: JobContext, on_progress: ProgressCallback
) -> JobOutput:
    """Write predictions for `task.dataset` to `task.output_key`, and return the batch job's summary."""
    output_key = task.output_key
    assert task.predictor is not None and output_key is not None
    model = parse_model_once(plan.model_id, None, plan.version, task.predictor, task.reference)
    result, count_vector = run_batch(context.store, task.dataset, model, plan, output_key, on_progress)
    return JobOutput(
        result, output_key=output_key, count_vector=count_vector if context.settings.monitoring_days else None
    )


def _list_categorical_columns(spec: TrainingSpec) -> list[str]:
    """Return the columns that `spec` treats as categories, regardless of their type in the dataset."""
    return [
        *spec.categorical,
        *(name for name, input_type in spec.input_types.items() if input_type == "category"),
    ]
