"""A two-priority queue in front of a fixed set of compile processes."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from shmoo.pool.interface import Outcome, Task

Runner = Callable[[Task], Outcome]


class CompileQueue:
    """Gives each runner a thread, but only once those in use are all busy: each costs a process."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self._unused = list(runners)
        self._urgent: deque[tuple[Task, Future[Outcome]]] = deque()
        self._ordinary: deque[tuple[Task, Future[Outcome]]] = deque()
        self._idle = 0
        self._error: Exception | None = None
        self._changed = threading.Condition()

    def submit(self, task: Task, urgent: bool = False) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        with self._changed:
            if self._error is not None:
                future.set_exception(self._error)
                return future
            (self._urgent if urgent else self._ordinary).append((task, future))
            if self._unused and len(self._urgent) + len(self._ordinary) > self._idle:
                self._idle += 1
                runner = self._unused.pop()
                threading.Thread(target=self._serve, args=[runner], name="pool-compile", daemon=True).start()
            self._changed.notify()
        return future

    def close(self, error: Exception) -> None:
        """Fail queued and later tasks with `error`. Running ones end when their runners do."""
        with self._changed:
            self._error = error
            queued = [*self._urgent, *self._ordinary]
            self._urgent.clear()
            self._ordinary.clear()
            self._changed.notify_all()
        for _, future in queued:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)

    def _serve(self, runner: Runner) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._urgent or self._ordinary or self._error)
                if self._error is not None:
                    return
                task, future = (self._urgent or self._ordinary).popleft()
                if not future.set_running_or_notify_cancel():
                    continue
                self._idle -= 1
            result: Outcome | Exception
            try:
                result = runner(task)
            except Exception as error:
                result = error
            with self._changed:  # before the caller hears, or its next task would start another process
                self._idle += 1
            if isinstance(result, Outcome):
                future.set_result(result)
            else:
                future.set_exception(result)
