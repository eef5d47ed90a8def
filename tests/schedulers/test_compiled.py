"""Kernels compiled for sm_90 and other architectures, which needs no GPU."""

import os
import subprocess
import sys
from contextlib import suppress
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heuristics import Device, Problem, schedule
from heuristics.device import BUILT_IN
from heuristics.problem.named_ops import CHANNEL_NORMS, OPS
from heuristics.problem.operand import ITEMSIZE
from schedulers import TensorSpec, loss_formulas, plan
from schedulers.runtime.launch import Launcher as KernelLauncher
from tests.schedulers import kinds
from tests.strategies import random_params

H100 = Device.named("h100")


@pytest.fixture(scope="module")
def compiler(in_compile_process):
    def call(function, problem, params, **more):
        return in_compile_process(
            f"compile_tasks:{function}", problem=problem, params=params.to_dict(), **more
        )

    def whole(program):
        in_compile_process("compile_tasks:compile_whole", code=program.code, launches=program.gpu_launches)

    call.whole = whole
    return call


def batch_norm(op, n, c, h, dtype="float16"):
    return {"op": op, "shape": (n, c, h, h), "dtype": dtype, "layout": "channels_last"}


@pytest.mark.parametrize("vector", [1, 2, 4, 8])
@pytest.mark.parametrize("op", ["batch_norm", "batch_norm_backward"])
@pytest.mark.parametrize(
    ("channels", "pins"),
    [
        (24, {"row_fold": 1, "persistent": True}),
        (24, {"row_fold": 4, "tile_width": 32, "persistent": False, "cached_tiles": 1, "unroll_factor": 1}),
        (58, {"row_fold": 4, "persistent": True}),
    ],
    ids=str,
)
def test_a_normalization_loads_whole_vectors(compiler, op, channels, pins, vector):
    problem = batch_norm(op, 16, channels, 14)
    params = schedule(Problem.of(**problem), H100, vectorize_factor=vector, **pins)
    assert compiler("inspect", problem, params)["loads"] == [2 * vector]


@pytest.mark.parametrize("ours", [True, False])
def test_only_our_kernels_lose_the_flags_that_one_lane_of_a_vector_may_break(compiler, tmp_path, ours):
    problem = {"op": "layer_norm_backward", "shape": (8192, 384), "dtype": "float16"}
    params = schedule(Problem.of(**problem), H100)
    words = " ".join(compiler("vector_ops", problem, params, folder=str(tmp_path), ours=ours)).split()
    assert "shl" in words
    assert {"nuw", "nsw", "exact", "disjoint"}.isdisjoint(words) == ours


def test_a_thread_with_many_rows_has_all_their_loads_in_flight(compiler):
    problem = {"op": "sum", "shape": (2**25, 2), "dtype": "bfloat16", "dims": 1}
    params = schedule(Problem.of(**problem), H100)
    assert len(set(compiler("load_targets", problem, params))) == params.rows_per_thread == 8


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("dims", [0, 1])
@pytest.mark.parametrize("vector", [1, 2, 4])
def test_a_plain_reduction_loads_whole_vectors(compiler, dtype, dims, vector):
    problem = {"op": "sum", "shape": (1000, 24), "dtype": dtype, "dims": dims}
    params = schedule(
        Problem.of(**problem), H100, vectorize_factor=vector, grid_splits=1, row_fold=1, num_stages=1
    )
    assert compiler("inspect", problem, params)["widest_load"] == ITEMSIZE[dtype] * vector


BATCH_NORMS = ("batch_norm", "batch_norm_backward")
OTHERS = [
    ("layer_norm", (16384, 768), {}),
    ("layer_norm", (25216, 197), {}),
    ("rms_norm", (2048, 8192), {}),
    ("softmax", (512, 131072), {}),
    ("batch_norm", (128, 256, 56, 56), {}),
    ("batch_norm", (128, 2048, 7, 7), {}),
    ("group_norm", (16, 320, 64, 64), {"groups": 32, "layout": "channels_last"}),
    ("group_norm", (2, 640, 32, 32), {"groups": 32}),
]
SAMPLE = [(8, 24, 7), (16, 184, 7), (32, 56, 14), (128, 40, 14), (256, 368, 7), (64, 152, 28), (256, 72, 56)]


@pytest.mark.parametrize(
    "problem",
    [
        *(batch_norm(op, *size) for size in [*SAMPLE, (2048, 152, 56)] for op in BATCH_NORMS),
        *(batch_norm(op, 64, 58, 28, dtype) for dtype in ("bfloat16", "float32") for op in BATCH_NORMS),
        *(
            {"op": op, "shape": (4096, 8192), "dtype": "bfloat16", "dims": d}
            for op in ("sum", "var_mean", "argmax")
            for d in (0, 1)
        ),
        *(
            {"op": op + direction, "shape": shape, "dtype": "bfloat16"} | more
            for op, shape, more in OTHERS
            for direction in ("", "_backward")
        ),
    ],
    ids=lambda problem: str(Problem.of(**problem)),
)
def test_picks_do_not_spill_and_load_what_they_say(compiler, problem):
    params = schedule(Problem.of(**problem), H100)
    kernel = compiler("inspect", problem, params)
    assert kernel["spill_bytes"] == 0
    assert kernel["registers"] <= params.register_limit
    width = 16 if params.staged else params.vectorize_factor * ITEMSIZE[problem["dtype"]]
    # A pipeline of entrances also copies each row's fp32 statistics.
    loads = [
        size for size in kernel["loads"] if size != 4 or not (params.persistent and params.num_stages > 1)
    ]
    # Only those statistics may be wider than a tile's loads.
    narrow = kernel["commonest_load"] == width < kernel["widest_load"] == 4
    assert loads == [width] or (not loads and (kernel["widest_load"] == width or narrow))


