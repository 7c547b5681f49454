"""The Python client of a Fitwell server. Start with `Client`."""

from fitwell_client.client import Client
from fitwell_client.datasets import Dataset
from fitwell_client.errors import FitwellError, JobError
from fitwell_client.jobs import Job
from fitwell_client.models import Comparison, Model
from fitwell_client.predictions import Predictions

__all__ = ["Client", "Comparison", "Dataset", "FitwellError", "Job", "JobError", "Model", "Predictions"]
