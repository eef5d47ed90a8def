"""The ops that a region replaced, kept so that torch can run them one by one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.ir.pointwise import POINTWISE
from schedulers.torch_internals import compiling

_WIDENED = (*aten.SIXTEEN_BITS, torch.float32)
# Any large number will do. It makes the nudges of neighbouring values unrelated.
_SCRAMBLE = 1234567.0


@dataclass(frozen=True)
class _Size:
    """One that differs between launches, as the rows of a slab do."""

    expression: Any


class Reference:
    def __init__(self, inputs: Sequence[Node], results: Sequence[Node]) -> None:
        """Copies all that lies between them, before the graph is edited."""
        self._graph, between, waiting = fx.Graph(), set[Node](), list(results)
        copies: dict[Node, Any] = {node: self._graph.placeholder(f"x{n}") for n, node in enumerate(inputs)}
        for node in inputs:
            copies[node].meta["val"] = aten.value_of(node)
        while waiting:
            node = waiting.pop()
            if isinstance(aten.value_of(node), int | torch.SymInt):
                copies[node] = _Size(compiling.expression(aten.value_of(node)))
            if node not in copies and node not in between:
                if node.op != "call_function":
                    raise ValueError(f"its ops need {node.name}, which its kernel does not read")
                between.add(node)
                waiting += node.all_input_nodes
        for node in sorted(between):
            copies[node] = self._graph.node_copy(node, copies.__getitem__)
        self._graph.output([copies[node] for node in results])
        self.sizes: Mapping[Any, int] = {}
        """What the symbolic ones are in the launch that is being checked."""

    def eager(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """In the types that were traced."""
        return list(_Run(self._graph, inputs[0].device, self.sizes).run(*inputs))

    def exact(self, inputs: Sequence[Tensor], nudge: float = 0) -> list[Tensor]:
        """In float64. With a `nudge`, each input and each term of a sum is off by up to that share."""
        run = _WideRun(self._graph, inputs[0].device, self.sizes, nudge)
        return list(run.run(*(run.nudged(x.double()) if x.dtype in _WIDENED else x for x in inputs)))


class _Run(fx.Interpreter):
    def __init__(self, graph: fx.Graph, device: torch.device, sizes: Mapping[Any, int]) -> None:
        super().__init__(torch.nn.Module(), graph=graph)
        self.extra_traceback, self._device, self._sizes = False, device, sizes

    def translated(self, argument: Any) -> Any:
        if isinstance(argument, _Size):
            return int(sympy.sympify(argument.expression).subs(self._sizes))
        return self._device if isinstance(argument, torch.device) else argument

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        arguments, named = fx.node.map_aggregate(self.fetch_args_kwargs_from_env(node), self.translated)
        return self.result(node, list(arguments), named)

    def result(self, node: Node, arguments: list[Any], named: Mapping[str, Any]) -> Any:
        is_cast = aten.op_of(node) is aten.prims.convert_element_type
        if is_cast and compiling.is_uniform_random(node.all_input_nodes[0]):  # no kernel rounds those
            return arguments[0]
        if not compiling.is_uniform_random(node):
            return self.call_function(node.target, tuple(arguments), dict(named))
        # torch's own version of this op ignores the seed.
        shape, seed = arguments[:2]
        numbers = torch.arange(prod(shape), device=self._device).view(shape)
        return POINTWISE["random"].reference(seed, numbers)


class _WideRun(_Run):
    def __init__(self, graph: fx.Graph, device: torch.device, sizes: Mapping[Any, int], nudge: float) -> None:
        super().__init__(graph, device, sizes)
        self._nudge = nudge

    def nudged(self, x: Tensor) -> Tensor:
        """Equal values stay equal."""
        if not self._nudge or x.dtype != torch.float64:
            return x
        return x * (1 + self._nudge * (torch.frexp(x).mantissa * _SCRAMBLE).sin().nan_to_num())

    def translated(self, argument: Any) -> Any:
        is_narrow = isinstance(argument, torch.dtype) and argument in _WIDENED
        return torch.float64 if is_narrow else super().translated(argument)

    def result(self, node: Node, arguments: list[Any], named: Mapping[str, Any]) -> Any:
        if node.target is aten.aten.view.dtype:  # it reads the bits
            arguments = [arguments[0].to(aten.value_of(node.args[0]).dtype), node.args[1]]
        elif aten.op_of(node) in (aten.aten.sum, aten.aten.mean):
            arguments[0] = self.nudged(arguments[0])
        result = super().result(node, arguments, named)
        return result.double() if isinstance(result, Tensor) and result.dtype in _WIDENED else result
