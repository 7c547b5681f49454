"""Scoring and selection of candidates on held-out rows."""
