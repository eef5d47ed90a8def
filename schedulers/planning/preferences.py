"""Where params come from when the caller gives none, and the settings that bear on that."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from heuristics import Device, Problem, ReductionParams, schedule
from heuristics.pick.invariance import BATCH_INVARIANT
from heuristics.pick.refitting import refitted
from schedulers.ir.fusion import Fusion
from schedulers.planning.tuned import Winners

# About as many blocks as NCCL starts for a collective between GPUs of one machine.
COLLECTIVE_SMS = 16
# A smaller card would give up more than a quarter of itself.
FEWEST_SMS_TO_SHARE = 4 * COLLECTIVE_SMS


class Preferences(NamedTuple):
    """Whatever keeps a pick has these in its key."""

    winners: Winners | None = None
    free_sms: int | None = None
    batch_invariant: bool = False


_current = Preferences()


def current() -> Preferences:
    return _current


def pick(fusion: Fusion, problem: Problem, device: Device, pins: Mapping[str, Any]) -> ReductionParams:
    """A loaded winner, or else the heuristic's pick."""
    pins, part = completed(pins), usable(device)
    if pins.get(BATCH_INVARIANT) is True:  # a job of several ranks must get the bits that one process gets
        params = schedule(problem, device, **pins)
        with suppress(ValueError):
            params = refitted(problem, part, params)
        return params
    return winner(fusion, problem, part, pins) or schedule(problem, part, **pins)


def completed(pins: Mapping[str, Any]) -> dict[str, Any]:
    """With the pin that `set_batch_invariant` adds to every pick."""
    return {BATCH_INVARIANT: True, **pins} if _current.batch_invariant else dict(pins)


def winner(
    fusion: Fusion, problem: Problem, device: Device, pins: Mapping[str, Any]
) -> ReductionParams | None:
    return _current.winners.find(fusion, problem, device) if _current.winners and not pins else None


def usable(device: Device) -> Device:
    """Without the SMs that are left to a collective."""
    if (free_sms := _current.free_sms) is None:
        free_sms = COLLECTIVE_SMS if _has_other_ranks() and device.sm_count >= FEWEST_SMS_TO_SHARE else 0
    return replace(device, sm_count=max(1, device.sm_count - free_sms)) if free_sms else device


def _has_other_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")  # a program that has not loaded it has no ranks
    is_running = distributed and distributed.is_available() and distributed.is_initialized()
    return bool(distributed and is_running and distributed.get_world_size() > 1)


def load_winners(path: str | os.PathLike[str] | None) -> int:
    """Use a file's winners in place of the heuristic's picks, and of any loaded before. Returns their number.

    `None` goes back to the heuristic.
    """
    global _current
    winners = None if path is None else Winners.read(Path(path))
    _current = _current._replace(winners=winners)
    return len(winners.entries) if winners else 0


def leave_sms_free(count: int | None) -> None:
    """From now on, pick kernels that can run while a collective, such as an all-reduce, holds so many SMs.

    `None` is the default: 16 in a job of several ranks, and otherwise 0.
    """
    global _current
    if count is not None and (type(count) is not int or count < 0):
        raise ValueError(f"the number of SMs to leave free must be a whole number from 0, not {count!r}")
    _current = _current._replace(free_sms=count)


def set_batch_invariant(on: bool) -> None:
    """From now on, pick kernels with which a row's bits do not depend on the other rows, or on their number.

    It holds for the ops, and for the plans and models that are made or compiled afterwards.
    """
    global _current
    if type(on) is not bool:
        raise TypeError(f"set_batch_invariant takes True or False, not {on!r}")
    _current = _current._replace(batch_invariant=on)
