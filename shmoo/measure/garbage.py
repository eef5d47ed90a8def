"""Keeps Python's garbage collector out of the capture of a CUDA graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A collection may destroy an old graph. CUDA forbids that during a capture, and fails the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
