"""What a region takes in, and that the results stay."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import schedulers
from schedulers.fuser import pipeline
from schedulers.fuser.lower import region_op
from schedulers.fuser.partition import policy
from schedulers.fuser.regions import growth
from schedulers.fuser.settings import Settings
from shmoo.backend_bench.regions.definitions import CASES
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_all_taken, checked, decisions, fast, images, randn

SUITE = {name.partition("/")[0]: case for name, case in CASES.items() if not case.region.drops}
del SUITE["cross_entropy_even"], SUITE["group_norm_contiguous"]  # their twins are enough here


@pytest.mark.parametrize("case", SUITE.values(), ids=SUITE)
def test_the_suite_of_regions(case):
    inputs = [
        x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in case.inputs(DEVICE, tiny=True)
    ]
    assert_all_taken(checked(case.function, *inputs))


def norm(x):
    return F.batch_norm(x, None, None, training=True)


def statements(x, r):
    y = norm(x)
    y.add_(r)
    y.relu_()
    return y


def relu_as_a_statement(x, r):
    y = norm(x)
    y.relu_()
    return y * r


def relu_under_a_view(x, r):
    y = norm(x)
    view = y[0]
    y.relu_()
    return view * r


def shared(x, r):
    y = norm(x)
    return y.relu(), y


def shared_sum(x, r):
    y = norm(x) + r
    return y.relu(), y


def written_through_a_view(x, r):
    y = norm(x)
    y[0].zero_()
    return y.relu()


def input_changed_between(x, r):
    view = r[0]
    y = norm(r + x)
    view.mul_(2)
    return y + r


def residual_changed_between(x, r):
    y = norm(x) + r
    r.mul_(2)
    return y.relu()


def statistics_read_between(x, r):
    mean, var = x.new_zeros(8), x.new_ones(8)
    y = F.batch_norm(x, mean, var, training=True)
    return y + r * mean[:, None, None]


def mode_changed_between(x, r):
    y = norm(x)
    with torch.no_grad():
        return y.relu()


WRITES = {
    "builtin": lambda x, r: torch.relu_(
        torch.batch_norm(x, r[0, :, 0, 0], None, None, None, True, 0.1, 0.5, False)
    ),
    "hardswish": lambda x, r: F.hardswish(4 * norm(x) + r, inplace=True),
    "relu6": lambda x, r: F.hardtanh(4 * norm(x) + r, 0.0, 6.0, True),
    "alpha": lambda x, r: torch.add(input=norm(x), other=r[:1], alpha=2),
    "into the residual": lambda x, r: r.add_(norm(x).detach()),
    **{
        function.__name__: function
        for function in (
            *(statements, relu_as_a_statement, relu_under_a_view, shared, shared_sum, written_through_a_view),
            *(input_changed_between, residual_changed_between, statistics_read_between, mode_changed_between),
        )
    },
}


@pytest.mark.parametrize("function", WRITES.values(), ids=WRITES)
def test_writes_and_shared_results(function):
    assert_all_taken(checked(function, images(), images().detach(), widen=True))


def average_in_place(x, average):
    average.mul_(0.9).add_(x.mean(0), alpha=0.1)
    return x.amax(0)


def old_average_used_later(x, average):
    old = average.clone()
    average.copy_(0.5 * average + x.mean(0))
    return x.amax(0), old.sinh()


def old_average_used_by_every_row(x, average):
    y = (x - average) * x.amax(0)
    average.copy_(0.5 * average + x.mean(0))
    return y


def average_overwritten(x, average):
    y = x - x.amax(0) * average
    average.copy_(x.mean(0))
    return y


def average_in_a_slice(x, average):
    average[:3].add_(x[:, :3].mean(0))
    return x[:, :3].amax(0)


@pytest.mark.parametrize(
    "function",
    [
        average_in_place,
        old_average_used_later,
        old_average_used_by_every_row,
        average_overwritten,
        average_in_a_slice,
    ],
)
def test_an_input_that_is_updated_from_a_reduction(function):
    assert_all_taken(checked(function, randn(40, 6, grad=False), randn(6, grad=False), widen=True))


def test_a_region_is_one_op_with_its_neighbours():
    def add_norm(x, residual, weight):
        total = x + residual
        return F.silu(total * total.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * weight), total

    graphs, inputs = [], (randn(5, 24, grad=False), randn(5, 24, grad=False), randn(24, grad=False))
    (decision,) = checked(add_norm, *inputs, **fast(graphs))
    assert {"add", "silu"} <= set(decision.fused)
    ops = {str(node.target) for node in graphs[0].graph.nodes if node.op == "call_function"}
    assert ops == {"schedulers.region.default", "<built-in function getitem>"}


def test_an_unknown_op_ends_the_region():
    first, scan, second = checked(lambda x: (x - x.mean(1, True)).cumsum(1).amax(1), randn(5, 7, grad=False))
    assert (first.taken, scan.taken, second.taken) == (True, False, True)
    assert "cumsum" not in first.fused + second.fused


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: randn(0, 4), "empty"),
        (lambda: randn(4, 1), "one element"),
        (lambda: randn(4, 3, dtype=torch.complex64, grad=False), "complex64"),
    ],
)
def test_what_no_kernel_can_run_is_left_with_its_reason(make, reason):
    (decision,) = decisions(lambda x: x.sum(1), make())
    assert (decision.taken, decision.params) == (False, None)
    assert reason in decision.reason


def test_the_cpu_is_left_unless_forced():
    found = decisions(norm, images().detach().cpu(), force=False)
    assert [(decision.taken, decision.reason) for decision in found] == [(False, "it is on the CPU")]


def test_dropout_compares_its_random_numbers_unrounded_as_inductor_does(monkeypatch):
    monkeypatch.setattr(growth._Growth, "_draws_as_inductor_does", lambda *_: True)  # as on a GPU
    x = torch.empty(4, 32, dtype=torch.bfloat16, requires_grad=True)
    forward, _ = schedulers.capture(lambda x: F.layer_norm(F.dropout(x, 0.3), (32,)), x, force=True)
    values = forward.fusion.values
    assert [value.op for value in values if any(arg.op == "random" for arg in value.args)] == ["lt"]


def test_a_region_reads_what_inductors_reduction_stores_anyway(monkeypatch):
    """Triton 3.6 cannot compile some of Inductor's batch norms if they must also store the variance."""

    def squeezed(x):
        y = F.silu(norm(x))
        return y * y.mean((2, 3), keepdim=True)

    monkeypatch.setattr(policy, "unable", lambda seed, _: "left" if "var_mean" in seed.name else None)
    graphs = []
    checked(squeezed, images(), **fast(graphs))
    first = next(node for node in graphs[0].graph.nodes if node.target is region_op.REGION)
    assert torch.ops.aten.rsqrt.default in [node.target for node in first.all_input_nodes]


