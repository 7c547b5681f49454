"""Schema migrations, retention and removal of orphan files."""
