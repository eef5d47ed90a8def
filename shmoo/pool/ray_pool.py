"""The pool on a Ray cluster. Ray itself is imported only in a child; see `ray_bridge`."""

import warnings
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from typing import Any

from shmoo.pool.compile_queue import CompileQueue
from shmoo.pool.interface import Outcome, Pool, PoolClosed, StationLost, Task, WorkerStartError
from shmoo.pool.launcher import Launcher
from shmoo.pool.ray_link import Link


class RayStation:
    def __init__(
        self, link: Link, index: int, info: dict[str, Any], compile_slots: int, compile_processes: int
    ) -> None:
        self.name = str(index)
        self.info = info
        self.compile_processes = compile_processes
        self.queue = CompileQueue([partial(self._call, slot + 1) for slot in range(compile_slots)])
        self._link = link
        self._index = index

    def run(self, task: Task) -> Outcome:
        return self._call(0, task)

    def compile(self, task: Task, urgent: bool = False) -> Future[Outcome]:
        return self.queue.submit(task, urgent)

    def _call(self, slot: int, task: Task) -> Outcome:
        reply = self._link.request(station=self._index, slot=slot, task=asdict(task))
        if "lost" in reply:
            self.queue.close(StationLost(reply["lost"]))
            raise StationLost(reply["lost"])
        if "start_error" in reply:
            raise WorkerStartError(reply["start_error"])
        if slot == 0:
            self.info = reply["info"]
        return Outcome(**reply["outcome"])


def open_ray_pool(address: str, handshake: str, *, launcher: Launcher | None = None) -> Pool:
    """Start a station for each free GPU of a running cluster or, if it has none, each node with CPUs.

    `address` is the head's host:port, or "auto". A Ray connection of the caller's is not touched.
    """
    if address in ("", "local"):  # Ray would start a cluster of its own
        raise WorkerStartError(f'a running Ray cluster is needed: give host:port or "auto", not {address!r}')
    launcher = launcher or Launcher()
    try:
        link = Link(launcher)
        opened = link.open(address, handshake)
        stations = [RayStation(link, index, **each) for index, each in enumerate(opened["stations"])]
        if len(stations) < opened["wanted"]:
            warnings.warn(
                f"using {len(stations)} of the Ray cluster's {opened['wanted']} devices; the rest are busy",
                stacklevel=2,
            )

        def close() -> None:
            launcher.close()
            for station in stations:
                station.queue.close(PoolClosed("the pool is closed"))

        return Pool(stations, close)
    except BaseException:
        launcher.close()
        raise
