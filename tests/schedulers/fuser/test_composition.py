"""The backend beside all that torch.compile is used with."""

import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from schedulers import fuser
from schedulers.fuser.lower import region_op, replacement, to_fusion
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import (
    Checkpointed,
    assert_all_taken,
    assert_near,
    assert_same_step,
    checked,
    decisions,
    fast,
    followed,
    images,
    randn,
    real,
    step,
    trained,
    twins,
)


def mlp(width=12):
    return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU(), nn.Linear(width, width))


class Traced(nn.Sequential):
    """Dynamo starts no graph in one of torch's own files."""

    def forward(self, x):
        return super().forward(x)


def centred(x):
    return x - x.mean(1, True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype):
    model, eager = twins(nn.Sequential(followed(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()), mlp(16)))
    compiled = torch.compile(model, **fast())
    with fuser.report() as report:
        for each in (compiled, eager):
            each.forward = torch.autocast(DEVICE, dtype)(each.forward)
        assert_same_step(compiled, eager, images(1, size=16), tolerance=8 * torch.finfo(dtype).eps)
    assert_all_taken(report.decisions)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    model, eager = twins(nn.Sequential(nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.ReLU(), mlp(4)).eval())
    with mode(), fuser.report() as report:
        x = images().detach()
        assert_near([torch.compile(model, **fast())(x)], [eager(x)])
    assert [(d.op, d.taken) for d in report.decisions] == [("group_norm", True), ("layer_norm", True)]


def test_a_checkpointed_norm_is_taken_again_in_backward():
    found = trained(Checkpointed(mlp()), randn(5, 12), fullgraph=True)
    assert_all_taken(found)
    assert "0.1" in [decision.layer for decision in found]


def test_one_graph_serves_every_size():
    def function(x, weight):
        heads = F.layer_norm(x, x.shape[-1:], weight).flatten(0, 1)
        return heads.softmax(0) / x.shape[0], x.var((0, 2)), x.flatten(1).argmax(1)

    compiled = torch.compile(function, dynamic=True, fullgraph=True, **fast(graphs := []))
    with fuser.report() as report:
        for shape in [(3, 5, 7), (2, 9, 40)]:
            assert_same_step(compiled, function, randn(*shape), randn(shape[-1]))
    assert_all_taken(report.decisions)
    assert len(graphs) == 2


def test_a_dynamic_row_may_outgrow_the_sums_across_rows():
    def function(x):
        return centred(x), x.sum(0)

    compiled = torch.compile(function, dynamic=True, fullgraph=True, **fast())
    for shape in [(3, 7), (2, 40_000)]:
        assert_same_step(compiled, function, randn(*shape, grad=False))


def test_a_size_that_depends_on_data_is_left():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = checked(lambda x: (x[x[:, 0] > 0].sum(0), centred(x)), randn(9, 4, grad=False))
    assert [decision.taken for decision in found] == [False, True]


def test_inductor_with_dynamic_shapes_and_turned_layouts():
    layout, model = torch.contiguous_format, followed(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU())
    batches = images(5, layout), images(3, layout, size=6)
    found = trained(model, *batches, layout=layout, dynamic=True, **real(force_layout_optimization=True))
    assert_all_taken(found)


def test_regions_in_branches():
    def function(x):
        return torch.cond(x[0, 0] > 0, centred, lambda x: x.softmax(1), (x,))

    compiled, x = torch.compile(function, fullgraph=True, **real()), randn(4, 6, grad=False)
    with fuser.report() as report:
        assert_near([compiled(x), compiled(-x)], [function(x), function(-x)])
    assert sorted((d.op, d.taken) for d in report.decisions) == [("mean", True), ("softmax", True)]


class SinesToCosines(CustomGraphPass):
    """Like many passes, it gives its new nodes no fake value."""

    def __call__(self, graph):
        for old in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            with graph.inserting_before(old):
                old.replace_all_uses_with(graph.call_function(torch.ops.aten.cos.default, old.args))
            graph.erase_node(old)

    def uuid(self):
        return "sines to cosines"


@pytest.mark.parametrize("where", ["options", "config"])
def test_a_users_own_pass_runs_first(where):
    own, x = {"post_grad_custom_post_pass": SinesToCosines()}, randn(4, 6, grad=False)
    with torch._inductor.config.patch(own if where == "config" else {}), fuser.report() as report:
        y = torch.compile(lambda x: centred(x.sin()), **fast(options=own if where == "options" else {}))(x)
    assert_near([y], [centred(x.cos())])
    assert_all_taken(report.decisions)


@pytest.mark.parametrize("as_pass", [False, True])
def test_a_warm_cache_gives_the_same_results_and_report(as_pass):
    how = {"backend": "inductor", "options": {"pre_grad_custom_pass": fuser.PreGradPass(force=True)}}
    reports, hits = [], []
    with fresh_cache():
        for _ in range(2):
            torch.compiler.reset()
            counters.clear()
            reports.append(checked(lambda x: x.softmax(1), randn(4, 6), **how if as_pass else real()))
            hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1]
    assert_all_taken(reports[0])
    assert reports[0][0].backward_params
    assert reports[1] == reports[0]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(to_fusion.Lowering, "call"), (region_op, "program_of"), (replacement.Editor, "_erase_unused")],
)
def test_a_failure_leaves_the_region_with_its_reason(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_: operator.getitem({}, "broken"))
    found = checked(lambda x: F.layer_norm(x, (6,)), randn(4, 6))
    assert {(d.taken, d.reason) for d in found} == {(False, "it cannot be scheduled: KeyError('broken')")}


def test_all_is_left_under_a_cpp_wrapper():
    with torch._inductor.config.patch(cpp_wrapper=True):
        (decision,) = decisions(centred, randn(4, 6, grad=False))
    assert "launched from Python" in decision.reason


@pytest.fixture
def _process_group(tmp_path):
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("_process_group")
def test_distributed_data_parallel():
    model, eager = twins(Traced(mlp(512), mlp(512)))
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    compiled = torch.compile(parallel, **fast(graphs := [], cooperative=False))
    with fuser.report() as report:
        for _ in range(2):
            assert_same_step(compiled, eager, randn(5, 512))
    assert len(graphs) > 2  # Dynamo split the model between buckets
    assert_all_taken(report.decisions)
    assert [d.layer for d in report.decisions if d.op == "layer_norm" and d.backward_params] == ["0.1", "1.1"]


@pytest.mark.usefixtures("_process_group")
def test_fully_sharded_data_parallel():
    eager = nn.Sequential(mlp(), mlp()).to(DEVICE)
    model, mesh, x = copy.deepcopy(eager), init_device_mesh(DEVICE, (1,)), randn(5, 12)
    for block in model:
        block.forward = torch.compile(block.forward, **fast())
        fully_shard(block, mesh=mesh)
    with fuser.report() as report:
        found = step(fully_shard(model, mesh=mesh), x)
    assert_near([t.full_tensor() if hasattr(t, "full_tensor") else t for t in found], step(eager, x))
    assert_all_taken(report.decisions)
