"""Evaluation metrics, computed as sums over shards."""
