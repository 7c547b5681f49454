"""Exact solvers for penalised squared error."""
