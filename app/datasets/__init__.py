"""Upload, storage and profiling of datasets."""
