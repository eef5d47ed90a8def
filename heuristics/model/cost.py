"""How long a schedule should take. `work_of` counts what it does, and `predict` prices that."""

from math import sqrt
from typing import NamedTuple

from heuristics.arithmetic import cdiv
from heuristics.device import LINE_BYTES, WARP_SIZE, Costs, Device
from heuristics.model.geometry import Exchange, Geometry
from heuristics.model.resources import (
    RESERVED_SHARED_BYTES,
    blocks_per_sm,
    copied_bytes,
    loads_ahead,
    register_demand,
)
from heuristics.model.sectors import is_a_wide_table, wasted_bytes
from heuristics.params import ReductionParams
from heuristics.problem import Problem

SCHEDULERS_PER_SM = 4
INSTRUCTIONS_PER_VALUE = 2
# Words that go from SM to SM take this share of the time of a store to L2 and a poll for it.
CLUSTER_SHARE = 0.5
# A transposed tile changes hands between two barriers, which take this share of a wait for loads.
TURNING_WAITS = 0.75
# A staged element has an address in shared memory, an access there, and a share in its run's copy.
STAGING_VALUES = 4
SUMMING_VALUES = 2  # a second sum masks its term, and adds it
# A vector that takes two loads uses half of each sector in either. Rows that differ cannot share that work.
HALVED_LOAD_VALUES = 4


class Work(NamedTuple):
    """Counts, in which no cost has a part. Those of blocks and warps are for the busiest SM."""

    launches: int
    moved_bytes: float
    """Each tensor once, partial sums there and back, and the unused parts of sectors."""
    streamed_bytes: float
    """What does not stay on chip, and so is read again by each of `later_passes`."""
    later_passes: int
    l2_bytes: int
    run_bytes: int
    dram_us_per_byte: float
    rounds: int
    """Waves of blocks, times their entrances."""
    waits: float
    """For batches of loads, one after another in a round."""
    warps: int
    lines: float
    """That a warp touches."""
    values: int
    merged_values: int
    """That a thread works out for its elements, and that it merges with other lanes."""
    unrolled_instructions: int
    """Roughly, the length of the code."""
    block_barriers: int
    exchange: Exchange
    exchanges: int
    relayed: bool
    clustered: bool
    partials: float
    """That a thread reads in each exchange."""
    blocks: int
    loads_ahead: bool
    """The next wave's loads are under way during an exchange."""


class Prediction(NamedTuple):
    """In µs. Memory traffic and the blocks' own work overlap, so `us` is less than the sum of the rest."""

    us: float
    launch: float
    exchange: float
    dram: float
    l2: float
    cache_lines: float
    latency: float
    arithmetic: float

    @property
    def parts(self) -> dict[str, float]:
        """By name, the largest first."""
        return dict(sorted(zip(_PART_NAMES, self[1:], strict=True), key=lambda part: -part[1]))


_PART_NAMES = ["launches", "the exchange", "DRAM traffic", "L2 traffic", "cache lines in the SMs"]
_PART_NAMES += ["waiting for loads", "arithmetic"]


