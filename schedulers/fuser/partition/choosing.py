"""Decide all of a graph's regions, and leave the graph as it is.

What one region may take depends on what earlier ones took. So the choices are made on a draft, a copy of the
graph in which each chosen region has become one node. That also rehearses every edit.
"""

import copy
import operator
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of
from schedulers.fuser.lower import region_op
from schedulers.fuser.lower.replacement import Editor, Replacement
from schedulers.fuser.partition import policy
from schedulers.fuser.partition.candidates import Candidate, Candidates, Refusal, log
from schedulers.fuser.partition.last_passes import last_passes
from schedulers.fuser.regions.growth import Reach
from schedulers.fuser.reporting import origins
from schedulers.fuser.reporting.decisions import Finding
from schedulers.fuser.settings import Settings
from schedulers.torch_internals import compiling, inductor_ir

# How far to follow a reduction's result, to see whether it comes back to the data.
MOST_FOLLOWED = 32


@dataclass
class Partition:
    replacements: list[Replacement] = field(default_factory=list)
    """To be made in this order."""
    findings: dict[str, Finding] = field(default_factory=dict)
    """For each reduction, by its node's name."""


def choose_regions(graph: Graph, settings: Settings) -> Partition:
    partition, seeds = Partition(), list(filter(aten.is_reduction, graph.nodes))
    try:
        for seed in seeds:
            if reason := policy.unable(seed, settings):
                partition.findings[seed.name] = origins.finding([seed], reason=reason)
        if open_seeds := [seed for seed in seeds if seed.name not in partition.findings]:
            draft = _Draft(graph, settings, partition)
            for seed in sorted(open_seeds, key=_priority):
                if seed.name not in partition.findings:
                    draft.decide(seed.name)
    except Exception as error:  # the draft is spoiled, but the choices so far hold
        reason = Refusal.of(error).reason
        for seed in seeds:
            partition.findings.setdefault(seed.name, origins.finding([seed], reason=reason))
    return partition


def choose_last_passes(graph: Graph, settings: Settings) -> Partition:
    partition = Partition()
    try:
        if found := last_passes(graph):
            draft = _Draft(graph, settings, partition)
            for seed, dims in reversed(found.items()):
                draft.decide_last_pass(seed.name, dims)
    except Exception:  # the choices so far hold
        log.debug("no more last passes", exc_info=True)
    return partition


class _Draft:
    def __init__(self, graph: Graph, settings: Settings, partition: Partition) -> None:
        self._editor, self._settings = Editor(copy.deepcopy(graph), settings), settings
        self._candidates = Candidates(self._editor.graph, settings, inductor_ir.turns_convolutions(graph))
        self._partition = partition

    def decide(self, name: str) -> None:
        seed, known = self._editor.nodes[name], self._partition.findings
        candidates = self._candidates.around(seed, aten.reduced_dims(seed), list(Reach))
        # What pays depends on the number of rows, and Inductor would add a row up in another order.
        always = self._settings.force or self._settings.batch_invariant
        taken, reason, left = policy.choose(candidates, always, self._verify)
        if taken:
            found = _findings(taken)
            self._take(taken)
            known |= {node.name: finding for node, finding in found.items()}
            return
        known[name] = first = origins.finding([seed], reason=reason)
        # Inductor fuses the others with it too, except for sums over other axes.
        others = [n for n in left.boundary.computed if left.region.members[n].summed is None] if left else []
        for node in others:
            if aten.is_reduction(node) and node.name not in known:
                known[node.name] = (
                    first if origins.same_op(node, seed) else origins.finding([node], reason=reason)
                )

    def decide_last_pass(self, name: str, dims: list[int]) -> None:
        seed = self._editor.nodes[name]
        if not seed.users:  # a later one took it in
            return
        for candidate in self._candidates.around(seed, dims, [Reach.EVERYTHING, Reach.NO_MOVES]):
            if isinstance(candidate, Candidate):
                pays = self._settings.force or policy.is_worth_a_pass(candidate)
                if pays and not self._verify(candidate):
                    self._take(candidate)
                    return

    def _verify(self, candidate: Candidate) -> Refusal | None:
        """Whether its kernel can be written, and its sizes worked out from the graph's inputs."""
        try:
            region_op.program_of(candidate.replacement.plan)
            for size in candidate.replacement.sizes:
                self._editor.sizes.builder(size)
        except Exception as error:
            return Refusal.of(error)
        return None

    def _take(self, candidate: Candidate) -> None:
        for update in candidate.boundary.updates.values():
            self._candidates.forget(update)
        self._editor.make(candidate.replacement)
        self._partition.replacements.append(candidate.replacement)


def _findings(taken: Candidate) -> dict[Node, Finding]:
    (region, boundary, replacement, cost), note = taken, ""
    if any(region.is_normalized(node) and not aten.is_view(node) for node in boundary.remaining):
        note = "the ops that follow apply the statistics, so the result is never stored"
    params, key = replacement.plan.params, replacement.call.key
    return origins.findings_of(boundary.computed, params, note, key, cost.us, cost.theirs.us)


def _priority(seed: Node) -> tuple[bool, int]:
    """Normalizations first, since a plain sum can join their region but not the reverse.

    Then the reductions with the most results, since a sum of those results can join them too.
    """
    if _returns_to_the_data(seed):
        # Of two scales, the one along rows comes first: its kernel holds a row, and takes in the other.
        last = aten.value_of(seed.args[0]).dim() - 1
        is_scale = op_of(seed) is aten.aten.amax and aten.aten.sub not in map(op_of, aten.final_users(seed))
        return False, is_scale and last not in aten.reduced_dims(seed)
    return True, -compiling.size_hint(aten.first_result(seed).numel())


def _returns_to_the_data(seed: Node) -> bool:
    elements, waiting, seen = aten.elements_of(seed.all_input_nodes[0]), [seed], set[Node]()
    while waiting and len(seen) < MOST_FOLLOWED:
        for user in waiting.pop().users:
            passes_on = (
                op_of(user) is operator.getitem or op_of(user) in aten.VIEWS or aten.is_pointwise(user)
            )
            if passes_on and user not in seen:
                if aten.elements_of(user) >= elements:
                    return True
                seen.add(user)
                waiting.append(user)
    return False
