"""What a grown region writes, and what it leaves to Inductor after all."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import available_from, op_of, value_of
from schedulers.fuser.regions import moves
from schedulers.fuser.regions.domain import Place, same
from schedulers.fuser.regions.region import Member, Region
from schedulers.fuser.regions.repeating import ends_a_larger_reduction, is_cheap_to_repeat
from schedulers.fuser.roundings import Mark
from schedulers.torch_internals import compiling

# The most nodes between a batch norm's count of its batches and its reduction: casts, views and a bias.
COUNTER_DISTANCE = 12


class Use(NamedTuple):
    """All the uses of a member outside the kernel."""

    first: Node
    needs_memory: bool


@dataclass
class Boundary:
    outputs: dict[Node, Use]
    """In the order of the graph, as are the next."""
    computed: list[Node]
    """The members that the kernel works out."""
    remaining: list[Node]
    """The members that stay in the graph: views, and what Inductor had better work out where it is used."""
    inputs: list[tuple[Node, Place]]
    updates: dict[Node, Node]
    """Outputs that go straight into an input of the graph, such as a running mean, with their `copy_`."""
    rounded: set[Node]
    """Those that the kernel rounds before it uses them, since others read them from memory."""

    @property
    def repeated(self) -> set[Node]:
        """What both the kernel and Inductor work out."""
        return set(self.computed).intersection(self.remaining)


def boundary_of(region: Region, in_place: bool, trains: bool) -> Boundary:
    """With `trains`, the graph's outputs include what is saved for backward."""
    order = sorted(region.members)
    core = _needed(region, [node for node in order if region.members[node].is_reduced])
    needed = _needed(region, [node for node in order if aten.is_stored(node) and not aten.is_view(node)])
    spare = region.members.keys() - needed
    outputs, remaining = dict[Node, Use](), dict[Node, Use]()
    repeated: set[Node] = set()  # a mask is dear to work out again by itself, but not as part of its user
    for node in reversed(order):
        uses = [_use_by(user) for user in node.users if user not in region.members]
        for user in node.users:
            if user in remaining:
                uses.append(Use(remaining[user].first, aten.is_view(user) and remaining[user].needs_memory))
        if uses:
            use = Use(min(first for first, _ in uses), any(needs_memory for _, needs_memory in uses))
            if not use.needs_memory and (repeated.issuperset(node.users) or _is_cheap(region, node, spare)):
                repeated.add(node)
            (outputs if _is_written(region, node, use, core, node in repeated) else remaining)[node] = use
    computed = sorted(_needed(region, list(outputs)) & region.members.keys())
    inputs: list[tuple[Node, Place]] = []
    for node in computed:
        for arg, place in region.members[node].arguments.items():
            if arg not in region.members and not any(
                arg is other and same(place, at) for other, at in inputs
            ):
                inputs.append((arg, place))
    rounded = _rounded(region, computed, outputs.keys(), core if trains else set())
    boundary = Boundary(dict(reversed(outputs.items())), computed, sorted(remaining), inputs, {}, rounded)
    if in_place:
        updates = {node: copy for node in boundary.outputs if (copy := _update_by(region, boundary, node))}
        boundary.updates = updates if len(updates) < len(outputs) else {}
    if boundary.updates and (copy := _counter_near(region.seed)):
        _count_too(region, boundary, copy)
    return boundary


def _counter_near(seed: Node) -> Node | None:
    """The `copy_` of a `count += 1` just before the seed, such as a batch norm's of its batches."""
    node = seed
    for _ in range(COUNTER_DISTANCE):
        node = node.prev
        if op_of(node) is not aten.aten.add or not isinstance(node.args[1], int) or len(node.users) != 1:
            continue
        count, copy = node.all_input_nodes[0], next(iter(node.users))
        is_private = count.op == "placeholder" and set(count.users) == {node, copy} and not copy.users
        if is_private and op_of(copy) is aten.aten.copy_ and copy.args[:2] == (count, node):
            value, contexts = value_of(count), {compiling.context_of(each) for each in (seed, node, copy)}
            is_beside = value.device == aten.first_result(seed).device and len(contexts) == 1
            if (
                is_beside
                and compiling.is_plain_fake(value)
                and (value.dim(), value.dtype) == (0, torch.int64)
            ):
                return copy
    return None


