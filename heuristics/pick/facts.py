"""The questions that rules ask about a problem, and the sizes that several regimes share."""

from typing import NamedTuple

from heuristics.arithmetic import cdiv, ceil_pow2, is_pow2
from heuristics.device import KIB, MAX_ACCESS_BYTES, SECTOR_BYTES, WARP_SIZE, Device
from heuristics.model.resources import REGISTER_BYTES
from heuristics.model.sectors import lies_across
from heuristics.problem import Problem

# Three sizes of block. Smaller ones cannot fill an SM, which holds only 16 to 32 blocks.
SMALL_WARPS = 4
# With 255 registers a thread, one of these fills an SM's register file. With 128, two share it.
MEDIUM_WARPS = 8
# Merging results across more warps than this costs more than their loads gain.
LARGE_WARPS = 16

# Half of what a thread may have, so that an SM holds 16 warps.
USUAL_REGISTER_LIMIT = 128
# Half of that, so that it holds 32.
LEAN_REGISTER_LIMIT = 64
WIDEST_OUTER_TILE = 1024
# The share of the register file that can hold data. The rest holds addresses and running state.
DATA_SHARE_OF_REGISTERS = 0.7
# All tiles have the same number of splits, which leaves some SMs idle. This share of them must have work.
LEAST_FILL = 0.8
# Short blocks should come in this many rounds, or the card is idle for much of the last one.
SHORT_BLOCK_ROUNDS = 8
# A masked lane takes all of a real one's arithmetic. Sparing this share of them is worth a smaller batch.
MASKED_SHARE = 0.125
# Up to this much input for each SM, time is latency, and narrow or half-used accesses cost nothing.
LATENCY_BOUND_BYTES = 32 * KIB
# From this many instructions an element, as a norm with its activation takes, each warp waits for its own
# arithmetic, and the assembler runs short of registers and predicates.
BUSY_INSTRUCTIONS = 21


def is_plain(problem: Problem) -> bool:
    """Whether each element is used once, as in a sum. A normalization uses it again for its output."""
    return problem.passes == 1


def is_variance(problem: Problem) -> bool:
    """Whether partial results are slow to merge: two variances take a division, and two sums an addition."""
    return problem.body.variance


def is_costly_plain(problem: Problem) -> bool:
    """Whether a plain reduction takes more arithmetic than a sum, as a variance or an argmax does."""
    return problem.passes == 1 and problem.state_size > 1


def is_busy(problem: Problem) -> bool:
    """Whether each element takes clearly more arithmetic than in a norm alone."""
    return problem.body.instructions >= BUSY_INSTRUCTIONS


def takes_exponents(problem: Problem) -> bool:
    """Whether a plain reduction is a log-sum-exp or the like, whose arithmetic is as slow as its loads."""
    return is_costly_plain(problem) and not (is_variance(problem) or finds_an_index(problem))


def writes_elements(problem: Problem) -> bool:
    """Whether an output is as large as the input, as the gradient of a GELU is beside that of its bias."""
    return any(operand.output for operand in problem.tiled)


def finds_an_index(problem: Problem) -> bool:
    """As an argmax does. Left to itself, the assembler moves each of its loads down to its comparison."""
    return any(operand.is_index for operand in problem.operands)


def has_weights_along_rows(problem: Problem) -> bool:
    """Whether the output needs a broadcast input for each position in a row, as a layer norm's does."""
    return any(operand.late and operand not in problem.full_size for operand in problem.tiled)


def spans_axes(problem: Problem, vector: int) -> bool:
    """Whether a vector crosses the end of an axis that a broadcast input tells apart from the next."""
    last = problem.extents[-1]
    is_cut = last % vector > 0 and not (is_pow2(last) or problem.peeled)
    return is_cut and any(operand.is_read and operand not in problem.full_size for operand in problem.tiled)


def is_narrow(problem: Problem, vector: int) -> bool:
    """Whether a load moves under 8 bytes, so that issuing loads, and not memory, bounds the time."""
    return vector * problem.itemsize < MAX_ACCESS_BYTES // 2


def is_widest(problem: Problem, vector: int) -> bool:
    """Whether a load moves 16 bytes, the most that one can."""
    return vector * problem.itemsize == MAX_ACCESS_BYTES


def has_a_scattered_input(problem: Problem) -> bool:
    """Whether a turned input has no vectors of its own, so that each element takes a load."""
    return any(
        o.table or not lies_across(problem, o) or o.strides[-1] * o.itemsize % REGISTER_BYTES
        for o in problem.turned_inputs
    )


class Across(NamedTuple):
    """The tile that a transposed operand needs."""

    rows: int
    widest: int


def tile_across(problem: Problem, vector: int) -> Across | None:
    """Two sectors tall in a medium block. Narrow loads make a small tile, so they get one, in a large one."""
    sizes = [operand.itemsize for operand in problem.transposed if lies_across(problem, operand)]
    if not sizes:
        return None
    sectors, warps = (1, LARGE_WARPS) if is_narrow(problem, vector) else (2, MEDIUM_WARPS)
    available = ceil_pow2(problem.keep_size if problem.fastest_dim else problem.reduce_size)
    rows = min(sectors * SECTOR_BYTES // min(sizes), WARP_SIZE, available)
    return Across(rows, warps * WARP_SIZE * vector // rows)


def halving_masks_less(length: int, batch: int) -> bool:
    """Whether batches of half the size waste much less. For 9 items, batches of 8 cover 16, and of 4, 12."""
    half = batch // 2
    return cdiv(length, half) * half < (1 - MASKED_SHARE) * cdiv(length, batch) * batch


def fills(tiles: int, blocks: int, share: float = LEAST_FILL) -> bool:
    """Whether equal splits of `tiles` use this share of `blocks`. 70 tiles use only 70 of 132."""
    return blocks // tiles * tiles >= share * blocks


def is_latency_bound(problem: Problem, device: Device) -> bool:
    return problem.input_bytes <= device.sm_count * LATENCY_BOUND_BYTES


def on_chip_bytes(device: Device) -> float:
    """The data that all of the card's registers can hold."""
    return DATA_SHARE_OF_REGISTERS * (device.sm_count * device.registers_per_sm * REGISTER_BYTES)


def fits_on_chip(problem: Problem, device: Device) -> bool:
    return problem.input_bytes <= on_chip_bytes(device)
