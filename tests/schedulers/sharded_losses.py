"""What two ranks check of a cross-entropy on DTensors. `ranks.py` runs it."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from schedulers import functional
from tests.conftest import DEVICE
from tests.schedulers.support import pinning, randn


def equals_the_whole(shape, axis=1, soft=False, weighted=False, masked=False, **options):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh, rows = init_device_mesh(DEVICE, (2,)), (shape[0], *shape[2:])
    x = randn(*shape, dtype=torch.float64) * 3
    target = (torch.arange(math.prod(rows), device=DEVICE) * 2 % shape[1]).view(rows)
    if masked:  # all of one rank's classes, beside logits far below zero
        x, target = x - 1e4, target % 2
        x[:, 2:] = -math.inf
    target[1] = -100
    target = randn(*shape, dtype=torch.float64, seed=1).abs() if soft else target
    weight = randn(shape[1], dtype=torch.float64, seed=2).abs() if weighted else None
    spread = distribute_tensor(x, mesh, [Shard(axis)]).requires_grad_()
    with pinning() as used, CommDebugMode() as collectives:
        loss = functional.cross_entropy(spread, target, weight, **options)
    assert sum(p.keep_size * p.reduce_size for p, _ in used) == spread.to_local().numel()
    assert collectives.get_total_counts() <= 2
    assert loss.placements == (Shard(0) if loss.dim() and axis == 0 else Replicate(),)
    expected = F.cross_entropy(x.requires_grad_(), target, weight, **options)
    (found,) = torch.autograd.grad(loss.full_tensor().sin().sum(), spread)
    assert found.placements == (Shard(axis),)
    torch.testing.assert_close(
        [loss.full_tensor(), found.full_tensor()], [expected, *torch.autograd.grad(expected.sin().sum(), x)]
    )
    if not soft and DEVICE == "cpu" and axis == 1:
        with pytest.raises(IndexError):
            functional.cross_entropy(spread, target * 0 + shape[1])


SHARDED_LOSSES = {
    "sharded classes": partial(equals_the_whole, (6, 9)),
    "sharded, smoothed classes": partial(
        equals_the_whole, (3, 5, 2), weighted=True, label_smoothing=0.2, reduction="none"
    ),
    "sharded probabilities": partial(equals_the_whole, (3, 5), soft=True, weighted=True, label_smoothing=0.1),
    "a masked shard": partial(equals_the_whole, (3, 4), masked=True, reduction="sum"),
    "a shard with no class": partial(equals_the_whole, (3, 1)),
    "sharded targets": partial(equals_the_whole, (5, 4), 0, weighted=True, label_smoothing=0.1),
}
