"""Reference histograms of a model's inputs and predictions, and tests for drift from them."""
