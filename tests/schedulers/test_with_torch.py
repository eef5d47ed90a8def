"""Where the library meets torch's own machinery: spellings, version counters, caches, loading and exit."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from heuristics.problem.named_ops import PLAIN_OPS, SOFTMAXES
from schedulers import Fusion, functional, nn, plan, tensor
from schedulers.ops.reduction_operators import SOFTMAX
from schedulers.runtime import probe
from tests.conftest import DEVICE
from tests.schedulers.support import assert_close, pinning, randn

ROOT = Path(__file__).parents[2]


def python(script, folder, *path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path or [ROOT]))}
    return subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", [*PLAIN_OPS, *SOFTMAXES])
def test_numpys_names_for_arguments(name):
    named = {"x": randn(3, 4), "axis": np.int64(0)} | ({} if name in SOFTMAXES else {"keepdims": True})
    torch.testing.assert_close(getattr(functional, name)(**named), getattr(torch, name)(**named))
    with pytest.raises(TypeError, match="multiple values for argument 'dim'"):
        getattr(functional, name)(dim=0, **named)


def test_pythons_float_is_a_type():
    x = randn(3, 4)
    torch.testing.assert_close(functional.mean(x, 0, dtype=float), torch.mean(x, 0, dtype=float))
    torch.testing.assert_close(functional.softmax(x, 0, float), torch.softmax(x, 0, float))


def test_each_op_and_module_has_its_own_allowance_of_compiles():
    torch.compiler.reset()
    x = randn(3, 4)
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in ("sum", "amax"):
            compiled = torch.compile(getattr(functional, name), fullgraph=True, backend="eager")
            assert_close(compiled(x, axis=0, keepdims=True), getattr(torch, name)(x, 0, True))
        for name in ("LayerNorm", "RMSNorm"):
            compiled = torch.compile(getattr(nn, name)(4, device=DEVICE), fullgraph=True, backend="eager")
            assert_close(compiled(x), getattr(torch.nn, name)(4, device=DEVICE)(x))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float16) for name in ("sum", "logsumexp", "var", *SOFTMAXES)]
    + [(name, torch.float64) for name in ("mean", "logsumexp", "var")],
    ids=str,
)
def test_a_result_takes_the_type_of_out_under_autocast_too(name, dtype, monkeypatch):
    x, out = randn(3, 4, dtype=torch.float16), randn(0, dtype=dtype)
    expected = getattr(torch, name)(x.double(), 0)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # autocast's lists are those for a GPU
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: True)
    assert functional.logsumexp(x, 0).dtype == torch.float32
    assert getattr(functional, name)(x, 0, out=out) is out
    assert_close(out, expected, torch.float16)


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(UserWarning, match="degrees of freedom|Implicit dimension") as caught:
        functional.softmax(functional.var(randn(1, 4), 0))
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d"])
def test_running_statistics_count_as_changed_where_torchs_do(name, training):
    def refusals(package):
        norm, found = getattr(package, name)(4, track_running_stats=True, device=DEVICE).train(training), []
        for vector in [norm.running_mean, norm.running_var]:  # a first call, and one that takes the quick way
            loss = (randn(4).requires_grad_() * vector).sum()
            norm(randn(2, 4, 3))
            try:
                loss.backward()
            except RuntimeError as error:
                found.append("modified by an inplace operation" in str(error))
        return found

    with pinning():
        assert refusals(nn) == refusals(torch.nn)


def test_a_compiled_backward_does_not_outlive_the_source(monkeypatch):
    x, dy = randn(3, 4).requires_grad_(), randn(3, 4, seed=1)

    def gradient():
        torch.compiler.reset()
        counters.clear()
        return torch.autograd.grad(torch.compile(lambda x: functional.softmax(x, 1))(x), x, dy)[0]

    old = gradient()
    assert torch.equal(gradient(), old)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    monkeypatch.setattr(SOFTMAX["softmax"], "_backward", SOFTMAX["log_softmax"]._backward)
    monkeypatch.setattr("schedulers.digest.source_digest", lambda: "after an upgrade")
    assert_close(gradient(), dy - x.softmax(1).exp() * dy.sum(1, True))
    assert counters["inductor"]["fxgraph_cache_hit"] == 0


def test_the_digest_covers_every_source_file_and_not_the_place_of_installation(tmp_path):
    for package in ("schedulers", "heuristics"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))

    def digest(root):
        file = root / "schedulers" / "digest.py"
        exec(file.read_text(), namespace := {"__file__": str(file)})
        return namespace["source_digest"]()

    seen = {digest(ROOT)}
    assert digest(tmp_path) in seen
    files = list(tmp_path.rglob("*.py"))
    for file in files:
        file.write_bytes(file.read_bytes() + b"\n")
        seen.add(digest(tmp_path))
    assert len(seen) == 1 + len(files)


def test_the_manuals_import_loads_an_exported_program_also_after_the_main_thread_has_returned(tmp_path):
    """One process for both, since importing torch takes seconds."""
    x = randn(4, 8)
    doubled = plan(Fusion("doubled", y=tensor("x") * 2), {"x": x})  # it has no scalar

    class Norm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(doubled.run(x=x)["y"])

    norm = Norm(8, device=DEVICE)
    torch.export.save(torch.export.export(norm, (x,)), tmp_path / "norm.pt2")
    torch.save((x, norm(x)), tmp_path / "expected.pt")
    (line,) = re.findall(
        r"`(import [\w.]+)` before\s+`torch.export.load`", (ROOT / "docs/ops.md").read_text()
    )
    script = f"""
