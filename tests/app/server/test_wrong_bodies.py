"""Every operation against large bodies of the wrong shape. benchmarks/robustness.py also times them."""

import sys

import pytest

from tests.support.wrong_bodies import MAX_API_MEGABYTES, get_peak_rss_megabytes, send_wrong_bodies


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.timeout(900)  # it sends hundreds of requests
def test_every_operation_with_large_invalid_bodies_responds_in_bounded_memory(start_server):
    # A forked process has a lower resident set size, since it maps library pages only when it reads them.
    server = start_server(workers=0, use_fork_server=False)
    for outcome in send_wrong_bodies(server, max_ignored_shapes=1):
        if outcome.is_valid_upload:
            assert outcome.status == 201, outcome
        else:
            assert (400 if outcome.declares_body else 200) <= outcome.status < 500, outcome
        assert get_peak_rss_megabytes(server) < MAX_API_MEGABYTES, outcome
