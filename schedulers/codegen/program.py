"""The generator's product: source, and all that it takes to compile and launch it, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

from heuristics import Operand, Problem, ReductionParams
from heuristics.device import MAX_ACCESS_BYTES
from heuristics.geometry import Geometry
from schedulers.codegen.counted import CountedExchange
from schedulers.codegen.indexing import INT32_LIMIT, Indexing
from schedulers.codegen.kernel import KernelWriter
from schedulers.codegen.mailbox import Mailbox
from schedulers.fusion import Fusion

_TRITON_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "int64": "i64"}


class Argument(NamedTuple):
    name: str
    type: str
    divisor: int = 1  # of a number, or of a pointer's address


class Code(NamedTuple):
    """All that the compiler sees. Problems of many sizes share one."""

    name: str
    source: str
    arguments: tuple[Argument, ...]
    num_warps: int
    register_limit: int
    cooperative: bool


@dataclass(frozen=True)
class Program:
    """The kernel's arguments are tensors, workspace, flags, salt, scalars, sizes, first and last phase."""

    code: Code
    grid: tuple[int, int]
    tensors: tuple[str, ...]
    scalars: tuple[str, ...]
    sizes: tuple[int, ...]
    phases: int
    tagged: bool
    """The flags are counts of launches, one for each block, which go into the tags of a `Mailbox`."""
    workspace_dtype: str
    workspace_elements: int
    flag_words: int

    def launches(self, together: bool) -> list[tuple[int, int]]:
        """The first and last phase of each launch."""
        return [(0, self.phases - 1)] if together else [(phase, phase) for phase in range(self.phases)]


def generate(fusion: Fusion, problem: Problem, params: ReductionParams) -> Program:
    """`params` must have passed `heuristics.check`."""
    _check_match(fusion, problem)
    geometry = Geometry(problem, params)
    indexing = Indexing(geometry)
    exchange = Mailbox(indexing, fusion) if params.exchange_hops else CountedExchange(indexing)
    wide = max(indexing.largest_index(), exchange.workspace_elements, exchange.flag_words) >= INT32_LIMIT
    sizes = indexing.sizes | exchange.sizes

    def pointer(operand: Operand) -> Argument:
        # The compiler takes the widest access that it can prove, so it is told of no more than a vector.
        vector = params.vectorize_factor * operand.itemsize if operand in problem.tiled else operand.itemsize
        return Argument(
            f"{operand.name}_ptr", f"*{_TRITON_TYPES[operand.dtype]}", min(operand.alignment, vector)
        )

    groups = [
        [pointer(operand) for operand in problem.operands],
        [
            Argument("workspace", f"*{_TRITON_TYPES[exchange.workspace_dtype]}", MAX_ACCESS_BYTES),
            Argument("flags", "*i32", 4),
            Argument("salt", "i64"),
        ],
        [Argument(f"{name}_value", _TRITON_TYPES[problem.accumulator_dtype]) for name in fusion.scalars],
        [Argument(name, "i64" if wide else "i32", size.divisor) for name, size in sizes.items()],
    ]
    writer = KernelWriter(fusion, indexing, exchange, wide)
    source = writer.source([[argument.name for argument in group] for group in groups])
    arguments = tuple(argument for group in groups for argument in group)
    return Program(
        code=Code(
            f"{fusion.name}_kernel",
            source,
            arguments,
            params.num_warps,
            params.register_limit,
            params.cooperative,
        ),
        grid=geometry.grid,
        tensors=tuple(operand.name for operand in problem.operands),
        scalars=tuple(fusion.scalars),
        sizes=tuple(size.value for size in sizes.values()),
        phases=writer.phases,
        tagged=isinstance(exchange, Mailbox),
        workspace_dtype=exchange.workspace_dtype,
        workspace_elements=exchange.workspace_elements,
        flag_words=exchange.flag_words,
    )


def _check_match(fusion: Fusion, problem: Problem) -> None:
    if len(fusion.axis_sets) > 1:
        raise NotImplementedError(f"{fusion.name} reduces over two sets of axes, which no schedule covers")
    wanted = {name: name in fusion.outputs for name in (*fusion.inputs, *fusion.outputs)}
    if wanted != {o.name: o.output for o in problem.operands} or fusion.accumulators != problem.accumulators:
        raise ValueError(f"the operands and accumulators of {problem} are not those of {fusion.name}")
