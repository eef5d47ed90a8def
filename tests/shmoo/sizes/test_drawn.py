import json
from collections import Counter

import pytest
from typer.testing import CliRunner

import shmoo
from heuristics import Device, schedule
from schedulers import Fusion, TensorSpec, plan, tensor
from shmoo import Size
from shmoo.cli import app, tables
from shmoo.results.store import Store, read
from shmoo.sizes.drawn import LEAST_BYTES, MOST_BYTES, OPS
from shmoo.sizes.plans import chosen_plans, read_plans
from shmoo.workload import DIRECTIONS, Workload, workloads
from tests.shmoo.results.support import row

SPREAD = Fusion("spread", y=tensor("x").amax() - tensor("x").amin())


def problems(suite):
    return workloads(shmoo.shapes(suite=suite), DIRECTIONS, None)


def spread(rows):
    return plan(SPREAD, {"x": TensorSpec((rows, 1024), "float32")}, 1)


def zoo_file(path, rows):
    slices = [{"plans": [{"subject": spread(each).subject.to_data()}]} for each in rows]
    path.write_text("".join(json.dumps(line) + "\n" for line in [{"kind": "shmoo zoo"}, *slices]))
    return path


def test_a_seed_gives_the_same_problems_everywhere():
    assert shmoo.shapes(suite="random:7")[:3] == [
        Size(54, 75, 16, 16, op="amax", dims=(2, 3), dtype="float16"),
        Size(131_072, 520, op="softmax", dtype="bfloat16"),
        Size(1, 1752, 24, 24, op="group_norm", layout="contiguous", groups=8, dtype="bfloat16"),
    ]
    assert not set(problems("random:7")) & set(problems("random:8"))


def test_the_count_is_of_problems_and_a_larger_one_only_adds():
    assert [len(problems(f"random:3{count}")) for count in ("", ":1", ":2", ":37")] == [150, 1, 2, 37]
    fewer = shmoo.shapes(suite="random:3:40")[:-1]
    assert shmoo.shapes(suite="random:3:400")[: len(fewer)] == fewer


def test_draws_are_varied_and_bounded_and_each_has_a_pick():
    drawn = problems("random:1:1000")
    assert {w.size.op for w in drawn} == set(OPS)
    assert len({(w.dtype, w.size.layout) for w in drawn}) == 6
    widths = Counter("round" if w.c % 64 == 0 else "odd" if w.c % 2 else "even" for w in drawn)
    assert min(widths[kind] for kind in ("round", "odd", "even")) > 100
    assert LEAST_BYTES <= drawn[0].tensor_bytes < 2 * LEAST_BYTES
    assert MOST_BYTES / 2 < drawn[-1].tensor_bytes <= MOST_BYTES
    for workload in drawn:
        schedule(workload.problem(), Device.named("h100"))


@pytest.mark.parametrize(
    "suite", ["random", "random:", "random:x", "random:-1", "random:1:0", "random:1:2:3"]
)
def test_a_misspelled_suite_is_explained(suite):
    with pytest.raises(ValueError, match="a random suite"):
        shmoo.shapes(suite=suite)


def test_a_listing_reads_back_with_its_types(tmp_path):
    (path := tmp_path / "sizes.csv").write_text(
        CliRunner().invoke(app, ["shapes", "--suite", "random:2"]).stdout
    )
    assert shmoo.shapes(file=path) == shmoo.shapes(suite="random:2")
    path.write_text("N,C,H,W,op,Input Dtype,dtype\n8,8,1,1,sum,torch.half,int8\n8,8,1,1,sum,,int8\n")
    assert [size.dtype for size in shmoo.shapes(file=path)] == ["float16", None]
    path.write_text("N,C,H,W,op,input_dtype\n8,8,1,1,sum,int8\n")
    with pytest.raises(ValueError, match=r"line 2: the input's type must be one of .* not 'int8'"):
        shmoo.shapes(file=path)


