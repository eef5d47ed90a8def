"""What is taken and what is left, and that the results stay."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import nn
from torch.testing import assert_close

from schedulers import fuser
from schedulers.fuser import policy
from tests.conftest import DEVICE, HAS_GPU
from tests.schedulers.fuser.support import decisions, images, rewriting


def norm(x):
    return F.batch_norm(x, None, None, training=True)


def statements(x, r):
    y = norm(x)
    y.add_(r)
    y.relu_()
    return y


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
    view = x[0]
    y = norm(x)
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


def doubled(x, r):
    y = norm(x)
    return y + y


def special_method(x, r):
    y = norm(x)
    return y.__rsub__(1), y.relu()


CASES = {
    "residual first": (lambda x, r: F.silu(r + norm(x)), ("add", "silu"), ""),
    "keywords": (lambda x, r: F.gelu(torch.add(input=norm(x), other=r)), ("add", "gelu"), ""),
    "builtin": (
        lambda x, r: torch.relu_(torch.batch_norm(x, r[0, :, 0, 0], None, None, None, True, 0.1, 0.5, False)),
        ("relu",),
        "",
    ),
    "hardswish": (lambda x, r: F.hardswish(norm(x) + r, inplace=True), ("add", "hardswish"), ""),
    "relu6": (lambda x, r: F.hardtanh(norm(x) + r, 0.0, 6.0, True), ("add", "relu6"), ""),
    "statements": (statements, ("add", "relu"), ""),
    "tanh gelu": (lambda x, r: F.gelu(norm(x), approximate="tanh"), (), ""),
    "another user": (shared, (), "another user"),
    "another user of the sum": (shared_sum, ("add",), "another user"),
    "written through a view": (written_through_a_view, (), "another user"),
    "a special method is no write": (special_method, (), "another user"),
    "broadcast": (lambda x, r: norm(x) + r[:1], (), "same shape"),
    "number": (lambda x, r: norm(x) + 3, (), "same shape"),
    "doubled": (doubled, (), "no residual"),
    "alpha": (lambda x, r: torch.add(norm(x), r, alpha=2), (), "alpha"),
    "into the residual": (lambda x, r: r.add_(norm(x)), (), "writes into the residual"),
    "input changed": (input_changed_between, (), "comes between"),
    "residual changed": (residual_changed_between, ("add",), "comes between"),
    "statistics read": (statistics_read_between, (), "comes between"),
    "mode changed": (mode_changed_between, (), "side effects"),
}


@pytest.mark.parametrize(("function", "fused", "reason"), CASES.values(), ids=CASES)
def test_only_what_changes_no_result_is_fused(function, fused, reason):
    ours = [images(), images()]
    theirs = [tensor.clone() for tensor in ours]
    with fuser.report() as report:
        result = torch.compile(function, backend=rewriting(lambda module, _: module), fullgraph=True)(*ours)
    (decision,) = report.decisions
    assert (decision.taken, decision.fused) == (True, fused)
    assert reason in decision.reason
    assert_close((result, ours), (function(*theirs), theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "layout", "reason"),
    [
        (lambda: nn.BatchNorm2d(8).eval(), torch.channels_last, "eval mode"),
        (lambda: LayerNorm2d(8), torch.channels_last, "reads a row once"),
        (lambda: nn.RMSNorm(4), torch.contiguous_format, "reads a row once"),
        (lambda: nn.GroupNorm(2, 8), torch.contiguous_format, "contiguous rows"),
        (lambda: nn.InstanceNorm2d(8, track_running_stats=True), torch.channels_last, "running statistics"),
        (lambda: nn.InstanceNorm2d(8), torch.channels_last, "other strides"),
        (lambda: torch.vmap(lambda x: F.group_norm(x, 2)), torch.channels_last, "torch.func"),
    ],
)
def test_what_is_left_has_its_reason(make, layout, reason, monkeypatch):
    unable = policy._unable  # so that a CPU tensor is judged as a GPU's is
    monkeypatch.setattr(policy, "_unable", lambda chain, _: unable(chain, policy.Settings(force=True)))
    module = make()
    module = module.to(DEVICE) if isinstance(module, nn.Module) else module
    (decision,) = decisions(module, images(layout=layout), force=False)
    assert not decision.taken
    assert reason in decision.reason
    assert decision.params is None


def test_the_cpu_and_empty_inputs_are_left():
    (decision,) = decisions(norm, images().cpu(), force=False)
    assert (decision.taken, decision.reason) == (False, "it is on the CPU")
    assert "empty" in decisions(norm, images(0))[0].reason


@pytest.mark.skipif(HAS_GPU, reason="the types are those of autocast on the CPU")
def test_a_result_that_autocast_would_narrow_is_written_narrow():
    graphs = []
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))
    with torch.autocast("cpu", torch.float16):
        x = images(layout=torch.contiguous_format)
        y = torch.compile(model, backend=rewriting(lambda module, _: graphs.append(module) or module))(x)
        assert_close(y, model(x), rtol=2e-3, atol=2e-3)
    (fused,) = graphs[0].graph.find_nodes(
        op="call_function", target=torch.ops.schedulers_fuser.fused_norm.default
    )
    assert torch.float16 in fused.args


def test_the_report_names_the_layer_and_its_params():
    model = nn.Sequential(nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), nn.BatchNorm2d(8).eval()).to(DEVICE)
    taken, left = found = decisions(model, images())
    assert str(fuser.Report(found)).splitlines() == [
        "taken 0.0: batch_norm + relu 3×8×4×4",
        f"      forward: {taken.params}",
        f"      backward: {taken.backward_params}",
        "left  1: batch_norm 3×8×4×4",
        f"      {left.reason}",
        "1 taken, 1 left",
    ]
