"""Falling back, roundings and a language model's training, beside Inductor's GPU kernels."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from schedulers import fuser
from schedulers.ir.liveness import Liveness
from tests.schedulers.fuser import test_roundings as roundings
from tests.schedulers.fuser.cuda_tasks import differential_attention, norm_and_rotary
from tests.schedulers.fuser.support import assert_near, assert_same_step, checked, randn, real, step
from tests.schedulers.fuser.test_falling_back import norm, refuse

pytestmark = pytest.mark.gpu


def test_a_pick_that_the_card_cannot_load_gives_way(monkeypatch):
    body = Liveness.body
    monkeypatch.setattr(Liveness, "body", lambda self: replace(body(self), regathered_bytes=0))
    tables = [randn(2048, 128, grad=False) for _ in range(2)]
    inputs = randn(2, 2048, 16, 128, dtype=torch.bfloat16), randn(128), *tables
    found = checked(norm_and_rotary, *inputs, tolerance=2e-2, **real())
    assert all(decision.taken for decision in found)
    if torch.cuda.get_device_capability() == (9, 0):
        assert any("bytes of shared memory" in decision.reason for decision in found)


def test_inductor_runs_a_region_in_a_cuda_graph(monkeypatch):
    refuse(monkeypatch, lambda program: True)
    compiled = torch.compile(norm, **real(**{"triton.cudagraphs": True}))
    for _ in range(4):
        assert_same_step(compiled, norm, randn(64, 2000), randn(2000))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_value_is_rounded_in_two_ways(dtype):
    def function(x):
        product = x.detach() * 0.3
        distances = (product - product.amin(-1, True)).sqrt()
        return distances, roundings.shifted_and_padded(x.detach()), roundings.largest_of_each_segment(x)

    x = randn(64, 3000, dtype=dtype)
    *distances, largest = torch.compile(function, **real())(x)
    largest.square().sum().backward()
    assert [float(each.amin(-1).amax()) for each in distances] == [0, 0]
    assert x.grad.isfinite().all()
    assert x.grad.any()


def test_attention_has_the_right_gradients_after_an_eager_step():
    inputs = [randn(4, 256, 8, 64, dtype=torch.bfloat16).detach().transpose(1, 2) for _ in range(4)]
    inputs = [x.requires_grad_() for x in inputs]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        expected = step(differential_attention, *inputs)
        assert_near(step(torch.compile(differential_attention, **real()), *inputs), expected, 5e-2)


def test_a_checkpointed_dropout_has_one_mask():
    def function(x):
        y = checkpoint(lambda x: F.dropout(x.exp(), 0.5), x, use_reentrant=False)
        return y.sum(-1), y.detach()

    x = randn(512, 4096)
    total, y = torch.compile(function, **real())(x)
    total.sum().backward()
    torch.testing.assert_close(x.grad, y)


@pytest.mark.parametrize(
    "lengths", [[1024], [1024, 700, 333, 2048, 517]], ids=["one length", "changing lengths"]
)
def test_qwen3_follows_stocks_loss(lengths):
    """Six layers of the smallest Qwen3, with fp32 weights under autocast, learn a few batches by heart."""
    library = pytest.importorskip("transformers")
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config = library.Qwen3Config(
        num_hidden_layers=6, hidden_size=1024, intermediate_size=3072, use_cache=False, **heads
    )
    with torch.device("cuda"):
        model = library.Qwen3ForCausalLM(config)
        batches = [torch.randint(config.vocab_size, (2, lengths[n % len(lengths)])) for n in range(5)]

    def losses(model, backend):
        compiled, found = torch.compile(model, backend=backend) if backend else model, []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for number in range(50):
            tokens = batches[number % len(batches)]
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.detach())
        return torch.stack(found)

    if "schedulers" not in torch.compiler.list_backends():  # a bare checkout is not installed
        torch._dynamo.register_backend(fuser.backend, name="schedulers")
    eager, stock = losses(copy.deepcopy(model), None), losses(copy.deepcopy(model), "inductor")
    torch.compiler.reset()
    with fuser.report() as report:
        ours = losses(model, "schedulers")
    taken = [decision for decision in report.decisions if decision.taken]
    gap, usual = (ours - stock).abs().max(), (eager - stock).abs().max()
    print(f"our loss goes from {ours[0]:.4f} to {ours[-1]:.4f}, at most {gap:.4f} from stock's")
    print(f"eager's is at most {usual:.4f} from stock's")
    assert any("q_norm" in decision.layer for decision in taken)
    assert ours[-1] < ours[0] - 1
    assert gap <= 2 * usual  # roundings alone take two runs apart


def test_the_stacked_gradients_of_a_windows_attention_are_right():
    def attention(x, bias):
        q, k, v = (x + bias).view(len(x), 49, 3, 6, 32).permute(2, 0, 3, 1, 4).unbind()
        return (q * 0.125 @ k.mT).softmax(-1) @ v

    inputs = randn(512, 49, 576, dtype=torch.float16), randn(576, dtype=torch.float16)
    assert all(decision.taken for decision in checked(attention, *inputs, tolerance=1e-2, **real()))
