"""The output layer in slabs, against eager in float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import schedulers
from heuristics import slabs
from schedulers import fuser
from schedulers.fuser.lower.region_op import regions_in
from schedulers.fuser.output_layer import slab_op
from schedulers.torch_internals import nested_graphs
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_near, assert_same_step, fast, randn, real, step

BATCH, LENGTH, DEPTH, WORDS, SLAB = 2, 7, 8, 19, 5
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "wanted_rows", lambda layer, card: SLAB)
    monkeypatch.setattr(slabs, "fewest_rows", lambda layer, card: 2 * SLAB)


@pytest.fixture
def parts(monkeypatch):
    """A slab's graphs run op by op, as `fast` runs the others."""
    modules = []

    def code_of(lowered):
        modules.append(lowered.orig_gm)
        return str(len(modules) - 1)

    monkeypatch.setattr(nested_graphs, "code_of", code_of)
    monkeypatch.setattr(nested_graphs, "load", lambda code: lambda given: modules[int(code)](*given))
    yield modules
    slab_op._parts.cache_clear()


def inputs(length=LENGTH, dtype=torch.float32, batch=BATCH):
    labels = torch.randint(WORDS, (batch, length), device=DEVICE)
    return randn(batch, length, DEPTH, dtype=dtype), randn(WORDS, DEPTH, dtype=dtype), labels


def entropy_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def plain(h, w, y):
    return entropy_of(F.linear(h, w), y)


