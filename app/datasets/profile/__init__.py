"""Dataset profiling: distributions, correlations, target associations and leak detection."""
