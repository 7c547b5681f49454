"""The `fitwell` command. Each subcommand imports its dependencies lazily, to reduce startup time."""

import re
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from app.auth.scopes import KeyScope
from app.cli.client_commands import client_cli
from app.cli.store_commands import DataDir, create_store_cli
from app.core.cgroups import limit_thread_count
from app.core.errors import ServiceError
from app.core.imports import suspend_garbage_collection

if TYPE_CHECKING:
    from app.core.resources import Resources

cli = typer.Typer(
    help="Turns a table into an explainable model and a prediction endpoint.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
cli.add_typer(client_cli)
keys_cli = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)
cli.add_typer(keys_cli, name="keys")

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def main() -> None:
    """Run the CLI. On an error, print its message without a traceback and exit with status 1."""
    limit_thread_count()  # before NumPy is imported
    try:
        cli(prog_name="fitwell")
    except ServiceError as error:
        sys.exit(f"fitwell: {error}")
    except Exception as error:  # such as a database or store outage during the command
        from app.core.problem_details import convert_to_service_error

        sys.exit(f"fitwell: {convert_to_service_error(error)}")


def _open_migrated_resources(*, must_exist: bool = False, **options: Any) -> Resources:
    """Load the settings, configure logging, migrate the database, and return the open `Resources`.

    Non-None `options` override environment variables. Raise `ServiceError` for an invalid setting, for
    inaccessible storage, or if `must_exist` is true and the SQLite database is absent.
    """
    with suspend_garbage_collection():
        from pydantic import ValidationError

        from app.core.logging import configure_logging
        from app.core.resources import SQLITE_FILE, open_resources
        from app.core.settings import Settings
        from app.maintenance.migrations import migrate_database

    try:
        settings = Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as validation_error:
        first_error = validation_error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        detail = f"FITWELL_{str(first_error['loc'][0]).upper()}: {message}."
        raise ServiceError(422, "invalid_setting", detail) from None
    configure_logging(settings)
    if must_exist and settings.database_url is None and not (settings.data_dir / SQLITE_FILE).exists():
        detail = (
            f"There is no database in {settings.data_dir.resolve()}. "
            "Set --data-dir to the server's data directory."
        )
        raise ServiceError(404, "no_data", detail)
    try:
        resources = open_resources(settings)
        migrate_database(resources.database, settings.database_wait_seconds)
    except OSError as error:
        detail = f"Can't use {error.filename}: {error.strerror}. Check --data-dir and the FITWELL_ settings."
        raise ServiceError(503, "storage_unavailable", detail) from None
    return resources


cli.add_typer(create_store_cli(_open_migrated_resources), name="store")


@cli.command("serve")
def start_server(
    host: Annotated[
        str | None,
        typer.Option(help="A non-loopback address needs a key from `keys create`.", show_default="127.0.0.1"),
    ] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
    data_dir: DataDir = None,
    workers: Annotated[
        int | None, typer.Option(help="Number of concurrent jobs. 0 runs only the API.", show_default="1")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Require no key. Every user of this machine then has access.")
    ] = False,
) -> None:
    """Migrate the database, and run the API with its training workers."""
    resources = _open_migrated_resources(
        host=host, port=port, data_dir=data_dir, workers=workers, no_auth=no_auth or None
    )
    with suspend_garbage_collection():
        from app.server.runner import run_server

    run_server(resources)


@cli.command("worker")
def start_worker(data_dir: DataDir = None) -> None:
    """Run jobs from the queue, one at a time."""
    resources = _open_migrated_resources(data_dir=data_dir)
    resources.database.close()
    with suspend_garbage_collection():
        from app.worker.supervisor import run_worker

    run_worker(resources.settings)


@cli.command("migrate")
def migrate_schema(data_dir: DataDir = None) -> None:
    """Migrate the database to this release's schema."""
    _open_migrated_resources(data_dir=data_dir).database.close()
    typer.echo("The database is up to date.")


def _parse_duration(text: str) -> timedelta:
    """Parse a duration such as `30d`, with the unit s, m, h, d or w, or raise `typer.BadParameter`."""
    match = re.fullmatch(r"([0-9]{1,6})([smhdw])", text)
    if match is None:
        raise typer.BadParameter(
            f"expected an integer followed by s, m, h, d or w, such as 30d, not {text!r}"
        )
    # Clamp to the Unix epoch: no row is older, and a much earlier cutoff would overflow `datetime`.
    return timedelta(seconds=min(int(match[1]) * _UNIT_SECONDS[match[2]], time.time()))


@cli.command("prune")
def prune_resources(
    older_than: Annotated[
        timedelta,
        typer.Option(parser=_parse_duration, metavar="AGE", help="Minimum age, such as 30d or 12h."),
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the counts without deleting.")] = False,
    data_dir: DataDir = None,
) -> None:
    """Delete old jobs, and old unreferenced datasets and models."""
    from app.maintenance.retention import prune_old_resources

    deleted_counts = prune_old_resources(
        _open_migrated_resources(data_dir=data_dir, must_exist=True), older_than, dry_run
    )
    counts_text = ", ".join(f"{row_count} {kind}" for kind, row_count in asdict(deleted_counts).items())
    typer.echo(f"{'Would delete' if dry_run else 'Deleted'} {counts_text}.")


def _wait_for_key_refresh() -> None:
    """Sleep until running servers have reloaded their API keys: 1.5 polling intervals of the key cache."""
    from app.auth.key_cache import POLL_SECONDS

    time.sleep(1.5 * POLL_SECONDS)


@keys_cli.command("create")
def create_key(
    scope: Annotated[KeyScope, typer.Option(help="Each scope includes the preceding ones.")],
    name: Annotated[str | None, typer.Option(help="A label, such as the key's owner.")] = None,
    data_dir: DataDir = None,
) -> None:
    """Create a key and print it once. This permanently disables `serve --no-auth`."""
    from app.auth import service

    resources = _open_migrated_resources(data_dir=data_dir)
    with resources.database.begin_write() as session:
        secret = service.create_key(session, scope, name)
    _wait_for_key_refresh()
    if sys.stderr.isatty():
        # Print the database URL: in the wrong directory, the key is stored in a database that no server uses.
        database_url = resources.database.url.set(query={}).render_as_string()
        typer.echo(f"A key for the server that uses {database_url}. It can't be shown again.", err=True)
    typer.echo(secret)


@keys_cli.command("list")
def list_keys(data_dir: DataDir = None) -> None:
    """Show each key's id, first characters, scope, date, state and name, or a local key's file."""
    from app.auth import service

    with _open_migrated_resources(data_dir=data_dir, must_exist=True).database.begin_read() as session:
        for key in service.list_keys(session):
            state = "active" if key.revoked_at is None else "revoked"
            line = f"{key.id}  {key.hint}…  {key.scope:7}  {key.created_at:%Y-%m-%d}  {state:7}"
            typer.echo(f"{line}  {key.name or key.key_file or ''}".rstrip())


@keys_cli.command("revoke")
def revoke_key(
    key: Annotated[str, typer.Argument(help="An id from `keys list`, or the key itself.")],
    data_dir: DataDir = None,
) -> None:
    """Revoke a key. Running servers reject it within a second."""
    from app.auth import service
    from app.core.disk_reserve import release_disk_reserve

    database = _open_migrated_resources(data_dir=data_dir, must_exist=True).database
    with release_disk_reserve(database), database.begin_write() as session:
        key_id = service.revoke_key(session, key)
    _wait_for_key_refresh()
    typer.echo(f"Revoked {key_id}.")
