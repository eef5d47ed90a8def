"""Put an actor on each free GPU of a Ray cluster or, if it has none, on each node with CPUs."""

import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmoo.pool.cores import MAX_COMPILE_PROCESSES
from shmoo.pool.interface import WorkerStartError
from shmoo.pool.ray_actor import StationActor

# Ray's count of free GPUs lags, so those of a sweep that has just ended still look taken.
SETTLE_SECONDS = 5.0
# An actor starts in seconds. One that has not by now lost its GPU to another job, and would wait forever.
PLACEMENT_SECONDS = 60.0
ACTOR_OPTIONS = {
    "num_cpus": 0,  # a free GPU is usable even where other jobs have booked every CPU
    "max_concurrency": MAX_COMPILE_PROCESSES + 4,  # room for the worker and for signs of life
    # Ray would kill the actor's direct children only, among them the guards that kill the rest.
    "runtime_env": {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}},
}


@dataclass(frozen=True)
class Seat:
    actor: Any
    node: str
    host: str
    cpus: int


def place_actors() -> tuple[list[Seat], int]:
    """The actors that started, and how many an idle cluster would have had."""
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    gpus = sum(int(node["Resources"].get("GPU", 0)) for node in nodes.values())
    if gpus:
        demands: list[dict[str, Any]] = [{"num_gpus": 1}] * _free_gpus(gpus)
    else:
        with_cpus = [name for name, node in nodes.items() if node["Resources"].get("CPU")]
        demands = [{"scheduling_strategy": NodeAffinitySchedulingStrategy(n, soft=False)} for n in with_cpus]
    actor_class = ray.remote(StationActor)
    actors = [actor_class.options(**ACTOR_OPTIONS, **demand).remote() for demand in demands]
    answers = [actor.locate.remote() for actor in actors]
    deadline = time.monotonic() + PLACEMENT_SECONDS
    located = []
    for actor, answer in zip(actors, answers, strict=True):
        try:
            located.append((actor, ray.get(answer, timeout=max(deadline - time.monotonic(), 0))))
        except ray.exceptions.GetTimeoutError:
            ray.kill(actor)
        except ray.exceptions.RayError as error:
            raise WorkerStartError(
                f"a Ray actor could not start; is reduction-schedulers installed on every node?\n{error}"
            ) from None
    if not located and gpus:
        raise WorkerStartError(f"all {gpus} GPUs of the Ray cluster are taken by other jobs")
    if not located:
        raise WorkerStartError("the Ray cluster has no GPUs, and no node with CPUs could start an actor")
    nodes = {node["NodeID"]: node for node in ray.nodes()}  # some may have joined since
    seats = [
        Seat(actor, name, nodes[name]["NodeManagerAddress"], int(nodes[name]["Resources"].get("CPU", 0)))
        for actor, name in located
    ]
    return sorted(seats, key=lambda seat: (seat.host, seat.node)), gpus or len(demands)


def _free_gpus(total: int) -> int:
    deadline = time.monotonic() + SETTLE_SECONDS
    while (free := int(ray.available_resources().get("GPU", 0))) < total and time.monotonic() < deadline:
        time.sleep(0.1)
    return free
