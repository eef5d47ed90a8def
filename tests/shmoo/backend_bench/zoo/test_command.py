"""The command, and the tracing that it does with no GPU. Both need processes of their own."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import schedulers
from shmoo.cli import app
from shmoo.sizes.plans import read_plans
from tests.shmoo.cli.test_commands import run


def zoo(*arguments):
    pytest.importorskip("timm")
    result = CliRunner().invoke(app, ["zoo", "--json", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_the_version_needs_no_torch():
    result = run("--version", PYTHONPROFILEIMPORTTIME="1")
    assert result.stdout.strip() == schedulers.__version__
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_a_slice_is_compiled_for_a_named_card_and_not_again(tmp_path):
    arguments = ["--only", "timm/vgg", "--model", "vgg11_bn", "--mode", "training", "--card", "rtx4090"]
    found, _ = zoo(*arguments, "--output", tmp_path / "zoo.jsonl")
    (result,) = found["slices"]
    assert (result["status"], result["card"], found["left_for_errors"]) == ("ok", "rtx4090", 0)
    assert any(plan["name"].endswith("backward") for plan in result["plans"])
    assert all(0 < kernel["registers"] < 256 for plan in result["plans"] for kernel in plan["kernels"])
    assert {p.fusion.name for p in read_plans(tmp_path / "zoo.jsonl")} == {p["name"] for p in result["plans"]}
    again, progress = zoo(*arguments, "--output", tmp_path / "zoo.jsonl")
    assert again == found
    assert "1 slices, of which 1 are in" in progress


TRACED = """
import torch
from torch.nn import functional as F
from heuristics import Device
from schedulers.torch_internals import inductor
from schedulers.torch_internals.absent_gpu import absent_gpu
from schedulers.torch_internals.varying_sizes import let_vary

def backend(module, inputs):
    note = lambda graph: print(*(node.target for node in graph.nodes))
    return inductor(None, {"post_grad_custom_post_pass": note})(module, inputs)

def attend(x):
    y = F.scaled_dot_product_attention(x, x, x) * torch.tensor([2.0], device=x.device)
    if y.isnan().any():  # the graph breaks here
        y = y[:0]
    return (y + torch.ones(64, device=x.device).bfloat16()).bfloat16().softmax(-1)

with absent_gpu(Device.named("a100")), torch.autocast("cuda", torch.bfloat16):
    compiled = torch.compile(attend, backend=backend)
    for batch in (5, 7):
        x = torch.empty(batch, 2, 16, 64, device="cuda", requires_grad=True)
        let_vary(x, [0])
        y = compiled(x)
        print(y.device, y.dtype, len(y))
print(torch.cuda.is_available())
"""


def test_tracing_with_no_gpu_gives_cudas_graphs():
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run([sys.executable, "-c", TRACED], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "aten._scaled_dot_product_flash_attention_backward.default" in result.stdout
    assert result.stdout.splitlines()[-3:] == ["cuda:0 torch.float32 5", "cuda:0 torch.float32 7", "False"]


@pytest.mark.gpu
def test_a_slice_from_end_to_end():
    found, _ = zoo("--only", "timm/resnet", "--mode", "training", "--shapes", "dynamic", "--force")
    (result,) = found["slices"]
    assert (result["status"], result["notes"]) == ("ok", [])
    assert min(result[name] for name in ("speedup", "outside_speedup", "memory_ratio", "error_ratio")) > 0
    assert result["fused"]["outside_us"] < sum(result["fused"]["kernels_us"].values())