def test_a_sweeps_type_overrides_a_sizes_own():
    size = Size(8, 8, op="sum", dtype="float32")
    assert [workloads([size], DIRECTIONS, given)[0].dtype for given in (None, "float16")] == [
        "float32",
        "float16",
    ]


def test_a_database_holds_drawn_sizes_and_plans(tmp_path):
    chosen = chosen_plans(zoo_file(tmp_path / "zoo.jsonl", range(64, 74)), "random:5:90")
    sizes, drawn = [size for size in chosen if isinstance(size, Size)], workloads(chosen, DIRECTIONS, None)
    store = Store(tmp_path / "db")
    store.add_sizes(sizes)
    store.add([row(schedule(w.problem(), Device.named("h100")), workload=w) for w in drawn])
    store.close()
    contents = read(tmp_path / "db")
    assert (contents.sizes, [each.workload for each in contents.rows]) == (sizes, drawn)
    assert shmoo.load(tmp_path / "db").problem.nunique() == 90


def test_the_comparison_sums_up_all_families_and_names_picks_behind_a_peer(tmp_path, capsys):
    store = Store(tmp_path / "db")
    for op, ours, peers in [("sum", 11.0, 10.0), ("softmax", 2.2, 2.0), ("rms_norm", 101.0, 100.0)]:
        (w,) = workloads([Size(8, 8, op=op)], ["forward"], None)
        others = [row("aten", peers, workload=w), row("limit", ours / 2, workload=w)]
        store.add([row(time_us=ours, is_pick=True, workload=w), *others], final=True)
    store.close()
    tables.print_comparisons(shmoo.compare(tmp_path / "db"))
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Of 3 picks, 1 trail the best peer by over 5% and 0.3 us: 8x8 sum dims 0,1 forward.",
        "As geometric means, peer/heuristic is 0.94 and heuristic/limit is 2.00.",
    ]


def test_a_third_of_the_problems_are_plans_whatever_their_order(tmp_path):
    def drawn(suite, rows):
        found = workloads(chosen_plans(zoo_file(tmp_path / "zoo.jsonl", rows), suite), DIRECTIONS, None)
        assert len(found) == 12
        return {w.n for w in found if w.size is None}

    assert len(drawn("random:1:12", range(64, 80))) == 4
    assert drawn("random:1:12", range(64, 80)) == drawn("random:1:12", range(79, 63, -1))
    assert drawn("random:1:12", range(64, 80)) != drawn("random:2:12", range(64, 80))
    assert drawn("random:1:12", [2, 64, 64, 1 << 20]) == {64}
    with pytest.raises(ValueError, match="unless that is a random one"):
        chosen_plans(tmp_path / "zoo.jsonl", "timm")


def test_the_zoos_file_is_read_as_far_as_it_is_finished(tmp_path):
    text = zoo_file(path := tmp_path / "zoo.jsonl", [64, 65]).read_text()
    for content, rows in [("\ufeff" + text.replace("\n", "\r\n\r\n"), [64, 65]), (text[:-9], [64])]:
        path.write_text(content, "utf-8")
        assert list(map(Workload.of_plan, read_plans(path))) == [Workload.of_plan(spread(n)) for n in rows]
    for content, cause in [
        ("", "was not written by shmoo zoo"),
        ('[{"N": 1}]', "was not written by shmoo zoo"),
        (text[:-9] + "\n", "line 3 .* is damaged"),
        (text.replace("float32", "float31"), "line 2 .* is damaged"),
        (text.replace("subject", "other"), "holds no plans"),
    ]:
        path.write_text(content)
        with pytest.raises(ValueError, match=cause):
            read_plans(path)


def test_the_command_measures_a_random_suite_with_plans(fake, tmp_path):
    plans = zoo_file(tmp_path / "zoo.jsonl", [64])
    arguments = ["bench", "--suite", "random:1:4", "--plans", str(plans), "--db", str(fake.db)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    drawn = workloads(chosen_plans(plans, "random:1:4"), DIRECTIONS, None)
    assert {each.workload for each in fake.rows()} == set(drawn)
