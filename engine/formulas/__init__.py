"""The formula language of derived columns and row filters."""
