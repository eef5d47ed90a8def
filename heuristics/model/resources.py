"""Registers and shared memory that a schedule needs, and the blocks that then fit on the card."""

from heuristics.arithmetic import cdiv
from heuristics.device import KIB, MAX_ACCESS_BYTES, WARP_SIZE, Device
from heuristics.model.geometry import Geometry
from heuristics.params import ReductionParams, varied
from heuristics.problem import Problem
from heuristics.problem.body import LIGHT_INSTRUCTIONS
from heuristics.problem.operand import Operand
from heuristics.problem.problem import COPIED_ITEMSIZES

REGISTER_BYTES = 4
WORD_BYTES = 8  # blocks exchange their state in pieces of this size
REGISTER_GRANULE = 8  # a thread's registers are allocated in eights
REGISTER_BANKS = 4  # an SM's register file is four quarters, and a warp lives in one
BASE_REGISTERS = 28  # pointers, indices and temporaries, as read from kernels compiled for sm_90
INNER_BASE_REGISTERS = 24  # an inner tile has one index for its row, and not one for each element
DIVISION_REGISTERS = 4  # for an index that is split over several axes
PEELING_REGISTERS = 8  # a row's own start and end, and the elements of its two ends
MOST_TEMPORARIES = 2
TRANSPOSED_ADDRESS_REGISTERS = 3  # each tile also has a pointer and a mask in the other order
RESERVED_SHARED_BYTES = KIB  # the driver's share of each block
SHARED_GRANULE = 128  # a block's shared memory is allocated in pieces of this size
RUN_ALIGNMENT = 8  # a staged run is copied from a multiple of this many elements: 16 bytes or more
MIN_ASYNC_COPY_BYTES = 4  # cp.async moves 4, 8 or 16 bytes
ASYNC_COPY_CAPABILITY = (8, 0)
# In a cluster, the assembler starts a pass before the one before it ends. An outer tile then needs this
# many more registers.
CLUSTER_REGISTERS = 32
# Tiles of a late input that are in flight together: enough to overlap, and few registers.
LATE_TILES = 2
MOST_LATE_TILES = 8  # a later pass then seldom waits for one
# With this many registers in one such tile, as a rotary embedding has, its own loads overlap enough.
MANY_LATE_REGISTERS = 32
# The same for an input that only the first pass reads, where the block holds something made of it.
FEWEST_IN_FLIGHT = 2
# A mailbox slot that is being polled takes four registers, and they share the thread with the held tiles.
MOST_SLOTS_IN_FLIGHT = 4


def _vector_registers(params: ReductionParams, itemsize: int) -> int:
    return cdiv(params.vectorize_factor * itemsize, REGISTER_BYTES) * params.rows_per_thread


def tile_registers(problem: Problem, params: ReductionParams) -> int:
    """Registers that one tile of every input takes in each thread, late ones aside."""
    return sum(_vector_registers(params, size) for size in problem.loaded_itemsizes)


def _kept_registers(problem: Problem, params: ReductionParams) -> int:
    """Registers that one held tile takes between passes."""
    return sum(_vector_registers(params, size) for size in problem.kept_itemsizes)


def _late_registers(problem: Problem, params: ReductionParams) -> int:
    return sum(_vector_registers(params, o.itemsize) for o in problem.tiled if o.late)


def late_tiles(problem: Problem, params: ReductionParams) -> int:
    """Tiles of the late inputs that are in flight together."""
    return LATE_TILES if _late_registers(problem, params) < MANY_LATE_REGISTERS else 1


def late_tiles_ahead(problem: Problem, params: ReductionParams) -> int:
    """As `late_tiles`, or more where held columns leave registers over. They load during the exchange."""
    (fixed, each), usual = register_demand(problem, params), late_tiles(problem, params)
    spare = params.register_limit - fixed - params.held_tiles * each
    has_room = spare >= 2 * (MOST_LATE_TILES - usual) * _late_registers(problem, params)  # with a margin
    waits = params.persistent and params.cooperative and not problem.fastest_dim
    return MOST_LATE_TILES if waits and has_room else usual


def _fixed_registers(problem: Problem, params: ReductionParams) -> int:
    """An estimate of the registers in use beside the tiles."""
    state, base = problem.state_size, BASE_REGISTERS
    if problem.fastest_dim and problem.sums_across:
        values = state
    elif problem.fastest_dim and not problem.transposed:
        # A row has one count, and one set of coefficients for the epilogue.
        values, base = state - problem.body.variance, INNER_BASE_REGISTERS
    else:  # each element of a vector has its own state, and later its own coefficients
        coefficients = min(2, len(problem.kept_itemsizes)) if problem.passes > 1 else 0
        values = max(state + coefficients, problem.body.row_values)
    if not problem.sums_across:  # as many as there are running sums are taken to be those same sums
        values += max(0, len(problem.summed) - state)
    late = late_tiles(problem, params) * _late_registers(problem, params)
    indexing = DIVISION_REGISTERS * (sum(problem.reduced) > 1 or problem.group_size > 1)
    # A long chain of arithmetic is interleaved over a vector's elements, each with temporaries of its own.
    values += min(MOST_TEMPORARIES, cdiv(problem.body.extra_instructions, LIGHT_INSTRUCTIONS))
    ends = PEELING_REGISTERS * problem.peeled
    return base + indexing + ends + late + values * _vector_registers(params, problem.accumulator_itemsize)


