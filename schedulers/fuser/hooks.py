"""The ways into torch.compile: a backend, a pass for Inductor's own backend, and `enable`.

Each ends in `prepare`, which runs the first stages and has Inductor run the others in their turn.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import fx

from schedulers import torch_internals
from schedulers.digest import source_digest
from schedulers.fuser import pipeline
from schedulers.fuser.layers import Layers
from schedulers.fuser.pre_autograd.dynamo_nodes import tensor_of
from schedulers.fuser.reporting.decisions import Outcome, open_reports
from schedulers.fuser.reporting.record import Record
from schedulers.fuser.settings import Settings
from schedulers.fuser.visit import Visit
from schedulers.planning import preferences
from schedulers.torch_internals import compiling, inductor_hooks, nested_graphs
from schedulers.torch_internals.stale_views import refresh_views
from schedulers.torch_internals.trial import compiled_with

PRE_GRAD = "pre_grad_custom_pass"


class Backend:
    """Hands the graph to Inductor with the `mode` and the other `options`, and runs our stages on the way."""

    __name__ = "schedulers"

    def __init__(self, settings: Settings) -> None:
        """Our own `options` change these."""
        self.settings = settings

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **rest: Any,
    ) -> Callable[..., Any]:
        settings, inductors = self.settings.with_options(options or {})
        inductor = torch_internals.inductor(mode, inductors)
        with compiling.in_a_compile():
            prepare(module, settings, inductors)
            return inductor(module, example_inputs, **rest)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        torch_internals.drop_cuda_graphs()


backend = Backend(Settings())


class PreGradPass(inductor_hooks.GraphPass):
    """The backend, as a value for Inductor's option `pre_grad_custom_pass`. Its keywords are our options."""

    def __init__(self, **options: Any) -> None:
        self.settings = Settings().with_keywords(options)
        _hook_in()

    def __call__(self, graph: fx.Graph) -> None:
        begun = _begun()
        is_prepared = begun and begun[-1].given is not self.settings  # by another way in
        if compiling.current_compile() and torch_internals.is_whole_frame(graph) and not is_prepared:
            assert graph.owning_module is not None
            prepare(graph.owning_module, self.settings, {})

    def uuid(self) -> str:
        """Part of the key of Inductor's caches."""
        return _fingerprint(self.settings)


_enabled: PreGradPass | None = None


def enable(**options: Any) -> None:
    """Has every later torch.compile with Inductor use our stages. The keywords are the backend's options.

    What is already compiled stays as it is, until `torch.compiler.reset()`.
    """
    global _enabled
    _enabled = PreGradPass(**options)


def disable() -> None:
    """Undoes `enable`, for later compiles."""
    global _enabled
    _enabled = None


def settings_of(model: Any) -> tuple[Settings, dict[str, Any]]:
    """Those that it was compiled with, or else `enable`'s. They come with Inductor's own options."""
    backend, options = compiled_with(model)
    if isinstance(backend, Backend):
        return backend.settings.with_options(options)
    passes = inductor_hooks.as_list(options.get(PRE_GRAD))
    own = (each.settings for each in passes if isinstance(each, PreGradPass))
    return next(own, _enabled.settings if _enabled else Settings()), options


@dataclass
class _AfterUsers(inductor_hooks.GraphPass):
    """Inductor's option `pre_grad_custom_pass` under `enable`: the user's own passes, and then ours."""

    users: Any

    def __call__(self, graph: fx.Graph) -> None:
        for each in inductor_hooks.as_list(self.users) + inductor_hooks.as_list(_enabled):
            each(graph)

    def uuid(self) -> None:
        """None is needed: it runs before the caches are asked, and they see the graph that it leaves."""


def _with_enabled(users: Any) -> Any:
    if isinstance(users, _AfterUsers):  # the user's code read the option, and has put that value back
        users = users.users
    return _AfterUsers(users) if _enabled else users


def _timing(given: str) -> str:
    """Newer releases skip the passes before autograd when their cache has the graph, unless told "early"."""
    passes = inductor_hooks.as_list(inductor_hooks.setting(PRE_GRAD))
    return "early" if any(isinstance(each, PreGradPass | _AfterUsers) for each in passes) else given


@cache
def _hook_in() -> None:
    """These stay for the rest of the process, and act only in a compile that `prepare` has begun."""
    inductor_hooks.amend_option(PRE_GRAD, _with_enabled)
    inductor_hooks.amend_option("pre_grad_pass_timing", _timing)
    inductor_hooks.amend_option("layout_optimization", lambda on: on and all(c.may_turn for c in _begun()))
    # Otherwise a 16-bit value is rounded only if it is stored, and what autograd saves depends on the batch.
    inductor_hooks.amend_option(
        "emulate_precision_casts", lambda on: on or any(c.settings.batch_invariant for c in _begun())
    )
    nested_graphs.before_pattern_passes(_on_the_whole)
    compiling.after_pattern_passes(_with_autograd, joint=True)
    inductor_hooks.run_last_after_autograd(_after_autograd, key=_key)
    inductor_hooks.keep_biases_in_products(lambda: bool(_begun()))
    inductor_hooks.before_backward(_before_backward)


