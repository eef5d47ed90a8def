"""The one op that runs every region, and how Inductor calls it.

In the graph it is `region`, which returns its outputs. Inductor allocates those itself, in the layout that
suits its other kernels, and then calls `launch`.
"""

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from math import gcd
from numbers import Integral
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heuristics import Device, ReductionParams
from heuristics.device import MAX_ACCESS_BYTES
from heuristics.problem.axes import dense_strides
from schedulers.codegen.device_library import INTERPRETED
from schedulers.codegen.program import Program, generate
from schedulers.fuser import reporting
from schedulers.fuser.calls import Call, Dims, axis_order, dim_order, turned
from schedulers.fuser.last_resort import ByInductor
from schedulers.fuser.reusing import overwritten_inputs
from schedulers.ops.prepared import KEPT_CALLS
from schedulers.planning import preferences
from schedulers.planning.plans import Plan
from schedulers.planning.subject import Subject
from schedulers.planning.tensors import TensorSpec
from schedulers.runtime.compiler import await_compiles, compile_ahead
from schedulers.runtime.dispatch import INTERPRETED_DEVICE, Scheduled, card_of, check_runnable
from schedulers.runtime.probe import pretended
from schedulers.torch_internals import compiling, inductor_ir

log = logging.getLogger("schedulers.fuser")

observers: list[Callable[[Plan], None]] = []
"""Each is told the plan of every region that Inductor lowers. While there is one, no kernel is compiled."""

_library = torch.library.Library("schedulers", "FRAGMENT")
_ARGUMENTS = "str call, Tensor[] inputs, Tensor(a!)[] written, SymInt[] sizes"
# torch allows no op that may write to a list in a branch or a loop, so only a region that does write says so.
_library.define(f"region({_ARGUMENTS.replace('(a!)', '')}) -> Tensor[]", tags=[torch.Tag.flexible_layout])
_library.define(f"updating_region({_ARGUMENTS}) -> Tensor[]", tags=[torch.Tag.flexible_layout])
_library.define(f"launch({_ARGUMENTS}) -> ()", tags=[torch.Tag.flexible_layout])
REGION, LAUNCH = torch.ops.schedulers.region.default, torch.ops.schedulers.launch.default
UPDATING_REGION = torch.ops.schedulers.updating_region.default

_address = Tensor.data_ptr


def card_for(device: torch.device) -> Device:
    """Where there is no GPU to ask, plans are for an H100."""
    return pretended() or (card_of(device) if torch.cuda.is_available() else INTERPRETED_DEVICE)


@lru_cache(KEPT_CALLS)
def program_of(subject: Subject, params: ReductionParams, card: Device) -> Program:
    """A model's layers repeat."""
    return generate(subject.resolved, subject.problem, params, card)


def spec_of(tensor: Tensor) -> TensorSpec:
    """A symbolic size counts as what it is in the call that is being compiled."""
    shape, strides = (tuple(map(compiling.size_hint, sizes)) for sizes in (tensor.shape, tensor.stride()))
    offset = compiling.size_hint(tensor.storage_offset()) * tensor.element_size()
    address = offset if compiling.is_plain_fake(tensor) else tensor.data_ptr()
    return TensorSpec(shape, tensor.dtype, strides, gcd(address, MAX_ACCESS_BYTES))


def in_call_order(call: Call, inputs: Sequence[Any], written: Sequence[Any]) -> list[Any]:
    """`written` starts with the inputs that are updated in place, which `inputs` leaves out."""
    read, rest = iter(inputs), iter(written)
    return [*(next(rest if n in call.updated else read) for n in range(len(call.inputs))), *rest]


class _Ready(NamedTuple):
    """How a site runs at one set of sizes."""

    kernel: Scheduled | ByInductor
    places: list[int]
    """Those of the kernel's tensors, among the site's."""
    numbers: list[float]


class Site:
    """One place in a compiled graph that runs a region. Every microsecond here is in each step."""

    def __init__(self, text: str, static: bool) -> None:
        """With `static`, Inductor has fixed every size and stride, so only addresses differ between calls."""
        self._call, self._static = Call.read(text), static
        self._kernels: dict[Any, _Ready] = {}

    def __call__(self, inputs: list[Tensor], written: list[Tensor], sizes: list[int]) -> None:
        tensors = inputs + written
        addresses = list(map(_address, tensors))
        key: Any = (preferences.current(), tensors[0].device)
        if reduce(or_, addresses) % MAX_ACCESS_BYTES:
            key += (*(address % MAX_ACCESS_BYTES for address in addresses),)
        if not self._static:
            key += (*sizes, *map(Tensor.stride, tensors))
        found = self._kernels.get(key)
        if found is None:
            if len(self._kernels) >= KEPT_CALLS:
                self._kernels.clear()
            self._kernels[key] = self._run_first(inputs, written, sizes)
        else:
            kernel, places, numbers = found
            kernel.run([tensors[place] for place in places], numbers)

    def _run_first(self, inputs: list[Tensor], written: list[Tensor], sizes: list[int]) -> _Ready:
        """Only a launch shows that a kernel can run."""
        call, device, tensors = self._call, written[0].device, inputs + written
        check_runnable(device)
        order = in_call_order(call, range(len(inputs)), range(len(inputs), len(tensors)))
        specs, place_of = [spec_of(tensors[n]) for n in order], dict(zip(call.names, order, strict=True))

        def ran(kernel: Scheduled | ByInductor, names: Sequence[str], numbers: list[float]) -> _Ready:
            kernel.run([tensors[place_of[name]] for name in names], numbers)
            return _Ready(kernel, [place_of[name] for name in names], numbers)

        if all(sizes[: call.rank]):
            where = "×".join(map(str, sizes[: call.rank]))
            try:
                plan = call.plan(sizes, specs, card_for(device))
                own = Scheduled(plan.subject, device, plan.params, call.pins)
                scalars = {f"n{number}": size for number, size in enumerate(sizes)}
                ready = ran(own, own.launcher.tensor_names, own.launcher.numbers(scalars))
            except ValueError as refusal:  # nothing has been launched
                log.warning(
                    "Inductor runs %s at %s in place of our kernel: %s", call.fusion.name, where, refusal
                )
                reporting.note_fall_back(call.text, f"no kernel of ours runs at {where}: {refusal}", None)
            else:
                if own.refusals:
                    reason = f"it fell back to a simpler schedule at {where}: {own.refusals[0]}"
                    reporting.note_fall_back(call.text, reason, own.params)
                return ready
        theirs = ByInductor(call, sizes, specs)
        return ran(theirs, theirs.tensor_names, [])


