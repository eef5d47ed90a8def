"""What a launch hands to the driver, with a stand-in that reads it from memory as the driver would."""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import triton

from heuristics import Device, Problem, schedule
from schedulers.planning.source import named_program
from schedulers.runtime import driver, launch, packed
from schedulers.runtime.compiler import Unrunnable

H100 = Device.named("h100")
C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float, "fp64": ctypes.c_double}
SCRATCH, FLAGS = 1 << 40, 1 << 41
IN_LAUNCHES = ("layer_norm_backward", (64, 4096), {"grid_splits": 2, "cooperative": False})
MAILBOX = ("layer_norm", (4, 4096), {"grid_splits": 2, "clustered": False, "exchange_hops": 1})
CLUSTER = ("softmax", (4, 4096), {"grid_splits": 2, "clustered": True})


class Compiled:
    metadata = SimpleNamespace(
        shared=48, instrumentation_mode="", global_scratch_size=0, profile_scratch_size=0
    )

    def __init__(self, card, code):
        self.card, self.code = card, code

    def __getitem__(self, grid):
        def run(*values, stream):
            names = [argument.name for argument in self.code.arguments]
            self.card.by_triton.append((grid, stream, dict(zip(names, values[:-2], strict=True))))

        return run


class Card:
    def __init__(self, monkeypatch):
        self.launches, self.by_triton, self.held, self.statuses = [], [], [], []
        self.stream, self.meanwhile = 77, []
        for module, name, value in [
            (launch, "INTERPRETED", False),
            (launch, "current_device", lambda: None),
            (torch.cuda, "device", lambda device: nullcontext()),
            (driver, "attach_thread", lambda device: None),
            (driver, "load", lambda code, *_: driver.Loaded(Compiled(self, code), code, 32)),
            (driver.cuda, "cuGetErrorString", lambda status: (0, status)),
            (packed, "probe_device", lambda device: H100),
            (packed, "launch_kernel", self.launch),
            (packed, "current_stream", lambda device: self.stream),
            (packed, "allocate_bytes", lambda size, stream: self.held.append(SCRATCH) or SCRATCH),
            (packed, "free_bytes", self.held.remove),
            (packed, "flags_for", lambda device, stream, *_: FLAGS + 128 * stream),
        ]:
            monkeypatch.setattr(module, name, value)

    def launch(self, config, code, table, extra):
        while self.meanwhile:
            self.meanwhile.pop()()
        addresses = (ctypes.c_uint64 * (len(code.arguments) + 2)).from_address(table)
        assert [ctypes.c_uint64.from_address(address).value for address in addresses[-2:]] == [0, 0]
        values = {
            argument.name: C_TYPES.get(argument.type, ctypes.c_uint64).from_address(address).value
            for argument, address in zip(code.arguments, addresses, strict=False)
        }
        self.launches.append(
            SimpleNamespace(code=code, config=config, stream=int(config.hStream), values=values)
        )
        return (self.statuses.pop(0) if self.statuses else 0,)


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


def prepared(op, shape, pins):
    problem = Problem.of(op, shape, "float32")
    program = named_program(problem, H100, schedule(problem, H100, **pins))
    launcher = launch.Launcher(program, torch.device("cpu"))

    def run(eps=0.25):
        tensors = {operand.name: torch.empty(1) for operand in problem.operands}
        launcher(tensors, {"eps": eps})
        return tensors

    return program, run


def test_every_launch_gets_the_arguments_that_its_kernel_was_compiled_for(card):
    program, run = prepared(*IN_LAUNCHES)
    tensors, steps = run(), [program, program, program.tails[0]]
    assert [each.code for each in card.launches] == [step.code for step in steps]
    for each, step in zip(card.launches, steps, strict=True):
        config, values = each.config, list(each.values.values())
        assert (config.gridDimX, config.gridDimY, config.gridDimZ) == (*step.grid, 1)
        assert (config.blockDimX, config.sharedMemBytes, each.stream) == (32 * step.code.num_warps, 48, 77)
        assert tuple(values[-len(step.sizes) :]) == step.sizes
        assert values[len(step.tensors) + 3] == 1 / 4096
        for name in tensors.keys() & step.tensors:
            assert each.values[f"{name}_ptr"] == tensors[name].data_ptr()
    start = SCRATCH
    for buffer in program.partials:
        assert {each.values[f"{buffer.name}_ptr"] for each in card.launches} == {start}
        start += buffer.padded_bytes
    assert (card.launches[0].values["workspace"], card.held) == (start, [])


