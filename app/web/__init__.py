"""Pages, charts and reports."""
