"""Who owns the flags in which blocks count arrivals or launches.

A flag is zeroed once, and every launch leaves it ready for the next. So launches may share flags only if
they never overlap: those on one stream, or those that one stream put into one CUDA graph. Each such
sequence owns slices of a zeroed arena. A graph's slices are never reused, since the graph may live on.

A launch that faults destroys the CUDA context, and the flags with it.
"""

import ctypes
import threading
from functools import cache

import torch

from heuristics.arithmetic import cdiv
from heuristics.device import LINE_BYTES

LINE_WORDS = LINE_BYTES // 4
ARENA_WORDS = 1 << 20
# A grid with more flags than this runs long enough to hide zeroing its own.
MOST_SHARED_WORDS = 1 << 15

_lock = threading.Lock()
_arenas: list[torch.Tensor] = []  # kept for good: graphs hold their addresses
_unused: dict[int, torch.Tensor] = {}
_slices: dict[tuple[int, int, bool, int], tuple[int | None, torch.Tensor]] = {}


def flags_for(device: torch.device, stream: int, words: int, in_step: bool) -> torch.Tensor | None:
    """At least `words` flags for a launch on `stream`, which is current. None if the arena has no room.

    Flags that must stay `in_step` are shared only by launches that use exactly as many.
    """
    if words > MOST_SHARED_WORDS:
        return None
    capture = _capture_id(stream)
    key = (device.index, stream, capture is not None, words if in_step else 0)
    with _lock:
        if capture is None:
            _reserve(device)
        owner, flags = _slices.get(key, (None, None))
        if flags is None or owner != capture or flags.numel() < words:
            flags = _take(device, words)
        if flags is not None:
            _slices[key] = (capture, flags)
        return flags


def _reserve(device: torch.device) -> None:
    """A capture cannot make an arena, so launches outside one keep enough in store."""
    unused = _unused.get(device.index)
    if unused is None or unused.numel() < ARENA_WORDS // 4:
        arena = torch.zeros(ARENA_WORDS, dtype=torch.int32, device=device)
        torch.cuda.current_stream(device).synchronize()  # other streams will use it
        _arenas.append(arena)
        _unused[device.index] = arena


def _take(device: torch.device, words: int) -> torch.Tensor | None:
    unused = _unused.get(device.index)
    if unused is None or unused.numel() < words:
        return None
    # Whole cache lines, so that one sequence's polling does not slow another's.
    _unused[device.index] = unused[cdiv(words, LINE_WORDS) * LINE_WORDS :]
    return unused[:words]


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _capture_id(stream: int) -> int | None:
    """Unique to one capture for the life of the process. torch does not expose it."""
    if not torch.cuda.is_current_stream_capturing():
        return None
    status, capture = ctypes.c_int(), ctypes.c_uint64()
    handle = ctypes.c_void_p(stream)
    if error := _driver().cuStreamGetCaptureInfo_v2(
        handle, ctypes.byref(status), ctypes.byref(capture), None, None, None
    ):
        raise RuntimeError(f"cuStreamGetCaptureInfo failed with CUDA error {error}")
    return capture.value
