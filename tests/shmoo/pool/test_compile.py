"""Compile processes: their order, their number and their faults."""

import os
import time

import pytest

from shmoo.pool import cores, open_local_pool
from tests.shmoo.pool.support import IDENTITY, PATIENCE, eventually, pids_in, task


def test_urgent_tasks_go_first_and_queued_ones_can_be_cancelled(pool, tmp_path):
    first, second = pool.stations
    blocker = first.compile(task("wait_for_file", path=str(tmp_path / "go")))
    assert eventually(blocker.running)
    ordinary = [first.compile(task("sleep", timeout=1, seconds=0)) for _ in range(2)]
    cancelled = second.compile(task("hang"))
    urgent = [second.compile(task("sleep", seconds=0), urgent=True) for _ in range(2)]
    assert cancelled.cancel()
    time.sleep(1.1)  # time in the queue does not count
    (tmp_path / "go").touch()
    times = [future.result(PATIENCE).value for future in urgent + ordinary]
    assert times == sorted(times)
    assert first.compile(task("identity")).result(PATIENCE).value["pid"] == blocker.result().value


def test_faults_cost_only_their_own_task(pool):
    good = task("echo", value=1)
    tasks = [good, task("hang", timeout=0.2), task("die", how="abort"), task("fail", text="no"), good]
    futures = [pool.stations[0].compile(each) for each in tasks]
    assert [future.result(PATIENCE).status for future in futures] == [
        "ok",
        "timeout",
        "crashed",
        "error",
        "ok",
    ]


def test_processes_start_on_demand_up_to_the_limit(tmp_path):
    with open_local_pool(IDENTITY, devices=[], cpu_workers=2, compile_processes=3) as pool:
        in_turn = [station.compile(task("identity")).result(PATIENCE) for station in pool.stations * 2]
        assert len({outcome.value["pid"] for outcome in in_turn}) == 1
        futures = [station.compile(task("hang", folder=str(tmp_path))) for station in pool.stations * 3]
        assert len(pids_in(tmp_path, 6)) == 6  # three processes, and a grandchild of each
        assert sum(future.running() for future in futures) == 3


def test_environment(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with open_local_pool(IDENTITY, devices=["2", "GPU-8f6a"]) as pool:
        seen = pool.stations[1].compile(task("identity")).result(PATIENCE).value
    variables = seen["environment"]
    assert variables["CUDA_VISIBLE_DEVICES"] == "2,GPU-8f6a"
    assert variables["OMP_NUM_THREADS"] == variables["TORCHINDUCTOR_COMPILE_THREADS"] == "1"
    assert "TRITON_INTERPRET" not in variables
    assert seen["nice"] > os.nice(0) or seen["nice"] == 19


@pytest.mark.parametrize(
    ("stations", "available", "variables", "expected"),
    [
        (1, 16, {}, 15),
        (8, 32, {}, 24),
        (8, 2, {}, 1),
        (1, 256, {}, cores.MAX_COMPILE_PROCESSES),
        (1, 65, {"LOCAL_WORLD_SIZE": "8", "SLURM_NTASKS_PER_NODE": "1"}, 8),
        (1, 65, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16),
        (1, 65, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 8),
        (1, 16, {"LOCAL_WORLD_SIZE": "0", "MPI_LOCALNRANKS": "many"}, 15),
    ],
)
def test_cores_are_shared_out(monkeypatch, stations, available, variables, expected):
    for name in cores.RANKS_ON_HOST:
        monkeypatch.setenv(name, variables.get(name, ""))
    assert cores.compile_process_count(stations, available) == expected


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/outside", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_container_quota(tmp_path, monkeypatch, group, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    tree = {"proc/self/cgroup": group} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.usable_cores(tmp_path) == expected
