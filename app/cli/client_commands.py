"""The commands that call a server through `fitwell_client`: `train`, `compare`, `retrain` and `predict`."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
import typer

from app.cli.model_summary import format_leaderboard, format_model_summary
from app.core.errors import ServiceError
from app.core.formatting import replace_control_characters
from app.core.imports import suspend_garbage_collection

if TYPE_CHECKING:
    from fitwell_client import Client, Dataset, Model

client_cli = typer.Typer()

_NOT_PROMOTED_EXIT_CODE = 3
_DEFAULT_URL, _DEFAULT_DATA_DIR = "http://localhost:8000", Path("fitwell-data")

TableFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The table to upload.")]
ModelRef = Annotated[str, typer.Argument(help="A model's name or id, NAME@VERSION or NAME@ALIAS.")]
Target = Annotated[str, typer.Option(metavar="COLUMN", help="The column to predict.")]
Spec = Annotated[
    str | None, typer.Option(metavar="JSON", help="Other training spec fields, as JSON or @FILE.")
]
ModelName = Annotated[str | None, typer.Option(help="Store the model as this name's next version.")]
Promote = Annotated[
    bool, typer.Option("--promote", help="Make the model live if it passes the promotion checks.")
]
ReadOptions = Annotated[
    list[str] | None, typer.Option(metavar="OPTION=VALUE", help="A reader option, such as sheet=2024.")
]
Url = Annotated[str, typer.Option(envvar="FITWELL_URL", help="The server URL.")]
Key = Annotated[str | None, typer.Option(envvar="FITWELL_KEY", help="An API key with the scope `write`.")]
KeyDirectory = Annotated[
    Path, typer.Option(envvar="FITWELL_DATA_DIR", help="Its local.key is the default key for a loopback URL.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the job's JSON instead.")]


@client_cli.command("train")
def train_model(
    file: TableFile,
    target: Target,
    spec: Spec = None,
    name: ModelName = None,
    promote: Promote = False,
    read: ReadOptions = None,
    url: Url = _DEFAULT_URL,
    key: Key = None,
    data_dir: KeyDirectory = _DEFAULT_DATA_DIR,
    as_json: AsJson = False,
) -> None:
    """Upload a table, train on it and print the result. Exits 1 on failure, 3 if promotion is rejected."""
    request = _parse_json_option(spec, target=target, name=name, promote=promote)
    with _open_client(url, key, data_dir, as_json) as client:
        dataset = client.upload(file, **_parse_read_options(read))
        model = client.train(dataset, **request)
    _print_model(client, model, dataset, as_json)
    _exit_on_rejected_promotion(request.get("promote", False), model.promotion)


@client_cli.command("compare")
def compare_models(
    file: TableFile,
    target: Target,
    spec: Spec = None,
    name: ModelName = None,
    promote: Promote = False,
    interpretable_only: Annotated[
        bool, typer.Option("--interpretable-only", help="Exclude boosting.")
    ] = False,
    read: ReadOptions = None,
    url: Url = _DEFAULT_URL,
    key: Key = None,
    data_dir: KeyDirectory = _DEFAULT_DATA_DIR,
    as_json: AsJson = False,
) -> None:
    """Upload a table, compare models, and print the leaderboard and best model. Exit codes: see `train`."""
    request = _parse_json_option(
        spec, target=target, name=name, promote=promote, interpretable_only=interpretable_only
    )
    with _open_client(url, key, data_dir, as_json) as client:
        dataset = client.upload(file, **_parse_read_options(read))
        comparison = client.compare(dataset, **request)
        best_model = comparison.get_best_model()
    if as_json:
        _print_json(comparison.job.document)
    else:
        summary = format_model_summary(client.url, dataset.notes, comparison.document, best_model.document)
        _print_text(f"{format_leaderboard(comparison.document)}\n\n{summary}")
    _exit_on_rejected_promotion(request.get("promote", False), comparison.promotion)


@client_cli.command("retrain")
def retrain_model(
    model: ModelRef,
    append: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="Append this file's rows to the model's dataset first."
        ),
    ] = None,
    promote: Promote = False,
    read: ReadOptions = None,
    url: Url = _DEFAULT_URL,
    key: Key = None,
    data_dir: KeyDirectory = _DEFAULT_DATA_DIR,
    as_json: AsJson = False,
) -> None:
    """Train a model's spec on its dataset's newest version and print the result. Exit codes: see `train`."""
    if read and not append:
        raise typer.BadParameter("applies only to --append", param_hint="--read")
    with _open_client(url, key, data_dir, as_json) as client:
        source_model = client.get_model(model)
        dataset = _append_file_once(client, source_model, append, read) if append else None
        new_model = source_model.retrain(
            None if dataset is None or dataset.name else dataset, promote=promote
        )
    _print_model(client, new_model, dataset, as_json)
    _exit_on_rejected_promotion(promote, new_model.promotion)


@client_cli.command("predict")
def predict_file(
    model: ModelRef,
    file: TableFile,
    output: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="A .csv or .parquet file to write.", show_default="CSV on stdout"),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column to copy to the output, such as an id."),
    ] = None,
    options: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Other batch job options, such as `interval`, as JSON or @FILE."),
    ] = None,
    read: ReadOptions = None,
    url: Url = _DEFAULT_URL,
    key: Key = None,
    data_dir: KeyDirectory = _DEFAULT_DATA_DIR,
) -> None:
    """Predict every row of a table in a batch job. The upload is deleted afterwards."""
    job_options = _parse_json_option(options, "--options", keep=keep)
    if output and not output.parent.is_dir():
        raise typer.BadParameter(f"the directory {output.parent} doesn't exist", param_hint="--output")
    with _open_client(url, key, data_dir) as client, tempfile.TemporaryDirectory() as directory:
        output_path = output or Path(directory, "predictions.csv")
        job_result = client.get_model(model).predict_file(
            file, output_path, _parse_read_options(read), **job_options
        )
        if output is None:
            with output_path.open("rb") as output_file:
                shutil.copyfileobj(output_file, sys.stdout.buffer)
    for severity in ("warning", "error"):
        for code, occurrence_count in job_result[f"{severity}_totals"].items():
            typer.echo(
                f"fitwell: {severity} {code}: {occurrence_count:,} in {job_result['rows']:,} rows", err=True
            )


def _parse_json_option(
    argument: str | None, option_name: str = "--spec", **flag_values: Any
) -> dict[str, Any]:
    """Parse `argument`, the value of the option `option_name`, as a JSON object or as `@FILE` with one.

    Merge the truthy `flag_values`, which are the command's other options by field name. Raise
    `typer.BadParameter` if the JSON is invalid or conflicts with one of them.
    """
    try:
        json_object = orjson.loads(
            Path(argument[1:]).read_text("utf-8-sig") if argument and argument[0] == "@" else argument or "{}"
        )
    except (OSError, ValueError) as error:
        raise typer.BadParameter(f"can't be read as JSON: {error}", param_hint=option_name) from None
    if not isinstance(json_object, dict):
        raise typer.BadParameter("must be a JSON object", param_hint=option_name)
    for name, value in flag_values.items():
        if value and json_object.setdefault(name, value) != value:
            message = f"the field `{name}` conflicts with --{name.replace('_', '-')}; set only one"
            raise typer.BadParameter(message, param_hint=option_name)
    return json_object


def _parse_read_options(arguments: list[str] | None) -> dict[str, Any]:
    """Parse the `OPTION=VALUE` `arguments` of `--read` into a dict of reader options.

    `missing` and `types` may be repeated, and map to lists. Raise `typer.BadParameter` if `=` is absent.
    """
    options: dict[str, Any] = {}
    for argument in arguments or ():
        name, separator, value = argument.partition("=")
        if not separator:
            raise typer.BadParameter(
                f"expected OPTION=VALUE, such as date_order=dmy, not {argument!r}", param_hint="--read"
            )
        options[name] = [*options.get(name, ()), value] if name in ("missing", "types") else value
    return options


@contextmanager
def _open_client(url: str, key: str | None, data_dir: Path, as_json: bool = False) -> Iterator[Client]:
    """Yield a client for the server at `url`, and convert client errors to `ServiceError`.

    `key` defaults to the local key in `data_dir`. If a job fails or is cancelled, exit with status 1, after
    printing the job's JSON if `as_json` is true.
    """
    # httpx imports its own command if it can, which loads click, pygments and rich.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    with suspend_garbage_collection():
        from fitwell_client import Client, FitwellError, JobError

    try:
        with Client(url, key, data_dir=data_dir) as client:
            try:
                yield client
            except JobError as error:
                if as_json:
                    _print_json(client.get_job(error.job_id).document)
                status_text = "was cancelled." if error.code == "cancelled" else f"failed: {error.detail}"
                sys.exit(replace_control_characters(f"fitwell: job {error.job_id} {status_text}"))
    except FitwellError as error:
        raise ServiceError(error.status, error.code, replace_control_characters(error.detail)) from None


def _append_file_once(client: Client, model: Model, file: Path, read_arguments: list[str] | None) -> Dataset:
    """Append `file`, parsed with `read_arguments`, to the dataset of `model`, and return the new version.

    The idempotency key is a hash of the file, so a rerun after a failed training job adds no row twice. Exit
    with status 1 if `model` was imported, and so has no dataset.
    """
    dataset_ref = model.dataset_name or model.dataset_id
    if dataset_ref is None:
        sys.exit(f"fitwell: model {model.id} was imported, so it has no dataset to append to.")
    with file.open("rb") as stream:
        digest = hashlib.file_digest(
            stream, lambda: hashlib.sha256(orjson.dumps([dataset_ref, read_arguments]))
        )
    return client.get_dataset(dataset_ref).append(
        file, idempotency_key=digest.hexdigest(), **_parse_read_options(read_arguments)
    )


def _print_model(client: Client, model: Model, dataset: Dataset | None, as_json: bool) -> None:
    """Print the summary of `model` and the notes of `dataset`, or the training job's JSON if `as_json`."""
    assert model.job
    if as_json:
        _print_json(model.job.document)
    else:
        notes = dataset.notes if dataset else []
        _print_text(format_model_summary(client.url, notes, model.job.result, model.document))


def _print_json(document: dict[str, Any]) -> None:
    """Print `document` as indented JSON."""
    typer.echo(orjson.dumps(document, option=orjson.OPT_INDENT_2))


def _print_text(text: str) -> None:
    """Print `text`, replacing each character that the encoding of stdout can't represent with `?`."""
    typer.echo(text.encode(sys.stdout.encoding, "replace"))


def _exit_on_rejected_promotion(is_requested: bool, promotion: dict[str, Any] | None) -> None:
    """Exit with `_NOT_PROMOTED_EXIT_CODE` if promotion was requested (`is_requested`) and rejected.

    `promotion` is the decision in the job's result. Its reason is printed to stderr.
    """
    if is_requested and promotion and not promotion["promoted"]:
        typer.echo(f"fitwell: not promoted. {replace_control_characters(promotion['reason'])}", err=True)
        raise typer.Exit(_NOT_PROMOTED_EXIT_CODE)
