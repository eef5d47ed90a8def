"""`verify` raises no false alarm on random programs. `PROPERTY_EXAMPLES` says how many."""

from random import Random

import pytest
import torch

import schedulers
from tests.schedulers.fuser.programs import Program
from tests.schedulers.fuser.support import real
from tests.schedulers.fuser.test_random_programs import EXAMPLES, FIRST, Reference


@pytest.mark.slow
def test_no_region_is_called_wrong():
    checked, alarms = 0, []
    for seed in range(FIRST, FIRST + EXAMPLES):
        try:
            eager = Reference(program := Program(Random(seed)))
        except RuntimeError:  # such as a write into what backward needs
            continue
        result = schedulers.verify(torch.compile(eager.function, **real()), *eager.inputs)
        checked += len(result.regions)
        alarms += [f"seed {seed}: {result}\n{program!r}"] * (not result.ok)
    assert not alarms, "\n\n".join(alarms)
    assert checked >= EXAMPLES
