"""The key that a default server creates for the local user."""

import os
import pty
import re
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from app.auth.local_key import synchronize_local_key
from app.auth.service import create_key, hash_secret, list_keys, revoke_key
from app.auth.sign_in_tokens import SignInTokens
from app.core.database import Database
from app.core.settings import Settings
from tests.support.api import assert_problem
from tests.support.programs import wait_until
from tests.support.server import FITWELL, ROOT, Server, build_environment


def synchronize_key(resources, data_dir=None, may_create=True):
    """Reconcile `local.key` in `data_dir` with the database, and return its secret, or None if there is none.

    `data_dir` defaults to that of `resources`, and is created if necessary. `may_create` permits a new key.
    """
    data_dir = data_dir or resources.settings.data_dir
    data_dir.mkdir(exist_ok=True)
    return synchronize_local_key(resources.database, data_dir, may_create=may_create)


def assert_active_keys(database, *expected_secrets):
    """Assert that the unrevoked keys in `database` are exactly `expected_secrets`."""
    with database.begin_read() as session:
        active_digests = {key.digest for key in list_keys(session) if key.revoked_at is None}
    assert active_digests == {hash_secret(secret.encode()) for secret in expected_secrets}


def test_local_key_with_concurrent_starts_is_created_once_with_mode_0600(resources):
    with ThreadPoolExecutor(8) as pool:
        (secret,) = set(pool.map(synchronize_key, [resources] * 8))
    (path,) = resources.settings.data_dir.glob("local.key*")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (f"{secret}\n", 0o600)
    assert_active_keys(resources.database, secret)


@pytest.mark.parametrize("content", [None, b"", b"fw_unknown\n", b"\xff\0"])
def test_local_key_with_missing_or_unknown_file_is_replaced_and_revoked(resources, content):
    old_secret, path = synchronize_key(resources), resources.settings.data_dir / "local.key"
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    new_secret = synchronize_key(resources)
    assert path.read_text().strip() == new_secret != old_secret
    assert_active_keys(resources.database, new_secret)


def test_local_key_when_another_key_exists_is_retained_but_not_recreated_once_deleted(resources):
    local_secret, path = synchronize_key(resources), resources.settings.data_dir / "local.key"
    with resources.database.begin_write() as session:
        created_secret = create_key(session, "read")
    assert synchronize_key(resources) == local_secret
    path.unlink()
    assert synchronize_key(resources) is None and not path.exists()
    assert_active_keys(resources.database, created_secret)


def test_local_keys_of_servers_sharing_a_database_are_not_revoked(resources, tmp_path):
    first_directory, second_directory = tmp_path / "first", tmp_path / "second"
    secrets = [synchronize_key(resources, data_dir) for data_dir in (first_directory, second_directory)]
    assert [
        synchronize_key(resources, data_dir) for data_dir in (first_directory, second_directory)
    ] == secrets
    (second_directory / "local.key").unlink()
    secrets[1] = synchronize_key(resources, second_directory)
    assert_active_keys(resources.database, *secrets)


def test_local_key_at_same_path_on_another_host_is_revoked_only_with_sqlite(resources, monkeypatch):
    old_secret = synchronize_key(resources)
    (resources.settings.data_dir / "local.key").unlink()
    monkeypatch.setattr("socket.gethostname", lambda: "other-host")
    # Hosts can share Postgres. An SQLite file was restored there, or its host or container was renamed.
    shared_secrets = [old_secret] if resources.database.is_postgres else []
    assert_active_keys(resources.database, *shared_secrets, synchronize_key(resources))


def test_local_key_in_moved_directory_is_retained_and_revoked_when_deleted(resources, tmp_path):
    secret = synchronize_key(resources, tmp_path / "before")
    data_dir = (tmp_path / "before").rename(tmp_path / "after")
    (data_dir / "local.key").chmod(0o644)
    assert synchronize_key(resources, data_dir) == secret
    assert stat.S_IMODE((data_dir / "local.key").stat().st_mode) == 0o600
    (data_dir / "local.key").unlink()
    assert synchronize_key(resources, data_dir, may_create=False) is None
    assert_active_keys(resources.database)


