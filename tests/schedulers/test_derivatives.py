"""Higher derivatives, forward mode and torch.func, against torch in float64."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from heuristics import schedule
from schedulers import formulas, functional
from schedulers.ops.activations import TORCH_ACTIVATIONS
from tests.schedulers.support import CARD, pinning, problem_for, randn, torch_op
from tests.schedulers.test_operators import Recorded, ours


def wide(*shape, seed=0):
    return randn(*shape, dtype=torch.float64, seed=seed)


MEAN, VAR = wide(4, seed=3), wide(4, seed=4).abs()
# Each takes where to find an op, x of shape (2, 4, 4), and a vector of 4.
CALLS = {
    name: lambda f, x, w, name=name: f(name)(x * w, 1)
    for name in ("sum", "mean", "amax", "var", "logsumexp", "softmax", "log_softmax")
} | {
    "var_mean": lambda f, x, w: torch.mul(*f("var_mean")(x * w, (0, 2), keepdim=True)),
    "batch_norm": lambda f, x, w: f("batch_norm")(x, None, None, w, w * w, True, eps=0.3, activation="gelu"),
    "batch_norm_eval": lambda f, x, w: f("batch_norm")(x, MEAN, VAR, w, residual=x.sin(), activation="silu"),
    "instance_norm": lambda f, x, w: f("instance_norm")(x, weight=w, bias=w),
    "group_norm": lambda f, x, w: f("group_norm")(x, 2, w, w.cos(), residual=x * 2, activation="relu"),
    "layer_norm": lambda f, x, w: f("layer_norm")(x, (4,), w, w.cos(), residual=x * 2),
    "rms_norm": lambda f, x, w: f("rms_norm")(x, (4,), w, 0.1),
}


def penalty(call, x, w):
    x, w = x.requires_grad_(), w.requires_grad_()
    # A constant dy is the hard case: nothing but the saved input leads back to x.
    losses = [call(x, w).tanh().sum(), (call(x, w) * wide(1)).sum()]
    first = [g for loss in losses for g in torch.autograd.grad(loss, (x, w), create_graph=True)]
    return torch.autograd.grad(sum(g.square().sum() for g in first), (x, w))


def dual(call, x, w):
    with forward_ad.dual_level():
        return tuple(
            forward_ad.unpack_dual(call(forward_ad.make_dual(x, x.cos()), forward_ad.make_dual(w, w)))
        )


def gradient(call):
    return func.grad(lambda x, w: call(x, w).tanh().sum(), argnums=(0, 1))


def per_sample(call, x, w):
    return func.vmap(gradient(call), in_dims=(1, None))(torch.stack([x, x.cos(), -x], 1), w)


def ensemble(call, x, w):
    """Autograd outside the map."""
    weights = torch.stack([w, w.cos()]).requires_grad_()
    y = func.vmap(call, in_dims=(None, 0))(x.requires_grad_(), weights)
    return y, torch.autograd.grad(y.tanh().sum(), (x, weights))


def agree(use, name):
    results = [
        use(lambda x, w, f=f: CALLS[name](f, x, w), wide(2, 4, 4), wide(4, seed=1)) for f in (ours, torch_op)
    ]
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("use", [penalty, dual, per_sample])
@pytest.mark.parametrize("name", CALLS)
def test_every_op(name, use):
    agree(use, name)


def hessian(call, x, w):
    return func.hessian(lambda w: call(x, w).tanh().sum())(w)


def reverse_twice(call, x, w):
    return func.jacrev(gradient(call), argnums=1)(x, w)


def tangent_of_a_pullback(call, x, w):
    y, pull = func.vjp(call, x, w)
    return func.jvp(pull, (y,), (y.cos(),))


def batched_gradients(call, x, w):
    return torch.autograd.functional.jacobian(call, (x, w), vectorize=True)


def checkpointed_penalty(call, x, w):
    return penalty(lambda x, w: checkpoint(call, x, w, use_reentrant=False), x, w)


def mapped_twice(call, x, w):
    return func.vmap(func.vmap(call, in_dims=(0, None)), in_dims=(None, 0))(
        torch.stack([x, x.cos()]), torch.stack([w, w.cos(), -w])
    )


def penalty_outside_a_map(call, x, w):
    return penalty(lambda x, w: func.vmap(call, in_dims=(0, None))(torch.stack([x, x.cos()]), w), x, w)


@pytest.mark.parametrize(
    "use",
    [
        ensemble,
        hessian,
        reverse_twice,
        tangent_of_a_pullback,
        batched_gradients,
        checkpointed_penalty,
        mapped_twice,
        penalty_outside_a_map,
    ],
)
def test_transforms_compose(use):
    agree(use, "rms_norm")


@pytest.mark.parametrize("way", [func.jacfwd, func.grad], ids=["forward", "reverse"])
def test_a_third_derivative(way):
    def spelled_out(x, shape):
        return (x - x.mean(1, True)) * (x.var(1, False, True) + 1e-5).rsqrt()

    def third(norm):
        x, direction = wide(2, 4), wide(2, 4, seed=1)
        return way(way(way(lambda t: norm(x + t * direction, (4,)).tanh().sum())))(wide(1)[0])

    torch.testing.assert_close(third(functional.layer_norm), third(spelled_out), rtol=1e-9, atol=1e-9)


def test_torchs_version_of_each_activation_is_the_kernels():
    assert list(TORCH_ACTIVATIONS) == list(formulas.ACTIVATIONS)
    x, weight = wide(2, 16), wide(16, seed=1) * 5
    for name, activation in TORCH_ACTIVATIONS.items():
        fused = functional.rms_norm(x, (16,), weight, activation=name)
        torch.testing.assert_close(fused, activation(torch.rms_norm(x, (16,), weight)))


def test_a_gradient_penalty_in_half_precision_has_torchs_types():
    x, w = randn(2, 4, 4, dtype=torch.float16), randn(4, seed=1)
    found = penalty(lambda x, w: functional.layer_norm(x, (4,), w), x, w)
    expected = penalty(lambda x, w: torch.layer_norm(x, (4,), w), x.detach().double(), w.detach().double())
    assert [g.dtype for g in found] == [torch.float16, torch.float32]
    for result, reference in zip(found, expected, strict=True):
        assert (result - reference).abs().max() < 0.01 * reference.abs().max()


def test_per_sample_gradients_take_one_kernel_each_way():
    with pinning() as used:
        per_sample(lambda x, w: functional.layer_norm(x, (4,), w), wide(2, 4, 4), wide(4))
    assert [(problem.op, problem.reduce_size * problem.keep_size) for problem, _ in used] == [
        ("layer_norm", 96),
        ("layer_norm_backward", 96),
    ]


def test_forward_mode_keeps_the_kernels_values_and_updates_running_statistics_once():
    x, masked = randn(2, 4, 3), torch.tensor([[0.0, -torch.inf, 1.0]]).to(MEAN.device)
    running = [[torch.zeros_like(x[0, :, 0]), torch.ones_like(x[0, :, 0])] for _ in range(2)]
    with forward_ad.dual_level(), Recorded() as mode:
        y = functional.batch_norm(forward_ad.make_dual(x, x), *running[0], training=True).detach()
        logs = functional.log_softmax(forward_ad.make_dual(masked, masked.exp()), 1).detach()
        index = functional.argmax(forward_ad.make_dual(x, x))
    assert [op for op, _ in mode.calls].count(torch.ops.schedulers.batch_norm.default) == 1
    assert torch.equal(y, functional.batch_norm(x, *running[1], training=True))
    torch.testing.assert_close((running[0], logs, index), (running[1], masked.log_softmax(1), x.argmax()))


def test_a_compiled_graph_keeps_its_tangents():
    torch.compiler.reset()
    inputs, compiled = (wide(2, 4), wide(4, seed=1)), torch.compile(dual, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled(lambda x, w: functional.rms_norm(x, (4,), w), *inputs),
        dual(lambda x, w: torch.rms_norm(x, (4,), w), *inputs),
    )


def test_an_op_of_an_exported_program_takes_tangents_too():
    x = wide(2, 4)
    direct = func.jvp(lambda x: torch.ops.schedulers.softmax(x, [1], x.dtype, None, None), (x,), (x.cos(),))
    torch.testing.assert_close(direct, func.jvp(lambda x: x.softmax(1), (x,), (x.cos(),)))


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_mapped_running_statistics_are_each_samples_own(name):
    def moved(find):
        running = [wide(3, 4, seed=1), wide(3, 4, seed=2).abs()]
        return func.vmap(lambda *t: find(name)(*t, None, None, True))(wide(3, 2, 4, 4), *running), running

    torch.testing.assert_close(moved(ours), moved(torch_op))
    with pytest.raises(RuntimeError, match="running_mean is updated in place"):
        func.vmap(lambda x: ours(name)(x, MEAN.clone(), VAR.clone(), None, None, True))(wide(3, 2, 4, 4))


def test_running_statistics_move_once_when_only_the_weight_is_mapped():
    x, running, expected = wide(2, 4, 4), [MEAN.clone(), VAR.clone()], [MEAN.clone(), VAR.clone()]
    func.vmap(lambda w: functional.batch_norm(x, *running, w, None, True))(wide(3, 4))
    torch_op("batch_norm")(x, *expected, training=True)
    torch.testing.assert_close(running, expected)


def test_a_map_uses_the_params_that_it_is_given_or_says_why_not():
    x = randn(3, 64)
    params = schedule(problem_for("softmax", x[0]), CARD, num_warps=2)
    backward = schedule(problem_for("softmax_backward", x[0]), CARD, num_warps=2)
    mapped = func.vmap(lambda row: functional.softmax(row, 0, params=params, backward_params=backward))
    with pinning() as picked:
        torch.testing.assert_close(
            func.grad(lambda x: mapped(x).square().sum())(x),
            func.grad(lambda x: x.softmax(1).square().sum())(x),
        )
    assert picked == []
    with pytest.raises(ValueError, match="params must suit that"):
        mapped(x.t().contiguous().t())  # the samples now lie along the innermost axis


def test_a_map_over_scalars_or_over_nothing_or_with_params():
    x = randn(3, 8)
    params = schedule(problem_for("sum", x[0], 0), CARD, num_warps=2)
    torch.testing.assert_close(func.vmap(lambda row: functional.sum(row, 0, params=params))(x), x.sum(1))
    torch.testing.assert_close(func.vmap(functional.logsumexp)(x[0]), x[0])
    assert func.vmap(lambda row: functional.softmax(row, 0))(x[:0]).shape == (0, 8)
