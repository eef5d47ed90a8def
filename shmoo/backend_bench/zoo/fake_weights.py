"""Build and run a model of any size in a moment.

Its large weights are fake tensors, and so is all that follows from them. Masks, positions and small weights
keep their values, which a slice needs, and which the model's own code may look at.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from schedulers.torch_internals import AUTOCAST_TO_FP32
from schedulers.torch_internals.value_guessing import Guessing, is_fake
from shmoo.backend_bench.zoo.drawing import Draw
from shmoo.backend_bench.zoo.nested_tensors import mapped, tensors_in

# More than any norm's weight has, and few enough that all such weights are initialized at once.
MOST_REAL_ELEMENTS = 1 << 15
# Tables and masks come from the other factories, and may be larger. Past this they are weights too.
MOST_TABLE_ELEMENTS = 1 << 26
# Masks and tables come first in a run. What goes on past this is a recurrent layer's state.
MOST_ELEMENTS_IN_A_RUN = 1 << 28
FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand)
# An ordinary layer has about 100. More than this is a loop over the sequence, which torch.compile unrolls.
MOST_LAYER_OPS = 500


class Weightless(TorchFunctionMode):
    """A model that is built inside has its large weights on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = tensors_in((args, kwargs))
        if not tensors and str(kwargs.get("device")) == "meta":  # a table is made where a weight is
            kwargs |= {"device": "cpu"}
        if func in FACTORIES:
            blank = func(*args, **kwargs | {"device": "meta"})
            may_be_a_weight = func is torch.empty and blank.is_floating_point()
            if blank.numel() > (MOST_REAL_ELEMENTS if may_be_a_weight else MOST_TABLE_ELEMENTS):
                return blank
            return (torch.zeros if func is torch.empty else func)(*args, **kwargs)
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if name.endswith("_") and not name.endswith(("__", "grad_")):  # it would only fill in values
            return tensors[0]
        if len(tensors) > 1 and not name.startswith("__set"):
            args, kwargs = mapped((args, kwargs), Tensor, lambda tensor: tensor.to("meta"))
        return func(*args, **kwargs)


@dataclass(eq=False)
class Call:
    """One call of a module."""

    path: str
    number: int
    """How often the module was called before."""
    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inner: list["Call"] = field(default_factory=list)
    result: Any = None
    is_finished: bool = False
    made_bytes: int = 0
    """Of all the tensors that its ops gave."""

    @property
    def key(self) -> tuple[str, int]:
        return self.path, self.number


class TooManyOps(BaseException):
    """No `Exception`, which a model's own code might catch."""


class _Reached(BaseException):
    pass


class _Watching(TorchFunctionMode):
    """Counts ops and bytes. It also widens what autocast widens on a GPU, and not on the CPU."""

    def __init__(self, faking: Guessing) -> None:
        self._faking, self._elements_left = faking, MOST_ELEMENTS_IN_A_RUN
        self.ops = self.bytes = 0
        self.most_ops: int | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_cheap = name == "__get__" or self._affords(_real_elements(func, args, kwargs))
        with nullcontext() if is_cheap else self._faking:
            result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or name == "__get__":
            return result
        self.ops += 1
        if self.most_ops is not None and self.ops > self.most_ops:
            raise TooManyOps
        if name in AUTOCAST_TO_FP32 and result.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu"):
            result = result.float()
        # A tensor inside `torch.vmap`, with which some models make their masks, has no storage.
        with suppress(NotImplementedError):
            self.bytes += 0 if _is_view(result, args) else result.numel() * result.element_size()
        return result

    def _affords(self, elements: int) -> bool:
        if elements > max(MOST_REAL_ELEMENTS, min(MOST_TABLE_ELEMENTS, self._elements_left)):
            return False
        self._elements_left -= elements
        return True


