"""A model as a graph of operations on columns, from which the SQL and ONNX exports are generated."""
