"""One thing to tune: a direction of a named op at one size, or a fuser's own plan."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from heuristics import Device, Operand, Problem, ReductionParams, check
from heuristics.problem.axes import layout_strides
from heuristics.problem.named_ops import BACKWARD, CHANNEL_NORMS, LOSSES, PLAIN_OPS, describe
from heuristics.problem.operand import ANY_ITEMSIZE, ITEMSIZE
from schedulers import Plan
from schedulers.codegen.program import Program, generate
from schedulers.planning.named import named_subject
from schedulers.planning.subject import Subject
from shmoo.sizes.size import Size

DIRECTIONS = ("forward", "backward")


class Workload(NamedTuple):
    """Plain data, which goes to workers and into the database. For a plan, N results each take C elements."""

    op: str
    dtype: str
    n: int
    c: int
    h: int
    w: int
    spec: str = ""
    """JSON: a size's details, or a whole plan. Empty for a channels-last batch norm."""

    @staticmethod
    def of_plan(plan: Plan) -> "Workload":
        data = plan.subject.to_data()
        shape = (plan.problem.keep_size, plan.problem.reduce_size, 1, 1)
        return Workload(
            plan.fusion.name, plan.layouts[0].dtype, *shape, json.dumps(data, separators=(",", ":"))
        )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (self.n, self.c, self.h, self.w)

    @property
    def size(self) -> Size | None:
        """None for a plan."""
        return _size(self)

    @property
    def size_key(self) -> str:
        if self.size:
            return self.size.key
        return f"{self.n}x{self.c}-{hashlib.sha256(self.spec.encode()).hexdigest()[:12]}"

    @property
    def key(self) -> str:
        """The same for all sizes that make one problem."""
        size = self.size_key.replace(f"-{self.size.op}", "") if self.size else self.size_key
        return f"{self.op}-{self.dtype}-{size}"

    @property
    def direction(self) -> str:
        return DIRECTIONS[bool(self.size) and self.op.endswith(BACKWARD)]

    @property
    def family(self) -> str:
        """Problems whose figures are averaged together."""
        if (size := self.size) is None:
            return self.op
        if size.op in CHANNEL_NORMS:
            return f"{size.layout} {size.op}".replace("_last", "-last").replace("_", " ")
        if size.op in LOSSES:
            return "losses"
        return "plain reductions" if size.op in PLAIN_OPS else "layer norm, RMS norm and softmax"

    @property
    def tensor_bytes(self) -> int:
        return prod(self.shape) * ANY_ITEMSIZE[self.dtype]

    def subject(self) -> Subject:
        return _subject(self)

    def problem(self) -> Problem:
        return _problem(self)

    def program(self, device: Device, params: ReductionParams) -> Program:
        check(self.problem(), device, params)
        return generate(self.subject().resolved, self.problem(), params, device)

    def __str__(self) -> str:
        return f"{self.size} {self.direction}" if self.size else f"{self.op} {self.size_key}"


@lru_cache(4096)
def _size(workload: Workload) -> Size | None:
    if workload.spec.startswith('{"fusion"'):
        return None
    size = Size.stored(*workload.shape, "", workload.spec)
    if workload.op not in (size.op, size.op + BACKWARD) or workload.dtype not in ITEMSIZE:
        raise ValueError(f"op {workload.op!r} on {workload.dtype!r}")
    return size


@lru_cache(1024)
def _subject(workload: Workload) -> Subject:
    if (size := workload.size) is None:
        return Subject.from_data(json.loads(workload.spec))
    x = Operand("x", workload.dtype, layout_strides(size.tensor_shape, str(size.layout)))
    return named_subject(workload.op, describe(workload.op, size.tensor_shape, x, size.dims, size.groups))


@lru_cache(1024)
def _problem(workload: Workload) -> Problem:
    return workload.size.problem(workload.op, workload.dtype) if workload.size else workload.subject().problem


def workloads(
    inputs: Iterable[Size | Plan | Workload], directions: Sequence[str], dtype: str | None
) -> list[Workload]:
    """One for each distinct problem, smallest first. A plan has its own types, and no direction."""
    found = []
    for size in inputs:
        if not isinstance(size, Size):
            found.append(Workload.of_plan(size) if isinstance(size, Plan) else size)
            continue
        chosen = dtype or size.dtype or ("float16" if size.op == "batch_norm" else "bfloat16")
        ops = dict(
            zip(DIRECTIONS, (size.op, None if size.op in PLAIN_OPS else size.op + BACKWARD), strict=True)
        )
        found += [Workload(op, chosen, *size.shape, size.spec) for d in directions if (op := ops[d])]
    if not found:
        raise ValueError("a plain reduction is measured only forward")
    distinct: dict[str, Workload] = {}
    for workload in found:
        distinct.setdefault(workload.key, workload)
    return sorted(distinct.values(), key=lambda workload: workload.tensor_bytes)
