"""Online and batch prediction with stored models."""
