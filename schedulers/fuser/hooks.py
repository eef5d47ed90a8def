"""The two ways into torch.compile: a backend, and a pass for Inductor's own backend."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

from torch import fx

from schedulers import torch_internals
from schedulers.digest import source_digest
from schedulers.fuser import op, reporting, roundings
from schedulers.fuser.aten import first_result
from schedulers.fuser.dynamo_nodes import tensor_of
from schedulers.fuser.policy import Settings, wrong_device
from schedulers.fuser.reporting import Record
from schedulers.fuser.respelling import respell
from schedulers.fuser.rewriting import rewrite
from schedulers.planning import preferences
from schedulers.torch_internals import compiling

PREFIX = "schedulers."
PRE_GRAD, POST_GRAD = "pre_grad_custom_pass", "post_grad_custom_post_pass"


class Backend:
    """Hands the graph to Inductor with the `mode` and the other `options`, and takes regions on the way."""

    __name__ = "schedulers"

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **rest: Any,
    ) -> Callable[..., Any]:
        settings, inductors = _split(options or {})
        inductor = torch_internals.inductor(mode, inductors | prepare(module, settings, inductors))
        # Otherwise backward is compiled when it first runs, and a report would lack it until then.
        with torch_internals.rehearsing_backward() if reporting.is_collecting() else nullcontext():
            return inductor(module, example_inputs, **rest)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        torch_internals.drop_cuda_graphs()


backend = Backend()


def prepare(module: fx.GraphModule, settings: Settings, options: Mapping[str, Any]) -> dict[str, Any]:
    """Does what comes before autograd. Returns the options with which Inductor does the rest."""
    record = _begin(module, settings, options)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _before_autograd(part.graph, settings, options)
            part.recompile()
    own: dict[str, Any] = {
        POST_GRAD: _PostGradPass(settings, record, compiling.graph_passes(POST_GRAD, options))
    }
    # With dynamic shapes, Inductor does not turn a GPU's tensors channels-last. On a CPU it does,
    # and then fails on the views that `respell` makes.
    if any(_is_dynamic_on_cpu(node, settings) for node in module.graph.nodes):
        own["layout_optimization"] = False
    return own


def _is_dynamic_on_cpu(node: fx.Node, settings: Settings) -> bool:
    """Whether the node gives a tensor of symbolic size, on a CPU that stands in for a GPU."""
    tensor = tensor_of(node)
    if tensor is None or not tensor.is_cpu or wrong_device(tensor.device, settings, runs=not op.observers):
        return False
    return not all(isinstance(size, int) for size in tensor.shape)


def _before_autograd(graph: fx.Graph, settings: Settings, options: Mapping[str, Any]) -> None:
    compiling.name_sources_by_function(graph)
    compiling.after_pattern_passes(_before_partition, joint=True)
    if not compiling.promise_in(options):
        respell(graph, settings)


def _before_partition(joint: fx.Graph) -> None:
    """Runs in every compile from our first on, and acts in those that have one of our passes."""
    passes = [*compiling.graph_passes(POST_GRAD, {}), *compiling.graph_passes(PRE_GRAD, {})]
    own = next((each._settings for each in passes if isinstance(each, _PostGradPass | PreGradPass)), None)
    if own and compiling.is_backward_graph(joint) and not compiling.promise_in({}):
        runs = not op.observers
        roundings.mark_across(joint, lambda node: not wrong_device(first_result(node).device, own, runs))


class _PostGradPass:
    """The user's own passes come first, since they look for torch's ops."""

    def __init__(self, settings: Settings, record: Record, users: Sequence[Any]) -> None:
        self._settings, self._record, self._users = settings, record, users

    def __call__(self, graph: fx.Graph, is_inference: bool = False) -> None:
        for each in self._users:
            compiling.run_graph_pass(each, graph, is_inference)
        if self._users:
            compiling.tidy(graph)
        self._record.add(rewrite(graph, self._settings), compiling.is_backward_graph(graph))

    def uuid(self) -> str | None:
        """Part of the key of Inductor's caches. None turns them off, as a pass with no key does."""
        keys = [each.uuid() if hasattr(each, "uuid") else None for each in self._users]
        return f"{self._record.key} {keys}" if all(keys) else None

    def __deepcopy__(self, memo: object) -> "_PostGradPass":
        return self


class PreGradPass:
    """The backend, as a value for Inductor's option `pre_grad_custom_pass`."""

    def __init__(self, *, cooperative: bool = True, force: bool = False) -> None:
        self._settings = Settings(cooperative=cooperative, force=force)
        compiling.after_pattern_passes(_finish_pre_grad_pass)

    def __call__(self, graph: fx.Graph) -> None:
        if torch_internals.is_whole_frame(graph):
            assert graph.owning_module is not None
            _begin(graph.owning_module, self._settings, {})
        _before_autograd(graph, self._settings, {})

    def uuid(self) -> str:
        """Part of the key of Inductor's caches."""
        return _fingerprint(self._settings)


compiling.declare_graph_pass(PreGradPass, inference_aware=False)
compiling.declare_graph_pass(_PostGradPass, inference_aware=True)

# The latest for each compile. A backward graph may be compiled long after its forward.
_records: dict[str, tuple[object, int, Record]] = {}


def _finish_pre_grad_pass(graph: fx.Graph) -> None:
    """Runs in every compile from the first `PreGradPass` on, since that option reaches no later step."""
    for each in compiling.graph_passes(PRE_GRAD, {}):
        if isinstance(each, PreGradPass):
            findings = rewrite(graph, each._settings)
            if latest := _records.get(compiling.current_compile()[0]):
                latest[2].add(findings, compiling.is_backward_graph(graph))


def _begin(module: fx.GraphModule, settings: Settings, options: Mapping[str, Any]) -> Record:
    name, context, attempt = compiling.current_compile()
    if (earlier := _records.get(name)) and context and earlier[0] is context and earlier[1] != attempt:
        earlier[2].withdraw()
    how = (_fingerprint(settings), bool(op.observers), compiling.promise_in(options))
    described = f"{how} {compiling.described(module)}"
    _records[name] = context, attempt, Record(hashlib.sha256(described.encode()).hexdigest()[:32])
    return _records[name][2]


def _fingerprint(settings: Settings) -> str:
    winners, free_sms = preferences.current()
    tuning = winners and hashlib.sha256(repr(winners.entries).encode()).hexdigest()
    return f"{source_digest()} {settings} {tuning} {free_sms}"


def _split(options: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    own = {name.removeprefix(PREFIX): value for name, value in options.items() if name.startswith(PREFIX)}
    known = [field.name for field in fields(Settings)]
    if unknown := [name for name in own if name not in known]:
        choices = " and ".join(PREFIX + name for name in known)
        raise ValueError(f"there is no option {PREFIX}{unknown[0]}: the backend's own are {choices}")
    return Settings(**own), {name: value for name, value in options.items() if not name.startswith(PREFIX)}
