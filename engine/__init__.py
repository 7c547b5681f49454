"""The numerical engine: training and prediction, with no HTTP, database or file access."""
