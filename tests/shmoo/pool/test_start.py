"""Opening a pool, from the kinds of program that people open it from."""

import signal

import pytest

from shmoo.pool import WorkerStartError, open_local_pool, worker
from shmoo.pool.parallel import in_background
from tests.shmoo.pool.support import IDENTITY, PATIENCE, SCRIPTED, all_gone, pids_in, python, task, worker_pid

PROGRAM = f"""
import sys
from shmoo.pool import Task, open_local_pool
with open_local_pool({IDENTITY!r}, devices=[]) as pool:
    outcome = pool.stations[0].run(Task(sys.argv[1], {{}}, 60))
print(outcome.value or outcome.message, "torch" in sys.modules, "ray" in sys.modules)
"""


def test_stations_start_in_parallel(behaviour, starts):
    behaviour.write_text("meet three")
    with open_local_pool(SCRIPTED, devices=[], cpu_workers=3) as pool:
        assert [station.name for station in pool.stations] == ["0", "1", "2"]
        assert {station.info["pid"] for station in pool.stations} == set(pids_in(starts))
    assert len(pids_in(starts)) == 3


def test_a_death_at_start_is_retried(behaviour, starts):
    behaviour.write_text("die once")
    with open_local_pool(SCRIPTED, devices=[]) as pool:
        assert worker_pid(pool.stations[0]) in pids_in(starts, 2)


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "no such card"), ("die", "SIGABRT"), ("hang", "no answer")]
)
def test_a_worker_that_never_starts(behaviour, starts, monkeypatch, fault, cause):
    if fault == "hang":
        monkeypatch.setattr(worker, "START_SECONDS", 0.5)
    behaviour.write_text(fault)
    with pytest.raises(WorkerStartError, match=cause):
        open_local_pool(SCRIPTED, devices=["2", "3"])
    assert all_gone(pids_in(starts))


def test_a_replacement_that_never_starts(behaviour, starts):
    with open_local_pool(SCRIPTED, devices=["7"]) as pool:
        behaviour.write_text("die")
        assert pool.stations[0].run(task("die", how="abort")).status == "crashed"
        with pytest.raises(WorkerStartError, match=r"device 7.*SIGABRT"):
            pool.stations[0].run(task("identity"))
    assert len(pids_in(starts)) == 1 + worker.START_TRIES


def test_ctrl_c_while_opening_leaves_no_child(behaviour, starts):
    behaviour.write_text("hang")
    program = f"""
import signal
from shmoo.pool import open_local_pool
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    open_local_pool({SCRIPTED!r}, devices=[], cpu_workers=2)
except KeyboardInterrupt:
    input("interrupted\\n")
"""
    with python("-c", program) as parent:
        pids = pids_in(starts, 2)
        parent.send_signal(signal.SIGINT)
        assert parent.stdout.readline() == "interrupted\n"
        assert all_gone(pids)


def test_workers_outlive_the_thread_that_opened_the_pool():
    with in_background(lambda devices: open_local_pool(IDENTITY, devices=devices), []).result(
        PATIENCE
    ) as pool:
        station = pool.stations[0]
        before = station.info["pid"]
        assert station.run(task("sleep", seconds=0.2)).status == "ok"
        assert worker_pid(station) == before


def test_unguarded_script_beside_its_own_module_in_a_cluttered_directory(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/script.py").write_text(PROGRAM)
    (tmp_path / "project/mine.py").write_text("import random\ndef answer(): return 42")
    for stray in ("random.py", "json.py", "shmoo.py"):
        (tmp_path / stray).write_text("raise SystemExit('shadowed')")
    with python("project/script.py", "mine:answer", cwd=tmp_path) as parent:
        assert parent.communicate(timeout=PATIENCE) == ("42 False False\n", "")


def test_python_dash_c_finds_modules_in_its_directory(tmp_path):
    (tmp_path / "mine.py").write_text("def answer(): print('noise'); return 42")
    with python("-c", PROGRAM, "mine:answer", cwd=tmp_path) as parent:
        assert parent.communicate(timeout=PATIENCE) == ("42 False False\n", "")


@pytest.mark.parametrize(
    "options", [{"cpu_workers": 0}, {"compile_processes": 0}, {"devices": "0,1"}, {"devices": [""]}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match="must be"):
        open_local_pool(IDENTITY, **options)