def _count_too(region: Region, boundary: Boundary, copy: Node) -> None:
    """By itself it would be a launch. It is no part of the maths, so it is not among the `computed`."""
    count, total = copy.all_input_nodes
    region.members[total], region.inputs[count] = Member((), {count: ()}), [()]
    boundary.inputs.append((count, ()))
    boundary.outputs[total], boundary.updates[total] = Use(copy, needs_memory=True), copy


def _rounded(region: Region, computed: list[Node], outputs: Set[Node], core: set[Node]) -> set[Node]:
    """`core` has all that goes into the reductions of a forward that has a backward."""
    members, domain = region.members, region.domain
    found = {n for n in computed if Mark.ROUNDED.is_on(n) or (Mark.ONCE.is_on(n) and n in outputs)}
    early = [node for node in computed if not members[node].is_reduced]
    # Later passes then hold, or read back, just what was written.
    if any(members[node].stage and domain.is_full(members[node].place) for node in outputs):
        found.update(outputs & set(early))
    # Backward sets what was saved against the results that were reduced from it.
    saved = [n for n in computed if n in core and any(user.op == "output" for user in aten.final_users(n))]
    return found | {node for node in saved if domain.is_full(members[node].place)}


def _use_by(user: Node) -> Use:
    users = aten.final_users(user) if aten.is_view(user) else [user]
    return Use(user, not all(map(aten.is_inlining, users)))


def _needed(region: Region, roots: list[Node]) -> set[Node]:
    """The members and inputs that `roots` are worked out from, and `roots` themselves."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += region.members[node].arguments if node in region.members else ()
    return found


def _is_cheap(region: Region, node: Node, spare: Set[Node]) -> bool:
    return region.domain.is_full(region.members[node].place) and is_cheap_to_repeat(node, spare)


def _is_written(region: Region, node: Node, use: Use, core: set[Node], is_repeated: bool) -> bool:
    member, domain = region.members[node], region.domain
    if aten.is_view(node) or op_of(node) in moves.MAX_POOLS:
        return False
    if member.summed is not None or (member.stage and domain.is_per_result(member.place)):
        return True
    if not domain.is_full(member.place) or not region.ready < use.first:
        return False
    if any(op_of(arg) in moves.POOLS for arg in (node, *member.arguments)):
        return True  # a window is too dear to work out twice
    if not member.stage:
        read = _needed(region, [node]) - region.members.keys()
        if any(region.is_large(region.inputs[arg][0]) for arg in read - core):
            return False  # it would cost a read that Inductor has to make anyway
        if not use.needs_memory and ends_a_larger_reduction(node):
            return False
    return not is_repeated


def _update_by(region: Region, boundary: Boundary, node: Node) -> Node | None:
    """The `copy_` of a result into an input that only the kernel reads."""
    member, users = region.members[node], [user for user in node.users if user not in boundary.computed]
    if len(users) != 1 or op_of(users[0]) is not aten.aten.copy_ or users[0].users:
        return None
    target: Any = users[0].args[0]
    places = [place for arg, place in boundary.inputs if available_from(arg) is target]
    if (
        member.summed is not None
        or not region.domain.is_per_result(member.place)
        or target.op != "placeholder"
    ):
        return None
    alike = target in region.inputs and len(places) == 1 and same(places[0], member.place)
    private = all(
        u is users[0] or (u in boundary.computed and u not in boundary.remaining) for u in target.users
    )
    return users[0] if alike and private and value_of(target).dtype == value_of(node).dtype else None
