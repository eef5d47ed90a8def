"""torch's errors for a normalization's shapes. They are checked once for each pattern of a call."""

import math

from torch import Tensor

from heuristics.problem.named_ops import ROW_NORMS
from schedulers.ops.base import Named

RUNNING = ("running_mean", "running_var")


def check_shapes(op: str, given: Named, extent: int) -> None:
    x = given["x"]
    if "residual" in given and given["residual"].shape != x.shape:
        raise RuntimeError(f"the residual has shape {list(given['residual'].shape)}, not {list(x.shape)}")
    if op in ROW_NORMS:
        _check_affine(given, x.shape[x.dim() - extent :], "of same shape as normalized_shape")
    elif op == "group_norm":
        _check_groups(x, extent)
        _check_affine(given, x.shape[1:2], "a vector of size equal to the number of channels in input")
    else:
        _check_channels(op, given)


def check_vectors(given: Named, channels: int, updated: bool) -> None:
    if (RUNNING[0] in given) != (RUNNING[1] in given):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    for name in ("weight", "bias", *RUNNING):
        if name in given and given[name].numel() != channels:
            raise RuntimeError(f"{name} should contain {channels} elements not {given[name].numel()}")
        if (
            updated
            and name in RUNNING
            and name in given
            and channels > 1
            and 0 in given[name].view(-1).stride()
        ):
            raise RuntimeError(f"{name} is updated in place, so it cannot be an expanded view")


def _check_channels(op: str, given: Named) -> None:
    x = given["x"]
    if op == "instance_norm" and math.prod(x.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {x.shape}")
    if x.dim() < 2:
        raise ValueError(f"{op} needs an input of shape (N, C, ...), not {tuple(x.shape)}")
    if op == "batch_norm" and x.numel() > 0:
        _check_several(x, x.shape[1])
    check_vectors(given, x.shape[1], updated=op == "batch_norm")


def _check_groups(x: Tensor, groups: int) -> None:
    if x.dim() < 2:
        raise RuntimeError(f"Expected at least 2 dimensions for input tensor but received {x.dim()}")
    if groups < 1:
        raise RuntimeError(f"Expected num groups to be greater than 0, got {groups}")
    if x.shape[1] % groups:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, "
            f"but got input of shape {list(x.shape)} and num_groups={groups}"
        )
    _check_several(x, groups)


def _check_several(x: Tensor, results: int) -> None:
    if x.numel() == results:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")


def _check_affine(given: Named, shape: tuple[int, ...], wanted: str) -> None:
    for name in ("weight", "bias"):
        if name in given and given[name].shape != shape:
            raise RuntimeError(
                f"Expected {name} to be {wanted}, {list(shape)}, but its shape is {list(given[name].shape)}"
            )