def site(text: str, static: bool) -> Site:
    """What a compiled graph calls as it is loaded. Like Inductor, it waits there for its kernels."""
    await_compiles()
    return Site(text, static)


_sites: dict[str, Site] = {}


def _launch(text: str, inputs: list[Tensor], written: list[Tensor], sizes: list[int]) -> None:
    if text not in _sites:
        _sites[text] = site(text, static=False)
    _sites[text](inputs, written, sizes)


def _allocate(text: str, inputs: list[Tensor], written: list[Tensor], sizes: list[int]) -> list[Tensor]:
    call, first = Call.read(text), (inputs + written)[0]
    return [
        first.new_empty_strided(shape, dense_strides(shape, output.order), dtype=getattr(torch, output.dtype))
        for output, shape in zip(call.outputs, call.output_shapes(sizes), strict=True)
    ]


def _region(text: str, inputs: list[Tensor], written: list[Tensor], sizes: list[int]) -> list[Tensor]:
    outputs = _allocate(text, inputs, written, sizes)
    _launch(text, inputs, written + outputs, sizes)
    return outputs


_library.impl("launch", _launch, "CompositeExplicitAutograd")
torch.library.register_fake(LAUNCH, lambda *arguments: None, lib=_library)


def _lower(text: str, inputs: list[Any], updated: list[Any], sizes: list[Any]) -> list[Any]:
    """Inductor runs the convolutions of a contiguous model channels-last, so the strides that were traced are
    only a wish. Where the main input has been turned, all that lay like it are turned with it."""
    call = Call.read(text)
    inductor_ir.keep_layouts_of_channels_last_graph()
    given = in_call_order(call, inputs, updated)
    nodes = in_call_order(call, *inductor_ir.argument_nodes()[1:3])
    traced = [spec_of(node.meta["val"]) for node in nodes]
    actual = list(map(inductor_ir.fixed_strides, given))
    main = call.main_input(traced, preferred=[strides is not None for strides in actual])
    wished = axis_order(call.inputs[main], traced[main].strides)
    found = axis_order(call.inputs[main], actual[main] or traced[main].strides)

    def order_for(dims: Dims, own: Sequence[int], free: bool) -> Sequence[int]:
        return turned(dims, own, found) if free or [a for dim in own for a in dims[dim]] == wished else own

    given = [
        inductor_ir.in_memory(
            tensor, None if strides else order_for(dims, dim_order(spec.strides), free=True)
        )
        for tensor, strides, dims, spec in zip(given, actual, call.inputs, traced, strict=True)
    ]
    device = given[0].get_device()
    outputs = [
        inductor_ir.empty(shape, o.strides(shape, order_for(o.dims, o.order, o.free)), o.dtype, device)
        for o, shape in zip(call.outputs, call.output_shapes(sizes), strict=True)
    ]
    specs = [TensorSpec(*inductor_ir.described(tensor)) for tensor in (*given, *outputs)]
    try:
        plan = call.plan(list(map(compiling.size_hint, sizes)), specs, card_for(device))
    except ValueError:  # in these layouts, unlike those that were traced. The site will say so.
        log.debug("no plan for %s", call.fusion.name, exc_info=True)
    else:
        _foresee(plan, device)
        if all(isinstance(size, Integral) for size in sizes):  # other sizes would be another problem
            for output, source in overwritten_inputs(plan, nodes, len(outputs)).items():
                outputs[output] = inductor_ir.viewed_like(given[source], outputs[output])
    read = [tensor for number, tensor in enumerate(given) if number not in call.updated]
    inductor_ir.call_for_effect(LAUNCH, text, read, [*(given[n] for n in call.updated), *outputs], sizes)
    return outputs


def _foresee(plan: Plan, device: torch.device) -> None:
    """Starts the kernels compiling in Inductor's processes, beside its own."""
    for observer in observers:
        observer(plan)
    if observers or INTERPRETED or device.type != "cuda" or not (pool := inductor_ir.compile_pool()):
        return
    compile_ahead(pool, program_of(plan.subject, plan.params, plan.device), plan.device)


for _op in (REGION, UPDATING_REGION):
    _library.impl(_op, _region, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _allocate, lib=_library)
    inductor_ir.lower_with(_op, _lower)
inductor_ir.call_directly(LAUNCH, site)
