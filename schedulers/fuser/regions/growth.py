"""Grow a region around a reduction: its producers, its consumers, and the reductions beside it.

One op replaces the region, so it must fit in between the last of its inputs (`ready`) and the first outside
use of anything that it reduces (`deadline`). Nodes compare by their position in the graph. So no dependency
needs a search, and the work for a region does not depend on the size of the graph.
"""

import operator
from collections.abc import Sequence, Set
from dataclasses import replace
from enum import IntEnum
from heapq import heappop, heappush
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import available_from, op_of, value_of
from schedulers.fuser.regions import moves, placing
from schedulers.fuser.regions.domain import (
    Axis,
    Domain,
    Place,
    axes_of,
    leaves,
    moved,
    regrouped,
    same,
)
from schedulers.fuser.regions.longer_rows import padding_of
from schedulers.fuser.regions.placing import Places
from schedulers.fuser.regions.region import Member, Region
from schedulers.fuser.regions.repeating import MOST_RECOMPUTED, is_cheap_to_repeat
from schedulers.fuser.size_fractions import is_fraction
from schedulers.torch_internals import compiling

# Each large input takes registers for its loads in flight, and each reduction for its running state.
MOST_LARGE_INPUTS = 6
MOST_REDUCTIONS = 12
# The other users of an input that are looked at: enough to find that many reductions.
MOST_SIBLINGS = 2 * MOST_REDUCTIONS
# Each reduction that waits for another is one more pass over the data.
MOST_STAGES = 3
# A bound on the kernel's length, and on the work of finding it.
MOST_MEMBERS = 300
# A sum across results keeps a running sum for each position in a row, and a block has room for this many.
LONGEST_SUMMED_ROW = 1 << 15
# These cost so little that they may be worked out for each place in a window.
REPEATABLE = aten.LIGHT | aten.CHOICES | {aten.aten.relu, aten.aten.clone}


class _GrowWithout(Exception):
    """These nodes must not be members.

    A reduction beside the seed may have an outside user that comes before one of the region's inputs. And one
    result of an op that has several must be read, if that op cannot join.
    """


class Reach(IntEnum):
    """How much a region may take in, from the most to the least. Each has the limits of those before it."""

    EVERYTHING = 0
    NO_MOVES = 1
    NO_SECOND_SUMS = 2
    NO_MORE_INPUTS = 3
    """No op joins if the kernel would have to read another large tensor for it."""
    THE_REDUCTION_ALONE = 4


class Limits(NamedTuple):
    """Members lie between two nodes, and are none of those that are barred."""

    after: Node
    before: Node
    barred: frozenset[Node]
    reach: Reach


def grow(seed: Node, dims: Sequence[int], limits: Limits) -> Region:
    """The seed reduces `dims`, or is a last pass along them."""
    region = _grown(seed, seed, dims, limits, set())
    if limits.reach is Reach.EVERYTHING and (found := padding_of(region)):
        longer = _grown(seed, found.pad, found.dims, limits, found.carried)
        return longer if seed in longer.members else region
    return region


def _grown(seed: Node, root: Node, dims: Sequence[int], limits: Limits, carried: Set[Node]) -> Region:
    banned: set[Node] = set()
    while True:
        try:
            return _Growth(seed, root, dims, limits, banned, carried).region()
        except _GrowWithout as conflict:
            banned.update(conflict.args)


def _feeds_a_reduction(node: Node) -> bool:
    return any(
        aten.is_reduction(user)
        or (op_of(user) is aten.prims.convert_element_type and _feeds_a_reduction(user))
        for user in aten.final_users(node)
    )


def _ends_a_reduction(node: Node) -> bool:
    """Whether it follows, element by element, from a reduction that is still in the graph."""
    waiting, seen = [node], set[Node]()
    while waiting and len(seen) < MOST_RECOMPUTED:
        if aten.is_reduction(source := waiting.pop()) and not aten.belongs_to_a_softmax(source):
            return True
        follows = op_of(source) is operator.getitem or aten.is_view(source) or aten.is_pointwise(source)
        if follows and source not in seen:
            seen.add(source)
            waiting += source.all_input_nodes
    return False


