"""Long runs of the test suite's fuzzers and fault injection."""

import random
import tempfile
from pathlib import Path

from benchmarks.harness import Measurement, register_benchmark
from benchmarks.servers import create_temporary_server, run_temporary_postgres
from tests.support import fleet, model_fuzzing, tensor_fuzzing


@register_benchmark("fuzz: API", is_slow=True)
def benchmark_api_fuzzing():
    """Fuzz the API on SQLite and Postgres, counting 500s and responses that violate the schema."""
    from tests.support.api_fuzzing import fuzz_api

    with run_temporary_postgres() as postgres:
        for seed, (name, url) in enumerate(
            {"SQLite": None, "Postgres": postgres.create_database()}.items(), 1
        ):
            with create_temporary_server(database_url=url) as server:
                statuses, failures = fuzz_api(server.start(), max_case_count=100, seed=seed)
            request_count = sum(counts.total() for counts in statuses.values())
            note = f"of {request_count:,} requests {failures[:3] or ''}"
            yield Measurement(
                f"500s and responses outside the schema, {name}", len(failures), "", max_value=0, note=note
            )


def _report_fuzz_result(fuzz_result, component, max_seconds, max_megabytes):
    """Yield the crash count, maximum case duration and peak memory of `component` in `fuzz_result`.

    `max_seconds` and `max_megabytes` are the targets for the last two.
    """
    note = (
        f"{fuzz_result.accepted_count:,} accepted, {fuzz_result.rejected_count:,} rejected "
        f"{fuzz_result.crashes[:3] or ''}"
    )
    yield Measurement(f"crashes of {component}", len(fuzz_result.crashes), "", max_value=0, note=note)
    yield Measurement("maximum case duration", fuzz_result.max_seconds, "s", max_value=max_seconds)
    yield Measurement("peak memory", fuzz_result.peak_bytes / 2**20, "MB", max_value=max_megabytes)


@register_benchmark("fuzz: model files", is_slow=True)
def benchmark_model_file_fuzzing():
    """Fuzz model import with 20,000 cases."""
    return _report_fuzz_result(
        model_fuzzing.fuzz_model_import(case_count=20_000, seed=1),
        "model import",
        max_seconds=5,
        max_megabytes=100,
    )


@register_benchmark("fuzz: tensors", is_slow=True)
def benchmark_tensor_fuzzing():
    """Fuzz the tensor decoder with 50,000 cases."""
    return _report_fuzz_result(
        tensor_fuzzing.fuzz_inference(case_count=50_000, seed=1),
        "the tensor decoder",
        max_seconds=1,
        max_megabytes=10,
    )


def _run_fault_injection(database_name, postgres):
    """Run 200 jobs under injected faults, and measure how many of them succeed or report a failure.

    `postgres` is a running server, or None for SQLite. `database_name` labels the measurement.
    """
    faults = [*fleet.PROCESS_FAULTS, *(fleet.DATABASE_FAULTS if postgres else ())] * 4
    random.Random(0).shuffle(faults)
    with tempfile.TemporaryDirectory() as directory:
        outcome_counts = fleet.run_under_faults(
            Path(directory), postgres, job_count=200, faults=faults, epoch_count=5000
        )
    note = (
        f"({len(faults)} faults, {outcome_counts['reruns']} reruns, "
        f"{outcome_counts['succeeded']} correct models)"
    )
    finished_count = outcome_counts["succeeded"] + outcome_counts["failed"]
    return Measurement(
        f"one correct model or a reported failure, on {database_name}",
        finished_count,
        "jobs",
        min_value=200,
        note=note,
    )


@register_benchmark("faults on SQLite", is_slow=True)
def benchmark_sqlite_faults():
    """Run jobs on SQLite under injected process faults."""
    return _run_fault_injection("SQLite", None)


@register_benchmark("faults on Postgres", is_slow=True)
def benchmark_postgres_faults():
    """Run jobs on Postgres under injected process and database faults."""
    with run_temporary_postgres() as postgres:
        return _run_fault_injection("Postgres", postgres)
