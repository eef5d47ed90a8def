"""Sweeps of ops other than channels-last batch norm, and of a fuser's own plans."""

import csv
import io
from collections import Counter
from dataclasses import replace

import pytest

import schedulers
import shmoo
from heuristics import Device, schedule
from schedulers.planning import preferences
from shmoo import Size
from shmoo.cli import tables
from shmoo.results.store import Store, read
from shmoo.sizes.plans import read_plans
from shmoo.sizes.suites import SUITES
from shmoo.workload import DIRECTIONS, Workload, workloads
from tests.shmoo.cli.test_commands import run
from tests.shmoo.results.support import CARD, row

H100 = Device.named("h100")
PLANS = """
from schedulers import Fusion, TensorSpec, plan, tensor

fusion = Fusion("spread", y=tensor("x").amax() - tensor("x").amin())
plans = [plan(fusion, {"x": TensorSpec((4, 64), "float32")}, dim) for dim in (0, 1)]
"""


@pytest.fixture
def plans_file(tmp_path):
    (tmp_path / "mine.py").write_text(PLANS)
    return tmp_path / "mine.py"


def test_the_held_out_suite_shares_no_width_with_another_of_its_family():
    def widths(suites):
        sizes = [size for suite in suites for size in SUITES[suite]()]
        return {(workload.family, workload.c) for workload in workloads(sizes, ["forward"], None)}

    assert widths(["held-out"]) & widths(set(SUITES) - {"held-out", "calibration"}) == set()


@pytest.mark.parametrize("suite", SUITES)
def test_every_problem_of_a_suite_gets_a_kernel_and_a_name_of_its_own(suite):
    found = workloads(shmoo.shapes(suite=suite), DIRECTIONS, None)
    assert len({workload.key for workload in found}) == len({workload.problem() for workload in found})
    for workload in found:
        assert "@triton.jit" in workload.program(H100, schedule(workload.problem(), H100)).source


def test_the_plain_suites_run_from_2_to_64_million_in_either_extent():
    for suite, inner in (("inner", True), ("outer", False)):
        problems = [workload.problem() for workload in workloads(shmoo.shapes(suite=suite), DIRECTIONS, None)]
        assert {problem.fastest_dim for problem in problems} == {inner}
        for extents in ([p.keep_size for p in problems], [p.reduce_size for p in problems]):
            assert (min(extents), max(extents)) == (2, 2**26)


def test_suites_can_be_joined():
    assert shmoo.shapes(suite="inner, outer") == shmoo.shapes(suite="inner") + shmoo.shapes(suite="outer")
    with pytest.raises(ValueError, match="no suite named 'middle'"):
        shmoo.shapes(suite="inner,middle")


def test_shapes_says_which_op_each_size_is_for():
    (first, *_) = csv.DictReader(io.StringIO(run("shapes", "--suite", "diffusion").stdout))
    assert [first[name] for name in ("C", "op", "layout", "groups")] == [
        "320",
        "group_norm",
        "channels_last",
        "32",
    ]


def test_a_sweep_of_several_ops_stores_them_apart_and_resumes(tmp_path):
    sizes = [Size(2, 8, 4, 4, "mine", op="group_norm", groups=2), Size(2, 8, 4, 4, op="group_norm", groups=4)]
    sizes += [Size(4, 32, op="layer_norm"), Size(4, 32, op="argmax", dims=(0,))]
    options = {"db": tmp_path / "db", "peers": False, "progress": False}
    assert shmoo.sweep(sizes, **options).new_rows
    assert shmoo.sweep(sizes, **options).new_rows == 0
    table = shmoo.load(tmp_path / "db")
    assert (set(table.status), set(table.dtype), table.problem.nunique()) == ({"ok"}, {"bfloat16"}, 7)
    assert table[table.label == "mine"].problem.nunique() == 2
    assert read(tmp_path / "db").sizes == sizes


def test_plans_are_swept_from_a_file_and_rerun_without_it(tmp_path, plans_file):
    output = run("sweep", "--plans", plans_file, "--db", tmp_path / "db", "--no-peers").stdout
    assert "Nothing was timed on a GPU" in output
    assert "H200" not in output  # the recording has none of these plans
    plans_file.unlink()
    rows = read(tmp_path / "db").rows
    assert ({r.status for r in rows}, len({r.workload.key for r in rows})) == ({"ok"}, 2)
    assert shmoo.rerun(rows[0].id, tmp_path / "db").status == "ok"


def test_with_no_gpu_plans_too_large_to_check_get_an_error_and_no_recorded_figures(tmp_path, plans_file):
    plans_file.write_text(PLANS.replace("(4, 64)", "(8192, 8192)"))
    result = run("sweep", "--plans", plans_file, "--db", tmp_path / "db", code=1)
    assert "H100" not in result.stdout
    assert "no GPU is visible, and every problem is too large" in result.stderr.splitlines()[-1]


def test_a_plans_winner_reaches_later_plans(tmp_path, plans_file, monkeypatch):
    monkeypatch.setattr(preferences, "_current", preferences.Preferences())
    first = read_plans(plans_file)[1]
    better = replace(first.params, flip_grid=True)
    where = {"workload": Workload.of_plan(first), "environment": CARD._replace(card=first.device.name)}
    store = Store(tmp_path / "db")
    store.add([row(first.params, 2.0, is_pick=True, **where), row(better, 1.0, **where)], final=True)
    store.close()
    shmoo.save_winners(tmp_path / "db", tmp_path / "winners.json")
    schedulers.load_winners(tmp_path / "winners.json")
    assert read_plans(plans_file)[1].params == better


def test_each_family_has_figures_of_its_own(tmp_path, plans_file, capsys):
    sizes = [Size(8, 24, 7, 7), Size(8, 24, 7, 7, layout="contiguous"), Size(8, 24, op="softmax")]
    sizes += [Size(8, 24, op="rms_norm"), Size(8, 24, op="sum"), read_plans(plans_file)[0]]
    store = Store(tmp_path / "db")
    for number, workload in enumerate(workloads(sizes, ["forward"], None), 1):
        peer = "liger" if workload.op == "rms_norm" else "aten"
        store.add([row(workload=workload), row(peer, float(number), workload=workload)], final=True)
    store.close()
    (comparison,) = shmoo.compare(tmp_path / "db")
    families = comparison.to_dict()["by_family"]
    assert Counter(figures["forward"]["problems"] for figures in families.values()) == {1: 4, 2: 1}
    assert families["layer norm, RMS norm and softmax"]["forward"][
        "geomean_heuristic_speedup"
    ] == pytest.approx(2**0.5)
    tables.print_comparisons([comparison])
    printed = capsys.readouterr().out
    assert (printed.count("Geometric means for"), printed.count("Liger")) == (5, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no such file"),
        ("x = 1", "leaves no plan"),
        ("1 / 0", "ZeroDivisionError"),
        ("(", "SyntaxError"),
    ],
)
def test_a_bad_file_of_plans_names_its_cause(tmp_path, text, cause):
    if text:
        (tmp_path / "mine.py").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_plans(tmp_path / "mine.py")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"op": "median"}, "no op named"),
        ({"op": "group_norm", "groups": 5}, "divides"),
        ({"op": "layer_norm", "dims": (0,)}, "last axes"),
        ({"op": "softmax", "dims": (0, 1)}, "one axis"),
        ({"layout": "nhwc"}, "layout must be"),
    ],
)
def test_a_bad_size_names_its_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        Size(4, 8, **options)
