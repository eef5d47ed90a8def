"""What the heuristics know about a GPU: its sizes, and what each thing costs on it."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from heuristics.records import read_record, record_fields, to_record

FORMAT_VERSION = 1

KIB = 1 << 10
MIB = 1 << 20
GB = 10**9
MAX_PROFILE_BYTES = MIB  # a thousand times the size of one

# The same on every CUDA card since Volta.
WARP_SIZE = 32
MAX_WARPS_PER_BLOCK = 32
MAX_REGISTERS_PER_THREAD = 255
MAX_GRID_X = 2**31 - 1
MAX_GRID_Y = 65_535
MAX_ACCESS_BYTES = 16
SECTOR_BYTES = 32  # the least that L2 and DRAM move
LINE_BYTES = 128
# From Hopper on, a kernel can be launched while the one before it drains.
OVERLAP_CAPABILITY = (9, 0)
# From Hopper on, up to this many blocks can start together as a cluster, and read each other's shared memory.
CLUSTER_CAPABILITY, MAX_CLUSTER_BLOCKS = (9, 0), 8

SHARES = ("dram_efficiency", "usable_l2", "exposed_share")


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The cost model's prices, in µs. `shmoo calibrate` fitted all defaults but one to an H100's sweeps."""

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
    fetch_us: float = 0.001
    """Each instruction of unrolled code, which an SM must fetch once. Fitted to the zoo on an H200."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, not {value!r}")
            if name in SHARES and value > 1:
                raise ValueError(f"{name} is a share, so at most 1, not {value!r}")


class _Assumed(int):
    """A default that can be told from the same number given by the user."""


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU. Sizes are in bytes; the defaults hold for any card since Volta."""

    name: str
    sm_count: int
    l2_bytes: int
    compute_capability: tuple[int, int] = (7, 0)
    max_threads_per_sm: int = 1024
    max_blocks_per_sm: int = 16
    registers_per_sm: int = 65_536
    shared_memory_per_sm: int = 64 * KIB
    cooperative_launch: bool = True
    dram_bandwidth: int = _Assumed(900 * GB)
    """Bytes a second. The default is only a guess, and `explain` says when it relies on it."""
    costs: Costs = Costs()

    def __post_init__(self) -> None:
        capability = self.compute_capability
        if not isinstance(capability, tuple | list) or [type(part) for part in capability] != [int, int]:
            raise ValueError(f"compute_capability is a pair such as (9, 0), not {capability!r}")
        object.__setattr__(self, "compute_capability", tuple(capability))
        if isinstance(self.dram_bandwidth, float) and math.isfinite(self.dram_bandwidth):  # such as 900e9
            object.__setattr__(self, "dram_bandwidth", round(self.dram_bandwidth))
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (str, bool, Costs) and type(value) is not field.type:
                raise ValueError(f"{field.name} must be a {field.type.__name__}, not {value!r}")
            least = _LEAST.get(field.name, 1)
            if field.type is int and (type(value) not in (int, _Assumed) or value < least):
                raise ValueError(f"{field.name} must be a whole number of at least {least}, not {value!r}")

    @property
    def has_clusters(self) -> bool:
        return self.compute_capability >= CLUSTER_CAPABILITY

    @property
    def bandwidth_is_assumed(self) -> bool:
        return isinstance(self.dram_bandwidth, _Assumed)

    @staticmethod
    def named(name: str) -> "Device":
        """A built-in card, by its short name or the driver's, in any letter case and spacing."""
        if _key(name) not in _BY_KEY:
            raise ValueError(
                f"no built-in device {name!r}: choose one of {', '.join(BUILT_IN)}, "
                "or describe it with Device(name=..., sm_count=..., l2_bytes=...)"
            )
        return _BY_KEY[_key(name)]

    def to_dict(self) -> dict[str, Any]:
        record = to_record(self, FORMAT_VERSION) | {"costs": dict(vars(self.costs))}
        if self.bandwidth_is_assumed:  # so that it loads as a guess again
            del record["dram_bandwidth"]
        return record

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Device":
        values = record_fields(cls, record, FORMAT_VERSION)
        costs = Costs(**record_fields(Costs, values.pop("costs", {}), FORMAT_VERSION))
        return cls(**values, costs=costs)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Device":
        """From a profile that `shmoo calibrate` wrote, or any JSON file that holds a `to_dict`."""
        try:
            return cls.from_dict(read_record(path, MAX_PROFILE_BYTES))
        except ValueError as error:
            raise ValueError(f"cannot read the device profile {path}: {error}") from None


