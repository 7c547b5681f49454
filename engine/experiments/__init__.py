"""Jobs that train many models: comparisons and curves."""
