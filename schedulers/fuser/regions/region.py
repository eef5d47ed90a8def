"""A region as data: the nodes that it holds, where each lies, and what it reads."""

from dataclasses import dataclass, field

from torch.fx import Node

from schedulers.fuser.regions.domain import Axis, Domain, Place, axes_of, moved, same
from schedulers.fuser.regions.placing import Places


@dataclass(frozen=True)
class Member:
    place: Place
    arguments: Places
    stage: int = 0
    """The reductions that must finish, one after another, before it is known."""
    summed: tuple[Axis, ...] | None = None
    """For a second sum and what follows from it, its axes. No block has such a value: it is only written."""
    of_results: bool = False
    """Whether that sum adds up one value for each result."""

    @property
    def is_reduced(self) -> bool:
        return self.stage > 0 or self.summed is not None


@dataclass
class Region:
    seed: Node
    domain: Domain
    ready: Node
    members: dict[Node, Member] = field(default_factory=dict)
    inputs: dict[Node, list[Place]] = field(default_factory=dict)
    deadline: Node | None = None

    def holds(self, node: Node, place: Place) -> bool:
        return node in self.members and same(self.members[node].place, place)

    def is_normalized(self, node: Node) -> bool:
        """Whether a member has a value for every element, and needs a reduction's result for that."""
        member = self.members[node]
        return member.stage > 0 and member.summed is None and self.domain.is_full(member.place)

    def is_large(self, place: Place) -> bool:
        """Whether it is the whole domain, or half of each row."""
        if behind := moved(place):
            return behind.large
        missing = set(self.domain.axes).difference(axes_of(place))
        return not missing or [(axis.extent, axis.reduced) for axis in missing] == [(2, True)]
