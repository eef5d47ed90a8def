"""What each thing costs on a card: the constants of the cost model."""

import math
from dataclasses import dataclass

SHARES = ("dram_efficiency", "usable_l2", "exposed_share")


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The defaults were fitted to sweeps on an H100 by the code of `shmoo calibrate`. Times are in µs."""

    launch_us: float = 1.37
    """A kernel in a CUDA graph that does next to nothing."""
    next_launch_us: float = 1.72
    """Each further launch, with its first trip to memory."""
    latency_us: float = 0.137
    """Each time that a thread must wait for a batch of loads."""
    dram_efficiency: float = 0.974
    """What long runs of reads and writes reach of `Device.dram_bandwidth`."""
    run_waste_bytes: float = 5.11
    """What each run of neighbouring bytes costs in DRAM, beyond its length."""
    usable_l2: float = 0.514
    """The share of the L2 in which a first pass leaves data for the second."""
    l2_us_per_mb: float = 0.147
    line_us: float = 0.00025
    """An SM's time for each cache line that a warp's access touches."""
    element_us: float = 0.000944
    """An SM's time for each value that the threads of four warps work out for an element."""
    lone_warps: float = 1.83
    """A block takes as long as if it had this many more warps, since a warp cannot issue on every cycle."""
    merge_us: float = 0.00754
    """As `element_us`, for each value of state when a block merges its lanes."""
    block_barrier_us: float = 0.0701
    exposed_share: float = 0.53
    """How much of a block's own work fails to overlap with memory traffic, in a single round of blocks."""
    poll_us: float = 0.751
    """An exchange through the mailbox."""
    relay_us: float = 0.725
    """Its second hop."""
    grid_barrier_us: float = 1.36
    arrival_us: float = 0.874
    """An exchange in which the last block to arrive merges."""
    partial_us: float = 0.0769
    """Each partial result that a thread reads in an exchange."""
    crowding_us: float = 0.000542
    """Each block that takes part in an exchange."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, not {value!r}")
            if name in SHARES and value > 1:
                raise ValueError(f"{name} is a share, so at most 1, not {value!r}")
