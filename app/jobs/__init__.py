"""The job queue and its routes."""
