"""The ways into torch.compile."""

import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

from schedulers import fuser
from tests.schedulers.fuser.support import followed, images, real, summary, trained, twins


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    ((name, value),) = project["entry-points"]["torch_dynamo_backends"].items()
    assert (name, EntryPoint(name, value, "").load()) == ("schedulers", fuser.backend)


def test_inductor_gets_the_mode_and_its_own_options(monkeypatch):
    given = []
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda module, _, **named: given.append(named["config_patches"]) or module
    )
    trained(nn.BatchNorm2d(8), **real(max_fusion_size=9))
    trained(nn.BatchNorm2d(8).eval(), backend=fuser.backend, mode="reduce-overhead")
    assert given == [{"max_fusion_size": 9}, {"triton.cudagraphs": True}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schedulers.fast": True}, "no option schedulers.fast"),
        ({"schedulers.cooperative": "no"}, "cooperative must be True or False"),
        ({"fast": True}, "Unexpected optimization option fast"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(RuntimeError, match=cause):
        torch.compile(lambda x: x + 1, backend=fuser.backend, options=options)(images())


def test_the_pass_has_a_cache_key_for_each_setting():
    passes = [fuser.PreGradPass(), fuser.PreGradPass(cooperative=False), fuser.PreGradPass(force=True)]
    assert all(isinstance(each, CustomGraphPass) for each in passes)
    assert len({each.uuid() for each in [*passes, fuser.PreGradPass()]}) == 3


def test_the_pass_in_inductor_adds_no_kernel_between_convolutions():
    model, eager = twins(followed(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)))
    model[1].num_batches_tracked = None  # its update would be the only C++ to compile
    compiled = torch.compile(model, options={"pre_grad_custom_pass": fuser.PreGradPass(force=True)})
    x = images()
    with (
        fuser.report() as report,
        torch.no_grad(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        y, (code,) = run_and_get_code(compiled, x)
        torch.testing.assert_close((y, model[1].running_var), (eager(x), eager[1].running_var))
    assert summary(report.decisions) == [("1", "relu")]
    calls = re.findall(r"^ +(?:buf\d+ = )?(torch\.ops|extern|cpp|triton|site)[\w.]*\(", code, re.MULTILINE)
    assert calls == ["extern", "site", "extern"]
