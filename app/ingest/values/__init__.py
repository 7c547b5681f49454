"""Parsers of numbers, dates, booleans and missing-value tokens."""
