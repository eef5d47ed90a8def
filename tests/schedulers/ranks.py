"""What each of two ranks checks. Both can work out the whole batch's results, so each judges its own part.

Usage: python -m tests.schedulers.ranks FOLDER RANK BACKEND
"""

import copy
import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed

from schedulers import functional, nn
from tests.conftest import DEVICE
from tests.schedulers.sharded_losses import SHARDED_LOSSES
from tests.schedulers.support import assert_close, pinning, randn, torch_op


def own_rows(tensor, sizes):
    return tensor.split(sizes)[distributed.get_rank()]


def summed(tensor):
    distributed.all_reduce(tensor := tensor.clone())
    return tensor


def equals_the_whole_batch(
    sizes, rest=(5, 3, 2), dtype=torch.float32, activation=None, added=False, last=False, wrap=None, **options
):
    wide = torch.promote_types(dtype, torch.float32)
    norm = nn.SyncBatchNorm(rest[0], activation=activation, device=DEVICE, dtype=wide, **options)
    for seed, parameter in enumerate(norm.parameters()):
        parameter.data = randn(rest[0], dtype=wide, seed=seed)
    kind = torch.nn.BatchNorm2d if len(rest) == 3 else torch.nn.BatchNorm1d
    whole = kind(rest[0], device=DEVICE, dtype=torch.float64, **options)
    whole.load_state_dict(norm.state_dict())
    for step in range(2):
        x, residual, dy = (randn(sum(sizes), *rest, dtype=dtype, seed=3 * step + n) for n in range(3))
        x[: sizes[0]] += 3  # so that the ranks' statistics differ
        inputs = [t.double().clone().requires_grad_() for t in (x, residual)[: 1 + added]]
        y = whole(inputs[0]) + sum(inputs[1:])
        y = getattr(torch.nn.functional, activation)(y) if activation else y
        expected = torch.autograd.grad(y, [*inputs, *whole.parameters()], dy.double())

        x = x.contiguous(memory_format=torch.channels_last) if last else x
        mine = [own_rows(t, sizes).clone().requires_grad_() for t in (x, residual)[: 1 + added]]
        result = (wrap(norm) if wrap else norm)(*mine)
        found = torch.autograd.grad(result, [*mine, *norm.parameters()], own_rows(dy, sizes))
        found = [*found[: len(mine)], *map(summed, found[len(mine) :])]
        assert (result.dtype, result.stride()) == (dtype, mine[0].stride())
        for n, (own, reference) in enumerate(zip([result, *found], [y, *expected], strict=True)):
            assert_close(own, own_rows(reference, sizes) if n <= len(mine) else reference)
        for own, reference in zip(norm.buffers(), whole.buffers(), strict=True):
            assert_close(own, reference, wide)
            assert torch.equal(summed(own), 2 * own)  # the same bits on both ranks


def constant_data_gives_the_bias_and_a_large_mean_does_not_cancel():
    norm, sizes = nn.SyncBatchNorm(2, momentum=1.0, device=DEVICE), (7, 30)
    x = torch.stack([randn(37) * 0 - 1.234567e10, randn(37) * 0.01 + 100], 1)
    assert not norm(own_rows(x, sizes))[:, 0].any()
    assert abs(norm.running_var[1] / x[:, 1].double().var() - 1) < 0.01


def too_few_values_leave_the_running_statistics():
    norm = nn.SyncBatchNorm(3, device=DEVICE)
    for sizes in ((0, 0), (1, 0)):
        norm(own_rows(randn(sum(sizes), 3), sizes).requires_grad_()).sum().backward()
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0] * 3, [1] * 3)
    assert norm.weight.grad.isfinite().all()


def a_rank_whose_input_needs_no_gradient_still_takes_part():
    x, norm = randn(4, 3), nn.SyncBatchNorm(3, device=DEVICE)
    mine = own_rows(x, (2, 2)).requires_grad_(distributed.get_rank() == 0)
    norm(mine).sin().sum().backward()
    if mine.requires_grad:
        whole = torch_op("batch_norm")(x.requires_grad_(), None, None, training=True)
        assert_close(mine.grad, torch.autograd.grad(whole.sin().sum(), x)[0][:2])


