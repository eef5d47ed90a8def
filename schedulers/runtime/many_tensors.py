"""Runs a fusion on many tensors in one launch. Each is cut into rows, and a table lists where those lie."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heuristics import Device, ReductionParams
from heuristics.arithmetic import cdiv, ceil_pow2
from heuristics.device import KIB, MAX_ACCESS_BYTES, WARP_SIZE
from schedulers.codegen.addressing.listed import ROW_LIST
from schedulers.codegen.device_library import INTERPRETED
from schedulers.ir.fusion import Fusion
from schedulers.planning import preferences
from schedulers.planning.subject import Subject
from schedulers.planning.tensors import Layout
from schedulers.runtime.dispatch import Scheduled, card_of, check_runnable, common_device
from schedulers.runtime.prepared import KEPT_CALLS
from schedulers.torch_internals import is_capturing, matcher

# The table crosses PCIe in every call. With rows this long, that takes under 2% of the time to read them.
ROW_BYTES = 64 * KIB
# Rows grow so that there are about this many at most. That fills any card, and a new table is quick to make.
MOST_ROWS = 16_384
# A training loop's gradients come back to the same few addresses.
KEPT_TABLES = 16
# With a factor of 1, all that takes time is to start the blocks. So each has more tiles than usual.
SCALING_WARPS, SCALING_TILES = 8, 4
# These would address a row in another way.
PINS = {"peeled": False, "staged": False, "row_fold": 1}


class Rows(NamedTuple):
    """Those of one launch. They have one type, and all or none of them can be read in vectors."""

    first: int
    """Its place in the table."""
    number: int
    longest: int
    dtype: torch.dtype
    alignment: int
    origin: int
    """The tensor from whose address the offsets count."""


class Listing(NamedTuple):
    table: Tensor
    """A length and an offset for each row. The rows of `per_tensor` come last."""
    launches: Sequence[Rows]
    per_tensor: Rows
    """Of a tensor that has a number for each of the rows above. Its type is still to be set."""


@dataclass(frozen=True, eq=False)
class Kind:
    """All about some dense tensors but their addresses."""

    lengths: Sequence[int]
    dtypes: Sequence[torch.dtype]
    device: torch.device
    matches: Callable[..., bool]


_kinds: deque[Kind] = deque(maxlen=KEPT_TABLES)


def known_kind(tensors: Sequence[Tensor]) -> Kind | None:
    """That of a recent call. Asking each tensor in Python would take longer than the GPU's work."""
    return next((k for k in tuple(_kinds) if len(k.lengths) == len(tensors) and k.matches(*tensors)), None)


def new_kind(tensors: Sequence[Tensor]) -> Kind:
    """They must be dense."""
    device = common_device({f"tensor {number}": tensor for number, tensor in enumerate(tensors)})
    check_runnable(device)
    if INTERPRETED and device.type != "cpu":
        raise RuntimeError("Triton's interpreter cannot reach many CUDA tensors by their addresses")
    _kinds.appendleft(
        kind := Kind([t.numel() for t in tensors], [t.dtype for t in tensors], device, matcher(tensors))
    )
    return kind


def listing_of(tensors: Sequence[Tensor], kind: Kind) -> Listing:
    """With its table on their device."""
    # A CUDA graph copies the table in every replay. torch never reuses what a capture has pinned.
    make = _listing.__wrapped__ if kind.device.type == "cuda" and is_capturing() else _listing
    table, launches, per_tensor = make(tuple(map(Tensor.data_ptr, tensors)), kind)
    return Listing(table.to(kind.device, non_blocking=True), launches, per_tensor)


