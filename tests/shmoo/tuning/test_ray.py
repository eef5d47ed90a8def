"""Whole sweeps on a real Ray cluster on loopback."""

from concurrent.futures import ThreadPoolExecutor

import shmoo
from tests.shmoo.pool.ray_cluster import Node, start_cluster
from tests.shmoo.pool.support import all_gone, eventually
from tests.shmoo.tuning.fake import MANY


def test_a_lost_nodes_work_is_queued_again(fake, caplog):
    fake.script(run={"2": "wait"})
    with start_cluster(Node(gpus=("0", "1")), Node(gpus=("0",))) as cluster, ThreadPoolExecutor(1) as thread:
        sweep = thread.submit(fake.sweep, MANY[:4], ray=cluster.address, budget=300)
        busy = eventually(lambda: len(fake.log("measure")) == 9 or sweep.done(), seconds=200)
        cluster.kill_node(1)
        assert all_gone([entry["pid"] for entry in fake.log("measure") if entry["node"] == "1"], seconds=60)
        fake.release()
        result = sweep.result()
    assert busy
    assert {(e["node"], e["device"]) for e in fake.log("measure")} == {("0", "0"), ("0", "1"), ("1", "0")}
    assert "queued again" in caplog.text
    assert result.unfinished == []
    assert set(result.statuses) == {"ok"}
    assert [problem.regret for problem in shmoo.compare(fake.db)[0].problems if problem.interleaved] == [
        problem.regret for problem in result.comparisons[0].problems
    ]
    assert len(result.comparisons[0].problems) == 4
    searched = [(row.workload, row.contender) for row in fake.rows() if row.final is None]
    assert len(searched) == len(set(searched))
