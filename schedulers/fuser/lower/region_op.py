"""The one op that runs every region, and how Inductor calls it.

In the graph it is `region`, which returns its outputs. Inductor allocates those itself, in the layout that
suits its other kernels, and then calls the region's `Site`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from heuristics.device import MAX_ACCESS_BYTES
from heuristics.problem.axes import dense_strides
from schedulers.codegen.device_library import INTERPRETED
from schedulers.codegen.program import Program
from schedulers.fuser.lower.call import Call, dim_order
from schedulers.fuser.lower.sharing import hosts_of_outputs
from schedulers.fuser.lower.site import Site, site
from schedulers.fuser.lower.turning import Turn, takes_any_order
from schedulers.fuser.settings import Settings
from schedulers.planning.plans import Plan
from schedulers.planning.tensors import TensorSpec
from schedulers.runtime.compiler import compile_ahead
from schedulers.runtime.dispatch import shared_program
from schedulers.runtime.prepared import KEPT_CALLS
from schedulers.torch_internals import compiling, inductor_call, inductor_ir

_library = torch.library.Library("schedulers", "FRAGMENT")
_ARGUMENTS = "str call, Tensor[] inputs, Tensor(a!)[] written, SymInt[] sizes"
# torch allows no op that may write to a list in a branch or a loop, so only a region that does write says so.
_library.define(f"region({_ARGUMENTS.replace('(a!)', '')}) -> Tensor[]", tags=[torch.Tag.flexible_layout])
_library.define(f"updating_region({_ARGUMENTS}) -> Tensor[]", tags=[torch.Tag.flexible_layout])
REGION, UPDATING_REGION = torch.ops.schedulers.region.default, torch.ops.schedulers.updating_region.default
OPS = (REGION, UPDATING_REGION)
_TAKEN = "schedulers_region"


@dataclass
class Taken:
    """What a region's node carries from the stages to Inductor's lowering of it."""

    call: Call
    plan: Plan
    """For the layouts that were expected when it was chosen."""
    orders: Sequence[Sequence[int]]
    """In those, each output's dimensions from the outermost."""
    settings: Settings
    pads: bool = False
    """Whether rows that a matrix product reads are padded."""
    spent: Sequence[int] = ()
    """The inputs whose memory an output may take, if nothing reads them later."""
    caller: tuple[inductor_call.Factory, str] | None = None
    """In the place of `site` and its text, as for `verify`."""


def describe(node: Node, taken: Taken) -> None:
    node.meta[_TAKEN] = taken


def taken_of(node: Node) -> Taken:
    taken: Taken = node.meta[_TAKEN]
    return taken


def regions_in(graph: Graph) -> list[tuple[Node, Taken]]:
    return [(node, taken_of(node)) for op in OPS for node in graph.find_nodes(op="call_function", target=op)]


def program_of(plan: Plan) -> Program:
    return shared_program(plan.subject, plan.params, plan.device)


def spec_of(tensor: Tensor) -> TensorSpec:
    """Of a fake tensor. A symbolic size counts as what it is in the call that is being compiled."""
    shape, strides = (tuple(map(compiling.size_hint, sizes)) for sizes in (tensor.shape, tensor.stride()))
    offset = compiling.size_hint(tensor.storage_offset()) * tensor.element_size()
    return TensorSpec(shape, tensor.dtype, strides, gcd(offset, MAX_ACCESS_BYTES))


def in_call_order(call: Call, inputs: Sequence[Any], written: Sequence[Any]) -> list[Any]:
    """`written` starts with the inputs that are updated in place, which `inputs` leaves out."""
    read, rest = iter(inputs), iter(written)
    return [*(next(rest if n in call.updated else read) for n in range(len(call.inputs))), *rest]


@lru_cache(KEPT_CALLS)
def _site(text: str, dtypes: tuple[torch.dtype, ...]) -> Site:
    """For a call through the dispatcher. A site is for one set of types, which the text does not give."""
    return site(text, static=False)


def _launch(text: str, inputs: list[Tensor], written: list[Tensor], sizes: list[int]) -> None:
    _site(text, tuple(tensor.dtype for tensor in inputs + written))(inputs, written, sizes)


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


def _lower(text: str, inputs: list[Any], updated: list[Any], sizes: list[Any]) -> list[Any]:
    node = inductor_ir.current_node()
    taken = taken_of(node)
    call = taken.call
    inductor_ir.keep_layouts_of_channels_last_graph()
    given = in_call_order(call, inputs, updated)
    sources = in_call_order(call, *node.args[1:3])
    traced, frees = [spec_of(each.meta["val"]) for each in sources], list(map(takes_any_order, sources))
    actual = list(map(inductor_ir.fixed_strides, given))
    turn = Turn(call, traced, actual)
    given = [
        inductor_ir.in_memory(
            tensor, None if strides else turn.order_for(dims, dim_order(spec.strides), free)
        )
        for tensor, strides, dims, spec, free in zip(given, actual, call.inputs, traced, frees, strict=True)
    ]
    device = given[0].get_device()

    def laid_out(as_traced: Collection[int]) -> tuple[list[Any], Plan | None]:
        outputs = []
        for number, (o, shape) in enumerate(zip(call.outputs, call.output_shapes(sizes), strict=True)):
            order = o.order if number in as_traced else turn.order_for(o.dims, o.order, o.free)
            outputs.append(inductor_call.result(shape, o.strides(shape, order, taken.pads), o.dtype, device))
        specs = [TensorSpec(*inductor_ir.described(tensor)) for tensor in (*given, *outputs)]
        try:
            return outputs, call.plan(list(map(compiling.size_hint, sizes)), specs, taken.plan.device)
        except ValueError:  # in these layouts, unlike those that were traced. The site will say so.
            return outputs, None

    (outputs, plan), hosts = laid_out(()), {}
    # Inductor would copy these back into the order that the caller expects.
    if plan and turn and (returned := inductor_ir.returned_results(node)):
        other, copied = laid_out(returned), 2 * sum(returned.values()) / plan.device.dram_bandwidth
        if other[1] and other[1].predicted_us < plan.predicted_us + 1e6 * copied:
            outputs, plan = other
    if plan:
        _foresee(plan, device, taken.settings)
        hosts = {y: [given[x] for x in xs] for y, xs in hosts_of_outputs(plan, taken.spent).items()}
    read = [tensor for number, tensor in enumerate(given) if number not in call.updated]
    factory, text = taken.caller or (site, text)
    inductor_call.Call(factory, text, read, [given[n] for n in call.updated], outputs, sizes, hosts)
    return outputs


def _foresee(plan: Plan, device: torch.device, settings: Settings) -> None:
    """Starts the kernels compiling in Inductor's processes, beside its own."""
    if settings.on_plan:
        settings.on_plan(plan)
    elif not INTERPRETED and device.type == "cuda" and (pool := inductor_ir.compile_pool()):
        inductor_ir.use_inductors_triton(device)
        compile_ahead(pool, program_of(plan), plan.device, inductor_ir.pool_has_started)


for _op in OPS:
    _library.impl(_op, _region, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _allocate, lib=_library)
    inductor_ir.lower_with(_op, _lower)
