"""The generator's product: source, and all that it takes to compile and launch it, as plain data."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from heuristics import Device, Operand, Problem, ReductionParams, schedule
from heuristics.device import MAX_ACCESS_BYTES, OVERLAP_CAPABILITY
from heuristics.model.geometry import Geometry
from heuristics.model.resources import copied_bytes
from schedulers.codegen.exchanges.cluster import Cluster
from schedulers.codegen.exchanges.counted import CountedExchange
from schedulers.codegen.exchanges.mailbox import Mailbox
from schedulers.codegen.expressions import is_checked
from schedulers.codegen.indexing import INT32_LIMIT, Indexing, Size
from schedulers.codegen.kernel import KernelWriter
from schedulers.codegen.numbers import signature_type
from schedulers.codegen.tails import Buffer, one_block_params, split_off_tails
from schedulers.ir.fusion import Fusion
from schedulers.ir.resident import resident_form
from schedulers.ir.rounding import with_rounded_products
from schedulers.ir.types import Types
from schedulers.ir.value import SHARE

FLOAT8_CAPABILITY = (8, 9)  # conversions of float8 came with Ada

# The device functions that generated source may call, by module.
_HELPERS = {
    "schedulers.codegen.intrinsics": """
        await_predecessor check_divisors check_indices decay device_function expm1 floor_divide from_float8
        gaussian halves integer_power largest log1p loop maximum minimum modulo narrow narrow_with_infinities
        normal_cdf opaque pick power precedes prefetch quick_exp quotient ratio reciprocal reduce_lanes repeat
        rint rounded sigmoid sign sum_rows tanh trunc uniform vectors widen""",
    "schedulers.codegen.shared_memory": """
        await_copies close_copies copy_tile declare_shared_memory keep_tile read_tile""",
    "schedulers.codegen.run_memory": "copy_run read_elements store_run write_elements",
    "schedulers.codegen.exchanges.cluster_memory": "await_cluster fetch_word leave_word release_words",
    "schedulers.codegen.exchanges.synchronization": "arrives_last collect grid_barrier pack post unpack",
}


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


def generate(fusion: Fusion, problem: Problem, params: ReductionParams, device: Device) -> Program:
    """`fusion` must be resolved, and `params` must have passed `heuristics.check`."""
    _check_match(fusion, problem)
    check_types(fusion, problem, device)
    dtypes = {operand.name: operand.dtype for operand in problem.operands}
    types = Types(fusion, dtypes)
    # The same under every schedule, though a form may need the share where the fusion does not.
    scalars = dict.fromkeys([SHARE, *fusion.scalars], types.real) | dict.fromkeys(fusion.integers, "int64")
    return _Generator(fusion, Geometry(problem, params), types.real, scalars).program(device)


def check_types(fusion: Fusion, problem: Problem, device: Device) -> None:
    dtypes = [*(o.dtype for o in problem.operands), *(v.detail for v in fusion.values if v.op == "cast")]
    if device.compute_capability < FLOAT8_CAPABILITY and any(t.startswith("float8") for t in dtypes):
        raise ValueError(
            f"{fusion.name} uses float8, which needs compute capability 8.9, unlike {device.name}'s"
        )


class _Generator:
    def __init__(self, fusion: Fusion, geometry: Geometry, real: str, scalars: dict[str, str]) -> None:
        problem, params = geometry.problem, geometry.params
        self.geometry, self.real, self.scalars = geometry, real, scalars
        dtypes = {"": real} | {operand.name: operand.dtype for operand in problem.operands}
        types = Types(fusion, dtypes)
        fusion, self.partials, self.tails = split_off_tails(fusion, types, geometry)
        fusion = with_rounded_products(fusion, types)
        dtypes |= {buffer.name: buffer.dtype for buffer in self.partials}
        if params.persistent and geometry.partials == 1 and problem.fastest_dim:
            fusion = resident_form(fusion, types)
        self.indexing = indexing = Indexing(geometry)
        in_words = Cluster if params.clustered else Mailbox
        self.exchange = exchange = (
            in_words(indexing, fusion) if params.exchange_hops else CountedExchange(indexing)
        )
        sizes = {"last_flag": Size(exchange.spare_flag())} if params.finishes_sums else {}
        scratch = (exchange.workspace_elements, exchange.flag_words, *(b.elements for b in self.partials))
        indexing.wide = indexing.wide or max(scratch) >= INT32_LIMIT
        sizes |= indexing.sizes() | exchange.sizes | (exchange.grouping.sizes if exchange.grouping else {})
        integer = "i64" if indexing.wide else "i32"
        self.sizes = {Argument(name, integer, size.divisor): size.value for name, size in sizes.items()}
        self.pointers = {o.name: self._pointer(o) for o in problem.operands if not (o.virtual or o.summed)}
        for buffer in self.partials:
            self.pointers[buffer.name] = _pointer(buffer.name, buffer.dtype, MAX_ACCESS_BYTES)
        self.writer = KernelWriter(fusion, dtypes, indexing, exchange)

    def _pointer(self, operand: Operand) -> Argument:
        problem, params = self.geometry.problem, self.geometry.params
        if params.staged and operand in problem.in_runs:
            return _pointer(operand.name, operand.dtype, MAX_ACCESS_BYTES)
        # With few rows, the results of a plain outer reduction are a good part of its traffic.
        one_step = self.geometry.partials == problem.passes == len(problem.accumulators) == 1
        in_vectors = (
            operand in problem.tiled
            or operand.table
            or ((one_step or problem.sums_across) and not problem.fastest_dim)
        )
        # The compiler takes the widest access that it can prove, so it is told of no more than a vector.
        size = operand.itemsize * (params.vectorize_factor if in_vectors else 1)
        return _pointer(operand.name, operand.dtype, min(operand.alignment, size))

    def _scalar_arguments(self) -> list[Argument]:
        return [Argument(f"{name}_value", signature_type(dtype)) for name, dtype in self.scalars.items()]

    def _tail(self, fusion: Fusion, problem: Problem, params: ReductionParams) -> "_Generator":
        return _Generator(fusion, Geometry(problem, params), self.real, self.scalars)

    def _take_in(self, tail: "_Generator") -> tuple[str, str]:
        """Makes a tail's arguments this kernel's. Returns the tail as a function, and its call."""
        name = tail.writer.fusion.name
        self.pointers = tail.pointers | self.pointers
        renamed = {size._replace(name=f"{name}_{size.name}"): value for size, value in tail.sizes.items()}
        self.sizes |= renamed
        shared = [argument.name for argument in (*tail.pointers.values(), *self._scalar_arguments())]
        function = tail.writer.function([shared, [size.name for size in tail.sizes]])
        return function, f"{name}_kernel({', '.join([*shared, *(size.name for size in renamed)])})"

    def program(self, device: Device) -> Program:
        params, exchange, fusion = self.geometry.params, self.exchange, self.writer.fusion
        inside, after = [], []
        for tail, problem in self.tails:
            if params.finishes_sums:
                inside.append(
                    self._take_in(self._tail(tail, problem, one_block_params(problem, params.num_warps)))
                )
            else:
                after.append(self._tail(tail, problem, schedule(problem, device)).program(device))
        workspace = Argument("workspace", f"*{signature_type(exchange.workspace_dtype)}", MAX_ACCESS_BYTES)
        scratch = [workspace, Argument("flags", "*i32", 4), Argument("salt", "i64")]
        groups = [list(self.pointers.values()), scratch, self._scalar_arguments(), list(self.sizes)]
        overlapped = device.compute_capability >= OVERLAP_CAPABILITY
        names = [[argument.name for argument in group] for group in groups]
        body = "".join(function for function, _ in inside)
        body += self.writer.kernel(names, overlapped, [call for _, call in inside])
        arguments = tuple(argument for group in groups for argument in group)
        cooperative = params.cooperative and not params.clustered  # a cluster's blocks always start together
        launch = (params.num_warps, params.register_limit, cooperative, overlapped)
        cluster = params.grid_splits if params.clustered else 1
        checks = any(map(is_checked, fusion.values))
        source, copied = self._header(body) + body, copied_bytes(self.geometry)
        return Program(
            code=Code(f"{fusion.name}_kernel", source, arguments, *launch, checks, copied, cluster),
            grid=self.geometry.grid,
            tensors=tuple(self.pointers),
            scalars=tuple(self.scalars),
            integers=tuple(name for name, dtype in self.scalars.items() if dtype == "int64"),
            sizes=tuple(self.sizes.values()),
            phases=self.writer.phases,
            tagged=isinstance(exchange, Mailbox),
            workspace_dtype=exchange.workspace_dtype,
            workspace_elements=exchange.workspace_elements,
            flag_words=exchange.flag_words,
            constants=((SHARE, 1 / self.geometry.whole.reduce_size),),
            partials=tuple(self.partials),
            tails=tuple(after),
        )

    def _header(self, body: str) -> str:
        kind, words = "inner" if self.indexing.inner else "outer", set(re.findall(r"\w+", body))
        title = f"{self.writer.fusion.name} as an {kind} reduction, in tiles of {self.indexing.shape}"
        lines = [f'"""Generated: {title}."""', "", "import triton", "import triton.language as tl", ""]
        for module, names in _HELPERS.items():
            if used := [name for name in names.split() if name in words]:
                lines.append(f"from {module} import {', '.join(used)}")
        return "\n".join(lines) + "\n"


def _pointer(name: str, dtype: str, divisor: int) -> Argument:
    return Argument(f"{name}_ptr", f"*{signature_type(dtype)}", divisor)


def _check_match(fusion: Fusion, problem: Problem) -> None:
    if obstacle := fusion.obstacle():
        raise ValueError(f"cannot schedule {fusion.name}: {obstacle}")
    wanted = {n: (n in fusion.outputs, n in fusion.summed) for n in (*fusion.inputs, *fusion.outputs)}
    given = {o.name: (o.output, o.summed) for o in problem.operands}
    if wanted != given or fusion.accumulators != problem.accumulators:
        raise ValueError(f"the operands and accumulators of {problem} are not those of {fusion.name}")
