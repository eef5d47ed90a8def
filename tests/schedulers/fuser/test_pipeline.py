"""Each stage can be seen and switched off, and deciding changes no graph."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from schedulers import fuser
from schedulers.fuser import pipeline
from schedulers.fuser.lower import region_op
from schedulers.fuser.lower.replacement import Editor
from schedulers.fuser.partition import candidates, choosing
from schedulers.fuser.settings import Settings
from tests.schedulers.fuser.checker import check_graph
from tests.schedulers.fuser.support import assert_same_step, checked, decisions, fast, images, randn, real


def every_stage(x, kernel, bias, rows, weight, angles):
    h = F.conv2d((x * 2).contiguous(), kernel, bias)
    h = F.interpolate(F.max_pool2d(F.group_norm(h, 2).relu(), 2), scale_factor=2)
    scale = h.square().mean((2, 3), True)
    response = h * (scale / scale.mean(1, True)).tanh()
    first, second = rows.split([3, 5], 1)
    gated = torch.cat([first.erf() * 2, second.erf() * 3], 1) @ weight
    turned = (gated * angles.cos()).cumsum(0).softmax(-1)
    product = rows @ weight
    chosen = rows.sigmoid().amax(1) + rows.log_softmax(1).sum(1) + rows.topk(2)[0].sum(1)
    return response, turned @ weight.T, chosen, product * 2, (product.detach() * 2).sum(0)


def inputs():
    kernel = randn(8, 8, 3, 3).detach().to(memory_format=torch.channels_last).requires_grad_()
    return images(2, size=6), kernel, randn(8), randn(3, 8), randn(8, 1025), randn(1025)


def stages_of(function, *arguments, **settings):
    with fuser.report() as report:
        decisions(function, *arguments, **settings)
    return {change.stage for change in report.changes}, report


def test_each_stage_is_reported_and_can_be_excluded():
    found, report = stages_of(every_stage, *inputs())
    # These have tests of their own: they act only on CUDA, at real sizes or in inference.
    assert found == set(pipeline.NAMES) - {
        "broadcasts",
        "dropout",
        "one_hot_scatters",
        "pooling",
        "sizes",
        "output_layer",
        "crowded_scatters",
        "added_scatters",
        "permutations",
        "short_sums",
        "many_tensors",
        "equal_casts",
        "early_casts",
        "attention_strides",
        "pool_edges",
        "residuals",
    }
    assert "\nstage group_norm: 1 place\n" in str(report)
    torch.compiler.reset()
    excluded = [name for name in pipeline.NAMES if name != "regions"]
    assert stages_of(every_stage, *inputs(), exclude=excluded)[0] == {"regions"}


def test_with_every_stage_excluded_the_graph_is_torchs():
    graphs = []
    found = checked(every_stage, *inputs(), tolerance=1e-3, **fast(graphs, exclude=pipeline.NAMES))
    assert {decision.reason for decision in found if decision.op not in ("cumsum", "topk")} == {
        "the stage regions is excluded"
    }
    assert not any("schedulers" in graph.code for graph in graphs)


def test_a_change_names_its_layer_and_survives_the_cache():
    model, reports = nn.Sequential(nn.Identity(), nn.GroupNorm(2, 8)).to(images().device), []
    for _ in range(2):
        torch.compiler.reset()
        with fuser.report() as report:
            assert_same_step(torch.compile(model, **real()), model, images())
        reports.append(report)
    assert fuser.Change("group_norm", "1") in reports[0].changes
    assert reports[1].changes == reports[0].changes


def test_an_unknown_stage_gets_a_warning_and_a_lone_name_an_error():
    with pytest.warns(UserWarning, match="cannot exclude 'regoins'.*Did you mean 'regions'"):
        decisions(lambda x: x.sum(1), randn(4, 6, grad=False), exclude=["regoins"])
    with pytest.raises(TypeError, match="a list of names"):
        fuser.PreGradPass(exclude="regions")


def traced(function, *arguments):
    return make_fx(function, tracing_mode="fake")(*arguments).graph


def test_choosing_edits_nothing_and_its_result_applies_to_a_copy():
    def function(x):
        return ((x - x.mean(1, True)).flip(0) * 2).amax(0)

    graph, twin, settings = (
        *(traced(function, randn(4, 6, grad=False)) for _ in range(2)),
        Settings(force=True),
    )
    before = str(graph), [list(node.meta) for node in graph.nodes]
    partition = choosing.choose_regions(graph, settings)
    assert (str(graph), [list(node.meta) for node in graph.nodes]) == before
    editor = Editor(twin, settings)
    for replacement in pickle.loads(pickle.dumps(partition.replacements)):
        editor.make(replacement)
    check_graph("regions", twin)
    assert len(region_op.regions_in(twin)) == 2


def test_a_smaller_region_gets_its_turn_where_the_largest_cannot_run(monkeypatch):
    generate = region_op.program_of

    def without_sines(plan):
        if any(value.op == "sin" for value in plan.fusion.values):
            raise ValueError("no sines")
        return generate(plan)

    monkeypatch.setattr(region_op, "program_of", without_sines)
    inputs = randn(4, 6, grad=False), randn(4, 6, grad=False)
    (decision,) = checked(lambda x, y: x.cos().softmax(1) * y.sin(), *inputs)
    assert (decision.taken, decision.fused) == (True, ("cos",))
    (decision,) = checked(lambda x, y: (x * y).sin().sum(1), *inputs)
    assert (decision.taken, decision.fused) == (True, ())


@pytest.mark.parametrize(("slowdown", "taken"), [(1, [True, True]), (100, [True, False])])
def test_a_smaller_region_gets_its_turn_where_the_largest_does_not_pay(monkeypatch, slowdown, taken):
    cost_of = candidates.cost_of

    def with_slow_second_sums(plan, region, boundary):
        cost = cost_of(plan, region, boundary)
        return (
            cost._replace(us=cost.us * slowdown) if plan.second_dims or not plan.problem.fastest_dim else cost
        )

    def function(x):
        return x.softmax(1), x.sum(0)

    monkeypatch.setattr(candidates, "cost_of", with_slow_second_sums)
    found = decisions(function, torch.empty(8192, 16385, dtype=torch.bfloat16), force=False, on_plan=print)
    assert [decision.taken for decision in found] == taken


def test_the_checker_names_the_stage_that_broke_the_graph():
    graph = traced(lambda x: x.sum(1) + 1, randn(4, 6, grad=False))
    pipeline.after_autograd(graph, Settings(force=True))
    result = graph.output_node().all_input_nodes[0]
    result.meta["val"] = result.meta["val"][:2]
    with pytest.raises(AssertionError, match=r"after the stage mine: .* gives"):
        check_graph("mine", graph)


def test_our_option_without_its_prefix_gets_the_right_name():
    with pytest.raises(Exception, match=r"Did you mean 'schedulers\.exclude'"):
        torch.compile(lambda x: x.sum(1), **real(exclude=["regions"]))(randn(4, 6))
