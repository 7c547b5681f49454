"""Settings, errors, logging, database, file store and child processes."""
