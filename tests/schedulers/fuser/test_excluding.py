"""`exclude` keeps every stage out of a layer, however the model is cut into graphs."""

import pytest
import torch
from torch import nn
from torch._inductor.utils import fresh_cache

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

pytestmark = pytest.mark.filterwarnings("error:there is no stage")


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
    with pytest.warns(UserWarning, match=r"no stage 'block\.1\.first'.*Did you mean 'blocks\.1\.first'"):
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
