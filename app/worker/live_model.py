"""Reading of the live model's inputs from a job's dataset, and detection of the rows that are new to it."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np

from app.core.errors import ServiceError
from app.core.storage import Store
from app.datasets import loader
from app.datasets.stored_dataset import StoredDataset
from app.predictions.dataset_inputs import bind_inputs
from app.predictions.dataset_reader import open_dataset_reader
from app.predictions.input_reader import InputReader
from app.worker.training_inputs import LiveSnapshot
from engine.core.arrays import Integers
from engine.data.column_names import NameMatcher
from engine.data.sampling import sample_indices
from engine.data.table import Table, concatenate_columns
from engine.features.inputs import InputBatch, convert_to_table
from engine.prediction.predictor import Predictor
from engine.preprocessing.row_hashes import Hashes, hash_rows
from engine.promotion.assessment import REFERENCE_ROW_COUNT, LiveModel, NewRows
from engine.spec.results import TrainingRecord


def load_live_model(store: Store, dataset: StoredDataset, snapshot: LiveSnapshot) -> LiveModel:
    """Parse the model in `snapshot`, and find the rows of the job's `dataset` that it wasn't trained on."""
    predictor = Predictor.from_json(snapshot.predictor)
    record = TrainingRecord.model_validate_json(snapshot.record) if snapshot.record else None
    has_all_inputs = _has_model_inputs(predictor, dataset)
    iter_inputs = partial(
        _iter_inputs if has_all_inputs else _iter_available_inputs, store, predictor, dataset
    )

    @lru_cache(maxsize=1)  # every candidate of a comparison requests the same rows
    def read_inputs(indices: tuple[int, ...]) -> Table:
        """Return a table of the live model's input columns, for the ascending row `indices` of `dataset`."""
        return _gather_rows(iter_inputs(), np.array(indices))

    new_rows = _find_new_rows(store, predictor, dataset, snapshot) if has_all_inputs else None
    return LiveModel(predictor, record, lambda indices: read_inputs(tuple(indices.tolist())), new_rows)


def _find_new_rows(
    store: Store, predictor: Predictor, dataset: StoredDataset, snapshot: LiveSnapshot
) -> NewRows | None:
    """Return the rows of `dataset` that the deployed `predictor` wasn't trained on, or None if unknown.

    They are identified by `snapshot.new_segment_ids` (appended batches of rows), or else by comparing row
    hashes with the training dataset. The result includes a sample of the training rows as a reference.
    """
    segments = dataset.list_segments()
    row_counts = [segment.row_count for segment in segments]
    if snapshot.new_segment_ids is not None:
        new_row_mask = np.repeat([segment.id in snapshot.new_segment_ids for segment in segments], row_counts)
        reference_dataset, reference_indices = dataset, np.flatnonzero(~new_row_mask)
    elif snapshot.dataset and _has_model_inputs(predictor, snapshot.dataset):
        new_row_mask = ~np.isin(
            _hash_inputs(store, predictor, dataset), _hash_inputs(store, predictor, snapshot.dataset)
        )
        reference_dataset, reference_indices = snapshot.dataset, np.arange(snapshot.dataset.schema.row_count)
    else:
        return None
    reference_indices = reference_indices[sample_indices(len(reference_indices), REFERENCE_ROW_COUNT, seed=0)]
    return NewRows(
        new_row_mask,
        _gather_rows(_iter_inputs(store, predictor, reference_dataset), reference_indices),
        np.cumsum([0, *row_counts[:-1]]).tolist(),
        [index for index, segment in enumerate(segments) if segment.id in snapshot.accepted_segment_ids],
    )


def _has_model_inputs(predictor: Predictor, dataset: StoredDataset) -> bool:
    """Return whether `dataset` can supply every input of `predictor`."""
    try:
        bind_inputs(predictor, InputReader(predictor), dataset)
    except ServiceError:
        return False
    return True


def _iter_inputs(store: Store, predictor: Predictor, dataset: StoredDataset) -> Iterator[Table]:
    """Yield a table of the input columns of `predictor` for each Parquet row group of `dataset`.

    Values are converted in the same way as in a batch prediction job.
    """
    input_reader = InputReader(predictor)
    with open_dataset_reader(
        store, dataset, input_reader, bind_inputs(predictor, input_reader, dataset)
    ) as reader:
        for chunk in reader.iter_chunks([], dataset.group_rows):
            yield reader.read_chunk(chunk)[0]


def _iter_available_inputs(store: Store, predictor: Predictor, dataset: StoredDataset) -> Iterator[Table]:
    """Yield a table of the input columns of `predictor` for each batch of rows of `dataset`.

    An input that is absent from `dataset`, or has another type there, is filled with missing values.
    """
    columns, inputs = dataset.schema.columns, predictor.inputs
    name_matcher = NameMatcher(columns)
    names_by_input = {
        model_input.name: name
        for model_input in inputs
        if (name := name_matcher.find_match(model_input.name)) and columns[name].type == model_input.type
    }
    missing_row = convert_to_table(InputBatch(1, [[None]] * len(inputs)), inputs)
    for frame in loader.iter_batches(store, dataset, list(dict.fromkeys(names_by_input.values()))):
        table = loader.convert_to_table(frame, dataset.schema)
        yield missing_row.take_rows(np.zeros(frame.height, np.intp)).with_columns(
            {input_name: table[name] for input_name, name in names_by_input.items()}
        )


def _hash_inputs(store: Store, predictor: Predictor, dataset: StoredDataset) -> Hashes:
    """Return the hash of the inputs of `predictor` in each row of `dataset`."""
    tables = _iter_inputs(store, predictor, dataset)
    return np.concatenate([hash_rows(table, list(table.columns)) for table in tables])


def _gather_rows(tables: Iterator[Table], row_indices: Integers) -> Table:
    """Return the rows at the ascending `row_indices` of the concatenation of `tables`."""
    chunks, row_offset = [], 0
    for table in tables:
        first_index, end_index = np.searchsorted(row_indices, [row_offset, row_offset + table.row_count])
        columns = table.take_rows(row_indices[first_index:end_index] - row_offset).columns
        chunks.append({name: column.drop_unused_levels() for name, column in columns.items()})
        row_offset += table.row_count
    return Table(
        {name: concatenate_columns([chunk[name] for chunk in chunks]) for name in chunks[0]}, len(row_indices)
    )
