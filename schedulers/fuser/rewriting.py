"""After autograd: put one op in the place of each region that is worth it."""

import logging
import operator
from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from schedulers.fuser import applying, aten, combining, joining, op, origins, policy, roundings, tables
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.boundary import Boundary, boundary_of
from schedulers.fuser.calls import Call
from schedulers.fuser.lowering import Lowering
from schedulers.fuser.regions import Limits, Region, grow
from schedulers.fuser.reporting import Finding
from schedulers.fuser.roundings import Mark
from schedulers.planning.plans import Plan
from schedulers.planning.tensors import TensorSpec
from schedulers.torch_internals import compiling

log = logging.getLogger("schedulers.fuser")

# How far to follow a reduction's result, to see whether it comes back to the data.
MOST_FOLLOWED = 32
_BY_STRIDES = (
    aten.aten.as_strided,
    aten.aten.as_strided_,
    aten.aten.as_strided_copy,
    aten.aten.as_strided_scatter,
)


class _Lowered(NamedTuple):
    region: Region
    boundary: Boundary
    lowering: Lowering
    call: Call
    plan: Plan


def rewrite(graph: Graph, settings: policy.Settings) -> list[Finding]:
    """Returns what became of each reduction, in the order of the graph."""
    listed = [node for node in graph.nodes if aten.is_reduction(node) or _is_listed_too(node)]
    reductions, found = list(filter(aten.is_reduction, listed)), dict[Node, Finding]()
    if promise := compiling.promise_in({}):
        reason = f"our kernels do not keep the promise of Inductor's option {promise}"
        found = {node: origins.finding([node], reason=reason) for node in reductions}
    else:
        if compiling.draws_twice(graph):
            compiling.draw_singly(graph)
        found = _take_regions(graph, reductions, settings) if reductions else {}
        roundings.have_inductor_round(graph)
    for node in listed:
        if node not in found:
            found[node] = origins.finding([node], reason="our kernels have no such reduction")
    return list({id(found[node]): found[node] for node in listed}.values())


def _is_listed_too(node: Node) -> bool:
    """In backward, a scatter is only the gradient of some indexing."""
    return combining.is_other_reduction(node) and not compiling.is_backward_graph(node.graph)


def _take_regions(graph: Graph, reductions: Sequence[Node], settings: policy.Settings) -> dict[Node, Finding]:
    try:
        rewriter, seeds = _Rewriter(graph, settings), sorted(reductions, key=_priority)
    except Exception as error:
        return {seed: _failed(seed, error) for seed in reductions}
    found: dict[Node, Finding] = {}
    for seed in seeds:
        if seed not in found:
            found |= rewriter.decide(seed, found)
    rewriter.take_last_passes()
    tables.store_tables(graph, settings)
    joining.join_costly_parts(graph, settings)
    return found


def _failed(seed: Node, error: Exception) -> Finding:
    """Whatever goes wrong before the graph is changed, Inductor can still compile it."""
    log.debug("no region for %s", seed.name, exc_info=error)
    cause = error if isinstance(error, ValueError) else repr(error)
    return origins.finding([seed], reason=f"it cannot be scheduled: {cause}")


def _priority(seed: Node) -> tuple[bool, int]:
    """Normalizations first, since a plain sum can join their region but not the reverse. Then finer sums."""
    if _returns_to_the_data(seed):
        return False, 0
    return True, -compiling.size_hint(aten.first_result(seed).numel())


def _returns_to_the_data(seed: Node) -> bool:
    elements, waiting, seen = compiling.size_hint(value_of(seed.args[0]).numel()), [seed], set[Node]()
    while waiting and len(seen) < MOST_FOLLOWED:
        for user in waiting.pop().users:
            passes_on = (
                op_of(user) is operator.getitem or op_of(user) in aten.VIEWS or aten.is_pointwise(user)
            )
            if passes_on and user not in seen:
                if compiling.size_hint(value_of(user).numel()) >= elements:
                    return True
                seen.add(user)
                waiting.append(user)
    return False