@lru_cache(KEPT_TABLES)
def _listing(addresses: Sequence[int], kind: Kind) -> Listing:
    lengths, dtypes, pinned = kind.lengths, kind.dtypes, kind.device.type == "cuda"
    alike: dict[tuple[torch.dtype, int], list[int]] = {}
    for number, (address, length, dtype) in enumerate(zip(addresses, lengths, dtypes, strict=True)):
        is_whole = (address | length * dtype.itemsize) % MAX_ACCESS_BYTES == 0
        if length:
            alike.setdefault((dtype, MAX_ACCESS_BYTES if is_whole else dtype.itemsize), []).append(number)
    launches, parts, first = [], [], 0
    per_tensor = np.zeros((max(2, len(lengths)), 2), np.int64)
    for (dtype, alignment), numbers in alike.items():
        own = np.array([lengths[n] for n in numbers])
        longest = _row_length(int(own.sum()), dtype)
        starts = np.array([(addresses[n] - addresses[numbers[0]]) // dtype.itemsize for n in numbers])
        counts = -(-own // longest)
        firsts = counts.cumsum() - counts
        done = (np.arange(counts.sum()) - firsts.repeat(counts)) * longest
        rows = np.stack([np.minimum(own.repeat(counts) - done, longest), starts.repeat(counts) + done], 1)
        # A problem drops an axis of length 1, so a lone row gets an empty one beside it.
        parts.append(np.pad(rows, [(0, 1), (0, 0)]) if len(rows) == 1 else rows)
        per_tensor[numbers] = np.stack([counts, first + firsts], 1)
        launches.append(Rows(first, len(parts[-1]), longest, dtype, alignment, numbers[0]))
        first += len(parts[-1])
    table = torch.from_numpy(np.concatenate([*parts, per_tensor]))
    merging = Rows(first, len(per_tensor), max(2, int(per_tensor[:, 0].max())), torch.float32, 0, 0)
    return Listing(table.pin_memory() if pinned else table, launches, merging)


def _row_length(elements: int, dtype: torch.dtype) -> int:
    return max(ROW_BYTES // dtype.itemsize, ceil_pow2(cdiv(elements, MOST_ROWS)))


def rows_in(lengths: Sequence[int], dtype: torch.dtype) -> Rows:
    """Those that aligned tensors of these lengths would have."""
    longest = _row_length(sum(lengths), dtype)
    return Rows(
        0, max(2, sum(cdiv(length, longest) for length in lengths)), longest, dtype, MAX_ACCESS_BYTES, 0
    )


def run_on_rows(
    fusion: Fusion, rows: Rows, table: Tensor, x: Tensor, order: float = 0.0, **others: Tensor
) -> None:
    """`table` is on the device, and `x` is the rows' origin. `others` have one number, or one a row."""
    described = tuple((name, tensor.dtype, tensor.dim()) for name, tensor in others.items())
    kernel = _scheduled(fusion, rows._replace(first=0, origin=0), described, x.device, preferences.current())
    given = {"x": x, ROW_LIST: table[rows.first :] if rows.first else table, **others}
    kernel.run([given[name] for name in kernel.tensor_names], kernel.numbers({"order": order}))


def subject_of(fusion: Fusion, rows: Rows, others: Sequence[tuple[str, torch.dtype, int]]) -> Subject:
    def layout(
        name: str, dtype: torch.dtype, shape: tuple[int, int], stride: int, alignment: int = 0
    ) -> Layout:
        return Layout(
            name, str(dtype).removeprefix("torch."), shape, (stride, 1), alignment or dtype.itemsize
        )

    small = [layout(name, dtype, (rows.number if rank else 1, 1), 1) for name, dtype, rank in others]
    main = layout("x", rows.dtype, (rows.number, rows.longest), rows.longest, rows.alignment)
    return Subject(fusion, (1,), (main, layout(ROW_LIST, torch.int64, (rows.number, 1), 2), *small))


def pick_for(subject: Subject, card: Device) -> ReductionParams:
    problem, pins = subject.problem, dict[str, int](PINS)
    if problem.is_elementwise:
        width = SCALING_WARPS * WARP_SIZE * problem.max_vectorize_factor()
        splits = cdiv(problem.reduce_size, SCALING_TILES * width)
        pins |= {"num_warps": SCALING_WARPS, "tile_width": width, "grid_splits": splits, "persistent": True}
    return preferences.pick(subject.fusion, problem, card, pins)


@lru_cache(KEPT_CALLS)
def _scheduled(fusion: Fusion, rows: Rows, others: Any, device: torch.device, preferred: object) -> Scheduled:
    subject = subject_of(fusion, rows, others)
    return Scheduled(subject, device, pick_for(subject, card_of(device)), PINS)
