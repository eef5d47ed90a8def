"""The child that is the Ray driver, and relays the parent's tasks to the actors.

In the caller's own process Ray would install signal handlers, retry a wrong address for minutes with no
way to stop it, and exit the process when the head node dies. A child can be killed, and its actors follow.
"""

import os
import threading
import time
from typing import Any

from shmoo.pool.channel import Channel, set_up_child
from shmoo.pool.interface import WorkerStartError
from shmoo.pool.parallel import map_in_parallel

HEARTBEAT_SECONDS = 2.0


def serve() -> None:
    channel = set_up_child()
    requests = iter(channel)
    settings = next(requests)
    try:
        bridge = Bridge(channel, **settings)
    except WorkerStartError as error:
        channel.send({"start_error": str(error)})
        return
    for request in requests:
        threading.Thread(target=bridge.relay, kwargs=request, daemon=True).start()


class Bridge:
    """Sends "connecting", then "alive" every few seconds, the stations once, and replies in any order."""

    def __init__(self, channel: Channel, address: str, handshake: str, silence_seconds: float) -> None:
        try:
            import ray
        except ImportError as error:
            raise WorkerStartError(
                f"Ray is needed: pip install 'reduction-schedulers[ray]' ({error})"
            ) from None
        from shmoo.pool.ray_placement import place_actors

        self._ray = ray
        self._channel = channel
        self._handshake = handshake
        self._silence_seconds = silence_seconds
        os.chdir("/")  # Ray puts the driver's directory, with any stray modules, on the actors' path
        channel.send("connecting")
        try:
            ray.init(address=address, log_to_driver=False)
        except Exception as error:
            raise WorkerStartError(f"cannot connect to Ray at {address}: {error}") from None
        threading.Thread(target=self._beat, daemon=True).start()
        self._seats, wanted = place_actors()
        channel.send({"stations": map_in_parallel(self._open, range(len(self._seats))), "wanted": wanted})

    def relay(self, ticket: int, station: int, slot: int, task: dict[str, Any]) -> None:
        reply = self._call(station, "run", slot, task)
        self._channel.send({"ticket": ticket, **reply})
        if "lost" in reply:  # it may only be frozen, and still hold its GPU
            self._ray.kill(self._seats[station].actor)

    def _open(self, station: int) -> dict[str, Any]:
        seat = self._seats[station]
        peers = [index for index, other in enumerate(self._seats) if other.node == seat.node]
        reply = self._call(station, "open", self._handshake, peers.index(station), len(peers), seat.cpus)
        if failure := reply.get("lost") or reply.get("start_error"):
            raise WorkerStartError(f"on Ray node {seat.host}, {failure}")
        return reply

    def _call(self, station: int, method: str, *arguments: Any) -> dict[str, Any]:
        """Wait for as long as the actor shows signs of life: it enforces the time limits itself."""
        seat = self._seats[station]
        try:
            answer = getattr(seat.actor, method).remote(*arguments)
            while True:
                try:
                    return dict(self._ray.get(answer, timeout=HEARTBEAT_SECONDS))
                except self._ray.exceptions.GetTimeoutError:
                    self._ray.get(seat.actor.locate.remote(), timeout=self._silence_seconds)
        except Exception as error:
            return {"lost": f"station {station} on {seat.host} was lost ({type(error).__name__})\n{error}"}

    def _beat(self) -> None:
        while True:
            self._channel.send("alive")
            time.sleep(HEARTBEAT_SECONDS)
