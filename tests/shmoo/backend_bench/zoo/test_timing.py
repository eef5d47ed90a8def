"""How a worker times the two sides, with stand-ins for the GPU's clock and its graphs."""

from itertools import count
from types import SimpleNamespace

import pytest
from torch._inductor import codecache, cpu_vec_isa
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from schedulers import torch_internals
from schedulers.torch_internals.steady_tuning import tune_steadily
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
    assert turns[2:6] == [(2, 2), (1, 2), (1, 2), (2, 2)]


def test_rounds_that_another_worker_disturbed_are_taken_again(turns, monkeypatch):
    delays = iter([0] * 4 + [1] * ROUNDS * 2)
    monkeypatch.setattr(timing, "mean_ms", lambda step, count: step() + next(delays, 0))
    gpu_tasks.survey()
    assert gpu_tasks.rounds_us() == {"stock": [4000] * ROUNDS, "fused": [2000] * ROUNDS}


def test_timing_ends_on_a_gpu_that_is_never_left_alone(turns, monkeypatch):
    delays = count()
    monkeypatch.setattr(timing, "mean_ms", lambda step, _: step() + next(delays))
    gpu_tasks.survey()
    assert len(gpu_tasks.rounds_us()["fused"]) == ROUNDS


def test_equal_kernels_are_each_timed_and_get_the_same_times(monkeypatch):
    times = count(1)
    monkeypatch.setattr(CachingAutotuner, "bench", lambda *arguments: next(times))
    monkeypatch.setattr(CachingAutotuner, "copy_args_to_cpu_if_needed", None)
    tune_steadily()

    def bench(name, body="x + 1", warps=4, size=100):
        function = SimpleNamespace(src=f"def {name}(x, size): {body}")
        kernel = SimpleNamespace(fn=function, triton_meta={"signature": {"x": "*bf16"}})
        return CachingAutotuner.bench(kernel, SimpleNamespace(config=warps), object(), size)

    assert [bench("gelu_1"), bench("gelu_2")] == [1, 1]
    assert [bench("gelu_2", body="x"), bench("gelu_2", warps=8), bench("gelu_2", size=7)] == [3, 4, 5]


def test_the_clock_stands_still_while_inductor_sets_up_its_cpp_compiler(monkeypatch, tmp_path):
    now = [0]

    def take_ten_seconds(*_):
        now[0] += 10

    monkeypatch.setattr(sharing, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(cpu_vec_isa.VecISA, "check_build", take_ten_seconds)
    monkeypatch.setattr(codecache, "_precompile_header", take_ten_seconds)
    lock = sharing.GpuLock(tmp_path / "lock")
    torch_internals.set_up_cpp_inside(lock.clock_stopped())
    for _ in range(2):
        cpu_vec_isa.VecAVX2().check_build("")
        codecache._precompile_header("")
        take_ten_seconds()
    assert (now[0], lock.clock()) == (60, 20)
