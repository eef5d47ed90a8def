"""Start a pool's processes and keep track of them, so that closing misses none."""

import os
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from shmoo.pool.interface import PoolClosed, WorkerStartError
from shmoo.pool.process import Process

# A killed process holds its GPU memory until the driver has torn its context down, which takes seconds
# for a full card. Its replacement waits for that, but not for a process stuck in the driver.
EXIT_SECONDS = 30.0
# How long to wait for killed processes to be reaped. It keeps Ctrl-C prompt; they die regardless.
RELEASE_SECONDS = 0.4


class Launcher:
    """Children get the environment and the import path that this process had when the pool opened."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        # The package's own root comes last, for a notebook that changed directory after importing it.
        entries = [*sys.path, str(Path(__file__).parents[2])]
        self._path = list(dict.fromkeys(map(os.path.abspath, entries)))
        self._processes: set[Process] = set()
        self._lock = threading.RLock()  # re-entrant, since a signal handler may call close()
        self._closed = False

    def start(self, variables: Mapping[str, str | None], server: str, niceness: int = 0) -> Process:
        """Run the module `server`'s `serve()`, with these variables set, or removed where None."""
        merged = {**self._environment, **variables}
        environment = {name: value for name, value in merged.items() if value is not None}
        with self._lock:
            self.check_open()
            try:
                process = Process(environment, self._path, niceness, server)
            except OSError as error:
                raise WorkerStartError(f"cannot start a process: {error}") from error
            self._processes.add(process)
        if self._closed:  # by a signal handler, or while starting was slow
            self.stop(process)
            self.check_open()
        return process

    def stop(self, process: Process) -> None:
        process.kill()
        deadline = time.monotonic() + EXIT_SECONDS
        while not (self._closed or process.wait(RELEASE_SECONDS)) and time.monotonic() < deadline:
            pass
        process.release(time.monotonic() + RELEASE_SECONDS)
        self._processes.discard(process)

    def check_open(self) -> None:
        if self._closed:
            raise PoolClosed("the pool is closed")

    def close(self) -> None:
        self._closed = True
        deadline = time.monotonic() + RELEASE_SECONDS
        if self._lock.acquire(timeout=RELEASE_SECONDS):  # let a start in progress finish
            self._lock.release()
        processes = self._processes.copy()
        for process in processes:
            process.kill()
        for process in processes:
            process.release(deadline)
        self._processes -= processes
