"""A public pretrained language model. Real weights have outliers, which random ones lack."""

import copy
from functools import partial

import pytest
import torch

import schedulers
from tests.conftest import DEVICE

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def model():
    """In eval mode, so that dropout draws nothing."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager")
    return copy.deepcopy(loaded).to(DEVICE)  # in its file, a weight may lie at an odd address


@pytest.fixture(scope="module")
def batch():
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)("The cat sat on the mat.", return_tensors="pt")
    return {
        "input_ids": tokens.input_ids.to(DEVICE),
        "labels": tokens.input_ids.to(DEVICE),
        "use_cache": False,
    }


@pytest.fixture(autouse=True)
def _enabled():
    schedulers.enable(force=True)
    yield
    schedulers.disable()


def logits_and_gradients(model, forward, batch):
    model.zero_grad()
    output = forward(**batch)
    output.loss.backward()
    return {"logits": output.logits.detach()} | {name: p.grad for name, p in model.named_parameters()}


def in_float64(model, input_ids, labels, **rest):
    """The model's own loss would round the logits to float32."""
    output = model(input_ids, **rest)
    output.loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], labels[0, 1:])
    return output


def test_enable_gives_eagers_logits_and_gradients(model, batch):
    wide = copy.deepcopy(model).double()
    exact = logits_and_gradients(wide, partial(in_float64, wide), batch)
    eager = logits_and_gradients(model, model, batch)
    with schedulers.fuser.report() as report:
        found = logits_and_gradients(model, torch.compile(model), batch)
    taken = {decision.op for decision in report.decisions if decision.taken and decision.backward_params}
    assert taken >= {"layer_norm", "softmax", "cross_entropy"}
    errors = {
        name: [float((each[name] - right).norm() / right.norm()) for each in (found, eager)]
        for name, right in exact.items()
    }
    print("The largest errors, ours and eager's:", *map(max, zip(*errors.values(), strict=True)))
    assert max(eagers for _, eagers in errors.values()) < 1e-3
    assert [name for name, (ours, eagers) in errors.items() if not ours < max(2 * eagers, 5e-5)] == []


@pytest.mark.parametrize("mixed", [False, True])
def test_verify_passes(model, batch, mixed):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed), schedulers.fuser.report() as report:
        result = schedulers.verify(model, **batch)
    print(result)
    assert result.ok
    assert {decision.op for decision in report.decisions if not decision.taken} <= {"cumsum"}
    norms = {region.layer for region in result.regions if region.op == "layer_norm"}
    assert len(norms) == 2 * model.config.n_layer + 1
