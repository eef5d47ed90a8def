"""Which changes to generated source give a kernel another fingerprint."""

import subprocess
import sys
from dataclasses import replace

import pytest

from heuristics import Device, Problem, ReductionParams
from schedulers.planning.source import named_program
from shmoo.results.fingerprint import essence, fingerprint

PARAMS = ReductionParams(fastest_dim=True, grid_splits=4, cooperative=True)
PROGRAM = named_program(Problem.of("layer_norm", (8, 4096), "float16"), Device.named("h100"), PARAMS)


def after_replacing(old, new):
    assert old in PROGRAM.code.source
    code = PROGRAM.code._replace(source=PROGRAM.code.source.replace(old, new))
    return fingerprint(replace(PROGRAM, code=code))


@pytest.mark.parametrize(
    ("old", "new"),
    [("position", "place"), ("full_steps", "whole"), ("# Outputs.", ""), ("Generated", "Made")],
)
def test_names_and_comments_do_not_count(old, new):
    assert after_replacing(old, new) == fingerprint(PROGRAM)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("in_range", "column"),  # two variables become one
        ("< streamed_end", "< end"),
        ("evict_first", "evict_last"),
        ("reciprocal(", "sigmoid("),
        ("0 < LAST", "0 <= LAST"),
    ],
)
def test_all_else_does(old, new):
    assert after_replacing(old, new) != fingerprint(PROGRAM)


@pytest.mark.parametrize(("condition", "same"), [("1 <= LAST", True), ("x", False)])
def test_only_branches_for_the_same_phases_may_be_joined(condition, same):
    start = f"def f(x, LAST):\n  if {condition}:\n    x = 0\n"
    assert (essence(f"{start}    g(x)") == essence(f"{start}  if {condition}:\n    g(x)")) == same


def test_taking_a_fingerprint_imports_no_triton():
    script = (
        "import sys; from heuristics import Device, Problem;"
        "from shmoo.results.fingerprint import fingerprint;"
        "from schedulers.planning.source import named_program;"
        "fingerprint(named_program(Problem.of('softmax', (8, 64), 'float16'), Device.named('h100')));"
        "print('triton' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
