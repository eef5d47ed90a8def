"""Losses over a vocabulary read the logits once in the forward, and once in backward."""

from math import inf

import pytest
import torch
import torch.nn.functional as F

from shmoo.backend_bench.regions.language import losses
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import checked, fast, randn, real

SHAPE = (2, 3, 37)


def reverse_divergence(x, teacher, labels):
    ours, theirs = x.log_softmax(-1), teacher.log_softmax(-1)
    return ((ours.exp() * (ours - theirs)).sum(-1) * (labels > 5)).sum()


def divergence_from_probabilities(x, teacher, labels):
    return F.kl_div(x.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1)


def entropy_by_logsumexp(x, teacher, labels):
    return x.logsumexp(-1) - (x.softmax(-1) * x).sum(-1)


def masked_distillation(x, teacher, labels):
    logs = x - x.logsumexp(-1, keepdim=True)
    return (teacher.softmax(-1) * logs).masked_fill(x.isinf(), 0).sum(-1).mean()


def a_mix(x, teacher, labels):
    x = (torch.tanh(x / 5) * 5).flatten(0, 1)
    soft = F.cross_entropy(x / 2, (teacher / 2).softmax(-1).flatten(0, 1), label_smoothing=0.1)
    return soft + F.cross_entropy(x, labels.flatten(), label_smoothing=0.1)


def entropy_of_probabilities(x, teacher, labels):
    p = x.softmax(-1)
    return (p * p.log()).sum(-1)


def entropy_by_entr(x, teacher, labels):
    return torch.special.entr(x.softmax(-1)).sum(-1)


def temperature_of_each_row(x, teacher, labels):
    logs = (x / (teacher[..., :1].abs() + 0.5)).log_softmax(-1)
    return (logs.exp() * logs).sum(-1)


def categorical(x, teacher, labels):
    distribution = torch.distributions.Categorical(logits=x, validate_args=False)
    return distribution.log_prob(labels), distribution.entropy()


def shifted_distillation(x, teacher, labels):
    x, teacher = x[:, :-1], teacher[:, :-1]
    hard = F.cross_entropy(x.flatten(0, 1), labels[:, 1:].flatten())
    return hard + F.kl_div((x / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")


def chosen_probability(x, teacher, labels):
    return x.softmax(-1).gather(-1, labels[..., None])


ONE_READ = {
    "divergence": lambda x, teacher, labels: losses.kl_divergence(x, teacher),
    "soft_labels": lambda x, teacher, labels: losses.soft_labels(x, teacher),
    "smoothing": lambda x, teacher, labels: losses.label_smoothing(x, labels),
    "capped": lambda x, teacher, labels: losses.capped_z_loss(x, labels),
    "entropy": lambda x, teacher, labels: losses.log_probs_entropy(x, labels),
}
ONE_READ |= {
    function.__name__: function
    for function in (
        reverse_divergence,
        divergence_from_probabilities,
        entropy_by_logsumexp,
        masked_distillation,
        a_mix,
        chosen_probability,
        entropy_of_probabilities,
        entropy_by_entr,
        temperature_of_each_row,
        categorical,
        shifted_distillation,
    )
}


def inputs(shape=SHAPE):
    torch.manual_seed(0)
    return randn(*shape), randn(*shape, grad=False) * 2, torch.randint(shape[-1], shape[:-1], device=DEVICE)


def passes_and_saved(function, *arguments):
    """The passes of each kernel that reads logits, and how many large tensors autograd makes and saves."""
    plans, graphs = [], []
    checked(function, *arguments, widen=True, **fast(graphs, on_plan=plans.append))
    size = arguments[0].numel()
    saved = [node for node in graphs[0].graph.output_node().all_input_nodes if node.op != "placeholder"]
    large = [node for node in saved if node.meta["val"].numel() >= size]
    return [plan.problem.passes for plan in plans if plan.problem.input_bytes >= size], len(large)


@pytest.mark.parametrize("name", ONE_READ)
def test_one_read_each_way(name):
    assert passes_and_saved(ONE_READ[name], *inputs()) == ([1, 1], 0)


def test_jensen_shannon_reads_twice_in_the_forward():
    assert passes_and_saved(losses.jensen_shannon, *inputs()) == ([2, 1], 0)


def test_masked_logits_and_a_teacher_that_learns():
    x, teacher, labels = inputs()
    with torch.no_grad():
        x[..., :9], teacher[..., :9], teacher[0, 0, 20] = -inf, -inf, -inf
    checked(masked_distillation, x, teacher, labels, widen=True)
    x, teacher, labels = inputs()
    checked(reverse_divergence, x, teacher.requires_grad_(), labels, widen=True)


def test_changing_lengths():
    compiled = torch.compile(ONE_READ["soft_labels"], dynamic=True, **fast())
    for shape in (SHAPE, (3, 5, 41)):
        x, *rest = inputs(shape)
        found, right = (torch.autograd.grad(f(x, *rest), x) for f in (compiled, ONE_READ["soft_labels"]))
        torch.testing.assert_close(found, right)


def test_a_logsumexp_that_takes_a_softmaxs_results_keeps_its_infinities():
    def function(x):
        return (x / 0.7).logsumexp(-1), (x / 0.7).softmax(-1)[..., 0]

    x = inputs()[0].detach()
    x[0, 0], x[0, 1, 3], x[0, 2, :5], x[1, 0, 0] = -inf, inf, -inf, torch.nan
    checked(function, x, widen=True)


def test_a_gather_as_long_as_the_row():
    x, teacher, _ = inputs()
    checked(lambda x, order: x.log_softmax(-1).gather(-1, order).cumsum(-1), x, teacher.argsort(), widen=True)


def test_a_gather_from_a_mixture_of_softmaxes():
    def function(x, labels):
        return x.softmax(-1).mean(0, keepdim=True).gather(-1, labels[:1, :, None]).log()

    x, _, labels = inputs()
    checked(function, x, labels, widen=True)


@pytest.mark.parametrize("normalized", [torch.div, lambda terms, count: terms * (1 / count)])
def test_a_row_that_is_masked_whole_and_divided_by_its_count(normalized):
    def function(x, weights):
        terms = (x.log_softmax(-1) * weights).masked_fill(weights <= 0, 0)
        return normalized(terms, (weights > 0).sum(-1, keepdim=True)).nansum()

    x, weights, _ = inputs()
    weights[0, 0] = 0
    checked(function, x, weights, widen=True)


def test_the_logarithm_of_a_subnormal_probability():
    x, _, labels = inputs()
    with torch.no_grad():
        x[..., 0] = -90
    targets = F.one_hot(labels.clamp(min=1), SHAPE[-1]).float()
    checked(lambda x, targets: (targets * x.softmax(-1).log()).sum(), x, targets, widen=True)


@pytest.mark.slow
def test_a_stack_that_is_taken_apart_keeps_its_results_strides():
    def function(x, y):
        total = torch.stack([x.T, y.T]).sum(0)
        return total, total.as_strided((3, 3), (2, 1)) * 2, torch.view_as_complex(total).abs()

    x, y = randn(2, 12), randn(2, 12)
    torch.testing.assert_close(torch.compile(function, **real())(x, y), function(x, y), check_stride=True)
