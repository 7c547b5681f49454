"""Garbage collector control that speeds up imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector inside the block, then exclude all live objects from future scans.

    Use it for permanent objects such as modules. It saves about 20% of startup time, and 0.1 s per full
    collection.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
