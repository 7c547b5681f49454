"""Cancellation of a request's long computations after its client has disconnected."""

import threading
from contextvars import ContextVar

# Set by the request middleware, and inherited by the request's threads. None outside a request.
disconnect_event: ContextVar[threading.Event | None] = ContextVar("disconnect_event", default=None)


class ClientDisconnectedError(Exception):
    """The client of the current request has closed its connection."""


def check_client_connected() -> None:
    """Raise `ClientDisconnectedError` if the current request's client has disconnected."""
    event = disconnect_event.get()
    if event is not None and event.is_set():
        raise ClientDisconnectedError
