"""`verify` finds a wrong region, raises no false alarm, and leaves no trace."""

import copy
import random

import pytest
import torch
from torch import nn
from torch._inductor.async_compile import AsyncCompile
from torch.fx.experimental.proxy_tensor import make_fx

import schedulers
from heuristics import slabs
from schedulers.fuser.lower.site import Site
from schedulers.fuser.verifying import step as stepping
from schedulers.fuser.verifying.errors import worst_errors
from schedulers.fuser.verifying.reference import Reference
from schedulers.fuser.verifying.results import RegionCheck, Verification
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_same_step, fast, images, randn, real


class Model(nn.Module):
    """Inductor has no C++ to compile for it."""

    def __init__(self):
        super().__init__()
        self.norm, self.weight = nn.LayerNorm(6), nn.Parameter(torch.randn(6, 6))
        self.gate = nn.Softmax(1)

    def forward(self, x, *, through):
        return {"scores": self.gate(self.norm(x) @ self.weight) @ through}


@pytest.fixture
def planted(monkeypatch):
    """The kernel of a softmax's backward gets one element wrong."""
    launch = Site.__call__

    def faulty(site, inputs, written, sizes):
        launch(site, inputs, written, sizes)
        if site._call.fusion.name == "fused_softmax_backward":
            written[0][0, 3] *= 1.05

    monkeypatch.setattr(Site, "__call__", faulty)


@pytest.mark.usefixtures("planted")
def test_a_planted_fault_is_named_and_the_suggested_exclusion_mends_the_model():
    model, x, through = Model().to(DEVICE), randn(4, 6), randn(6, 3, grad=False)
    schedulers.enable(force=True)
    try:
        result = schedulers.verify(model, x, through=through)
    finally:
        schedulers.disable()
    assert not result
    assert {(r.layer, r.op): r.ok for r in result.regions} == {
        ("norm", "layer_norm"): True,
        ("gate", "softmax"): True,
        ("gate", "softmax_backward"): False,
        ("norm", "layer_norm_backward"): True,
    }
    (wrong,) = (region for region in result.regions if not region.ok)
    assert wrong.source == f"test_verify.py:{Model.forward.__code__.co_firstlineno + 1}"
    assert wrong.error > 100 * wrong.eager_error
    assert 'options={"schedulers.exclude": ["gate"]}' in str(result)

    def run(x):
        return model(x, through=through)

    with pytest.raises(AssertionError, match="not close"):
        assert_same_step(torch.compile(run, **fast()), run, x, tolerance=1e-5)
    assert_same_step(torch.compile(run, **fast(exclude=result.exclude)), run, x, tolerance=1e-5)


def test_it_takes_the_options_of_a_compiled_model(monkeypatch):
    monkeypatch.setattr(AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None)
    options = {"schedulers.force": True, "schedulers.exclude": ["gate", "norm"]}
    model = torch.compile(Model().to(DEVICE), backend=schedulers.fuser.backend, options=options)
    result = schedulers.verify(model, randn(4, 6), through=randn(6, 3))
    assert (result.ok, result.regions, result.exclude) == (True, [], ["gate", "norm"])
    assert "No region was taken" in str(result)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm2d(8), 0
        self.norm.num_batches_tracked = None
        self.register_buffer("last", torch.zeros(()))

    @torch.compiler.disable
    def fidget(self, x):
        self.calls += 1 + random.random()
        self.last = torch.rand((), device=x.device)
        with torch.no_grad():
            self.norm.bias.add_(1)
            x.mul_(2)

    def forward(self, x):
        self.fidget(x)
        return self.norm(x)


@pytest.mark.parametrize("as_function", [False, True])
def test_it_leaves_no_trace(as_function):
    model, x = Restless().to(DEVICE), images().detach()
    gradient = model.norm.weight.grad = torch.ones(8, device=DEVICE)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state())), random.getstate()
    compiled = torch.compile(
        (lambda x: model(x)) if as_function else model,
        backend=schedulers.fuser.backend,
        options={"schedulers.force": True},
    )
    result = schedulers.verify(compiled, x)
    assert [(r.layer, r.ok) for r in result.regions] == [("norm", True)] * 2
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before[0], rtol=0, atol=0)
    assert (random.getstate(), model.calls, model.norm.bias.grad) == (before[1], 0, None)
    assert model.norm.weight.grad is gradient
    assert gradient.tolist() == [1] * 8
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Restless.forward)


