"""Launches that have run before, for ops, plans and regions alike. Each is quick to find and to repeat."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import starmap
from operator import itemgetter, or_
from typing import Any, Protocol

import torch
from torch import Tensor

from heuristics.device import MAX_ACCESS_BYTES
from schedulers.torch_internals import current_device, empty_here, matcher

KEPT_CALLS = 4096  # far more layers than a model has, and still a bound when sizes keep changing
KEPT_NUMBERS = 4  # layers of one shape seldom differ in eps or momentum

Tensors = Sequence[Tensor | None]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))
_address = Tensor.data_ptr


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """As `itemgetter`, but it gives a sequence for one place too."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))


class Kernel(Protocol):
    @property
    def tensor_names(self) -> Sequence[str]: ...

    def numbers(self, scalars: Mapping[str, float]) -> list[float]: ...

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None: ...


class Prepared:
    """A kernel for one pattern of tensors. It can also allocate the results."""

    def __init__(self, results: Sequence[Tensor] = (), if_empty: float = 0.0) -> None:
        """With no kernel, results like these are filled with `if_empty`."""
        self._results, self._if_empty = [(tuple(t.shape), t.stride(), t.dtype) for t in results], if_empty
        self._device = results[0].device if results else None
        self._index = self._device and self._device.index
        self.kernel: Kernel | None = None

    def use(
        self,
        kernel: Kernel,
        names: Sequence[str],
        scalars: Callable[[tuple[float, ...]], Mapping[str, float]],
        repeats: bool = True,
    ) -> None:
        """`names` are the arguments' and then the results'. With `repeats`, equal numbers mean the same."""
        self.kernel = kernel
        self._in_order = picker([names.index(name) for name in kernel.tensor_names])
        self._numbers: Callable[[tuple[float, ...]], list[float]] = lambda given: kernel.numbers(
            scalars(given)
        )
        if repeats:
            self._numbers = lru_cache(KEPT_NUMBERS)(self._numbers)
        self._run = kernel.run

    def launch(self, tensors: Tensors, numbers: tuple[float, ...] = ()) -> None:
        """Takes the arguments, and then the results."""
        self._run(self._in_order(tensors), self._numbers(numbers))

    def runner(self, numbers: tuple[float, ...], unread: int = 0) -> Callable[[Tensors], list[Tensor]]:
        """What takes the arguments and returns the results.

        The last `unread` of those are alike and nobody will read them, so they share their memory.
        """
        if self.kernel is None:
            return lambda tensors: [result.fill_(self._if_empty) for result in self._allocate(self._results)]
        shared = max(0, unread - 1)
        layouts, index = self._results[: len(self._results) - shared], self._index
        launch, in_order, converted = self._run, self._in_order, self._numbers(numbers)

        def run(tensors: Tensors) -> list[Tensor]:
            is_here = index is not None and index == current_device()
            results = [*starmap(empty_here, layouts)] if is_here else self._allocate(layouts)
            if shared:
                results += results[-1:] * shared
            launch(in_order((*tensors, *results)), converted)
            return results

        return run

    def _allocate(self, layouts: Sequence[Any]) -> list[Tensor]:
        return [torch.empty_strided(*rest, dtype=dtype, device=self._device) for *rest, dtype in layouts]


class LaunchCache:
    """Of one op, plan or place in a compiled graph. `options` are all else that a launch depends on."""

    def __init__(self) -> None:
        self._by_pattern: dict[Hashable, Prepared] = {}
        self._shortcuts: dict[Hashable, list[tuple[Callable[..., bool], Prepared]]] = {}

    def get(self, tensors: Tensors, options: Hashable, prepare: Callable[[], Prepared]) -> Prepared:
        """For tensors that came through the dispatcher, which has turned unusual ones into plain ones."""
        pattern = _pattern(tensors, options)
        if any(type(tensor) not in _PLAIN_TYPES for tensor in tensors):  # a subclass must see every call
            pattern = (pattern,)
        return self._by_pattern.get(pattern) or self._keep(pattern, prepare())

    def laid_out(
        self,
        tensors: Sequence[Tensor],
        options: Hashable,
        prepare: Callable[..., Prepared],
        *more: Any,
    ) -> Prepared:
        """For a caller whose `options` settle the tensors' layouts. `prepare` gets the tensors and `more`."""
        if reduce(or_, map(_address, tensors)) % MAX_ACCESS_BYTES:
            options = (options, *_alignments(tensors))
        return self._by_pattern.get(options) or self._keep(options, prepare(tensors, *more))

    def _keep(self, pattern: Hashable, prepared: Prepared) -> Prepared:
        if len(self._by_pattern) >= KEPT_CALLS:
            self._by_pattern.clear()
            self._shortcuts.clear()
        self._by_pattern[pattern] = prepared
        return prepared

    def find(self, tensors: Tensors, options: Hashable) -> Prepared | None:
        """For whatever a caller gave. Describing tensors in Python is slow, so torch compares them."""
        try:
            given: list[Tensor] = []
            facts: list[Any] = [options]
            for t in tensors:  # one plain loop is quicker than a comprehension for each list
                if t is None:
                    facts.append(None)
                else:
                    given.append(t)
                    facts.append((address := t.data_ptr()) % MAX_ACCESS_BYTES - (not address))
            key = (given[0].shape, *facts)
            for matches, found in self._shortcuts.get(key, ()):
                if matches(*given):
                    return found
            prepared = self._by_pattern.get(_pattern(tensors, options))
        except (AttributeError, IndexError, RuntimeError, TypeError):  # no dense tensor, or no params
            return None
        # torch's comparison fails when one tensor is given twice, and each such call would add another.
        if prepared and len(set(map(id, given))) == len(given):
            self._shortcuts.setdefault(key, []).append((matcher(given), prepared))
        return prepared


def _pattern(tensors: Tensors, options: Hashable) -> tuple[Any, ...]:
    """A subclass, a lazy negation and a lazy zero match no plain tensor."""
    described = [
        t is not None and (type(t), t.shape, t.stride(), t.dtype, t.device, t.is_neg()) for t in tensors
    ]
    return (options, *described, *_alignments([t for t in tensors if t is not None]))


def _alignments(tensors: Sequence[Tensor]) -> list[int]:
    """-1 for a tensor with no memory."""
    return [(address := t.data_ptr()) % MAX_ACCESS_BYTES - (not address) for t in tensors]
