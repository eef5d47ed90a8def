"""A tensor as the heuristics see it."""

from dataclasses import KW_ONLY, dataclass
from math import gcd
from typing import NamedTuple

from heuristics.device import MAX_ACCESS_BYTES

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
FLOAT8_ITEMSIZE = {"float8_e4m3fn": 1, "float8_e5m2": 1}
INTEGER_ITEMSIZE = {"uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
ANY_ITEMSIZE = ITEMSIZE | FLOAT8_ITEMSIZE | INTEGER_ITEMSIZE | {"bool": 1}
# The name of the virtual operand that numbers a reduction's elements, and the start of every virtual one's.
INDEX = "_index"


class Table(NamedTuple):
    """The axes of a tensor along which an index, and not the element's own place, says where to read."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    loads: int = 1
    """For one element, such as the nine of a 3×3 window."""
    share: float = 1
    """What is read from DRAM, over what a plain operand with the same strides would read."""


@dataclass(frozen=True)
class Operand:
    """An input or output. Strides are in elements, one for each axis; 0 means broadcast."""

    name: str
    dtype: str
    strides: tuple[int, ...]
    alignment: int = MAX_ACCESS_BYTES
    """A number of bytes that divides the address. Only its powers of two up to 16 count."""
    output: bool = False
    _: KW_ONLY
    in_place: bool = False
    """An output that is read first."""
    late: bool = False
    """An input that only the last pass needs. It is read as it is used, and never kept on chip."""
    early: bool = False
    """An output that needs no pass of its own: it is written while a reduction reads the data.
    If it is also `summed`, it adds up one value for each result."""
    summed: bool = False
    """An output that is a sum over a second set of axes: those along which it is broadcast."""
    table: Table | None = None
    """For an input that is gathered from. Its `strides` then say about how its address moves."""

    def __post_init__(self) -> None:
        if self.dtype not in ANY_ITEMSIZE:
            raise ValueError(f"{self.name} has type {self.dtype!r}; the types are {', '.join(ANY_ITEMSIZE)}")
        if any(type(stride) is not int or stride < 0 for stride in self.strides):
            raise ValueError(f"the strides of {self.name} must be whole numbers from 0, not {self.strides}")
        if type(self.alignment) is not int or self.alignment < 1 or self.alignment % self.itemsize:
            raise ValueError(
                f"the alignment of {self.name} must be a multiple of its {self.itemsize}-byte elements, "
                f"not {self.alignment!r}"
            )
        if (self.summed or self.in_place or self.early) if not self.output else self.late:
            raise ValueError(
                f"{self.name}: only an output can be summed, early or in place, and only an input late"
            )
        object.__setattr__(self, "strides", tuple(self.strides))
        object.__setattr__(self, "alignment", gcd(self.alignment, MAX_ACCESS_BYTES))

    @property
    def itemsize(self) -> int:
        return ANY_ITEMSIZE[self.dtype]

    @property
    def is_read(self) -> bool:
        return (self.in_place or not self.output) and not self.virtual

    @property
    def loads(self) -> int:
        return self.table.loads if self.table else 1

    @property
    def element_bytes(self) -> float:
        """What goes to or from DRAM for each element."""
        return self.itemsize * (self.table.share if self.table else 1)

    @property
    def base_name(self) -> str:
        """Where a table's `strides` count its indices, a virtual operand of this name leaves those out."""
        return f"{INDEX}_base{self.name}"

    @property
    def is_index(self) -> bool:
        """Whether it numbers the elements for an argmax."""
        return self.name == INDEX

    @property
    def virtual(self) -> bool:
        """Whether it has no memory, and each element's value is its own offset."""
        return self.name.startswith(INDEX)


def accumulator_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"
