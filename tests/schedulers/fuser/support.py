import copy
from contextlib import suppress

import torch
from torch import nn
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from schedulers import fuser
from schedulers.fuser import hooks
from schedulers.fuser.settings import Settings
from schedulers.torch_internals import compiling_backward_at_once, inductor_ir
from tests.conftest import DEVICE
from tests.schedulers.fuser.checker import check_graph

FORCE = {"schedulers.force": True}


def real(**options):
    """The keywords of `torch.compile` for the whole backend. Inductor's C++ takes seconds to compile."""
    return {"backend": hooks.Backend(Settings(after_stage=check_graph)), "options": FORCE | options}


def fast(graphs=None, runs=True, options=None, **settings):
    """The backend up to Inductor's layouts. It adds each graph to `graphs`, and runs it op by op."""

    def compile_graph(graph, examples, **named):
        strides = inductor_ir.lay_out(graph, examples, **named)
        static = not any(isinstance(example, torch.SymInt) for example in examples)
        graph.graph.lint()
        graph.recompile()
        if graphs is not None:
            graphs.append(graph)

        def run(*arguments):
            if not runs:
                raise Stop
            results = graph(*arguments)
            return list(map(_laid_out, results, strides)) if static else results

        return make_boxed_func(run)

    def backend(module, inputs):
        hooks.prepare(
            module, Settings(**{"force": True, "after_stage": check_graph} | settings), options or {}
        )
        with compiling_backward_at_once(), torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(module, inputs, compile_graph, config_patches=options)

    return {"backend": backend}


def _laid_out(result, strides):
    if strides is None or result.stride() == strides:
        return result
    if any(extent > 1 and not stride for extent, stride in zip(result.shape, strides, strict=True)):
        return result  # it is expanded
    return result.new_empty_strided(result.shape, strides).copy_(result)


class Stop(Exception):
    pass


def decisions(function, *inputs, **settings):
    """Compiles, and runs nothing."""
    with fuser.report() as report, suppress(Stop):
        torch.compile(function, fullgraph=True, **fast(runs=False, **settings))(*inputs)
    return report.decisions


def summary(found):
    return [(d.layer, *d.fused) if d.taken else (d.layer, "left") for d in found]


def assert_all_taken(found):
    assert found
    assert [str(decision) for decision in found if not decision.taken] == []


def randn(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def images(batch=3, layout=torch.channels_last, size=4):
    return torch.randn(batch, 8, size, size, device=DEVICE).to(memory_format=layout).requires_grad_()


def followed(*blocks, channels=8):
    """A convolution needs the last block's result in memory, as the next block would."""
    return nn.Sequential(*blocks, nn.Conv2d(channels, 8, 1, bias=False))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def twin_of(tensor, widen=False):
    """A leaf with the same values, strides and offset."""
    whole = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    whole = whole.to(torch.float64 if widen and tensor.is_floating_point() else tensor.dtype, copy=True)
    twin = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return twin.detach().requires_grad_(tensor.requires_grad)


def step(function, *inputs, widen=False):
    """On copies of the inputs: the outputs, and all that a training step changes."""
    inputs = tree_map_only(torch.Tensor, lambda tensor: twin_of(tensor, widen), inputs)
    state = [*function.parameters(), *function.buffers()] if isinstance(function, nn.Module) else []
    held = [t for t in (*tree_leaves(inputs), *state) if isinstance(t, torch.Tensor)]
    for tensor in held:
        tensor.grad = None
    outputs = [y for y in tree_leaves(function(*inputs)) if isinstance(y, torch.Tensor)]
    if roots := [y for y in outputs if y.requires_grad]:
        # Eighths are exact in every type.
        waves = [(8 * torch.arange(y.numel(), device=y.device).cos()).round() / 8 for y in roots]
        torch.autograd.backward(
            roots, [w.view(y.shape).to(y.dtype) for w, y in zip(waves, roots, strict=True)]
        )
    changed = [(torch.zeros_like(t) if t.grad is None else t.grad) if t.requires_grad else t for t in held]
    return [*(y.detach() for y in outputs), *(t.detach().clone() for t in changed)]


def assert_near(found, expected, tolerance=1e-3):
    """Relative to each tensor's largest element."""
    for number, (ours, right) in enumerate(zip(found, expected, strict=True)):
        if right.is_floating_point():
            ours, right = ours.double(), right.double()
            scale = max(1, right.nan_to_num(0, 0, 0).abs().max().item()) if right.numel() else 1
            limits = {"rtol": 0, "atol": tolerance * scale, "equal_nan": True}
        else:
            limits = {}
        assert_close(ours, right, **limits, msg=lambda text, number=number: f"tensor {number}: {text}")


def twins(model, layout=torch.channels_last):
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.5, 1.5)
    model = model.to(DEVICE, memory_format=layout)
    return model, copy.deepcopy(model)


def assert_same_step(compiled, eager, *inputs, tolerance=1e-3, widen=False):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found, expected = step(compiled, *inputs), step(eager, *inputs, widen=widen)
    assert widen or [t.dtype for t in found] == [t.dtype for t in expected]
    assert_near(found, expected, tolerance)


def trained(model, *batches, layout=torch.channels_last, **how):
    """Trains beside an eager twin in float64, and returns the decisions."""
    model, eager = twins(model, layout)
    compiled = torch.compile(model, **fast() | how)
    with fuser.report() as report:
        for x in batches or [images(layout=layout)]:
            assert_same_step(compiled, eager.double(), x, widen=True)
    return report.decisions


def checked(function, *inputs, tolerance=1e-4, widen=False, **how):
    """Runs a function beside eager, forward and backward, and returns the decisions."""
    with fuser.report() as report:
        compiled = torch.compile(function, **fast() | {"fullgraph": True} | how)
        assert_same_step(compiled, function, *inputs, tolerance=tolerance, widen=widen)
    return report.decisions
