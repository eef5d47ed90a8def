"""What the generator makes of params, with nothing compiled or run."""

import re
from dataclasses import replace

import pytest
import torch

from heuristics import Device, Problem, ReductionParams
from heuristics.params import FIELD_TYPES
from heuristics.problem.named_ops import CHANNEL_NORMS, NORMALIZATIONS, PLAIN_OPS, ROW_NORMS
from schedulers import functional
from schedulers.planning.source import named_program
from schedulers.runtime import dispatch
from tests.conftest import DEVICE
from tests.schedulers.support import CARD, channels_last, outcome, pinning, problem_for, randn

H100 = Device.named("h100")
PROBLEM = Problem.of("batch_norm", (8, 128, 8, 8), "float16", layout="channels_last")
INNER = Problem.of("batch_norm", (256, 16, 8, 8), "float16")
BASE = ReductionParams(
    fastest_dim=False, vectorize_factor=4, grid_splits=8, cooperative=True, unroll_factor=4
)
CHANGES = {
    "vectorize_factor": 8,
    "tile_width": 64,
    "row_fold": 2,
    "num_warps": 8,
    "register_limit": 96,
    "grid_splits": 4,
    "cooperative": False,
    "exchange_hops": 1,
    "reentrant": True,
    "entrances": 2,
    "flip_grid": True,
    "persistent": True,
    "unroll_factor": 2,
    "cached_tiles": 1,
    "num_stages": 2,
    "shared_tiles": 1,
    "rows_per_thread": 2,
    "grouped": True,
    "peeled": True,
    "finishes_sums": True,
    "clustered": True,
    "staged": True,
    "realigned": True,
}


def what_runs(problem, params):
    """Less the source's docstring, which names the tile whatever the code does."""
    program = named_program(problem, H100, params)
    return program.code._replace(source=program.code.source.split('"""', 2)[2]), program.grid


@pytest.mark.parametrize("field", [field for field in FIELD_TYPES if field != "fastest_dim"])
def test_every_field_changes_the_kernel_or_its_launch(field):
    problem, base = PROBLEM, replace(BASE, reentrant=field == "entrances", cooperative=field != "grouped")
    if field in ("grouped", "rows_per_thread"):  # these need an innermost axis that is reduced
        problem, base = INNER, replace(base, fastest_dim=True)
    if field in ("peeled", "finishes_sums"):  # these need rows, and the second a weight gradient
        problem = Problem.of("softmax" if field == "peeled" else "layer_norm_backward", (64, 1024), "float16")
        base = replace(base, fastest_dim=True)
    if field == "staged":
        problem = Problem.of("softmax", (64, 49), "float16")
        base = ReductionParams(fastest_dim=True, persistent=True, unroll_factor=2)
    if field == "realigned":
        problem = Problem.of("sum", (64, 1025), "float16", dims=1)
        base = ReductionParams(fastest_dim=True, peeled=True, vectorize_factor=8)
    if field == "clustered":
        base = replace(base, exchange_hops=1, flip_grid=True)
    assert what_runs(problem, replace(base, **{field: CHANGES[field]})) != what_runs(problem, base)


@pytest.mark.parametrize(("problem", "kind"), [(PROBLEM, "outer"), (INNER, "inner")], ids=["outer", "inner"])
def test_fastest_dim_is_no_choice_and_must_be_the_problems_own(problem, kind):
    own = replace(BASE, fastest_dim=problem.fastest_dim)
    assert f"as an {kind} reduction" in named_program(problem, H100, own).source
    with pytest.raises(ValueError, match="rule: reduction kind"):
        named_program(problem, H100, replace(own, fastest_dim=not own.fastest_dim))


@pytest.mark.parametrize("op", ["batch_norm", "layer_norm", "layer_norm_backward", "softmax", "argmax"])
def test_changing_sizes_need_few_kernels(op):
    problems = (Problem.of(op, (rows, 72), "float16") for rows in range(2000, 202_000, 1000))
    assert len({named_program(problem, H100).code for problem in problems}) <= 30


@pytest.mark.parametrize(
    ("shape", "strides", "index_type"),
    [((2**20, 1024), None, "i32"), ((2**21 + 1, 1024), None, "i64"), ((3, 8), (2**30, 1), "i64")],
)
def test_offsets_widen_only_when_they_must(shape, strides, index_type):
    code = named_program(Problem.of("sum", shape, "float16", dims=0, strides=strides), H100).code
    assert {argument.type for argument in code.arguments if argument.name == "end"} == {index_type}


@pytest.mark.parametrize(
    ("op", "card", "overlapped"),
    [
        ("layer_norm_backward", "a100", False),
        ("layer_norm_backward", "h100", True),
        ("layer_norm", "h100", False),
    ],
)
def test_only_launches_in_a_row_start_early_and_they_first_wait(op, card, overlapped):
    for program in named_program(Problem.of(op, (64, 96), "float16"), Device.named(card)).chain:
        first_statement = program.code.source.partition("LAST: tl.constexpr,\n):")[2].split()[0]
        assert program.code.overlapped == (first_statement == "await_predecessor()") == overlapped


@pytest.mark.parametrize(
    ("op", "shape", "kept"),
    [
        ("layer_norm", (8192, 1024), {"weight", "bias"}),
        ("rms_norm", (8192, 1024), {"weight"}),
        ("layer_norm", (2, 4_000_000), set()),  # these weights would fill much of the L2
        ("softmax", (8192, 1024), set()),
    ],
)
def test_only_the_weights_that_one_block_holds_ask_to_stay_in_the_caches(op, shape, kept):
    source = named_program(Problem.of(op, shape, "bfloat16"), H100).source
    assert set(re.findall(r"tl.load\((\w+)_ptr.*evict_last", source)) == kept


def test_offsets_beyond_32_bits_reach_the_right_rows():
    storage = torch.empty(
        2**31 + 8, dtype=torch.float16, device=DEVICE
    )  # only three of its pages are touched
    x = storage.as_strided((3, 8), (2**30, 1))
    x.copy_(torch.tensor([[1], [20], [300]]))
    assert functional.sum(x, 0).tolist() == [321] * 8
    assert functional.sum(x, 1).tolist() == [8, 160, 2400]


@pytest.mark.parametrize("op", [*PLAIN_OPS, *NORMALIZATIONS])
def test_an_op_runs_the_kernels_that_a_sweep_measures(monkeypatch, op):
    programs, launcher = [], dispatch.Launcher
    monkeypatch.setattr(dispatch, "Launcher", lambda p, device: programs.append(p) or launcher(p, device))
    x, problem, options = channels_last(2, 8, 5, 3), {"dims": 3}, {"dim": 3}
    if op in (*CHANNEL_NORMS, *ROW_NORMS):
        width, dtype = 3 if op in ROW_NORMS else 8, torch.float32 if op == "batch_norm" else x.dtype
        vectors = ["weight", "bias", "running_mean", "running_var"][
            : {"rms_norm": 1, "batch_norm": 4}.get(op, 2)
        ]
        options = {name: randn(width, dtype=dtype).abs() for name in vectors}
        own = {"batch_norm": {"training": True}, "instance_norm": {}, "group_norm": {"num_groups": 2}}
        options |= own.get(op, {"normalized_shape": (3,)})
        problem = {"groups": options.get("num_groups")}
    with pinning():
        outcome(getattr(functional, op), [x], options)
    named = [op, *[op + "_backward"] * (op in NORMALIZATIONS)]
    assert programs[: len(named)] == [named_program(problem_for(name, x, **problem), CARD) for name in named]
