"""Reads and writes `local.key`, which stores the local key in the data directory."""

import tempfile
from pathlib import Path

from app.core.durability import sync_path

KEY_FILE_NAME = "local.key"


def read_key_file(data_dir: Path) -> str | None:
    """Return the API key in `data_dir/local.key`, or None if that file is missing or empty."""
    try:
        return (data_dir / KEY_FILE_NAME).read_text("ascii", errors="replace").strip() or None
    except FileNotFoundError:
        return None


def write_key_file(data_dir: Path, secret: str) -> None:
    """Write the API key `secret` to `data_dir/local.key` atomically, with mode 0600 from creation."""
    with tempfile.NamedTemporaryFile("w", dir=data_dir, prefix=KEY_FILE_NAME, delete_on_close=False) as file:
        file.write(f"{secret}\n")
        file.flush()
        sync_path(Path(file.name))
        Path(file.name).replace(data_dir / KEY_FILE_NAME)
