"""The `fitwell serve` process: the HTTP server and its workers."""

import gc
import logging
import shlex
import signal
import socket
import sys
from typing import override

import uvicorn

from app.auth.key_file import KEY_FILE_NAME
from app.auth.local_key import synchronize_local_key
from app.auth.service import has_created_keys
from app.core.errors import ServiceError
from app.core.resources import Resources
from app.core.settings import Settings
from app.server.application import create_app
from app.server.http_protocol import HttpConnection
from app.server.middleware.request import RequestMiddleware
from app.worker.supervisor import start_workers

log = logging.getLogger(__name__)

# For in-flight requests at shutdown. Jobs are released after this, and Docker sends SIGKILL after 10 s.
_SHUTDOWN_TIMEOUT_SECONDS = 5
# The kernel would otherwise queue megabytes, and a client that reads them slowly would appear stalled.
_MAX_KERNEL_UNSENT_BYTES = 1 << 18
_TCP_NOTSENT_LOWAT = 0x201 if sys.platform == "darwin" else 25  # uv's Python builds omit the constant


def run_server(resources: Resources) -> None:
    """Run the HTTP server and `settings.workers` workers until SIGTERM or SIGINT."""
    settings = resources.settings
    if settings.no_auth:
        _check_no_auth_option(resources)
    with _bind_socket(settings) as listener:
        server = _Server(create_app(resources), settings, _load_local_key(resources))
        # uvicorn re-raises the signal after it stops, which must not interrupt the workers' shutdown.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, server.handle_exit)
        with start_workers(resources, settings.workers):
            server.run([listener])
    resources.database.close()


def _check_no_auth_option(resources: Resources) -> None:
    """Raise `ServiceError` if `--no-auth` is disallowed: the host isn't loopback, or a key was created."""
    hint = "Start without --no-auth and FITWELL_NO_AUTH."
    if not resources.settings.is_local:
        detail = f"--no-auth requires a loopback address in --host and FITWELL_PUBLIC_URL. {hint}"
        raise ServiceError(422, "invalid_setting", detail)
    with resources.database.begin_read() as session:
        if has_created_keys(session):
            detail = f"--no-auth is disabled, because this database has a key from `keys create`. {hint}"
            raise ServiceError(422, "invalid_setting", detail)


def _load_local_key(resources: Resources) -> str | None:
    """Return the API key in the data directory's `local.key`, creating it on a loopback server.

    Return None if `no_auth` is set, or if there is no such key and none may be created.
    """
    settings = resources.settings
    if settings.no_auth:
        return None
    try:
        return synchronize_local_key(resources.database, settings.data_dir, may_create=settings.is_local)
    except OSError as error:
        detail = f"Can't use {settings.data_dir / KEY_FILE_NAME}: {error.strerror}. Check --data-dir."
        raise ServiceError(503, "storage_unavailable", detail) from None


def _bind_socket(settings: Settings) -> socket.socket:
    """Return a TCP socket bound to the configured host and port, or raise `ServiceError`."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_KERNEL_UNSENT_BYTES)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        detail = (
            f"Can't listen on {settings.host}:{settings.port}: {error.strerror}. Change --host or --port."
        )
        raise ServiceError(503, "address_unavailable", detail) from None
    return listener


class _Server(uvicorn.Server):
    """A uvicorn server that prints sign-in instructions and closes stalled connections."""

    def __init__(self, app: RequestMiddleware, settings: Settings, local_key: str | None) -> None:
        """Configure uvicorn to serve `app`. `local_key` is the API key in `local.key`, or None."""
        config = uvicorn.Config(
            app,
            http=HttpConnection,
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,  # clients can forge them; FITWELL_PUBLIC_URL sets the external URL
            server_header=False,
            timeout_keep_alive=75,  # longer than a proxy's or a client's, so that the peer closes first
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
            callback_notify=self._close_stalled_connections,
            timeout_notify=0,  # uvicorn then calls it once per second
        )
        super().__init__(config)
        self._state = app.api.state
        self._settings = settings
        self._local_key = local_key

    @override
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start listening, tune the interpreter for latency, and log the URL and how to authenticate."""
        await super().startup(sockets)
        # Both reduce prediction latency: full collections skip imported objects, and a CPU-bound thread
        # yields the GIL to the event loop after 0.5 ms instead of 5 ms.
        gc.freeze()
        sys.setswitchinterval(0.0005)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        # A cookie belongs to one host name, so the sign-in link must use the same one as the manual.
        host = "localhost" if host == "127.0.0.1" else f"[{host}]" if ":" in host else host
        url = self._settings.public_url or f"http://{host}:{port}"
        log.info("Fitwell is serving. Try it at %s/docs", url, extra={"workers": self._settings.workers})
        if self._local_key is not None:
            self._print_sign_in_instructions(url, self._local_key)
        elif self._settings.no_auth:
            log.warning("Authentication is off: every user of this machine, and any proxy on it, has access")
        elif not self._state.key_cache.has_created_keys:
            log.warning("A non-loopback address requires a key: run `fitwell keys create --scope write`")

    def _print_sign_in_instructions(self, url: str, secret: str) -> None:
        """Print the key file's path and, only on a terminal, a single-use sign-in link.

        The link is to the server at `url`, and bypasses logging. The API key `secret` is never printed.
        """
        path = self._settings.data_dir.resolve() / KEY_FILE_NAME
        if not sys.stderr.isatty():
            log.info("The local key is in %s", path)
            return
        token = self._state.sign_in_tokens.issue_token(secret)
        sys.stderr.write(
            "\nRequests need a key. For curl, paste this line into a shell:\n\n"
            f"    export FITWELL_KEY=$(cat {shlex.quote(str(path))})\n\n"
            "For the web pages and /docs, open this single-use link:\n\n"
            f"    {url}/sign-in?token={token}\n\n"
        )

    async def _close_stalled_connections(self) -> None:
        """Close each connection whose client has neither sent nor read expected data for `stall_seconds`."""
        for connection in list(self.server_state.connections):
            if isinstance(connection, HttpConnection):
                connection.close_if_stalled(self._settings.stall_seconds)

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close job subscriptions, then shut down gracefully."""
        log.info("Stopping")
        self._state.job_watcher.close()  # ends long polls and event streams immediately
        await super().shutdown(sockets)
