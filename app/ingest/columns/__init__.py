"""Inference and conversion of column types."""
