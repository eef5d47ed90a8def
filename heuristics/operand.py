"""A tensor as the heuristics see it."""

from dataclasses import dataclass
from math import gcd

from heuristics.device import MAX_ACCESS_BYTES

ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True)
class Operand:
    """An input or output. Strides are in elements, one for each axis; 0 means broadcast."""

    name: str
    dtype: str
    strides: tuple[int, ...]
    alignment: int = MAX_ACCESS_BYTES
    """A number of bytes that divides the address. Only its powers of two up to 16 count."""
    output: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in ITEMSIZE:
            raise ValueError(f"{self.name} has type {self.dtype!r}; the types are {', '.join(ITEMSIZE)}")
        if any(type(stride) is not int or stride < 0 for stride in self.strides):
            raise ValueError(f"the strides of {self.name} must be whole numbers from 0, not {self.strides}")
        if type(self.alignment) is not int or self.alignment < 1 or self.alignment % self.itemsize:
            raise ValueError(
                f"the alignment of {self.name} must be a multiple of its {self.itemsize}-byte elements, "
                f"not {self.alignment!r}"
            )
        object.__setattr__(self, "strides", tuple(self.strides))
        object.__setattr__(self, "alignment", gcd(self.alignment, MAX_ACCESS_BYTES))

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]


def accumulator_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"
