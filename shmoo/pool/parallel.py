"""Do slow start-up work side by side."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, as_completed
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_background(function: Callable[[Item], Result], item: Item) -> Future[Result]:
    """Call on a daemon thread. Python would wait for an executor's threads at exit."""
    future: Future[Result] = Future()

    def call() -> None:
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, name="pool-start", daemon=True).start()
    return future


def map_in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order. The first failure is raised at once, without waiting for the rest."""
    futures = [in_background(function, item) for item in items]
    for future in as_completed(futures):
        future.result()
    return [future.result() for future in futures]