def evaluation_and_a_group_of_one_exchange_nothing():
    alone = [distributed.new_group([rank]) for rank in range(2)][distributed.get_rank()]
    if distributed.get_rank() == 0:
        x, torchs = randn(4, 3), torch.nn.BatchNorm1d(3, device=DEVICE)
        assert_close(nn.convert_sync_batchnorm(copy.deepcopy(torchs), alone)(x), torchs(x))
        assert_close(nn.convert_sync_batchnorm(copy.deepcopy(torchs.eval()))(x), torchs(x))


def bad_input_and_a_second_derivative_are_refused():
    norm, x = nn.SyncBatchNorm(3, device=DEVICE), randn(4, 3).requires_grad_()
    with pytest.raises(RuntimeError, match="weight should contain 2 elements"):
        norm(randn(4, 2))
    assert not norm.running_mean.any()
    (dx,) = torch.autograd.grad(norm(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dx * x).sum().backward()


def sharded(call, axis, stays, shape=(3, 5, 4)):
    """`stays` is the result's sharded axis, or None if the op needs whole rows from both ranks."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh(DEVICE, (2,))
    x, weight = randn(*shape, dtype=torch.float64), randn(4, dtype=torch.float64, seed=1)
    spread = [distribute_tensor(x, mesh, [Shard(axis)]), distribute_tensor(weight, mesh, [Replicate()])]
    with pinning() as used:
        y = call(partial(getattr, functional), *(t.requires_grad_() for t in spread))
    expected = call(torch_op, x.requires_grad_(), weight.requires_grad_())
    assert y.placements == (Replicate() if stays is None else Shard(stays),)
    local = x if stays is None else spread[0].to_local()
    assert [problem.keep_size * problem.reduce_size for problem, _ in used] == [local.numel()][
        : local.numel()
    ]
    found = torch.autograd.grad(y.full_tensor().sin().sum(), spread)
    torch.testing.assert_close(
        [t.full_tensor() for t in (y, *found)],
        [expected, *torch.autograd.grad(expected.sin().sum(), (x, weight))],
    )
    with pytest.raises(TypeError, match="weight must be one too"):
        functional.rms_norm(spread[0], shape[-1:], randn(shape[-1]))


def compiled(norm):
    return torch.compile(norm, fullgraph=True, backend="aot_eager")


def rms_norm(f, x, w):
    return f("rms_norm")(x, (4,), w)


SYNCED = {
    "even": partial(equals_the_whole_batch, (2, 2)),
    "uneven, fused": partial(equals_the_whole_batch, (3, 1), activation="relu", added=True, last=True),
    "an empty rank": partial(equals_the_whole_batch, (0, 3), activation="silu", added=True, momentum=None),
    "one value on a rank": partial(
        equals_the_whole_batch, (4, 1), (3,), torch.float64, added=True, affine=False
    ),
    "half": partial(equals_the_whole_batch, (2, 3), (4, 6), torch.float16, track_running_stats=False),
} | {
    check.__name__: check
    for check in (
        constant_data_gives_the_bias_and_a_large_mean_does_not_cancel,
        too_few_values_leave_the_running_statistics,
        a_rank_whose_input_needs_no_gradient_still_takes_part,
        evaluation_and_a_group_of_one_exchange_nothing,
        bad_input_and_a_second_derivative_are_refused,
    )
}
# These use torch's traceable collectives, not all of which take CUDA tensors under gloo.
TRACEABLE = {
    "compiled": partial(equals_the_whole_batch, (3, 2), activation="relu", added=True, wrap=compiled),
    "sharded rows": partial(sharded, rms_norm, 1, 1),
    "an empty shard": partial(sharded, rms_norm, 0, 0, (1, 5, 4)),
    "sharded columns": partial(sharded, rms_norm, 2, None),
    "a sharded residual": partial(
        sharded, lambda f, x, w: f("layer_norm")(x, (4,), w, w, residual=x * x), 1, 1
    ),
    "sharded images": partial(sharded, lambda f, x, w: f("group_norm")(x, 2, w, w), 0, 0, (3, 4, 5)),
    "a sharded reduction": partial(sharded, lambda f, x, w: f("logsumexp")(x * w, 0), 1, 0),
}
TRACEABLE |= SHARDED_LOSSES
CHECKS = SYNCED | TRACEABLE


def main(folder, rank, backend):
    if backend == "nccl":
        torch.cuda.set_device(rank)
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    outcomes = {}
    for name, check in (SYNCED if (backend, DEVICE) == ("gloo", "cuda") else CHECKS).items():
        try:
            check()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
            break  # the ranks' collectives no longer pair up
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
