"""Sweeps of real kernels: on the GPU if there is one, and otherwise in the interpreter."""

import json

import pytest

import shmoo
from heuristics import candidates
from shmoo.results.row import short_name
from shmoo.results.store import read
from shmoo.tuning import measurer, search
from shmoo.workload import Workload
from tests.conftest import HAS_GPU
from tests.schedulers.support import CARD

PLANTED = "tests.shmoo.tuning.planted_tasks"


@pytest.mark.parametrize("where", ["anywhere", pytest.param("on the GPU", marks=pytest.mark.gpu)])
def test_planted_faults_are_named_and_the_other_rows_are_right(tmp_path, monkeypatch, where):
    if HAS_GPU and where == "anywhere":
        pytest.skip("its twin runs here")
    if HAS_GPU:  # the dump must come from this run's own compiles
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    workload = Workload("batch_norm", "float16", 8, 8, 7, 7)
    space = candidates(workload.problem(), CARD)[:6]
    monkeypatch.setattr(measurer, "TASKS", PLANTED)
    monkeypatch.setattr(measurer, "BUILD", f"{PLANTED}:build")
    for kind in (search.Exhaustive, search.Interpreted):
        monkeypatch.setattr(kind, "wanted", lambda self, times: iter(space))
    options = {"search": "exhaustive", "direction": "forward", "peers": False, "timeout": 10}
    result = shmoo.sweep([workload.shape], db=tmp_path / "db", dump=tmp_path, **options)

    rows = read(tmp_path / "db").rows
    illegal = "illegal_address" if HAS_GPU else "crashed"
    assert [row.status for row in rows[:6]] == ["ok", "timeout", illegal, "crashed", "wrong", "ok"]
    assert "unwritten" in rows[4].message
    assert [row.time_us is not None for row in rows[:6]] == [HAS_GPU, False, False, False, False, HAS_GPU]
    assert all(problem.best in (space[0], space[5]) for problem in result.comparisons[0].problems)
    assert len(result.comparisons[0].problems) == HAS_GPU
    folder = tmp_path / "device_0" / workload.key / short_name(space[0], "_")
    assert ".target sm_" in (folder / "kernel.ptx").read_text()
    assert json.loads((folder / "resources.json").read_text())[0]["registers"] > 0
