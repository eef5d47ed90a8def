"""Every way for a task to end has its own status, and none harms the next task."""

import os
import signal

import pytest

from shmoo.pool import Outcome, Task, worker
from tests.shmoo.pool.support import all_gone, pids_in, task, worker_pid

TORCH_ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."


def raising(text, **arguments):
    return task("fail", text=text, **arguments)


@pytest.mark.parametrize(
    ("fault", "status", "cause", "replaced"),
    [
        (raising("bad value\nmore"), "error", "RuntimeError: bad value", False),
        (raising("CUDA error: invalid argument" + TORCH_ADVICE), "error", "invalid argument", False),
        (raising("out of resource: shared memory"), "error", "shared memory", False),
        (task("unserializable"), "error", "not JSON serializable", False),
        (Task("no_such_module:f", {}, 60), "error", "ModuleNotFoundError", False),
        (raising("CUDA error: an illegal memory access was encountered"), "illegal_address", "illegal", True),
        (raising("Triton Error [CUDA]: misaligned address"), "illegal_address", "misaligned", True),
        (task("fail_in_cleanup", text="an illegal memory access"), "illegal_address", "cleanup", True),
        (raising("CUDA error: an illegal instruction was encountered"), "error", "instruction", True),
        (raising("CUDA error: unspecified launch failure"), "error", "launch failure", True),
        (raising("CUDA error: device-side assert triggered"), "error", "assert", True),
        (raising("Triton Error [CUDA]: out of memory"), "out_of_memory", "out of memory", True),
        (raising("Tried to allocate 9 GiB", kind="torch"), "out_of_memory", "9 GiB", True),
        (raising("", kind="MemoryError"), "out_of_memory", "MemoryError", True),
        (task("die", how="segfault"), "crashed", "SIGSEGV", True),
        (task("die", how="abort"), "crashed", "SIGABRT", True),
        (task("die", how="exit"), "crashed", "code 3", True),
        (task("die", how="leave_fork"), "crashed", "SIGKILL", True),
        (task("hang", timeout=0.2), "timeout", "0.2 s", True),
    ],
)
def test_fault_is_named_and_contained(pool, fault, status, cause, replaced):
    station, neighbour = pool.stations
    before = station.info["pid"]
    outcome = station.run(fault)
    assert outcome.status == status
    assert cause in outcome.message.splitlines()[0]
    assert ("last words" in outcome.message) == (status == "crashed")
    after = worker_pid(station)
    assert (after != before) == replaced
    assert station.info["pid"] == after
    assert not replaced or all_gone([before])
    assert neighbour.info["pid"] == worker_pid(neighbour)


def test_large_values_make_the_round_trip(pool):
    value = {"text": "µ\n" * 500_000, "numbers": [1, 2.5, None, float("inf")]}
    assert pool.stations[0].run(task("echo", value=value)) == Outcome("ok", value)


def test_output_reaches_neither_the_channel_nor_the_terminal(capfd, pool):
    station = pool.stations[0]
    assert station.run(task("chatter")) == Outcome("ok", "")
    assert len(station.run(task("die", how="abort")).message) < 5000
    assert capfd.readouterr() == ("", "")


def test_long_errors_are_cut(pool):
    assert len(pool.stations[0].run(raising("x" * 1_000_000)).message) < 5000


def test_timeout_kills_grandchildren(pool, tmp_path):
    assert pool.stations[0].run(task("hang", timeout=2, folder=str(tmp_path))).status == "timeout"
    assert all_gone(pids_in(tmp_path, 2))


def test_slow_import_does_not_count_against_the_timeout(pool, tmp_path):
    (tmp_path / "slow_import.py").write_text("import time\ntime.sleep(1.5)\ndef f(): return 1")
    station = pool.stations[0]
    station.run(Task("site:addsitedir", {"sitedir": str(tmp_path)}, 60))
    assert station.run(Task("slow_import:f", {}, 1)) == Outcome("ok", 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_failure_while_idle_is_not_blamed_on_the_next_task(pool, monkeypatch, number):
    monkeypatch.setattr(worker, "RECEIPT_SECONDS", 1)
    station = pool.stations[0]
    before = station.info["pid"]
    os.kill(before, number)
    value = "x" * 1_000_000  # more than the channel holds, so that sending blocks too
    assert station.run(task("echo", value=value)) == Outcome("ok", value)
    assert all_gone([before])


def test_replacing_workers_leaks_no_descriptors(pool):
    station = pool.stations[0]
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(6):
        assert station.run(task("die", how="kill")).status == "crashed"
    assert len(os.listdir("/proc/self/fd")) <= before
