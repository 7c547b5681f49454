"""A model kind that ignores its features. A test copies it to `engine/estimators/constant`."""
