"""The engine's exception types."""


class _CodedError(Exception):
    """An error with a machine-readable `code` and a human-readable `detail`."""

    def __init__(self, code: str, detail: str) -> None:
        """Store `code` and `detail`, also in `args` so that the error can be unpickled."""
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        """Return `detail`, without the code."""
        return self.detail


class EngineError(_CodedError):
    """The spec or the data is invalid. `detail` names the cause and how to fix it."""


class DataUnavailableError(_CodedError):
    """The data source is temporarily unreachable. The spec is not the cause, so the engine propagates it."""
