"""The HTTP service: request validation, storage, prediction, and the job queue and its workers."""
