"""Random choices that come out the same on every machine and in every version of Python."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import TypeVar

Item = TypeVar("Item")


class Dice:
    """Each choice has a name and its own generator, so that no other choice can change it.

    Of `Random`'s methods, Python promises the same results only for `random`. Logarithms and powers are
    avoided too, since their last bit depends on the C library.
    """

    def __init__(self, *names: object) -> None:
        self._name = " ".join(map(str, names))

    def share(self, what: str) -> float:
        """From 0 up to 1."""
        return Random(f"{self._name} {what}").random()

    def one_of(self, what: str, items: Sequence[Item]) -> Item:
        return items[int(self.share(what) * len(items))]

    def weighted(self, what: str, weights: Mapping[Item, int]) -> Item:
        return self.one_of(what, [item for item, weight in weights.items() for _ in range(weight)])

    def between(self, what: str, least: int, most: int) -> int:
        """Each doubling of the range is about as likely as any other."""
        doublings = max(1, (most // least).bit_length() - 1)
        doubling = self.one_of(f"{what} doubling", range(doublings))
        end = most if doubling == doublings - 1 else least << doubling + 1
        return self.one_of(what, range(least << doubling, end + 1))
