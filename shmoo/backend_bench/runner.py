"""Take any number of entries through a few workers, which are kept from one entry to the next."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from shmoo.backend_bench.crew import NO_TIME, NO_WORKER, Failed
from shmoo.pool import WorkerStartError
from shmoo.pool.parallel import in_background
from shmoo.pool.worker import Worker

Entry = TypeVar("Entry")
Result = TypeVar("Result")

# Compiling leaves memory behind in a process, and a new one costs about as much as one entry.
ENTRIES_PER_PROCESS = 50


class Crowded(Exception):
    """The entry may have failed only because others ran beside it."""


def run_entries(
    entries: Sequence[Entry], workers: Sequence[Worker], work: Callable[[Entry, Worker, bool], Result]
) -> Iterator[Result]:
    """Yields each result as soon as it is known. Entries for which the budget leaves no time have none.

    `work` is also told whether its entry runs alone. If not, it may raise `Crowded`, to run alone at the end.
    """
    waiting, crowded = deque(entries), list[Entry]()
    events: SimpleQueue[list[Result] | Future[None]] = SimpleQueue()
    workers = workers[: len(entries)]

    def attempt(entry: Entry, worker: Worker, alone: bool) -> list[Result]:
        try:
            return [work(entry, worker, alone)]
        except Crowded:
            crowded.append(entry)
        except Failed as failure:
            if failure.status == NO_WORKER:
                raise WorkerStartError(str(failure)) from None
            if failure.status != NO_TIME:
                raise
        return []

    def taken() -> Iterator[Entry]:
        with suppress(IndexError):
            while True:
                yield waiting.popleft()

    def serve(worker: Worker) -> None:
        for count, entry in enumerate(taken(), 1):
            events.put(attempt(entry, worker, len(workers) == 1))
            if count % ENTRIES_PER_PROCESS == 0:
                worker.stop()
        worker.stop()

    for worker in workers:
        in_background(serve, worker).add_done_callback(events.put)
    busy = len(workers)
    while busy:
        if isinstance(event := events.get(), Future):
            event.result()
            busy -= 1
        else:
            yield from event
    for entry in crowded:
        yield from attempt(entry, workers[0], True)
