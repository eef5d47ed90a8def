"""The ops as torch sees them: torch.library, torch.compile, autograd, autocast and allocations."""

from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from heuristics import schedule
from heuristics.problem.named_ops import PLAIN_OPS
from schedulers import functional
from schedulers.ops import base
from schedulers.ops.norm_operators import NORMS
from schedulers.planning import preferences
from schedulers.planning.tuned import Winners
from tests.conftest import DEVICE, HAS_GPU
from tests.schedulers.support import CARD, assert_close, channels_last, pinning, problem_for, randn, torch_op


def ours(name):
    return getattr(functional, name)


# Each takes where to find an op, x of shape (N, 4, H, 6), and two vectors of 4 that require no gradient.
CALLS = {
    name: lambda f, x, *_, name=name: f(name)(x, 2) for name in (*PLAIN_OPS, "softmax", "log_softmax")
} | {
    "batch_norm": lambda f, x, mean, var: f("batch_norm")(x, mean, var, x[0, :, 0, 0], None, True),
    "batch_norm_eval": lambda f, x, mean, var: f("batch_norm")(
        x, mean, var, x[0, :, 0, 0], activation="gelu"
    ),
    "instance_norm": lambda f, x, mean, var: f("instance_norm")(x, mean, var, x[0, :, 0, 0], x[1, :, 0, 0]),
    "group_norm": lambda f, x, *_: f("group_norm")(x, 2, x[0, :, 0, 0], residual=x * 2, activation="silu"),
    "layer_norm": lambda f, x, *_: f("layer_norm")(x, (6,), x[0, 0, 0], x[0, 0, 1], residual=x * 2),
    "rms_norm": lambda f, x, *_: f("rms_norm")(x, x.shape[2:], x[0, 0]),
}
every_call = pytest.mark.parametrize("name", CALLS)


def arguments(n=2, h=3):
    return channels_last(n, 4, h, 6, dtype=torch.float32).requires_grad_(), randn(4), randn(4, seed=1).abs()


def step(call, *sizes):
    x, *running = arguments(*sizes)
    results = call(x, *running)
    results = list(results) if isinstance(results, tuple) else [results]
    if results[0].requires_grad:
        results += torch.autograd.grad(sum(result.sin().sum() for result in results), x)
    return [*results, *running]


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **kwargs or {})


@every_call
def test_the_ops_pass_opcheck(name):
    with Recorded() as mode:
        step(lambda *tensors: CALLS[name](ours, *tensors))
    own = [(op, args) for op, args in mode.calls if op.namespace == "schedulers"]
    assert own[0][0] == getattr(torch.ops.schedulers, name).default
    for op, args in own:
        # Only a forward op is differentiable, and not in its running statistics.
        leaves = 4 if op is own[0][0] else 0
        args = [
            a.detach().clone().requires_grad_(n < leaves) if torch.is_tensor(a) else a
            for n, a in enumerate(args)
        ]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@every_call
def test_one_graph_with_no_breaks_serves_every_size(name):
    torch.compiler.reset()
    backend = "inductor" if HAS_GPU else "aot_eager"
    compiled = torch.compile(lambda *t: CALLS[name](ours, *t), fullgraph=True, dynamic=True, backend=backend)
    for sizes in ((3, 5), (2, 7)):
        expected = step(lambda *tensors: CALLS[name](torch_op, *tensors), *sizes)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(step(compiled, *sizes), expected, rtol=1e-4, atol=1e-4)


def test_a_compiled_call_follows_its_numbers():
    torch.compiler.reset()
    x, compiled = randn(4, 8), torch.compile(functional.layer_norm, dynamic=True, backend="aot_eager")
    for eps in (1e-5, 0.5, 3.0):
        assert_close(compiled(x, (8,), eps=eps), torch.layer_norm(x, (8,), eps=eps))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_updates_running_statistics_once_and_keeps_params(dynamic):
    torch.compiler.reset()
    params = schedule(problem_for("batch_norm", arguments()[0]), CARD, flip_grid=True, num_warps=2)

    def call(x, mean, var):
        return functional.batch_norm(x, mean, var, training=True, params=params)

    with pinning() as picked:
        results = step(torch.compile(call, fullgraph=True, dynamic=dynamic))
    assert [problem.op for problem, _ in picked] == ["batch_norm_backward"]
    torch.testing.assert_close(results, step(call))


def test_tensors_whose_memory_does_not_hold_their_values():
    x = randn(4, 8)
    assert_close(functional.softmax(x._neg_view(), 1), (-x).softmax(1))
    assert functional.sum(torch._efficientzerotensor((4, 8), device=DEVICE)).item() == 0
    assert_close(torch.vmap(lambda row: functional.logsumexp(row, 0))(x), x.logsumexp(1))
    assert functional.layer_norm(x.to("meta"), (8,)).shape == x.shape


