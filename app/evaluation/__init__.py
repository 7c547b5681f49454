"""Evaluation of a stored model on a labelled dataset."""
