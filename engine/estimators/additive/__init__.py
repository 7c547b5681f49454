"""Additive models: a shape for each feature and a table for some pairs, fitted as one penalised GLM."""
