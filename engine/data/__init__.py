"""In-memory tables, shards, targets and design matrices."""
