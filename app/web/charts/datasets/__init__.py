"""Charts of a dataset, one per module."""
