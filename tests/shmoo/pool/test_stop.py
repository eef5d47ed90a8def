"""However the parent stops, it stops promptly and leaves nothing behind."""

import os
import signal
import time

import pytest

from shmoo.pool import Outcome, PoolClosed
from shmoo.pool.parallel import in_background, map_in_parallel
from tests.shmoo.pool.support import PATIENCE, all_gone, pids_in, python, task

PRELUDE = """
import os, signal, sys, threading, time
from shmoo.pool import *
from tests.shmoo.pool.support import IDENTITY, task, worker_pid
signal.signal(signal.SIGINT, signal.default_int_handler)
pool = open_local_pool(IDENTITY, devices=[], cpu_workers=2)
first, second = pool.stations
hang = task("hang", folder=sys.argv[1])
"""
BUSY = """
first.compile(hang)
for station in pool.stations:
    threading.Thread(target=station.run, args=[hang], daemon=True).start()
input()
"""


def test_close_ends_everything_at_once(pool, tmp_path):
    hang = task("hang", folder=str(tmp_path))
    station = pool.stations[0]
    futures = [in_background(each.run, hang) for each in pool.stations]
    futures += [station.compile(hang) for _ in range(3)]
    pids = pids_in(tmp_path, 6)
    os.kill(station.info["pid"], signal.SIGSTOP)
    start = time.monotonic()
    map_in_parallel(lambda _: pool.close(), range(3))
    assert time.monotonic() - start < 1
    futures += [in_background(station.run, hang), station.compile(hang)]
    assert all(isinstance(future.exception(5), PoolClosed) for future in futures)
    assert all_gone(pids)


@pytest.mark.parametrize(
    "fork", ["", "if os.fork() == 0: os.read(0, 1); os._exit(0)"], ids=["alone", "forked"]
)
def test_sigkill_of_the_parent_leaves_no_orphan(tmp_path, fork):
    with python("-c", PRELUDE + fork + BUSY, tmp_path) as parent:
        pids = pids_in(tmp_path, 6)
        parent.kill()
        assert all_gone(pids)


def test_exit_without_close_neither_hangs_nor_leaves_an_orphan(tmp_path):
    with python("-c", PRELUDE + BUSY, tmp_path) as parent:
        pids = pids_in(tmp_path, 6)
        assert parent.communicate("\n", PATIENCE) == ("", "")
        assert all_gone(pids)


def test_ctrl_c_spares_idle_workers_and_the_pool_stays_usable(tmp_path):
    program = """
before = worker_pid(second)
try:
    first.run(hang)
except KeyboardInterrupt:
    print(first.run(task("echo", value=1)), worker_pid(second) == before)
"""
    with python("-c", PRELUDE + program, tmp_path) as parent:
        pids_in(tmp_path, 2)
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        assert parent.communicate(timeout=PATIENCE) == (f"{Outcome('ok', 1)} True\n", "")


def test_close_from_a_signal_handler(tmp_path):
    program = "signal.signal(signal.SIGTERM, lambda *_: pool.close()); first.run(hang)"
    with python("-c", PRELUDE + program, tmp_path) as parent:
        pids = pids_in(tmp_path, 2)
        parent.terminate()
        assert parent.communicate(timeout=PATIENCE)[1].endswith("PoolClosed: the pool is closed\n")
        assert all_gone(pids)
