"""Functions that the tests run in children. No torch here, so that they start fast."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


class OutOfMemoryError(RuntimeError):
    """Named like torch's."""


def identity():
    return {"pid": os.getpid(), "parent": os.getppid(), "nice": os.nice(0), "environment": dict(os.environ)}


def echo(value):
    return value


def unserializable():
    return object()


def fail(text, kind="RuntimeError"):
    raise {"RuntimeError": RuntimeError, "MemoryError": MemoryError, "torch": OutOfMemoryError}[kind](text)


def fail_in_cleanup(text):
    try:
        fail(text)
    finally:
        raise ValueError("cleanup failed")


def die(how):
    print("last words", file=sys.stderr)
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "abort":
        os.abort()
    elif how == "exit":
        sys.exit(3)
    elif how == "leave_fork" and os.fork() == 0:
        time.sleep(120)
    os.kill(os.getpid(), signal.SIGKILL)


def chatter():
    for _ in range(64):
        os.write(1, b"\xff" * 65536)
        print('{"status": "ok"}' * 4096, file=sys.stderr)
    return sys.stdin.read()


def sleep(seconds):
    time.sleep(seconds)
    return time.monotonic()


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.01)
    return os.getpid()


def hang(folder=None):
    """Start a grandchild, leave both pids in `folder`, then block in C with the GIL held."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    grandchild = subprocess.Popen(["sleep", "120"])
    for pid in (grandchild.pid, os.getpid()) if folder else ():
        Path(folder, str(pid)).touch()
    ctypes.PyDLL(None).sleep(120)


def scripted_handshake():
    """Leave a pid in $STARTS, then do what the file $BEHAVIOUR says."""
    starts = Path(os.environ["STARTS"])
    (starts / str(os.getpid())).touch()
    behaviour = Path(os.environ["BEHAVIOUR"]).read_text()
    if behaviour == "raise":
        fail("no such card")
    if behaviour == "die" or (behaviour == "die once" and len(os.listdir(starts)) == 1):
        die("abort")
    if behaviour == "hang":
        hang()
    while behaviour == "meet three" and len(os.listdir(starts)) < 3:
        time.sleep(0.01)
    return identity()