# Below these not even a one-warp block can run.
_LEAST = {"max_threads_per_sm": WARP_SIZE, "registers_per_sm": 8192, "shared_memory_per_sm": 16 * KIB}

BUILT_IN = {
    name: Device(
        name=name,
        compute_capability=capability,
        sm_count=sms,
        l2_bytes=l2 * MIB,
        max_threads_per_sm=threads,
        max_blocks_per_sm=blocks,
        shared_memory_per_sm=shared * KIB,
        dram_bandwidth=bandwidth * GB,
    )
    # Compute capability; SMs; L2 in MiB; an SM's threads, blocks and KiB of shared memory; DRAM in GB/s.
    for name, capability, sms, l2, threads, blocks, shared, bandwidth in [
        ("v100", (7, 0), 80, 6, 2048, 32, 96, 900),
        ("t4", (7, 5), 40, 4, 1024, 16, 64, 320),
        ("a100", (8, 0), 108, 40, 2048, 32, 164, 2039),
        ("a100-80gb-pcie", (8, 0), 108, 40, 2048, 32, 164, 1935),
        ("a100-40gb", (8, 0), 108, 40, 2048, 32, 164, 1555),
        ("a10g", (8, 6), 80, 6, 1536, 16, 100, 600),
        ("rtx3090", (8, 6), 82, 6, 1536, 16, 100, 936),
        ("l4", (8, 9), 58, 48, 1536, 24, 100, 300),
        ("l40s", (8, 9), 142, 96, 1536, 24, 100, 864),
        ("rtx4090", (8, 9), 128, 72, 1536, 24, 100, 1008),
        ("h100", (9, 0), 132, 50, 2048, 32, 228, 3350),
        ("h100-pcie", (9, 0), 114, 50, 2048, 32, 228, 2000),
        ("h200", (9, 0), 132, 60, 2048, 32, 228, 4800),
        ("b200", (10, 0), 148, 126, 2048, 32, 228, 8000),
        ("rtx5090", (12, 0), 170, 96, 1536, 24, 100, 1792),
    ]
}

# The names that the driver and the data sheets give, where they are more than a brand and the short name.
# A name must match whole, since a word such as PCIe, NVL, Ti or MIG makes it another card.
_OTHER_NAMES = {
    "v100": ["V100-SXM2-16GB", "V100-SXM2-32GB", "V100-PCIE-16GB", "V100-PCIE-32GB"],
    "a100": ["A100-SXM4-80GB", "A100 80GB", "A100 80GB SXM"],
    "a100-40gb": ["A100-SXM4-40GB", "A100-PCIE-40GB", "A100 40GB SXM", "A100 40GB PCIe"],
    "h100": ["H100 80GB HBM3", "H100 SXM", "H100 SXM5"],
    "h100-pcie": ["H100 80GB PCIe"],
    "h200": ["H200 SXM"],
}


def _key(name: str) -> str:
    letters = "".join(filter(str.isalnum, name.lower()))
    return letters.removeprefix("nvidia").removeprefix("geforce").removeprefix("tesla")


_BY_KEY = {
    _key(name): card for card in BUILT_IN.values() for name in [card.name, *_OTHER_NAMES.get(card.name, [])]
}