def as_transformers(h, w, y):
    y = F.pad(y, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(F.linear(h, w).view(-1, WORDS), y.view(-1), reduction="sum") / (y >= 0).sum()


def capped_and_shifted(h, w, y):
    logits = torch.tanh(F.linear(h, w, w[:, 0] * 2) / 3) * 3
    shifted = logits[..., :-1, :].contiguous().view(-1, WORDS)
    return F.cross_entropy(shifted, y[..., 1:].reshape(-1)) + 0.1 * logits.logsumexp(-1).pow(2).mean()


def classes_second(h, w, y):
    weights = F.pad(w[:, 1].detach().abs(), (0, 5))
    return F.cross_entropy((h @ F.pad(w.T, (0, 5))).transpose(1, 2), y, weights, label_smoothing=0.1)


def policy(h, w, y):
    """A row's gradient depends on its own logits, and on numbers of its sequence."""
    logs = (F.linear(h, w)[:, 1:-1] / 0.7).log_softmax(-1)
    ratio = (logs.gather(-1, y[:, 2:, None]).squeeze(-1) + 3).exp()
    advantage, mask = y[:, :1] - 9.5, y[:, 2:] % 4 > 0
    entropy = -(logs.exp() * logs).sum(-1)
    each = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.1 * entropy
    return ((each * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean(), entropy.detach(), logs.argmax(-1)


def teacher_too(h, w, y):
    teacher = F.linear(h.detach().sin(), w.detach().flip(0))
    return F.kl_div(F.linear(h, w).log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def stacked(h, w, y):
    student, teacher = F.linear(h, w).log_softmax(-1), F.linear(h.detach().sin(), w.detach()).log_softmax(-1)
    return F.kl_div(torch.stack([student, teacher]).logsumexp(0), student, reduction="sum", log_target=True)


def tied(h, w, y):
    return plain(h + F.embedding(y.flip(1), w), w, y).exp()


def frozen(h, w, y):
    return plain(h, w.detach(), y), h * 2


def only_the_weight(h, w, y):
    logits = F.linear(h.detach(), w)[..., : WORDS - 2] * w[0, 0]
    return entropy_of(logits, y % (WORDS - 2))


def by_number(h, w, y):
    logs = F.linear(h, w).flatten(0, 1).log_softmax(-1)
    return -logs[torch.arange(len(logs), device=DEVICE), y.flatten()].mean() + logs.square().mean()


def hinge(h, w, y):
    logits = F.linear(h, w).tanh()
    return (logits.amax(-1) - (logits * F.one_hot(y, WORDS)).sum(-1)).mean() + logits.topk(3).values.mean()


def by_einsum(h, w, y):
    return entropy_of(torch.einsum("btd,vd->btv", h, w), y)


def frozen_after_a_slice(h, w, y):
    return entropy_of(F.linear(h[:, 1:], w.detach()), y[:, 1:])


def adapted(h, w, y):
    """As LoRA does it."""
    return entropy_of(F.linear(h, w.detach()) + F.linear(h[..., :4].sin(), w[:, :4] * 2) * 0.5, y)


def two_heads(h, w, y):
    logits = F.linear(h, w).masked_fill(torch.arange(WORDS, device=DEVICE) > 16, -torch.inf) / (
        1 + y[..., None]
    )
    accuracy = (logits.argmax(-1) == y).float().mean()
    return entropy_of(logits, y % 16) + plain(h.cos(), w, y), accuracy, logits.detach().amax()


def all_ignored(h, w, y):
    return plain(h, w, y * 0 - 100)


def compiled(function, *arguments, tolerance=1e-4, **how):
    with fuser.report() as report:
        function_ = torch.compile(function, fullgraph=True, **how or fast())
        assert_same_step(function_, function, *arguments, tolerance=tolerance, widen=True)
    return report


def in_slabs(report):
    return any(change.stage == "output_layer" for change in report.changes)


def reasons(report):
    return " ".join(decision.reason for decision in report.decisions if "slabs" in decision.reason)


OTHERS = [as_transformers, classes_second, stacked, frozen, only_the_weight, by_number, hinge, all_ignored]
OTHERS += [by_einsum, frozen_after_a_slice, adapted, two_heads]


@pytest.mark.parametrize(
    "loss", [tied, capped_and_shifted, policy, teacher_too, *(pytest.param(f, marks=slow) for f in OTHERS)]
)
def test_a_loss_runs_in_slabs_and_no_graph_has_the_whole_logits(loss, parts):
    graphs = []
    report = compiled(loss, *inputs(), **fast(graphs))
    assert in_slabs(report), reasons(report)
    shapes = {tuple(getattr(n.meta.get("val"), "shape", ())) for graph in graphs for n in graph.graph.nodes}
    assert not {(BATCH, LENGTH, WORDS), (BATCH * LENGTH, WORDS)} & shapes
    assert "schedulers.region" in parts[-1].code


def capped_with_a_shift_for_each_word(h, w, y):
    return entropy_of(F.linear(h, w).tanh() * 3 + w[:, 0].detach(), y)


@pytest.mark.parametrize(
    ("loss", "kernels"),
    [
        (capped_with_a_shift_for_each_word, [0, 1]),
        pytest.param(as_transformers, [0, 1], marks=slow),
        pytest.param(lambda h, w, y: entropy_of(x := F.linear(h, w), x.argmax(-1)), [1, 1], marks=slow),
    ],
)
def test_one_kernel_reads_the_logits_if_what_it_looks_up_can_be_copied_first(loss, kernels, parts):
    assert in_slabs(compiled(loss, *inputs(10)))
    assert [len(regions_in(part.graph)) for part in parts] == kernels


def test_lengths_may_change_and_short_ones_get_a_graph_with_no_slabs(parts):
    graphs = []
    function = torch.compile(capped_and_shifted, dynamic=True, fullgraph=True, **fast(graphs))
    for batch, length in [(2, 8), (3, 11), (2, 5), (2, 3)]:
        assert_same_step(function, capped_and_shifted, *inputs(length, batch=batch), widen=True)
    assert ["output_layer" in graph.code for graph in graphs] == [True, False, False, False]


@slow
@pytest.mark.parametrize("batch", [1, 2])
def test_a_given_teacher_is_read_in_slabs_and_left_as_it_was(batch, parts):
    def distilled(h, w, y, teacher):
        student = F.linear(h, w)[:, :-1].log_softmax(-1)
        return F.kl_div(student, teacher[:, :-1].softmax(-1), reduction="sum") + (student.exp() ** 2).mean()

    teacher = randn(batch, 12, WORDS, grad=False)
    assert in_slabs(compiled(distilled, *inputs(12, batch=batch), teacher, **fast(), dynamic=batch > 1))


def test_with_no_gradient_any_number_for_each_row_may_be_returned(parts):
    def scores(h, w, y):
        return F.linear(h, w)[:, :-1].log_softmax(-1).gather(-1, y[:, 1:, None])

    with torch.no_grad():
        assert in_slabs(compiled(scores, *inputs(10)))


@torch._functorch.config.patch(donated_buffer=False)  # `fast` compiles backward before it knows
def test_backward_can_run_twice_with_other_scales(parts):
    h, w, y = inputs()
    losses = torch.compile(plain, **fast())(h, w, y), plain(h, w, y)
    assert parts
    for scale in (3.0, -0.5):
        assert_near(*(torch.autograd.grad(loss * scale, (h, w), retain_graph=True) for loss in losses), 1e-5)


def test_fp16_gradients_do_not_underflow_before_the_loss_is_scaled(parts):
    def small(h, w, y):
        return entropy_of(F.linear(h, w).float(), y) / 2**22

    h, w, y = inputs(dtype=torch.float16)
    found = torch.autograd.grad(torch.compile(small, **fast())(h, w, y) * 2**24, (h, w))
    assert parts
    assert_near(found, torch.autograd.grad(plain(h.double(), w.double(), y) * 4, (h, w)), 3e-3)


@slow
def test_under_autocast_a_weight_gets_its_gradient_in_fp32(parts):
    def mixed(h, w, y):
        with torch.autocast(DEVICE, torch.float16):
            return entropy_of(F.linear(h, w, w[:, 0]).float(), y)

    arguments = inputs()
    found, expected = step(torch.compile(mixed, **fast()), *arguments), step(mixed, *arguments)
    assert parts
    assert [t.dtype for t in found] == [t.dtype for t in expected]
    assert_near(found, expected, 3e-3)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


def returned(h, w, y):
    logits = F.linear(h, w)
    return entropy_of(logits, y), logits.detach()


def preference(h, w, y):
    scores = F.linear(h, w).log_softmax(-1).gather(-1, y[..., None]).sum((1, 2))
    return F.logsigmoid(scores - 1).mean()


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (returned, "returns the logits"),
        (preference, "depends on the logits of other rows"),
        (lambda h, w, y: F.linear(h, w).logsumexp(-1), "does not end as one number"),
        (lambda h, w, y: entropy_of(Clipped.apply(F.linear(h, w)), y), "not proportional"),
        (lambda h, w, y: F.linear(h, w).softmax(-1).cumsum(1).sum(), "cumsum reads the logits, and"),
        (lambda h, w, y: checkpoint(plain, h, w, y, use_reentrant=False), "inside a checkpoint"),
        (lambda h, w, y: plain(h[:, :4].clone(), w, y[:, :4]), "fewer than 10 rows"),
    ],
)
def test_the_report_says_why_the_logits_stay_whole(loss, reason):
    report = compiled(loss, *inputs(), **fast(exclude=["regions", "last_passes"]))
    assert not in_slabs(report)
    assert reason in reasons(report)


@slow
@pytest.mark.parametrize("length", [7, 10], ids=["uneven slabs", "equal slabs"])
def test_inductors_own_code_runs_the_slabs_also_from_its_cache(length):
    arguments, reports = inputs(length), []
    for _ in range(2):
        torch.compiler.reset()
        slab_op._parts.cache_clear()
        reports.append(compiled(capped_and_shifted, *arguments, **real()))
    assert in_slabs(reports[0])
    assert str(reports[0]) == str(reports[1])


@slow
def test_verify_and_capture_reach_the_regions_of_a_slab():
    arguments = inputs()
    plans = schedulers.capture(plain, *arguments, force=True)
    assert any((plan.problem.keep_size, plan.problem.reduce_size) == (SLAB, WORDS) for plan in plans)
    verification = schedulers.verify(plain, *arguments)
    assert verification.ok
    assert verification.regions


STEPS = [
    lambda x, y: (x.tanh() * 2, y),
    lambda x, y: (x[:, 1:], y[:, :-1]),
    lambda x, y: (x[-2:].contiguous(), y[-2:]),
    lambda x, y: (x - x.mean(-1, keepdim=True), y),
    lambda x, y: (x * (y[:, :1, None] % 3 + 1), y),
    lambda x, y: (x.transpose(1, 2).log_softmax(1).transpose(1, 2), y),
    lambda x, y: (x.reshape(1, -1, x.shape[-1]), y.reshape(1, -1)),
    lambda x, y: (torch.cat([x[..., 3:], x[..., :3].sin()], -1), y),
    lambda x, y: (x + x[..., 2:3] * x.var(-1, keepdim=True), y),
    lambda x, y: (F.pad(x, (1, 2)).cumsum(-1) / 4, y),
]
MIXING = [
    lambda x, y: (x.transpose(0, 1), y.T),
    lambda x, y: (x - x.mean(1, keepdim=True).detach(), y),
    lambda x, y: (x.roll(1, 1), y),
    lambda x, y: (x[:, ::2], y[:, ::2]),
]
ENDS = [
    entropy_of,
    lambda x, y: (x.logsumexp(-1) * y).square().sum(1).mean(),
    lambda x, y: x.softmax(-1).sum((0, 1)).detach().square().sum() + entropy_of(x, y),
    lambda x, y: F.binary_cross_entropy_with_logits(x, (y[..., None] > 9).to(x.dtype).expand_as(x)),
]


@slow
@pytest.mark.parametrize("seed", range(30))
def test_any_maths_on_the_logits_is_right_whether_or_not_it_runs_in_slabs(seed, parts):
    draw = random.Random(seed)
    chosen = [(draw.choices(STEPS, k=2), draw.choice(ENDS)) for _ in range(1 + seed % 2)]
    if mixes := seed % 5 == 0:
        chosen[0][0].insert(0, draw.choice(MIXING))

    def loss(h, w, y):
        logits, total = F.linear(h, w), 0
        for steps, end in chosen:
            x, labels = logits, y
            for each in steps:
                x, labels = each(x, labels)
            total = total + end(x, labels)
        return total

    how = fast(exclude=["regions", "last_passes"]) | {"dynamic": seed % 3 == 0}
    report = compiled(loss, *inputs(batch=3), tolerance=1e-3, **how)
    assert mixes or parts, reasons(report)
