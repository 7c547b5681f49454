"""Tests of the storage, merging, retention and export of traffic counts, on both databases."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import sqlalchemy as sa

from app.api.idempotency import IdempotencyContext
from app.core.database import UNAVAILABLE_ERRORS
from app.evaluation import history
from app.evaluation.schemas import Evaluation, EvaluationRequest
from app.evaluation.tables import EvaluationRow
from app.models.loaded_model import LoadedModel
from app.models.service import delete_model, publish_model, serialize_predictor
from app.monitoring import metrics
from app.monitoring.buckets import DAY_SECONDS, HOUR_SECONDS, BucketKey, add_counts, load_buckets
from app.monitoring.recorder import TrafficRecorder
from app.monitoring.service import load_traffic
from app.monitoring.tables import TrafficBucket
from app.predictions.schemas import PredictOptions
from app.predictions.service import RawPredictRequest, run_prediction
from engine.monitoring.drift import Drift, InputDrift, PredictionDrift
from engine.prediction.predictor import Predictor
from tests.support.programs import wait_until
from tests.support.serving import build_linear_model_file

MODEL_JSON = json.dumps(build_linear_model_file(0)).encode()


def create_model(resources, name=None):
    """Store a linear model with the single input `x` under `name`, and return it as a `LoadedModel`."""
    with resources.database.begin_write() as session:
        result = publish_model(session, serialize_predictor(Predictor.from_json(MODEL_JSON)), name=name)
    return LoadedModel(result.model_id, name, result.version, MODEL_JSON)


def record_request(recorder, model, x_values):
    """Predict with `model` for the inputs `x_values`, and add the request to the counts of `recorder`."""
    request = RawPredictRequest(json.dumps({"columns": {"x": x_values}}).encode(), "json", PredictOptions())
    recorder.record_observation(model, run_prediction(model, request, True).observation)


def read_monitoring_response(recorder, model):
    """Return the monitoring response of `model`, from the stored counts and those unflushed in `recorder`."""
    with recorder.begin_read() as (session, unflushed_buckets):
        return load_traffic(session, unflushed_buckets, model.id, 0).build_monitoring_response()


def count_table_rows(resources, table):
    """Return the number of rows in `table`."""
    with resources.database.begin_read() as session:
        return session.scalar(sa.select(sa.func.count()).select_from(table))


def test_recorders_with_concurrent_flushes_merge_counts_and_reads_are_monotonic(resources):
    model, recorders = create_model(resources), [TrafficRecorder(resources) for _ in range(3)]

    def record_and_flush_requests(recorder):
        """Record 10 batches of 3 requests (103 rows per batch) with `recorder`, flushing after each batch."""
        for _ in range(10):
            for x_values in ([1], [None, 2], [3] * 100):
                record_request(recorder, model, x_values)
            recorder.flush_counts()

    with ThreadPoolExecutor() as executor:
        futures, row_counts = (
            [executor.submit(record_and_flush_requests, recorder) for recorder in recorders],
            [],
        )
        while not all(future.done() for future in futures):
            row_counts.append(read_monitoring_response(recorders[0], model).rows)
        assert [future.result() for future in futures] == [None] * 3
    monitoring = read_monitoring_response(TrafficRecorder(resources), model)
    assert (monitoring.rows, monitoring.inputs[0].missing_rate) == (3_090, 1 / 103)
    assert [*row_counts, 3_090] == sorted([*row_counts, 3_090])


def test_flush_during_database_outage_retains_counts_for_retry(resources):
    model, recorder = create_model(resources), TrafficRecorder(resources)
    record_request(recorder, model, [1, 2])

    def raise_disk_full_error(connection):
        """Raise the `OperationalError` of a full disk, as a commit listener for `connection`."""
        raise sa.exc.OperationalError("COMMIT", None, OSError("disk full"))

    sa.event.listen(resources.database.engine, "commit", raise_disk_full_error)
    with pytest.raises(UNAVAILABLE_ERRORS):
        recorder.flush_counts()
    sa.event.remove(resources.database.engine, "commit", raise_disk_full_error)
    resources.database.close()
    assert [
        read_monitoring_response(reader, model).rows for reader in (recorder, TrafficRecorder(resources))
    ] == [
        2,
        0,
    ]
    recorder.flush_counts()
    assert [
        read_monitoring_response(reader, model).rows for reader in (recorder, TrafficRecorder(resources))
    ] == [
        2,
        2,
    ]


def test_compaction_merges_old_hours_into_days_and_deletes_expired_counts(resources):
    model, recorder = create_model(resources), TrafficRecorder(resources)
    count_vector, today_seconds = (
        model.reference.create_count_vector(),
        time.time() // DAY_SECONDS * DAY_SECONDS,
    )
    count_vector[0] = 1
    start_times = int(today_seconds) - HOUR_SECONDS * np.arange(1, 1 + 24 * 12)
    with resources.database.begin_write() as session:
        add_counts(
            session,
            {
                BucketKey(model.id, start_seconds, HOUR_SECONDS): count_vector
                for start_seconds in start_times.tolist()
            },
        )
    settings = resources.settings.model_copy(update={"monitoring_days": 10})
    TrafficRecorder(replace(resources, settings=settings)).compact_stored_buckets()
    with resources.database.begin_read() as session:
        durations = sorted(key.duration_seconds for key in load_buckets(session, model.id, 0))
    assert durations == [HOUR_SECONDS] * 48 + [DAY_SECONDS] * 8
    assert [period.rows for period in read_monitoring_response(recorder, model).series] == [24] * 10


def test_flusher_on_shutdown_flushes_pending_counts(resources):
    settings = resources.settings.model_copy(update={"monitoring_flush_seconds": 3_600})
    model, recorder = create_model(resources), TrafficRecorder(replace(resources, settings=settings))
    with recorder.run_flusher():
        record_request(recorder, model, [1, 2])
    wait_until(lambda: read_monitoring_response(TrafficRecorder(resources), model).rows == 2)


def test_recorder_with_zero_retention_records_no_counts(resources):
    settings, model = resources.settings.model_copy(update={"monitoring_days": 0}), create_model(resources)
    recorder = TrafficRecorder(replace(resources, settings=settings))
    record_request(recorder, model, [1])
    assert read_monitoring_response(recorder, model).rows == 0


def test_model_deletion_cascades_to_traffic_counts_and_retained_evaluations(resources, monkeypatch):
    """Only the newest `MAX_STORED_EVALUATIONS` are stored, and they are deleted with the model."""
    monkeypatch.setattr(history, "MAX_STORED_EVALUATIONS", 2)
    model, remaining_model, recorder = (
        create_model(resources),
        create_model(resources),
        TrafficRecorder(resources),
    )
    fields = dict.fromkeys(["version", "filter", "threshold", "weights", "by"])
    fields |= {"skipped": {}, "metrics": {}, "warning_totals": {}, "groups": [], "created_at": 0, "rows": 1}
    for index in range(3):
        drift = read_monitoring_response(recorder, model)
        evaluation = Evaluation(id=f"evl_{index}", model_id=model.id, dataset_id="ds", drift=drift, **fields)
        request = EvaluationRequest(dataset="ds")
        assert history.store_evaluation(resources.database, evaluation, request, IdempotencyContext())
    record_request(recorder, model, [1])
    recorder.flush_counts()
    record_request(recorder, model, [1])
    record_request(recorder, remaining_model, [1])
    with resources.database.begin_write() as session:
        assert sorted(session.scalars(sa.select(EvaluationRow.id))) == ["evl_1", "evl_2"]
        delete_model(session, model.id)
    recorder.flush_counts()
    assert [count_table_rows(resources, table) for table in (TrafficBucket, EvaluationRow)] == [1, 0]
    assert read_monitoring_response(recorder, remaining_model).rows == 1


def test_drift_collector_over_model_limit_exports_live_models_then_newest(resources, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_EXPORTED_MODELS", 3)
    models, recorder = (
        [create_model(resources, name) for name in ("a", None, "a", None)],
        TrafficRecorder(resources),
    )
    create_model(resources, "unserved")
    for model in models:
        record_request(recorder, model, [1])
    rows_gauge, *_ = metrics.DriftCollector(recorder).collect()
    assert [sample.labels["model"] for sample in rows_gauge.samples] == ["a", models[3].id, "a@2"]


def test_gauges_of_wide_model_have_bounded_labels_and_include_the_drifted_input():
    fields = {"psi": 0.0, "missing_rate": 0.0, "unseen_rate": 0.0, "is_time_index": False}
    inputs = [InputDrift(name=f"x{index}", status="stable", **fields) for index in range(500)]
    inputs.append(InputDrift(name="z" * 5_000, status="drifted", **fields))
    drift = Drift(
        rows=100, status="drifted", prediction=PredictionDrift(psi=0, status="stable"), inputs=inputs
    )
    samples = {gauge.name: gauge.samples for gauge in metrics.build_gauges({"wide": drift})}
    status_samples = samples["fitwell_monitoring_input_drifted"]
    assert [sample.value for sample in status_samples] == [1] + [0] * (metrics.MAX_EXPORTED_INPUTS - 1)
    assert len(status_samples[0].labels["input"]) == 100