def _sum_registers(problem: Problem, params: ReductionParams) -> int:
    """For sums across results, each tile has its own running sums, and addresses that outlive an entrance."""
    if not problem.sums_across:
        return 0
    each = _vector_registers(params, problem.accumulator_itemsize)
    if adds_vectors_up(problem):
        each = problem.accumulator_itemsize // REGISTER_BYTES
    # Single elements lie at small, fixed distances from one address.
    addresses = 2 * len(problem.kept_itemsizes) if params.vectorize_factor > 1 else 0
    # Weights are loaded once, and then stay widened. The estimate for one was read from such kernels.
    weights = [
        o for o in problem.tiled if o.is_read and not (o.late or o.table) and o not in problem.full_size
    ]
    widening = sum(each - _vector_registers(params, o.itemsize) for o in weights[1:] if problem.fastest_dim)
    return addresses + len(problem.summed) * each + max(0, widening)


def adds_vectors_up(problem: Problem) -> bool:
    """Whether a vector's elements all go into the same sum across results, so that one register holds it."""
    return not problem.fastest_dim and not (problem.slab and problem.slab.apart)


def register_demand(problem: Problem, params: ReductionParams) -> tuple[int, int]:
    """The fixed registers, and those of each tile, which also takes one for each address."""
    key = (params.vectorize_factor, params.rows_per_thread)
    if key not in problem.register_demands:
        fixed, sums = _fixed_registers(problem, params), _sum_registers(problem, params)
        loaded = tile_registers(problem, params) + len(problem.loaded_itemsizes)
        kept = _kept_registers(problem, params) + len(problem.kept_itemsizes)
        if kept < loaded:  # then only a few tiles of the inputs are in registers at a time
            fixed += FEWEST_IN_FLIGHT * (loaded - kept)
        addresses = TRANSPOSED_ADDRESS_REGISTERS * bool(problem.transposed)
        problem.register_demands[key] = (fixed, kept + sums + addresses)
    return problem.register_demands[key]


def tile_room(problem: Problem, params: ReductionParams) -> int:
    """Tiles that fit in a thread's registers at once."""
    fixed, each = register_demand(problem, params)
    return max(0, params.register_limit - fixed) // each


