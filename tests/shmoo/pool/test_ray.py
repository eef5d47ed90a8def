"""The Ray pool, on real clusters. Starting one takes seconds, so each test covers several things."""

import os
import signal
import socket
import sys
import time

import pytest

from shmoo.pool import Outcome, PoolClosed, StationLost, WorkerStartError, open_ray_pool, ray_link
from shmoo.pool.parallel import in_background
from tests.shmoo.pool.ray_cluster import LOOPBACK_ONLY, Node, start_cluster
from tests.shmoo.pool.support import IDENTITY, PATIENCE, all_gone, pids_in, python, task, worker_pid

pytest.importorskip("ray")

# Stands for another job: it holds one GPU, then opens a pool beside its own connection.
OTHER_JOB = """
import signal, sys, ray
from shmoo.pool import open_ray_pool
ray.init(sys.argv[1], log_to_driver=False)
actor = ray.remote(num_gpus=1, num_cpus=0)(type("Holder", (), {"ping": lambda self: "held"})).remote()
print(ray.get(actor.ping.remote()), flush=True)
handler = signal.getsignal(signal.SIGTERM)
with open_ray_pool(sys.argv[1], sys.argv[2]) as pool:
    print(len(pool.stations), pool.stations[0].info["pid"], flush=True)
    input()
print(ray.get(actor.ping.remote()), handler is signal.getsignal(signal.SIGTERM), flush=True)
"""


def variable(station, name):
    return station.info["environment"].get(name)


def hang_everywhere(station, folder):
    """Block the worker and a compile process, queue more, and return the futures and the four pids."""
    folder.mkdir()
    hang = task("hang", folder=str(folder))
    futures = [in_background(station.run, hang), station.compile(hang), station.compile(hang)]
    return futures, pids_in(folder, 4)


def test_gpu_cluster_runs_tasks_and_survives_losses(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_link, "SILENCE_SECONDS", 10)
    nodes = Node(gpus=("GPU-8f6a", "MIG-77c1", "2")), Node(gpus=("5",))
    with start_cluster(*nodes) as cluster, open_ray_pool(cluster.address, IDENTITY) as pool:
        stations = {variable(station, "CUDA_VISIBLE_DEVICES"): station for station in pool.stations}
        assert sorted(stations) == ["2", "5", "GPU-8f6a", "MIG-77c1"]
        assert [station.name for station in pool.stations] == ["0", "1", "2", "3"]
        assert not any(variable(station, "TRITON_INTERPRET") for station in pool.stations)
        survivor = stations.pop("GPU-8f6a")
        assert (survivor.compile_processes, stations["5"].compile_processes) == (3, 1)

        assert survivor.run(task("hang", timeout=0.2)).status == "timeout"
        assert survivor.compile(task("die", how="abort")).result(PATIENCE).status == "crashed"
        assert worker_pid(survivor) == survivor.info["pid"]

        blocked = {token: hang_everywhere(station, tmp_path / token) for token, station in stations.items()}
        os.kill(stations["2"].info["parent"], signal.SIGSTOP)  # a frozen actor
        os.kill(stations["MIG-77c1"].info["parent"], signal.SIGKILL)  # a dead actor
        cluster.kill_node(1)
        for token, (futures, pids) in blocked.items():
            assert all(isinstance(future.exception(PATIENCE), StationLost) for future in futures)
            with pytest.raises(StationLost):
                stations[token].run(task("echo", value=1))
            assert all_gone(pids, seconds=15), token
        assert survivor.run(task("echo", value=1)) == Outcome("ok", 1)

        futures, pids = hang_everywhere(survivor, tmp_path / "survivor")
        start = time.monotonic()
        pool.close()
        assert time.monotonic() - start < 1
        assert all(isinstance(future.exception(PATIENCE), PoolClosed) for future in futures)
        assert all_gone(pids)


def test_cpu_cluster_has_an_interpreter_on_each_node_and_checks_the_install(tmp_path):
    with start_cluster(Node(), Node()) as cluster:
        with open_ray_pool(cluster.address, IDENTITY) as pool:
            assert sorted(variable(station, "TEST_NODE") for station in pool.stations) == ["0", "1"]
            assert all(variable(station, "TRITON_INTERPRET") == "1" for station in pool.stations)
        (tmp_path / "shmoo.py").write_text("raise ModuleNotFoundError('No module named shmoo')")
        cluster.add_node(Node(environment={"PYTHONPATH": str(tmp_path)}))
        with pytest.raises(WorkerStartError, match="installed on every node"):
            open_ray_pool(cluster.address, IDENTITY)


def test_gpus_taken_by_another_job_and_a_connection_of_the_callers():
    with (
        start_cluster(Node(gpus=("0", "1"))) as cluster,
        python("-c", OTHER_JOB, cluster.address, IDENTITY) as job,
    ):
        assert job.stdout.readline() == "held\n"
        stations, pid = map(int, job.stdout.readline().split())
        assert stations == 1
        with pytest.raises(WorkerStartError, match=r"all 2 GPUs .* are taken"):
            open_ray_pool(cluster.address, IDENTITY)
        output, errors = job.communicate("\n", PATIENCE)
        assert output == "held True\n"
        assert "using 1 of the Ray cluster's 2 devices" in errors
        assert all_gone([pid])


def test_wrong_address(monkeypatch):
    monkeypatch.setattr(ray_link, "CONNECT_SECONDS", 1)
    for name, value in LOOPBACK_ONLY.items():
        monkeypatch.setenv(name, value)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(WorkerStartError, match=r"cannot connect to Ray at 127\.0\.0\.1"):
            open_ray_pool(f"127.0.0.1:{unused.getsockname()[1]}", IDENTITY)


def test_ray_is_not_installed(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError('No module named ray')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(WorkerStartError, match="pip install"):
        open_ray_pool("127.0.0.1:0", IDENTITY)
