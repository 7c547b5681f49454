"""The key scope required for each path. The default is `read` for safe methods, and otherwise `write`."""

import re
from enum import StrEnum


class KeyScope(StrEnum):
    """An API key's access level. Each scope includes the preceding ones."""

    PREDICT = "predict"
    READ = "read"
    WRITE = "write"


SCOPE_RANKS = {scope: rank for rank, scope in enumerate(KeyScope)}

SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})

# These paths need no key.
PUBLIC_PATHS = frozenset(
    {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/docs", "/openapi.json", "/sign-in"}
)
PUBLIC_PREFIXES = ("/docs/static/", "/static/")

_PREDICT_GET_PATHS = re.compile(r"/v2(/.*)?")
_PREDICT_POST_PATHS = re.compile(r"/api/v1/models/[^/]+/predict|/v2/models/[^/]+(/versions/[^/]+)?/infer")
_READ_POST_PATHS = re.compile(r"/api/v1/models/[^/]+/evaluate")


def get_required_scope(method: str, path: str) -> KeyScope | None:
    """Return the minimum scope for a request, or None if it is public. `path` excludes any proxy prefix."""
    if path in PUBLIC_PATHS or path.startswith(PUBLIC_PREFIXES):
        return None
    if path == "/api/v1/session":
        return KeyScope.PREDICT
    if method in SAFE_METHODS:
        return KeyScope.PREDICT if _PREDICT_GET_PATHS.fullmatch(path) else KeyScope.READ
    if method == "POST" and _PREDICT_POST_PATHS.fullmatch(path):
        return KeyScope.PREDICT
    if method == "POST" and _READ_POST_PATHS.fullmatch(path):
        return KeyScope.READ
    return KeyScope.WRITE