def test_local_key_after_restore_is_revoked_in_restored_database_only(resources, request, tmp_path):
    original_secret, original_database = synchronize_key(resources), resources.database
    original_database.close()
    (data_dir := tmp_path / "restored").mkdir()
    if original_database.is_postgres:
        postgres = request.getfixturevalue("postgres")
        url = postgres.create_database()
        dump = subprocess.check_output([postgres.binaries / "pg_dump", "-Fc", str(original_database.url)])
        subprocess.run([postgres.binaries / "pg_restore", "--dbname", url], input=dump, check=True)
    else:
        url = f"sqlite:///{shutil.copy(original_database.url.database, data_dir)}"
    with closing(Database(url)) as restored_database:
        assert_active_keys(restored_database, original_secret)
        assert_active_keys(
            restored_database, synchronize_local_key(restored_database, data_dir, may_create=True)
        )
    assert_active_keys(original_database, original_secret)


def test_local_key_after_revocation_is_replaced(resources):
    old_secret = synchronize_key(resources)
    with resources.database.begin_write() as session:
        revoke_key(session, old_secret)
    assert_active_keys(resources.database, synchronize_key(resources))


def test_serve_without_terminal_logs_key_path_but_not_secret_and_can_restart_with_no_auth(start_server):
    server = start_server(workers=0, log_level="debug")
    assert_problem(server.anonymous.get("/api/v1/datasets"), 401, "key_required", "local.key")
    assert server.client.get("/datasets").status_code == 200
    assert str(server.data_dir / "local.key") in server.run_cli("keys", "list").stdout
    server.stop()
    assert str(server.data_dir / "local.key") in server.read_log()
    assert server.key not in server.read_log() and "token=" not in server.read_log()

    server.settings["no_auth"] = True
    assert server.start().anonymous.get("/api/v1/datasets").status_code == 200
    assert (server.data_dir / "local.key").read_text().strip() == server.key


def test_serve_on_terminal_prints_key_export_command_and_single_use_sign_in_url(tmp_path):
    server = Server(tmp_path / "it's a $directory", workers=0, log_level="debug")
    master_fd, slave_fd = pty.openpty()
    process = subprocess.Popen(
        [*FITWELL, "serve"], env=build_environment(**server.settings), cwd=ROOT, stderr=slave_fd
    )
    os.close(slave_fd)
    output = bytearray()

    def read_terminal_until(pattern):
        """Read terminal output until it matches `pattern`, and return the match."""
        return wait_until(
            lambda: output.extend(os.read(master_fd, 1 << 16)) or re.search(pattern, output.decode())
        )

    try:
        sign_in_url, token = read_terminal_until(r"(http://\S+token=(\w+))\s").groups()
        export_line = re.search(r"export [^\r]+", output.decode())[0]
        key = subprocess.check_output(["sh", "-c", f"{export_line}; printenv FITWELL_KEY"], text=True).strip()
        assert server.client.get("/datasets", headers={"Authorization": f"Bearer {key}"}).status_code == 200

        assert "set-cookie" not in server.root.get(f"{sign_in_url}0").headers
        assert "Sign out" in server.root.get(sign_in_url, follow_redirects=True).text
        reuse_response = server.anonymous.get(sign_in_url, headers={"X-Request-Id": "last-request"})
        assert "already used" in reuse_response.text and "set-cookie" not in reuse_response.headers
        read_terminal_until("last-request.*\n")
        assert output.decode().count(token) == 1 and key not in output.decode()
    finally:
        process.terminate()
        process.wait(60)
        os.close(master_fd)
        server.close()


def test_sign_in_token_after_expiry_is_rejected():
    tokens = SignInTokens()
    assert tokens.redeem_token(tokens.issue_token("fw_key")) == "fw_key"
    assert tokens.redeem_token(tokens.issue_token("fw_key", lifetime_seconds=-1)) is None


@pytest.mark.parametrize(("host", "expected"), [("0.0.0.0", False), ("::", False), ("::1", True)])
def test_settings_is_local_is_true_only_for_loopback_host(host, expected):
    assert Settings(host=host).is_local is expected


def test_serve_with_no_auth_and_public_url_exits_with_error(tmp_path):
    with closing(Server(tmp_path, workers=0, public_url="https://example.com")) as server:
        result = server.run_cli("serve", "--no-auth", check=False)
    assert result.returncode == 1 and "requires a loopback address" in result.stderr
