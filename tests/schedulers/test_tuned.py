import json
from dataclasses import replace

import pytest
import torch

import schedulers
from heuristics import schedule
from schedulers import Fusion, TensorSpec, formulas, functional, tensor
from schedulers.ops.norm_operators import NORMS
from schedulers.planning import preferences
from schedulers.planning.tuned import Key, Winners
from schedulers.runtime import dispatch
from schedulers.runtime.prepared import LaunchCache
from shmoo import Size
from shmoo.workload import DIRECTIONS, workloads
from tests.schedulers.support import CARD, channel_vectors, outcome, problem_for, randn

X = randn(40, 8)
PROBLEM = problem_for("batch_norm", X)
FUSION = formulas.named("batch_norm")
TUNED = schedule(PROBLEM, CARD, flip_grid=True)


@pytest.fixture
def used(monkeypatch):
    """The params of a batch norm on X."""
    seen, generate = [], dispatch.generate
    monkeypatch.setattr(
        dispatch, "generate", lambda *arguments: seen.append(arguments[2]) or generate(*arguments)
    )
    monkeypatch.setattr(NORMS["batch_norm"], "_prepared", LaunchCache())
    yield lambda: (functional.batch_norm(X, *channel_vectors(X), training=True), seen[-1])[1]
    schedulers.load_winners(None)


@pytest.mark.parametrize(
    ("card", "params", "wins"),
    [
        (CARD.name, TUNED, True),
        ("Another card", TUNED, False),
        (CARD.name, replace(TUNED, grid_splits=999), False),
    ],
)
def test_a_winner_overrides_the_heuristic_only_on_its_card(tmp_path, used, card, params, wins):
    Winners([(Key.of(card, FUSION, PROBLEM), params)]).save(tmp_path / "winners.json")
    assert used() == schedule(PROBLEM, CARD)
    assert schedulers.load_winners(tmp_path / "winners.json") == 1
    assert used() == (TUNED if wins else schedule(PROBLEM, CARD))


def test_free_sms_shrink_a_cooperative_grid_and_set_aside_a_winner_that_needs_them(monkeypatch):
    x, tensors = tensor("x"), {"x": TensorSpec((1 << 20, 64), "float16")}
    fusion = Fusion("centre", y=x - x.mean())
    whole = schedulers.plan(fusion, tensors, 0)
    winners = Winners([(Key.of(CARD.name, fusion, whole.problem), whole.params)])
    monkeypatch.setattr(preferences, "_current", preferences.Preferences(winners))
    schedulers.leave_sms_free(20)
    assert whole.params.cooperative
    assert whole.params.grid_splits == CARD.sm_count
    assert schedulers.plan(fusion, tensors, 0).params.grid_splits == CARD.sm_count - 20
    schedulers.leave_sms_free(None)
    assert schedulers.plan(fusion, tensors, 0).params == whole.params
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    assert schedulers.plan(fusion, tensors, 0).params.grid_splits == CARD.sm_count - 16
    with pytest.raises(ValueError, match="a whole number from 0, not -1"):
        schedulers.leave_sms_free(-1)


def test_saving_adds_to_a_file(tmp_path):
    keys = [Key.of_version_1("a", PROBLEM), Key.of("a", FUSION, PROBLEM), Key.of("b", FUSION, PROBLEM)]
    for key in keys:
        Winners([(key, TUNED)]).save(tmp_path / "winners.json")
    assert list(Winners.read(tmp_path / "winners.json").entries) == keys


def test_a_winner_goes_before_one_from_version_1():
    other = schedule(PROBLEM, CARD)
    old, new = (Key.of_version_1(CARD.name, PROBLEM), other), (Key.of(CARD.name, FUSION, PROBLEM), TUNED)
    assert Winners([old]).find(FUSION, PROBLEM, CARD) == other
    assert Winners([old, new]).find(FUSION, PROBLEM, CARD) == TUNED


def test_a_winner_is_for_one_fusion_on_all_of_its_operands(tmp_path):
    x, scale = tensor("x"), tensor("scale")

    def planned(value, scale_type="float32"):
        tensors = {"x": TensorSpec((512, 64), "float32"), "scale": TensorSpec((1, 64), scale_type)}
        return schedulers.plan(Fusion("f", y=value * scale), tensors, 0, device=CARD)

    measured = planned(x.sum())
    others = [planned(x.sum() + (x * x).sum()), planned(x.exp().sum()), planned(x.sum(), "float16")]
    best = schedule(measured.problem, CARD, flip_grid=not measured.params.flip_grid)
    Winners([(Key.of(CARD.name, measured.fusion, measured.problem), best)]).save(tmp_path / "winners.json")
    winners = Winners.read(tmp_path / "winners.json")
    again = planned(x.sum())
    assert winners.find(again.fusion, again.problem, CARD) == best
    assert [winners.find(other.fusion, other.problem, CARD) for other in others] == [None] * 3


@pytest.mark.parametrize(
    "size",
    [
        Size(2, 4, 3, 3),
        Size(2, 4, 3, 3, op="instance_norm", layout="contiguous"),
        Size(2, 4, 3, 3, op="group_norm", groups=2),
        *(Size(3, 8, op=op) for op in ("layer_norm", "rms_norm", "softmax", "log_softmax")),
        *(Size(3, 8, op=op, dims=(0,)) for op in ("sum", "argmax", "var_mean")),
    ],
    ids=str,
)
def test_an_op_asks_for_the_winner_that_a_sweep_of_it_saves(monkeypatch, size):
    x = randn(*size.tensor_shape)
    x = x.contiguous(memory_format=torch.channels_last) if size.layout == "channels_last" else x
    vectors = dict(zip(("running_mean", "running_var", "weight", "bias"), channel_vectors(x), strict=True))
    affine = {"weight": vectors["weight"], "bias": vectors["bias"]}
    arguments, options = {
        "batch_norm": ((), vectors | {"training": True}),
        "instance_norm": ((), affine),
        "group_norm": ((size.groups,), affine),
        "layer_norm": (((size.c,),), affine),
        "rms_norm": (((size.c,),), {"weight": vectors["weight"]}),
    }.get(size.op, (size.dims, {}))
    asked = []
    monkeypatch.setattr(preferences, "_current", preferences.Preferences(Winners()))
    monkeypatch.setattr(Winners, "find", lambda _, *question: asked.append(Key.of("card", *question[:2])))
    outcome(getattr(functional, size.op), (x, *arguments), options)
    for workload in workloads([size], DIRECTIONS, "float32"):
        assert Key.of("card", workload.subject().fusion, workload.problem()) in asked


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "version 3"),
        ({"format": "x"}, "not a file that"),
        ({"winners": [{}]}, "winner 1 lacks"),
        ({"winners": [{"card": "a", "problem": "b", "fusion": 0}]}, "winner 1 names a fusion"),
        ({"fusions": [{}]}, "no saved fusion"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_and_left_untouched(tmp_path, change, cause):
    path = tmp_path / "winners.json"
    Winners().save(path)
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    for use in (schedulers.load_winners, Winners().save):
        with pytest.raises(ValueError, match=cause):
            use(path)
    assert path.read_text() == text
