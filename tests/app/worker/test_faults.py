"""A short version of the fault injection run in `make bench`."""

import pytest

from tests.support.fleet import run_under_faults

pytestmark = pytest.mark.slow


def test_jobs_on_sqlite_with_injected_faults_each_store_one_correct_model(tmp_path):
    faults = ["pause worker", "kill child", "kill API"]
    status_counts = run_under_faults(tmp_path, None, job_count=12, faults=faults, epoch_count=2000)
    assert status_counts["succeeded"] >= 11


def test_jobs_on_postgres_with_injected_faults_each_store_one_correct_model(tmp_path, postgres):
    faults = ["crash Postgres", "kill worker"]
    status_counts = run_under_faults(tmp_path, postgres, job_count=12, faults=faults, epoch_count=2000)
    assert status_counts["succeeded"] >= 11
