"""Stored models, their versions and aliases."""
