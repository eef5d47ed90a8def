"""The decoder: from params to the objects that write each part of a kernel. Nothing else reads params."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from heuristics.model import resources
from heuristics.model.geometry import Geometry
from heuristics.pick.facts import finds_an_index, is_busy, is_narrow, is_plain, is_widest
from schedulers.codegen.addressing.columns import Columns
from schedulers.codegen.addressing.folded import FoldedColumns, FoldedRows
from schedulers.codegen.addressing.grid import Grid
from schedulers.codegen.addressing.grouped import GroupedColumns
from schedulers.codegen.addressing.listed import ROW_LIST, ListedRows
from schedulers.codegen.addressing.peeled import PeeledRows
from schedulers.codegen.addressing.realigned import RealignedRows, RealignedWeights
from schedulers.codegen.addressing.tiles import Addressing
from schedulers.codegen.addressing.whole_rows import WholeRows
from schedulers.codegen.exchanges.cluster import Cluster
from schedulers.codegen.exchanges.exchange import Exchange
from schedulers.codegen.exchanges.mailbox import Mailbox, RelayedMailbox
from schedulers.codegen.exchanges.stored import Barrier, LastArriver, Launches, NoExchange
from schedulers.codegen.kernel_ir import Builder
from schedulers.codegen.passes import Passes, Traffic
from schedulers.codegen.prefetch.into_l2 import IntoL2
from schedulers.codegen.prefetch.next_tiles import NextTiles
from schedulers.codegen.prefetch.prefetch import Prefetch
from schedulers.codegen.prefetch.staged_rows import StagedRows
from schedulers.codegen.residency.registers import InRegisters
from schedulers.codegen.residency.residence import Residence
from schedulers.codegen.residency.row_ends import RowEnds
from schedulers.codegen.residency.shared_memory import InSharedMemory
from schedulers.codegen.residency.streamed import Streamed
from schedulers.codegen.signature import INT32_LIMIT
from schedulers.ir.fusion import Fusion

PREDICATES = 7  # the one-bit registers that a thread has for masks and comparisons

ResidenceMaker = Callable[[Passes, Sequence[Residence]], Residence]


class Choices(NamedTuple):
    addressing: Addressing
    columns: Columns
    prefetch: Prefetch
    exchange: Exchange
    residences: list[ResidenceMaker]
    """In the order of their steps. They are made once the passes are known."""
    traffic: Traffic
    holds_whole_rows: bool
    realigns_rows: bool
    last_flag: int | None
    """Where blocks count themselves out, if the last one adds up the second sums."""
    num_warps: int
    register_limit: int


def decode(fusion: Fusion, geometry: Geometry, largest_buffer: int) -> Choices:
    """`largest_buffer` counts the elements of the largest tensor that is no operand."""
    problem, params = geometry.problem, geometry.params
    addressing, columns = _addressing(geometry)
    prefetch, exchange = _prefetch(addressing), _exchange(columns, fusion)
    last_flag = exchange.spare_flag() if params.finishes_sums else None
    index = addressing.largest_index(params.unroll_factor + params.tiles_on_chip, params.num_stages)
    scratch = max(exchange.workspace_elements, exchange.flag_words, largest_buffer)
    addressing.grid.wide = max(index, scratch) >= INT32_LIMIT
    all_on_chip = params.persistent or (params.shared_tiles and not geometry.streamed_steps)
    in_flight = partial(resources.tiles_in_flight, problem, params)
    traffic = Traffic(
        not all_on_chip, in_flight, resources.late_tiles_ahead(problem, params), _starts_together(geometry)
    )
    return Choices(
        addressing,
        columns,
        prefetch,
        exchange,
        list(_residences(addressing, prefetch, exchange, traffic)),
        traffic,
        holds_whole_rows=params.persistent and geometry.partials == 1 and problem.fastest_dim,
        realigns_rows=params.realigned,
        last_flag=last_flag,
        num_warps=params.num_warps,
        register_limit=params.register_limit,
    )


def _starts_together(geometry: Geometry) -> bool:
    """Elsewhere the assembler does better by itself: it works on the first tiles while it asks for more."""
    problem, params = geometry.problem, geometry.params
    if params.num_stages > 1 or params.unroll_factor == 1 or not problem.accumulators:
        return False
    narrow = is_narrow(problem, params.vectorize_factor)
    if not params.persistent:
        return narrow or finds_an_index(problem) or (params.grouped and not problem.fastest_dim)
    if narrow or is_widest(problem, params.vectorize_factor):
        return narrow and is_plain(problem)
    # Once masks and comparisons use up the predicates, the assembler waits for each load before the next.
    return params.unroll_factor >= PREDICATES and is_busy(problem) and problem.has_several_inputs


def _addressing(geometry: Geometry) -> tuple[Addressing, Columns]:
    params, code = geometry.params, Builder()
    rows, columns = Addressing, Columns
    if any(operand.name == ROW_LIST for operand in geometry.problem.operands):
        rows = ListedRows
    elif params.row_fold > 1:
        rows, columns = FoldedRows, FoldedColumns
    elif params.grouped:
        columns = GroupedColumns
    elif params.realigned:
        rows = RealignedRows
    elif params.peeled:  # a pipeline would copy both loads of each realigned vector from the L2
        rows = RealignedWeights if params.persistent and params.num_stages == 1 else PeeledRows
    elif params.staged:
        rows = WholeRows
    grid = Grid(code, geometry, params.reentrant, params.flip_grid)
    addressing = rows(code, geometry, grid, params.vectorize_factor)
    # Every kernel takes these sizes, even one that streams nothing.
    addressing.add_part("streamed", params.tiles_on_chip - params.held_tiles, geometry.streamed_steps)
    return addressing, columns(addressing)


def _prefetch(addressing: Addressing) -> Prefetch:
    """This is where `num_stages` gets its meaning."""
    params = addressing.geometry.params
    if params.staged:
        return StagedRows(addressing, buffers=params.num_stages)
    if resources.loads_ahead(params):
        return NextTiles(addressing, params.held_tiles)
    if params.num_stages > 1 and resources.prefetches(addressing.problem, params):
        return IntoL2(addressing, params.held_tiles, ahead=params.num_stages - 1)
    if params.persistent:
        return Prefetch(addressing, entrance_stages=params.num_stages)
    return Prefetch(addressing, step_stages=params.num_stages)


def _exchange(columns: Columns, fusion: Fusion) -> Exchange:
    params = columns.geometry.params
    if params.clustered:
        return Cluster(columns, fusion)
    if params.exchange_hops:
        return (Mailbox if params.exchange_hops == 1 else RelayedMailbox)(columns, fusion)
    stored = {"none": NoExchange, "last_arriver": LastArriver, "barrier": Barrier, "launches": Launches}
    return stored[columns.geometry.exchange](columns)


def _residences(
    addressing: Addressing, prefetch: Prefetch, exchange: Exchange, traffic: Traffic
) -> Iterator[ResidenceMaker]:
    geometry, problem, params = addressing.geometry, addressing.problem, addressing.geometry.params
    if params.shared_tiles:
        yield partial(InSharedMemory, count=params.shared_tiles, length=params.unroll_factor)
    if not params.persistent:
        yield partial(Streamed, length=params.unroll_factor, stages=prefetch.step_stages)
    if held := params.held_tiles:
        crowded = held + params.unroll_factor > resources.tile_room(problem, params)
        in_the_way = crowded or (traffic.reads_twice and geometry.has_many_columns)
        # The assembler keeps a held tile's fp32 copy from one pass to the next, unless a polling loop lies
        # between them. Preventing that costs an instruction, so it is done only where the copy would not fit.
        packed = exchange.skips_l2 and not resources.fits_widened(problem, params)
        yield partial(InRegisters, length=held, prefetch=prefetch, in_the_way=in_the_way, stay_packed=packed)
    if isinstance(addressing, PeeledRows):
        yield partial(RowEnds, rows=addressing)
