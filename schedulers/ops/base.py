"""A fusion as a torch op: registered with torch.library, differentiable, and quick to call eagerly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from heuristics import ReductionParams
from heuristics.params import FIELD_TYPES
from heuristics.problem.named_ops import BACKWARD
from schedulers import digest
from schedulers.ir.fusion import Fusion
from schedulers.ops import batching, derivatives, repeats, sharding
from schedulers.ops.tensor_checks import DTYPES, check_dense, check_dtype
from schedulers.planning import preferences
from schedulers.planning.subject import Subject
from schedulers.runtime.dispatch import Scheduled, check_runnable, common_device, layouts
from schedulers.runtime.prepared import LaunchCache, Prepared
from schedulers.runtime.prepared import Tensors as Tensors
from schedulers.torch_internals import (
    PlainFunction,
    below_autograd,
    in_forward_mode,
    is_watched,
    key_compile_caches,
    one_transform_at_a_time,
)

Named = Mapping[str, Tensor]

_library = torch.library.Library("schedulers", "DEF")


class Call(NamedTuple):
    """The arguments beside the tensors."""

    options: tuple[Any, ...] = ()
    numbers: tuple[float, ...] = ()  # these may change from call to call at no cost
    params: ReductionParams | None = None
    backward_params: ReductionParams | None = None
    backward_results: int = 0
    """How many of the last results only a backward will read. They must be of one shape and type."""
    mapped: int = 0
    """How many leading axes of every tensor `torch.vmap` maps over. The options describe one sample."""


class Binding(NamedTuple):
    fusion: Fusion
    dims: tuple[int, ...]
    views: Named
    """Of the arguments and results of the same names, and starting where those do."""
    scalars: Mapping[str, float] = {}
    second_dims: tuple[tuple[int, ...], ...] = ()
    """As a `Subject` has them."""


class Operator(ABC):
    """A subclass says what its results look like, which fusion fills them, and what their gradients are.

    All but the launch happens once for each pattern of shapes, strides, types and options.
    """

    dtypes: Mapping[str, Sequence[torch.dtype]] = {}
    """For each tensor that takes other types than the floats."""
    differentiable_inputs: int | None = None
    differentiable_results: int | None = None
    """How many of the first tensors take part in autograd; by default all."""

    def __init__(
        self, name: str, tensors: str, options: str, numbers: str = "", results: int | None = 1
    ) -> None:
        """The three strings are parts of a schema. With `results=None`, their number depends on the call."""
        self.name = name
        self.tensor_names = [argument.split()[1] for argument in tensors.split(", ")]
        self._updated = [argument.split()[1] for argument in tensors.split(", ") if "!" in argument]
        self.number_names = [argument.split()[1] for argument in numbers.split(", ") if argument]
        self._results = results
        self._prepared = LaunchCache()
        # Exported programs name these arguments, so a new one goes last and has a default.
        common = "int[]? params, int[]? backward_params, *, int mapped=0"
        arguments = ", ".join(filter(None, (tensors, options, numbers, common)))
        returns = "Tensor[]" if results is None else f"({', '.join(['Tensor'] * results)})"
        _library.define(f"{name}({arguments}) -> {returns}", tags=[torch.Tag.needs_exact_strides])
        _library.impl(name, self._kernel(self._launch), "CompositeExplicitAutograd")
        # Not register_autograd, which refuses an op that updates running statistics.
        _library.impl(name, self._kernel(self._with_autograd), "Autograd")
        if name.endswith(BACKWARD):
            # Autograd's `is_grads_batched` uses an older vmap, whose tensors a kernel cannot reach into.
            _library.impl(name, self._kernel(self._expressed), "Batched")
        torch.library.register_fake(f"schedulers::{name}", self._kernel(self._fake), lib=_library)
        self.op = getattr(torch.ops.schedulers, name).default
        torch.library.register_vmap(self.op, self._mapped, lib=_library)

    @abstractmethod
    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        """Checks the arguments, and makes the results. It also runs on fake tensors of symbolic size."""

    @abstractmethod
    def bind(self, tensors: Named, *options: Any) -> Binding:
        """`tensors` are the arguments and the results."""

    def if_empty(self, *options: Any) -> float:
        """What results hold when the input has no elements."""
        return 0.0

    def scalars(self, numbers: tuple[float, ...]) -> dict[str, float]:
        return dict(zip(self.number_names, numbers, strict=True))

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        """The differentiable results of one sample, in torch's ops. The tensors are in fp32 or fp64.

        It gives the derivatives that have no kernel: those of forward mode, and those of a backward op.
        """
        raise NotImplementedError(f"schedulers' {self.name} has no derivative of its own, in either mode")

    def row_axes(self, x: Tensor, *options: Any) -> Mapping[int, int]:
        """The axes along which a DTensor's shards are independent, each with its place in the results."""
        return {}

    def save(self, ctx: Any, tensors: Tensors, results: Sequence[Tensor]) -> None:
        """Keeps what `gradients` needs."""
        ctx.save_for_backward(*tensors)

    def gradients(self, ctx: Any, call: Call, *incoming: Any) -> Tensors:
        """For the differentiable inputs. A backward op keeps this default."""
        names = self.tensor_names[: self.differentiable_inputs]
        wanted = [name for name in names if needs_gradient(ctx, name)]
        found = derivatives.pullback(self._expression(call), self._given(ctx.saved_tensors), wanted, incoming)
        return list(map(dict(zip(wanted, found, strict=True)).get, names))

    def __call__(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        """A pattern that has run before goes straight to its kernel, with no dispatcher and no checks."""
        if not torch.compiler.is_compiling():
            if not is_watched() and (prepared := self._prepared.find(tensors, _options(call))):
                run = self._direct(prepared, call, _is_tracked(tensors[: self.differentiable_inputs]))
                results = run(tensors)
                repeats.note(repeats.Launched(run, tensors, results))
                return results
            repeats.note(None)
        for params in (call.params, call.backward_params):
            if params is not None and not isinstance(params, ReductionParams):
                raise TypeError(f"params must be a ReductionParams, not {type(params).__name__}")
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            if tensor is not None:
                check_dense(name, tensor)
        if any(sharding.is_sharded(tensor) for tensor in tensors):
            return self._on_shards(tensors, call)
        # Under nested transforms, a tangent may lie where the autograd kernel would see it too late.
        if not torch.compiler.is_compiling() and in_forward_mode():
            inputs = tensors[: self.differentiable_inputs]
            if any(tensor is not None and tensor.is_floating_point() for tensor in inputs):
                return self._with_tangents(tensors, call)
        return self._dispatch(tensors, call)

    def _direct(self, prepared: Prepared, call: Call, is_tracked: bool) -> repeats.Run:
        if not is_tracked:
            return prepared.runner(call.numbers, call.backward_results)
        run, inputs = prepared.runner(call.numbers), self.differentiable_inputs

        def tracked(tensors: Tensors) -> Sequence[Tensor]:
            results = run(tensors)
            attached = attach((self, tensors, call, results), *tensors[:inputs])
            results[: len(attached)] = attached
            return results

        return tracked

    def _launch(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        prepared = self._prepared.get(tensors, _options(call), lambda: self._prepare(tensors, call))
        return prepared.runner(call.numbers)(tensors)

    def _given(self, tensors: Tensors) -> dict[str, Tensor]:
        given = {name: t for name, t in zip(self.tensor_names, tensors, strict=True) if t is not None}
        for name, tensor in given.items():
            check_dtype(name, tensor.dtype, self.dtypes.get(name, DTYPES))
        return given

    def _prepare(self, tensors: Tensors, call: Call) -> Prepared:
        given = self._given(tensors)
        results = self._allocate(given, call)
        device = common_device(given)
        check_runnable(device)
        prepared = Prepared(list(results.values()), self.if_empty(*call.options))
        if not next(iter(given.values())).numel():
            return prepared
        fusion, dims, views, scalars, second_dims = self._bind(given | results, call)
        used = {name: view for name, view in views.items() if name in fusion.inputs or name in fusion.outputs}
        try:
            kernel = Scheduled(Subject(fusion, dims, layouts(used), second_dims), device, call.params)
        except ValueError as refusal:
            if call.mapped and call.params:
                refusal.add_note(
                    "Under torch.vmap one kernel serves the whole batch, so params must suit that."
                )
            raise
        prepared.use(
            kernel, [*self.tensor_names, *results], lambda numbers: {**scalars, **self.scalars(numbers)}
        )
        return prepared

    def _allocate(self, given: Named, call: Call) -> dict[str, Tensor]:
        if not call.mapped:
            return self.allocate(given, *call.options)
        samples = self.allocate(batching.blank_samples(given, call.mapped), *call.options)
        return batching.stacked_like(samples, next(iter(given.values())).shape[: call.mapped])

    def _bind(self, tensors: Named, call: Call) -> Binding:
        if not call.mapped:
            return self.bind(tensors, *call.options)
        first = self.bind({name: t[(0,) * call.mapped] for name, t in tensors.items()}, *call.options)
        views = batching.over_all_samples(first.views, tensors, call.mapped)
        dims, *sets = (tuple(a + call.mapped for a in axes) for axes in (first.dims, *first.second_dims))
        return first._replace(dims=dims, views=views, second_dims=tuple(sets))

    def _fake(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        # torch's caches know a graph by its text, which says nothing of this op's gradient or strides.
        # Every trace comes through here before they are asked.
        key_compile_caches("schedulers", digest.source_digest())
        given = self._given(tensors)
        common_device(given)
        return list(self._allocate(given, call).values())

    def _with_autograd(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        inputs = tensors[: self.differentiable_inputs]
        if derivatives.has_tangent(inputs):
            return self._with_tangents(tensors, call)
        with below_autograd():
            results = self._dispatch(tensors, call)
        if not _is_tracked(inputs):
            return results
        with one_transform_at_a_time():
            attached = attach((self, tensors, call, results), *inputs)
        return (*attached, *results[len(attached) :])

    def _with_tangents(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        """Not a `jvp` of `Fused`: torch would take the tangent of that tangent to be zero."""
        values = self._dispatch([None if t is None else t.detach() for t in tensors], call)
        expressed = self._expressed(tensors, call)
        return [*map(derivatives.with_derivatives_of, expressed, values), *values[len(expressed) :]]

    def _expressed(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        return self._expression(call)(self._given(tensors))

    def _expression(self, call: Call) -> derivatives.Expression:
        def of_sample(given: Named) -> Sequence[Tensor]:
            return self.expression(derivatives.widened(given), call)

        expression: derivatives.Expression = of_sample
        for _ in range(call.mapped):
            expression = torch.vmap(expression)
        return expression

    def _on_shards(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        x, named = tensors[0], dict(zip(self.tensor_names, tensors, strict=True))
        assert x is not None
        rows = self.row_axes(x, *call.options)
        return sharding.run_on_shards(lambda local: self(local, call), named, rows, self._updated)

    def _mapped(self, batch: Any, axes: Sequence[Any], *arguments: Any, mapped: int = 0) -> Any:
        """The rule for `torch.vmap`."""
        tensors, call = self._parsed(arguments, mapped + 1)
        moved, shared = [], []
        for name, tensor, axis in zip(self.tensor_names, tensors, axes, strict=False):
            view = None if tensor is None else batching.mapped_first(tensor, axis, batch.batch_size)
            if tensor is not None and view is not None and axis is None and name in self._updated:
                if axes[0] is not None:
                    raise RuntimeError(
                        f"{name} is updated in place, so torch.vmap must map over it as it does over the "
                        "input. Or keep none: see torch.func.replace_all_batch_norm_modules_"
                    )
                view = view.contiguous()  # each sample writes the same values, into a copy of its own
                shared.append((tensor, view))
            moved.append(view)
        results = self._dispatch(moved, call)
        for tensor, copies in shared:
            tensor.copy_(copies[0])
        return self._packed(results), self._packed([0] * len(results))

    def _dispatch(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        params = (_encoded(call.params), _encoded(call.backward_params))
        results = self.op(*tensors, *call.options, *call.numbers, *params, mapped=call.mapped)
        return [results] if self._results == 1 else results or []

    def _kernel(self, run: "_Run") -> Callable[..., Any]:
        """`run`, with the arguments and results of the schema."""

        def kernel(*arguments: Any, mapped: int = 0) -> Any:
            return self._packed(run(*self._parsed(arguments, mapped)))

        return kernel

    def _parsed(self, arguments: tuple[Any, ...], mapped: int) -> tuple[Tensors, Call]:
        first, last = len(self.tensor_names), len(arguments) - len(self.number_names) - 2
        options = tuple(tuple(o) if isinstance(o, list) else o for o in arguments[first:last])
        params, backward_params = map(_decoded, arguments[-2:])
        return arguments[:first], Call(options, arguments[last:-2], params, backward_params, mapped=mapped)

    def _packed(self, results: Sequence[Any]) -> Any:
        if self._results is None:
            return list(results)
        return results[0] if self._results == 1 else tuple(results) or None


_Run = Callable[[Tensors, Call], Sequence[Tensor]]


class Fused(PlainFunction):
    """Joins results that already exist to the graph. Saved statistics stay out, which is quicker."""

    @staticmethod
    def forward(
        ctx: Any, done: tuple[Operator, Tensors, Call, Sequence[Tensor]], *inputs: Tensor | None
    ) -> Any:
        operator, tensors, ctx.call, results = done
        ctx.operator = operator
        ctx.set_materialize_grads(False)
        operator.save(ctx, tensors, results)
        return tuple(results[: operator.differentiable_results])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        if all(gradient is None for gradient in incoming):
            return (None,) * len(ctx.needs_input_grad)
        return (None, *ctx.operator.gradients(ctx, ctx.call, *incoming))


attach: Callable[..., Any] = cast(Any, Fused).apply


def _is_tracked(inputs: Tensors) -> bool:
    """Whether the results need a place in the autograd graph."""
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def needs_gradient(ctx: Any, name: str) -> bool:
    return bool(ctx.needs_input_grad[1 + ctx.operator.tensor_names.index(name)])


def _options(call: Call) -> tuple[Any, ...]:
    return (call.options, call.params, type(call.backward_params), call.mapped, preferences.current())


def _encoded(params: ReductionParams | None) -> list[int] | None:
    return None if params is None else [int(getattr(params, name)) for name in FIELD_TYPES]


def _decoded(values: Sequence[int] | None) -> ReductionParams | None:
    if values is None:
        return None
    kinds: Mapping[str, Any] = FIELD_TYPES  # a program that an earlier release exported lacks the last ones
    return ReductionParams(**{name: kind(n) for (name, kind), n in zip(kinds.items(), values, strict=False)})
