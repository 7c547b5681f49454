"""Encoding of raw columns into terms, shared by training and prediction."""
