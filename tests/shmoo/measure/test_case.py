import pytest
import torch

import schedulers
from heuristics import schedule
from schedulers import Fusion, TensorSpec, scalar, tensor, where
from schedulers.ir.places import bounded
from schedulers.ir.value import constant
from shmoo import Size
from shmoo.measure import footprint, peers
from shmoo.measure.case import Case
from shmoo.results.row import LIMIT
from shmoo.workload import DIRECTIONS, Workload, workloads
from tests.conftest import DEVICE, HAS_GPU
from tests.schedulers.support import CARD

ONE_OF_EACH = [
    Size(2, 8, 5, 5),
    Size(2, 8, 5, 5, layout="contiguous"),
    Size(2, 12, 5, 5, op="group_norm", groups=4),
    Size(2, 4, 5, 5, op="instance_norm"),
    *(Size(6, 40, op=op) for op in ("layer_norm", "rms_norm", "softmax")),
    Size(40, 6, op="log_softmax", dims=(0,)),
    *(Size(40, 6, op=op, dims=(0,)) for op in ("sum", "argmax", "var_mean")),
    Size(3, 4, 5, 6, op="logsumexp", dims=(1, 3)),
]
every_workload = pytest.mark.parametrize("workload", workloads(ONE_OF_EACH, DIRECTIONS, None), ids=str)


def case_of(workload):
    return Case(workload, torch.empty(0, device=DEVICE).device, sets=2)


def own_plan():
    """It needs positive inputs, updates a tensor in place, and has an expanded, misaligned input."""
    x, gate = tensor("x"), tensor("gate")
    y = where(gate > 1, x.log(), gate) / x.amax() * scalar("gain")
    fusion = Fusion("own", y=y, seen=tensor("seen") + x.sum(), columns=y.sum(axis_set=1))
    specs = {"x": TensorSpec((6, 40), "float32"), "seen": TensorSpec((6, 1), "float32")}
    specs["gate"] = TensorSpec((6, 40), "float16", (0, 1), alignment=2)
    return schedulers.plan(fusion, specs, 1, second_dims=0, device=CARD)


@pytest.mark.parametrize("workload", [*every_workload.args[1], Workload.of_plan(own_plan())], ids=str)
def test_the_check_passes_a_right_kernel_every_time_and_catches_a_fault_in_any_output(workload):
    case = case_of(workload)
    call, first = case.calls(schedule(workload.problem(), CARD))[0], case.sets[0]
    inputs = {name: t.clone() for name, t in first.items() if name not in case.fusion.outputs}
    assert [case.check_call(call), case.check_call(call)] == [None, None]
    assert all(torch.equal(first[name], before) for name, before in inputs.items())
    for name in case.fusion.outputs:
        spoiled = first[name].clone()
        spoiled[(-1,) * spoiled.dim()] += (spoiled.abs().max() * 0.04 + spoiled.dtype.is_signed).to(
            spoiled.dtype
        )
        assert case.check({name: spoiled}).startswith(f"{name} differs")
    assert case.check_call(lambda: None)


def test_the_check_is_tight_enough_for_the_small_values_of_a_long_softmax():
    case = case_of(Workload(*workloads([Size(2, 8192, op="softmax")], ["forward"], None)[0]))
    y = case.sets[0]["x"].float().softmax(1)
    assert case.check({"y": y.bfloat16()}) is None
    assert case.check({"y": (y * 1.1).bfloat16()})


@every_workload
def test_torch_agrees_with_a_reference_that_is_worked_out_in_pieces(workload, monkeypatch):
    monkeypatch.setattr(footprint, "PIECE_ELEMENTS", 100)
    case = case_of(workload)
    # On a CPU torch lacks the first, and keeps the second's statistics in the input's type.
    name = (
        "torch.compile"
        if workload.op in ("rms_norm_backward", "layer_norm_backward") and not HAS_GPU
        else "aten"
    )
    monkeypatch.setattr(peers, "_compiled", lambda w, compiled=peers._compiled: compiled(w, decomposed))
    results = peers.calls(name, case)[0]()
    results = [results] if isinstance(results, torch.Tensor) else results
    kept = len(results) if workload.direction == "backward" else 1
    assert case.check(dict(zip(case.fusion.outputs, results[:kept], strict=False))) is None
    moved = peers.calls(LIMIT, case)[0]()
    assert moved.nbytes == workload.tensor_bytes // (2 if workload.family == "plain reductions" else 1)


def decomposed(graph, inputs):
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(graph, select_decomp_table(), tracing_mode="fake")(*inputs)


def test_a_plan_is_given_to_the_compiler_as_torchs_own_ops(monkeypatch):
    case = case_of(Workload.of_plan(own_plan()))
    monkeypatch.setattr(peers, "_compiled", lambda w, compiled=peers._compiled: compiled(w, "aot_eager"))
    results = peers.calls("torch.compile", case)[0]()
    assert case.check(dict(zip(case.fusion.outputs, results, strict=True))) is None


def test_indices_are_drawn_within_an_axis_that_their_table_has_merged_with_another():
    row, column = (bounded(tensor(name), constant(5)) for name in ("row", "column"))
    fusion = Fusion("looked_up", y=tensor("x").gather(0, row * 5 + column).sum())
    specs = dict.fromkeys(("row", "column"), TensorSpec((40, 1), "int64"))
    plan = schedulers.plan(fusion, specs | {"x": TensorSpec((25, 32), "float32")}, 1, device=CARD)
    case = case_of(Workload.of_plan(plan))
    assert case.sets[0]["row"].max() == 4
    assert case.check_call(case.calls(plan.params)[0]) is None


def test_a_plan_with_no_finite_result_is_refused():
    fusion = Fusion("endless", y=(tensor("x") / 0).sum())
    with pytest.raises(ValueError, match="no finite result"):
        case_of(Workload.of_plan(schedulers.plan(fusion, {"x": TensorSpec((4, 8), "float32")}, 1)))


@every_workload
def test_rewriting_the_inputs_changes_neither_their_values_nor_their_versions(workload):
    case = case_of(workload)
    inputs = [t for tensors in case.sets for name, t in tensors.items() if name in case.fusion.inputs]
    before = [(t.clone(), t._version) for t in inputs]
    case.rewrite_inputs()
    for t, (values, version) in zip(inputs, before, strict=True):
        assert torch.equal(t, values)
        assert t._version == version


def test_an_fp16_weights_gradient_over_many_elements_stays_finite():
    (workload,) = workloads([Size(4, 8, 256, 256, op="group_norm", groups=1)], ["backward"], "float16")
    case = Case(workload, torch.device("cpu"), sets=1)
    rounded = {name: case._expected[name].half() for name in ("dweight", "dbias")}
    assert case.check(rounded) is None
