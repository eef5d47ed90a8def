"""`exclude` keeps every stage out of a layer, however the model is cut into graphs."""

from functools import wraps

import pytest
import torch
from torch import nn
from torch._inductor.utils import fresh_cache

import schedulers
from schedulers import fuser
from schedulers.fuser import pipeline
from tests.schedulers.fuser.support import (
    assert_same_step,
    decisions,
    fast,
    images,
    randn,
    real,
    trained,
)
from tests.schedulers.fuser.test_pipeline import every_stage, inputs

pytestmark = pytest.mark.filterwarnings("error:cannot exclude", "error:excluding")


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.first, self.second, self.breaks = nn.Softmax(1), nn.Softmax(1), breaks

    def forward(self, x):
        x = self.first(x @ x)  # the products keep the regions apart
        if self.breaks:
            torch._dynamo.graph_break()
        return self.second(x @ x)


class Model(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(breaks) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def launches_and_report(cut, exclude):
    """How many of our kernels a call launches, and the layers that the report gives as excluded."""
    model, how = Model(breaks=cut == "breaks"), fast(exclude=exclude)
    for number, block in enumerate(model.blocks if cut == "blocks" else ()):
        model.blocks[number] = torch.compile(block, **how)
    compiled = model if cut == "blocks" else torch.compile(model, **how)
    x = randn(6, 6, grad=False)
    with fuser.report() as report:
        torch.testing.assert_close(compiled(x), Model()(x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    launched = sum(event.name == "schedulers::region" for event in profile.events())
    return launched, [d.layer for d in report.decisions if d.reason == "its layer is excluded"]


@pytest.mark.parametrize("cut", ["whole", "breaks", "blocks"])
def test_one_layer_of_one_block_is_left_out(cut):
    assert launches_and_report(cut, ["blocks.1.second"]) == (5, ["blocks.1.second"])


@pytest.mark.parametrize(
    ("cut", "entry", "launches"),
    [("whole", "*.first", 3), ("breaks", "blocks.[02]", 2), ("blocks", "first", 3), ("blocks", "*", 0)],
)
def test_globs_parents_and_the_names_within_a_compiled_block(cut, entry, launches):
    assert launches_and_report(cut, [entry])[0] == launches


def test_an_entry_that_matches_nothing_gets_a_warning_with_a_hint():
    with pytest.warns(
        UserWarning, match=r"cannot exclude 'block\.1\.first'.*Did you mean 'blocks\.1\.first'"
    ):
        assert launches_and_report("blocks", ["block.1.first"])[0] == 6


def test_an_op_outside_any_layer_goes_by_its_name_in_whichever_graph():
    def function(x):
        y = x.softmax(1)
        torch._dynamo.graph_break()
        return y.amax(0)

    with fuser.report() as report:
        torch.compile(function, **fast(exclude=["softmax", "amax"]))(randn(4, 6, grad=False))
    assert [(d.layer, d.taken) for d in report.decisions] == [("softmax", False), ("amax", False)]


def test_no_stage_changes_an_excluded_layer():
    class Whole(nn.Module):
        forward = staticmethod(every_stage)

    graphs = []
    with fuser.report() as report:
        decisions(Whole(), *inputs(), graphs=graphs, exclude=["*"])
    assert {change.stage for change in report.changes} <= set(pipeline.SAFEGUARDS)
    assert len(graphs) == 2
    assert not any("schedulers" in graph.code or "excluded" in graph.code for graph in graphs)


def test_a_neighbours_region_does_not_take_it_in():
    model = nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 1, bias=False))
    with fuser.report() as report:
        found = trained(model, images(), **fast(exclude=["1"]))
    assert [(d.layer, d.taken, d.fused) for d in found] == [("0", True, ())]
    assert "1" not in {change.layer for change in report.changes}


def test_the_caches_tell_excluded_blocks_from_the_others():
    model, how = Model(), real(**{"schedulers.exclude": ["blocks.2"]})
    for block in model.blocks:
        block.compile(**how)
    with fresh_cache(), fuser.report() as report:
        assert_same_step(model, Model(), randn(6, 6, grad=False))
    assert [(d.layer, d.taken) for d in report.decisions] == [
        ("blocks.0.first", True),
        ("blocks.0.second", True),
        ("blocks.2.first", False),
        ("blocks.2.second", False),
    ]


def decorated(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Decorated(Model):
    forward = decorated(Model.forward)


@pytest.mark.parametrize("way", ["decorated method", "wrapped forward", "decorated blocks", "function"])
def test_names_are_those_of_named_modules_behind_any_wrapper(way):
    model, how = Decorated() if way == "decorated method" else Model(), fast(exclude=["blocks.1.second"])
    if way == "wrapped forward":  # as accelerate does for mixed precision
        model.forward = decorated(model.forward)
    if way == "decorated blocks":
        kind = type("DecoratedBlock", (Block,), {"forward": decorated(Block.forward)})
        model.blocks = nn.ModuleList(torch.compile(kind(False), **how) for _ in range(3))
    else:
        model = torch.compile(decorated(model) if way == "function" else model, **how)
    with fuser.report() as report:
        model(randn(6, 6, grad=False))
    assert [d.layer for d in report.decisions if not d.taken] == ["blocks.1.second"]
    assert "blocks.0.first" in [d.layer for d in report.decisions]


GLOBAL_BLOCK = Block(breaks=False)


def test_a_functions_layers_have_the_same_names_in_a_compile_and_in_capture():
    block, x = Block(breaks=False), randn(6, 6, grad=False)
    for function, *given in [
        (lambda x: GLOBAL_BLOCK(x), x),
        (lambda x: block(x), x),
        (lambda x, b: b(x), x, block),
    ]:
        with fuser.report() as report:
            schedulers.capture(function, *given, force=True)
        for found in (report.decisions, decisions(function, *given)):
            assert [d.layer for d in found] == ["first", "second"]


def test_a_layer_that_never_runs_gets_a_warning():
    model = Model()
    model.spare = nn.Softmax(1)
    with pytest.warns(UserWarning, match="excluding 'spare' has no effect"):
        decisions(model, randn(6, 6, grad=False), exclude=["spare"])
