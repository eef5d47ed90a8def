"""A public pretrained language model. Real weights have outliers, which random ones lack."""

import copy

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


def test_enable_gives_eagers_logits_and_gradients(model, batch):
    wide = copy.deepcopy(model).double()
    expected = logits_and_gradients(wide, wide, batch)
    with schedulers.fuser.report() as report:
        found = logits_and_gradients(model, torch.compile(model), batch)
    taken = {decision.op for decision in report.decisions if decision.taken and decision.backward_params}
    assert taken >= {"layer_norm", "softmax", "cross_entropy"}
    errors = {name: float((found[name] - right).norm() / right.norm()) for name, right in expected.items()}
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize("mixed", [False, True])
def test_verify_passes(model, batch, mixed):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed), schedulers.fuser.report() as report:
        result = schedulers.verify(model, **batch)
    print(result)
    assert result.ok
    assert {decision.op for decision in report.decisions if not decision.taken} <= {"cumsum"}
    norms = {region.layer for region in result.regions if region.op == "layer_norm"}
    assert len(norms) == 2 * model.config.n_layer + 1
