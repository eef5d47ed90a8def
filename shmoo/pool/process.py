"""One child process as its parent sees it: a channel, the tail of its output, and a way to kill it."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any
from weakref import WeakSet

from shmoo.pool.failures import DETAIL_CHARACTERS

# `-c` puts the working directory on the path, so replace the path before importing anything.
BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from {server} import serve; serve()"
# A shell leads each child's process group, and kills the group when its input, which only the parent
# holds, closes. A watchdog thread would need the GIL; PR_SET_PDEATHSIG would miss grandchildren, and
# fire when the spawning thread ends.
GUARD = "trap '' HUP INT TERM; read line; kill -s KILL 0"
# A forked grandchild can hold the channel open after the child's death, so look at the child too.
POLL_SECONDS = 0.1
CHUNK_BYTES = 1 << 16  # a full pipe

_lifelines: WeakSet[IO[bytes]] = WeakSet()


def _drop_lifelines() -> None:
    """A fork of the parent, such as a data loader, must not keep the children alive."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


class Process:
    """`send` and `receive` raise EOFError when the child is gone, and TimeoutError after `seconds`."""

    def __init__(
        self, environment: Mapping[str, str], path: Sequence[str], niceness: int, server: str
    ) -> None:
        self._tail = b""
        self._inbox = bytearray()
        self._killed = False
        # Closing takes both locks, so that no thread uses a descriptor that another has closed.
        self._sending, self._receiving = threading.RLock(), threading.RLock()
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(POLL_SECONDS)
        theirs.setblocking(True)  # whatever socket.setdefaulttimeout says
        with theirs, ExitStack() as undo:
            undo.enter_context(self._channel)
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", GUARD],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                process_group=0,
            )
            undo.enter_context(self._guard)
            assert self._guard.stdin is not None
            self._lifeline = self._guard.stdin
            _lifelines.add(self._lifeline)
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-c", BOOTSTRAP.format(server=server), *path],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                env=environment,
                process_group=self._guard.pid,
            )
            with suppress(OSError):  # only a courtesy, and the child may be dead already
                priority = os.getpriority(os.PRIO_PROCESS, 0) + niceness
                os.setpriority(os.PRIO_PROCESS, self._child.pid, priority)
            self._drainer = threading.Thread(target=self._drain, name="pool-output", daemon=True)
            self._drainer.start()
            undo.pop_all()

    @property
    def usable(self) -> bool:
        return self._child.poll() is None and self._guard.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def send(self, message: Any, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._tail = b""  # what earlier tasks printed would mislead
        rest = memoryview(json.dumps(message).encode() + b"\n")
        with self._sending:
            while rest:
                try:
                    rest = rest[self._channel.send(rest, socket.MSG_NOSIGNAL) :]
                except TimeoutError:
                    self._check(deadline)
                except OSError:
                    raise EOFError from None

    def receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while (end := self._inbox.find(b"\n")) < 0:
            try:
                with self._receiving:
                    chunk = self._channel.recv(CHUNK_BYTES)
            except TimeoutError:
                self._check(deadline)
                continue
            except OSError:
                chunk = b""
            if not chunk:
                raise EOFError
            self._inbox += chunk
        line, self._inbox = self._inbox[:end], self._inbox[end + 1 :]
        return json.loads(line)

    def kill(self) -> None:
        """Kill the child and its descendants, without waiting."""
        if not self._killed:  # once the group is gone, its number may be another's
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._killed = True
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def wait(self, seconds: float) -> bool:
        """Whether the child exited in time."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(max(seconds, 0))
        return self._child.returncode is not None

    def release(self, deadline: float) -> None:
        """After `kill`: let the last output arrive, and free the descriptors."""
        self._drainer.join(max(deadline - time.monotonic(), 0))
        self._lifeline.close()
        with self._sending, self._receiving:
            self._channel.close()
        for process in (self._guard, self._child):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))

    def output(self) -> str:
        return self._tail.decode(errors="replace")

    def _check(self, deadline: float) -> None:
        if self._killed or self._child.poll() is not None:
            raise EOFError
        if time.monotonic() > deadline:
            raise TimeoutError

    def _drain(self) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as output:
            while chunk := output.read(CHUNK_BYTES):
                self._tail = (self._tail + chunk)[-DETAIL_CHARACTERS:]