class _Compile(NamedTuple):
    """Of one graph from Dynamo."""

    given: Settings
    settings: Settings
    """With the layers that are excluded in this graph."""
    record: Record
    attempt: int
    may_turn: bool
    """Whether Inductor may turn its tensors channels-last."""


# A backward graph may be compiled long after its forward, on another thread, and after `disable`. So all
# is kept by torch's context for the compile. DistributedDataParallel cuts one context's graph into several.
_compiles: WeakKeyDictionary[Any, list[_Compile]] = WeakKeyDictionary()
# By Dynamo's number for the compile. A record outlives its context, since a kernel may fall back at any time.
_records: dict[str, list[Record]] = {}


def _begun() -> list[_Compile]:
    context = compiling.current_compile()
    return _compiles.get(context, []) if context else []


def _current() -> _Compile | None:
    return next(reversed(_begun()), None)


def _key() -> str | None:
    return own.record.key if (own := _current()) else None


def _before_backward(context: Any) -> bool:
    """`context` is the backward's own. Returns whether to compile it at once, or a report would lack it."""
    _compiles[context] = _begun()[-1:]
    return bool(open_reports and _compiles[context])


def prepare(module: fx.GraphModule, settings: Settings, options: Mapping[str, Any]) -> None:
    """Does what comes before autograd. Inductor, which is to get the `options`, then does the rest."""
    _hook_in()
    compiling.name_sources_by_function(module)
    own = _begin(module, settings, options)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _before_autograd(part.graph, own.settings, options, own.record)
            part.recompile()


def _begin(module: fx.GraphModule, given: Settings, options: Mapping[str, Any]) -> _Compile:
    context, nodes = compiling.current_compile(), compiling.all_nodes(module)
    assert context
    begun = _compiles.setdefault(context, [])
    while begun and begun[-1].attempt != context.attempt:
        begun.pop().record.withdraw()
    layers = Layers(module)
    settings = replace(given, excluded_layers=layers.excluded(tuple(given.exclude), pipeline.NAMES))
    if compiling.is_batch_invariant(options) or preferences.current().batch_invariant:
        settings = replace(settings, batch_invariant=True)
    described = f"{_fingerprint(settings)} {compiling.promise_in(options)} {compiling.described(module)}"
    record = Record(hashlib.sha256(described.encode()).hexdigest()[:32], layers.place)
    # With dynamic shapes, Inductor does not turn a GPU's tensors channels-last. On a CPU it does,
    # and then fails on the views in our group norm.
    may_turn = not any(_is_dynamic_on_cpu(node, settings) for node in nodes)
    begun.append(_Compile(given, settings, record, context.attempt, may_turn))
    _records[str(context.compile_id)] = [each.record for each in begun]
    return begun[-1]


def _is_dynamic_on_cpu(node: fx.Node, settings: Settings) -> bool:
    """Whether the node gives a tensor of symbolic size, on a CPU that stands in for a GPU."""
    tensor = tensor_of(node)
    if tensor is None or not tensor.is_cpu or settings.wrong_device(tensor.device):
        return False
    return not all(isinstance(size, int) for size in tensor.shape)


def _before_autograd(graph: fx.Graph, settings: Settings, options: Mapping[str, Any], record: Record) -> None:
    if compiling.promise_in(options):
        return
    if changes := pipeline.run(pipeline.BEFORE_AUTOGRAD, Visit(graph, settings)):
        record.add("before", Outcome([], changes))


def _on_the_whole(graph: fx.Graph) -> None:
    if (own := _current()) and not compiling.promise_in({}):
        visit = Visit(graph, own.settings)
        if (changes := pipeline.run(pipeline.ON_THE_WHOLE, visit)) or visit.findings:
            own.record.add("joint", Outcome(list(visit.findings.values()), changes))


def _with_autograd(joint: fx.Graph) -> None:
    if not (own := _current()):
        return
    stages = () if compiling.promise_in({}) else pipeline.WITH_AUTOGRAD
    if changes := pipeline.run(stages, Visit(joint, own.settings)):
        own.record.add("joint", Outcome([], changes))
    refresh_views(joint)


def _after_autograd(graph: fx.Graph) -> None:
    if own := _current():
        outcome = pipeline.after_autograd(graph, own.settings)
        own.record.add("backward" if compiling.is_backward_graph(graph) else "forward", outcome)


def _fingerprint(settings: Settings) -> str:
    winners, *others = preferences.current()
    tuning = winners and hashlib.sha256(repr(winners.entries).encode()).hexdigest()
    return f"{source_digest()} {settings.key} {tuning} {others}"
