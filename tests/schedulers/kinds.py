"""A small call for each kind of schedule, with the pins that force it."""

import sys

import torch

from tests.schedulers.support import channels_last, check_op, pinning, randn

SMALL = {"num_warps": 1, "vectorize_factor": 2}
SPLIT = SMALL | {"grid_splits": 2, "clustered": False}


def _affine(*shape):
    return {"weight": randn(*shape, seed=1), "bias": randn(*shape, seed=2)}


def _rows(op="layer_norm", rows=13, width=100, **options):
    return lambda: check_op(op, randn(rows, width) + 1, (width,), weight=randn(width, seed=1), **options)


def _layer_norm(rows=13, width=100):
    return _rows("layer_norm", rows, width, bias=randn(width, seed=2))


def _batch_norm(x, **options):
    running = {name: randn(x.shape[1]).abs() for name in ("running_mean", "running_var")}
    return lambda: check_op("batch_norm", x, **running, **_affine(x.shape[1]), **{"training": True} | options)


def _group_norm(x, groups, **options):
    return lambda: check_op("group_norm", x, groups, **_affine(x.shape[1]), **options)


NCHW, NHWC = randn(6, 4, 6, 6) + 1, channels_last(2, 20, 5, 4, dtype=torch.float32) + 1
MATRIX, ODD_ROWS = randn(70, 12), randn(5, 301) + 1
SHARED = {"cached_tiles": 1, "shared_tiles": 2}
CLUSTER = SMALL | {"grid_splits": 3, "clustered": True}
PEELED = {"peeled": True, "num_warps": 1, "tile_width": 64}
STAGED = {"staged": True, "num_warps": 1, "tile_width": 4}
WIDE_GROUPS = {"grouped": True, "num_warps": 1, "vectorize_factor": 8, "tile_width": 256}

