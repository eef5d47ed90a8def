"""Random mixes of losses give eager's results and gradients. `PROPERTY_EXAMPLES` says how many."""

import os
from random import Random

import torch
import torch.nn.functional as F

from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_near, fast, randn, step

EXAMPLES, FIRST = int(os.environ.get("PROPERTY_EXAMPLES", "24")), int(os.environ.get("PROPERTY_SEED", "0"))

LOGITS = [
    "{}",
    "{} / 0.7",
    "{} * 0.5",
    "{} * -1.5",
    "{} / heat",
    "({} / 3).tanh() * 3",
    "{}.masked_fill(~allowed, -1e9)",
    "{} + weight",
]
LOGS = ["{0}.log_softmax(d)", "({0} - {0}.logsumexp(d, True))", "{0}.softmax(d).log_softmax(d)"]
PROBABILITIES = ["{0}.softmax(d)", "{0}.log_softmax(d).exp()", "({0} - {0}.logsumexp(d, True)).exp()"]
TERMS = [
    "(p * logp).sum(d)",
    "(q * logp).mean(d)",
    "(p * (logp - logq)).sum(d)",
    "F.kl_div(logp, q, reduction='none').sum(d)",
    "F.kl_div(logp, logq, reduction='sum', log_target=True)",
    "(p * weight).sum(d)",
    "(p * t).sum(d).square()",
    "logp.where(allowed, 0).mul(q).sum(d)",
    "(p * logp).where(heat > 1, 0).sum(d)",
    "(p * logp).masked_fill(~allowed, 0.5).sum(d)",
    "(p * p).sum(d)",
    "(p - q).abs().sum(d)",
    "logp.gather(d, target).squeeze(d)",
    "p.gather(d, target).squeeze(d)",
    "a.logsumexp(d).square()",
    "torch.stack([logp, logq]).logsumexp(0).mul(p).sum(d)",
    "torch.stack([p, q], -1).amax(-1).sum(d)",
    "(p * logp).flatten(0, 1).sum(-1).sum()",
    "p.topk(3, d)[0].square().sum(d)",
    "logq.gather(d, a.topk(2, d)[1]).sum(d)",
    "(p * logp).sum(d).detach()",
]


def source_of(random):
    def one(choices, name):
        return random.choice(choices).format(name)

    terms = random.sample(TERMS, random.randint(1, 3))
    total = " + ".join(f"({term}).sum() * {n + 0.5}" for n, term in enumerate(terms))
    return f"""def loss(x, t, weight, heat, allowed, target):
        a, b = {one(LOGITS, "x")}, {one(LOGITS, "t")}
        logp, logq = {one(LOGS, "a")}, {one(LOGS, "b")}
        p, q = {one(PROBABILITIES, "a")}, {one(PROBABILITIES, "b")}
        return {random.choice([total, ", ".join(terms)])}"""


def inputs_of(random, dim):
    shape = [3, 4, 5]
    shape[dim] = random.choice([8, 19])
    rows = [1 if axis == dim else n for axis, n in enumerate(shape)]
    weight = randn(*(n if axis == dim else 1 for axis, n in enumerate(shape)), grad=random.random() < 0.3)
    allowed, target = randn(*shape) > -1, torch.randint(shape[dim], rows, device=DEVICE)
    allowed = allowed.scatter(dim, target, True).index_fill(dim, torch.arange(3, device=DEVICE), True)
    teacher, heat = randn(*shape, grad=random.random() < 0.3), randn(*rows, grad=False).abs() + 0.5
    return randn(*shape), teacher, weight, heat, allowed, target


def test_random_losses():
    for seed in range(FIRST, FIRST + EXAMPLES // 4):
        random, _ = Random(seed), torch.manual_seed(seed)
        source, dim = source_of(random), random.choice([2, 2, 2, 1])
        scope = {"torch": torch, "F": F, "d": dim}
        exec(source, scope)
        inputs, dynamic = inputs_of(random, dim), random.random() < 0.2
        torch.compiler.reset()
        try:
            found = step(torch.compile(scope["loss"], fullgraph=True, dynamic=dynamic, **fast()), *inputs)
            exact, eager = step(scope["loss"], *inputs, widen=True), step(scope["loss"], *inputs)
            for ours, right, plain in zip(found, exact, eager, strict=True):
                # Beside masks of -1e9, eager's own result may be far from the exact one.
                if torch.allclose(plain.double(), right.double(), rtol=1e-4, atol=1e-4):
                    assert_near([ours], [right], 2e-4)
        except Exception as error:
            raise AssertionError(f"seed {seed}, dim {dim}, dynamic {dynamic}:\n{source}") from error
