"""Helpers for tests that watch real processes."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from shmoo.pool import Task

ROOT = Path(__file__).parents[3]
TASKS = "tests.shmoo.pool.tasks"
IDENTITY = f"{TASKS}:identity"
SCRIPTED = f"{TASKS}:scripted_handshake"
PATIENCE = 60  # seconds; reached only when a test fails


def task(name, timeout=PATIENCE, **arguments):
    return Task(f"{TASKS}:{name}", arguments, timeout)


def worker_pid(station):
    return station.run(task("identity")).value["pid"]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def pids_in(folder, count=0):
    assert eventually(lambda: len(os.listdir(folder)) >= count)
    return [int(name) for name in os.listdir(folder)]


def all_gone(pids, seconds=5):
    return eventually(lambda: not any(map(running, pids)), seconds)


@contextmanager
def python(*arguments, **options):
    """A Python process in a session of its own, as a shell's job is."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
