"""The generator's product: source, and all that it takes to compile and launch it, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from heuristics import Device, Operand, Problem, ReductionParams, schedule
from heuristics.device import MAX_ACCESS_BYTES, OVERLAP_CAPABILITY
from heuristics.model.geometry import Geometry
from heuristics.model.resources import copied_bytes
from schedulers.codegen.choices import decode
from schedulers.codegen.kernel import Kernel
from schedulers.codegen.kernel_ir import Function, printed
from schedulers.codegen.maths.dtypes import signature_type
from schedulers.codegen.maths.expressions import is_checked
from schedulers.codegen.outputs.tails import Buffer, one_block_params, split_off_tails
from schedulers.codegen.signature import Argument, pointer
from schedulers.ir.fusion import Fusion
from schedulers.ir.resident import resident_form
from schedulers.ir.rounding import with_rounded_products
from schedulers.ir.row_choices import with_choices_last
from schedulers.ir.types import Types
from schedulers.ir.value import SHARE

FLOAT8_CAPABILITY = (8, 9)  # conversions of float8 came with Ada


class Code(NamedTuple):
    """All that the compiler sees. Problems of many sizes share one."""

    name: str
    source: str
    arguments: tuple[Argument, ...]
    num_warps: int
    register_limit: int
    cooperative: bool
    overlapped: bool
    """Its blocks may start while the kernel ahead of it ends. They wait before they touch memory."""
    checks_indices: bool = False
    copied_bytes: int = 0
    """The shared memory for its copies of tiles and a cluster's words, beyond what Triton asks for."""
    cluster: int = 1
    """The blocks along grid x that make a cluster."""


@dataclass(frozen=True)
class Program:
    """The kernel's arguments are tensors, workspace, flags, salt, scalars, sizes, first and last phase."""

    code: Code
    grid: tuple[int, int]
    tensors: tuple[str, ...]
    """Operands and partials."""
    scalars: tuple[str, ...]
    integers: tuple[str, ...]
    sizes: tuple[int, ...]
    phases: int
    tagged: bool
    """The flags are counts of launches, one for each block, which go into the tags of a `Mailbox`."""
    workspace_dtype: str
    workspace_elements: int
    flag_words: int
    constants: tuple[tuple[str, float], ...] = ()
    """The scalars that follow from the problem."""
    partials: tuple[Buffer, ...] = ()
    """Tensors that the launcher makes, in which this kernel leaves partial sums."""
    tails: tuple["Program", ...] = ()
    """The launches that add those up. They take the same scalars."""

    @property
    def gpu_launches(self) -> list[tuple[int, int]]:
        return self.launches(together=self.code.cooperative or self.code.cluster > 1)

    def launches(self, together: bool) -> list[tuple[int, int]]:
        """The first and last phase of each launch."""
        return [(0, self.phases - 1)] if together else [(phase, phase) for phase in range(self.phases)]

    @property
    def chain(self) -> tuple["Program", ...]:
        return (self, *self.tails)

    @property
    def source(self) -> str:
        return "\n\n".join(program.code.source for program in self.chain)

    @property
    def buffers(self) -> list[Buffer]:
        """The partial sums, and then each kernel's workspace. One allocation holds them, in this order."""
        own = (Buffer("", step.workspace_dtype, step.workspace_elements) for step in self.chain)
        return [*self.partials, *own]

    @property
    def workspace_bytes(self) -> int:
        """All that a call allocates beside its outputs."""
        return sum(buffer.padded_bytes for buffer in self.buffers)


Pick = Callable[[Problem, Device], ReductionParams]


def generate(
    fusion: Fusion, problem: Problem, params: ReductionParams, device: Device, pick_tail: Pick = schedule
) -> Program:
    """`fusion` must be resolved, and `params` must have passed `heuristics.check`."""
    _check_match(fusion, problem)
    check_types(fusion, problem, device)
    dtypes = {operand.name: operand.dtype for operand in problem.operands}
    types = Types(fusion, dtypes)
    # The same under every schedule, though a form may need the share where the fusion does not.
    scalars = dict.fromkeys([SHARE, *fusion.scalars], types.real) | dict.fromkeys(fusion.integers, "int64")
    return _Generator(fusion, Geometry(problem, params), types.real, scalars).program(device, pick_tail)


