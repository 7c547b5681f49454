"""Gradient boosting of symmetric trees on binned features."""
