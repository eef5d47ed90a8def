"""The one check that the heuristic's picks, the tuner's candidates and a user's pins all pass."""

from collections.abc import Callable
from typing import NamedTuple

from heuristics.arithmetic import is_pow2
from heuristics.device import (
    MAX_ACCESS_BYTES,
    MAX_CLUSTER_BLOCKS,
    MAX_GRID_X,
    MAX_GRID_Y,
    MAX_REGISTERS_PER_THREAD,
    MAX_WARPS_PER_BLOCK,
    WARP_SIZE,
    Device,
)
from heuristics.model.geometry import Geometry
from heuristics.model.resources import (
    REGISTER_BYTES,
    blocks_per_sm,
    can_copy,
    can_pipeline,
    loads_ahead,
    obstacle_to_staging,
    prefetches,
    resident_blocks,
    shared_bytes,
    tile_room,
)
from heuristics.params import ReductionParams
from heuristics.problem import Problem

MIN_REGISTER_LIMIT = 32  # no SM holds more threads than this allows, so less gains nothing
MAX_ROW_FOLD = 1024  # makes even a one-element row as long as the widest useful tile
MAX_TILES_IN_REGISTERS = 64  # tiles are unrolled, and compile time grows faster than their number
MAX_STAGES = 8
MAX_ROWS_PER_THREAD = 16  # makes 64 bytes in flight even of 4-byte rows

Test = Callable[[Problem, Device, ReductionParams, Geometry], str | None]


class Rule(NamedTuple):
    name: str
    fields: frozenset[str]  # all that it reads but `grouped`, which is settled first
    test: Test

    def naming(self, cause: str) -> str:
        return f"{cause} (rule: {self.name})"


RULES: list[Rule] = []


def check(problem: Problem, device: Device, params: ReductionParams) -> None:
    """Raise a ValueError that names the first rule that `params` break."""
    geometry = Geometry(problem, params)
    for rule in RULES:
        if cause := rule.test(geometry.problem, device, params, geometry):
            raise ValueError(f"illegal params for {problem} on {device.name}: {rule.naming(cause)}")


def rule(name: str, fields: str) -> Callable[[Test], None]:
    return lambda test: RULES.append(Rule(name, frozenset(fields.split()), test))


