"""The parent's side: what becomes of failures, and how results are shown."""

from types import SimpleNamespace

import pytest

from heuristics import Device
from shmoo.backend_bench.runner import Failed, open_runner
from shmoo.backend_bench.sides import outside_products
from shmoo.backend_bench.zoo import printing, results
from shmoo.backend_bench.zoo.drawing import draw
from shmoo.backend_bench.zoo.entry import Method, SliceEntry

IDLE = SimpleNamespace(stop=lambda: None)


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
    "plans_us": [
        {"name": "fused_sum", "shape": [8, 4], "predicted_us": predicted, "measured_us": 4.0}
        for predicted in (3.2, 10.0)
    ],
    "kernels_us": both({"nvjet_tst": 10, "triton_poi_fused_addmm_0": 21}, {"fused_convolution_kernel": 7}),
}
PLANNED, MEASURED = Method(Device.named("h100")), Method()


def tried(method, failing=(), status="error", **answers):
    def call(worker, what, function, side="", **arguments):
        task = function.partition(":")[2]
        if f"{task} {side}".strip() in failing:
            raise Failed(f"{what}: planted\ntraceback", status)
        return (ANSWERS | answers).get(task)

    with open_runner(False, print, timeout=1) as runner:
        runner.call = call
        entries = [SliceEntry(runner, method, draw("timm/net", 0, {})) for _ in range(2)]
        return list(runner.run(entries, [IDLE, IDLE])).pop()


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
def test_a_failure_is_ours_only_if_stock_has_none(method, failing, status):
    result = tried(method, failing)
    assert result.status == status
    assert ("planted" in printing.slice_text(result)) == bool(failing)
    assert results.SliceResult.from_dict(result.to_dict()) == result
    assert f"1; {status}: 1." in printing.output(1).summary_text([result])


def test_a_lack_of_memory_fails_a_slice_that_also_has_it_alone():
    assert tried(MEASURED, ["build fused"], "out_of_memory").status == results.FAILED


def test_the_figures_against_stock():
    result = tried(MEASURED)
    assert [getattr(result, name) for name in results.RATIOS] == pytest.approx([2, 3, 0.9, 1, 1.5])
    assert "1 of 2 kernels within 25% of the measured one; the worst is out by 2.50×" in printing.output(
        1
    ).summary_text([result])


@pytest.mark.parametrize("error", [0.021, None])
def test_an_error_over_twice_stocks_is_flagged(error):
    result = tried(MEASURED, check=errors(error))
    assert (result.status, result.worst.tensor, result.is_our_fault) == (results.INACCURATE, "y", True)


def test_the_summary_names_fall_backs_spills_and_errors():
    result = tried(PLANNED)
    text = printing.output(3).summary_text([result])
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
