"""Request authentication: by API key or, with `--no-auth`, by a check that the client is local."""

import re
from urllib.parse import urlsplit

from starlette.requests import cookie_parser
from starlette.types import Scope

from app.auth.key_cache import KeyCache
from app.auth.scopes import SAFE_METHODS, SCOPE_RANKS, KeyScope
from app.core.errors import ServiceError
from app.core.loopback import is_loopback
from app.core.settings import Settings

Headers = dict[bytes, bytes]

COOKIE_NAME = "fitwell_key"

_LOOPBACK_HOST = re.compile(rb"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_PROXY_HEADERS = frozenset(
    b"forwarded via x-forwarded-for x-forwarded-host x-forwarded-port x-forwarded-prefix x-forwarded-proto "
    b"x-forwarded-server x-real-ip x-client-ip cf-connecting-ip true-client-ip".split()
)
_CREATE_KEY_HINT = (
    "Create one with `fitwell keys create --scope write`, and send it as `Authorization: Bearer KEY`."
)
_SEND_KEY_HINT = (
    "Send `Authorization: Bearer KEY`, with the key in `local.key` in the server's data directory, "
    "or one from `fitwell keys create --scope write`."
)


def parse_bearer_token(authorization: bytes) -> bytes | None:
    """Return the token of an `Authorization` header value, or None if its scheme isn't Bearer."""
    return authorization[7:].strip() if authorization[:7].lower() == b"bearer " else None


class Authenticator:
    """Authenticate requests and enforce key scopes."""

    def __init__(self, settings: Settings, key_cache: KeyCache) -> None:
        """Read the authentication mode and the public origin from `settings`. `key_cache` validates keys."""
        self._key_cache = key_cache
        self._is_auth_disabled = settings.no_auth and settings.is_local
        self._public_origin = None
        if settings.public_url:
            public_url = urlsplit(settings.public_url)
            # Normalize as in an `Origin` header: lower case, without the scheme's default port.
            host = public_url.netloc.removesuffix(":443" if public_url.scheme == "https" else ":80")
            self._public_origin = f"{public_url.scheme}://{host}".lower().encode()

    @property
    def is_key_required(self) -> bool:
        """Whether requests need an API key.

        It is false only with `--no-auth` on a loopback address, if `fitwell keys create` has never been run.
        """
        return self._key_cache.has_created_keys or not self._is_auth_disabled

    async def authorize_request(self, scope: Scope, headers: Headers, required_scope: KeyScope) -> None:
        """Raise 401 or 403 unless the request has access at `required_scope`.

        If a key is required, store its `key_id` and `key_scope` in the ASGI `scope`.
        """
        if not self.is_key_required:
            self._check_local_request(scope, headers)
            return
        secret = parse_bearer_token(headers.get(b"authorization", b"")) or self._read_cookie_key(
            scope, headers
        )
        if not secret:
            raise _create_unauthorized_error("key_required", f"This request needs a key. {_SEND_KEY_HINT}")
        key = self._key_cache.find_key(secret) or await self._key_cache.find_key_after_refresh(secret)
        if key is None or key.is_revoked:
            raise _create_unauthorized_error(
                "invalid_key", f"This key is unknown or revoked. {_SEND_KEY_HINT}"
            )
        scope["key_id"], scope["key_scope"] = key.id, key.scope
        if key.rank < SCOPE_RANKS[required_scope]:
            detail = (
                f"This request needs a key with the scope `{required_scope}`, but its key has `{key.scope}`."
            )
            raise ServiceError(403, "insufficient_scope", detail)

    def _check_local_request(self, scope: Scope, headers: Headers) -> None:
        """Raise 401 or 403 unless the request is from a loopback address, unproxied and same-origin.

        `scope` is the request's ASGI scope, and `headers` maps its lower-case header names to values.
        """
        client = scope.get("client")
        if not client or not (client[0] == "127.0.0.1" or is_loopback(client[0])):
            raise _create_unauthorized_error(
                "key_required", f"A request from another machine needs a key. {_CREATE_KEY_HINT}"
            )
        # Before 1.29.7, a bare `proxy_pass` in nginx uses HTTP/1.0. With HTTP/1.1 it is undetectable.
        is_default_nginx_proxy = scope["http_version"] == "1.0" and headers.get(b"connection") == b"close"
        if is_default_nginx_proxy or not _PROXY_HEADERS.isdisjoint(headers):
            detail = f"A request through a proxy needs a key. {_CREATE_KEY_HINT}"
            raise ServiceError(403, "forwarded_request", detail)
        # Guards against DNS rebinding: any site can resolve its own host name to 127.0.0.1.
        if not _LOOPBACK_HOST.fullmatch(headers.get(b"host", b"localhost")):
            detail = f"A request whose Host header is not localhost needs a key. {_CREATE_KEY_HINT}"
            raise ServiceError(403, "foreign_host", detail)
        if b"origin" in headers and not self._is_same_origin(headers):
            raise _create_cross_site_error()

    def _read_cookie_key(self, scope: Scope, headers: Headers) -> bytes | None:
        """Return the key in the session cookie, or None if there is no cookie.

        Browsers attach the cookie automatically, even for a page on another port. So raise 403 unless the
        request is same-origin, or has a safe method and no `Origin` header.
        """
        secret = cookie_parser(headers.get(b"cookie", b"").decode("latin-1")).get(COOKIE_NAME)
        if not secret:
            return None
        is_safe_request = scope["method"] in SAFE_METHODS and b"origin" not in headers
        if not is_safe_request and not self._is_same_origin(headers):
            raise _create_cross_site_error()
        return secret.encode()

    def _is_same_origin(self, headers: Headers) -> bool:
        """Return whether `Sec-Fetch-Site`, or else `Origin`, identifies this server's origin."""
        # Browsers send Sec-Fetch-Site over HTTPS and to localhost, and scripts can't set it.
        if (fetch_site := headers.get(b"sec-fetch-site")) is not None:
            return fetch_site == b"same-origin"
        origin = headers.get(b"origin", b"").lower()
        return origin in (self._public_origin, b"http://" + headers.get(b"host", b"").lower())


def _create_unauthorized_error(code: str, detail: str) -> ServiceError:
    """Return a 401 error with `code`, `detail` and the header `WWW-Authenticate: Bearer`."""
    return ServiceError(401, code, detail, {"WWW-Authenticate": "Bearer"})


def _create_cross_site_error() -> ServiceError:
    """Return the 403 error for a cross-origin browser request."""
    detail = "Cross-origin requests must send a key as `Authorization: Bearer KEY`."
    return ServiceError(403, "cross_site_request", detail)
