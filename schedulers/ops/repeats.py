"""Calls of an op that go straight to their kernel, since one just like them has been checked.

Reading an op's arguments takes Python about as long as launching its kernel takes the driver. So a call is
watched once. If all that it did was to hand its own tensors to one kernel and return the results, then a call
with equal arguments, and with tensors that lie alike, need do only that.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled
from torch.compiler import is_compiling

from heuristics import ReductionParams
from heuristics.device import MAX_ACCESS_BYTES
from schedulers.planning import preferences
from schedulers.runtime.prepared import KEPT_CALLS, Tensors, picker
from schedulers.torch_internals import is_watched_from_python, matcher

_TENSORS = (Tensor, torch.nn.Parameter)
# These cannot change once a call has been noted.
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, tuple, torch.Size, ReductionParams)

Run = Callable[[Tensors], Sequence[Tensor]]
Pick = Callable[[Sequence[Any]], Any]


class Launched(NamedTuple):
    run: Run
    """Does it again, for other tensors."""
    tensors: Tensors
    results: Sequence[Tensor]


class _Repeat(NamedTuple):
    matches: Callable[..., bool]
    operands: Pick
    run: Run
    returned: int | None
    """How many of the results make the op's tuple. None if it gives just the first."""


_events: ContextVar[list[Launched | None] | None] = ContextVar("events", default=None)


def note(event: Launched | None) -> None:
    """None stands for anything else that a call does and a repeat would not, such as to warn."""
    if (events := _events.get()) is not None:
        events.append(event)


@contextmanager
def watching() -> Iterator[list[Launched | None]]:
    events: list[Launched | None] = []
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)
        note(None)  # an op around this one is more than a launch


class Repeats:
    """Of one op. Every microsecond of `repeat` is in each eager call."""

    def __init__(self) -> None:
        # For the arguments' types and names, what picks the tensors and what picks the rest.
        self._forms: dict[Hashable, tuple[Pick, Pick, dict[Hashable, list[_Repeat]]]] = {}
        self._count = 0

    def repeat(self, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> Any:
        """The op's result, or None if no such call is known."""
        if is_compiling() or is_watched_from_python():
            return None
        given = (*arguments, *named.values(), None) if named else (*arguments, None)
        if not (form := self._forms.get((*map(type, given), *named))):
            return None
        tensors = form[0](given)
        try:
            candidates = form[2].get(_key(form[1](given), tensors), ())
        except (TypeError, RuntimeError):  # a list inside a tuple, or a sparse tensor
            return None
        for matches, operands, run, returned in candidates:
            if matches(*tensors) and _are_aligned(tensors):
                results = run(operands(given))
                return results[0] if returned is None else tuple(results[:returned])
        return None

    def learn(
        self, arguments: tuple[Any, ...], named: Mapping[str, Any], events: list[Launched | None], result: Any
    ) -> None:
        if len(events) != 1 or not (launched := events[0]):
            return
        given: tuple[Any, ...] = (*arguments, *named.values(), None)  # for absent operands
        own = [place for place, value in enumerate(given) if type(value) in _TENSORS]
        rest = [place for place, value in enumerate(given) if _is_constant(value)]
        places = {id(given[place]): place for place in own}
        tensors, returned = [given[place] for place in own], result if type(result) is tuple else (result,)
        if (
            len(places) + len(rest) < len(given)  # which it also is if a tensor is given twice
            or places.keys() != {id(tensor) for tensor in launched.tensors if tensor is not None}
            or [*map(id, returned)] != [*map(id, launched.results[: len(returned)])]
            or not _are_aligned(tensors)
        ):
            return
        if self._count >= KEPT_CALLS:
            self._forms, self._count = {}, 0
        self._count += 1
        _, others, known = self._forms.setdefault(
            (*map(type, given), *named), (picker(own), picker(rest), {})
        )
        operands = picker([places.get(id(tensor), len(given) - 1) for tensor in launched.tensors])
        repeat = _Repeat(
            matcher(tensors), operands, launched.run, len(result) if result is returned else None
        )
        known.setdefault(_key(others(given), tensors), []).append(repeat)


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS and (type(value) is not tuple or all(map(_is_constant, value)))


def _key(constants: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """With the settings that an op reads. A `matcher` sees to autocast."""
    return constants, tensors[0].nbytes, is_grad_enabled(), get_default_dtype(), preferences.current()


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator is slower)
        if (address := tensor.data_ptr()) % MAX_ACCESS_BYTES or not address:
            return False
    return True
