"""CLI configuration errors: each names the invalid setting, and none includes a password."""

import os
import sys

import pytest

from app.cli import commands


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Return a function that runs a command in this process and returns its exit code or message."""
    monkeypatch.chdir(tmp_path)
    # `configure_logging` would replace pytest's log handlers.
    monkeypatch.setattr("app.core.logging.configure_logging", lambda settings: None)
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # typer replaces it
    for name in [name for name in os.environ if name.startswith("FITWELL_")]:
        monkeypatch.delenv(name)

    def run_command(command, **settings):
        """Run `command` with `settings` as `FITWELL_` variables, and return its exit code or message."""
        monkeypatch.setattr("sys.argv", ["fitwell", *command.split()])
        for name, value in settings.items():
            monkeypatch.setenv(f"FITWELL_{name.upper()}", value)
        with pytest.raises(SystemExit) as exit_info:
            commands.main()
        return exit_info.value.code

    return run_command


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("database_url", "postgresql://me:secret/name"),
        ("database_url", "postgresql://me:a@secret/b@127.0.0.1:1/name?host=127.0.0.1&port=1"),
        ("public_url", "http://localhost:port/fitwell"),
        ("lease_seconds", "inf"),
    ],
)
def test_cli_with_invalid_setting_names_the_variable_and_omits_the_password(run_cli, name, value):
    message = run_cli("migrate", database_wait_seconds="0", **{name: value})
    assert message.startswith(f"fitwell: FITWELL_{name.upper()}: ")
    assert "secret" not in message


def test_migrate_with_invalid_database_or_store_path_reports_the_cause(run_cli, tmp_path):
    (tmp_path / "fitwell.db").write_text("Some other program's file. " * 10)
    assert "file is not a database" in run_cli("migrate --data-dir .")
    assert "fitwell.db/store: Not a directory" in run_cli("migrate", storage_url="fitwell.db/store")


@pytest.mark.parametrize("command", ["prune --older-than 1d", "keys list", "keys revoke any"])
def test_cli_with_empty_data_directory_fails_without_creating_files(run_cli, tmp_path, command):
    assert "There is no database" in run_cli(f"{command} --data-dir .")
    assert not list(tmp_path.iterdir())


def test_prune_with_age_before_unix_epoch_deletes_no_jobs(run_cli, capsys):
    assert (run_cli("migrate"), run_cli("prune --older-than 999999w")) == (0, 0)
    assert "Deleted 0 jobs" in capsys.readouterr().out
