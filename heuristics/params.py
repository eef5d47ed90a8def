"""The answer: how one kernel runs one problem."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from heuristics.display import html_table
from heuristics.records import record_fields, to_record

FORMAT_VERSION = 1

Frozen = TypeVar("Frozen")


@dataclass(frozen=True, kw_only=True)
class ReductionParams:
    """A schedule. A block reads tiles of `32 × num_warps × vectorize_factor × rows_per_thread` elements."""

    fastest_dim: bool
    """The innermost axis is reduced: an inner reduction."""
    grouped: bool = False
    """Some reduced axes, such as a group's channels, lie along the tile's results and are merged last."""
    vectorize_factor: int = 1
    """Elements in one access."""
    tile_width: int = 32
    """The tile's extent along the innermost axis."""
    row_fold: int = 1
    """Rows read as one, so that tiles divide a row whose length is no power of two."""
    num_warps: int = 4
    rows_per_thread: int = 1
    """Rows of an inner tile in which each thread has a vector, so that short rows keep enough in flight."""
    register_limit: int = 128
    """Registers a thread may use, which fixes how many blocks are resident."""
    grid_splits: int = 1
    """Blocks that share one reduction."""
    cooperative: bool = False
    """Splits wait for each other inside one launch. Without it, each of their passes is a launch."""
    exchange_hops: int = 0
    """How they wait. 0: at a grid barrier. 1: each polls for the partial results that it needs.
    2: one block merges each result and relays it, and the others poll for that."""
    reentrant: bool = False
    """The grid reduction sits inside a loop over output tiles."""
    entrances: int = 1
    """Output tiles that one block visits in that loop."""
    flip_grid: bool = False
    """Splits on grid x and output tiles on y, instead of the reverse."""
    persistent: bool = False
    """All data stays in registers between the reduction and the epilogue. A plain one then has no loop."""
    unroll_factor: int = 1
    """Tiles whose loads are in flight together: at least all of a block's tiles when persistent."""
    cached_tiles: int = 0
    """Tiles that stay in registers when the rest is read twice."""
    num_stages: int = 1
    """Loop iterations that are in flight through shared memory: entrances, when persistent."""
    shared_tiles: int = 0
    """Tiles that stay in shared memory between passes, beside the `cached_tiles` in registers."""
    peeled: bool = False
    """Rows start at any address. The aligned middle of each is read in vectors, and its ends one by one."""
    finishes_sums: bool = False
    """The last block to finish adds up the second sums, which otherwise take a launch of their own."""
    clustered: bool = False
    """The blocks that share a reduction start as a cluster, and exchange through their shared memory.
    The schedule is just as legal without it."""
    staged: bool = False
    """A block's rows go through shared memory as one run, so accesses are wide even if rows are odd.
    The schedule is just as legal without it."""
    realigned: bool = False
    """A peeled row's tiles start at its first element, so its bits do not depend on its address."""
    # A new field goes last: exported programs store the values in this order.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_field_type(name, value)

    @property
    def held_tiles(self) -> int:
        """Tiles that a block keeps in registers from one pass to the next."""
        return self.unroll_factor if self.persistent else self.cached_tiles

    @property
    def tiles_on_chip(self) -> int:
        """Tiles that a block reads only once, since they stay in registers or in shared memory."""
        return self.held_tiles + self.shared_tiles

    def to_dict(self) -> dict[str, Any]:
        return to_record(self, FORMAT_VERSION)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "ReductionParams":
        return cls(**record_fields(cls, record, FORMAT_VERSION))

    def in_use(self) -> dict[str, int]:
        """The fields, without those whose value turns their feature off."""
        return {name: value for name, value in vars(self).items() if value != _UNUSED.get(name)}

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.in_use().items())

    def _repr_html_(self) -> str:
        used = self.in_use()
        off = ", ".join(name for name in vars(self) if name not in used)
        notes = [f"Off: {off}."] if off else []
        return html_table("ReductionParams", ("Field", "Value"), used.items(), notes)


FIELD_TYPES = {field.name: field.type for field in fields(ReductionParams)}

_UNUSED = {name: False for name, kind in FIELD_TYPES.items() if kind is bool} | {
    "row_fold": 1,
    "rows_per_thread": 1,
    "exchange_hops": 0,
    "entrances": 1,
    "cached_tiles": 0,
    "num_stages": 1,
    "shared_tiles": 0,
}


def varied(record: Frozen, changes: Mapping[str, Any]) -> Frozen:
    """`dataclasses.replace` with no check of types, which would be a third of a pick's time."""
    other = object.__new__(type(record))
    object.__setattr__(other, "__dict__", {**record.__dict__, **changes})
    return other


def check_field_type(name: str, value: object) -> None:
    if name not in FIELD_TYPES:
        raise ValueError(f"ReductionParams has no field {name!r}; its fields are {', '.join(FIELD_TYPES)}")
    if FIELD_TYPES[name] is bool:
        if type(value) is not bool:
            raise ValueError(f"{name} must be True or False, not {value!r}")
        return
    least = _UNUSED.get(name, 1)
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
