"""The classifier, the regimes' proposals, and the solver's repairs."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from heuristics import Device, Operand, Problem, Tiling, check, explain, schedule
from heuristics.device import BUILT_IN
from heuristics.params import FIELD_TYPES
from heuristics.pick import regimes, scheduling, staged, views
from heuristics.pick.draft import CHOICE_ORDER, Draft
from heuristics.pick.exchange import choose_finishing
from heuristics.problem.operand import Table

H100 = Device.named("h100")


def channels_last(op, *shape, **options):
    return Problem.of(op, shape, "float16", layout="channels_last", **options)


X = Operand("x", "bfloat16", strides=(32_768, 1))
WINDOW = Operand("x", "bfloat16", (64, 1), table=Table((32_768,), (64,), loads=9))
UNALIGNED = Problem.of("softmax", (1024, 50_257), "bfloat16", alignment=2)
EXAMPLES = {
    "staged rows": Problem.of("softmax", (100_000, 197), "bfloat16"),
    "rows with a second sum": Problem.of("layer_norm_backward", (4096, 768), "bfloat16"),
    "elementwise rows": Problem.fused((4096, 32_768), (1,), [X, replace(X, name="y", output=True)], ()),
    "plain rows": Problem.of("sum", (4096, 768), "float32", dims=1),
    "normalized rows": Problem.of("layer_norm", (4096, 768), "bfloat16"),
    "columns with a second sum": Problem.of("layer_norm_backward", (64, 96, 56, 56), "bfloat16", dims=1),
    "windows": Problem.fused(
        (32_768, 64), (0,), [WINDOW, Operand("y", "bfloat16", (64, 1), output=True)], ()
    ),
    "short columns": channels_last("batch_norm", 4, 1024, 7, 7),
    "plain columns": Problem.of("sum", (4096, 768), "float32", dims=0),
    "clustered columns": channels_last("batch_norm", 8, 72, 14, 14),
    "columns on chip": channels_last("batch_norm", 64, 72, 28, 28),
    "streamed columns": channels_last("batch_norm", 256, 72, 56, 56),
    "groups in waves": channels_last("group_norm", 32, 128, 128, 128, groups=32),
    "resident groups": channels_last("group_norm", 16, 320, 64, 64, groups=32),
}


def test_every_regime_has_an_example():
    named = re.findall(r'Regime\(\s*"(.*?)"', Path(regimes.__file__).read_text("utf-8"))
    assert set(named) == set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_explain_begins_with_the_regime_and_why(name):
    explanation = explain(EXAMPLES[name], H100)
    assert explanation.regime == name
    assert str(explanation).startswith(f'The regime is "{name}": {explanation.regime_reason}.\n')
    assert len(explanation.regime_reason.split()) > 3


@pytest.mark.parametrize("device", BUILT_IN.values(), ids=BUILT_IN)
def test_a_regime_proposes_a_whole_legal_schedule_in_order_with_no_solver(device):
    assert sorted(CHOICE_ORDER) == sorted(FIELD_TYPES)
    for problem in EXAMPLES.values():
        view = {"grouped": views.should_group(problem, device), "peeled": views.should_peel(problem, {})}
        draft = Draft(problem, device, {}, view | {"staged": staged.should_stage(problem, device, {})})
        regime = regimes.classify(draft)
        regime.propose(draft)
        choose_finishing(draft)
        assert regime.propose.__name__ == regime.name.replace(" ", "_")
        assert list(draft.reasons) == CHOICE_ORDER
        check(problem, device, draft.params)
        assert draft.params == schedule(problem, device)


def test_the_regime_follows_the_device_and_the_pins():
    assert explain(EXAMPLES["columns on chip"], replace(H100, sm_count=8)).regime == "streamed columns"
    assert explain(EXAMPLES["short columns"], H100, grid_splits=2).regime == "clustered columns"
    assert explain(EXAMPLES["clustered columns"], Device.named("a100")).regime == "columns on chip"


@pytest.mark.parametrize("name", ["clustered columns", "rows in clusters"])
def test_a_clustered_pick_is_as_legal_for_a_generator_that_has_no_clusters(name):
    problem = EXAMPLES.get(name, Problem.of("rms_norm_backward", (2048, 32_768), "bfloat16"))
    params = schedule(problem, H100)
    assert params.clustered
    check(problem, H100, replace(params, clustered=False))
    assert not schedule(problem, Device.named("a100")).clustered


@pytest.mark.parametrize(
    "pins", [{"cooperative": False}, {"exchange_hops": 2}, {"flip_grid": False}, {"row_fold": 2}], ids=str
)
def test_a_pin_that_rules_out_a_cluster_is_kept(pins):
    params = schedule(EXAMPLES["clustered columns"], H100, **pins)
    assert not params.clustered
    assert vars(params).items() >= pins.items()


@pytest.mark.parametrize(
    ("name", "pins", "cause"),
    [
        ("plain rows", {"clustered": True}, "needs a normalization"),
        ("columns on chip", {"clustered": True, "grid_splits": 1}, "2 to 8 blocks"),
        ("columns on chip", {"clustered": True, "grid_splits": 16}, "2 to 8 blocks"),
        ("plain columns", {"peeled": True}, "innermost axis must be the reduced one"),
        ("rows with a second sum", {"peeled": True}, "no second sum"),
        ("unaligned", {"peeled": True}, "first elements are aligned"),
    ],
)
def test_a_feature_that_is_refused_names_what_it_lacks(name, pins, cause):
    with pytest.raises(ValueError, match=cause):
        schedule(EXAMPLES.get(name, UNALIGNED), H100, **pins)


def test_waves_in_clusters_leave_out_the_sms_that_no_cluster_can_have():
    problem = Problem.of("rms_norm_backward", (2048, 32_768), "bfloat16")
    grids = [Tiling.of(problem, schedule(problem, H100, **pins)).grid for pins in ({}, {"clustered": False})]
    assert grids == [(4, 30), (3, 44)]


def test_long_rows_of_an_odd_width_are_peeled_unless_a_pin_forbids_it():
    problem = Problem.of("softmax", (1024, 50_257), "bfloat16")
    params = schedule(problem, H100)
    assert (params.peeled, params.vectorize_factor) == (True, 8)
    for pins in ({"peeled": False}, {"vectorize_factor": 1}):
        assert not schedule(problem, H100, **pins).peeled


def test_small_second_sums_finish_in_the_same_launch_only_where_launches_cannot_overlap():
    small, large = (Problem.of("layer_norm_backward", (n, 64), "float16") for n in (16, 2**20))
    a100 = Device.named("a100")
    assert schedule(small, a100).finishes_sums
    assert not schedule(large, a100).finishes_sums
    assert not schedule(small, H100).finishes_sums


def test_regimes_that_spare_an_exchange_or_a_second_read_do_so():
    picks = {name: schedule(problem, H100) for name, problem in EXAMPLES.items()}
    for name in ("short columns", "normalized rows"):
        assert Tiling.of(EXAMPLES[name], picks[name]).exchange == "none"
    for name in ("normalized rows", "columns on chip", "groups in waves"):
        assert picks[name].persistent
    assert picks["groups in waves"].entrances > 1


def test_a_repair_says_what_was_proposed_and_which_rule_it_broke():
    explanation = explain(EXAMPLES["columns on chip"], H100, reentrant=True)
    assert explanation.params.row_fold == 1
    assert re.fullmatch(r"4 was proposed, but .*\(rule: re-entrancy\)", explanation.reasons["row_fold"])


def test_a_repair_goes_back_to_the_tile_when_no_later_field_helps():
    problem = Problem.of("layer_norm", (2, 32), "float16")
    params = schedule(problem, H100, exchange_hops=1)
    assert params.tile_width < schedule(problem, H100).tile_width
    assert (params.grid_splits, params.cooperative) == (2, True)


@pytest.mark.parametrize(("kind", "name"), [("inner", "plain rows"), ("outer", "plain columns")])
def test_schedule_calls_the_heuristic_of_the_problems_kind(kind, name, monkeypatch):
    monkeypatch.setattr(scheduling, f"{kind}_reduction_heuristic", lambda problem, device, **pins: pins)
    assert schedule(EXAMPLES[name], H100, flip_grid=True) == {"flip_grid": True}


@pytest.mark.parametrize(
    ("problem", "field", "cause"),
    [
        (Problem.of("softmax", (8192, 8191), "float16"), "peeled", "a row of under 8,192"),
        (Problem.of("softmax", (8192, 50_257), "float16"), "vectorize_factor", "aligned middle"),
        (UNALIGNED, "peeled", "most tensors"),
        (UNALIGNED, "num_stages", "so narrow a load"),
        (Problem.of("batch_norm", (128, 256, 56, 56), "float16"), "num_stages", "the next wave is copied"),
        (EXAMPLES["plain columns"], "row_fold", "tiles divide a row exactly"),
        (channels_last("batch_norm", 8, 2048, 7, 7), "num_warps", "slow to merge"),
        (channels_last("batch_norm", 8, 4096, 7, 7), "unroll_factor", "13 tiles, rounded up"),
        (Problem.of("sum", (256, 512, 7, 7), "float16", dims=(0, 2, 3)), "grouped", "plain reduction"),
    ],
    ids=str,
)
def test_a_reason_names_the_cause_that_decided(problem, field, cause):
    assert cause in explain(problem, H100).reasons[field]


@pytest.mark.parametrize(
    ("op", "shape", "has_a_loop"),
    [("sum", (4096, 1024), False), ("sum", (4096, 1 << 17), True), ("logsumexp", (4096, 4096), True)],
)
def test_a_plain_reduction_of_a_few_light_tiles_has_no_loop(op, shape, has_a_loop):
    assert schedule(Problem.of(op, shape, "float16", dims=1), H100).persistent != has_a_loop


@pytest.mark.parametrize(
    ("shape", "is_held"), [((59, 3040, 24, 24), True), ((64, 704, 28, 28), True), ((4, 128, 256, 256), False)]
)
def test_the_gradient_of_large_groups_takes_them_in_turns(shape, is_held):
    problem = Problem.of("group_norm_backward", shape, "float16", layout="channels_last", groups=32)
    params = schedule(problem, H100)
    assert (params.reentrant, params.cooperative, params.persistent) == (True, True, is_held)
