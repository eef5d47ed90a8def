"""Random problems, devices and legal params."""

from contextlib import suppress
from math import prod

from hypothesis import strategies as st

from heuristics import Device, Problem, schedule
from heuristics.device import BUILT_IN
from heuristics.problem.named_ops import CHANNEL_NORMS, OPS
from heuristics.problem.operand import ITEMSIZE

PIN_VALUES = {
    "rows_per_thread": (1, 1, 2),
    "exchange_hops": (0, 1, 2),
    "row_fold": (1, 2, 4, 8),
    "vectorize_factor": (1, 2, 4, 8),
    "tile_width": (1, 2, 4, 8, 16, 32, 64),
    "num_warps": (1, 2, 4),
    "register_limit": (64, 128, 255),
    "cooperative": (False, True),
    "reentrant": (False, True),
    "entrances": (1, 2, 3),
    "flip_grid": (False, True),
    "persistent": (False, True),
    "unroll_factor": (1, 2, 3, 4),
    "cached_tiles": (0, 1, 2),
    "num_stages": (1, 2, 3),
    "shared_tiles": (0, 1, 3),
    "finishes_sums": (False, True),
}

devices = st.sampled_from(list(BUILT_IN.values())) | st.builds(
    Device,
    name=st.just("described"),
    sm_count=st.integers(1, 300),
    l2_bytes=st.integers(1 << 18, 1 << 28),
    compute_capability=st.sampled_from([(7, 0), (7, 5), (8, 6), (12, 0)]),
    max_threads_per_sm=st.sampled_from([32, 256, 1024, 1536, 2048]),
    max_blocks_per_sm=st.integers(1, 32),
    registers_per_sm=st.sampled_from([8192, 32768, 65536]),
    shared_memory_per_sm=st.integers(16 << 10, 228 << 10),
    cooperative_launch=st.booleans(),
)


@st.composite
def layouts(draw, extents, most_elements, least_rank=1):
    """A shape, and strides in any axis order, with gaps and broadcasts now and then."""
    shape = draw(st.lists(extents, min_size=least_rank, max_size=4))
    while prod(shape) > most_elements:
        shape[shape.index(max(shape))] = max(shape) // 3 + 1
    strides, step = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        kind = draw(st.sampled_from(["dense"] * 8 + ["padded", "stepped", "broadcast"]))
        if kind != "broadcast":
            strides[axis] = step = step * (2 if kind == "stepped" else 1)
            step *= shape[axis] + (kind == "padded") * draw(st.integers(1, 8))
    return tuple(shape), tuple(strides)


def group_counts(channels):
    return st.sampled_from([n for n in (*range(1, 33), channels) if channels % n == 0])


def reduced_dims(rank):
    return st.sets(st.integers(0, rank - 1), min_size=1).map(sorted).map(tuple)


@st.composite
def problems(draw, extents, most_elements):
    op, dtype = draw(st.sampled_from(OPS)), draw(st.sampled_from(list(ITEMSIZE)))
    shape, strides = draw(layouts(extents, most_elements, least_rank=1 + op.startswith(CHANNEL_NORMS)))
    alignment = max(ITEMSIZE[dtype], draw(st.sampled_from([16, 16, 256, 8, 4, 2])))
    dims = None if op.startswith(CHANNEL_NORMS) else draw(reduced_dims(len(shape)))
    groups = draw(group_counts(shape[1])) if op.startswith("group_norm") else None
    return Problem.of(op, shape, dtype, dims=dims, strides=strides, alignment=alignment, groups=groups)


def random_params(random, problem, device, splits=(1, 2, 3, 5), **fixed):
    """Pins random values, one field after another, and keeps each pin that leaves a legal schedule."""
    pins = fixed
    for field, values in {
        "grouped": (False, True, True),
        "peeled": (False, True),
        "staged": (False, True),
        "clustered": (False, False, True),
        "grid_splits": splits,
        **PIN_VALUES,
    }.items():
        with suppress(ValueError):
            tried = {field: random.choice(values)} | pins
            schedule(problem, device, **tried)
            pins = tried
    return schedule(problem, device, **pins)