@pytest.mark.parametrize("card", {d.compute_capability: name for name, d in BUILT_IN.items()}.values())
def test_a_pick_that_fills_the_registers_compiles_for_each_architecture_with_no_spill(compiler, card):
    problem = batch_norm("group_norm", 16, 320, 64, "bfloat16") | {"groups": 32}
    params = schedule(Problem.of(**problem), Device.named(card))
    assert compiler("spill_bytes", problem, params, card=card) == 0


@pytest.mark.parametrize(
    ("op", "batch"), [("batch_norm_backward", 32), ("batch_norm", 48), ("batch_norm", 96)], ids=str
)
def test_a_cluster_keeps_no_widened_copy_of_tiles_that_fill_its_registers(compiler, op, batch):
    problem = batch_norm(op, batch, 2048, 7)
    params = schedule(Problem.of(**problem), H100)
    assert params.clustered
    assert compiler("spill_bytes", problem, params, card="h100") == 0


@pytest.mark.parametrize("op", BATCH_NORMS)
def test_a_thread_that_finishes_many_columns_does_not_spill_on_a_card_with_no_pipeline(compiler, op):
    problem, card = batch_norm(op, 32, 2048, 7) | {"layout": "contiguous"}, "t4"
    params = schedule(Problem.of(**problem), Device.named(card))
    assert params.grouped
    assert params.tile_width == 8 * 32 * params.num_warps
    assert compiler("spill_bytes", problem, params, card=card) == 0


@pytest.mark.parametrize(("n", "c", "side"), [(192, 2336, 13), (96, 1824, 13), (32, 1624, 17)])
def test_many_columns_of_large_groups_do_not_spill_from_128_registers(compiler, n, c, side):
    problem = batch_norm("batch_norm", n, c, side) | {"layout": "contiguous"}
    params = schedule(Problem.of(**problem), H100)
    assert (params.grouped, params.register_limit) == (True, 128)
    assert params.tile_width == 8 * 32 * params.num_warps
    assert compiler("spill_bytes", problem, params, card="h100") == 0


@pytest.mark.parametrize("pins", [{"cooperative": False}, {"cooperative": True, "exchange_hops": 0}], ids=str)
def test_no_tile_goes_through_shared_memory_after_an_exchange(compiler, pins):
    problem = {"op": "batch_norm", "shape": (128, 64, 56, 56), "dtype": "float16"}
    params = schedule(Problem.of(**problem), H100, grid_splits=4, shared_tiles=0, **pins)
    state = Problem.of(**problem).state_size
    assert max(compiler("shared_stores", problem, params)) <= 4 * state


@settings(max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 25)) * 2)
@given(
    st.sampled_from(OPS),
    st.sampled_from([(4000, 24), (300, 3), (50_000, 58), (40, 6, 200), (3, 4096), (2**33, 8)]),
    st.sampled_from(list(ITEMSIZE)),
    st.integers(0, 2**32).map(Random),
)
def test_random_params_pass_tritons_own_compiler_stages(compiler, op, shape, dtype, random):
    dims = None if op.startswith(CHANNEL_NORMS) else random.randrange(len(shape))
    problem = {"op": op, "shape": shape, "dtype": dtype, "dims": dims}
    if op.startswith(CHANNEL_NORMS):
        problem["layout"] = random.choice(["contiguous", "channels_last"])
    if op.startswith("group_norm"):
        problem["groups"] = random.choice([n for n in (1, 2, 3, 8) if shape[1] % n == 0])
    compiler(
        "type_check", problem, random_params(random, Problem.of(**problem), H100, splits=(1, 2, 40, 130))
    )


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_kind_of_schedule_compiles_for_the_gpu(compiler, kind, monkeypatch):
    codes = []
    monkeypatch.setattr(KernelLauncher, "run", lambda self, *arguments: codes.extend(self.program.chain))
    with suppress(AssertionError):  # nothing runs, so the results are wrong
        kinds.run(kind)
    assert codes
    for program in codes:
        compiler.whole(program)


def test_a_cpu_tensor_needs_the_interpreter_and_the_error_says_so():
    script = "import torch; from schedulers import functional; functional.sum(torch.ones(4))"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "set TRITON_INTERPRET=1" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("shape", [(512, 50_257), (8, 21, 4096)], ids=str)
def test_cross_entropy_compiles_with_every_option(compiler, shape):
    kind, rest = loss_formulas.CrossEntropy(1 - len(shape), "mean", True, True), (1,) * (len(shape) - 2)
    rows, number = (shape[0], 1, *shape[2:]), TensorSpec((), "float32")
    tensors = {
        "x": TensorSpec(shape, "bfloat16"),
        "target": TensorSpec(rows, "int64"),
        "weight": TensorSpec((shape[1], *rest), "float32"),
        "normalizer": TensorSpec(rows, "float32"),
    }
    forward = plan(loss_formulas.cross_entropy(kind), tensors, 1, second_dims=(0, *range(2, len(shape))))
    tensors |= dict.fromkeys(("dy", "count", "mean_weight"), number)
    backward = plan(loss_formulas.cross_entropy_backward(kind), tensors, 1)
    assert forward.problem.passes == backward.problem.passes == 1
    for program in (*forward._program.chain, backward._program):
        compiler.whole(program)
