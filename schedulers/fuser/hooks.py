"""The two ways into torch.compile: a backend, and a pass for Inductor's own backend."""

import hashlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import fx

from schedulers import torch_internals
from schedulers.digest import source_digest
from schedulers.fuser import pipeline
from schedulers.fuser.pre_autograd.dynamo_nodes import tensor_of
from schedulers.fuser.reporting.decisions import Outcome, open_reports
from schedulers.fuser.reporting.record import Record
from schedulers.fuser.settings import OPTIONS, Settings
from schedulers.fuser.visit import Visit
from schedulers.planning import preferences
from schedulers.torch_internals import compiling

PREFIX = "schedulers."
PRE_GRAD, POST_GRAD = "pre_grad_custom_pass", "post_grad_custom_post_pass"


class Backend:
    """Hands the graph to Inductor with the `mode` and the other `options`, and runs our stages on the way."""

    __name__ = "schedulers"

    def __init__(self, settings: Settings) -> None:
        """Our own `options` change these."""
        self._settings = settings

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **rest: Any,
    ) -> Callable[..., Any]:
        own, inductors = _split(options or {})
        settings = _checked(replace(self._settings, **own))
        inductor = torch_internals.inductor(mode, inductors | prepare(module, settings, inductors))
        # Otherwise backward is compiled when it first runs, and a report would lack it until then.
        with torch_internals.rehearsing_backward() if open_reports else nullcontext():
            return inductor(module, example_inputs, **rest)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        torch_internals.drop_cuda_graphs()


backend = Backend(Settings())


def prepare(module: fx.GraphModule, settings: Settings, options: Mapping[str, Any]) -> dict[str, Any]:
    """Does what comes before autograd. Returns the options with which Inductor does the rest."""
    record = _begin(module, settings, options)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _before_autograd(part.graph, settings, options, record)
            part.recompile()
    own: dict[str, Any] = {
        POST_GRAD: _PostGradPass(settings, record, compiling.graph_passes(POST_GRAD, options))
    }
    # With dynamic shapes, Inductor does not turn a GPU's tensors channels-last. On a CPU it does,
    # and then fails on the views in our group norm.
    if any(_is_dynamic_on_cpu(node, settings) for node in module.graph.nodes):
        own["layout_optimization"] = False
    return own


def _is_dynamic_on_cpu(node: fx.Node, settings: Settings) -> bool:
    """Whether the node gives a tensor of symbolic size, on a CPU that stands in for a GPU."""
    tensor = tensor_of(node)
    if tensor is None or not tensor.is_cpu or settings.wrong_device(tensor.device):
        return False
    return not all(isinstance(size, int) for size in tensor.shape)


class _PostGradPass:
    """The user's own passes come first, since they look for torch's ops."""

    def __init__(self, settings: Settings, record: Record, users: Sequence[Any]) -> None:
        self.settings, self.record, self._users = settings, record, users

    def __call__(self, graph: fx.Graph, is_inference: bool = False) -> None:
        for each in self._users:
            compiling.run_graph_pass(each, graph, is_inference)
        if self._users:
            compiling.tidy(graph)
        _after_autograd(graph, self.settings, self.record)

    def uuid(self) -> str | None:
        """Part of the key of Inductor's caches. None turns them off, as a pass with no key does."""
        keys = [each.uuid() if hasattr(each, "uuid") else None for each in self._users]
        return f"{self.record.key} {keys}" if all(keys) else None

    def __deepcopy__(self, memo: object) -> "_PostGradPass":
        return self


