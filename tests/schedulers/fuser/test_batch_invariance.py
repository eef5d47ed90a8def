"""A row's bits depend neither on the number of rows, nor on its place among them."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import schedulers
from schedulers import functional
from schedulers.planning import preferences
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import Stop, assert_all_taken, decisions, fast
from tests.schedulers.support import assert_close, randn


def written_out_rms_norm(x, weight, target):
    hidden = x.float()
    return (hidden * (hidden.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + weight)).to(x.dtype)


FUNCTIONS = {
    "layer_norm": lambda x, weight, target: F.layer_norm(x.float(), x.shape[-1:], weight, weight),
    "rms_norm": written_out_rms_norm,
    "softmax": lambda x, weight, target: (x * 0.3 + weight).softmax(-1),
    "log_probabilities": lambda x, weight, target: (x.float() / 0.7).log_softmax(-1).gather(-1, target),
}
OPS = {
    "layer_norm": lambda ops, x, weight: ops.layer_norm(x, x.shape[-1:], weight, weight),
    "rms_norm": lambda ops, x, weight: ops.rms_norm(x, x.shape[-1:], weight, 1e-6),
    "softmax": lambda ops, x, weight: ops.softmax(x, -1),
    "log_softmax": lambda ops, x, weight: ops.log_softmax(x, -1),
}


@pytest.fixture
def invariant_ops(monkeypatch):
    monkeypatch.setattr(preferences, "_current", preferences.Preferences())
    schedulers.set_batch_invariant(True)


def arguments(rows, width):
    target = torch.arange(rows, device=DEVICE)[:, None] * 7 % width
    return randn(rows, width, dtype=torch.bfloat16), randn(width, seed=1), target


def assert_rows_keep_their_bits(run, rows, counts):
    """`run` takes a slice of the rows. Each batch is the last rows, so a row's place changes too."""
    whole = run(slice(0, rows))
    for count in counts:
        assert torch.equal(run(slice(rows - count, rows)), whole[-count:]), count
    return whole


def compiled_on_rows(name, x, weight, target, **how):
    def run(rows):
        torch.compiler.reset()
        compiled = torch.compile(FUNCTIONS[name], dynamic=False, **how)
        return compiled(x[rows].clone(), weight, target[rows].clone())

    return run


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_backend_plans_the_same_kernel_for_every_batch(name):
    kernels = []
    for rows in (1, 2, 8192):
        plans = []
        shapes = [((rows, 1024), torch.bfloat16), ((1024,), torch.float32), ((rows, 1), torch.int64)]
        given = [torch.empty(shape, dtype=dtype, device=DEVICE) for shape, dtype in shapes]
        how = fast(runs=False, force=False, batch_invariant=True, on_plan=plans.append)
        torch.compiler.reset()
        with suppress(Stop):
            torch.compile(FUNCTIONS[name], dynamic=False, **how)(*given)
        (plan,) = plans
        kernels.append((replace(plan.params, entrances=1), [value.op for value in plan.fusion.values]))
    assert kernels[0] == kernels[1] == kernels[2]


def test_compiled_rows_keep_their_bits():
    given = arguments(5, 700)
    run = compiled_on_rows("log_probabilities", *given, **fast(batch_invariant=True))
    whole = assert_rows_keep_their_bits(run, 5, [1])
    assert_close(whole, FUNCTIONS["log_probabilities"](*given))


def test_what_autograd_saves_changes_no_bit():
    def function(x, residual, weight):  # in training, the sum is saved in 16 bits
        return F.layer_norm((x + residual + weight).float(), x.shape[-1:])

    x, residual, weight = (randn(*shape, dtype=torch.bfloat16) for shape in [(3, 40), (3, 40), (40,)])
    compiled = torch.compile(function, dynamic=False, **fast(batch_invariant=True))
    sampled = compiled(x[:1], residual[:1], weight)
    assert torch.equal(compiled(x.requires_grad_(), residual, weight)[:1], sampled)


def test_inductors_option_turns_it_on():
    if "batch_invariant" not in torch._inductor.list_options():
        pytest.skip("this release of torch has no such option")
    x = randn(2, 512)
    settings = {"force": False, "on_plan": lambda plan: None}  # as on a GPU
    assert not any(decision.taken for decision in decisions(lambda x: x.sum(1), x, **settings))
    assert_all_taken(decisions(lambda x: x.sum(1), x, options={"batch_invariant": True}, **settings))


@pytest.mark.parametrize("name", OPS)
def test_the_ops_rows_keep_their_bits(invariant_ops, name):
    x, weight = randn(40, 1500), randn(1500, seed=1)
    whole = assert_rows_keep_their_bits(lambda rows: OPS[name](functional, x[rows], weight), 40, [1, 3])
    assert_close(whole, OPS[name](F, x.double(), weight.double()))


def test_the_switch_takes_only_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        schedulers.set_batch_invariant("yes")


COUNTS = (1, 2, 7, 131, 512, 3000)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [197, 768, 4096, 50_257, 151_936])
@pytest.mark.parametrize("name", OPS)
def test_the_ops_rows_keep_their_bits_on_a_gpu(invariant_ops, name, width):
    x, weight = torch.randn(8192, width, device=DEVICE), randn(width, seed=1)
    assert_rows_keep_their_bits(lambda rows: OPS[name](functional, x[rows], weight), 8192, COUNTS)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [768, 32_000])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_rows_keep_their_bits_on_a_gpu(name, width):
    how = {"backend": schedulers.fuser.backend, "options": {"schedulers.batch_invariant": True}}
    assert_rows_keep_their_bits(compiled_on_rows(name, *arguments(8192, width), **how), 8192, (1, 7, 512))
