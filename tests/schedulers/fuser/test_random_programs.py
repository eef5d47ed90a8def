"""Random programs give eager's results, strides and gradients.

`PROPERTY_EXAMPLES` says how many, and `PROPERTY_SEED` which comes first. With `PROPERTY_INDUCTOR=1`, Inductor
compiles what the regions leave. That takes several times as long as running it op by op.
"""

import os
from collections import Counter
from random import Random

import pytest
import torch

from schedulers import fuser
from tests.schedulers.fuser.programs import Program
from tests.schedulers.fuser.support import fast, real, step

EXAMPLES, FIRST = int(os.environ.get("PROPERTY_EXAMPLES", "24")), int(os.environ.get("PROPERTY_SEED", "0"))
WITH_INDUCTOR = os.environ.get("PROPERTY_INDUCTOR") == "1"
SEEDS_IN_A_TEST = 100  # so that a long run can use several cores
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Reference:
    """Eager, in the program's own types and in float64."""

    def __init__(self, program):
        self.program, self.inputs = program, list(program.inputs.values())
        self.function = program.function(program.half, program.single)
        self.exact = step(program.function(torch.float64, torch.float64), *self.inputs, widen=True)
        self.eager = step(self.function, *self.inputs)
        types = {t.dtype for t in (*program.values.values(), *self.inputs)} | {program.half}
        self.tolerance = max(TOLERANCES.get(dtype, 0) for dtype in types)

    def compiled(self, taking):
        """Its results, with every region taken or with none."""
        torch.compiler.reset()
        how = (real() if taking else {}) if WITH_INDUCTOR else fast(force=taking)
        return step(torch.compile(self.function, fullgraph=True, **how), *self.inputs)

    def nudged(self):
        """Exact results for inputs that are a rounding or two away. A threshold may lie in between."""
        function, unit = self.program.function(torch.float64, torch.float64), self.tolerance / 8
        for nudge in (1 - unit, 1 + unit, 1 - 2 * unit, 1 + 2 * unit):
            inputs = [(x.detach().double() * nudge).requires_grad_(x.requires_grad) for x in self.inputs]
            yield step(function, *inputs)

    def faults(self, found, nudged=()):
        count = self.program.source.rpartition("return")[2].count(",")
        wrong = set()
        for number, (ours, theirs, right) in enumerate(zip(found, self.eager, self.exact, strict=True)):
            is_near = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and any(
                self._is_near(ours, theirs, each) for each in (right, *(run[number] for run in nudged))
            )
            if not is_near:
                wrong.add(f"tensor {number}")
            elif number < count and _strides(ours) != _strides(theirs):
                wrong.add(f"tensor {number} has other strides")
        return wrong

    def _is_near(self, ours, theirs, right):
        """An error may be a few times that of eager, which rounds at other places."""
        if not ours.is_floating_point() and torch.equal(theirs, right):
            return torch.equal(ours, theirs)
        ours, theirs, right = ours.double(), theirs.double(), right.double()
        scale, error = (t.abs().nan_to_num(0, 0, 0).max() for t in (right, theirs - right))
        allowed = 4 * error + self.tolerance * max(1, scale)
        near = [torch.isclose(ours, other, rtol=0, atol=allowed, equal_nan=True) for other in (theirs, right)]
        return bool((near[0] | near[1]).all())


def _strides(tensor):
    return [stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True) if extent > 1]


def outcome(program, decisions):
    """Whatever is wrong with no region taken too is torch's own doing."""
    try:
        reference = Reference(program)
    except RuntimeError:  # such as a write into what backward needs
        return "eager refuses it"
    try:
        with fuser.report() as report:
            found = reference.compiled(taking=True)
        faults = reference.faults(found) and reference.faults(found, list(reference.nudged()))
    except Exception as error:
        faults = {f"{type(error).__name__}: {error}"}
    decisions += report.decisions
    if not faults:
        return "agrees"
    try:
        faults -= reference.faults(reference.compiled(taking=False))
    except Exception:
        return "stock cannot run it"
    return f"wrong: {sorted(faults)}" if faults else "stock differs too"


@pytest.mark.parametrize("first", range(FIRST, FIRST + EXAMPLES, SEEDS_IN_A_TEST))
def test_random_programs(first):
    seeds, decisions, counts, wrong = (
        range(first, min(first + SEEDS_IN_A_TEST, FIRST + EXAMPLES)),
        [],
        Counter(),
        [],
    )
    for seed in seeds:
        found = outcome(program := Program(Random(seed)), decisions)
        counts[found.partition(":")[0]] += 1
        wrong += [f"seed {seed} is {found}\n{program!r}"] * found.startswith("wrong")
    print(f"seeds from {first}: {dict(counts)}")
    assert not wrong, "\n\n".join(wrong)
    assert counts["agrees"] >= 0.8 * len(seeds)
    assert sum(decision.taken for decision in decisions) >= len(seeds)
    assert [decision.reason for decision in decisions if "Error" in decision.reason] == []
