"""Schema conformance test of every OpenAPI operation, with generated requests."""

from collections import Counter

import pytest

from tests.support.api_fuzzing import fuzz_api


@pytest.mark.slow
@pytest.mark.timeout(900)  # it sends hundreds of requests
def test_api_generated_requests_return_schema_conformant_non_5xx_responses(start_server):
    server = start_server()
    statuses, failures = fuzz_api(server, max_case_count=20, seed=0)
    assert failures == []
    paths = server.root.get("/openapi.json").json()["paths"]
    operations = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    successful_operations = {operation for operation, counts in statuses.items() if min(counts) < 300}
    assert successful_operations == operations, {
        operation: statuses[operation] for operation in operations - successful_operations
    }
    status_counts = sum(statuses.values(), Counter())
    assert status_counts[404] < status_counts.total() / 5
    assert status_counts[422] > status_counts.total() / 10
