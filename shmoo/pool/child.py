"""The loop inside a child: one JSON line in; "received", "started" and a result out."""

import faulthandler
import importlib
import json
import os
import resource
from typing import Any, BinaryIO

from shmoo.pool.failures import describe_exception


def serve() -> None:
    # The channel arrives as standard input. Move it out of the reach of tasks and their subprocesses.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a night of crashes would fill the disk
    faulthandler.enable()
    for line in requests:
        _send(replies, "received")
        try:
            request = json.loads(line)
            module, _, name = request["function"].partition(":")
            function = getattr(importlib.import_module(module), name)
            _send(replies, "started")
            _send(replies, {"status": "ok", "value": function(**request["arguments"])})
        except Exception as error:
            _send(replies, describe_exception(error))


def _send(replies: BinaryIO, message: Any) -> None:
    replies.write(json.dumps(message).encode() + b"\n")
    replies.flush()