def check_types(fusion: Fusion, problem: Problem, device: Device) -> None:
    dtypes = [*(o.dtype for o in problem.operands), *(v.detail for v in fusion.values if v.op == "cast")]
    if device.compute_capability < FLOAT8_CAPABILITY and any(t.startswith("float8") for t in dtypes):
        raise ValueError(
            f"{fusion.name} uses float8, which needs compute capability 8.9, unlike {device.name}'s"
        )


class _Generator:
    """Joins a kernel, its arguments and its tails."""

    def __init__(self, fusion: Fusion, geometry: Geometry, real: str, scalars: dict[str, str]) -> None:
        self.geometry, self.real, self.scalars = geometry, real, scalars
        dtypes = {"": real} | {operand.name: operand.dtype for operand in geometry.problem.operands}
        types = Types(fusion, dtypes)
        fusion, self.partials, self.tails = split_off_tails(fusion, types, geometry)
        fusion = with_rounded_products(fusion, types)
        if geometry.problem.fastest_dim:  # elsewhere, each row value takes a register for every column
            fusion = with_choices_last(fusion, types, {operand.name for operand in geometry.problem.tiled})
        dtypes |= {buffer.name: buffer.dtype for buffer in self.partials}
        self.choices = choices = decode(fusion, geometry, max((b.elements for b in self.partials), default=0))
        if choices.holds_whole_rows:
            fusion = resident_form(fusion, types)
        self.kernel, self.name = Kernel(fusion, dtypes, choices), f"{fusion.name}_kernel"
        integer = "i64" if choices.addressing.grid.wide else "i32"
        self.sizes = {
            Argument(n, integer, size.divisor): size.value for n, size in self.kernel.sizes().items()
        }
        self.numbers = [Argument(f"{name}_value", signature_type(dtype)) for name, dtype in scalars.items()]
        tensors = [
            operand for operand in geometry.problem.operands if not (operand.virtual or operand.summed)
        ]
        self.pointers = {o.name: pointer(f"{o.name}_ptr", o.dtype, self._alignment(o)) for o in tensors}
        self.pointers |= {b.name: pointer(f"{b.name}_ptr", b.dtype, MAX_ACCESS_BYTES) for b in self.partials}

    def program(self, device: Device, pick_tail: Pick, is_tail: bool = False) -> Program:
        choices, exchange, fusion = self.choices, self.choices.exchange, self.kernel.fusion
        functions, calls, after = list[Function](), list[str](), list[Program]()
        for tail, problem in self.tails:
            if choices.last_flag is None:
                generator = self._tail(tail, problem, pick_tail(problem, device))
                after.append(generator.program(device, pick_tail, is_tail=True))
            else:
                inside = self._tail(tail, problem, one_block_params(problem, choices.num_warps))
                functions += inside._as_functions()
                calls.append(self._take_in(inside))
        workspace = pointer("workspace", exchange.workspace_dtype, MAX_ACCESS_BYTES)
        scratch = [workspace, pointer("flags", "int32", 4), Argument("salt", "i64")]
        groups = [list(self.pointers.values()), scratch, self.numbers, list(self.sizes)]
        names = [
            *([a.name for a in group] for group in groups),
            ["FIRST: tl.constexpr", "LAST: tl.constexpr"],
        ]
        # Overlap saves time between two launches of ours. A lone one after a kernel of torch's loses by it.
        in_a_row = is_tail or bool(after) or self.geometry.exchange == "launches"
        overlapped = in_a_row and device.compute_capability >= OVERLAP_CAPABILITY
        kernel = Function(self.name, names, self.kernel.body(overlapped, calls), is_kernel=True)
        kind, shape = "inner" if choices.addressing.inner else "outer", choices.addressing.shape
        title = f"Generated: {fusion.name} as an {kind} reduction, in tiles of {shape}."
        code = Code(
            name=self.name,
            source=printed(title, [*functions, *self.kernel.merge_functions(), kernel]),
            arguments=tuple(argument for group in groups for argument in group),
            num_warps=choices.num_warps,
            register_limit=choices.register_limit,
            cooperative=exchange.cooperative,
            overlapped=overlapped,
            checks_indices=any(map(is_checked, fusion.values)),
            copied_bytes=copied_bytes(self.geometry),
            cluster=exchange.cluster,
        )
        return Program(
            code=code,
            grid=self.geometry.grid,
            tensors=tuple(self.pointers),
            scalars=tuple(self.scalars),
            integers=tuple(name for name, dtype in self.scalars.items() if dtype == "int64"),
            sizes=tuple(self.sizes.values()),
            phases=exchange.phases.count(len(fusion.stages)),
            tagged=exchange.tagged,
            workspace_dtype=exchange.workspace_dtype,
            workspace_elements=exchange.workspace_elements,
            flag_words=exchange.flag_words,
            constants=((SHARE, 1 / self.geometry.whole.reduce_size),),
            partials=tuple(self.partials),
            tails=tuple(after),
        )

    def _alignment(self, operand: Operand) -> int:
        """The compiler takes the widest access that it can prove, so it is told of no more than is wanted."""
        if operand in self.choices.prefetch.in_runs:
            return MAX_ACCESS_BYTES
        problem = self.geometry.problem
        if self.choices.realigns_rows and operand in problem.full_size:
            return operand.itemsize  # its view only pretends to more
        # With few rows, the results of a plain outer reduction are a good part of its traffic.
        one_step = self.geometry.partials == problem.passes == len(problem.accumulators) == 1
        # A thread of an outer tile needs a whole vector of each small input, such as a batch norm's weight.
        gains = one_step or problem.sums_across or not operand.output
        results_in_vectors = gains and not problem.fastest_dim
        in_vectors = operand in problem.tiled or operand.table or results_in_vectors
        elements = self.choices.addressing.vector if in_vectors else 1
        return min(operand.alignment, operand.itemsize * elements)

    def _tail(self, fusion: Fusion, problem: Problem, params: ReductionParams) -> "_Generator":
        return _Generator(fusion, Geometry(problem, params), self.real, self.scalars)

    def _tensors_and_numbers(self) -> list[str]:
        return [argument.name for argument in (*self.pointers.values(), *self.numbers)]

    def _as_functions(self) -> list[Function]:
        """For a tail that one block of another kernel runs."""
        names = [self._tensors_and_numbers(), [size.name for size in self.sizes]]
        return [*self.kernel.merge_functions(), Function(self.name, names, self.kernel.body_for_one_block())]

    def _take_in(self, tail: "_Generator") -> str:
        """Makes such a tail's arguments this kernel's, and returns its call."""
        prefix = tail.kernel.fusion.name
        sizes = {size._replace(name=f"{prefix}_{size.name}"): value for size, value in tail.sizes.items()}
        self.pointers, self.sizes = tail.pointers | self.pointers, self.sizes | sizes
        return f"{tail.name}({', '.join([*tail._tensors_and_numbers(), *(size.name for size in sizes)])})"


def _check_match(fusion: Fusion, problem: Problem) -> None:
    if obstacle := fusion.obstacle():
        raise ValueError(f"cannot schedule {fusion.name}: {obstacle}")
    wanted = {n: (n in fusion.outputs, n in fusion.summed) for n in (*fusion.inputs, *fusion.outputs)}
    bases = {o.base_name for o in problem.operands}
    given = {o.name: (o.output, o.summed) for o in problem.operands if o.name not in bases}
    if wanted != given or fusion.accumulators != problem.accumulators:
        raise ValueError(f"the operands and accumulators of {problem} are not those of {fusion.name}")
