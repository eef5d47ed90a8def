"""What the interpreter cannot show: blocks that really wait, graphs, streams and sizes of gigabytes."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from heuristics import Device, schedule
from schedulers import functional, probe_device
from schedulers.measuring.garbage import collector_paused
from schedulers.planning.source import named_program
from schedulers.runtime import flags
from schedulers.runtime.compiler import Unrunnable
from schedulers.runtime.launch import Launcher
from shmoo import Size
from shmoo.measure.case import Case
from shmoo.workload import DIRECTIONS, Workload, workloads
from tests.schedulers import kinds
from tests.schedulers.support import CARD, assert_close, channels_last, check_batch_norm, problem_for, randn
from tests.schedulers.test_batch_norm import pinned

pytestmark = pytest.mark.gpu

KINDS = ["split sum", "barrier", "one hop", "two hops", "groups", "rows in waves"]
KINDS += ["a cluster", "clusters in waves"] * CARD.has_clusters


def kernel(kind, x):
    """A call whose blocks exchange partial results."""
    if kind == "split sum":
        params = schedule(problem_for("sum", x, 0), CARD, grid_splits=8)
        return lambda: functional.sum(x, 0, params=params)
    if kind == "groups":
        images = x.view(4, 32, 32, -1).permute(0, 3, 1, 2)
        problem = problem_for("group_norm", images, groups=2)
        params = schedule(problem, CARD, grouped=True, grid_splits=4, tile_width=32, cooperative=True)
        return lambda: functional.group_norm(images, 2, params=params)
    waiting = {"cooperative": True, "clustered": "cluster" in kind}
    if kind.endswith("in waves"):
        rows, pins = x.view(32, -1), {"grid_splits": 4, "tile_width": 512, "entrances": 4}
        params = schedule(problem_for("softmax", rows), CARD, **waiting, **pins)
        return lambda: functional.softmax(rows, 1, params=params)
    hops = {"barrier": 0, "two hops": 2}.get(kind, 1)
    pins = waiting | {"grid_splits": 8, "tile_width": 32, "exchange_hops": hops}
    params = schedule(problem_for("batch_norm", x), CARD, **pins)
    return lambda: functional.batch_norm(x, None, None, training=True, params=params)


def captured(call, repeats=1):
    call()
    graph = torch.cuda.CUDAGraph()
    with collector_paused(), torch.cuda.graph(graph):
        outputs = [call() for _ in range(repeats)]
    return graph, outputs


def test_the_probe_agrees_with_torch_and_with_the_built_in_card():
    card, reported = probe_device(), torch.cuda.get_device_properties(0)
    assert (card.name, card.sm_count) == (reported.name, reported.multi_processor_count)
    if card.compute_capability == (9, 0):
        varying = ("name", "sm_count", "l2_bytes", "dram_bandwidth")
        assert card == replace(Device.named("h100"), **{name: getattr(card, name) for name in varying})
        assert 2e12 <= card.dram_bandwidth <= 5e12


@pytest.mark.parametrize("hops", [0, 1, 2])
@pytest.mark.parametrize("pins", [{}, {"entrances": 3, "tile_width": 32}, {"flip_grid": True}], ids=str)
def test_a_full_cooperative_grid(hops, pins):
    x = channels_last(64, 72, 28, 28) + 2
    first, second = (
        check_batch_norm(x, **pinned(x, cooperative=True, exchange_hops=hops, **pins)) for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("op", ["batch_norm", "batch_norm_backward"])
def test_the_largest_timm_size(op):
    workload = Workload(op, "float16", 256, 368, 112, 112)
    assert workload.tensor_bytes > 2**31
    case = Case(workload, torch.device("cuda", 0), sets=1)
    assert case.check_call(case.calls(schedule(workload.problem(), CARD))[0]) is None
    del case
    torch.cuda.empty_cache()


FULL_SIZE = [
    Size(16_384, 768, op="layer_norm"),
    Size(2048, 8192, op="rms_norm"),
    Size(256, 131_072, op="layer_norm"),
    Size(25_216, 197, op="softmax"),
    Size(8192, 4096, op="log_softmax", dims=(0,)),
    Size(128, 72, 56, 56),
    Size(64, 256, 56, 56, layout="contiguous"),
    Size(128, 2048, 7, 7, layout="contiguous"),
    Size(16, 320, 64, 64, op="group_norm", groups=32),
    Size(8, 2560, 8, 8, op="group_norm", groups=32),
    Size(16, 320, 64, 64, op="group_norm", groups=32, layout="contiguous"),
    Size(8, 64, 128, 128, op="instance_norm"),
    Size(2**24, 2, op="argmax", dims=(0,)),
    Size(4096, 4096, op="logsumexp"),
]


@pytest.mark.parametrize("workload", workloads(FULL_SIZE, DIRECTIONS, None), ids=str)
def test_a_pick_that_fills_the_card_is_right_and_repeats_its_bits(workload):
    case = Case(workload, torch.device("cuda", 0), sets=1)
    (call,), (tensors,) = case.calls(schedule(workload.problem(), CARD)), case.sets
    assert case.check_call(call) is None
    first = {name: tensors[name].clone() for name in case.fusion.outputs}
    for _ in range(20):
        case.restore()
        call()
        assert all(torch.equal(tensors[name], result) for name, result in first.items())


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_kind_of_schedule_is_right_and_repeats_its_bits(kind):
    first, _ = kinds.run(kind)
    for _ in range(10):
        assert all(map(torch.equal, first, kinds.run(kind)[0]))


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("share", range(4))
def test_memcheck_is_clean_on_every_kind_of_schedule(share):
    names = list(kinds.KINDS)[share::4]
    # cuda.bindings asks the driver for every function that it knows, and an older driver refuses some.
    options = ["--error-exitcode=1", "--report-api-errors=no"]
    command = ["compute-sanitizer", *options, sys.executable, "-m", kinds.__name__, *names]
    # torch's allocator would hide an overrun inside one of its large blocks.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this GPU's driver or sandbox")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (result.stdout.count("ran "), result.stdout.count("ERROR SUMMARY: 0 errors")) == (len(names), 1)


def test_more_than_2_to_the_31_elements_with_a_marked_last_row():
    x = torch.zeros(2**25 + 3, 72, dtype=torch.float16, device="cuda")
    x[-1] = marks = torch.arange(1, 73, device="cuda")
    assert functional.sum(x, 0).tolist() == marks.tolist()
    assert functional.sum(x, 1)[-2:].tolist() == [0, 2628]
    assert functional.argmax(x).item() == x.numel() - 1
    assert functional.argmax(x, 0).tolist() == [len(x) - 1] * 72
    assert_close(functional.layer_norm(x, (72,))[-1], torch.layer_norm(marks.double(), (72,)))
    y, mean = functional.batch_norm(x, None, None, training=True), marks.double() / len(x)
    expected = (marks - mean) / (mean * marks - mean**2 + 1e-5).sqrt()
    torch.testing.assert_close(y[-1].double(), expected, rtol=2e-3, atol=0)
    del x, y
    torch.cuda.empty_cache()


@pytest.mark.parametrize("tiles", [65_535, 65_536, 65_537])
@pytest.mark.parametrize("flip_grid", [False, True])
def test_grid_limits(tiles, flip_grid):
    x = randn(tiles, 128)
    pins = {"flip_grid": flip_grid, "tile_width": 64, "vectorize_factor": 2, "num_warps": 1, "grid_splits": 2}
    assert_close(
        functional.sum(x, 1, params=schedule(problem_for("sum", x, 1), CARD, rows_per_thread=1, **pins)),
        x.double().sum(1),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("arena", ["has room", "is full"])
def test_a_thousand_replays_follow_their_changing_input(kind, arena, monkeypatch):
    inputs = [randn(4096, 96, seed=seed) + seed for seed in range(3)]
    expected = [kernel(kind, x)() for x in inputs]
    if arena == "is full":
        monkeypatch.setattr(flags, "_take", lambda device, words: None)
    x = torch.empty_like(inputs[0])
    graph, (output,) = captured(kernel(kind, x))
    wrong = torch.zeros((), dtype=torch.bool, device="cuda")
    for replay in range(1000):
        x.copy_(inputs[replay % 3])
        graph.replay()
        wrong |= (output != expected[replay % 3]).any()
    assert not wrong


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("graphs", [False, True])
def test_two_streams_at_once(kind, graphs):
    calls = [kernel(kind, randn(4096, 96, seed=seed) + seed) for seed in range(2)]
    expected = [call() for call in calls]
    # Both are captured on one stream, and replayed on two.
    replays = [captured(call, repeats=20) for call in calls] if graphs else []
    outputs, streams = [[], []], [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # lets the launches pile up, so that they overlap
    for _ in range(30):
        for side, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if graphs:
                    replays[side][0].replay()
                outputs[side].append(torch.stack(replays[side][1]) if graphs else calls[side]())
    torch.cuda.synchronize()
    assert all((output == expected[side]).all() for side in (0, 1) for output in outputs[side])


def test_schedules_take_turns():
    calls = [kernel(kind, randn(4096, width)) for kind in KINDS for width in (32, 96)]
    expected = [call() for call in calls]
    for _ in range(50):
        assert all(torch.equal(call(), output) for call, output in zip(calls, expected, strict=True))


def test_a_grid_that_cannot_be_resident_is_refused_before_launch():
    x = randn(400_000, 32)
    problem, giant = problem_for("batch_norm", x), replace(CARD, sm_count=100_000)
    params = schedule(problem, giant, grid_splits=20_000, cooperative=True)
    with pytest.raises(ValueError, match="resident blocks"):
        functional.batch_norm(x, None, None, training=True, params=params)
    with pytest.raises(Unrunnable):
        Launcher(named_program(problem, giant, params), x.device)


def test_autocast_gives_torchs_types():
    x, weight = channels_last(8, 24, 7, 7, dtype=torch.bfloat16), randn(24)
    with torch.autocast("cuda", torch.bfloat16):
        assert functional.sum(x).dtype == torch.sum(x).dtype
        assert functional.var_mean(x)[0].dtype == torch.var_mean(x)[0].dtype
        assert functional.batch_norm(x, None, None, weight, training=True).dtype == x.dtype


def test_a_tensor_on_another_card_runs_there():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = randn(4096, 96).to("cuda:1")
    assert_close(functional.sum(x, 0), x.double().sum(0))
    assert torch.cuda.current_device() == 0
