"""Optimisers of the penalised GLM objective."""
