"""Inductor may find that nothing reads one of a region's results."""

import torch.nn.functional as F

from tests.schedulers.fuser.support import checked, randn, real


def test_a_result_that_only_inductor_finds_unread_still_gets_memory():
    def function(x):
        peak = x.amax(-1, True)
        return x.amin(-1), F.one_hot(peak.argmax(-1), 1)  # the argmax of one element needs no input

    assert any(decision.taken for decision in checked(function, randn(4, 20, grad=False), **real()))