@pytest.mark.slow
def test_the_regions_inside_an_output_layers_slabs_are_checked(monkeypatch):
    def loss(h, weight, labels):
        return torch.nn.functional.cross_entropy(h @ weight.T, labels)

    monkeypatch.setattr(slabs, "wanted_rows", lambda layer, card: 6)
    monkeypatch.setattr(slabs, "fewest_rows", lambda layer, card: 12)
    compiled = torch.compile(loss, **real())
    result = schedulers.verify(compiled, randn(15, 4), randn(19, 4), torch.randint(19, (15,), device=DEVICE))
    assert result.ok
    of_slabs = {r.op for r in result.regions if r.shape[-1] == 19 and r.shape[0] < 15}
    assert of_slabs == {"cross_entropy_backward"}  # one kernel gives a slab's loss and its gradient


def test_with_no_gpu_and_no_interpreter_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(stepping, "INTERPRETED", False)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        schedulers.verify(nn.LayerNorm(6), torch.randn(4, 6))


def excess(function, ours, *inputs):
    graph = make_fx(lambda *given: [function(*given)])(*inputs).graph
    reference = Reference(graph.find_nodes(op="placeholder"), graph.output_node().all_input_nodes)
    return worst_errors(reference, inputs, [ours]).excess


def test_a_relu_that_flips_at_zero_is_no_fault_but_one_that_flips_elsewhere_is():
    def masked(x, shift, dy):
        return torch.where(x * 3 - shift > 0, dy, 0)

    x, dy = torch.randn(2, 1000)
    shift = torch.randn(1000)
    shift[0] = x[0] * 3
    for place, is_wrong in ((0, False), (1, True)):
        # Another rounding may give the side that neither eager nor float64 does.
        ours = masked(x, shift, dy)
        ours[place] = dy[place] - masked(x.double(), shift.double(), dy)[place]
        assert (excess(masked, ours, x, shift, dy) > 1) == is_wrong


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_faults_of_each_kind_count_and_one_rounding_does_not(dtype):
    def centred(x):
        return x - x.mean(1, keepdim=True)

    x = torch.randn(300, 300).to(dtype)
    x[0, 0] = torch.inf
    right = centred(x.double()).to(dtype)
    one = torch.zeros_like(right, dtype=torch.bool)
    one[5, 5] = True
    assert excess(centred, right, x) <= 1
    for wrong in (right * 1.02, right + one, right.masked_fill(one, torch.nan), right.nan_to_num(0)):
        assert excess(centred, wrong, x) > 1


def test_one_wrong_index_counts():
    x = torch.randn(300, 20)
    ours = x.argmax(1)
    assert excess(lambda x: x.argmax(1), ours, x) == 0
    ours[7] += 1
    assert excess(lambda x: x.argmax(1), ours, x) > 1


def test_the_table_groups_layers_and_keeps_names_as_text():
    def region(layer, ok):
        return RegionCheck(layer, "softmax", (4, 6), "model.py:3", 1e-7 if ok else 0.1, 2e-7, ok)

    names = {"h.0.gate": True, "h.1.gate": False, "h.2.gate": True, "relu": False, "<b>\x1b[2J": True}
    result = Verification([region(*each) for each in names.items()])
    rows = [line.split()[:2] for line in str(result).splitlines() if "model.py:3" in line]
    assert rows == [["h.1.gate", "1"], ["relu", "1"], ["h.*.gate", "2"], ["<b>\\x1b[2J", "1"]]
    assert result.exclude == ["h.1.gate", "[r]elu"]  # "relu" would be the stage
    assert "&lt;b&gt;\\x1b[2J" in result._repr_html_()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dropout_and_turned_layouts_pass_on_a_gpu(dtype):
    layers = nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Dropout(0.3)
    model = nn.Sequential(*layers, nn.LayerNorm(28), nn.Linear(28, 28)).cuda()
    compiled = torch.compile(model, backend=schedulers.fuser.backend, options={"schedulers.force": True})
    state = torch.cuda.get_rng_state()
    with torch.autocast("cuda", dtype):
        result = schedulers.verify(
            compiled, torch.ones(16, 32, 32, 32, device="cuda").cumsum(3).cumsum(0).sin()
        )
    assert result.ok, result
    assert len(result.regions) >= 4
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_it_says_when_parts_were_not_compiled_and_names_the_rest_as_in_a_whole_model():
    class Centre(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True)

    class Partly(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.skipped, self.centre = torch.compiler.disable(Centre()), Centre()

        def forward(self, x):
            for layer in (self.skipped, self.centre):  # with a break in a loop, Dynamo skips this function
                x = layer(x)
            return x

    x = randn(4, 6, grad=False)
    with schedulers.fuser.report() as report:
        result = schedulers.verify(Partly(), x)
    assert {each.layer for each in (*result.regions, *report.decisions)} == {"centre"}
    assert "was not checked" in repr(result)
    assert not schedulers.verify(Centre(), x).in_parts
