"""Prometheus metrics of the job queue. They are read from the database, so all API processes agree."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select, text
from sqlalchemy.orm import Session

from app.core.database import UNAVAILABLE_ERRORS, Database, build_now_expression
from app.jobs.tables import PENDING_STATUSES, Job, JobTotal

# Histogram upper bounds. `JobTotal.bucket` stores an index into this tuple.
BUCKET_SECONDS = (0.1, 0.5, 2.0, 10.0, 60.0, 300.0, 1800.0, 7200.0)
_ADD_ENDED_JOB = text("""
    INSERT INTO job_totals (kind, status, bucket, jobs, run_seconds, wait_seconds)
    VALUES (:kind, :status, :bucket, 1, :run_seconds, :wait_seconds)
    ON CONFLICT (kind, status, bucket) DO UPDATE SET
        jobs = job_totals.jobs + 1,
        run_seconds = job_totals.run_seconds + excluded.run_seconds,
        wait_seconds = job_totals.wait_seconds + excluded.wait_seconds
""")


def record_ended_job(
    session: Session, kind: str, status: str, *, wait_duration: timedelta, run_duration: timedelta
) -> None:
    """Add one ended job to the Prometheus totals (`JobTotal`) for its `kind` and `status`.

    `wait_duration` is its time in the queue. `run_duration` is its run time, which selects the histogram
    bucket.
    """
    run_seconds, wait_seconds = (
        max(run_duration.total_seconds(), 0.0),
        max(wait_duration.total_seconds(), 0.0),
    )
    primary_key = {"kind": kind, "status": status, "bucket": bisect_left(BUCKET_SECONDS, run_seconds)}
    session.connection().execute(
        _ADD_ENDED_JOB, primary_key | {"run_seconds": run_seconds, "wait_seconds": wait_seconds}
    )


class JobCollector(Collector):
    """A Prometheus collector of job metrics. It returns none during a database outage."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def describe(self) -> Iterable[Metric]:
        """Return no descriptions, so that registration doesn't call `collect` and query the database."""
        return ()

    def collect(self) -> Iterable[Metric]:
        """Return the metrics of pending and ended jobs, or an empty list if the database is unavailable."""
        try:
            with self._database.begin_read() as session:
                return [*_collect_pending_metrics(session), *_collect_ended_metrics(session)]
        except UNAVAILABLE_ERRORS:
            return []


def _collect_pending_metrics(session: Session) -> Iterator[Metric]:
    """Yield gauges of the queue depth, the age of the oldest queued job and the running job count."""
    count_query = (
        select(Job.status, func.count()).where(Job.status.in_(PENDING_STATUSES)).group_by(Job.status)
    )
    counts_by_status = dict(session.execute(count_query).all())
    oldest_query = select(func.min(Job.created_at), build_now_expression()).where(Job.status == "queued")
    submitted_at, current_time = session.execute(oldest_query).one()
    age_seconds = (current_time - submitted_at).total_seconds() if submitted_at else 0.0
    yield GaugeMetricFamily(
        "fitwell_queue_depth", "Jobs waiting for a worker.", counts_by_status.get("queued", 0)
    )
    yield GaugeMetricFamily("fitwell_queue_age_seconds", "The age of the oldest waiting job.", age_seconds)
    yield GaugeMetricFamily(
        "fitwell_jobs_running", "Jobs claimed by a worker.", counts_by_status.get("running", 0)
    )


def _collect_ended_metrics(session: Session) -> Iterator[Metric]:
    """Yield the run time histogram and the queue time counter of ended jobs, by kind and status."""
    label_names = ["kind", "status"]
    duration_histogram = HistogramMetricFamily(
        "fitwell_job_duration_seconds", "Duration of each ended job's last run.", labels=label_names
    )
    wait_counter = CounterMetricFamily(
        "fitwell_job_wait_seconds", "Ended jobs' time in the queue.", labels=label_names
    )
    totals_by_labels: dict[tuple[str, str], list[JobTotal]] = defaultdict(list)
    for job_total in session.scalars(select(JobTotal)):
        totals_by_labels[job_total.kind, job_total.status].append(job_total)
    for label_values, job_totals in totals_by_labels.items():
        buckets = [
            (str(bound), sum(job_total.jobs for job_total in job_totals if job_total.bucket <= bucket_index))
            for bucket_index, bound in enumerate((*BUCKET_SECONDS, "+Inf"))
        ]
        duration_histogram.add_metric(
            label_values, buckets, sum(job_total.run_seconds for job_total in job_totals)
        )
        wait_counter.add_metric(label_values, sum(job_total.wait_seconds for job_total in job_totals))
    yield from (duration_histogram, wait_counter)
