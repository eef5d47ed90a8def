"""The `shmoo` command, run as a user would."""

import csv
import io
import json
import os
import subprocess
import sys

import pytest

import schedulers
import shmoo
from shmoo.results.locating import RECORDING
from shmoo.sizes.size import Size
from tests.shmoo.pool.support import ROOT, python
from tests.shmoo.tuning.fake import SIZE


def run(*arguments, code=0, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, "-m", "shmoo", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=300)
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    return result


def records(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_with_no_gpu_the_default_sweep_checks_small_sizes_and_shows_the_recording(tmp_path):
    output = run("sweep", "--db", tmp_path / "db").stdout
    assert "Nothing was timed on a GPU" in output
    assert str(shmoo.compare(RECORDING)[0].environment) in output
    assert "overall" in output
    rows = records(run("export", tmp_path / "db").stdout)
    assert {(row["card"], row["status"], row["time_us"]) for row in rows} == {("interpreter", "ok", "")}
    assert (rows[0]["N"], rows[0]["C"], rows[0]["is_pick"]) == ("8", "24", "True")
    assert json.loads(run("compare", tmp_path / "db", "--json").stdout)["geomean_regret"] is None
    assert ": ok, not timed" in run(*rows[0]["rerun"].split()[1:]).stdout


def test_shapes_lists_each_timm_size():
    rows = [{name: int(row[name]) for name in "NCHW"} for row in records(run("shapes").stdout)]
    assert len(rows) == 342
    assert len({(row["N"] * row["H"] * row["W"], row["C"]) for row in rows}) == 132
    assert len(records(run("shapes", "--suite", "sample").stdout)) < 20


def test_with_no_database_named_commands_read_the_last_gpu_sweep_or_else_the_recording(fake):
    shipped = run("compare", "--json")
    assert "recording that ships" in shipped.stderr
    assert json.loads(shipped.stdout)["geomean_regret"] >= 1
    fake.sweep()
    for command in ("compare", "export"):
        result = run(command)
        assert f"the last local GPU sweep, {fake.db}" in result.stderr
        assert "Made-up card" in result.stdout


def test_a_recording_is_read_by_its_cards_name_and_the_command_says_so():
    result = run("compare", "h200")
    assert "Reading the H200 recording that ships" in result.stderr
    assert "NVIDIA H200" in result.stdout


def test_compare_shows_each_size_and_the_whole(fake):
    fake.sweep([Size(*SIZE, label="[red]é\x1b")])
    lines = [
        line.split()
        for line in run("compare", fake.db, LC_ALL="C", PYTHONIOENCODING="ascii").stdout.splitlines()
    ]
    (size,) = (line for line in lines if "64x72x14x14" in line)
    assert size[1:9] == [r"[red]\xe9\x1b", "12.00", "10.00", "1.20", "40.00", "50.00", "30.00", "5.00"]
    assert "warps" in size
    assert ["overall", "1", "1.20", "1.20", "2.50", "3.00", "2.00"] in lines


@pytest.mark.parametrize(("label", "cell"), [("007", "007"), ("=1+1", "'=1+1"), ('é, "a"', 'é, "a"')])
def test_labels_stay_text_in_csv_and_in_the_data_frame(fake, label, cell):
    fake.sweep([Size(*SIZE, label=label)])
    rows, frame = records(run("export", fake.db, PYTHONIOENCODING="ascii").stdout), shmoo.load(fake.db)
    assert {row["label"] for row in rows} == {cell}
    assert list(frame.columns) == list(rows[0])
    assert list(frame["label"]) == [label] * len(rows)


def test_export_into_a_closed_pipe_ends_quietly():
    with python("-m", "shmoo", "export", RECORDING) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""


def test_winners_and_pack(fake):
    fake.sweep()
    run("pack", fake.db, "--output", fake.folder / "packed.xz")
    run("winners", fake.folder / "packed.xz", "--output", fake.folder / "winners.json")
    (winner,) = json.loads((fake.folder / "winners.json").read_text())["winners"]
    assert (winner["card"], winner["params"]) == (
        "Made-up card",
        shmoo.compare(fake.db)[0].problems[0].best.to_dict(),
    )
    assert schedulers.load_winners(fake.folder / "winners.json") == 1
    schedulers.load_winners(None)


def test_explain_gives_reasons_and_source():
    output = run("explain", "sum", "4096x160", "--dims", "0", "--pin", "flip_grid=true", "--source").stdout
    assert "flip_grid = True" in output
    assert "def sum_kernel(" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("explain --pin vectorize_factor=16", "rule: 16-byte access"),
        ("explain --pin flip_grid", "a pin looks like"),
        ("explain sum 4,a", "whole numbers"),
        ("explain --device h900", "no built-in device"),
        ("shapes --suite nope", "no suite named"),
        ("sweep --suite timm --model resnet50", "only one of"),
        ("sweep --shapes missing.csv", "missing.csv"),
        ("sweep --budget 0", "budget must be a positive number"),
        ("sweep --timer sundial", "timer must be one of"),
        ("sweep --db /", "cannot use /"),
        ("compare missing.sqlite", "No such file"),
        ("bench --suite sample", "needs a GPU"),
    ],
)
def test_bad_input_gets_one_line_with_its_cause(arguments, cause):
    result = run(*arguments.split(), code=1)
    assert cause in result.stderr.splitlines()[-1]
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("sizes", "settings", "cause"),
    [
        ("timm", {}, "must be a list"),
        ([(8, 8)], {}, "N, C, H, W"),
        ([], {}, "no sizes"),
        (None, {"x": 1}, "named 'x'"),
    ],
)
def test_the_python_api_names_the_cause_too(sizes, settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        shmoo.sweep(sizes, **settings)
