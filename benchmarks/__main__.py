"""The benchmark command: runs those whose names contain any argument, or by default all but the slow ones."""

import importlib
import os
import pkgutil
import sys

import benchmarks
from benchmarks.harness import BENCHMARKS


def main(name_filters):
    """Run the benchmarks that match `name_filters`. Print the results; return 1 if a target is missed."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if not module.name.startswith("_") and not module.ispkg:
            importlib.import_module(f"benchmarks.{module.name}")
    missed_count = 0
    for name, (function, is_slow) in BENCHMARKS.items():
        if any(name_filter in name for name_filter in name_filters) if name_filters else not is_slow:
            results = function()
            for result in [results] if hasattr(results, "is_target_met") else results:
                print("ok    " if result.is_target_met else "MISSED", result, flush=True)
                missed_count += not result.is_target_met
    return 1 if missed_count else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
