"""Checks of a retrained model, and of its new rows, against the live model."""
