"""The parent's side: choosing, failures and output."""

import json

import pytest
from typer.testing import CliRunner

from shmoo.backend_bench import runner
from shmoo.backend_bench.regions import benchmark
from shmoo.backend_bench.regions.choosing import case_names
from shmoo.backend_bench.regions.suite import CASES
from shmoo.cli import app


def test_a_crash_or_a_hang_loses_only_its_own_case(monkeypatch):
    monkeypatch.setattr(benchmark, "TASKS", "tests.shmoo.backend_bench.regions.fake_tasks")
    monkeypatch.setattr(benchmark, "usable_cores", lambda: 1)
    monkeypatch.setattr(runner, "discover_devices", lambda _: ["0"])
    monkeypatch.setattr(runner, "MEASURING_SECONDS", 1.5)
    arguments = "bench --suite regions:bias_gelu,adaln --json --profile --force"
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 1
    document = json.loads(result.stdout)
    crashing, hanging, fast, slow = document["cases"]
    assert crashing["failure"].startswith("build: the process exited with code 3")
    assert hanging["failure"].startswith("measure: no answer within")
    assert (fast["speedup"], fast["memory_ratio"], fast["warnings"]) == (8, 1.02, [])
    assert (fast["over_limit"], fast["speedup_over_liger"], slow["speedup_over_liger"]) == (1.25, None, 1.5)
    assert (document["geomean_speedup"], document["worst_speedup"]) == (pytest.approx(2), 0.5)
    assert (fast["fused"]["kernels_us"], slow["fused"]["kernels_us"]) == ({"region_kernel": 12}, {})
    assert json.loads(result.stdout.splitlines()[3].lstrip(",")) == fast
    for line in (
        "100.0     12.5    8.000  10.0  1.25  1.0e-03  1.0e-03  2.0e-03  2.0e-03    40    42  1 of 1",
        "adaln/dit_xl: no figures for Liger, after a failure in beside_liger: RuntimeError",
        "Liger 330.0 µs and fused 220.0, so 1.500×. Liger needs 7 MiB extra.",
        "Liger's output 0 is 5.0e-01 from stock's",
        "taken norm: layer_norm",
        "adaln/dit_b_512: the error of the gradient of x is nan",
        "mean of 2 of 4 cases: 2.000×",
        "Worst time: 0.500× in adaln/dit_b_512",
    ):
        assert " ".join(line.split()) in " ".join(result.stderr.split())


def test_regions_and_cases_are_chosen_by_name():
    assert case_names("regions") == list(CASES)
    assert case_names("regions:general,language") == list(CASES)
    assert case_names("regions:adaln/dit_b_512, add_rms_norm,adaln") == [
        "adaln/dit_b_512",
        "add_rms_norm/llama_1b",
        "add_rms_norm/llama_8b",
        "adaln/dit_xl",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench --suite regions", "needs a GPU"),
        ("bench --suite regions:adam", "no region named 'adam': choose from cross_entropy_odd"),
        ("bench --suite regions:adaln/dit", "no case named 'adaln/dit': choose from adaln/dit_xl"),
        ("bench --suite regions --batch 4", "--batch does not apply to the suite regions"),
        ("bench --suite regions --l2 warm", "--l2 does not apply to the suite regions"),
        ("bench --suite timm,regions", "give it by itself"),
        ("sweep --suite regions --model resnet50", "--model does not apply to the suite regions"),
        ("sweep --suite regions:", "no region named ''"),
        ("shapes --suite regions", "torch functions, not sizes"),
    ],
)
def test_bad_input_is_named(arguments, cause, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ValueError, match=cause):
        CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
