"""Charts of a job, one per module."""
