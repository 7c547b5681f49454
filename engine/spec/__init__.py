"""The training request and result schemas, and their defaults."""
