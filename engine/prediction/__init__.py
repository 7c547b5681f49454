"""Predictions, explanations and intervals of a fitted model, and its file format."""
