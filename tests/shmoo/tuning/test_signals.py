"""Real signals, sent to a real `shmoo sweep`."""

import os
import signal
import time
from contextlib import ExitStack

import pytest

from tests.shmoo.pool.support import PATIENCE, all_gone, eventually, python
from tests.shmoo.tuning.fake import MANY, SIZE

PROMISED_SECONDS = 2


def read_until(stream, text):
    assert any(text in line for line in stream)


def assert_no_candidate_was_measured_twice(fake):
    rows = [(row.workload, row.contender) for row in fake.rows() if row.final is None]
    assert len(rows) == len(set(rows))


def test_the_first_sigint_finishes_what_is_in_flight_and_the_same_command_resumes(fake):
    fake.script(devices=["0", "1"], run={"2": "wait"})
    with fake.command(sizes=MANY[:2]) as process:
        fake.wait_for("measure", 6)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        read_until(process.stderr, "Finishing the measurements in flight")
        fake.release()
        output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 130
    assert [row.status for row in fake.rows()] == ["ok"] * 6
    assert "best so far" in output
    assert errors.count("Best so far for") == 2
    assert all_gone(fake.pids())

    with fake.command(sizes=MANY[:2]) as process:
        process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    assert len(fake.log("final")) == 2
    assert_no_candidate_was_measured_twice(fake)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_second_sigint_or_a_sigterm_ends_hung_workers_at_once(fake, number, code):
    fake.script(devices=["0", "1"], run={"2": "hang"})
    with fake.command(sizes=MANY[:2]) as process:
        fake.wait_for("measure", 6)
        if number == signal.SIGINT:
            process.send_signal(number)
            read_until(process.stderr, "Finishing the measurements in flight")
        process.send_signal(number)
        assert process.wait(PROMISED_SECONDS) == code
        assert "Traceback" not in process.stderr.read()
    assert [row.status for row in fake.rows()] == ["ok"] * 4
    assert all_gone(fake.pids())


@pytest.mark.parametrize("stage", ["handshake", "build"])
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_with_no_measurement_in_flight_one_signal_is_enough(fake, stage, number, code):
    fake.script(**{stage: {"any": "hang"}})
    with fake.command() as process:
        fake.wait_for(stage)
        process.send_signal(number)
        assert process.wait(PROMISED_SECONDS) == code
    assert all_gone(fake.pids())


def test_sigkill_leaves_no_worker_and_every_finished_row(fake):
    fake.script(devices=["0", "1"], run={"2": "hang"})
    with fake.command(sizes=MANY[:2]) as process:
        fake.wait_for("measure", 6)
        process.kill()
    assert all_gone(fake.pids(), seconds=5)
    assert len(fake.rows()) == 4


def test_python_gets_keyboard_interrupt_and_can_sweep_again(fake):
    fake.script(run={"2": "wait"})
    script = f"""
import signal, shmoo
from tests.shmoo.tuning import fake
fake.install()
try:
    shmoo.sweep([{SIZE}], db={str(fake.db)!r}, direction="forward")
except KeyboardInterrupt as interruption:
    print("interrupted with", interruption.result.new_rows)
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
print("left", shmoo.sweep([{SIZE}], db={str(fake.db)!r}, direction="forward").unfinished)
"""
    with python("-c", script, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        fake.wait_for("measure", 3)
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "Finishing the measurements in flight")
        fake.release()
        output, _ = process.communicate(timeout=PATIENCE)
    assert output == "interrupted with 3\nleft []\n"
    assert_no_candidate_was_measured_twice(fake)


def test_a_closed_standard_error_does_not_end_the_sweep(fake):
    fake.script(run={"1": "wait", "2": "raise"})
    with fake.command(sizes=MANY[:2]) as process:
        fake.wait_for("measure")
        process.stderr.close()
        fake.release()
        process.stdout.read()
    assert len(fake.log("final")) == 2


def test_four_sweeps_share_one_file_while_one_is_killed_and_another_process_exports(fake):
    fake.script(seconds=0.02)
    with ExitStack() as stack:
        sweeps = [
            stack.enter_context(fake.command("--search", "exhaustive", sizes=[size])) for size in MANY[:4]
        ]
        assert eventually(lambda: sum("x24" in entry["problem"] for entry in fake.log("measure")) > 3)
        with python("-m", "shmoo", "export", fake.db) as export:
            sweeps[0].kill()
            assert export.communicate(timeout=PATIENCE)[0].count("\n") > 3
        for process in sweeps[1:]:
            process.communicate(timeout=PATIENCE)
            assert process.returncode == 0
    time.sleep(0.1)  # the killed sweep's worker may be writing its last log line
    assert len(fake.log("measure")) - sum(row.final is None for row in fake.rows()) in (0, 1)
    assert sum(row.is_pick for row in fake.rows() if row.final and row.workload.c != 24) == 3