def work_of(geometry: Geometry, device: Device) -> Work:
    problem, p, exchange = geometry.problem, geometry.params, geometry.exchange
    fixed, each = register_demand(problem, p)
    registers = min(p.register_limit, fixed + each * max(p.held_tiles, p.unroll_factor))
    blocks = cdiv(geometry.blocks, device.sm_count)
    shared = RESERVED_SHARED_BYTES + copied_bytes(geometry)
    streamed = geometry.streamed_steps
    batches = cdiv(streamed, p.unroll_factor)
    tiles = p.tiles_on_chip + batches * p.unroll_factor  # masked ones cost as much as the rest
    run = min(p.tile_width, problem.run_length * p.row_fold) * problem.itemsize
    if problem.fastest_dim and problem.run_length == problem.reduce_size <= p.tile_width:
        run *= geometry.keep_tile  # whole rows follow each other
    if p.staged:
        run = geometry.keep_tile * problem.reduce_size * problem.itemsize
    adds_up_later = bool(problem.summed or problem.result_sums) and not p.finishes_sums
    each_element = problem.passes * len(problem.loaded_itemsizes) + sum(problem.accumulators)
    elements = p.vectorize_factor * p.rows_per_thread
    state = sum(problem.accumulators)
    turned = TURNING_WAITS * tiles * len(problem.transposed)
    unrolled = p.held_tiles + (not p.persistent) * p.unroll_factor
    lanes = p.tile_width // p.vectorize_factor if problem.fastest_dim else geometry.threads
    turns = p.entrances if p.cooperative else 1
    merged = problem.keep_size if exchange == "last_arriver" and p.row_fold > 1 else geometry.merged_results
    partial_bytes = 2 * problem.accumulator_itemsize * geometry.partial_sums
    return Work(
        launches=(problem.passes if exchange == "launches" else 1) + adds_up_later,
        moved_bytes=problem.moved_bytes + partial_bytes + wasted_bytes(geometry),
        streamed_bytes=problem.input_bytes * streamed / geometry.steps,
        later_passes=problem.passes - 1,
        l2_bytes=device.l2_bytes * turns,
        run_bytes=problem.input_bytes if geometry.tiles == 1 else run,
        dram_us_per_byte=1e6 / device.dram_bandwidth,
        rounds=cdiv(blocks, max(1, blocks_per_sm(device, p.num_warps, registers, shared))) * p.entrances,
        waits=(problem.passes * batches + bool(p.tiles_on_chip)) / max(1, p.num_stages - 1) + turned,
        warps=blocks * p.entrances * p.num_warps,
        lines=tiles
        * len(problem.full_size)
        * max(1, WARP_SIZE * elements * problem.itemsize / min(run, LINE_BYTES)),
        values=tiles
        * (elements + 1)
        * (each_element + problem.body.extra_instructions // INSTRUCTIONS_PER_VALUE)
        + tiles * elements * _handled_values(geometry),
        unrolled_instructions=unrolled * elements * problem.body.instructions,
        merged_values=state * (p.rows_per_thread if problem.fastest_dim else p.vectorize_factor),
        block_barriers=len(problem.accumulators) * (lanes > WARP_SIZE),
        exchange=exchange,
        exchanges=len(problem.accumulators) * turns * (exchange != "none"),
        relayed=p.exchange_hops == 2,
        clustered=p.clustered,
        partials=geometry.partials * merged / geometry.threads,
        blocks=geometry.blocks,
        loads_ahead=loads_ahead(p),
    )


def _handled_values(geometry: Geometry) -> int:
    """What an element's other operands take, counted as values that it works out."""
    problem = geometry.problem
    broadcast, vector = problem.broadcast_inputs, geometry.params.vectorize_factor
    gathered = sum(o.loads for o in problem.tiled if o.table)
    staged = len(problem.in_runs) if geometry.params.staged else 0
    halved = sum(is_a_wide_table(problem, operand, vector) for operand in broadcast)
    handled = len(broadcast) + gathered + HALVED_LOAD_VALUES * halved
    return handled + SUMMING_VALUES * len(problem.summed) + STAGING_VALUES * staged


def predict(work: Work, costs: Costs) -> Prediction:
    launch = costs.launch_us + (work.launches - 1) * costs.next_launch_us
    launch += work.unrolled_instructions * costs.fetch_us
    waiting = {"mailbox": costs.poll_us, "barrier": costs.grid_barrier_us, "last_arriver": costs.arrival_us}
    wait = waiting.get(work.exchange, 0) * (CLUSTER_SHARE if work.clustered else 1)
    each = wait + work.relayed * costs.relay_us
    exchange = work.exchanges * (each + work.partials * costs.partial_us + work.blocks * costs.crowding_us)

    # A later pass reads backwards, so it finds the tail of the stream still in L2.
    kept = min(work.streamed_bytes, costs.usable_l2 * work.l2_bytes)
    dram_bytes = work.moved_bytes + work.later_passes * (work.streamed_bytes - kept)
    dram = (
        dram_bytes
        * (1 + costs.run_waste_bytes / work.run_bytes)
        * work.dram_us_per_byte
        / costs.dram_efficiency
    )
    l2 = work.later_passes * kept * costs.l2_us_per_mb / 1e6
    lines = work.warps * work.lines * costs.line_us
    memory = ((dram + l2) ** 4 + lines**4) ** 0.25  # whichever is the slower, with a rounded corner

    latency = work.rounds * (work.waits * costs.latency_us + work.block_barriers * costs.block_barrier_us)
    issues = (work.warps + work.rounds * costs.lone_warps) / SCHEDULERS_PER_SM
    arithmetic = issues * (work.values * costs.element_us + work.merged_values * costs.merge_us)
    own = latency + arithmetic
    if work.loads_ahead:  # only the last wave's share of the work and of the waits has no loads beside it
        last = (own + exchange) / work.rounds
        together = last + sqrt(memory**2 + (own + exchange - last) ** 2)
        return Prediction(launch + together, launch, exchange, dram, l2, lines, latency, arithmetic)
    # Blocks start in step, and later rounds drift apart and overlap, unless each waits at an exchange.
    exposed = 1 if work.exchanges > 1 else costs.exposed_share / sqrt(work.rounds)
    together = sqrt(memory**2 + own**2 + 2 * exposed * memory * own)
    return Prediction(launch + exchange + together, launch, exchange, dram, l2, lines, latency, arithmetic)


def prediction(geometry: Geometry, device: Device) -> Prediction:
    return predict(work_of(geometry, device), device.costs)


def predicted_us(problem: Problem, device: Device, params: ReductionParams) -> float:
    """A model's estimate of the GPU time in a CUDA graph, in µs. It is no measurement."""
    return prediction(Geometry(problem, params), device).us
