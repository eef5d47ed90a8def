"""The layouts in which a region runs, where they are not those that were traced.

Inductor runs the convolutions of a contiguous model channels-last, so the strides that were traced are only a
wish. Where a region's main input has been turned, all tensors that lay like it are turned with it.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.lower.call import Call, Dims, axis_order, dim_order, turned
from schedulers.planning.tensors import TensorSpec
from schedulers.torch_internals import compiling

Strides = tuple[int, ...]


def traced_order(tensor: Tensor) -> list[int]:
    """A fake tensor's dimensions, from the outermost in memory."""
    return dim_order(list(map(compiling.size_hint, tensor.stride())))


class Turn:
    def __init__(self, call: Call, traced: Sequence[TensorSpec], fixed: Sequence[Strides | None]) -> None:
        """`fixed` has each input's real strides, or None where Inductor leaves them to us."""
        main = call.main_input(traced, preferred=[strides is not None for strides in fixed])
        self._wished = axis_order(call.inputs[main], traced[main].strides)
        self._found = axis_order(call.inputs[main], fixed[main] or traced[main].strides)

    def __bool__(self) -> bool:
        return self._wished != self._found

    def order_for(self, dims: Dims, own: Sequence[int], free: bool) -> Sequence[int]:
        """A tensor's dimensions from the outermost in memory. If it is `free`, any order suits its users."""
        lay_alike = [axis for dim in own for axis in dims[dim]] == self._wished
        return turned(dims, own, self._found) if free or lay_alike else own


def takes_any_order(node: Node) -> bool:
    """For an input that Inductor has yet to lay out.

    The order of a reduction's result is also that of its kernel's loops, over a far larger input.
    """
    return not aten.is_reduction(aten.available_from(node))
