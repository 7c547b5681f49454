"""Speed benchmarks, as ratios to peer libraries measured in one run: `python -m benchmarks [filters]`."""
