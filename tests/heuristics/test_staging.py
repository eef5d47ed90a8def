"""Which rows go through shared memory, and what a caller is told when they cannot."""

from dataclasses import replace

import pytest

from heuristics import Device, Problem, check, explain, schedule

H100 = Device.named("h100")


def softmax(*shape, dtype="bfloat16", **options):
    return Problem.of("softmax", shape, dtype, **options)


@pytest.mark.parametrize("width", [3, 49, 197, 1025, 8191])
def test_many_odd_rows_are_staged_and_the_pick_is_as_legal_without(width):
    problem = softmax(1 << 20, width)
    params = schedule(problem, H100)
    assert params.staged
    check(problem, H100, replace(params, staged=False))
    for pins in ({"staged": False}, {"persistent": False}, {"peeled": True}):
        assert not schedule(problem, H100, **pins).staged


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (softmax(496, 49), "a small input"),
        (softmax(200_000, 50), "accesses of 4 bytes"),
        (softmax(200_001, 49), "a multiple of 8 elements"),
    ],
)
def test_other_rows_are_read_as_they_lie(problem, cause):
    explanation = explain(problem, H100)
    assert not explanation.params.staged
    assert cause in explanation.reasons["staged"]


@pytest.mark.parametrize(
    ("problem", "pins", "cause"),
    [
        (softmax(8, 50_257), {}, "too long"),
        (Problem.of("sum", (16, 49), "bfloat16", dims=1), {}, "a plain reduction"),
        (softmax(16, 49, dims=0), {}, "only the innermost axes"),
        (Problem.of("batch_norm", (4, 6, 7, 7), "float16"), {}, "only the innermost axes"),
        (softmax(16, 49, dtype="float64"), {}, "x is float64"),
        (softmax(16, 49, alignment=8), {}, "x has 8"),
        (softmax(16, 49, strides=(51, 1)), {}, "no gaps"),
        (softmax(21, 49), {}, "with 1,029 a copy would pass the end"),
        (softmax(16, 49), {"shared_tiles": 1}, "needs shared_tiles=0"),
    ],
)
def test_a_refusal_names_its_cause(problem, pins, cause):
    with pytest.raises(ValueError, match=cause):
        schedule(problem, H100, staged=True, **pins)


def test_an_older_card_refuses():
    with pytest.raises(ValueError, match="sm_80"):
        schedule(softmax(16, 49), Device.named("t4"), staged=True)
