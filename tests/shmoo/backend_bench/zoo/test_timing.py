"""How a worker times the two sides, with stand-ins for the GPU's clock and its graphs."""

from types import SimpleNamespace

import pytest

from shmoo.backend_bench.sides import ROUNDS, SIDES
from shmoo.backend_bench.worker import sharing, timing
from shmoo.backend_bench.zoo import gpu_tasks


class Step:
    given_bytes = 100

    def __init__(self, ms):
        self.ms = ms

    def __call__(self):
        return self.ms


@pytest.fixture
def turns(monkeypatch, tmp_path):
    """Each timing's step time and count. A graph takes half as long as its step."""
    steps = {"stock": [Step(4.0)], "fused": [Step(2.0)]}
    sides = SimpleNamespace(lock=sharing.GpuLock(tmp_path / "lock"), device="cpu", steps=steps, timed={})
    taken = []
    monkeypatch.setattr(gpu_tasks, "_sides", sides)
    monkeypatch.setattr(timing, "added_bytes", lambda step: 10 * int(step.ms))
    monkeypatch.setattr(timing, "waits_for_gpu", lambda step: False)
    monkeypatch.setattr(timing, "captured", lambda step: SimpleNamespace(replay=Step(step.ms / 2)))
    monkeypatch.setattr(timing, "mean_ms", lambda step, count: taken.append((step(), count)) or step())
    return taken


def test_both_sides_are_timed_alike_as_graphs(turns):
    assert gpu_tasks.survey() == {"peak_bytes": {"stock": 140, "fused": 120}, "can_capture": True}
    for side in SIDES:
        gpu_tasks.capture(side)
    assert gpu_tasks.rounds_us() == {"stock": [2000] * ROUNDS, "fused": [1000] * ROUNDS}
    assert turns[2:6] == [(2, 5), (1, 5), (1, 5), (2, 5)]


def test_rounds_that_another_worker_disturbed_are_taken_again(turns, monkeypatch):
    delays = iter([0] * 4 + [1] * ROUNDS * 2)
    monkeypatch.setattr(timing, "mean_ms", lambda step, count: step() + next(delays, 0))
    gpu_tasks.survey()
    assert gpu_tasks.rounds_us()["fused"].count(2000) >= ROUNDS - 1
