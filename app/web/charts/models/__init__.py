"""Charts of a model, one per module."""
