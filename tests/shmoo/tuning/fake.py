"""Sweeps on made-up cards, with the real pool, driver and store. As a module, it is the `shmoo` command."""

import json
import os
from pathlib import Path

import pytest

import shmoo
from shmoo.pool import open_local_pool
from shmoo.results.store import read
from shmoo.tuning import measurer, session
from shmoo.workload import Workload
from tests.shmoo.pool.support import eventually, python

TASKS = "tests.shmoo.tuning.fake_tasks"
SIZE = (64, 72, 14, 14)
WORKLOAD = Workload("batch_norm", "float16", *SIZE)
MANY = [(64, c, 14, 14) for c in (24, 40, 48, 56, 72, 152)]


def _open_pool(handshake, cpu_workers, launcher):
    devices = json.loads(Path(os.environ["FAKE"], "script.json").read_text()).get("devices", ["0"])
    return open_local_pool(handshake, devices=devices, compile_processes=1, launcher=launcher)


def install(patch=setattr):
    patch(measurer, "TASKS", TASKS)
    patch(measurer, "BUILD", f"{TASKS}:build")
    patch(session, "open_local_pool", _open_pool)


class Fake:
    def __init__(self, folder):
        self.folder, self.db = folder, folder / "results.sqlite"
        self.script()

    def script(self, **entries):
        (self.folder / "draft").write_text(json.dumps(entries))
        (self.folder / "draft").replace(self.folder / "script.json")

    def sweep(self, sizes=(SIZE,), **settings):
        return shmoo.sweep(sizes, db=self.db, **{"direction": "forward"} | settings)

    def command(self, *arguments, sizes=(SIZE,)):
        """`shmoo sweep` in a process of its own."""
        shapes = self.folder / f"sizes{hash(tuple(sizes))}.csv"
        shapes.write_text("N,C,H,W\n" + "".join(f"{n},{c},{h},{w}\n" for n, c, h, w in sizes))
        options = ("--shapes", shapes, "--db", self.db, "--direction", "forward")
        return python("-m", __name__, "sweep", *options, *arguments)

    def rows(self):
        return read(self.db).rows

    def log(self, task=None):
        path = self.folder / "log"
        entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [entry for entry in entries if task in (None, entry["task"])]

    def wait_for(self, task, count=1):
        assert eventually(lambda: len(self.log(task)) >= count)

    def release(self):
        (self.folder / "go").touch()

    def pids(self):
        return {entry["pid"] for entry in self.log()}


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE", str(tmp_path))
    monkeypatch.setenv("REDUCTION_SCHEDULERS_HOME", str(tmp_path / "home"))
    install(monkeypatch.setattr)
    return Fake(tmp_path)


if __name__ == "__main__":
    from shmoo.cli import main

    install()
    main()
