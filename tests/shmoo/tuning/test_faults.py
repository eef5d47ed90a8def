import errno
import json

import pytest

import shmoo
from heuristics import ReductionParams, candidates
from shmoo.pool import WorkerStartError
from shmoo.pool.failures import describe_exception
from shmoo.results.row import INPUTS, short_name
from shmoo.tuning import measurer
from tests.shmoo.pool.support import all_gone
from tests.shmoo.tuning.fake import MANY, SIZE, WORKLOAD
from tests.shmoo.tuning.fake_tasks import DEVICE

SPACE = candidates(WORKLOAD.problem(), DEVICE)


def test_every_fault_becomes_a_named_row_and_the_sweep_goes_on(fake, caplog):
    faults = {"1": "hang", "2": "illegal", "3": "abort", "4": "memory", "5": "wrong", "6": "raise"}
    fake.script(run=faults, build={"7": "abort"})
    result = fake.sweep(search="exhaustive", timeout=2)
    rows = [row for row in fake.rows() if row.final is None]
    expected = ["ok", "timeout", "illegal_address", "crashed", "out_of_memory", "wrong", "error", "crashed"]
    assert [row.status for row in rows[:8]] == expected
    assert "SIGABRT" in rows[3].message
    assert rows[7].message.startswith("while compiling")
    assert sum(row.status == "ok" for row in rows) > len(SPACE) / 2
    for row in rows[1:8]:
        assert row.time_us is None
        assert f"{short_name(row.params)}: {row.status}" in caplog.text
        assert f"shmoo rerun {row.id} --db {fake.db}" in caplog.text
    assert result.comparisons[0].problems[0].best not in SPACE[1:8]
    assert len(fake.log("handshake")) == 5
    assert all_gone(fake.pids())
    assert fake.sweep(search="exhaustive").new_rows == 0


def test_a_failing_pick_leaves_a_best_and_no_regret(fake):
    fake.script(run={"0": "wrong"})
    (result,) = fake.sweep().comparisons[0].problems
    assert (result.best_us, result.regret) == (10, None)


def test_a_failing_peer_does_not_spoil_the_final(fake):
    fake.script(run={"cudnn": "raise"})
    result = fake.sweep()
    assert result.statuses["error"] == 1
    assert set(result.comparisons[0].problems[0].peers_us) == {"aten", "torch.compile"}
    assert fake.sweep().new_rows == 0


def test_after_a_failed_final_each_finalist_is_timed_alone(fake, caplog):
    fake.script(final={"any": "memory"})
    (result,) = fake.sweep().comparisons[0].problems
    assert "the final failed" in caplog.text
    assert not result.interleaved
    assert result.ratios()["best_speedup"] == 3


def test_a_worker_that_can_never_start_ends_the_sweep_with_its_error(fake):
    fake.script(handshake={"any": "raise"}, devices=["0", "1"])
    with pytest.raises(WorkerStartError, match="planted failure"):
        fake.sweep()
    assert all_gone(fake.pids())


def test_a_worker_that_cannot_be_replaced_ends_the_sweep_and_keeps_its_rows(fake):
    fake.script(run={"1": "wait"})
    with fake.command() as process:
        fake.wait_for("measure", 2)
        fake.script(run={"2": "abort"}, handshake={"any": "raise"})
        fake.release()
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "could not start" in errors
    assert [row.status for row in fake.rows()] == ["ok", "ok", "crashed"]


def test_a_fault_of_the_host_ends_the_sweep_and_is_no_candidates_result(fake):
    fake.script(build={"any": "read-only"})
    with fake.command() as process:
        _, errors = process.communicate(timeout=60)
    (message,) = (line for line in errors.splitlines() if "/home/someone/.triton" in line)
    assert process.returncode == 1
    assert "TRITON_CACHE_DIR" in message
    assert fake.rows() == []
    fake.script(run={"cudnn": "read-only"})
    with pytest.raises(RuntimeError, match="Read-only file system"):
        fake.sweep()
    assert {row.status for row in fake.rows()} == {"ok"}
    fake.script()
    assert fake.sweep().comparisons[0].problems[0].peers_us["cudnn"] == 40


def test_a_real_compile_into_a_folder_that_cannot_be_made_is_the_hosts_fault(fake, monkeypatch):
    (fake.folder / "file").touch()  # unlike a permission, this stops root too
    monkeypatch.setenv("TRITON_CACHE_DIR", str(fake.folder / "file" / "cache"))
    monkeypatch.setattr(measurer, "BUILD", "shmoo.measure.building:build")
    with pytest.raises(RuntimeError, match=r"file/cache.*TRITON_CACHE_DIR"):
        fake.sweep()
    assert fake.rows() == []


