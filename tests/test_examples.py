"""The scripts under examples/ run as their first lines say, and learn."""

import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


def assert_learns(folder, *command):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, env=variables, text=True, capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    first, _, last = map(float, re.findall(r"\bloss[': ]+([\d.]+)", done.stdout))
    assert last < 0.9 * first


@pytest.mark.skipif(not all(map(find_spec, ["transformers", "accelerate"])), reason="needs Trainer")
def test_fine_tuning(tmp_path):
    assert_learns(tmp_path, ROOT / "examples/fine_tune.py")
    assert (tmp_path / "fine-tuned/model.safetensors").stat().st_size


def test_distillation(tmp_path):
    assert_learns(tmp_path, ROOT / "examples/distill.py")


def test_an_image_model_in_several_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = min(torch.cuda.device_count() or 2, 2)
    options = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    assert_learns(tmp_path, "-m", "torch.distributed.run", *options, ROOT / "examples/image_ddp.py")
