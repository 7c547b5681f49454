"""`fitwell store`: shows and transfers the ownership of stored files."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from app.core.resources import Resources

DataDir = Annotated[
    Path | None,
    typer.Option(help="The directory of the database and the files.", show_default="fitwell-data"),
]


def create_store_cli(open_resources: Callable[..., Resources]) -> typer.Typer:
    """Build the `store` command group.

    `open_resources` takes `data_dir` and `must_exist`, and returns migrated resources.
    """
    store_cli = typer.Typer(help="Show or transfer the ownership of stored files.", no_args_is_help=True)

    @store_cli.command("status")
    def show_status(data_dir: DataDir = None) -> None:
        """Count the stored files by owner. A database deletes only the files that it owns."""
        _print_store_status(open_resources(data_dir=data_dir, must_exist=True))

    @store_cli.command("claim")
    def claim_store(
        include_unknown: Annotated[
            bool,
            typer.Option(
                "--include-unknown",
                help="Also claim the unknown files, which the sweep then deletes. "
                "Only if no other database uses the store.",
            ),
        ] = False,
        data_dir: DataDir = None,
    ) -> None:
        """Make this database the owner of its files. Don't run it on a copy whose original is in use."""
        from app.core.file_ownership import claim_files

        resources = open_resources(data_dir=data_dir, must_exist=True)
        claim_files(resources, include_unknown)
        _print_store_status(resources)

    return store_cli


def _print_store_status(resources: Resources) -> None:
    """Print the store's URL, and its file counts by ownership status from `get_store_status`."""
    from app.core.file_ownership import get_store_status

    status = get_store_status(resources)
    typer.echo(f"Store: {resources.store.url}")
    typer.echo(f"Owned: {status.owned_count} (deleted when this database no longer references them)")
    typer.echo(f"Claimable: {status.claimable_count} (recorded here, but kept until `fitwell store claim`)")
    typer.echo(f"Unknown: {status.unknown_count} (not recorded here; another database may use them)")
