"""Has a compiled graph check each region as it launches it, on the tensors and the layouts that it gets."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.lower import region_op
from schedulers.fuser.lower.replacement import Editor, Replacement
from schedulers.fuser.lower.site import Site, site
from schedulers.fuser.reporting import origins
from schedulers.fuser.verifying.errors import Errors, worst_errors
from schedulers.fuser.verifying.reference import Reference
from schedulers.fuser.verifying.results import RegionCheck
from schedulers.torch_internals import compiling

_numbers = count()
_checks: WeakValueDictionary[str, "Check"] = WeakValueDictionary()


class Check:
    """Of one region."""

    def __init__(self, editor: Editor, edit: Replacement, place: origins.Place) -> None:
        named, seed = editor.nodes.__getitem__, editor.nodes[edit.seed]
        self._layer, self._source = place.name_of(origins.layer_of(seed)), origins.source_line(seed)
        self._op = origins.op_name(seed) + "_backward" * compiling.is_backward_graph(editor.graph)
        self.call, inputs = edit.call, list(map(named, edit.inputs))
        self._sizes = [*edit.sizes, *(size for node in inputs for size in aten.shape_of(node))]
        updates: dict[Any, Any] = {copy.args[0]: copy.args[1] for copy in map(named, edit.copies)}
        results = [*(updates[inputs[n]] for n in edit.call.updated), *map(named, edit.outputs)]
        self._reference = Reference(inputs, results)
        self._shape: tuple[int, ...] = ()
        self._errors: list[Errors] = []

    def run(self, launch: Site, read: list[Tensor], written: list[Tensor], sizes: list[int]) -> None:
        inputs = region_op.in_call_order(self.call, read, written)[: len(self.call.inputs)]
        spoiled = {tensor.untyped_storage().data_ptr() for tensor in written}
        inputs = [x.clone() if x.untyped_storage().data_ptr() in spoiled else x for x in inputs]
        launch(read, written, sizes)
        known = zip(self._sizes, (*sizes, *(size for x in inputs for size in x.shape)), strict=True)
        self._reference.sizes = {traced: size for traced, size in known if not isinstance(traced, int)}
        if all(tensor.numel() for tensor in written):
            self._shape = self._shape or tuple(max(inputs, key=Tensor.numel).shape)
            self._errors.append(self._compared(inputs, written))

    def _compared(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Errors:
        with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            try:
                return worst_errors(self._reference, inputs, results)
            except torch.OutOfMemoryError:  # float64 copies of a language model's logits are large
                pass
        return worst_errors(self._reference, [x.cpu() for x in inputs], [y.cpu() for y in results])

    def result(self) -> RegionCheck | None:
        """Of its worst launch. None if it never ran."""
        if not self._errors:
            return None
        ours, eagers, excess = max(self._errors, key=Errors.rank)
        return RegionCheck(self._layer, self._op, self._shape, self._source, ours, eagers, excess <= 1)


def make_checked(checks: list[Check], place: origins.Place, editor: Editor, edit: Replacement) -> Node:
    """Makes the edit, and adds the region's check to `checks`."""
    checks.append(Check(editor, edit, place))
    _checks[name := str(next(_numbers))] = checks[-1]
    node = editor.make(edit)
    dict(region_op.regions_in(editor.graph))[node].caller = checked_site, name
    return node


def checked_site(name: str, static: bool, mode: str | None) -> Callable[..., None]:
    """What the compiled graph calls as it is loaded, in the place of `site`."""
    check = _checks[name]
    return partial(check.run, site(check.call.text, static, mode))
