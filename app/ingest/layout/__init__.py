"""Detection of the header, footer and non-data rows of a table."""
