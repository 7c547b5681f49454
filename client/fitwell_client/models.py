"""Models, and comparisons of them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from fitwell_client import notebook
from fitwell_client.connection import Connection, Json, build_path
from fitwell_client.datasets import Dataset, UploadData, create_dataset
from fitwell_client.errors import FitwellError
from fitwell_client.jobs import Job, run_job
from fitwell_client.predictions import PredictData, Predictions, predict_table
from fitwell_client.resource import Resource

# A string is a dataset's id or name. A `Path`, a frame or records are uploaded first.
DatasetArgument = Dataset | UploadData


def resolve_dataset(connection: Connection, dataset: DatasetArgument) -> str:
    """Return the id or name of `dataset`. A `Path`, a frame or records are first uploaded, unnamed."""
    if isinstance(dataset, str):
        return dataset
    return (dataset if isinstance(dataset, Dataset) else create_dataset(connection, dataset, {})).id


class Model(Resource):
    """One model version. It is immutable, even if the alias that resolved to it is reassigned."""

    collection = "models"
    name: str | None
    version: int | None
    kind: str
    target: str
    dataset_id: str | None
    dataset_name: str | None
    inputs: list[Json]
    classes: list[Any]
    theta: list[Json]
    metrics: Json
    importances: dict[str, float]
    diagnostics: list[Json]
    job: Job | None = None
    """The job that trained it, if `train` or `retrain` returned this object."""

    @property
    def promotion(self) -> Json | None:
        """The training job's promotion decision, with `promoted` and `reason`. None if `job` is None."""
        return self.job.result["promotion"] if self.job else None

    def predict(self, data: PredictData, **options: Any) -> Predictions:
        """Predict each row of `data`: a frame, records, one record, or a CSV file's path.

        `options` are `interval`, `explain`, `threshold`, `strict` and `on_error`.
        """
        return predict_table(self._connection, self.id, data, options)

    def predict_file(
        self,
        data: Dataset | UploadData,
        output: str | os.PathLike[str],
        read_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Json:
        """Predict `data` in a batch job, write the CSV or Parquet file `output`, and return the job's result.

        `data` is uploaded with `read_options` unless it is a `Dataset`, and that upload is deleted at the
        end. `options` are the job's, such as `keep` and `interval`.
        """
        output_format = "parquet" if Path(output).suffix.lower() == ".parquet" else "csv"
        with ExitStack() as exit_stack:
            if not isinstance(data, Dataset):
                data = create_dataset(self._connection, data, read_options or {})
                exit_stack.callback(_delete_temporary_resource, data)
            body = {"model": self.id, "dataset": data.id, "format": output_format} | options
            job = run_job(self._connection, "/jobs/predict", body)
            job.download_output(output)
            _delete_temporary_resource(job)
        return job.result

    def evaluate(self, dataset: DatasetArgument, *, by: str | None = None, **options: Any) -> Json:
        """Return the metrics on the labelled `dataset` and, if `by` names a column, for each group."""
        body = {"dataset": resolve_dataset(self._connection, dataset)} | options
        return self._connection.send_request(
            "POST", self._build_path("evaluate"), query={"by": by}, body=body
        )

    def retrain(self, dataset: DatasetArgument | None = None, *, promote: bool = False) -> "Model":
        """Train a model with this model's spec on `dataset`, wait for the job, and return the new model.

        `dataset` defaults to the newest version of this model's training dataset. With `promote`, the new
        model's `promotion` reports whether it became the live version.
        """
        body: Json = {"promote": promote}
        if dataset is not None:
            body["dataset"] = resolve_dataset(self._connection, dataset)
        return fetch_trained_model(
            self._connection, run_job(self._connection, self._build_path("retrain"), body)
        )

    def set_alias(self, alias: str = "live") -> None:
        """Point `alias` of this model's name at this version, without the checks of a promotion.

        Raise `ValueError` if this model has no name.
        """
        if self.name is None:
            raise ValueError(f"Model {self.id} has no name, so it can't have an alias.")
        path = build_path("models", self.name, "aliases", alias)
        self._connection.send_request("PUT", path, body={"version": self.version})

    def get_terms(self) -> Json:
        """Return the knots or levels, values and standard errors of a linear or additive model's terms."""
        return self._fetch_document("terms")

    def get_monitoring(self, *, since: Any = None, until: Any = None) -> Json:
        """Return the drift of the inputs and predictions that were served from `since` to `until`."""
        return self._fetch_document("monitoring", since=since, until=until)

    def iter_evaluations(self) -> Iterator[Json]:
        """Yield this model's stored evaluations, newest first."""
        return self._connection.iter_items(self._build_path("evaluations"))

    def export(self, output: str | os.PathLike[str], **options: Any) -> Path:
        """Export the model to the file `output` with the query `options`, and return the file's path.

        The option `format` defaults to the file's extension, such as `sql`, or to `json` if it has none.
        """
        query = {"format": Path(output).suffix.removeprefix(".").lower() or "json"} | options
        return self._download_file("export", output, **query)

    def download_report(self, output: str | os.PathLike[str]) -> Path:
        """Write the model's HTML report to the file `output`, and return its path."""
        return self._download_file("report", output)

    def _repr_html_(self) -> str:
        """Return the summary that a notebook displays."""
        return notebook.render_model(self.document)


class Comparison(Resource):
    """The result of a `compare` job. `document` is that result, with the job's `id`."""

    collection = "jobs"
    metric: str
    leaderboard: list[Json]
    best_model_id: str
    best_interpretable_model_id: str | None
    promotion: Json | None

    def __init__(self, connection: Connection, job: Job) -> None:
        super().__init__(connection, job.result | {"id": job.id})
        self.job = job

    def get_best_model(self, *, interpretable: bool = False) -> Model:
        """Return the top-ranked model or, if `interpretable`, the best of the interpretable models.

        Raise `ValueError` if the comparison has no such model.
        """
        model_id = self.best_interpretable_model_id if interpretable else self.best_model_id
        if model_id is None:
            raise ValueError(f"Comparison {self.id} has no interpretable model.")
        return fetch_model(self._connection, model_id)

    def _repr_html_(self) -> str:
        """Return the leaderboard that a notebook displays."""
        return notebook.render_leaderboard(self.document)


def fetch_model(connection: Connection, ref: str) -> Model:
    """GET the model `ref` (an id, name, version or alias) through `connection`."""
    return Model(connection, connection.send_request("GET", build_path("models", ref)))


def fetch_trained_model(connection: Connection, job: Job) -> Model:
    """Fetch the model that the succeeded `job` trained, and return it with its `job` attribute set."""
    model = fetch_model(connection, job.result["model_id"])
    model.job = job
    return model


def _delete_temporary_resource(resource: Resource) -> None:
    """Delete `resource`, ignoring a failure, which must not replace the caller's result or error."""
    with suppress(FitwellError):
        resource.delete()
