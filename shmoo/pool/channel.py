"""The child's end of its channel to the parent: one JSON value a line."""

import faulthandler
import json
import os
import resource
import threading
from collections.abc import Iterator
from typing import Any


class Channel:
    def __init__(self) -> None:
        # It arrives as standard input. Move it out of the reach of tasks and their subprocesses.
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        self._sending = threading.Lock()

    def __iter__(self) -> Iterator[Any]:
        return map(json.loads, self._requests)

    def send(self, message: Any) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._sending:
            self._replies.write(line)
            self._replies.flush()


def set_up_child() -> Channel:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a night of crashes would fill the disk
    faulthandler.enable()
    return Channel()