def test_a_tensor_like_one_that_ran_before_is_still_told_apart():
    class Marked(torch.Tensor):
        pass

    x = randn(4, 8)
    assert_close(functional.sum(x, 1), x.sum(1))
    assert_close(functional.sum(x._neg_view(), 1), -x.sum(1))
    assert not functional.sum(torch._efficientzerotensor((4, 8), device=DEVICE), 1).any()
    assert [type(functional.sum(x.as_subclass(Marked), 1)) for _ in range(2)] == [Marked] * 2
    with torch.profiler.profile() as profile:
        functional.sum(x, 1)
    assert "schedulers::sum" in [event.name for event in profile.events()]


def test_a_tensor_that_is_given_twice_does_not_make_each_call_slower_than_the_last():
    x, shortcuts = randn(4, 8), NORMS["layer_norm"]._prepared._shortcuts
    with pinning():
        before = sum(map(len, shortcuts.values()))
        for _ in range(5):
            assert_close(functional.layer_norm(x, (8,), residual=x), torch.layer_norm(x, (8,)) + x)
    assert sum(map(len, shortcuts.values())) <= before + 1


@every_call
def test_the_quick_way_and_the_dispatchers_agree(name):
    with pinning():  # so that the first call is new
        first, second = (step(lambda *tensors: CALLS[name](ours, *tensors)) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_result_can_be_changed_in_place():
    x = randn(4, 8).requires_grad_()
    (functional.layer_norm(x, (8,)).relu_().sum() + functional.sum(x, 1).mul_(2).sum()).backward()
    (expected,) = torch.autograd.grad(torch.layer_norm(x, (8,)).relu().sum() + 2 * x.sum(), x)
    assert_close(x.grad, expected)


@contextmanager
def autocast():
    """It is only a flag, so it can be set with no GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize(
    "name", [*PLAIN_OPS, "softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm"]
)
def test_autocast_gives_torchs_types(name):
    rest = {"layer_norm": [(6,)], "rms_norm": [(6,)]}.get(name, [2])
    with FakeTensorMode():
        x = torch.empty(2, 4, 6, dtype=torch.bfloat16, device="cuda")
        with autocast(), Recorded() as mode:
            own = ours(name)(x, *rest)
        with autocast():
            torchs = torch_op(name)(x, *rest)
    first = (lambda result: result[0]) if name == "var_mean" else (lambda result: result)
    assert first(own).dtype == first(torchs).dtype
    assert [op.namespace for op, _ in mode.calls if op.namespace != "prim"] == ["schedulers"]  # with no cast


@pytest.mark.parametrize("view", ["permuted", "sliced", "expanded", "split"])
@pytest.mark.parametrize("name", ["group_norm", "layer_norm", "softmax", "var"])
def test_a_call_allocates_only_its_results_and_its_stated_workspace(name, view, monkeypatch):
    x = randn(2, 4, 30, 12, dtype=torch.bfloat16)
    views = {"permuted": x.permute(2, 1, 3, 0), "sliced": x[..., 2:10], "expanded": x[:, :, :1].expand_as(x)}
    x = views.get(view, x)
    if view == "split":  # only blocks that share a result need a workspace
        monkeypatch.setattr(preferences, "_current", preferences.Preferences(Winners()))
        monkeypatch.setattr(
            preferences,
            "schedule",
            lambda *given: schedule(*given, grid_splits=2, num_warps=1, clustered=False),
        )
    rest = {"group_norm": (2, randn(4)), "layer_norm": (x.shape[2:],), "softmax": (2,), "var": ((0, 2, 3),)}[
        name
    ]
    made, launch = [], base.Scheduled.run
    monkeypatch.setattr(base.Scheduled, "run", lambda self, *a: made.append(self) or launch(self, *a))
    results = ours(name)(x, *rest)
    program = made[0].launcher.program
    assert program.workspace_bytes or view != "split"
    monkeypatch.setattr(base, "is_watched", lambda: False)
    monkeypatch.setattr("schedulers.runtime.launch.load_function", lambda *a: defaultdict(Mock))
    monkeypatch.setattr("schedulers.runtime.launch._fresh_flags", lambda *a: None)  # a GPU's are made once
    monkeypatch.setattr(  # on a GPU these two would go unseen
        "schedulers.runtime.prepared.empty_here",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=x.device),
    )
    monkeypatch.setattr(
        "schedulers.runtime.packed.allocate_bytes",
        lambda size, stream: torch.empty_strided(
            (size,), (1,), dtype=torch.uint8, device=x.device
        ).data_ptr(),
    )
    monkeypatch.setattr("schedulers.runtime.packed.free_bytes", int)
    with Recorded() as mode:
        ours(name)(x, *rest)
    calls = [(op, args) for op, args in mode.calls if not op.is_view]
    assert {op.__name__.partition(".")[0] for op, _ in calls} <= {"empty_strided", "full"}
    sizes = [torch.Size(args[0]).numel() for _, args in calls]
    # With no backward to read them, the mean and the deviation share one tensor.
    statistics = {"group_norm": [len(x) * 2], "layer_norm": [x.shape[:2].numel()]}.get(name, [])
    assert [size for size in sizes if size] == [
        n for n in (results.numel(), *statistics, program.workspace_bytes) if n
    ]