class PreGradPass:
    """The backend, as a value for Inductor's option `pre_grad_custom_pass`."""

    def __init__(self, *, cooperative: bool = True, force: bool = False, exclude: Iterable[str] = ()) -> None:
        self.settings = _checked(Settings(cooperative=cooperative, force=force, exclude=exclude))
        compiling.after_pattern_passes(_finish_pre_grad_pass)

    @property
    def record(self) -> Record | None:
        """Of the compile that is running."""
        latest = _records.get(compiling.current_compile()[0])
        return latest and latest[2]

    def __call__(self, graph: fx.Graph) -> None:
        if torch_internals.is_whole_frame(graph):
            assert graph.owning_module is not None
            _begin(graph.owning_module, self.settings, {})
        _before_autograd(graph, self.settings, {}, self.record)

    def uuid(self) -> str:
        """Part of the key of Inductor's caches."""
        return _fingerprint(self.settings)


compiling.declare_graph_pass(PreGradPass, inference_aware=False)
compiling.declare_graph_pass(_PostGradPass, inference_aware=True)

# The latest for each compile. A backward graph may be compiled long after its forward.
_records: dict[str, tuple[object, int, Record]] = {}


def _before_autograd(
    graph: fx.Graph, settings: Settings, options: Mapping[str, Any], record: Record | None
) -> None:
    compiling.name_sources_by_function(graph)
    compiling.after_pattern_passes(_with_autograd, joint=True)
    changes = (
        []
        if compiling.promise_in(options)
        else pipeline.run(pipeline.BEFORE_AUTOGRAD, Visit(graph, settings))
    )
    if record and changes:
        record.add("before", Outcome([], changes))


def _with_autograd(joint: fx.Graph) -> None:
    """Inductor calls this in every compile from our first on. It acts in those that have a pass of ours."""
    passes = [*compiling.graph_passes(POST_GRAD, {}), *compiling.graph_passes(PRE_GRAD, {})]
    own = next((each for each in passes if isinstance(each, _PostGradPass | PreGradPass)), None)
    if own and compiling.is_backward_graph(joint) and not compiling.promise_in({}):
        changes = pipeline.run(pipeline.WITH_AUTOGRAD, Visit(joint, own.settings))
        if own.record and changes:
            own.record.add("joint", Outcome([], changes))


def _after_autograd(graph: fx.Graph, settings: Settings, record: Record | None) -> None:
    outcome = pipeline.after_autograd(graph, settings)
    if record:
        record.add("backward" if compiling.is_backward_graph(graph) else "forward", outcome)


def _finish_pre_grad_pass(graph: fx.Graph) -> None:
    """As `_with_autograd`, from the first `PreGradPass` on, since that option reaches no later step."""
    for each in compiling.graph_passes(PRE_GRAD, {}):
        if isinstance(each, PreGradPass):
            _after_autograd(graph, each.settings, each.record)


def _begin(module: fx.GraphModule, settings: Settings, options: Mapping[str, Any]) -> Record:
    name, context, attempt = compiling.current_compile()
    if (earlier := _records.get(name)) and context and earlier[0] is context and earlier[1] != attempt:
        earlier[2].withdraw()
    described = f"{_fingerprint(settings)} {compiling.promise_in(options)} {compiling.described(module)}"
    _records[name] = context, attempt, Record(hashlib.sha256(described.encode()).hexdigest()[:32])
    return _records[name][2]


def _fingerprint(settings: Settings) -> str:
    winners, free_sms = preferences.current()
    tuning = winners and hashlib.sha256(repr(winners.entries).encode()).hexdigest()
    return f"{source_digest()} {settings.key} {tuning} {free_sms}"


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Ours, and Inductor's."""
    own = {name.removeprefix(PREFIX): value for name, value in options.items() if name.startswith(PREFIX)}
    if unknown := [name for name in own if name not in OPTIONS]:
        choices = ", ".join(PREFIX + name for name in OPTIONS)
        raise ValueError(f"there is no option {PREFIX}{unknown[0]}: the backend's own are {choices}")
    return own, {name: value for name, value in options.items() if not name.startswith(PREFIX)}


def _checked(settings: Settings) -> Settings:
    for name in settings.exclude:
        if name not in pipeline.NAMES:
            stages = ", ".join(pipeline.NAMES)
            warnings.warn(f"there is no stage {name!r} to exclude: the stages are {stages}", stacklevel=3)
    return settings
