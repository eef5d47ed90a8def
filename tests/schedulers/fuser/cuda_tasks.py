"""The backend on fake CUDA tensors. These run in a process that sees no GPU, and has no TRITON_INTERPRET."""

import re
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch._inductor.graph import GraphLowering
from torch.utils.checkpoint import checkpoint

import schedulers
from heuristics import Device
from schedulers.fuser.hooks import Backend
from schedulers.fuser.inductor_fixes.attention_strides import BACKWARD
from schedulers.fuser.settings import Settings
from schedulers.planning.plans import plan_for
from schedulers.runtime import coalescing, compiler
from schedulers.runtime.compiler import compile_code, resource_use
from schedulers.torch_internals.absent_gpu import absent_gpu

H100 = Device.named("h100")


def generators_of_a_checkpointed_dropout():
    """For the forward and then the backward, those that our kernels and Inductor's use."""
    found, codegen = [set()], GraphLowering.codegen

    def noting(lowering):
        wrapper, kernels = codegen(lowering)
        found[-1] |= {f"Inductor's {name}" for name in re.findall(r"rand4x|tl\.rand", wrapper.value)}
        found.append(set())
        return wrapper, kernels

    def note(plan):
        found[-1] |= {"ours" for value in plan.fusion.values if value.op == "random"}

    def function(x, weight):
        return checkpoint(lambda x: F.dropout(x @ weight, 0.3), x, use_reentrant=False).sum(-1)

    with (
        absent_gpu(H100),
        schedulers.fuser.report() as report,
        mock.patch.object(GraphLowering, "codegen", noting),
        torch._functorch.config.patch(graphsafe_rng_functionalization=False),
    ):
        x = torch.randn(2048, 2048, device="cuda", requires_grad=True)
        torch.compile(function, backend=Backend(Settings(force=True, card=H100, on_plan=note)))(x, x.detach())
    assert "dropout" in {change.stage for change in report.changes}
    return list(map(sorted, found[:2]))


def differential_attention(q, k, v, w):
    """As in DiffLlama. Each attention's gradient is half of a larger tensor."""
    both = [F.scaled_dot_product_attention(q, k, each).transpose(1, 2) for each in (v, w)]
    first, second = torch.cat(both, -1).chunk(2, 2)
    return F.rms_norm(first - 0.5 * second, first.shape[-1:])


def strides_of_attention_gradients():
    """Those that cuDNN gets, with the safeguard and then without it."""
    found, codegen = [], GraphLowering.codegen

    def noting(lowering):
        calls = [op for op in lowering.operations if getattr(op, "op_overload", None) is BACKWARD]
        found.extend([list(map(int, op.inputs[0].get_stride())) for op in calls])
        return codegen(lowering)

    with absent_gpu(H100), mock.patch.object(GraphLowering, "codegen", noting):
        made = [torch.randn(4, 256, 8, 64, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
        inputs = [x.transpose(1, 2).requires_grad_() for x in made]
        for exclude in ((), ("attention_strides",)):
            torch.compiler.reset()
            settings = Settings(force=True, card=H100).with_keywords({"exclude": exclude})
            torch.compile(differential_attention, backend=Backend(settings))(*inputs)
    return found


def norm_and_rotary(q, weight, cos, sin):
    wide = q.float()
    q = (weight * (wide * (wide.square().mean(-1, True) + 1e-6).rsqrt()).to(q.dtype)).transpose(1, 2)
    return (q * cos + torch.cat([-q[..., 64:], q[..., :64]], -1) * sin).bfloat16()


def shared_bytes_of_norm_and_rotary():
    """Of each pick, for Qwen3's queries under autocast."""
    with torch.device("meta"):
        q = torch.empty(2, 2048, 16, 128, dtype=torch.bfloat16, requires_grad=True)
        rest = torch.empty(128, requires_grad=True), torch.empty(2048, 128), torch.empty(2048, 128)
    programs = [plan._program for plan in schedulers.capture(norm_and_rotary, q, *rest)]
    return [resource_use(compile_code(p.code, p.gpu_launches[0], (9, 0))).shared_bytes for p in programs]


def a_long_kernel_compiled_both_ways():
    """Whether the results are equal, and how many accesses were put in loops, first for the trial."""

    def function(x, weight):
        return F.rms_norm(x.float(), weight.shape, weight).bfloat16()

    tensors = torch.empty(4096, 8192, dtype=torch.bfloat16, device="meta"), torch.empty(8192, device="meta")
    (found,) = schedulers.capture(function, *tensors, force=True)
    plan = plan_for(found.subject, H100, None, {"vectorize_factor": 8, "tile_width": 512, "num_warps": 2})
    program = plan._program
    with (
        triton.knobs.compilation.scope(),
        mock.patch.object(coalescing, "_parsed", wraps=coalescing._parsed) as parsed,
    ):
        triton.knobs.compilation.always_compile = True
        quick = compile_code(program.code, program.gpu_launches[0], (9, 0)).asm["cubin"]
        with mock.patch.object(compiler, "QuickSource", triton.compiler.ASTSource):
            usual = compile_code(program.code, program.gpu_launches[0], (9, 0)).asm["cubin"]
    return [quick == usual, *(call.args[0].count(".step = ") for call in parsed.call_args_list)]