def tiles_in_flight(problem: Problem, params: ReductionParams, tiles: int) -> int:
    """Of a batch of `tiles`, how many can have all their inputs in registers, and not only what is kept."""
    fixed, each = register_demand(problem, params)
    extra = tile_registers(problem, params) - _kept_registers(problem, params)
    if extra <= 0:
        return tiles
    return min(tiles, FEWEST_IN_FLIGHT + max(0, params.register_limit - fixed - tiles * each) // (2 * extra))


def fits_widened(problem: Problem, params: ReductionParams) -> bool:
    """Whether the held tiles fit in registers as accumulators, so that they need converting only once."""
    narrow = _kept_registers(problem, params)
    wide = len(problem.kept_itemsizes) * _vector_registers(params, problem.accumulator_itemsize)
    overlap = CLUSTER_REGISTERS * (params.clustered and not problem.fastest_dim)
    taken = params.held_tiles * (wide - narrow) + overlap
    spare = varied(params, {"register_limit": params.register_limit - taken})
    return tile_room(problem, spare) >= params.held_tiles


def can_pipeline(problem: Problem, device: Device, params: ReductionParams) -> bool:
    size = params.vectorize_factor * problem.operands[0].itemsize
    return size >= MIN_ASYNC_COPY_BYTES and device.compute_capability >= ASYNC_COPY_CAPABILITY


def can_copy(problem: Problem, device: Device, params: ReductionParams) -> bool:
    """Whether each vector of the large inputs can go to shared memory in one asynchronous copy."""
    inputs = problem.large_inputs
    if not inputs or problem.transposed or device.compute_capability < ASYNC_COPY_CAPABILITY:
        return False
    return all(
        o.strides[-1] == 1
        and o.itemsize in COPIED_ITEMSIZES
        and o.itemsize * params.vectorize_factor >= MIN_ASYNC_COPY_BYTES
        for o in inputs
    )


def loads_ahead(params: ReductionParams) -> bool:
    """Whether a block copies its next wave's tiles into shared memory while it works on this wave's.

    Triton's own pipeline serves only loops in which no block waits for another.
    """
    return params.persistent and params.cooperative and params.num_stages > 1


def slot_bytes(geometry: Geometry) -> int:
    """The shared memory that one tile of every large input takes."""
    return geometry.tile_elements * sum(o.itemsize for o in geometry.problem.large_inputs)


def obstacle_to_staging(problem: Problem, device: Device) -> str | None:
    """What `staged` needs, and the problem or the device lacks."""
    main = problem.operands[0]
    if device.compute_capability < ASYNC_COPY_CAPABILITY:
        return "it needs the asynchronous copies of sm_80 or later"
    if problem.passes == 1 and not problem.is_elementwise:
        return "it needs a normalization, since a plain reduction never holds its rows"
    if problem.reduced != tuple(sorted(problem.reduced)) or problem.reduce_size == 1:
        return "it needs rows in one piece: only the innermost axes may be reduced, over several elements"
    if main.itemsize not in COPIED_ITEMSIZES:
        return f"it needs elements of 16 or 32 bits, and {main.name} is {main.dtype}"
    if main.alignment < MAX_ACCESS_BYTES:
        return f"it needs an alignment of 16 bytes, and {main.name} has {main.alignment}"
    if main not in problem.in_runs:
        return f"it needs contiguous rows with no gaps between them, unlike those of {main.name}"
    # A copy counts as a read of all its 16 bytes, even if it keeps only some.
    if (elements := problem.elements) % RUN_ALIGNMENT:
        return f"it needs a multiple of {RUN_ALIGNMENT} elements: with {elements:,} a copy would pass the end"
    return None


def run_batches(geometry: Geometry, operand: Operand) -> int:
    """The vectors that each thread moves, for one tensor's rows in a staged block."""
    elements = geometry.params.held_tiles * geometry.tile_elements + RUN_ALIGNMENT
    return cdiv(elements * operand.itemsize, geometry.threads * MAX_ACCESS_BYTES)


def run_bytes(geometry: Geometry, operand: Operand) -> int:
    return run_batches(geometry, operand) * geometry.threads * MAX_ACCESS_BYTES


def copied_bytes(geometry: Geometry) -> int:
    """Shared memory that Triton does not know of: copies of tiles or of runs, and a cluster's words."""
    params = geometry.params
    if params.staged:
        staged = geometry.problem.in_runs
        return sum(run_bytes(geometry, o) * (o.is_read * params.num_stages + o.output) for o in staged)
    slots = params.held_tiles if loads_ahead(params) else params.shared_tiles
    tiles = slots and slots * slot_bytes(geometry)
    return tiles + _word_bytes(geometry) if params.clustered else tiles


def _word_bytes(geometry: Geometry) -> int:
    """Room for every stage's state, and twice that in a loop."""
    problem = geometry.problem
    words = sum(cdiv(count * problem.accumulator_itemsize, WORD_BYTES) for count in problem.accumulators)
    return (1 + geometry.params.reentrant) * words * geometry.tile_results * WORD_BYTES


def prefetches(problem: Problem, params: ReductionParams) -> bool:
    """Accesses too narrow for an asynchronous copy get another pipeline: later rows are fetched into L2."""
    narrow = params.vectorize_factor * problem.operands[0].itemsize < MIN_ASYNC_COPY_BYTES
    return narrow and params.persistent and problem.fastest_dim and not (problem.peeled or params.staged)


def triton_pipelines(problem: Problem, params: ReductionParams) -> bool:
    """Whether `num_stages` is left to Triton. Other kernels load ahead by themselves."""
    return not (prefetches(problem, params) or loads_ahead(params) or params.staged)


def shared_bytes(geometry: Geometry) -> int:
    """A bound on a block's shared memory: copies, a pipeline's buffers, and scratch for reductions."""
    problem, params = geometry.problem, geometry.params
    late = sum(o.itemsize for o in problem.tiled if o.late)
    tile_bytes = geometry.tile_elements * (
        sum(problem.loaded_itemsizes) + late + problem.body.regathered_bytes
    )
    stages = params.num_stages if triton_pipelines(problem, params) else 1
    buffers = (stages - 1) * params.unroll_factor * tile_bytes
    lanes = min(geometry.tile_elements, geometry.keep_tile * params.num_warps)
    scratch = problem.state_size * lanes * problem.accumulator_itemsize
    tritons = max(buffers, scratch, geometry.tile_elements * problem.accumulator_itemsize)
    return tritons + copied_bytes(geometry) + RESERVED_SHARED_BYTES


def blocks_per_sm(device: Device, num_warps: int, registers: int, shared: int = RESERVED_SHARED_BYTES) -> int:
    warp_registers = cdiv(registers, REGISTER_GRANULE) * REGISTER_GRANULE * WARP_SIZE
    warps = device.registers_per_sm // REGISTER_BANKS // warp_registers * REGISTER_BANKS
    warps = min(warps, device.max_threads_per_sm // WARP_SIZE)
    return min(warps // num_warps, device.max_blocks_per_sm, device.shared_memory_per_sm // shared)


def resident_blocks(device: Device, params: ReductionParams, shared: int = RESERVED_SHARED_BYTES) -> int:
    """Blocks that are certain to run at the same time."""
    return device.sm_count * blocks_per_sm(device, params.num_warps, params.register_limit, shared)
