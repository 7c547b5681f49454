"""Counts of the rows that each model serves, and their drift from its training rows."""
