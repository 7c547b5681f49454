"""Batch prediction jobs: score a stored dataset in chunks and write one output file."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

import polars as pl
from pydantic import Field
from sqlalchemy.orm import Session

from app.core.errors import ServiceError
from app.core.storage import Store
from app.datasets import service as datasets
from app.datasets.stored_dataset import StoredDataset
from app.models.cache import ModelCache
from app.models.loaded_model import LoadedModel
from app.models.references import resolve_model
from app.models.service import load_predictor
from app.monitoring.observations import count_predicted_rows
from app.predictions.batch_output import WRITERS
from app.predictions.dataset_inputs import bind_column, bind_inputs, require_inputs
from app.predictions.dataset_reader import DatasetReader, open_dataset_reader
from app.predictions.input_reader import get_input_reader
from app.predictions.output_columns import DEFAULT_REASON_COUNT, build_output_columns, list_output_names
from app.predictions.passthrough_columns import PassthroughColumns
from app.predictions.row_issues import count_by_code
from app.predictions.schemas import PredictOptions
from app.predictions.scoring import compute_chunk_row_count, score_rows
from engine.core.arrays import Integers
from engine.core.base_schema import Document
from engine.core.progress import ProgressCallback
from engine.data.column_names import NameMatcher


class _BatchOptions(PredictOptions):
    """Options common to a batch request and its plan."""

    format: Literal["csv", "parquet"] = "csv"
    keep: list[str] = Field([], max_length=10_000)
    """Dataset columns to copy to the output, such as a row id."""
    prefix: str = Field("", max_length=30)
    """The start of each added column's name, to distinguish it from a column in `keep`."""
    explain: bool = False
    """Add reason codes (the inputs with the largest contributions) and every input's contribution."""
    reason_count: int = Field(DEFAULT_REASON_COUNT, ge=0, le=100)
    """With `explain`: the number of reasons for each row, at most one per input."""


class BatchRequest(_BatchOptions):
    """A batch prediction. The output has one row per dataset row, in order: `keep`, then `prediction`."""

    model: str
    """A model reference, resolved when the job is submitted."""
    dataset: str


class BatchPlan(_BatchOptions):
    """A validated batch request with its model and dataset resolved to ids."""

    model_id: str
    version: int | None
    dataset_id: str


class BatchResult(Document):
    """The model, output layout, and warning and error counts of a completed batch job."""

    model_id: str
    version: int | None
    rows: int
    format: Literal["csv", "parquet"]
    columns: list[str]
    warning_totals: dict[str, int]
    error_totals: dict[str, int]


def plan_batch(session: Session, model_cache: ModelCache, request: BatchRequest) -> BatchPlan:
    """Validate `request`, and return its plan with the model, dataset and `keep` names resolved.

    The model is parsed only if it isn't in `model_cache`. Raise a 422 if the dataset lacks an input, or a
    `keep` column has the name of an output column.
    """
    model, dataset = resolve_model(session, request.model), datasets.resolve_dataset(session, request.dataset)
    cached_model = model_cache.get_cached_model(model.id)
    predictor = cached_model.predictor if cached_model else load_predictor(session, model.id)
    require_inputs(predictor, dataset)
    predictor.check_options(request.interval, request.threshold)
    name_matcher = NameMatcher(dataset.to_stored_dataset().schema.columns)
    passthrough_names = list(
        dict.fromkeys(name_matcher.require_match(name, "`keep`") for name in request.keep)
    )
    if conflicts := set(passthrough_names) & set(
        list_output_names(predictor, request, request.reason_count, request.prefix)
    ):
        detail = f"`keep` includes {min(conflicts)!r}, which conflicts with an output column. Set `prefix`."
        raise ServiceError(422, "invalid_request", detail)
    options = request.model_dump(exclude={"model", "dataset"}) | {"keep": passthrough_names}
    return BatchPlan(model_id=model.id, version=model.version, dataset_id=dataset.id, **options)


def run_batch(
    store: Store,
    dataset: StoredDataset,
    model: LoadedModel,
    plan: BatchPlan,
    output_key: str,
    on_progress: ProgressCallback,
) -> tuple[BatchResult, Integers]:
    """Score `dataset` with `model` according to `plan`, and write the output to `store` at `output_key`.

    Return the job's result, and the histogram counts of the scored rows for drift monitoring.
    """
    predictor, count_vector = model.predictor, model.reference.create_count_vector()
    input_reader = get_input_reader(model)
    added_names = list_output_names(predictor, plan, plan.reason_count, plan.prefix)
    bindings = bind_inputs(predictor, input_reader, dataset)
    weight_input = predictor.weight_input if plan.interval else None
    if weight_input and (weight_name := NameMatcher(dataset.schema.columns).find_match(weight_input.name)):
        bindings.append(bind_column(weight_input, dataset, weight_name))
    warning_counts, error_counts = Counter[str](), Counter[str]()

    def generate_output_frames(
        reader: DatasetReader, passthrough: PassthroughColumns
    ) -> Iterator[pl.DataFrame]:
        """Score each chunk of `reader`, and yield its `passthrough` columns followed by its predictions.

        Also update the warning, error and monitoring counts, and report progress.
        """
        completed_row_count = 0
        for chunk in reader.iter_chunks(plan.keep, compute_chunk_row_count(predictor, plan.explain)):
            scoring_result = score_rows(
                predictor,
                *reader.read_chunk(chunk),
                plan,
                explain=plan.explain,
                first_row=completed_row_count,
            )
            warning_counts.update(count_by_code(scoring_result.warnings))
            error_counts.update(count_by_code(scoring_result.errors))
            count_vector[:] += count_predicted_rows(model, scoring_result.predictions, scoring_result.failed)
            output_columns = build_output_columns(
                predictor.target_encoding, plan, plan.reason_count, scoring_result
            )
            yield pl.DataFrame(
                [
                    *passthrough.select_columns(chunk),
                    *map(pl.Series.alias, output_columns, added_names, strict=True),
                ]
            )
            completed_row_count += scoring_result.row_count
            on_progress({"stage": "predicting", "fraction": completed_row_count / dataset.schema.row_count})

    passthrough = PassthroughColumns.from_dataset(store, dataset, plan.keep, bindings)
    with (
        open_dataset_reader(store, dataset, input_reader, bindings, passthrough.text_names) as reader,
        store.create_scratch_directory() as directory,
    ):
        output_path = directory / f"output.{plan.format}"
        passthrough = passthrough.retain_lossless_numbers(reader, plan.format == "csv")
        WRITERS[plan.format](generate_output_frames(reader, passthrough), output_path)
        store.put_file(output_key, output_path)
    batch_result = BatchResult(
        model_id=plan.model_id,
        version=plan.version,
        rows=dataset.schema.row_count,
        format=plan.format,
        columns=[*plan.keep, *added_names],
        warning_totals=warning_counts,
        error_totals=error_counts,
    )
    return batch_result, count_vector
