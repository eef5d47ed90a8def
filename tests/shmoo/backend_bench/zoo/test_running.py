"""The parent's side: what becomes of failures, and how results are shown."""

import threading
from types import SimpleNamespace

import pytest

from heuristics import Device
from shmoo.backend_bench.crew import NO_TIME, Failed, open_crew
from shmoo.backend_bench.runner import Crowded, run_entries
from shmoo.backend_bench.sides import outside_products
from shmoo.backend_bench.zoo import printing, results
from shmoo.backend_bench.zoo.drawing import draw
from shmoo.backend_bench.zoo.entry import Method, Trial
from shmoo.terminal import console

IDLE = SimpleNamespace(stop=lambda: None)


def test_an_entry_that_fails_loses_no_other():
    def work(name, worker, alone):
        try:
            return name, crew.call(worker, name, "tests.shmoo.backend_bench.zoo.fake_tasks:act", name=name)
        except Failed as failure:
            return name, failure.status

    with open_crew(False, None, print) as crew:
        crew.start_measuring(longest=2)
        found = dict(run_entries(["a", "raise", "b", "abort", "hang", "c"], [crew.worker()], work))
    assert [found[name] for name in ("raise", "abort", "hang")] == ["error", "crashed", "timeout"]
    assert found["a"] == found["b"] != found["c"] > 0


def test_a_crowded_entry_runs_alone_at_the_end_and_one_with_no_time_has_no_result():
    def work(name, worker, alone):
        if name == "large" and not alone:
            raise Crowded
        if name == "late":
            raise Failed("the budget ran out", NO_TIME)
        return name, alone

    *others, last = run_entries(["large", "a", "late", "b"], [IDLE, IDLE], work)
    assert (sorted(others), last) == ([("a", False), ("b", False)], ("large", True))


def both(stock, fused):
    return {"stock": stock, "fused": fused}


def errors(fused):
    return {"errors": both({"outputs": {"y": 0.01}}, {"outputs": {"y": fused}}), "note": None}


ANSWERS = {
    "describe": {"model": "[red]net", "blocks": {"a": "Block"}, "sizes": [[8]], "weights": 1, "notes": []},
    "trace": [{"layer": "a", "op": "sum", "taken": False, "reason": "it cannot be scheduled: KeyError()"}],
    "compile_plans": [
        {
            "name": "fused_mean",
            "shape": [8, 4],
            "fits": True,
            "refusals": ["too much shared memory"],
            "kernels": [{"registers": 255, "spill_bytes": 72, "shared_bytes": 2048}],
        }
    ],
    "begin": "a card",
    "build": {"compile_seconds": 2.0, "decisions": []},
    "check": errors(0.015),
    "survey": {"peak_bytes": both(100, 90), "can_capture": True},
    "rounds_us": both([30.0, 31.0, 90.0], [15.5]),
    "kernels_us": both({"nvjet_tst": 10, "triton_poi_fused_addmm_0": 21}, {"fused_convolution_kernel": 7}),
}
PLANNED, MEASURED = Method(Device.named("h100")), Method()


def tried(method, failing=(), status="error", alone=True, **answers):
    def call(worker, what, function, side="", **arguments):
        task = function.partition(":")[2]
        if f"{task} {side}".strip() in failing:
            raise Failed(f"{what}: planted\ntraceback", status)
        return (ANSWERS | answers).get(task)

    crew = SimpleNamespace(call=call, turn=threading.Lock(), gpu_lock="")
    return Trial(method, crew, draw("timm/net", 0, {}), IDLE, alone).run()


@pytest.mark.parametrize(
    ("method", "failing", "status"),
    [
        (PLANNED, [], results.OK),
        (PLANNED, ["describe"], results.NOT_SLICED),
        (PLANNED, ["trace fused"], results.FAILED),
        (PLANNED, ["trace fused", "trace stock"], results.BOTH_FAIL),
        (PLANNED, ["compile_plans"], results.FAILED),
        (MEASURED, [], results.OK),
        (MEASURED, ["build fused"], results.FAILED),
        (MEASURED, ["build fused", "build stock"], results.BOTH_FAIL),
        (MEASURED, ["build stock"], results.STOCK_FAILS),
        (MEASURED, ["check"], results.FAILED),
        (MEASURED, ["capture fused"], results.FAILED),
        (MEASURED, ["capture stock"], results.OK),
        (MEASURED, ["kernels_us"], results.OK),
    ],
)
def test_a_failure_is_ours_only_if_stock_has_none(method, failing, status, capsys):
    result = tried(method, failing)
    assert result.status == status
    assert ("planted" in printing.slice_text(result)) == bool(failing)
    assert results.SliceResult.from_dict(result.to_dict()) == result
    printing.print_summary(console(), [result], unfinished=0)
    assert f"1; {status}: 1." in capsys.readouterr().out


def test_a_lack_of_memory_fails_only_a_slice_that_runs_alone():
    with pytest.raises(Crowded):
        tried(MEASURED, ["build fused"], "out_of_memory", alone=False)
    assert tried(MEASURED, ["build fused"], "out_of_memory").status == results.FAILED


def test_the_figures_against_stock():
    result = tried(MEASURED)
    assert [getattr(result, name) for name in results.RATIOS] == pytest.approx([2, 3, 0.9, 1, 1.5])


@pytest.mark.parametrize("error", [0.021, None])
def test_an_error_over_twice_stocks_is_flagged(error):
    result = tried(MEASURED, check=errors(error))
    assert (result.status, result.worst.tensor, result.is_our_fault) == (results.INACCURATE, "y", True)


def test_the_summary_names_fall_backs_spills_and_errors(capsys):
    result = tried(PLANNED)
    printing.print_summary(console(), [result], unfinished=2)
    text = capsys.readouterr().out
    for expected in ("too much shared memory", "KeyError()", "1 (100.0%); spill: 1", "Not finished: 2"):
        assert expected in text
    assert "[red]net" in printing.slice_text(result)


def test_libraries_products_are_told_from_other_kernels():
    products = [
        "sm90_xmma_wgrad_implicit_gemm_indexed_bf16bf16_kernel__5x_cudnn",
        "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64>>",
        "void at::native::(anonymous namespace)::conv_depthwise2d_forward_kernel<3>",
    ]
    others = ["triton_poi_fused_convolution_0", "fused_mean_kernel", "Memset (Device)", "convert_kernel"]
    assert outside_products(dict.fromkeys(products, 100.0) | dict.fromkeys(others, 1.0)) == len(others)
