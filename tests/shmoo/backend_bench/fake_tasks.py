"""Tasks that end as their name says."""

import os
import time


def act(name):
    if name == "abort":
        os.abort()
    if name == "hang":
        time.sleep(600)
    if name == "raise":
        raise RuntimeError("planted")
    if name == "large":
        raise MemoryError
    return os.getpid()
