"""The schedules that follow a pick which the card cannot run, with a stand-in for the compiler."""

from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from types import SimpleNamespace

import pytest
import torch

from heuristics import Device, Problem, check, schedule
from heuristics.model.geometry import Geometry
from heuristics.model.resources import shared_bytes
from schedulers import Fusion, TensorSpec, functional, plan, tensor
from schedulers.runtime import compiler, fallback
from schedulers.runtime.compiler import ResourceUse, Unrunnable
from schedulers.runtime.launch import Launcher
from tests.schedulers.support import assert_close, channels_last, randn

H100 = Device.named("h100")
CENTRED = Fusion("centred", y=tensor("x") - tensor("x").mean())
PROBLEMS = [
    Problem.of("layer_norm_backward", (16384, 4096), "bfloat16"),
    Problem.of("batch_norm", (256, 72, 56, 56), "float16", layout="channels_last"),
    Problem.of("batch_norm_backward", (64, 256, 14, 14), "float32"),
    Problem.of("softmax", (64, 50257), "bfloat16"),
    Problem.of("softmax_backward", (65536, 49), "bfloat16"),
    Problem.of("sum", (10**7, 2), "float32", dims=0),
]


@pytest.mark.parametrize("card", ["h100", "t4"])
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_the_last_schedule_needs_next_to_nothing(problem, card):
    device = Device.named(card)
    pick = schedule(problem, device)
    rest = list(fallback.next_schedules(problem, device, pick, {}))
    assert len({pick, *rest}) == 1 + len(rest)
    for params in rest:
        check(problem, device, params)
    assert not rest[-1].cooperative
    assert (rest[-1].register_limit, rest[-1].tiles_on_chip) == (255, 0)
    assert shared_bytes(Geometry(problem, rest[-1])) <= 8192


@pytest.fixture
def compiled(monkeypatch):
    """Holds what the next compiles give: a number of bytes of shared memory, or an error."""
    results = []

    def compile_code(code, phases, capability):
        if isinstance(result := results.pop(0), Exception):
            raise result
        return SimpleNamespace(metadata=SimpleNamespace(shared=result))

    monkeypatch.setattr(compiler, "compile_code", compile_code)
    monkeypatch.setattr(compiler, "_broken", {})
    monkeypatch.setattr(compiler, "_ahead", {})
    monkeypatch.setattr(fallback, "resource_use", lambda kernel: ResourceUse(32, 0, kernel.metadata.shared))
    return results


def rows(**options):
    return plan(CENTRED, {"x": TensorSpec((4096, 1024), "float16")}, 1, **options)


@pytest.mark.parametrize(
    ("first", "cause"),
    [(246_144, "needs 246,144 bytes of shared memory"), (RuntimeError("a pass failed"), "a pass failed")],
)
def test_a_kernel_that_is_too_large_or_does_not_compile_gives_way(compiled, first, cause):
    compiled += [first, 64]
    found = fallback.fit(rows())
    assert found.params not in (None, rows().params)
    assert [cause in refusal for refusal in found.refusals] == [True]
    assert found.kernels == [ResourceUse(32, 0, 64)]


def test_given_params_have_nothing_to_fall_back_on(compiled):
    compiled += [246_144]
    assert fallback.fit(rows(params=rows().params)).params is None


def test_a_full_disk_is_not_blamed_on_the_schedule(compiled):
    compiled += [OSError(28, "No space left on device")]
    with pytest.raises(OSError, match="No space"):
        fallback.fit(rows())


def test_a_kernel_that_killed_the_compiler_is_not_compiled_in_this_process(compiled):
    (died := Future()).set_exception(BrokenProcessPool())
    compiler.compile_ahead(SimpleNamespace(submit=lambda *arguments: died), rows()._program, H100)
    compiled += [64]
    assert ["died" in refusal for refusal in fallback.fit(rows()).refusals] == [True]


@pytest.fixture
def _only_the_last_loads(monkeypatch):
    load = Launcher.__init__

    def refusing(self, program, device):
        if program.code.register_limit < 255 or program.code.num_warps != 4:
            raise Unrunnable("it needs too much")
        load(self, program, device)

    monkeypatch.setattr(Launcher, "__init__", refusing)


@pytest.mark.usefixtures("_only_the_last_loads")
def test_an_op_falls_back_forward_and_backward():
    x = channels_last(3, 10, 5, 3, dtype=torch.float32).requires_grad_()
    y, expected = functional.group_norm(x, 2), torch.nn.functional.group_norm(x.double(), 2)
    assert_close(y, expected)
    dy = torch.randn_like(y)
    assert_close(*torch.autograd.grad(y, x, dy), torch.autograd.grad(expected, x, dy.double())[0].double())


@pytest.mark.usefixtures("_only_the_last_loads")
def test_a_pin_that_cannot_run_is_named():
    x = randn(4, 64)
    with pytest.raises(ValueError, match="any schedule with num_warps=2: it needs too much"):
        plan(CENTRED, {"x": x}, 1, num_warps=2).run(x=x)