import threading, torch
from unittest import mock
{line}
from schedulers.runtime import flags

program, (x, y) = torch.export.load("norm.pt2").module(), torch.load("expected.pt")

def late():
    threading.main_thread().join()
    if not x.is_cuda:
        mock.patch("torch.zeros", lambda n, zeros=torch.zeros, **named: zeros(n, dtype=torch.int32)).start()
        mock.patch("torch.cuda.current_stream").start()
        flags.is_capturing = bool
    print(torch.equal(program(x), y), flags.flags_for(0, 0, 8, False) is not None)

threading.Thread(target=late).start()
"""
    done = python(script, tmp_path)
    assert done.stdout == "True True\n", done.stderr


@pytest.mark.parametrize("hiding", ["schedulers.py", "schedulers/__init__.py", "heuristics.py"])
def test_a_users_file_that_hides_the_library_is_named_and_not_run(hiding, tmp_path):
    (tmp_path / hiding).parent.mkdir(exist_ok=True)
    (tmp_path / hiding).write_text("print('it ran')")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    entry = project["project"]["entry-points"]["torch_dynamo_backends"]["schedulers"]
    done = python(
        f"from importlib.metadata import EntryPoint; EntryPoint('', {entry!r}, '').load()", tmp_path
    )
    assert re.search(
        f"{re.escape(str(tmp_path / Path(hiding).parts[0]))} has that name.*Rename it", done.stderr
    )
    assert not done.stdout
    assert entry.partition(":")[0] in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


@pytest.mark.parametrize(
    ("blocks", "capabilities"),
    [(16, "7.5 8.6 8.7"), (24, "8.9 10.1 11.0 12.0 12.1"), (32, "7.0 7.2 8.0 9.0 10.0 10.3")],
)
def test_a_probed_card_holds_the_blocks_that_cuda_says(blocks, capabilities, monkeypatch):
    card = SimpleNamespace(
        name="a card",
        multi_processor_count=100,
        L2_cache_size=1 << 25,
        max_threads_per_multi_processor=1536,
        regs_per_multiprocessor=65_536,
        shared_memory_per_multiprocessor=102_400,
        memory_clock_rate=10**7,
        memory_bus_width=384,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    for capability in capabilities.split():
        card.major, card.minor = map(int, capability.split("."))
        assert probe._probe.__wrapped__(0).max_blocks_per_sm == blocks, capability