def _real_elements(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """For how many elements the op would work out real values."""
    tensors = tensors_in((args, kwargs))
    if any(map(is_fake, tensors)) or not (tensors or func in FACTORIES):
        return 0
    with suppress(Exception):  # such as an op that needs the values
        args, kwargs = mapped((args, kwargs), Tensor, lambda tensor: tensor.detach().to("meta"))
        result = func(*args, **kwargs | ({} if tensors else {"device": "meta"}))
        return sum(made.numel() for made in tensors_in(result) if not _is_view(made, args))
    return 0


def _is_view(result: Tensor, args: Any) -> bool:
    return any(result.untyped_storage() is source.untyped_storage() for source in tensors_in(args[:1]))


class Sketch:
    """A model in the precision and layout that were drawn, on the CPU."""

    def __init__(self, model: nn.Module, draw: Draw) -> None:
        self.model, self._draw, self._faking = model.eval(), draw, Guessing()
        converted: dict[Tensor, Tensor] = {}  # some weights are tied
        for module in model.modules():
            for name, tensor in [
                *module.named_parameters("", False, False),
                *module.named_buffers("", False, False),
            ]:
                if tensor not in converted:
                    new = self._converted(tensor, tensor.is_floating_point())
                    is_weight = isinstance(tensor, nn.Parameter)
                    converted[tensor] = nn.Parameter(new, tensor.requires_grad) if is_weight else new
                setattr(module, name, converted[tensor])

    def _converted(self, tensor: Tensor, follows_precision: bool) -> Tensor:
        dtype = torch.bfloat16 if self._draw.precision == "bf16" and follows_precision else tensor.dtype
        is_turned = self._draw.layout == "channels-last" and tensor.dim() == 4
        layout = torch.channels_last if is_turned else torch.contiguous_format
        is_large_weight = isinstance(tensor, nn.Parameter) and tensor.numel() > MOST_REAL_ELEMENTS
        if not (tensor.is_meta or is_large_weight):
            return tensor.detach().to(dtype, memory_format=layout)
        with self._faking:
            return torch.empty(tensor.shape, dtype=dtype, memory_format=layout)

    def run(
        self, inputs: dict[str, Any], short: Collection[nn.Module], until: tuple[str, int] | None = None
    ) -> tuple[Call, Exception | None]:
        """The tree of calls, as far as it got, and what stopped it. It ends after the call `until`.

        Raises `TooManyOps` if one of the modules in `short` has too many.
        """
        watching, counts = _Watching(self._faking), Counter[str]()
        stack = [Call("", 0, self.model, ((), {}))]

        def recorded(path: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A copy, since a model may add to a list that it has passed.
            call = Call(path, counts[path], module, mapped((args, kwargs), Tensor, lambda tensor: tensor))
            counts[path] += 1
            stack[-1].inner.append(call)
            stack.append(call)
            bytes_before, limit_before = watching.bytes, watching.most_ops
            if module in short:
                watching.most_ops = watching.ops + MOST_LAYER_OPS
            try:
                result = forward(*args, **kwargs)
            finally:
                stack.pop()
                watching.most_ops = limit_before
            call.result, call.is_finished = tensors_in(result), True
            call.made_bytes = watching.bytes - bytes_before
            if call.key == until:
                raise _Reached
            return result

        inputs = mapped(inputs, Tensor, lambda tensor: self._converted(tensor, tensor.is_meta))
        with ExitStack() as undo:
            for path, module in list(self.model.named_modules())[1:]:
                # Hooks would miss the models that call a layer's `forward` themselves.
                watched = wraps(module.forward)(partial(recorded, path, module, module.forward))
                undo.enter_context(patch.object(module, "forward", watched))
            undo.enter_context(torch.set_grad_enabled(self._draw.trains))
            undo.enter_context(torch.autocast("cpu", torch.bfloat16, self._draw.precision == "autocast"))
            try:
                with suppress(_Reached), watching:
                    self.model(**inputs)
            except Exception as error:
                return stack[0], error
        return stack[0], None
