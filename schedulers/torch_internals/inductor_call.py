"""A call of ours in Inductor's graph of buffers. Importing this takes seconds.

Inductor knows its results as it knows those of its own kernels. So it orders the call to keep peak memory
low, and lets later kernels write over the results.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen import wrapper as wrapping
from torch._inductor.virtualized import V
from torch.multiprocessing.reductions import StorageWeakRef

from schedulers.torch_internals.inductor_ir import tuning_mode

_ir: Any = ir
Factory = Callable[[str, bool, str | None], Callable[..., None]]
# In the `meta` of a graph's input whose memory the caller has no more use for.
HANDED_OVER = "schedulers_spent"


def result(shape: Sequence[Any], strides: Sequence[Any], dtype: str, device: torch.device) -> Any:
    """For a `Call` to write."""
    sizes = ([sympy.sympify(number) for number in numbers] for numbers in (shape, strides))
    layout = _ir.FixedLayout(device, getattr(torch, dtype), *sizes)
    return _ir.TensorBox.create(_Result(name=None, layout=layout, inputs=[]))


class _Result(ir.InputsKernel):
    """One of a call's buffers. It is no operation, but Inductor takes only such classes to be in memory."""

    def get_defining_op(self) -> Any:
        return vars(self)["writer"]

    def get_operation_name(self) -> str:
        return str(self.get_defining_op().get_operation_name())

    def should_allocate(self) -> bool:
        """Its writer sees to that, since it may take an input's memory."""
        return False


class Call(ir.ExternKernel):
    """Making one adds it to the graph. Its code skips torch's dispatcher, which is slower than a launch.

    As that code is loaded, `factory` gets `text`, whether sizes and strides are static, and the
    `tuning_mode`. In each call, what it returns gets the tensors to read, those to update followed by the
    results, and the sizes.

    For a result's number, `hosts` has the inputs that it may be written over, if nothing else needs them.
    """

    def __init__(
        self,
        factory: Factory,
        text: str,
        read: Sequence[Any],
        updated: Sequence[Any],
        results: Sequence[Any],
        sizes: Sequence[Any],
        hosts: Mapping[int, Sequence[Any]],
    ) -> None:
        inputs: Any = self.unwrap_storage([*read, *updated])
        nothing = ir.NoneLayout(device=inputs[0].get_device())
        super().__init__(None, nothing, inputs, tuple(map(sympy.sympify, sizes)))
        self._factory, self._text, self._read_count = factory, text, len(read)
        self._hosts: dict[int, Any] = {number: self.unwrap_storage(some) for number, some in hosts.items()}
        buffers: Any = self.unwrap_storage(results)
        self._results: list[Any] = buffers
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.mutation_outputs = [ir.MutationOutput(nothing, tensor, self) for tensor in inputs[len(read) :]]
        for buffer in self._results:
            buffer.writer, buffer.name = self, V.graph.register_buffer(buffer)

    def get_outputs(self) -> list[Any]:
        return [*super().get_outputs(), *self._results]

    def get_free_symbol_uses(self, unbacked_only: bool = False) -> Any:
        found = super().get_free_symbol_uses(unbacked_only).copy()
        for buffer in self._results:
            found |= buffer.layout.get_free_symbol_uses(unbacked_only)
        return found

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        inputs: Any = self.inputs
        taken = [self._allocate(number, wrapper) for number in range(len(self._results))]
        references = [tensor.codegen_reference() for tensor in (*inputs, *self._results)]
        sizes = map(wrapper.codegen_sizevar, self.constant_args)
        lists = (references[: self._read_count], references[self._read_count :], sizes)
        wrapper.writeline(f"{self._made(wrapper)}({', '.join(map(_listed, lists))})")
        for host in filter(None, taken):
            wrapper.writeline(wrapping.FreeLine(wrapper, host))

    def _made(self, wrapper: Any) -> str:
        """The name of what the factory returns."""
        tensors: Any = (*self.inputs, *self._results)
        numbers = [*self.constant_args, *(n for t in tensors for n in (*t.get_size(), *t.get_stride()))]
        static = all(sympy.sympify(number).is_number for number in numbers)
        while hasattr(wrapper, "parent_wrapper"):
            wrapper = wrapper.parent_wrapper
        factory, name = self._factory.__name__, f"{self._factory.__name__}_{self.get_name()}"
        wrapper.add_import_once(f"from {self._factory.__module__} import {factory}")
        wrapper.add_import_once(f"{name} = {factory}({self._text!r}, {static}, {tuning_mode()!r})")
        return name

    def _allocate(self, number: int, wrapper: Any) -> Any:
        """Returns the input's buffer whose memory the result takes, if any."""
        buffer = self._results[number]
        V.graph.removed_buffers.discard(buffer.get_name())  # the kernel writes it even if nothing reads it
        for tensor in self._hosts.get(number, ()):
            host = self._spent(tensor.get_name(), wrapper)
            if host and tensor.get_layout().offset == 0 and wrapping.can_match_buffer_size(host, buffer):
                wrapper.codegen_inplace_reuse(host, buffer)
                wrapper.lines[-1].delete_old = False  # the call still reads it by its own name
                return host
        wrapper.codegen_allocation(buffer)
        return None

    def _spent(self, name: str, wrapper: Any) -> Any:
        """That buffer, if it owns its memory, and this call is the last to read it and does so once."""
        scheduler: Any = V.graph.scheduler
        inputs: Any = self.inputs
        once = [owner for tensor in inputs for owner in _owners(tensor.get_name())].count(name) == 1
        if not once or name not in scheduler.current_node.last_usage or name in wrapper.freed:
            return None
        if name in V.graph.graph_inputs:
            return V.graph.graph_inputs_original[name] if _is_handed_over(name) else None
        known = scheduler.name_to_buf.get(name)
        owns = known and type(known.node.get_output_spec()) is ir.FixedLayout and not known.get_aliases()
        return known.node if owns and known.can_free() and wrapper.can_reuse(known.node) else None


def _listed(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def _owners(name: str) -> set[str]:
    """A buffer, and those whose memory it lies in."""
    buffer = V.graph.name_to_buffer.get(name)
    return {name}.union(*map(_owners, buffer.get_inputs_that_alias_output() if buffer else ()))


def _is_handed_over(name: str) -> bool:
    """Whether the caller is done with an input. Autograd may be, with what it saved for backward."""
    module: Any = V.graph.module
    inputs = {node.name: node.meta for node in module.graph.find_nodes(op="placeholder")}
    donated: Any = V.graph.scheduler.name_to_donated_buffer.get(name)
    if not donated or name not in inputs:
        return HANDED_OVER in inputs.get(name, ())
    # It may have saved two views of one tensor.
    values = {other: meta.get("val") for other, meta in inputs.items()}
    storages = {
        other: StorageWeakRef(value.untyped_storage())
        for other, value in values.items()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided
    }
    return bool(donated.can_free()) and name in storages and [*storages.values()].count(storages[name]) == 1