class _Growth:
    def __init__(
        self,
        seed: Node,
        root: Node,
        dims: Sequence[int],
        limits: Limits,
        banned: set[Node],
        carried: Set[Node],
    ) -> None:
        """It grows from `root`: the seed, or a pad. All that is `carried` then joins behind that."""
        self.root, self.limits, self.carried = root, limits, carried
        self.refused = set(banned)
        source = root.all_input_nodes[0] if aten.is_reduction(root) else root
        self.device, shape = value_of(source).device, aten.shape_of(source)
        self.domain = Domain(shape, [dim % len(shape) for dim in dims])
        self.grown = Region(seed, self.domain, ready=limits.after)
        self.members, self.inputs = self.grown.members, self.grown.inputs
        self.candidates: list[Node] = []
        self.seen = {root}
        self.read: set[Node] = set()
        """The tensors whose memory the inputs are, which therefore cannot be members."""
        self.large_inputs = self.reductions = 0

    def region(self) -> Region:
        seed, source = self.root, self.domain.place
        if aten.is_reduction(seed):
            arguments = dict.fromkeys(aten.tensor_arguments(seed), source)
            self._join(seed, Member(placing.reduction_places(seed, source)[1], arguments, stage=1))
        elif self._is_usable(seed) and (places := self._argument_places(seed, source)) is not None:
            self._join(seed, Member(source, places, stage=1))
            if not self.carried:  # any that are still in the graph have been left
                self.reductions = MOST_REDUCTIONS
        while self.candidates:
            node = heappop(self.candidates)
            if node in self.members:
                continue
            is_free = node not in self.refused and node not in self.inputs and node not in self.read
            member = self._as_consumer(node) if is_free and self._is_usable(node) else None
            if member is None or not self._join(node, member):
                self._refuse(node)
        return self.grown

    def _is_usable(self, node: Node) -> bool:
        if (
            node.op != "call_function"
            or not self.limits.after < node < self.limits.before
            or node in self.limits.barred
            or compiling.context_of(node) != compiling.context_of(self.grown.seed)
            or len(self.members) > MOST_MEMBERS
            or len(node.users) > aten.MOST_USERS
            or (self.limits.reach is Reach.THE_REDUCTION_ALONE and op_of(node) is not operator.getitem)
        ):
            return False
        results = value_of(node)
        values = [*(results if isinstance(results, tuple | list) else [results])]
        values += [
            value_of(a) for a in node.all_input_nodes if not (aten.is_constant(a) or is_fraction(a, node))
        ]
        return all(map(self._is_usable_value, values))

    def _is_usable_value(self, value: Any) -> bool:
        if isinstance(value, tuple | list):  # the results of a reduction
            return True
        if not isinstance(value, Tensor):
            return compiling.is_known_integer(value)
        plain = compiling.is_plain_fake(value) and value.dtype in aten.DTYPES and value.device == self.device
        return plain and all(map(compiling.size_hint, value.shape))

    # Consumers, in the order of the graph

    def _as_consumer(self, node: Node) -> Member | None:
        arguments = [
            a for a in node.all_input_nodes if a in self.members and not moved(self.members[a].place)
        ]
        known = {arg: self.members[arg].place for arg in arguments}
        read = ((arg, place) for arg in node.all_input_nodes for place in self.inputs.get(arg, ())[::-1])
        known = known or {arg: place for arg, place in read if not moved(place)}
        stage = max((self.members[arg].stage for arg in arguments), default=0)
        sums = [self.members[arg] for arg in arguments if self.members[arg].summed is not None]
        if not known:
            return None
        if aten.is_reduction(node):
            return None if sums else self._as_reduction(node, next(iter(known.values())), stage)
        if op_of(node) is aten.aten.gather and not sums and node.args[0] in known:
            table, _, index = node.args[:3]
            assert isinstance(table, Node) and isinstance(index, Node)  # noqa: PT018
            place = placing.gathered_place(node, known[table])
            return None if place is None else Member(place, {table: known[table], index: place}, stage)
        place = placing.result_place(node, known, self.domain)
        if place is None:
            return None
        places = (
            known if op_of(node) is operator.getitem else placing.argument_places(node, place, self.domain)
        )
        if places is None:
            return None
        if not sums:
            return Member(place, places, stage)
        # What follows from a second sum is worked out by the launch that ends it, which reads nothing else.
        kinds = {(frozenset(leaves(each.summed or ())), each.of_results) for each in sums}
        alone = len(sums) == len(places) and len(kinds) == 1 and not aten.half_taken(node)
        if not alone or set(axes_of(place)) != set(axes_of(sums[0].place)):
            return None
        return Member(place, places, stage, sums[0].summed, sums[0].of_results)

    def _as_reduction(self, node: Node, source: Place, stage: int) -> Member | None:
        domain, (axes, place) = self.domain, placing.reduction_places(node, source)
        arguments, full = dict.fromkeys(aten.tensor_arguments(node), source), domain.is_full(source)
        if self.reductions >= MOST_REDUCTIONS or not axes:
            return None
        if full and set(axes) == set(domain.reduced):
            in_order = axes == domain.reduced or not aten.REDUCERS[op_of(node)].numbers_elements
            return Member(place, arguments, stage + 1) if in_order and stage < MOST_STAGES else None
        if not aten.can_be_second(node) or self.limits.reach >= Reach.NO_SECOND_SUMS:
            return None
        if op_of(node) in (aten.aten.amax, aten.aten.amin) and full and stage:
            return None  # what it scales would have to be stored, where its own region can work that out
        if domain.is_per_result(source) or (full and self._is_cheap_second_sum(axes)):
            return Member(place, arguments, stage, axes, of_results=not full)
        return None

    def _is_cheap_second_sum(self, axes: tuple[Axis, ...]) -> bool:
        every, unsummed = self.domain.axes, [axis for axis in self.domain.reduced if axis not in axes]
        if len(unsummed) == len(self.domain.reduced):
            return compiling.size_hint(self.domain.reduce_size) <= LONGEST_SUMMED_ROW
        # It may keep reduced axes that carry on from a kept one, as a group's channels do from the groups,
        # or from the batch if there is one group.
        first = every.index(unsummed[0]) if unsummed else 1
        adjacent = list(every[first : first + len(unsummed)]) == unsummed
        return not unsummed or (first > 0 and adjacent and not every[first - 1].reduced)

    def _refuse(self, node: Node) -> None:
        self.refused.add(node)
        region = self.grown
        for arg in node.all_input_nodes:
            member = self.members.get(arg)
            if member and member.is_reduced and not region.ready < node:
                raise _GrowWithout(*self._reductions_behind(arg))
            # Anything else can also be left for Inductor to work out again, at the price of a second read.
            must_write = member and (member.is_reduced or self._is_worth_writing(arg, node))
            if must_write and region.ready < node:
                region.deadline = min(node, region.deadline or node)

    def _is_worth_writing(self, node: Node, user: Node) -> bool:
        source = available_from(node)
        if source not in self.members or not self.domain.is_full(self.members[source].place):
            return False
        return not aten.is_inlining(user) or not is_cheap_to_repeat(source)

    def _reductions_behind(self, node: Node) -> set[Node]:
        found, waiting, seen = set(), [node], set()
        while waiting:
            if (node := waiting.pop()) in self.members and node not in seen:
                seen.add(node)
                found |= {node} if aten.is_reduction(node) and node is not self.grown.seed else set()
                waiting += node.all_input_nodes
        assert found, "the seed's own users come after every input"
        return found

    # Producers, against the order of the graph

    def _join(self, node: Node, member: Member) -> bool:
        """Takes in a node and the producers that it needs, or changes nothing."""
        region, is_seed = self.grown, node is self.root
        members, inputs, ready = {node: member}, dict[Node, list[Place]](), region.ready
        wanted: dict[Node, list[Place]] = {}
        large, arguments, read = self.large_inputs, list(member.arguments.items()), set[Node]()
        while True:
            for arg, place in arguments:
                if held := self.members.get(arg):
                    # Behind a move, a member is worked out again. One that lay only there can get a place.
                    if (moved(place) and not held.is_reduced) or region.holds(arg, place):
                        continue
                    if held.is_reduced or not moved(held.place):
                        return False
                known = (*self.inputs.get(arg, ()), *wanted.get(arg, ()))
                if not any(same(place, other) for other in known):
                    wanted.setdefault(arg, []).append(place)
            if not wanted:
                break
            producer = max(wanted)
            places = sorted(wanted.pop(producer), key=lambda place: bool(moved(place)))
            pending = large + sum(region.is_large(each[0]) for each in wanted.values())
            is_read = producer in read or producer in self.read
            found = None if is_read else self._as_producer(producer, places, members, ready, pending)
            arguments = [pair for each in found or () for pair in each.items()]
            if found is None and isinstance(value_of(producer), tuple | list):
                if node in producer.users:
                    return False
                raise _GrowWithout(*producer.users)
            if found is None:
                read.add(base := available_from(producer))
                if base in self.members:
                    return False
                inputs[producer], ready = places, max(ready, base)
                large += sum(map(region.is_large, places))
            else:
                members[producer] = Member(places[0], found[0])
        if any(aten.is_reduction(each) for each in members if each is not node):
            members = self._restaged(members)
            if max(each.stage for each in members.values()) > MOST_STAGES:
                return False
        # A node that has nothing to do with a reduction may be of no use, so it may not bring in much.
        is_useful = member.is_reduced or _feeds_a_reduction(node)
        most = MOST_LARGE_INPUTS if is_useful else min(MOST_LARGE_INPUTS - 1, self.large_inputs + 1)
        most = 0 if self.limits.reach >= Reach.NO_MORE_INPUTS else most
        too_late = region.deadline is not None and not ready < region.deadline
        if not is_seed and (too_late or large > max(most, self.large_inputs)):
            return False
        self.members |= members
        self.read |= read
        region.ready, self.large_inputs = ready, large
        self.reductions += sum(aten.is_reduction(n) and not each.of_results for n, each in members.items())
        for arg, places in inputs.items():
            self.inputs.setdefault(arg, []).extend(places)
        shared = [arg for arg, places in inputs.items() if self.domain.is_full(places[0])]
        placed = [member for member in members if not moved(members[member].place)]
        siblings = [user for source in shared for user in islice(source.users, MOST_SIBLINGS)]
        for user in (*(user for member in placed for user in member.users), *siblings):
            if user in self.refused and user not in self.members:
                self._refuse(user)
            elif user not in self.seen and user not in self.members:
                self.seen.add(user)
                heappush(self.candidates, user)
        return True

    def _restaged(self, joining: dict[Node, Member]) -> dict[Node, Member]:
        """For when some of the producers are reductions."""
        new: dict[Node, Member] = {}
        for node, member in sorted(joining.items()):
            stages = [
                each.stage for arg in member.arguments if (each := new.get(arg) or self.members.get(arg))
            ]
            waits = aten.is_reduction(node) and member.summed is None
            new[node] = replace(member, stage=max(stages, default=0) + waits)
        return new

    def _as_second_softmax(self, node: Node, place: Place) -> Places | None:
        """The statistics of another softmax over the same rows, such as a teacher's, come with its values."""
        reduction = node.all_input_nodes[0] if op_of(node) is operator.getitem else node
        is_wanted = (
            self.members and self.limits.reach < Reach.NO_MORE_INPUTS and self.reductions < MOST_REDUCTIONS
        )
        if not (is_wanted and aten.belongs_to_a_softmax(reduction) and self.domain.is_per_result(place)):
            return None
        source, dims = reduction.all_input_nodes[0], aten.reduced_dims(reduction)
        along = regrouped(self.domain.reduced, [aten.shape_of(source)[dim] for dim in dims])
        if along is None or node is not reduction:
            return None if along is None else {reduction: place}
        kept = iter(
            axes for dim, axes in enumerate(place) if len(place) < value_of(source).dim() or dim not in dims
        )
        return {
            source: tuple(
                along[dims.index(d)] if d in dims else next(kept) for d in range(value_of(source).dim())
            )
        }

    def _as_producer(
        self, node: Node, places: list[Place], joining: dict[Node, Member], ready: Node, large_inputs: int
    ) -> list[Places] | None:
        """For each of `places`, those of its arguments, if the region should work it out and not read it."""
        own = [place for place in places if not moved(place)]
        if len(own) > 1 or node in self.inputs or node in self.refused or not self._is_usable(node):
            return None
        users = aten.final_users(node)
        if aten.is_stored(node):  # if Inductor works out a cast of it sooner, then it also stores it sooner
            casts = [user for user in users if op_of(user) is aten.prims.convert_element_type]
            users += [last for cast in casts if cast in joining for last in aten.final_users(cast)]
        others = [user for user in users if user not in joining and user not in self.members]
        found = [self._in_its_place(node, place, others, ready, large_inputs) for place in own]
        found += [self._behind_a_move(node, place, bool(others and not own)) for place in places[len(own) :]]
        return None if None in found else [each for each in found if each is not None]

    def _argument_places(self, node: Node, place: Place) -> Places | None:
        found = placing.argument_places(node, place, self.domain)
        if found is not None or self.limits.reach >= Reach.NO_MOVES or not moves.is_move(node):
            return found
        large = self.grown.is_large(place)
        if aten.is_stored(node) and (aten.is_view(node) or not large):  # it is there to be read
            return None
        if (
            op_of(node) is aten.aten.cat
            and aten.is_stored(node)
            and not all(map(aten.is_stored, moves.sources_of(node)))
        ):
            return None  # Inductor writes those parts straight into it
        return placing.moved_places(node, large, repeated=False)

    def _behind_a_move(self, node: Node, place: Place, is_shared: bool) -> Places | None:
        """If it `is_shared`, Inductor will work it out as well."""
        op, behind = op_of(node), moved(place)
        assert behind is not None
        is_slice = op is aten.aten.slice and moves.is_move(node)  # two shifts may cancel
        if not (node in self.carried or is_slice or op_of(available_from(node)) is aten.prims.iota):
            if aten.is_stored(node) or op in moves.POOLS:
                return None
            is_dear = op not in REPEATABLE and (aten.is_pointwise(node) or moves.repeats_its_sources(node))
            if behind.large and (
                (behind.repeated and is_dear) or (is_shared and not is_cheap_to_repeat(node))
            ):
                return None
        if op is aten.prims.iota:
            return placing.argument_places(node, place, self.domain)
        can_move = node in self.carried or aten.is_pointwise(node) or op in aten.VIEWS or moves.is_move(node)
        return (
            placing.moved_places(node, behind.large or aten.is_reduction(node), behind.repeated)
            if can_move
            else None
        )

    def _in_its_place(
        self, node: Node, place: Place, others: list[Node], ready: Node, large_inputs: int
    ) -> Places | None:
        """`others` are its users outside the region."""
        op = op_of(node)
        if compiling.is_uniform_random(node) and not self._draws_as_inductor_does(place):
            return None
        if aten.is_reduction(node) or (op is operator.getitem and aten.is_reduction(node.all_input_nodes[0])):
            arguments = self._as_second_softmax(node, place)
        else:
            arguments = self._argument_places(node, place)
        if arguments is None or op in aten.VIEWS:
            return arguments
        if self.grown.is_large(place):
            if large_inputs + sum(map(self.grown.is_large, arguments.values())) > MOST_LARGE_INPUTS:
                return None
        elif arguments and not aten.is_light(node) and any(axis.reduced for axis in axes_of(place)):
            return None
        elif aten.is_stored(node) and _ends_a_reduction(node):
            # Inductor's kernel would also have to store what this is made from. For a batch norm's variance,
            # Triton 3.6 then fails to compile that kernel.
            return None
        sooner = [user for user in others if not ready < user]
        if sooner and not (all(map(aten.is_inlining, sooner)) and is_cheap_to_repeat(node)):
            return None
        return arguments

    def _draws_as_inductor_does(self, place: Place) -> bool:
        """On a GPU, inside a reduction along rows. Elsewhere its numbers depend on its choice of tiles."""
        return self.device.type == "cuda" and self.domain.is_full(place) and self.domain.axes[-1].reduced
