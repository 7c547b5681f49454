"""A one-line progress bar for terminals and notebooks."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Takes a description and the completed fraction, which is None if unknown.
ProgressCallback = Callable[[str, float | None], None]

_BAR_WIDTH = 20
_MIN_REDRAW_SECONDS = 0.1


def is_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook's output."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def show_progress(is_enabled: bool) -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on stderr if `is_enabled`. Erase the bar when the block exits."""
    start_time, next_draw_time, line_length = time.monotonic(), 0.0, 0

    def draw_bar(description: str, fraction: float | None) -> None:
        """Redraw the progress line on stderr with the completed `fraction`, elapsed time and `description`.

        Do nothing if the bar is disabled, or was drawn within the last `_MIN_REDRAW_SECONDS`.
        """
        nonlocal next_draw_time, line_length
        now = time.monotonic()
        if not is_enabled or now < next_draw_time:
            return
        bar = "#" * int(_BAR_WIDTH * (fraction or 0))
        # A file name or a candidate's label could contain terminal escape sequences.
        printable_description = "".join(filter(str.isprintable, description))
        line = f"[{bar:<{_BAR_WIDTH}}] {now - start_time:3.0f} s  {printable_description}"
        line = line[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line:<{line_length}}", end="", file=sys.stderr, flush=True)
        next_draw_time, line_length = now + _MIN_REDRAW_SECONDS, len(line)

    try:
        yield draw_bar
    finally:
        if line_length:
            print(f"\r{'':<{line_length}}\r", end="", file=sys.stderr, flush=True)
