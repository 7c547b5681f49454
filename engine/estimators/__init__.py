"""Model kinds, one package each, and their registry."""