KINDS = {
    "one block": (lambda: check_op("var_mean", MATRIX, 0), SMALL | {"grid_splits": 1}),
    "last arriver": (lambda: check_op("argmax", MATRIX, 0), SPLIT | {"tile_width": 8}),
    "last arriver, folded": (lambda: check_op("sum", MATRIX, 0), SPLIT | {"row_fold": 2, "tile_width": 8}),
    "a middle axis": (lambda: check_op("softmax", randn(3, 30, 6), 1), SPLIT | {"tile_width": 8}),
    "barrier": (_batch_norm(MATRIX), SPLIT | {"tile_width": 8, "exchange_hops": 0, "cooperative": True}),
    "relayed, folded": (_batch_norm(MATRIX), SPLIT | {"tile_width": 8, "exchange_hops": 2, "row_fold": 2}),
    "a cluster": (_batch_norm(MATRIX), CLUSTER | {"tile_width": 8}),
    "a cluster whose tiles stay packed": (
        _batch_norm(randn(900, 8, dtype=torch.bfloat16)),
        CLUSTER | {"vectorize_factor": 8, "tile_width": 8, "row_fold": 1, "register_limit": 168},
    ),
    "shared tiles, folded": (_batch_norm(MATRIX), SPLIT | SHARED | {"tile_width": 8, "row_fold": 2}),
    "shared tiles, peeled": (lambda: check_op("softmax", ODD_ROWS, 1), PEELED | SHARED | {"entrances": 2}),
    "eval": (_batch_norm(MATRIX, training=False, activation="relu"), SPLIT | {"tile_width": 8}),
    "short rows": (_layer_norm(40, 4), SMALL | {"tile_width": 4, "rows_per_thread": 2}),
    "odd rows": (_layer_norm(5, 197), {}),
    "peeled rows, held": (lambda: check_op("softmax", ODD_ROWS, 1), PEELED | {"persistent": True}),
    "peeled rows, streamed": (lambda: check_op("log_softmax", ODD_ROWS, 1), PEELED | {"persistent": False}),
    "peeled rows, polled": (
        lambda: check_op("layer_norm", ODD_ROWS, (301,)),
        PEELED | {"grid_splits": 2, "exchange_hops": 1, "clustered": False},
    ),
    "peeled rows in clusters": (lambda: check_op("softmax", ODD_ROWS, 1), PEELED | CLUSTER),
    "peeled rows, last arriver": (lambda: check_op("argmax", ODD_ROWS, 1), PEELED | {"grid_splits": 2}),
    "realigned rows": (
        lambda: check_op("argmax", ODD_ROWS, 1),
        PEELED | {"realigned": True, "grid_splits": 2},
    ),
    "staged rows": (
        lambda: check_op("softmax", randn(20, 50, dtype=torch.bfloat16), 1),
        STAGED | {"tile_width": 16},
    ),
    "staged rows within a vector": (
        lambda: check_op("log_softmax", randn(8, 3, dtype=torch.float16), 1),
        STAGED | {"tile_width": 32},
    ),
    "staged rows in a loop": (
        _layer_norm(24, 25),
        STAGED | {"entrances": 3, "num_stages": 1},
    ),
    "staged rows, pipelined": (_layer_norm(76, 14), STAGED | {"entrances": 5, "num_stages": 3}),
    "sums in a launch of their own": (_layer_norm(), {"finishes_sums": False}),
    "sums in registers": (_layer_norm(), SMALL | {"tile_width": 32, "entrances": 3, "persistent": True}),
    "sums, pipelined": (
        _layer_norm(),
        SMALL | {"tile_width": 64, "entrances": 5, "persistent": True, "num_stages": 3},
    ),
    "sums in memory": (_rows("rms_norm"), SMALL | {"tile_width": 32, "entrances": 3, "cached_tiles": 1}),
    "split rows in waves": (_layer_norm(5), SPLIT | {"tile_width": 32, "entrances": 2, "cooperative": True}),
    "waves that load ahead": (
        _layer_norm(5),
        SPLIT | {"tile_width": 32, "entrances": 3, "cooperative": True, "persistent": True, "num_stages": 2},
    ),
    "one wave that loads ahead": (
        lambda: check_op("softmax", randn(1, 200), 1),
        SPLIT | {"tile_width": 32, "reentrant": True, "persistent": True, "num_stages": 2},
    ),
    "clusters in waves": (
        _layer_norm(5),
        CLUSTER | {"tile_width": 32, "entrances": 3, "persistent": True, "num_stages": 2},
    ),
    "split rows, relayed": (_layer_norm(3), SPLIT | {"tile_width": 64, "exchange_hops": 2}),
    "split rows in launches": (_layer_norm(5), SPLIT | {"tile_width": 32, "cooperative": False}),
    "columns of a transposed input": (
        lambda: check_op("layer_norm", MATRIX.t(), (70,), **_affine(70)),
        SMALL | {"tile_width": 4, "entrances": 2},
    ),
    "3-D": (_batch_norm(NCHW), SMALL | {"grouped": False, "tile_width": 64, "grid_splits": 1}),
    "3-D in waves": (_batch_norm(NCHW), SPLIT | {"grouped": False, "tile_width": 64, "entrances": 2}),
    "3-D, grouped": (_batch_norm(NCHW), SPLIT | {"grouped": True, "tile_width": 32}),
    "many columns to a thread": (
        _batch_norm(randn(5, 40, 3, 3, dtype=torch.float16)),
        {"grouped": True, "num_warps": 1, "tile_width": 256, "grid_splits": 1, "cached_tiles": 2},
    ),
    "groups gathered in rounds": (
        _batch_norm(randn(3, 16, 5, 13, dtype=torch.float16) + 1),
        WIDE_GROUPS | {"grid_splits": 2, "cooperative": True},
    ),
    "channels gathered in rounds": (
        _group_norm(channels_last(2, 520, 2, 2, dtype=torch.bfloat16) + 1, 8),
        WIDE_GROUPS | {"grid_splits": 1},
    ),
    "groups within a tile": (_group_norm(NHWC, 5), SMALL | {"tile_width": 8, "grid_splits": 1}),
    "groups across tiles": (
        _group_norm(NHWC, 4, residual=NHWC.cos(), activation="silu"),
        SPLIT | {"tile_width": 8, "cooperative": True},
    ),
    "groups with shared tiles": (
        _group_norm(NHWC, 4, residual=NHWC.cos(), activation="silu"),
        SMALL | {"tile_width": 32, "grid_splits": 1, "cached_tiles": 0, "shared_tiles": 3},
    ),
    "groups in waves": (_group_norm(NHWC, 4), SPLIT | {"tile_width": 4, "entrances": 2, "cooperative": True}),
    "groups in launches": (_group_norm(NHWC, 2), SPLIT | {"tile_width": 8, "cooperative": False}),
    "contiguous groups": (_group_norm(NCHW[:2], 2), SMALL | {"tile_width": 16}),
    "a tile one vector wide": (_group_norm(NCHW[:2, :, :2, :2], 2), SMALL | {"tile_width": 2}),
    "instances": (lambda: check_op("instance_norm", NHWC, **_affine(20)), SPLIT | {"tile_width": 16}),
}


def run(kind):
    """Forward and backward against float64. Returns the results, and each problem with its params."""
    call, pins = KINDS[kind]
    with pinning(**pins) as used:
        return call(), used


if __name__ == "__main__":  # for a sanitizer
    for name in sys.argv[1:]:
        run(name)
        print("ran", name)
