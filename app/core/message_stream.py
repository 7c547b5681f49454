"""Transfer of pickled messages without the two copies of large `bytes` values that a `Connection` makes.

A receiver buffers its reads, so the two ends must alternate: one request, then one response.
"""

import pickle
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any


def send_message(connection: Connection, message: object) -> None:
    """Write `message` to `connection`. If it can't be pickled, raise before writing anything."""
    chunks: list[bytes] = []
    pickle.dump(message, SimpleNamespace(write=chunks.append))
    with open(connection.fileno(), "wb", closefd=False) as stream:
        stream.writelines(chunks)


def receive_message(connection: Connection) -> Any:
    """Wait for the next message on `connection` and return it. Raise `EOFError` if the sender has exited."""
    with open(connection.fileno(), "rb", closefd=False) as stream:
        try:
            return pickle.load(stream)
        except pickle.UnpicklingError as error:
            raise EOFError("the message is truncated") from error
