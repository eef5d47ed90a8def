"""Gathers, rolls and flips of tensors of several widths: torch's values and shape, or a refusal."""

import random

import pytest
import torch

from schedulers import Fusion, index, plan, tensor
from tests.conftest import DEVICE
from tests.schedulers.support import assert_close, randn

ROWS, WIDTHS = 3, (2, 5, 7)
KINDS = ["gather", "gather", "flip", "roll", "add", "numbered", "softmax"]


def draw(rng, tensors, depth):
    """A value, and what torch makes of the same maths. Raises RuntimeError where torch would."""

    def given(data):
        name = f"t{len(tensors)}"
        tensors[name] = data
        return tensor(name), data

    if not depth:
        return given(randn(ROWS, rng.choice(WIDTHS), seed=len(tensors)))
    value, data = draw(rng, tensors, depth - 1)
    width = data.shape[1]
    kind = rng.choice(KINDS) if width > 1 else "add"
    if kind == "gather":
        count = rng.choice([1, *WIDTHS])
        places = [[rng.randrange(width) for _ in range(count)] for _ in range(ROWS)]
        place, places = given(torch.tensor(places, device=DEVICE))
        return value.gather(1, place), data.gather(1, places)
    if kind == "flip":
        return value.gather(1, width - 1 - index(1)), data.flip(1)
    if kind == "roll":
        return value.roll(1, 1), data.roll(1, 1)
    if kind == "numbered":
        return value + index(0, 1), data + torch.arange(data.numel(), device=DEVICE).view_as(data)
    if kind == "softmax":
        return value.softmax(), data.softmax(1)
    other, more = draw(rng, tensors, rng.randrange(depth))
    return value + other, data + more


def outcome(seed):
    rng, tensors = random.Random(seed), {}
    try:
        value, expected = draw(rng, tensors, rng.randint(1, 3))
    except RuntimeError:
        return "invalid"
    if expected.shape[1] > 1 and rng.random() < 0.3:
        value, expected = value.sum(), expected.sum(1, True)
    try:
        planned = plan(Fusion("f", y=value), tensors, 1)
    except ValueError:
        return "refused"
    assert_close(planned.run(**tensors)["y"], expected)
    return "right"


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_what_is_planned_is_what_torch_gives(first):
    assert [outcome(seed) for seed in range(first, first + 60)].count("right") >= 20
