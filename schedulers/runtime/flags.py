"""Who owns the flags in which blocks count arrivals or launches.

A flag is zeroed once, and every launch leaves it ready for the next. So launches may share flags only if
they never overlap: those on one stream, or those that one stream put into one CUDA graph. Each such
sequence owns slices of a zeroed arena. A graph's slices are never reused, since the graph may live on.

A launch that faults destroys the CUDA context, and the flags with it.
"""

import threading
from concurrent.futures import Future

import torch

from heuristics.arithmetic import cdiv
from heuristics.device import LINE_BYTES
from schedulers.runtime.driver import capture_id
from schedulers.torch_internals import is_capturing

LINE_WORDS = LINE_BYTES // 4
ARENA_WORDS = 1 << 20
# A grid with more flags than this runs long enough to hide zeroing its own.
MOST_SHARED_WORDS = 1 << 15

_lock = threading.Lock()
_arenas: list[torch.Tensor] = []  # kept for good: graphs hold their addresses
_unused: dict[int, range] = {}  # for each card; a range holds the addresses of flags
_slices: dict[tuple[int, int, bool, int], tuple[int | None, range]] = {}
_answers: dict[tuple[int, int, int, bool], int] = {}  # outside captures, and since a slice was last taken


def flags_for(device: int, stream: int, words: int, in_step: bool) -> int | None:
    """The address of `words` flags for a launch on `stream`, which is current. None if there is no room.

    Flags that must stay `in_step` are shared only by launches that use exactly as many.
    """
    # The default stream cannot be captured.
    capture = capture_id(stream) if stream and is_capturing() else None
    if capture is None and (address := _answers.get((device, stream, words, in_step))):
        return address
    if words > MOST_SHARED_WORDS:
        return None
    key = (device, stream, capture is not None, words if in_step else 0)
    with _lock:
        # A capture cannot make an arena, so launches outside one keep enough in store.
        if capture is None and len(_unused.get(device, ())) < ARENA_WORDS // 4:
            _reserve(device)
        owner, flags = _slices.get(key, (None, range(0)))
        if owner != capture or len(flags) < words:
            if not (taken := _take(device, words)):
                return None
            _, flags = _slices[key] = (capture, taken)
            _answers.clear()  # so that the next launch looks at the store
        elif capture is None:
            _answers[device, stream, words, in_step] = flags.start
        return flags.start


def _reserve(device: int) -> None:
    made: Future[torch.Tensor] = Future()

    def make() -> None:
        try:
            arena = torch.zeros(ARENA_WORDS, dtype=torch.int32, device=device)
            torch.cuda.current_stream(device).synchronize()  # other streams will use it
            made.set_result(arena)
        except BaseException as error:
            made.set_exception(error)

    # Inductor warms up a CUDA graph in a pool that may keep nothing, and which serves only that thread.
    # So another thread allocates. An executor would refuse the work once the main thread has returned.
    try:
        threading.Thread(target=make).start()
    except RuntimeError:  # Python 3.12 starts no thread while it exits. The launch then zeroes its own flags.
        return
    arena = made.result()
    _arenas.append(arena)
    _unused[device] = range(arena.data_ptr(), arena.data_ptr() + arena.nbytes, arena.itemsize)


def _take(device: int, words: int) -> range | None:
    unused = _unused.get(device, range(0))
    if len(unused) < words:
        return None
    # Whole cache lines, so that one sequence's polling does not slow another's.
    _unused[device] = unused[cdiv(words, LINE_WORDS) * LINE_WORDS :]
    return unused[:words]
