"""The loop inside a worker: a task in; "received", "started" and a result out."""

import importlib

from shmoo.pool.channel import set_up_child
from shmoo.pool.failures import describe_exception


def serve() -> None:
    channel = set_up_child()
    for request in channel:
        channel.send("received")
        try:
            module, _, name = request["function"].partition(":")
            function = getattr(importlib.import_module(module), name)
            channel.send("started")
            channel.send({"status": "ok", "value": function(**request["arguments"])})
        except Exception as error:
            channel.send(describe_exception(error))
