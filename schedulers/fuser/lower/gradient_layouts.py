"""A convolution's backward runs in the layout of its forward, and copies a gradient that lies otherwise."""

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.lower.turning import traced_order
from schedulers.torch_internals.compiling import size_hint


def wanted_order(node: Node, users: Sequence[Node]) -> list[int] | None:
    """The order of its dimensions, outermost first, in which a convolution among `users` need not copy it."""
    for user in users:
        if op_of(user) is aten.aten.convolution_backward:
            gradient, source = user.args[:2]
            if _is_all_of(gradient, node):
                # The input's gradient shows the layout that torch chose. A first layer has none.
                shown = value_of(source) if value_of(user)[0] is None else value_of(user)[0]
                return _through_view(value_of(gradient), _layout_of(shown), value_of(node))
    return None


def _is_all_of(view: object, node: Node) -> bool:
    """Whether it shows each of the node's elements once. A slice does not, and is copied in any layout."""
    if not isinstance(view, Node) or aten.available_from(view) is not aten.available_from(node):
        return False
    steps = (*_steps(value_of(view)).values(), *_steps(value_of(node)).values())
    return aten.elements_of(view) == aten.elements_of(node) and all(steps)


def _layout_of(images: Tensor) -> list[int]:
    """Channels-last or contiguous. torch runs a 1-D convolution only in the latter."""
    rank, channel_stride, row_stride = images.dim(), *map(size_hint, images.stride()[1:3])
    return [0, *range(2, rank), 1] if rank > 3 and channel_stride < row_stride else list(range(rank))


def _through_view(view: Tensor, order: Sequence[int], tensor: Tensor) -> list[int]:
    """The order of the tensor's dimensions in which those of its view have `order`."""
    seen, own = _steps(view), _steps(tensor)
    traced = traced_order(tensor)

    def position(dim: int) -> int:
        """Where `order` first has a part of this dimension. A view may split dimensions, or join them."""
        end = own[dim] * size_hint(tensor.shape[dim])
        parts = [p for p, step in seen.items() if step < end and own[dim] < step * size_hint(view.shape[p])]
        return min(map(order.index, parts), default=0)

    moved = iter(sorted((dim for dim in traced if dim in own), key=position))
    return [next(moved) if dim in own else dim for dim in traced]


def _steps(tensor: Tensor) -> dict[int, int]:
    """The stride of each dimension that has more than one element."""
    return {dim: size_hint(tensor.stride(dim)) for dim, n in enumerate(tensor.shape) if size_hint(n) > 1}
