"""Exponential families, link functions and their losses."""
