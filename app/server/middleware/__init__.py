"""Authentication, limits, metrics and logging applied to every request."""
