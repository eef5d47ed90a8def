"""Stored rows count only while the generator still writes the kernels that they timed."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import shmoo
from shmoo.workload import Workload
from tests.shmoo.pool.support import ROOT
from tests.shmoo.tuning.fake import MANY


def edit_programs(monkeypatch, edit, where=lambda workload, params: True):
    program = Workload.program

    def edited(workload, device, params):
        made = program(workload, device, params)
        return edit(made) if where(workload, params) else made

    monkeypatch.setattr(Workload, "program", edited)


def with_another_line(program):
    return replace(program, code=program.code._replace(source=f"{program.code.source}\nEDITED = 1\n"))


@pytest.mark.parametrize("edit", [with_another_line, lambda program: replace(program, grid=(7, 7))])
def test_only_a_problem_whose_kernel_changed_is_measured_again_and_kept_apart(fake, monkeypatch, edit):
    (first,) = fake.sweep(MANY[:2]).comparisons
    same, changed = first.problems
    edit_programs(monkeypatch, edit, lambda *which: which == (changed.workload, changed.best))
    before = len(fake.rows())
    second = fake.sweep(MANY[:2])
    assert {row.workload for row in fake.rows()[before:]} == {changed.workload}
    latest, earlier = shmoo.compare(fake.db)
    assert [latest] == second.comparisons
    assert (latest.problems, earlier.problems) == ([same, changed], [changed])
    assert (latest.environment.generator, earlier.environment.generator) == ("latest", "latest-1")
    assert fake.sweep(MANY[:2]).new_rows == 0


def test_a_benchmark_of_new_kernels_enters_the_old_best_and_uses_none_of_the_old_times(fake, monkeypatch):
    (swept,) = fake.sweep().comparisons[0].problems
    edit_programs(monkeypatch, with_another_line)
    result = shmoo.bench([swept.workload.shape], db=fake.db, direction="forward")
    frame = shmoo.load(fake.db)
    latest, earlier = (frame[frame.generator == name] for name in ("latest", "latest-1"))
    assert result.comparisons[0].problems[0].best == swept.best
    assert set(latest.stage) == {"final"}
    assert set(latest.kernel) & set(earlier.kernel) == {""}  # the peers have none


def test_a_worker_with_other_code_ends_the_sweep(fake):
    fake.script(reply={"kernel": "another"})
    with pytest.raises(RuntimeError, match="generates another kernel"):
        fake.sweep()
    assert fake.rows() == []


FINGERPRINT = """
from heuristics import Device, ReductionParams
from shmoo.results.fingerprint import fingerprint
from shmoo.workload import Workload
params = ReductionParams(fastest_dim=False, grid_splits=4, cooperative=True)
print(fingerprint(Workload("batch_norm", "float16", 64, 72, 14, 14).program(Device.named("h100"), params)))
"""


def test_a_fingerprint_follows_the_device_functions_that_the_kernel_calls_and_no_others(tmp_path):
    for package in ("heuristics", "schedulers", "shmoo"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.xz", "*.pyc"))

    def after_adding(file, code):
        with (tmp_path / "schedulers" / file).open("a") as module:
            module.write(f"\n{code}\n")
        return subprocess.check_output([sys.executable, "-c", FINGERPRINT], cwd=tmp_path)

    first = after_adding("codegen/device_library/functions.py", "")
    assert (
        after_adding("codegen/device_library/functions.py", "# a comment\ndef gaussian(x): return x") == first
    )
    called = after_adding(
        "codegen/device_library/functions.py", "def ratio(a, b): return a / b * SCALE\nSCALE = 1"
    )
    constant = after_adding("codegen/device_library/functions.py", "SCALE = 2")
    compiler = after_adding("runtime/compiler.py", "def compile_code(): return None")
    assert len({first, called, constant, compiler}) == 4
