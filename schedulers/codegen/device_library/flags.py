# mypy: allow-untyped-decorators
"""Device functions with which blocks count themselves in at a flag, and wait for each other there."""

import triton.language as tl

from schedulers.codegen.device_library.interpreter import device_function


@device_function
def arrive(flag: tl.tensor, arrivals: tl.tensor, leader: tl.tensor) -> tl.tensor:
    """Publish this block's stores and count it in. Returns the flag as it was before.

    The increments of one round add up to 2**31. So the last arrival flips the sign and leaves the other
    bits zero, and a flag is ready for the next launch with no reset.
    """
    tl.debug_barrier()
    return tl.atomic_add(flag, increment(arrivals, leader), sem="acq_rel")


@device_function
def increment(arrivals: tl.tensor, leader: tl.tensor) -> tl.tensor:
    return tl.where(leader, (2147483647 - arrivals.to(tl.int32) + 1) + 1, 1)


@device_function
def arrives_last(flag: tl.tensor, arrivals: tl.tensor, leader: tl.tensor) -> tl.tensor:
    before = arrive(flag, arrivals, leader)
    return (before ^ (before + increment(arrivals, leader))) < 0


@device_function
def grid_barrier(flag: tl.tensor, arrivals: tl.tensor, leader: tl.tensor) -> None:
    """Only for a cooperative launch, under which all the blocks are resident."""
    before = arrive(flag, arrivals, leader)
    now = before + increment(arrivals, leader)
    while (before ^ now) >= 0:
        now = tl.atomic_add(flag, 0, sem="acquire")
    tl.debug_barrier()
