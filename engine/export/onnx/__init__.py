"""ONNX export of a model, including its preprocessing."""
