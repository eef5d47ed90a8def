"""The suite `random`: problems that nobody chose, drawn from a seed over the ranges that models use."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from heuristics.problem.named_ops import PLAIN_OPS
from heuristics.problem.operand import ITEMSIZE
from schedulers import Plan
from shmoo.sizes.dice import Dice
from shmoo.sizes.size import Size
from shmoo.workload import Workload

RANDOM_SUITE = "random"
DEFAULT_COUNT, MOST_COUNT = 150, 100_000
# Any schedule of a smaller input takes one launch's time. The largest is five times an H100's L2, and a
# larger one would only take longer to sweep.
LEAST_BYTES, MOST_BYTES = 1 << 14, 1 << 28
# Where there are plans to draw from, they are one problem in this many.
PLAN_EVERY = 3

# Numbers beside choices are their weights.
DTYPES = {"bfloat16": 3, "float16": 2, "float32": 1}
LAYOUTS = {"channels_last": 3, "contiguous": 2}
# What a width is a multiple of. Most models keep to whole cache lines or vectors, but not all.
MULTIPLES = {64: 4, 8: 3, 2: 1, 1: 2}
# The sides of a network's feature maps, on images of 224, 256, 299 and 384 pixels.
SIDES = (7, 14, 28, 56, 112, 8, 16, 32, 64, 128, 10, 17, 35, 73, 12, 24, 48, 96)
GROUPS = {32: 5, 16: 1, 8: 1, 1: 1}


class Request(NamedTuple):
    seed: int
    problems: int

    @staticmethod
    def read(suite: str) -> "Request":
        found = re.fullmatch(rf"{RANDOM_SUITE}:([0-9]{{1,18}})(?::([0-9]{{1,18}}))?", suite.strip())
        if not found:
            raise ValueError(
                f"a random suite is random:SEED or random:SEED:COUNT, such as random:7:150, not {suite!r}"
            )
        request = Request(int(found[1]), int(found[2] or DEFAULT_COUNT))
        if not 1 <= request.problems <= MOST_COUNT:
            raise ValueError(f"a random suite has 1 to {MOST_COUNT:,} problems, not {request.problems:,}")
        return request


def means_random(suite: str) -> bool:
    return suite.partition(":")[0].strip() == RANDOM_SUITE


def drawn_sizes(request: Request) -> list[Size]:
    """They make exactly the number of problems asked for. A normalization is two: forward and backward."""
    sizes, seen, left = [], set(), request.problems
    stream = _stream(request.seed)
    while left:
        size = next(stream)
        problems = 1 if size.op in PLAIN_OPS else 2
        if problems <= left and (size.key, size.dtype) not in seen:
            seen.add((size.key, size.dtype))
            sizes.append(size)
            left -= problems
    return sizes


def drawn_with_plans(request: Request, plans: Sequence[Plan]) -> list[Size | Plan]:
    """Each plan has its own dice, so their order does not matter. If they are too few, sizes fill in."""
    dice, keyed = Dice(request.seed, "plans"), {Workload.of_plan(plan): plan for plan in plans}
    bounded = [workload for workload in keyed if LEAST_BYTES <= workload.tensor_bytes <= MOST_BYTES]
    chosen = sorted(bounded, key=lambda workload: dice.share(workload.key))[: request.problems // PLAN_EVERY]
    sizes = drawn_sizes(request._replace(problems=request.problems - len(chosen)))
    return [*sizes, *(keyed[workload] for workload in chosen)]


def _stream(seed: int) -> Iterator[Size]:
    """The op and the type are drawn first, so that the bounds on bytes favour none."""
    for number in itertools.count():
        dice = Dice(seed, number)
        op = dice.weighted("op", {op: weight for op, (weight, _) in OPS.items()})
        dtype = dice.weighted("dtype", DTYPES)
        tries = (OPS[op][1](Dice(seed, number, attempt), op) for attempt in itertools.count())
        size = next(size for size in tries if LEAST_BYTES <= prod(size.shape) * ITEMSIZE[dtype] <= MOST_BYTES)
        yield replace(size, dtype=dtype)


def _width(dice: Dice, least: int, most: int) -> int:
    """Round or odd. One that is below its multiple becomes a power of two."""
    width, multiple = dice.between("width", least, most), dice.weighted("multiple", MULTIPLES)
    if multiple == 1:
        return (width - 1) | 1
    return width // multiple * multiple or 1 << width.bit_length() - 1


def _count(dice: Dice, least: int, most: int) -> int:
    """Of samples or tokens. Half are powers of two."""
    count = dice.between("count", least, most)
    return 1 << count.bit_length() - 1 if dice.one_of("round count", (True, False)) else count


def _image(dice: Dice, op: str) -> Size:
    """A feature map. The smaller its side, the more channels it has."""
    if op == "batch_norm":  # as in a classifier
        h, batch, breadth = dice.one_of("side", SIDES), _count(dice, 4, 512), 1024
    else:  # as in a diffusion model, which has few images, and large and wide maps
        h, batch, breadth = dice.one_of("side", (*SIDES, 256, 512)), _count(dice, 1, 64), 4096
    w = dice.weighted("shape", {h: 4, h * 4 // 3: 1})
    channels, groups = _width(dice, breadth // h, min(4096, 32 * breadth // h)), None
    if op == "group_norm":
        groups = dice.weighted("groups", GROUPS)
        channels = max(1, channels // groups) * groups
    return Size(batch, channels, h, w, op=op, layout=dice.weighted("layout", LAYOUTS), groups=groups)


def _hidden(dice: Dice, op: str) -> Size:
    """Tokens by a width, from an attention head's to a large language model's."""
    return Size(_count(dice, 64, 1 << 18), _width(dice, 64, 16_384), op=op)


def _logits(dice: Dice, op: str) -> Size:
    """Tokens by classes, or by a vocabulary."""
    return Size(_count(dice, 32, 16_384), _width(dice, 1000, 256_000), op=op)


def _scores(dice: Dice, op: str) -> Size:
    """Mostly attention's or a router's. Some are logits, of a token or of each pixel."""
    kind = dice.weighted("kind", {"attention": 5, "tokens": 2, "pixels": 1})
    if kind == "pixels":
        side = dice.one_of("side", SIDES)
        return Size(_count(dice, 1, 64), _width(dice, 4, 256), side, side, op=op, dims=(1,))
    if kind == "tokens":
        return _logits(dice, op)
    return Size(_count(dice, 1024, 1 << 20), _width(dice, 8, 8192), op=op)


def _plain(dice: Dice, op: str) -> Size:
    """Of a matrix's rows, its columns or all of it; or of a feature map, as in pooling."""
    axes = {(1,): 4, (0,): 4, (0, 1): 1} | ({} if op.startswith("arg") else {(2, 3): 1, (0, 2, 3): 1})
    dims = dice.weighted("dims", axes)
    if 3 in dims:
        return replace(_image(dice, "batch_norm"), op=op, dims=dims)
    return Size(_count(dice, 2, 1 << 19), _width(dice, 4, 1 << 17), op=op, dims=dims)


# Each op's weight, and what draws its size.
OPS: dict[str, tuple[int, Callable[[Dice, str], Size]]] = {
    "batch_norm": (8, _image),
    "group_norm": (4, _image),
    "instance_norm": (1, _image),
    "layer_norm": (5, _hidden),
    "rms_norm": (3, _hidden),
    "softmax": (4, _scores),
    "log_softmax": (1, _scores),
    "cross_entropy": (2, _logits),
    "sum": (5, _plain),
    "mean": (2, _plain),
    "amax": (2, _plain),
    "argmax": (1, _plain),
    "var": (1, _plain),
    "logsumexp": (1, _plain),
}
