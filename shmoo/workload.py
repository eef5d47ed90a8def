"""One thing to tune: a direction of channels-last batch norm at one size."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from heuristics import Problem
from heuristics.operand import ITEMSIZE
from shmoo.sizes.size import Size

OPS = {"forward": "batch_norm", "backward": "batch_norm_backward"}
DIRECTIONS = {op: direction for direction, op in OPS.items()}


class Workload(NamedTuple):
    op: str
    dtype: str
    n: int
    c: int
    h: int
    w: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (self.n, self.c, self.h, self.w)

    @property
    def rows(self) -> int:
        return self.n * self.h * self.w

    @property
    def key(self) -> str:
        """The same for all sizes that make one problem."""
        return f"{self.op}-{self.dtype}-{self.rows}x{self.c}"

    @property
    def direction(self) -> str:
        return DIRECTIONS[self.op]

    @property
    def tensor_bytes(self) -> int:
        return self.rows * self.c * ITEMSIZE[self.dtype]

    def problem(self) -> Problem:
        return Problem.of(self.op, self.shape, self.dtype, layout="channels_last")

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.direction}"


def workloads(sizes: Iterable[Size], directions: Sequence[str], dtype: str) -> list[Workload]:
    """One for each distinct problem, smallest first."""
    distinct: dict[str, Workload] = {}
    for size in sizes:
        for direction in directions:
            workload = Workload(OPS[direction], dtype, *size.shape)
            distinct.setdefault(workload.key, workload)
    return sorted(distinct.values(), key=lambda workload: workload.tensor_bytes)
