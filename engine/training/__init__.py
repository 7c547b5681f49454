"""The training pipeline, and the evaluation of its result."""
