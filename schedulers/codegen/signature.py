"""A kernel's arguments, with what the compiler is told about each."""

from typing import NamedTuple

from schedulers.codegen.maths.dtypes import signature_type

INT32_LIMIT = 2**31


class Size(NamedTuple):
    """A number that a kernel gets at run time, so that problems of many sizes share the kernel."""

    value: int
    divisor: int = 1  # what the compiler is told divides it: wide loads need that proof


class Argument(NamedTuple):
    name: str
    type: str
    divisor: int = 1  # of a number, or of a pointer's address


def pointer(name: str, dtype: str, divisor: int) -> Argument:
    return Argument(name, f"*{signature_type(dtype)}", divisor)
