"""What a worker does on request. Arguments and results are JSON data."""

import gc
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
import triton

from heuristics import ReductionParams
from schedulers.codegen.device_library import INTERPRETED
from schedulers.measuring.timers import Timer, in_turns, summarize
from schedulers.runtime.dispatch import INTERPRETED_DEVICE, card_of
from schedulers.runtime.probe import probe_device
from shmoo.measure import peers
from shmoo.measure.building import keep_triton_settings
from shmoo.measure.case import Call, Case
from shmoo.measure.footprint import input_sets
from shmoo.measure.timing import settle, timer_factory
from shmoo.results.fingerprint import fingerprint
from shmoo.results.row import INTERPRETER, LIMIT, Contender
from shmoo.workload import Workload

# Finalists take turns this often, so that a drift in clocks or temperature hits all alike.
FINAL_TURNS = 5
# Each dropped graph leaves its memory in the allocator's cache.
MOST_IDLE_BYTES = 256 << 20

Result = dict[str, Any]

_cases: dict[tuple[Workload, str], Case] = {}
_contenders: dict[Contender, list[Call]] = {}


def handshake() -> Result:
    keep_triton_settings()
    if not INTERPRETED and not torch.cuda.is_available():
        raise RuntimeError(f"the driver shows a GPU, but torch {torch.__version__} cannot use it")
    device = INTERPRETED_DEVICE if INTERPRETED else probe_device()
    return {
        "card": INTERPRETER if INTERPRETED else device.name,
        "device": device.to_dict(),
        "free_bytes": 0 if INTERPRETED else torch.cuda.mem_get_info()[0],
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "liger": find_spec("liger_kernel") is not None,
    }


def _case(workload: Sequence[Any], l2: str) -> Case:
    """Only the latest is kept."""
    key = (Workload(*workload), l2)
    if key not in _cases:
        _cases.clear()
        _contenders.clear()
        if INTERPRETED:
            _cases[key] = Case(key[0], torch.device("cpu"), sets=1)
        else:
            if torch.cuda.memory_allocated() > MOST_IDLE_BYTES:
                gc.collect(1)  # compiled functions hold their inputs in cycles
            torch.cuda.empty_cache()
            sets = input_sets(key[0], probe_device().l2_bytes, l2)
            _cases[key] = Case(key[0], torch.device("cuda", torch.cuda.current_device()), sets)
    return _cases[key]


def prepare(workload: Sequence[Any], l2: str) -> None:
    _case(workload, l2)


def _calls(case: Case, contender: Any) -> list[Call]:
    """A contender is a peer's name, or params as a dict."""
    key = contender if isinstance(contender, str) else ReductionParams.from_dict(contender)
    if key not in _contenders:
        _contenders[key] = peers.calls(key, case) if isinstance(key, str) else case.calls(key)
    return _contenders[key]


def _fault(case: Case, contender: Any, call: Any) -> str | None:
    if not isinstance(contender, str):
        return case.check_call(call)
    outputs = call()
    first = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
    return None if contender == LIMIT else case.check({next(iter(case.fusion.outputs)): first})


def check(workload: Sequence[Any], contender: Any, l2: str) -> Result:
    case = _case(workload, l2)
    fault = _fault(case, contender, _calls(case, contender)[0])
    result = {"status": "wrong" if fault else "ok", "message": fault or ""}
    if not isinstance(contender, str):
        program = case.workload.program(card_of(case.device), ReductionParams.from_dict(contender))
        result["kernel"] = fingerprint(program)
    return result


def _release_idle_memory(case: Case) -> None:
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if idle > MOST_IDLE_BYTES + 2 * case.workload.tensor_bytes:
        torch.cuda.empty_cache()


def measure(
    workload: Sequence[Any], contender: Any, timer: str, l2: str, timing_ms: float, hopeless_us: float | None
) -> Result:
    """Check a contender and, if it is right and there is a GPU, time it."""
    result = check(workload, contender, l2)
    if result["status"] != "ok" or INTERPRETED:
        return result
    case = _case(workload, l2)
    clock = timer_factory(timer, l2)(_calls(case, contender))
    settle(case, l2)
    samples = clock.sample(timing_ms, hopeless_us)
    del clock
    _release_idle_memory(case)
    return result | summarize(samples)._asdict()


def final(
    workload: Sequence[Any], contenders: list[Any], timer: str, l2: str, timing_ms: float
) -> list[Result]:
    """Time contenders interleaved. Each is called once first, since a capture cannot compile."""
    case = _case(workload, l2)
    for contender in contenders:
        _calls(case, contender)[0]()
    torch.cuda.empty_cache()

    def timers() -> list[Timer]:
        _release_idle_memory(case)
        make = timer_factory(timer, l2)
        return [make(_calls(case, contender)) for contender in contenders]

    timings = in_turns(timers, FINAL_TURNS, timing_ms, lambda: settle(case, l2))
    _release_idle_memory(case)
    return [{"status": "ok"} | timing._asdict() for timing in timings]


def precompile_peer(workload: Sequence[Any]) -> None:
    keep_triton_settings()
    peers.precompile(Workload(*workload))
