"""What the heuristics know about a GPU."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from heuristics.costs import Costs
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
    dram_bandwidth: int = 900 * GB
    """Bytes a second."""
    costs: Costs = Costs()  # noqa: RUF009

    def __post_init__(self) -> None:
        capability = self.compute_capability
        if not isinstance(capability, tuple | list) or [type(part) for part in capability] != [int, int]:
            raise ValueError(f"compute_capability is a pair such as (9, 0), not {capability!r}")
        object.__setattr__(self, "compute_capability", tuple(capability))
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (str, bool, Costs) and type(value) is not field.type:
                raise ValueError(f"{field.name} must be a {field.type.__name__}, not {value!r}")
            least = _LEAST.get(field.name, 1)
            if field.type is int and (type(value) is not int or value < least):
                raise ValueError(f"{field.name} must be a whole number of at least {least}, not {value!r}")

    @staticmethod
    def named(name: str) -> "Device":
        """A built-in card. Letter case, spaces and hyphens do not matter."""
        key = "".join(filter(str.isalnum, name.lower())).removeprefix("nvidia").removeprefix("geforce")
        if key not in BUILT_IN:
            raise ValueError(
                f"no built-in device {name!r}: choose one of {', '.join(BUILT_IN)}, "
                "or describe it with Device(name=..., sm_count=..., l2_bytes=...)"
            )
        return BUILT_IN[key]

    def to_dict(self) -> dict[str, Any]:
        return to_record(self, FORMAT_VERSION) | {"costs": dict(vars(self.costs))}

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
    for name, capability, sms, l2, threads, blocks, shared, bandwidth in [
        ("v100", (7, 0), 80, 6, 2048, 32, 96, 900),
        ("a100", (8, 0), 108, 40, 2048, 32, 164, 2039),
        ("h100", (9, 0), 132, 50, 2048, 32, 228, 3350),
        ("h200", (9, 0), 132, 60, 2048, 32, 228, 4800),
        ("l40s", (8, 9), 142, 96, 1536, 24, 100, 864),
        ("rtx4090", (8, 9), 128, 72, 1536, 24, 100, 1008),
        ("b200", (10, 0), 148, 126, 2048, 32, 228, 8000),
    ]
}
