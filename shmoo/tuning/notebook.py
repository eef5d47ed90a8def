"""A progress bar for Jupyter. It is plain HTML, so it needs no widgets."""

import sys
import threading
import time
from html import escape
from typing import Any

# Jupyter drops the output of a cell that sends too many messages.
UPDATE_SECONDS = 0.25


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar:
    """For any thread, once the cell's own has made the first update."""

    def __init__(self) -> None:
        self._lock, self._next = threading.Lock(), 0.0
        self._handle: Any = None

    def update(self, done: int, total: int, activity: str) -> None:
        with self._lock:
            if time.monotonic() >= self._next:
                self._next = time.monotonic() + UPDATE_SECONDS
                self._draw(done, total, activity)

    def close(self, done: int, total: int, outcome: str) -> None:
        with self._lock:
            self._next = float("inf")
            self._draw(done, total, outcome)

    def _draw(self, done: int, total: int, activity: str) -> None:
        text = f"{done}/{total} problems; {activity}" if total else activity
        bar = f'<progress value="{done}" max="{max(total, 1)}"></progress> {escape(text)}'
        content = {"text/plain": text, "text/html": bar}
        if self._handle is None:
            # IPython is no dependency: in a notebook it is already loaded.
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)