class _Rewriter:
    def __init__(self, graph: Graph, settings: policy.Settings) -> None:
        self.graph, self.settings = graph, settings
        self.prepared = False
        roundings.mark_within(graph)
        # A region reads memory at one moment, so it must not reach across a write.
        self.writes = [
            node for node in graph.nodes if compiling.is_effectful(node.target) or node.op == "output"
        ]
        self.start = next(reversed(graph.find_nodes(op="placeholder")), None) or next(iter(graph.nodes))
        self.sizes = compiling.SizeNodes(graph)
        # Such an op reads its input by the strides that were traced.
        self.strides_are_free = not any(op_of(node) in _BY_STRIDES for node in graph.nodes)

    def decide(self, seed: Node, decided: Iterable[Node]) -> dict[Node, Finding]:
        try:
            elsewhere = policy.wrong_device(value_of(seed.args[0]).device, self.settings, not op.observers)
            if reason := elsewhere or policy.unable(seed):
                return {seed: origins.finding([seed], reason=reason)}
            if not compiling.writes_python():
                raise ValueError("the kernels are launched from Python, which Inductor's wrapper here is not")
            self._prepare()
            lowered = self._lower(seed)
            reason = None if self.settings.force else policy.no_gain(lowered.plan, lowered.boundary)
            sizes = [] if reason else self._check(lowered)
        except Exception as error:
            return {seed: _failed(seed, error)}
        computed = lowered.boundary.computed
        reductions = [node for node in computed if aten.is_reduction(node)]
        if reason:  # Inductor fuses the others with it too, except for sums over other axes
            own = [n for n in reductions if lowered.region.members[n].summed is None and n not in decided]
            first = origins.finding([seed], reason=reason)
            return {
                n: first if origins.same_op(n, seed) else origins.finding([n], reason=reason) for n in own
            }
        findings = origins.findings_of(
            reductions, computed, lowered.plan.params, _note(lowered), lowered.call.text
        )
        self._replace(lowered, sizes)
        return findings

    def take_last_passes(self) -> None:
        for seed, dims in reversed(applying.last_passes(self.graph).items()):
            try:
                if not seed.users:  # a later one took it in
                    continue
                lowered = self._planned(seed, dims, modest=True)
                if not (self.settings.force or policy.is_worth_a_pass(lowered.plan, lowered.boundary)):
                    continue
                sizes = self._check(lowered)
            except Exception:
                log.debug("no last pass for %s", seed.name, exc_info=True)
            else:
                self._replace(lowered, sizes)

    def _prepare(self) -> None:
        """A piece of a `split` becomes a slice, which a region can follow by itself."""
        if self.prepared:
            return
        self.prepared = True
        for split in [
            n for n in self.graph.nodes if op_of(n) in (aten.aten.split, aten.aten.split_with_sizes)
        ]:
            dim: Any = split.args[2] if len(split.args) > 2 else split.kwargs.get("dim", 0)
            lengths = [piece.shape[dim] for piece in value_of(split)]
            if all(isinstance(n, int) for n in lengths) and all(
                op_of(u) is operator.getitem for u in split.users
            ):
                for piece in list(split.users):
                    number: Any = piece.args[1]
                    start = sum(lengths[:number])
                    piece.target, piece.args = (
                        aten.aten.slice.Tensor,
                        (split.args[0], dim, start, start + lengths[number]),
                    )
                self.graph.erase_node(split)

    def _lower(self, seed: Node) -> _Lowered:
        """The whole region; or if no plan can run that, one with no second sums and no update in place."""
        try:
            return self._planned(seed, aten.reduced_dims(seed), modest=False)
        except ValueError:
            return self._planned(seed, aten.reduced_dims(seed), modest=True)

    def _planned(self, seed: Node, dims: Sequence[int], modest: bool) -> _Lowered:
        region, boundary = self._grown(seed, dims, modest)
        if seed not in boundary.computed:
            raise ValueError("nothing uses its result")
        assert all(region.ready < use.first for use in boundary.outputs.values()), "it would be a cycle"
        lowering = Lowering(region, boundary)
        call = lowering.call(origins.kernel_name(seed), self.settings.cooperative)
        if not lowering.inputs:
            raise ValueError("it reads no tensor")
        inputs = [op.spec_of(value_of(node)) for node, _ in lowering.inputs]
        sizes = list(map(compiling.size_hint, lowering.sizes))
        call = call.following(inputs) if self.strides_are_free else call
        outputs = [
            TensorSpec(tuple(shape), output.dtype, tuple(output.strides(shape, output.order)))
            for output, shape in zip(call.outputs, call.output_shapes(sizes), strict=True)
        ]
        plan = call.plan(sizes, inputs + outputs, op.card_for(aten.first_result(seed).device))
        return _Lowered(region, boundary, lowering, call, plan)

    def _grown(self, seed: Node, dims: Sequence[int], modest: bool) -> tuple[Region, Boundary]:
        """Without any value that would be rounded in two ways."""
        position, barred = bisect(self.writes, seed), frozenset[Node]()
        after = self.writes[position - 1] if position else self.start
        while True:
            region = grow(seed, dims, Limits(after, self.writes[position], barred), modest)
            boundary = boundary_of(region, in_place=not modest and compiling.is_outermost(self.graph))
            if not (twice := set(filter(Mark.ONCE.is_on, boundary.repeated)) - barred):
                break
            barred |= twice
        for node in (*boundary.outputs, *(node for node, _ in boundary.inputs)):
            if Mark.UNROUNDED.is_on(node) and not aten.is_stored(node):
                raise ValueError(
                    "it would round a softmax's input in the forward or in backward, but not in both"
                )
        return region, boundary

    def _check(self, lowered: _Lowered) -> list[Callable[[], Any]]:
        """All that can fail comes before the first change to the graph."""
        op.program_of(lowered.plan.subject, lowered.plan.params, lowered.plan.device)
        return [self.sizes.builder(size) for size in lowered.lowering.sizes]

    def _replace(self, lowered: _Lowered, sizes: Sequence[Callable[[], Any]]) -> None:
        (region, boundary, lowering, call, _), graph = lowered, self.graph
        latest = min(region.seed, *(use.first for use in boundary.outputs.values()))
        anchor = latest if region.ready < latest else region.ready.next
        with graph.inserting_before(anchor):
            inputs = [self._brought_before(anchor, node) for node, _ in lowering.inputs]
            roundings.round_behind(inputs)
            read = [node for number, node in enumerate(inputs) if number not in call.updated]
            arguments = (call.text, read, [inputs[n] for n in call.updated], [size() for size in sizes])
            fused = graph.call_function(op.UPDATING_REGION if call.updated else op.REGION, arguments)
            fused.meta = origins.inherited(region.seed) | {"val": compiling.fake_result(fused)}
            fresh = [node for node in boundary.outputs if node not in boundary.updates]
            results = [graph.call_function(operator.getitem, (fused, number)) for number in range(len(fresh))]
        for old, new, value in zip(fresh, results, fused.meta["val"], strict=True):
            new.meta = origins.inherited(old) | {"val": value}
            old.replace_all_uses_with(new)
        for copy in boundary.updates.values():
            self.writes.remove(copy)
            graph.erase_node(copy)
        last = results[-1]
        for node in boundary.remaining:  # which may now use the op's results
            if node < last and any(not arg < node for arg in node.all_input_nodes):
                last.append(node)
                last = node
        _erase_unused(graph, region.members)

    def _brought_before(self, anchor: Node, node: Node) -> Node:
        """A slice may come later than the tensor that it is of."""
        if compiling.is_seed_lookup(node):  # as a view, it takes no kernel of its own
            view = self.graph.call_function(aten.aten.select.int, (node.args[0], 0, node.args[1]))
            view.meta["val"] = compiling.fake_result(view)
            return view
        if not node < anchor:
            self._brought_before(anchor, node.all_input_nodes[0])
            anchor.prepend(node)
        return node


def _erase_unused(graph: Graph, nodes: Iterable[Node]) -> None:
    for node in sorted(nodes, reverse=True):
        if not node.users:
            sources = node.all_input_nodes
            graph.erase_node(node)
            _erase_unused(graph, [s for s in sources if aten.is_constant(s) or compiling.is_seed_lookup(s)])


def _note(lowered: _Lowered) -> str:
    members = lowered.region.members
    applied = [n for n in lowered.boundary.remaining if members[n].stage and not aten.is_view(n)]
    if any(lowered.region.domain.is_full(members[node].place) for node in applied):
        return "the ops that follow apply the statistics, so the result is never stored"
    return ""
