"""A case's times and memory on the GPU."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor

from heuristics.arithmetic import cdiv, clamp
from schedulers.measuring.timers import FEWEST_ROUNDS
from shmoo.backend_bench.regions.checking import updated
from shmoo.backend_bench.regions.stepping import Compiled, Function, Step
from shmoo.backend_bench.sides import FUSED, LIGER, LIMIT, ROUNDS, SIDES, STOCK, in_turns
from shmoo.backend_bench.worker import timing
from shmoo.measure.footprint import L2_MULTIPLE, MOST_SETS
from shmoo.measure.timing import timer_factory

# One side's turn at the GPU.
TURN_MS = 12.0
# Backward can find no more than a tenth of such inputs still in the L2, so one set of them is enough.
ONE_SET_L2_MULTIPLE = 10


def rounds_us(compiled: Compiled, tangents: Sequence[Tensor]) -> dict[str, list[float]]:
    """Of both sides and the limit, in CUDA graphs."""
    count, own = calls(compiled, tangents, SIDES)
    own[LIMIT] = _limit_calls(compiled, tangents, count)
    return _in_turns(own, count, "spaced", ROUNDS)


def rounds_beside_liger_us(compiled: Compiled, tangents: Sequence[Tensor]) -> dict[str, list[float]]:
    """Liger waits for the GPU, which no CUDA graph can hold. So here the host launches our kernels too."""
    own: dict[str, list[Function]] = {}
    for side in (FUSED, LIGER):  # each has its own inputs, since Liger overwrites them
        count, found = calls(compiled, tangents, [side])
        own |= found
    return _in_turns(own, count, "events", FEWEST_ROUNDS)


def calls(
    compiled: Compiled, tangents: Sequence[Tensor], sides: Sequence[str]
) -> tuple[int, dict[str, list[Function]]]:
    """The number of input sets, and each side's calls on them: every forward, and then every backward.

    As in a model, a call then finds neither its inputs nor what forward saved still in the L2.
    """
    size, l2 = _bytes(compiled.inputs()), torch.cuda.get_device_properties().L2_cache_size
    count = 1 if size >= ONE_SET_L2_MULTIPLE * l2 else clamp(cdiv(L2_MULTIPLE * l2, size), 2, MOST_SETS)
    sets = [(compiled.inputs(seed), [t.clone() for t in tangents]) for seed in range(count)]
    steps = {side: [Step(compiled.functions[side], *tensors) for tensors in sets] for side in sides}
    return count, {
        side: [step.forward for step in own] + [step.backward for step in own] if tangents else [*own]
        for side, own in steps.items()
    }


def moved_bytes(compiled: Compiled, tangents: Sequence[Tensor]) -> list[int]:
    """What the forward must read and write, and then backward, if there is one."""
    case, inputs = compiled.case, compiled.inputs()
    outputs, gradients = Step(compiled.functions[STOCK], inputs, tangents)()
    changed = (tensor for own in updated(case, inputs).values() for tensor in own)
    moved = [_bytes([*inputs, *outputs, *changed])]
    if gradients:
        moved.append(_bytes([*inputs, *tangents, *gradients]))
    moved[-1] += int(case.region.extra_passes * _bytes(inputs))
    return moved


def _limit_calls(compiled: Compiled, tangents: Sequence[Tensor], count: int) -> list[Function]:
    """One elementwise kernel for the forward and one for backward, or else the matrix products alone."""
    if products := compiled.case.region.products:
        return [partial(products, *(t.detach() for t in compiled.inputs(seed))) for seed in range(count)]
    sizes = [size for size in moved_bytes(compiled, tangents) for _ in range(count)]
    # Half of the bytes are read, and half written.
    buffers = [[torch.randn(cdiv(size, 8), device=compiled.device) for _ in range(2)] for size in sizes]
    return [partial(torch.neg, source, out=copy) for source, copy in buffers]


def _in_turns(
    calls: Mapping[str, Sequence[Function]], count: int, timer: str, rounds: int
) -> dict[str, list[float]]:
    torch.cuda.empty_cache()  # a capture cannot free what earlier steps left in the cache
    make_timer = timer_factory(timer, "rotate")
    timers = {side: make_timer(own) for side, own in calls.items()}
    for own in timers.values():
        own.round_seconds()  # without a graph, the first round waits for the allocator
    is_long = {side: 1e3 * own.round_seconds() > TURN_MS / FEWEST_ROUNDS for side, own in timers.items()}

    def time_us(side: str) -> float:
        samples = timers[side].rounds(1) if is_long[side] else timers[side].sample(TURN_MS)
        return median(samples) * len(calls[side]) / count

    return in_turns(time_us, rounds, list(calls))


def memory(compiled: Compiled, side: str, tangents: Sequence[Tensor]) -> dict[str, int]:
    inputs = compiled.inputs()
    extra = timing.added_bytes(Step(compiled.functions[side], inputs, tangents))
    return {"extra_bytes": extra, "peak_bytes": extra + _bytes([*inputs, *tangents])}


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