def _power_of_two(field: str, most: int) -> None:
    @rule("powers of two", field)
    def test(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
        value = getattr(p, field)
        if is_pow2(value) and value <= most:
            return None
        return f"{field}={value} is no power of two up to {most}"


def _within(field: str, least: int, most: int) -> None:
    @rule("field range", field)
    def test(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
        value = getattr(p, field)
        if least <= value <= most:
            return None
        return f"{field}={value} is outside {least} to {most}"


_TILE = "vectorize_factor tile_width row_fold num_warps rows_per_thread"
_GRID = f"{_TILE} grid_splits entrances"
_RESIDENCY = "persistent unroll_factor num_stages shared_tiles"


@rule("reduction kind", "fastest_dim")
def _kind(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    axis = "reduced" if g.whole.fastest_dim else "kept"
    if p.fastest_dim == g.whole.fastest_dim:
        return None
    return f"fastest_dim={p.fastest_dim}, but the innermost axis is {axis}"


@rule("grouping", "grouped")
def _grouping(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.grouped:
        if g.whole.group_axes:
            return None
        return (
            "grouped=True needs reduced axes both inside and outside a kept one, or in two orders, "
            "and a reduction that uses its data more than once"
        )
    if not problem.needs_groups:
        return None
    return "a summed output keeps a reduced axis, which needs grouped=True"


@rule("grouping", "cooperative exchange_hops")
def _group_exchange(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not (p.grouped and p.cooperative) or p.exchange_hops == 1:
        return None
    return "a group spans only a few tiles, so its blocks wait with exchange_hops=1"


@rule("peeling", "peeled realigned")
def _peeling(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.peeled or p.realigned or (g.whole.can_peel and not p.grouped):
        return None
    if p.grouped or not g.whole.fastest_dim:
        return "peeled=True needs rows: the innermost axis must be the reduced one, and not grouped"
    if g.whole.summed:
        return "peeled=True allows no second sum over the rows' elements"
    if g.whole.peeled_view.max_vectorize_factor() == 1:
        return (
            "peeled=True needs tensors whose first elements are aligned for a vector, as a view's may not be"
        )
    return "peeled=True needs contiguous rows, which start equally far from alignment in most large tensors"


@rule("peeling", "peeled vectorize_factor")
def _peeled_vectors(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.peeled or p.vectorize_factor > 1:
        return None
    return "with vectorize_factor=1 every access is aligned, so there is nothing to peel"


@rule("realigning", "peeled realigned")
def _realigning(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.realigned or (p.peeled and g.whole.can_realign):
        return None
    return (
        "realigned=True needs peeled=True, and one pass that only reads contiguous rows of 16 or of 32 bits"
    )


@rule("realigning", "realigned vectorize_factor")
def _realigned_vectors(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.realigned or p.vectorize_factor * problem.itemsize == MAX_ACCESS_BYTES:
        return None
    return f"realigned=True needs vectors of {MAX_ACCESS_BYTES} bytes"


@rule("staging", "staged")
def _staging(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.staged and (obstacle := obstacle_to_staging(g.whole, device)):
        return f"staged=True, but {obstacle}"
    if not (p.staged and (p.grouped or p.peeled)):
        return None
    return "staged=True takes whole rows, so they can be neither grouped nor peeled"


def _staged_needs(field: str, value: int, why: str) -> None:
    @rule("staging", f"staged {field}")
    def test(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
        if not p.staged or getattr(p, field) == value:
            return None
        return f"staged=True needs {field}={value}: {why}"


_staged_needs("vectorize_factor", 1, "a thread takes single elements from shared memory")
_staged_needs("grid_splits", 1, "a block copies whole rows")
_staged_needs("persistent", True, "a block holds all of its rows at once")
_staged_needs("shared_tiles", 0, "registers hold every tile")


@rule("staging", f"staged {_TILE} register_limit")
def _staged_length(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.staged or g.max_splits <= (room := min(tile_room(problem, p), MAX_TILES_IN_REGISTERS)):
        return None
    held = room * p.tile_width
    return f"staged=True, but a row of {problem.reduce_size:,} is too long: its threads hold {held:,}"


@rule("second sums", "finishes_sums")
def _finishing(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.finishes_sums or problem.summed or problem.result_sums:
        return None
    return "finishes_sums=True needs a sum over a second set of axes"


@rule("tile shape", "rows_per_thread")
def _rows(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.rows_per_thread == 1 or problem.fastest_dim:
        return None
    return f"rows_per_thread={p.rows_per_thread} needs an inner tile; an outer one has unroll_factor for that"


@rule("16-byte access", "vectorize_factor")
def _access_size(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    size = p.vectorize_factor * problem.itemsize
    if size <= MAX_ACCESS_BYTES:
        return None
    return (
        f"vectorize_factor={p.vectorize_factor} makes a {size}-byte access, "
        f"and {MAX_ACCESS_BYTES} bytes is the most"
    )


_power_of_two("vectorize_factor", MAX_ACCESS_BYTES)
_power_of_two("num_warps", MAX_WARPS_PER_BLOCK)
_power_of_two("tile_width", MAX_WARPS_PER_BLOCK * WARP_SIZE * MAX_ACCESS_BYTES)
_power_of_two("row_fold", MAX_ROW_FOLD)
_power_of_two("rows_per_thread", MAX_ROWS_PER_THREAD)
_within("register_limit", MIN_REGISTER_LIMIT, MAX_REGISTERS_PER_THREAD)
_within("unroll_factor", 1, MAX_TILES_IN_REGISTERS)
_within("cached_tiles", 0, MAX_TILES_IN_REGISTERS)
_within("exchange_hops", 0, 2)
_within("num_stages", 1, MAX_STAGES)


@rule("row folding", "row_fold")
def _fold(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.row_fold == 1 or problem.foldable:
        return None
    return f"row_fold={p.row_fold} needs an outer reduction whose rows follow each other with no gap"


@rule("vector alignment", "vectorize_factor row_fold")
def _alignment(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    most = problem.max_vectorize_factor(p.row_fold)
    if p.vectorize_factor <= most:
        return None
    return (
        f"vectorize_factor={p.vectorize_factor}, but pointer alignment, strides and the contiguous extent "
        f"allow {most} at most"
    )


@rule("tile shape", "vectorize_factor tile_width num_warps")
def _tile_shape(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.vectorize_factor <= p.tile_width <= g.threads * p.vectorize_factor:
        return None
    return (
        f"tile_width={p.tile_width} must lie between one vector of {p.vectorize_factor} "
        f"and the block's {g.threads * p.vectorize_factor} elements, one vector for each thread; "
        "pointer alignment, strides and the contiguous extent allow vectors of "
        f"{problem.max_vectorize_factor(MAX_ROW_FOLD)} at most"
    )


@rule("block size", "num_warps register_limit")
def _block_size(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if blocks_per_sm(device, p.num_warps, p.register_limit) > 0:
        return None
    return f"a block of num_warps={p.num_warps} with register_limit={p.register_limit} does not fit on an SM"


@rule("no idle splits", "grid_splits")
def _splits_ever(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.grid_splits <= problem.reduce_size:
        return None
    return f"grid_splits={p.grid_splits} exceeds the {problem.reduce_size} elements of the reduction"


@rule("no idle splits", f"{_TILE} grid_splits")
def _splits(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.grid_splits <= g.max_splits:
        return None
    return f"grid_splits={p.grid_splits}, but the reduction has work for only {g.max_splits} blocks"


@rule("re-entrancy", "reentrant entrances")
def _entrances(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.reentrant or p.entrances == 1:
        return None
    return f"entrances={p.entrances} needs reentrant=True"


@rule("re-entrancy", "reentrant row_fold")
def _folded_loop(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.reentrant or p.row_fold == 1:
        return None
    return "reentrant needs row_fold=1: folding spreads a result over all tiles, so none can finish alone"


@rule("re-entrancy", f"{_TILE} entrances")
def _even_entrances(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if (p.entrances - 1) * g.groups < g.tiles:
        return None
    cause = f"entrances={p.entrances}, but with {g.tiles} output tiles no block would enter that often"
    if p.grouped and g.period > 1:
        return f"{cause}: results stay whole only in runs of {g.period} tiles"
    return cause


@rule("grid limits", f"{_GRID} flip_grid")
def _grid_limits(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    x, y = g.grid
    if x <= MAX_GRID_X and y <= MAX_GRID_Y:
        return None
    return (
        f"with flip_grid={p.flip_grid} and grid_splits={p.grid_splits} the grid is {x} × {y}, "
        f"and the limit is {MAX_GRID_X:,} × {MAX_GRID_Y:,}"
    )


@rule("cooperative launch", "cooperative")
def _can_cooperate(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.cooperative and not device.cooperative_launch:
        return "cooperative=True, but this device has no cooperative launch"
    if not p.cooperative or problem.passes > 1:
        return None
    return "a plain reduction needs no cooperative launch"


@rule("cooperative launch", f"{_TILE} cooperative grid_splits")
def _needs_barrier(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.cooperative or g.partials > 1:
        return None
    return "cooperative=True needs a result that several blocks share"


@rule("cooperative launch", "cooperative exchange_hops")
def _polls(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.cooperative or not p.exchange_hops:
        return None
    return f"exchange_hops={p.exchange_hops} waits for other blocks, which needs cooperative=True"


@rule("clusters", "clustered")
def _has_clusters(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.clustered and not device.has_clusters:
        return "clustered=True, but this device has no clusters"
    if not p.clustered or problem.passes > 1:
        return None
    return "clustered=True needs a normalization: where data is used once, no block waits for another"


@rule("clusters", "grid_splits clustered")
def _cluster_size(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.clustered or 2 <= p.grid_splits <= MAX_CLUSTER_BLOCKS:
        return None
    return f"grid_splits={p.grid_splits}, but a cluster has 2 to {MAX_CLUSTER_BLOCKS} blocks"


@rule("clusters", "clustered cooperative exchange_hops")
def _cluster_waits(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.clustered or (p.cooperative and p.exchange_hops == 1):
        return None
    return "a cluster's blocks read each other's partials, which needs cooperative=True and exchange_hops=1"


@rule("clusters", f"{_TILE} clustered")
def _cluster_tile(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.clustered or p.row_fold * g.reach == 1:
        return None
    return "a cluster serves one output tile, so rows cannot be folded, and no group may span two tiles"


@rule("clusters", "clustered flip_grid")
def _cluster_axis(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.clustered or p.flip_grid:
        return None
    return "a cluster lies along grid x, which needs flip_grid=True"


@rule("resident blocks", f"{_GRID} register_limit cooperative")
def _resident(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    most = resident_blocks(device, p)
    if not p.cooperative or g.blocks <= most:
        return None
    return (
        f"a cooperative grid of {g.blocks} blocks (grid_splits={p.grid_splits}) exceeds the {most} "
        "that are resident at once"
    )


@rule("persistence", "persistent")
def _can_persist(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if problem.is_elementwise:  # its blocks share no result, so they need not all be on chip at once
        return None
    needed = problem.input_bytes // problem.keep_size
    if not p.persistent or needed <= device.sm_count * device.registers_per_sm * REGISTER_BYTES:
        return None
    return f"persistent=True, but the {needed:,} bytes of one reduction exceed all the registers on chip"


@rule("persistence", "cached_tiles")
def _can_cache(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.cached_tiles or problem.passes > 1:
        return None
    return "a plain reduction has no epilogue to keep cached_tiles for"


@rule("persistence", "persistent cached_tiles")
def _nothing_streamed(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not (p.persistent and p.cached_tiles):
        return None
    return "persistent holds every tile, so cached_tiles must be 0"


@rule("persistence", "reentrant persistent num_stages")
def _no_loop(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.persistent or p.num_stages == 1 or p.reentrant:
        return None
    return "a persistent kernel can pipeline only its entrances, so num_stages needs reentrant=True"


@rule("persistence", f"{_TILE} grid_splits cooperative persistent cached_tiles")
def _one_launch(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if g.exchange != "launches" or not (p.persistent or p.cached_tiles):
        return None
    return (
        "registers do not outlive a launch: persistent and cached_tiles need cooperative=True across blocks"
    )


@rule("registers", f"{_TILE} register_limit grid_splits persistent")
def _fits_on_chip(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    room = min(tile_room(problem, p), MAX_TILES_IN_REGISTERS)
    if not p.persistent or g.steps <= room:
        return None
    return f"persistent=True would keep {g.steps} tiles in each block, and its registers hold {room}"


@rule("persistence", f"{_TILE} grid_splits persistent unroll_factor")
def _covers(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.persistent or g.steps <= p.unroll_factor:
        return None
    return f"a persistent block holds unroll_factor={p.unroll_factor} tiles, and has {g.steps} to hold"


@rule("registers", "vectorize_factor rows_per_thread register_limit unroll_factor cached_tiles")
def _registers(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    room = tile_room(problem, p)
    if max(p.unroll_factor, p.cached_tiles) <= room:
        return None
    return (
        f"unroll_factor={p.unroll_factor} and cached_tiles={p.cached_tiles}, but "
        f"register_limit={p.register_limit} leaves registers for {room} tiles"
    )


@rule("pipelining", "vectorize_factor persistent num_stages")
def _pipelining(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if p.num_stages == 1 or p.staged or can_pipeline(problem, device, p) or prefetches(problem, p):
        return None
    return f"num_stages={p.num_stages} needs asynchronous copies: accesses of 4 bytes or more, and sm_80"


_COPIES = "asynchronous copies: sm_80, contiguous inputs of 16 or 32 bits, and accesses of 4 bytes or more"


@rule("pipelining", "vectorize_factor cooperative persistent num_stages")
def _loading_ahead(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not loads_ahead(p):
        return None
    if p.num_stages > 2:
        return f"num_stages={p.num_stages}, but blocks that wait load only one entrance ahead, which is 2"
    return None if can_copy(problem, device, p) else f"num_stages=2 in blocks that wait needs {_COPIES}"


@rule("shared tiles", "vectorize_factor shared_tiles")
def _can_share(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.shared_tiles:
        return None
    if problem.passes == 1:
        return "a plain reduction has no epilogue to keep shared_tiles for"
    if problem.sums_across:
        return "shared_tiles have no registers for the running sums of a second sum across results"
    return None if can_copy(problem, device, p) else f"shared_tiles={p.shared_tiles} needs {_COPIES}"


@rule("shared tiles", "persistent shared_tiles")
def _nothing_to_share(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not (p.persistent and p.shared_tiles):
        return None
    return "persistent holds every tile in registers, so shared_tiles must be 0"


@rule("shared tiles", f"{_TILE} grid_splits cooperative shared_tiles")
def _shared_in_one_launch(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    if not p.shared_tiles or g.exchange != "launches":
        return None
    return "shared memory does not outlive a launch: shared_tiles needs cooperative=True across blocks"


@rule("shared memory", f"{_GRID} register_limit cooperative clustered {_RESIDENCY}")
def _shared_memory(problem: Problem, device: Device, p: ReductionParams, g: Geometry) -> str | None:
    shared, needed = shared_bytes(g), g.blocks if p.cooperative else 1
    if needed <= resident_blocks(device, p, shared):
        return None
    return (
        f"with num_stages={p.num_stages} and shared_tiles={p.shared_tiles} a block takes {shared:,} bytes "
        f"of shared memory, too much for {needed} to be resident"
    )
