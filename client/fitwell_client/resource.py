"""The base class of the objects that the client returns."""

import os
import tempfile
from pathlib import Path
from typing import Any

from fitwell_client.connection import Connection, Json, build_path


class Resource:
    """A snapshot of a server resource. Each key of its JSON `document` is also an attribute."""

    collection: str  # the first segment of its path
    id: str

    def __init__(self, connection: Connection, document: Json) -> None:
        self._connection, self.document = connection, document

    def __getattr__(self, name: str) -> Any:
        """Return the value of the key `name` in the JSON `document`, or raise `AttributeError`."""
        try:
            return vars(self)["document"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __dir__(self) -> list[str]:
        """Return the attribute names, including the keys of the JSON `document`."""
        return [*super().__dir__(), *self.document]

    def __repr__(self) -> str:
        """Return the class name and the identifying fields of `document`, such as `id` and `name`."""
        fields = (
            key for key in ("id", "name", "version", "kind", "status", "rows") if self.document.get(key)
        )
        return f"{type(self).__name__}({', '.join(f'{key}={self.document[key]!r}' for key in fields)})"

    def delete(self) -> None:
        """Delete this resource from the server."""
        self._connection.send_request("DELETE", self._build_path())

    def _build_path(self, *segments: str) -> str:
        """Return this resource's URL path, followed by `segments`."""
        return build_path(self.collection, self.id, *segments)

    def _fetch_document(self, segment: str, **query: Any) -> Json:
        """GET the JSON object at `segment` below this resource's path, with `query`."""
        return self._connection.send_request("GET", self._build_path(segment), query=query)

    def _download_file(self, segment: str, output: str | os.PathLike[str], **query: Any) -> Path:
        """GET `segment` below this resource's path with `query`, and return the path of the file `output`.

        `output` is replaced only once the download is complete.
        """
        output_path = Path(output)
        with tempfile.TemporaryDirectory(prefix=".fitwell-", dir=output_path.parent) as directory:
            with (partial_path := Path(directory, "download")).open("wb") as file:
                self._connection.send_request("GET", self._build_path(segment), query=query, output_file=file)
            return partial_path.replace(output_path)
