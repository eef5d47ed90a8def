"""Under dynamic shapes, a region's sizes share kernels."""

import pytest
import torch

from schedulers.fuser.lower import site
from schedulers.runtime import dispatch
from tests.schedulers.fuser.support import assert_near, fast, randn

LENGTHS = (301, 250, 187, 222, 163, 199, 140)


@pytest.mark.parametrize("deterministic", [False, True])
def test_lengths_share_kernels_unless_bits_must_not_depend_on_earlier_ones(monkeypatch, deterministic):
    codes, launcher = set(), dispatch.Launcher
    monkeypatch.setattr(dispatch, "Launcher", lambda p, device: codes.add(p.code) or launcher(p, device))
    monkeypatch.setattr(site, "are_deterministic_algorithms_enabled", lambda: deterministic)

    def function(x):
        return (x * (3 + deterministic)).softmax(-1)

    compiled = torch.compile(function, dynamic=True, **fast())
    for length in LENGTHS:
        x = randn(3, length, grad=False)
        assert_near([compiled(x)], [function(x.double())], 1e-6)
    assert (len(codes) <= 3) != deterministic
