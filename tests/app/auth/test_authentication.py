"""Authentication and key scopes, on a real server."""

import time
from contextlib import closing

import pytest

from app.auth.service import create_key, revoke_key
from app.core.database import Database
from tests.support.api import assert_problem
from tests.support.programs import wait_until
from tests.support.server import Server

SCOPES = ["predict", "read", "write"]
PUBLIC_PATHS = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
# Declared independently of the source, so that a new route with a weaker scope fails a test.
PREDICT_SCOPE_PATHS = ("/v2", "/api/v1/session", "/api/v1/models/{ref}/predict")
READ_SCOPE_PATHS = ("/api/v1/models/{ref}/evaluate",)


def build_auth_headers(key):
    """Return the `Authorization` header for `key`."""
    return {"Authorization": f"Bearer {key}"}


def run_key_operation(server, operation, argument):
    """Call `operation(session, argument)` on the server's database, as a `keys` command would."""
    url = server.settings["database_url"] or f"sqlite:///{server.data_dir / 'fitwell.db'}"
    with closing(Database(url)) as database, database.begin_write() as session:
        return operation(session, argument)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def server_with_keys(request, tmp_path_factory):
    """Yield a server started with `--no-auth`, and a key of each scope created afterwards."""
    url = request.getfixturevalue("_postgres").create_database() if request.param == "postgres" else None
    server = Server(tmp_path_factory.mktemp("with_keys"), workers=0, database_url=url, no_auth=True)
    try:
        server.start()
        keys = {scope: run_key_operation(server, create_key, scope) for scope in SCOPES}
        wait_until(lambda: server.client.get("/datasets").status_code == 401)
        yield server, keys
    finally:
        server.close()


@pytest.fixture(scope="module")
def no_auth_server(tmp_path_factory):
    """Yield a server started with `--no-auth` that has no keys."""
    with closing(Server(tmp_path_factory.mktemp("no_auth"), workers=0, no_auth=True)) as server:
        yield server.start()


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "example.com"}, "foreign_host"),
        ({"Host": "localhost.example.com"}, "foreign_host"),
        ({"Origin": "https://example.com"}, "cross_site_request"),
        ({"Origin": "http://127.0.0.1:1"}, "cross_site_request"),
        ({"Origin": "null"}, "cross_site_request"),
        ({"X-Forwarded-For": "127.0.0.1"}, "forwarded_request"),
        ({"Forwarded": "for=127.0.0.1"}, "forwarded_request"),
    ],
)
def test_no_auth_server_with_non_local_headers_returns_403(no_auth_server, headers, code):
    server = no_auth_server
    assert server.client.get("/datasets", headers={"Origin": server.url}).status_code == 200
    assert_problem(server.client.get("/datasets", headers=headers), 403, code, "key")


def test_server_with_public_url_and_no_keys_returns_401(start_server):
    server = start_server(workers=0, public_url="https://example.com")
    assert_problem(server.client.get("/datasets"), 401, "key_required", "fitwell keys create")
    assert server.root.get("/healthz").status_code == 200
    assert not (server.data_dir / "local.key").exists()


def test_routes_with_missing_invalid_or_insufficient_key_are_rejected(server_with_keys):
    server, keys = server_with_keys
    checked_count = 0
    for template, operations in server.root.get("/openapi.json").json()["paths"].items():
        path = template.replace("{", "").replace("}", "")
        for method in operations:
            if template in PUBLIC_PATHS:
                assert server.root.request(method, path).status_code == 200
                continue
            is_read = method == "get" or template in READ_SCOPE_PATHS
            required_scope = (
                "predict" if template.startswith(PREDICT_SCOPE_PATHS) else "read" if is_read else "write"
            )
            assert_problem(server.root.request(method, path), 401, "key_required")
            assert_problem(
                server.root.request(method, path, headers=build_auth_headers("wrong")), 401, "invalid_key"
            )
            for scope, key in keys.items():
                status_code = server.root.request(method, path, headers=build_auth_headers(key)).status_code
                server.root.cookies.clear()
                assert (status_code == 403) == (SCOPES.index(scope) < SCOPES.index(required_scope)), (
                    method,
                    path,
                    scope,
                )
                assert status_code != 401
            checked_count += 1
    assert checked_count > 35


def test_pages_without_key_return_401_or_redirect_to_sign_in_unless_public(server_with_keys):
    root_client = server_with_keys[0].root
    for path in ("/docs", "/sign-in", "/static/fitwell.css"):
        assert root_client.get(path).status_code == 200
    for path in ("/", "/datasets", "/jobs", "/models", "/datasets/a", "/jobs/a", "/models/a"):
        assert root_client.get(path).status_code == 401
        assert (
            root_client.get(path, headers={"Accept": "text/html"}).headers["location"].startswith("/sign-in?")
        )


def test_request_one_second_after_key_revocation_returns_401(server_with_keys):
    server, _ = server_with_keys
    key = run_key_operation(server, create_key, "read")
    assert server.client.get("/datasets", headers=build_auth_headers(key)).status_code == 200
    run_key_operation(server, revoke_key, key)
    time.sleep(1)
    assert_problem(server.client.get("/datasets", headers=build_auth_headers(key)), 401, "invalid_key")


def test_server_after_last_key_is_revoked_returns_401(start_server):
    """Revoking the only key doesn't disable authentication, and a restart with `--no-auth` exits with 1."""
    server = start_server(workers=0, no_auth=True)
    (key,) = server.run_cli("keys", "create", "--scope", "write").stdout.splitlines()
    server.run_cli("keys", "revoke", key)
    assert "revoked" in server.run_cli("keys", "list").stdout
    assert_problem(server.client.get("/datasets", headers=build_auth_headers(key)), 401, "invalid_key")
    server.stop()
    result = server.run_cli("serve", check=False)
    assert result.returncode == 1 and "has a key from `keys create`" in result.stderr
    server.settings["no_auth"] = False
    assert_problem(server.start().client.get("/datasets"), 401, "key_required")


def test_key_secrets_after_use_are_absent_from_database_and_log(server_with_keys):
    server, keys = server_with_keys
    server.client.get("/datasets", headers=build_auth_headers(keys["predict"]))
    persisted_bytes = server.read_log().encode() + b"".join(
        path.read_bytes() for path in server.data_dir.glob("fitwell.db*")
    )
    assert b"insufficient_scope" in persisted_bytes
    assert not any(key.encode() in persisted_bytes for key in keys.values())


def test_session_cookie_authorizes_writes_only_from_same_origin(server_with_keys):
    server, keys = server_with_keys
    response = server.client.post("/session", headers=build_auth_headers(keys["write"]))
    try:
        assert "httponly" in response.headers["set-cookie"].lower()
        assert server.client.get("/datasets").status_code == 200
        assert server.client.delete("/datasets/none", headers={"Origin": server.url}).status_code == 404
        for headers in ({}, {"Origin": "http://127.0.0.1:1"}):
            assert_problem(server.client.delete("/datasets/none", headers=headers), 403, "cross_site_request")
    finally:
        server.client.cookies.clear()