@pytest.mark.parametrize("setting", [{"stream": 1}, {"mempool": (0, 1), "mempool_device": 0}], ids=str)
def test_a_region_stays_on_one_stream_and_in_one_pool(setting):
    def function(x):
        with torch.fx.traceback.annotate(setting):  # as Dynamo marks what runs in such a block
            early = x.sin()
        total = (early * x).sum(1)
        with torch.fx.traceback.annotate(setting):
            return total.cos()

    (decision,) = decisions(function, randn(4, 6, grad=False))
    assert (decision.taken, decision.fused) == (True, ("mul",))


def test_a_region_does_not_reach_across_a_wait_for_another_stream():
    def function(x):
        early = x.sin()
        torch.ops.streams.wait_event(0, 1)
        return (early * x).sum(1)

    graph = make_fx(function, tracing_mode="fake")(randn(4, 6, grad=False)).graph
    ((decision, *_),) = pipeline.after_autograd(graph, Settings(force=True)).findings
    assert decision.taken
    assert graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)


def test_a_slice_that_comes_just_after_the_last_input_is_read():
    def function(x, y):
        total = y.sum(1)
        late = x.cumsum(1)[:, 1:]
        return total * late[:, 0], (y * late).sum(1)

    checked(function, randn(4, 7, grad=False), randn(4, 6, grad=False))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="stock torch.compile refuses it too")
def test_a_fractional_factor_of_integers_is_cut_down():
    whole = torch.arange(12, device=DEVICE).view(3, 4)
    assert_all_taken(checked(lambda k: torch.addcmul(k, k, k, value=2.5).sum(1), whole))


def test_regions_that_differ_only_in_their_inputs_types_get_their_own_kernels():
    for dtype in (torch.float64, torch.bfloat16):
        torch.compiler.reset()
        assert_all_taken(
            checked(lambda x: (x - x.amin(1, True)).isnan(), randn(2, 8, dtype=dtype, grad=False))
        )
