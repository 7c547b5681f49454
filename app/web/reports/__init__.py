"""Report sections for models and jobs, with summaries computed from their metrics."""