def test_a_later_call_has_its_own_tensors_numbers_stream_and_salt(card):
    _, run = prepared(*MAILBOX)
    first = run()
    card.stream = 5
    second = run(eps=1e300)
    assert [(each.values["x_ptr"], each.values["eps_value"], each.stream) for each in card.launches] == [
        (first["x"].data_ptr(), 0.25, 77),
        (second["x"].data_ptr(), math.inf, 5),
    ]
    assert [each.values["flags"] for each in card.launches] == [FLAGS + 128 * 77, FLAGS + 128 * 5]
    assert len({each.values["salt"] for each in card.launches} - {0}) == 2


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        (IN_LAUNCHES, ["PROGRAMMATIC_STREAM_SERIALIZATION"]),
        (MAILBOX, ["COOPERATIVE"]),
        (CLUSTER, ["CLUSTER_DIMENSION", "CLUSTER_SCHEDULING_POLICY_PREFERENCE"]),
    ],
)
def test_blocks_that_wait_are_launched_together(card, kind, wanted):
    prepared(*kind)[1]()
    config = card.launches[0].config
    found = {each.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): each.value for each in config.attrs}
    assert (list(found), config.numAttrs) == (wanted, len(wanted))
    assert kind is not MAILBOX or found["COOPERATIVE"].cooperative == 1
    assert kind is not CLUSTER or found["CLUSTER_DIMENSION"].clusterDim.x == 2


def test_another_thread_may_launch_while_the_driver_reads_the_arguments(card):
    _, run = prepared(*MAILBOX)
    with ThreadPoolExecutor(1) as other:
        card.meanwhile.append(lambda: other.submit(run, 2.0).result())
        run(3.0)
    assert [each.values["eps_value"] for each in card.launches] == [2.0, 3.0]


def test_with_no_shared_flags_a_launch_has_zeroed_ones_and_a_zeroed_mailbox(card, monkeypatch):
    made, zeros = [], torch.zeros
    monkeypatch.setattr(packed, "flags_for", lambda *_: None)
    monkeypatch.setattr(
        torch, "zeros", lambda *given, **named: made.append(zeros(*given, **named)) or made[-1]
    )
    program, run = prepared(*MAILBOX)
    run()
    sizes, values = {tensor.data_ptr(): tensor.nbytes for tensor in made}, card.launches[0].values
    assert sizes == {values["flags"]: 4 * program.flag_words, values["workspace"]: program.workspace_bytes}


@pytest.mark.parametrize(
    ("statuses", "error"),
    [
        ([b"too many blocks"], Unrunnable),
        ([0, b"too many blocks"], RuntimeError),
        ([b"an illegal access"], RuntimeError),
    ],
)
def test_only_a_refusal_of_the_first_launch_lets_another_schedule_try(card, statuses, error):
    card.statuses += statuses
    with pytest.raises(error, match=statuses[-1].decode()):
        prepared(*IN_LAUNCHES)[1]()
    assert card.held == []


def test_triton_launches_while_a_profiler_listens(card):
    (program, run), hook = prepared(*CLUSTER), triton.knobs.runtime.launch_enter_hook
    hook.add(print)
    try:
        tensors = run()
    finally:
        hook.remove(print)
    run()
    ((grid, stream, values),), (direct,) = card.by_triton, card.launches
    assert (grid, stream) == ((program.grid[0] // 2, program.grid[1], 1), 77)
    assert values == direct.values | {f"{name}_ptr": tensor.data_ptr() for name, tensor in tensors.items()}
