"""Selection of the API key."""

import os
import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from fitwell_client.errors import FitwellError


def is_local_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def resolve_api_key(key: str | None, host: str, data_dir: str | os.PathLike[str] | None) -> str | None:
    """Return the API key: `key`, else FITWELL_KEY, else the file `local.key` in `data_dir`.

    The file is read only for a loopback `host`. Return None if there is no key, and raise `FitwellError` if
    it is not printable ASCII.
    """
    key = key or os.environ.get("FITWELL_KEY")
    if not key and is_local_host(host):
        key_path = Path(data_dir or os.environ.get("FITWELL_DATA_DIR") or "fitwell-data", "local.key")
        # The file may be absent, or another user's. If a key is required, the 401 response reports it.
        with suppress(OSError):
            key = key_path.read_text("ascii", errors="replace")
    key = (key or "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise FitwellError(400, "invalid_key", "The key must be printable ASCII without spaces.")
    return key or None
