"""The routers of mixtures of experts, and the gated norm of state-space models."""

import torch
from torch import Tensor
from torch.nn import functional as F

from shmoo.backend_bench.regions.case import Inputs, Maker, Region

CHOSEN_EXPERTS, ROUTED_SCALE, NORM_GROUPS = 8, 2.5, 8


def softmax_router(logits: Tensor) -> tuple[Tensor, Tensor]:
    """As in Qwen3's mixtures of experts."""
    weights = F.softmax(logits, dim=-1, dtype=torch.float32)
    weights, experts = torch.topk(weights, CHOSEN_EXPERTS, dim=-1)
    weights = weights / weights.sum(dim=-1, keepdim=True)
    return weights.to(logits.dtype), experts


def sigmoid_router(logits: Tensor, balance: Tensor) -> tuple[Tensor, Tensor]:
    """As in Kimi K2 and GLM-4.5. The bias that balances the load counts for the choice alone."""
    scores = logits.sigmoid()
    experts = torch.topk(scores + balance, CHOSEN_EXPERTS, dim=-1)[1]
    weights = scores.gather(1, experts)
    return weights / (weights.sum(dim=-1, keepdim=True) + 1e-20) * ROUTED_SCALE, experts


def _untied(make: Maker, tokens: int, experts: int, dtype: torch.dtype = torch.bfloat16) -> Inputs:
    """Each row has the same values in another order. Either side of a tie is right, so none may occur."""
    ranks = make.constant(tokens, experts, dtype=torch.float32).argsort(-1)
    return ((ranks * (6 / experts) - 3).to(dtype).requires_grad_(),)


def _balanced(make: Maker, tokens: int, experts: int) -> Inputs:
    """The bias has few values, or some sums would tie."""
    return *_untied(make, tokens, experts, torch.float32), make.indices(experts, below=4) * 0.01


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """As in Zamba2 and Nemotron-H."""
    gated = x.to(torch.float32) * F.silu(gate.to(torch.float32))
    groups = gated.view(*x.shape[:-1], NORM_GROUPS, -1)
    groups = groups * torch.rsqrt(groups.pow(2).mean(-1, keepdim=True) + 1e-5)
    return weight * groups.view(x.shape).to(x.dtype)


def _gated(make: Maker, *shape: int) -> Inputs:
    return make.activation(*shape), make.activation(*shape), make.gain(shape[-1])


ROUTERS = {
    "softmax_router": Region(
        softmax_router, _untied, (6, 16), {"qwen3_30b": (32768, 128), "olmoe": (16384, 64)}
    ),
    "sigmoid_router": Region(sigmoid_router, _balanced, (6, 24), {"kimi_k2": (16384, 384)}),
}
GATED_RMS_NORM = Region(gated_rms_norm, _gated, (2, 3, 64), {"nemotron_h": (2, 4096, 8192)})
