"""What runs on a Ray node: one station's worker and its share of the node's compile processes."""

import threading
from dataclasses import asdict
from typing import Any

from shmoo.pool.cores import compile_process_count, usable_cores
from shmoo.pool.interface import Task, WorkerStartError
from shmoo.pool.launcher import Launcher
from shmoo.pool.roles import compile_worker, station_worker


class StationActor:
    """Slot 0 is the worker, and the others compile. They all die with the actor's process."""

    def locate(self) -> str:
        """The node's id. It answers at once, so it also serves as a sign of life."""
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def open(self, handshake: str, position: int, stations: int, cpus: int) -> dict[str, Any]:
        """Start the worker, as number `position` of the `stations` on a node with `cpus` Ray CPUs."""
        import ray

        tokens = [str(token) for token in ray.get_gpu_ids()]
        total = max(compile_process_count(stations, min(cpus, usable_cores())), stations)
        share = len(range(position, total, stations))
        launcher = Launcher()
        worker = station_worker(launcher, handshake, tokens[0] if tokens else None)
        workers = [worker, *(compile_worker(launcher, tokens) for _ in range(share))]
        self._slots = [(threading.Lock(), each) for each in workers]
        try:
            worker.start()
        except WorkerStartError as error:
            return {"start_error": str(error)}
        return {"info": worker.info, "compile_slots": share, "compile_processes": total}

    def run(self, slot: int, task: dict[str, Any]) -> dict[str, Any]:
        lock, worker = self._slots[slot]
        with lock:  # an interrupted caller leaves its task running
            try:
                return {"outcome": asdict(worker.run(Task(**task))), "info": worker.info}
            except WorkerStartError as error:
                return {"start_error": str(error)}
