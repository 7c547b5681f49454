"""`Client`, the entry point of the library."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from fitwell_client.connection import Connection, Json, build_path
from fitwell_client.datasets import Dataset, UploadData, create_dataset, derive_dataset_name
from fitwell_client.errors import FitwellError
from fitwell_client.jobs import Job, run_job
from fitwell_client.models import (
    Comparison,
    DatasetArgument,
    Model,
    fetch_model,
    fetch_trained_model,
    resolve_dataset,
)
from fitwell_client.predictions import PredictData, Predictions, predict_table
from fitwell_client.progress import is_interactive


class Client:
    """A client of the Fitwell server at `url`: by default FITWELL_URL, else http://localhost:8000.

    `key` defaults to FITWELL_KEY and then, for a loopback `url`, to `local.key` in `data_dir`. A request that
    fails transiently is retried for `retry_seconds`. `progress` enables progress bars, which by default are
    drawn in a terminal or a notebook. Every method raises `FitwellError` if the server rejects it.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        retry_seconds: float = 120,
        progress: bool | None = None,
    ) -> None:
        url = url or os.environ.get("FITWELL_URL") or "http://localhost:8000"
        should_show_progress = is_interactive() if progress is None else progress
        self._connection = Connection(url, key, data_dir, retry_seconds, should_show_progress)
        self.url = self._connection.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the client's connections."""
        self._connection.close()

    def upload(self, data: UploadData, name: str | None = None, **read_options: Any) -> Dataset:
        """Upload `data`: a file's path, a pandas or polars frame, or records.

        For a file, `name` defaults to its name without extensions. `read_options` are the upload's query
        options, such as `sheet="2024"` or `types={"zip": "category"}`.
        """
        if name is None and isinstance(data, str | os.PathLike):
            name = derive_dataset_name(data)
        return create_dataset(self._connection, data, {"name": name} | read_options)

    def train(self, dataset: DatasetArgument, /, **spec: Any) -> Model:
        """Train a model on `dataset` with the fields of `spec`, such as `target`, and wait for it."""
        job = run_job(self._connection, "/jobs/train", self._build_job_body(dataset, spec))
        return fetch_trained_model(self._connection, job)

    def compare(self, dataset: DatasetArgument, /, **spec: Any) -> Comparison:
        """Train and rank candidates on `dataset` with the fields of `spec`, and wait for the result."""
        job = run_job(self._connection, "/jobs/compare", self._build_job_body(dataset, spec))
        return Comparison(self._connection, job)

    def submit_job(self, kind: str, dataset: DatasetArgument, /, **spec: Any) -> Job:
        """Queue a job of `kind` (`train`, `compare`, `curve` or `predict`), and return it without waiting."""
        body = self._build_job_body(dataset, spec)
        return Job(
            self._connection, self._connection.send_request("POST", build_path("jobs", kind), body=body)
        )

    def predict(self, ref: str, data: PredictData, **options: Any) -> Predictions:
        """Predict each row of `data` with the model `ref`, which is resolved on each call.

        `data` and `options` are as in `Model.predict`. An API key with only `predict` access is sufficient.
        """
        return predict_table(self._connection, ref, data, options)

    def get_dataset(self, ref: str) -> Dataset:
        """Return the dataset with the id `ref`, or the newest with that name."""
        return Dataset(self._connection, self._connection.send_request("GET", build_path("datasets", ref)))

    def get_model(self, ref: str) -> Model:
        """Return the model `ref`: an id, a name (its live version), `name@3` or `name@alias`."""
        return fetch_model(self._connection, ref)

    def get_job(self, job_id: str) -> Job:
        """Return the job `job_id`."""
        return Job(self._connection, self._connection.send_request("GET", build_path("jobs", job_id)))

    def iter_datasets(self, **filters: Any) -> Iterator[Dataset]:
        """Yield the datasets that match `filters` (`name`), newest first."""
        return (
            Dataset(self._connection, document)
            for document in self._connection.iter_items("/datasets", **filters)
        )

    def iter_jobs(self, **filters: Any) -> Iterator[Job]:
        """Yield the jobs that match `filters` (`status`, `kind`, `dataset`, `name`), newest first."""
        return (
            Job(self._connection, document) for document in self._connection.iter_items("/jobs", **filters)
        )

    def iter_models(self, **filters: Any) -> Iterator[Json]:
        """Yield a summary of each model that matches `filters` (`name`, `dataset`).

        The order is newest first, unless `filters` has the option `sort`.
        """
        return self._connection.iter_items("/models", **filters)

    def import_model(
        self, path: str | os.PathLike[str], name: str | None = None, *, promote: bool = False
    ) -> Model:
        """Store the JSON export at `path` as the next version of `name`, and with `promote` make it live."""
        query = {"name": name, "promote": promote}
        document = self._connection.send_request(
            "POST", "/models/import", query=query, body=Path(path).read_bytes()
        )
        return Model(self._connection, document)

    def roll_back_alias(self, name: str, alias: str = "live") -> Model:
        """Restore the previous version of `alias` of the model `name`, and return that version."""
        path = build_path("models", name, "aliases", alias)
        # The precondition makes a retried request fail instead of rolling back a second version.
        version = self._connection.send_request("GET", path)["version"]
        try:
            alias_change = self._connection.send_request(
                "POST", f"{path}/rollback", body={"expected_version": version}
            )
        except FitwellError as error:
            if error.code != "alias_conflict":
                raise
            # The conflict may be with an earlier attempt whose response was lost.
            alias_change = next(self._connection.iter_items(f"{path}/history", limit=1))
            if (alias_change["reason"], alias_change["previous_version"]) != ("rolled_back", version):
                raise
        return self.get_model(alias_change["model_id"])

    def _build_job_body(self, dataset: DatasetArgument, spec: Json) -> Json:
        """Return the JSON body of a job request: the fields of `spec` and a reference to `dataset`.

        `dataset` is uploaded first if it is a path, a frame or records.
        """
        return spec | {"dataset": resolve_dataset(self._connection, dataset)}