@pytest.mark.parametrize(
    ("behind", "status"),
    [
        (OSError(errno.ENOSPC, "full"), "machine"),
        (RuntimeError("ptxas fatal : No space left on device"), "machine"),
        (RuntimeError("Failed to find C compiler. Please specify via CC"), "machine"),
        (FileNotFoundError(errno.ENOENT, "not in the cache"), "error"),
        (OSError("could not get source code"), "error"),
    ],
)
def test_which_exceptions_are_the_hosts_fault(behind, status):
    error = RuntimeError("compiling failed")
    error.__context__ = behind
    assert describe_exception(error)["status"] == status


@pytest.mark.parametrize("script", [{"build": {"any": "raise"}}, {"free_bytes": 1}])
def test_a_sweep_in_which_nothing_works_exits_with_1_and_is_tried_again(fake, script):
    fake.script(**script)
    with fake.command() as process:
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "no schedule worked" in errors
    fake.script()
    result = fake.sweep()
    assert (result.failed, set(result.statuses)) == (False, {"ok"})
    assert set(shmoo.compare(fake.db)[0].statuses) == {"ok"}
    assert fake.sweep().new_rows == 0


def test_a_size_too_large_for_the_card_is_skipped_by_name(fake, caplog):
    fake.script(free_bytes=1 << 30)
    result = fake.sweep([SIZE, (2048, 152, 56, 56)])
    assert list(result.skipped) == ["2048x152x56x56 forward"]
    assert "Skipped 2048x152x56x56 forward: it needs" in caplog.text
    assert len(result.comparisons[0].problems) == 1


def test_inputs_that_cannot_be_made_blame_no_candidate_and_are_tried_again(fake):
    fake.script(prepare={"any": "memory"})
    assert list(fake.sweep().skipped) == [str(WORKLOAD)]
    assert [(row.contender, row.status) for row in fake.rows()] == [(INPUTS, "out_of_memory")]
    assert shmoo.rerun(1, fake.db).status == "out_of_memory"
    fake.script()
    assert fake.sweep().comparisons[0].problems[0].regret == 1.2


def test_several_workers_share_the_problems_and_survive_crashes(fake):
    fake.script(devices=["2", "GPU-8d2f", "MIG-a1/2"], seconds=0.02, run={"3": "abort"})
    result = fake.sweep(MANY)
    assert {entry["device"] for entry in fake.log("measure")} == {"2", "GPU-8d2f", "MIG-a1/2"}
    assert sorted(entry["problem"] for entry in fake.log("final")) == sorted(
        {r.workload.key for r in fake.rows()}
    )
    assert len(result.comparisons[0].problems) == result.statuses["crashed"] == len(MANY)


def test_each_model_of_card_measures_every_problem_apart(fake):
    fake.script(devices=["0", "1", "2"], cards={"1": "Another card"})
    comparisons = fake.sweep(MANY[:2]).comparisons
    assert {c.environment.card: len(c.problems) for c in comparisons} == {
        "Made-up card": 2,
        "Another card": 2,
    }
    assert {row.station for row in fake.rows() if row.environment.card == "Another card"} == {"1"}


def test_dumps_hold_each_candidate_and_the_stage_that_failed(fake):
    fake.script(devices=["0", "1"], cards={"1": "Another card"}, run={"1": "illegal"}, build={"2": "raise"})
    fake.sweep(dump=fake.folder / "dump", search="exhaustive")
    for device in ("device_0", "device_1"):
        folders = [fake.folder / "dump" / device / WORKLOAD.key / short_name(params, "_") for params in SPACE]
        assert len(set(folders)) == len(SPACE)
        for folder, params in zip(folders, SPACE, strict=True):
            assert ReductionParams.from_dict(json.loads((folder / "params.json").read_text())) == params
        names = {"params.json", "kernel.py", "kernel.ptx", "resources.json", "result.json"}
        assert {path.name for path in folders[0].iterdir()} == names
        assert "illegal memory access" in (folders[1] / "run_error.txt").read_text()
        assert "planted failure" in (folders[2] / "compile_error.txt").read_text()


def test_a_dump_directory_that_cannot_be_written_is_refused_before_any_work(fake):
    (fake.folder / "file").touch()
    with pytest.raises(ValueError, match="cannot write dumps"):
        fake.sweep(dump=fake.folder / "file")
    assert fake.log() == []


def test_rerun_repeats_one_row_and_stores_nothing(fake):
    fake.script(run={"1": "illegal"})
    fake.sweep(timer="events")
    before = fake.rows()
    for row in (before[0], before[1], before[-1]):
        again = shmoo.rerun(row.id, fake.db)
        assert (again.contender, again.status, again.time_us) == (row.contender, row.status, row.time_us)
        assert again.environment == row.environment
    assert fake.rows() == before
    with pytest.raises(ValueError, match="no row with id 9999"):
        shmoo.rerun(9999, fake.db)
