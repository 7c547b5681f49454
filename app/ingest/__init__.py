"""Parsing of uploaded files into typed columns."""
