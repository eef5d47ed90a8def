"""Who won each contest. It is kept in Inductor's cache, so that a second process times nothing."""

import hashlib
import json
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import triton

from heuristics import ReductionParams
from heuristics.records import read_record
from schedulers.digest import source_digest
from schedulers.files import write_atomically
from schedulers.torch_internals import compiling

MAX_FILE_BYTES = 1 << 16  # a verdict has under a thousand

_known: dict[str, "Verdict"] = {}  # for a cache that cannot be written


class Verdict(NamedTuple):
    params: ReductionParams | None
    """None if Inductor's kernels won."""
    time_us: float
    default_us: float

    @property
    def reason(self) -> str:
        winner = "this schedule" if self.params else "Inductor's kernels"
        return f"max-autotune timed {winner} at {self.time_us:.1f} µs, and our pick at {self.default_us:.1f}"


def name_for(*facts: Any) -> str:
    """Of the verdict's file in the cache. Other releases would write other kernels."""
    described = repr((source_digest(), torch.__version__, triton.__version__, facts))
    return f"schedulers/tuned/{hashlib.sha256(described.encode()).hexdigest()[:32]}.json"


def recall(name: str) -> Verdict | None:
    """A file that is damaged counts as missing."""
    if name not in _known:
        with suppress(OSError, ValueError, TypeError, KeyError):
            saved = read_record(compiling.cache_folder() / name, MAX_FILE_BYTES)
            params = None if saved["params"] is None else ReductionParams.from_dict(saved["params"])
            _known[name] = Verdict(params, float(saved["time_us"]), float(saved["default_us"]))
            compiling.add_to_cache_artifacts(name, saved)
    return _known.get(name)


def remember(name: str, verdict: Verdict) -> None:
    _known[name] = verdict
    saved = verdict._asdict() | {"params": verdict.params and verdict.params.to_dict()}
    with suppress(OSError):
        write_atomically(compiling.cache_folder() / name, json.dumps(saved))
    compiling.add_to_cache_artifacts(name, saved)
