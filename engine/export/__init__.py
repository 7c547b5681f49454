"""Translations of a fitted model to other languages."""
