"""The ways in which a sweep ends early: signals, the budget, and an error on any device."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Past the budget, a measurement in flight gets this long. Any on a GPU needs far less.
BUDGET_GRACE_SECONDS = 1.0


class Stop:
    """Plain attributes only: a signal handler that took a lock could deadlock its own thread."""

    def __init__(self, budget: float | None) -> None:
        self.started = time.monotonic()
        self.deadline = self.started + (budget or math.inf)
        self.signals: list[int] = []
        self.error: BaseException | None = None

    @property
    def requested(self) -> bool:
        """Start no more measurements."""
        return bool(self.signals or self.error) or time.monotonic() > self.deadline

    @property
    def forced(self) -> bool:
        """Do not wait for those in flight."""
        overdue = time.monotonic() > self.deadline + BUDGET_GRACE_SECONDS
        return overdue or self.error is not None or len(self.signals) > 1 or signal.SIGTERM in self.signals

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Only the main thread gets signals. Those that the program ignores stay ignored."""
        previous: dict[int, Any] = {}
        try:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        previous[number] = signal.signal(
                            number, lambda number, _: self.signals.append(number)
                        )
            yield
        finally:
            for caught, handler in previous.items():
                signal.signal(caught, handler)
