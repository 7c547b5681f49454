"""Shared fuzzing utilities: JSON document mutation, and a case runner that tracks time and memory."""

import copy
import math
import time
import tracemalloc
from dataclasses import dataclass, field

from app.core.errors import ServiceError
from engine.core.errors import EngineError

EDGE_VALUES = [None, True, "", " ", "1e999", "9999-12-31T23:59:59-23:59", "\0", "é" * 300, "\ud800"]
EDGE_VALUES += [[], [[]], [[1], 2], {}, -1, 0, 1, 2, 3, 0.5, 999_999, 2**31, 2**63, 10**400]
EDGE_VALUES += [1e308, -1e308, 5e-324, math.nan, math.inf]


@dataclass
class FuzzReport:
    """The case counts, unexpected exceptions, peak memory and maximum per-case CPU time of a fuzzing run."""

    accepted_count: int = 0
    rejected_count: int = 0
    crashes: list = field(default_factory=list)
    peak_bytes: int = 0
    max_seconds: float = 0.0


def _iterate_locations(node):
    """Yield each (container, key) pair in the JSON value `node`, recursively.

    Only the first and last elements of a list are visited, so that long lists don't dominate a random choice.
    """
    for key in node if isinstance(node, dict) else sorted({0, len(node) - 1} if node else ()):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _iterate_locations(node[key])


def mutate_document(document, rng, edge_values):
    """Mutate the JSON `document` in place: delete, duplicate or replace one element chosen by `rng`.

    A replacement is one of `edge_values`, or a copy of another element of `document`.
    """
    locations = list(_iterate_locations(document))
    (node, key), (source_node, source_key) = rng.choices(locations, k=2)
    selector = rng.random()
    if selector < 0.7:
        node[key] = copy.deepcopy(rng.choice(edge_values) if selector < 0.55 else source_node[source_key])
    elif selector < 0.85 or isinstance(node, dict):
        del node[key]
    else:
        node.append(copy.deepcopy(node[key]))


def run_cases(cases, run_case):
    """Call `run_case` on each of `cases`, and return a `FuzzReport` of the outcomes, memory and CPU time.

    A `ServiceError` or `EngineError` counts as a rejection, and any other exception as a crash.
    """
    report = FuzzReport()
    tracemalloc.start()
    for case in cases:
        start_time = time.process_time()
        try:
            run_case(case)
            report.accepted_count += 1
        except ServiceError, EngineError:
            report.rejected_count += 1
        except Exception as error:
            report.crashes.append((error, case))
        report.max_seconds = max(report.max_seconds, time.process_time() - start_time)
    report.peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return report
