"""What a seed decides."""

from dataclasses import replace

import pytest

from shmoo.backend_bench.zoo.benchmark import Selection
from shmoo.backend_bench.zoo.drawing import CHOICES, draw, in_drawn_order, read_part

NAMES = [f"timm/family{number}" for number in range(60)]


def test_a_draw_follows_from_the_seed_and_the_name():
    draws = [draw(name, 3, {}) for name in NAMES]
    assert draws == [draw(name, 3, {}) for name in reversed(NAMES)][::-1]
    assert draws != [replace(draw(name, 4, {}), seed=3) for name in NAMES]
    for setting, values in CHOICES.items():
        assert {getattr(each, setting) for each in draws} == set(values)


def test_a_fixed_setting_changes_no_other():
    for name in NAMES:
        free, fixed = draw(name, 0, {}), draw(name, 0, {"precision": "bf16"})
        assert fixed == replace(free, precision="bf16")
        assert fixed.shuffled("block", range(9)) == free.shuffled("block", range(9))


def test_a_new_family_leaves_the_others_in_their_order():
    longer = in_drawn_order([*NAMES, "timm/new"], 1)
    longer.remove("timm/new")
    assert longer == in_drawn_order(NAMES, 1) != in_drawn_order(NAMES, 2)


def test_the_parts_make_up_the_whole():
    assert sorted(name for part in ("1/3", "2/3", "3/3") for name in NAMES[read_part(part)]) == sorted(NAMES)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"part": "0/3"}, "a part is written as"),
        ({"part": "half"}, "a part is written as"),
        ({"sample": 0}, "at least 1 slice"),
        ({"libraries": ["keras"]}, "no library 'keras'"),
        ({"only": ["keras/resnet"]}, "no library 'keras'"),
        ({"fixed": {"precision": "fp8"}}, "autocast or bf16, not 'fp8'"),
        ({"fixed": {"batch": 0}}, "batch must be at least 1"),
        ({"fixed": {"model": "resnet50"}}, "name it with --only"),
    ],
)
def test_a_wrong_selection_is_named(given, cause):
    with pytest.raises(ValueError, match=cause):
        Selection(**given)
